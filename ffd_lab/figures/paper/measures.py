"""The sweeps and the rules behind the paper's analyses."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import reference, sweeps, traces
from ffd_lab.config import Config
from ffd_lab.methods import FFD, Head, Scan, top, weights_of
from ffd_lab.methods.recorded import Recording
from ffd_lab.traces import Trace, check_trace

AUTHORS = "released:5"
SHARES = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1)
NATS = np.linspace(0, 12, 49)


@dataclass(frozen=True)
class ScanTopK(FFD):
    """The paper's scan with a fixed budget, in blocks as small as Quest's."""

    budget: float = 0.1
    config = Config.paper(block_size=16)
    shared_scan = True

    def choose(self, head: Head, scan: Scan) -> np.ndarray:
        return top(weights_of(scan.scores).sum(axis=0), self.budget)


@dataclass(frozen=True)
class ScanTopDelta(FFD):
    delta: float = 5.0
    config = ScanTopK.config
    shared_scan = True


class _Unquantized(FFD):
    config = Config.paper(block_size=16, residual="none")

    def quantize(self, k: np.ndarray) -> np.ndarray:
        return k

    def scan_bits(self, head_dim: int) -> float:
        return 16


@dataclass(frozen=True)
class ExactTopK(_Unquantized, ScanTopK):
    shared_scan = True


@dataclass(frozen=True)
class ExactTopDelta(_Unquantized, ScanTopDelta):
    pseudo_max: str = "scan"
    shared_scan = True


def checked(trace: Any) -> Trace:
    trace = traces.example() if trace is None else check_trace(trace)
    if (shortest := min(trace.positions) + 1) < 2 * Config.page_size:
        raise ValueError(
            f"the paper's analyses need two pages (256 tokens) at each step, got {shortest}"
        )
    return trace


def swept(trace: Any, rules: Any, **options: Any) -> pd.DataFrame:
    return sweeps.sweep(checked(trace), rules, progress=False, **options)


def heads_of(trace: Any) -> Iterator[tuple[int, Head]]:
    """Every KV head at every step, with the step's number."""
    trace = checked(trace)
    for layer in trace.layers:
        recording = Recording.of(trace, layer, range(len(trace.positions)), history=False)
        for index in range(len(recording.arrays.k)):
            yield from recording.heads(index)


def gaps(trace: Any) -> pd.DataFrame:
    """With a pseudo-max from exact scores and the tail, and with the scan's, which is run."""
    rules = {"exact scores": ExactTopDelta(pseudo_max="refined"), "2-bit scores": ScanTopDelta()}
    return swept(trace, rules, by=["head", "step"])


def retrieval(trace: Any) -> pd.DataFrame:
    rules = {"oracle-top-k": "oracle-top-k", "quest": "quest,shared=true", "paper": ScanTopK}
    return swept(trace, rules, budget=SHARES).assign(variant="default")


def correlations(trace: Any) -> pd.DataFrame:
    return swept(trace, ["paper:5,block_size=16", "centered:5", "quest:0.1"])


def by_query_head(trace: Any, rule: Any) -> pd.DataFrame:
    """A sweep's row for each query head and step, with how flat its exact scores are."""
    shapes = []
    for step, head in heads_of(trace):
        second, best = np.partition(head.exact, -2)[:, -2:].T
        for i, scores in enumerate(head.exact):
            place = {"layer": head.layer, "head": head.index * len(head.q) + i, "step": step}
            shapes.append(place | {"top_two_gap": best[i] - second[i], "spread": scores.std()})
    rows = swept(trace, rule, by=["head", "step"])
    if len(rows) != len(shapes):
        raise ValueError(f"rule must be one setting, such as {AUTHORS!r}, got {rule!r}")
    return rows.merge(pd.DataFrame(shapes))


def noise(trace: Any) -> pd.DataFrame:
    """The share of scan errors of at least each of NATS: as measured, and as Theorem B.2 bounds it.

    The theorem has one σ for all channels, which must cover the widest: half its step. The same
    formula is also given with each channel's own variance, which is an estimate and no bound.
    """
    config, last, rows = Config.paper(), int(np.argmax(checked(trace).positions)), []
    for head in (head for step, head in heads_of(trace) if step == last):
        sealed = len(head.k) - len(head.k) % config.page_size
        pages = reference.seal(head.k[:sealed], config)
        errors = head.q @ (reference.coarse_keys(pages, config) - head.k[:sealed]).T
        widest = np.linalg.norm(head.q, axis=1)[:, None] * pages.step.max(axis=(1, 2)) / 2
        bounds = [
            (2 * np.exp(-((NATS / sigma.reshape(-1, 1).clip(1e-9)) ** 2) / 2)).clip(max=1).mean(0)
            for sigma in (widest, reference.scan_noise(head.q, pages))
        ]
        below = np.searchsorted(np.sort(np.abs(errors), axis=None), NATS) / errors.size
        rows.append([1 - below, *bounds])
    columns = ["measured", "the theorem's bound", "with each channel's variance"]
    return pd.DataFrame(np.mean(rows, axis=0).T, pd.Index(NATS, name="nats"), columns)

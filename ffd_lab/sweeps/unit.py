"""A sweep's unit of work: one family of points on one layer. It runs on any worker."""

import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np

import ffd_lab
from ffd_lab.methods import Head, Method
from ffd_lab.methods.recorded import Recording
from ffd_lab.methods.running import checked_scan, checked_selection, finish
from ffd_lab.sweeps.metrics import METRICS, Truth

FIGURES = (*METRICS, "error_p95", "error_max")
_NUMBERS_AT_ONCE = 1 << 23  # bounds the masks of all settings, however many there are


def run(
    recording: Recording, methods: Sequence[Method], heads: list[int], by: Sequence[str]
) -> dict[str, Any]:
    """Plain lists: "figures" [n, heads or 1, steps or 1, FIGURES], and n "failures" or Nones."""
    found, failures = measure(recording, methods, heads)
    axes = tuple(axis for axis, name in ((1, "head"), (2, "step")) if name not in by)
    known = ~np.isnan(found)
    with np.errstate(invalid="ignore"):  # a metric that a rule never has is NaN
        means = found.sum(axes, where=known, keepdims=True) / known.sum(axes, keepdims=True)
        error = found[..., METRICS.index("error"), None]
        tails = np.quantile(error, [0.95, 1], axis=axes or -1, keepdims=True, method="higher")
    return {"figures": np.concatenate([means, *tails], axis=-1).tolist(), "failures": failures}


def measure(
    recording: Recording, methods: Sequence[Method], heads: list[int]
) -> tuple[np.ndarray, list[str | None]]:
    """METRICS [n, heads, steps, metrics] for n settings, and why any of them failed."""
    q, k = recording.arrays[:2]
    group, failures = q.shape[1] // len(k), [None] * len(methods)
    found = np.full((len(methods), q.shape[1], len(q), len(METRICS)), np.nan)
    for index in sorted({head // group for head in heads}):
        for step, head in recording.heads(index):
            truth, into = Truth(head), found[:, index * group : (index + 1) * group, step]
            waiting = [i for i, failure in enumerate(failures) if failure is None]
            for chosen in [waiting] if methods[0].shared_scan else [[i] for i in waiting]:
                _measure_head(methods, chosen, truth, into, failures)
    found[[failure is not None for failure in failures]] = np.nan
    return found[:, heads], failures  # type: ignore[return-value]


def _measure_head(
    methods: Sequence[Method],
    chosen: list[int],
    truth: Truth,
    into: np.ndarray,
    failures: list[Any],
) -> None:
    """The `chosen` settings share one scan."""
    head, scanner = truth.head, methods[chosen[0] if chosen else 0]
    try:
        scan = checked_scan(scanner, head)
        size = max(1, _NUMBERS_AT_ONCE // head.exact.size)
        for start in range(0, len(chosen), size):
            selections = {}
            for i in chosen[start : start + size]:
                try:
                    selections[i] = checked_selection(methods[i], head, scan)
                except Exception as error:
                    failures[i] = _describe(error, head)
            if selections:
                outcome = finish(scanner, head, scan, list(selections.values()))
                into[list(selections)] = truth.measure(outcome)
    except Exception as error:
        for i in chosen:
            failures[i] = _describe(error, head)


def _describe(error: Exception, head: Head) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ffd_lab.__path__[0])]
    where = f"in {theirs[0].name}, line {theirs[0].lineno}, " if theirs else ""
    cause = " ".join(str(error).split())
    return f"{type(error).__name__}: {cause} ({where}KV head {head.index}, {len(head.k)} tokens)"

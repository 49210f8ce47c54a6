"""Race the kernel against the fastest dense form: on one step, or on all layers of a trace."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from ffd_lab import _arrays
from ffd_lab._checks import check_choice, check_integer, check_integers, check_memory, check_number
from ffd_lab._files import PathLike
from ffd_lab.bench import machine, workloads
from ffd_lab.bench.baselines import Rivals
from ffd_lab.bench.machine import Clock, Contender, CpuClock, GpuClock, NoClock, race
from ffd_lab.bench.workloads import SHAPES, WARM_TOKENS, Workload, least_delta
from ffd_lab.config import PRESETS, Config, check_config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import Result, decode
from ffd_lab.reference.explain import relative_error
from ffd_lab.reference.reads import Reads, total
from ffd_lab.tables.csv_file import saving
from ffd_lab.traces import Trace

_FINALISTS = 2  # dense forms that run beside FFD. The faster in that race is the baseline.


def run(
    *,
    tokens: Sequence[int] = (131072,),
    kept: Sequence[float] = (0.05,),
    batch: Sequence[int] = (1,),
    shapes: Sequence[str] = ("llama-8b",),
    trace: Trace | None = None,
    config: Config | None = None,
    backend: str = "auto",
    rounds: int = 15,
    output: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Time every combination on synthetic data, and each layer of `trace` if one is given.

    `config` is `centered` by default. `backend` is "cpu", "triton", or "auto" for Triton if there
    is a GPU. Pass `tokens=()` for the trace alone. Returns a row for each case, and writes the
    table to `output` after each.

    Synthetic needles are spread over all channels, unlike real ones, so the errors of `fast` here
    say nothing about real text. Its `delta` is adjusted to keep each share. A batch is copies of
    one sequence. On a GPU, every contender is a replay of a CUDA graph.

    Columns:
        ffd_ms, dense_ms: Medians, with their spread in `_p10` and `_p90`.
        kept, error: The share of sealed blocks, and the mean error against float64 attention.
        bytes_read, gb_per_s, ceiling_gb_per_s: What FFD read, its rate, and that of merely reading.
        first_call_s, build_s, append_us: The first call, which may compile; `from_arrays`; and a
            one-token append, averaged over a page.
        dense_form, dense_forms_ms: The baseline, and the time of every form that was tried.
    """
    cases = list_cases(tokens, kept, batch, shapes, trace)
    config = Config.centered() if config is None else check_config(config)
    rows = Bench(_timed_backend(backend), config, rounds).rows(cases, progress)
    return pd.DataFrame(list(saving(rows, output)))


def on_trace(
    trace: Trace,
    presets: Sequence[str] = ("fast", "lean", "centered"),
    *,
    error: float = 0.05,
    rounds: int = 25,
) -> pd.DataFrame:
    """Time the CPU kernel on a trace's last step, with the δ that gives each preset that `error`.

    `over_read` is the speed-up over merely reading a 16-bit dense cache, which no dense attention
    can beat. `over_dense` is that over the fastest dense form.
    """
    if not isinstance(trace, Trace):
        raise ValueError(f"trace must be a Trace, got {type(trace).__name__}")
    if isinstance(presets, str) or not len(presets):
        raise ValueError(f"presets must be a list that is not empty, got {presets!r}")
    presets = [check_choice("preset", name, PRESETS) for name in presets]
    error = check_number("error", error, 0, 1)
    rounds = check_integer("rounds", rounds, low=1)
    layers = list(workloads.recorded(trace))
    dense_bytes = sum(4 * layer.k.size for layer in layers)
    check_memory("this benchmark", dense_bytes * (4 + len(presets)))
    truths = [layer.truth() for layer in layers]
    clock = CpuClock()
    rows, ours = zip(*(_at_error(layers, truths, x, error) for x in presets), strict=True)
    [(form, dense)] = Rivals("cpu", clock).fastest(layers, truths[0], batch=1, count=1).items()
    times = race(clock, [*ours, dense, *clock.readers(dense_bytes)], rounds)
    dense_ms, *reading = np.median(times[len(ours) :], axis=1)
    read_ms = min(reading)
    first = layers[0].columns()
    shared = {name: first[name] for name in first if name not in ("layer", "target_kept", "shape")}
    shared |= {"layers": len(layers), "read_ms": read_ms, "dense_ms": dense_ms, "dense_form": form}
    shared |= {"read_gb_per_s": dense_bytes / read_ms / 1e6, "rounds": rounds}
    table = pd.DataFrame(list(rows)).assign(**_spread("ffd", times[: len(ours)]))
    table = table.assign(over_read=read_ms / table.ffd_ms, over_dense=dense_ms / table.ffd_ms)
    return table.assign(**shared, **machine.describe("cpu"))


class Case(NamedTuple):
    """A recorded workload, or what to make a synthetic one from."""

    source: Workload | tuple[str, int, float]
    batches: list[int]

    def workload(self, config: Config) -> Workload:
        if isinstance(self.source, Workload):
            return self.source
        shape, tokens, kept = self.source
        return workloads.synthetic(shape, tokens, kept, config)


def list_cases(
    tokens: Sequence[int],
    kept: Sequence[float],
    batch: Sequence[int],
    shapes: Sequence[str],
    trace: Trace | None,
) -> list[Case]:
    """The cases to time. All settings are checked here, before any case is made."""
    batches = check_integers("batch", batch, low=1)
    if trace is not None and not isinstance(trace, Trace):
        raise ValueError(f"trace must be a Trace, got {type(trace).__name__}")
    cases = [Case(workload, batches) for workload in workloads.recorded(trace)] if trace else []
    if trace and isinstance(tokens, Sequence) and not tokens:
        return cases
    for name, items in (("kept", kept), ("shapes", shapes)):
        if isinstance(items, str) or not np.ndim(items) or not len(items):
            raise ValueError(f"{name} must be a list that is not empty, got {items!r}")
    grid = product(
        [check_choice("shape", shape, list(SHAPES)) for shape in shapes],
        check_integers("tokens", tokens, low=1),
        [check_number("kept", share, 0, 1) for share in kept],
    )
    for shape, length, share in grid:
        _, kv_heads, head_dim = SHAPES[shape]
        copies = 2 if torch.cuda.is_available() else 1.5 + 1.82 * max(batches)
        what = f"{shape} at {length:,} tokens and batch {max(batches)}"
        check_memory(what, 4 * kv_heads * length * head_dim * copies)
        cases.append(Case((shape, length, share), batches))
    return cases


class Bench:
    """Races one config on one back end against the dense forms."""

    def __init__(self, backend: str, config: Config, rounds: int) -> None:
        KVCache(config, backend)  # refuses a setting that the kernel lacks
        self.backend = backend
        self.config = config
        self.rounds = check_integer("rounds", rounds, low=1)
        gpu_clock = GpuClock if torch.cuda.is_available() else NoClock
        self.clock: Clock = CpuClock() if backend == "cpu" else gpu_clock()
        self.rivals = Rivals(backend, self.clock)

    def rows(self, cases: Sequence[Case], progress: bool) -> Iterator[dict[str, Any]]:
        settings = {"config": repr(self.config), "backend": self.backend, "rounds": self.rounds}
        settings |= machine.describe(self.backend)
        for case in tqdm(cases, desc="bench", unit="case", disable=not progress):
            workload = case.workload(self.config)
            truth = workload.truth()
            for batch in case.batches:
                yield self._row(workload, truth, batch) | settings
            del workload  # before the next one is made

    def _row(self, workload: Workload, truth: np.ndarray, batch: int) -> dict[str, Any]:
        screened = self.rivals.screen(workload, truth, batch)
        small_q, small, _ = self._build(workload, 1, WARM_TOKENS)
        _, first_call_s = self.clock.seconds(lambda: decode(small_q, small))
        q, cache, build_s = self._build(workload, batch)
        delta = self._delta(q, cache, workload.labels["target_kept"])
        result = decode(q, cache, delta=delta)
        ffd = Contender(lambda: decode(q, cache, delta=delta), lambda: decode(small_q, small))
        finalists = self.rivals.fastest([workload], truth, batch, _FINALISTS)
        ours, *dense = race(self.clock, [ffd, *finalists.values()], self.rounds)
        best = int(np.argmin(np.median(dense, axis=1)))
        ms = np.median(ours)
        bytes_read = _bytes_read(result.reads, min(4, workload.v.itemsize))
        output = _arrays.to_numpy(result.output).astype(np.float64)
        return {
            **workload.columns(),
            "batch": batch,
            "kept": result.kept_fraction,
            "delta": delta,
            "speedup": np.median(dense[best]) / ms,
            **_spread("ffd", ours),
            **_spread("dense", dense[best]),
            "dense_form": list(finalists)[best],
            "error": relative_error(output, truth).mean(),
            "bytes_read": bytes_read,
            "dense_bytes": 4 * batch * workload.k.size,
            "gb_per_s": bytes_read / ms / 1e6,
            "ceiling_gb_per_s": self.clock.ceiling(),
            "first_call_s": first_call_s,
            "build_s": build_s,
            "append_us": self._append_seconds(workload, cache, batch) * 1e6,
            "dense_forms_ms": "; ".join(f"{n} {d} {t:.4g}" for (n, d), t in screened.items()),
        }

    def _delta(self, q: torch.Tensor, cache: KVCache, kept: float | None) -> float:
        """The config's δ, unless that would miss the share `kept`.

        A sampled threshold follows the total weight, which the planted needles raise.
        """
        if kept is None or self.config.pseudo_max != "sampled":
            return self.config.delta
        if kept == 1 or isinstance(self.clock, NoClock):
            return math.inf
        return least_delta(lambda x: decode(q, cache, delta=x).kept_fraction >= kept)

    def _build(
        self, workload: Workload, batch: int, tokens: int | None = None
    ) -> tuple[torch.Tensor, KVCache, float]:
        """q, the cache, and the seconds that building it took."""
        one = workload.tensors(1, self.clock.device, tokens=tokens)
        q, k, v = (x.expand(batch, *x.shape[1:]) for x in one)
        cache, seconds = self.clock.seconds(
            lambda: KVCache.from_arrays(k, v, self.config, self.backend)
        )
        cache._may_warn = False  # the row has the error
        cache.reserve(k.shape[2] + self.config.page_size)
        return q.contiguous(), cache, seconds

    def _append_seconds(self, workload: Workload, cache: KVCache, batch: int) -> float:
        """The mean over a page of one-token appends, so that one of them seals."""
        _, k, v = workload.tensors(batch, self.clock.device, None, tokens=1)
        count = 1 if isinstance(self.clock, NoClock) else self.config.page_size
        return sum(self.clock.seconds(lambda: cache.append(k, v))[1] for _ in range(count)) / count


def _timed_backend(backend: str) -> str:
    if check_choice("backend", backend, ("auto", "cpu", "triton")) == "auto":
        return "triton" if torch.cuda.is_available() else "cpu"
    if backend == "triton" and not torch.cuda.is_available():
        raise ValueError(
            "timing backend='triton' needs a GPU: the interpreter's times mean nothing"
        )
    return backend


def _bytes_read(reads: Reads, value_bytes: int) -> int:
    """All codes and statistics, kept residuals and values, and the tail, in the cache's dtype."""
    at_16_bits = (reads.dense * reads.kept_fraction + reads.tail) / 2  # values, and the tail's keys
    return round(reads.scan + reads.kept + reads.tail + at_16_bits * (value_bytes / 2 - 1))


def _spread(name: str, times: np.ndarray) -> dict[str, Any]:
    """Columns for the median, and the 10th and 90th percentile, of times [..., rounds]."""
    low, median, high = np.quantile(times, (0.1, 0.5, 0.9), axis=-1)
    return {f"{name}_ms": median, f"{name}_ms_p10": low, f"{name}_ms_p90": high}


def _at_error(
    layers: list[Workload], truths: list[np.ndarray], preset: str, error: float
) -> tuple[dict[str, Any], Contender]:
    """A preset's columns and its contender, at the least δ whose mean error is within `error`."""
    config = Config.preset(preset)
    caches = [KVCache.from_arrays(x.k, x.v, config, "cpu") for x in layers]
    for cache in caches:
        cache._may_warn = False  # the search tries low values of δ on purpose
    queries = [np.array(x.q) for x in layers]

    def step(delta: float) -> list[Result]:
        return [decode(q, cache, delta=delta) for q, cache in zip(queries, caches, strict=True)]

    def error_at(delta: float) -> float:
        outputs = [_arrays.to_numpy(result.output).astype(np.float64) for result in step(delta)]
        return float(np.mean(list(map(relative_error, outputs, truths))))

    if (least := error_at(workloads.LARGEST_DELTA)) > error:
        raise ValueError(f"{preset} cannot reach error={error:g}: its least is {least:.3g}")
    found = least_delta(lambda delta: error_at(delta) <= error)
    reads = total(result.reads for result in step(found))
    row = {"preset": preset, "delta": found, "error": error_at(found)}
    k, v = (x[:, :, :WARM_TOKENS] for x in (layers[0].k, layers[0].v))
    small = KVCache.from_arrays(k, v, config, "cpu")
    contender = Contender(partial(step, found), partial(decode, queries[0], small, delta=found))
    return row | {"kept": reads.kept_fraction, "traffic": reads.traffic}, contender

"""The benchmark: for each workload, find the fastest dense form, then race FFD against it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import torch
from tqdm.auto import tqdm

from ffd_lab import _arrays
from ffd_lab._checks import check_choice, check_integer, check_integers, check_memory, check_number
from ffd_lab.bench import baselines, machine, workloads
from ffd_lab.bench.clock import Clock, Contender, CpuClock, GpuClock, NoClock, race, wall_seconds
from ffd_lab.bench.workloads import SHAPES, Workload
from ffd_lab.config import Config, check_config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.reference.explain import relative_error
from ffd_lab.traces import Trace

_FINALISTS = 2  # dense forms that run beside FFD; the faster in that race is the baseline
_WARM_TOKENS = 256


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
    progress: bool = True,
) -> pd.DataFrame:
    """Time every combination on synthetic data, and each layer of `trace` if one is given.

    `config` is `centered` by default. `backend` is "cpu", "triton", or "auto" for Triton if there
    is a GPU. Pass `tokens=()` for the trace alone. Returns a row for each case.
    """
    cases = plan(tokens, kept, batch, shapes, trace)
    config = Config.centered() if config is None else check_config(config)
    return pd.DataFrame(list(Bench(resolve(backend), config, rounds).rows(cases, progress)))


def resolve(backend: str) -> str:
    if check_choice("backend", backend, ("auto", "cpu", "triton")) == "auto":
        return "triton" if torch.cuda.is_available() else "cpu"
    if backend == "triton" and not torch.cuda.is_available():
        raise ValueError("timing backend='triton' needs a GPU: the interpreter's times mean nothing")
    return backend


class Case(NamedTuple):
    """A recorded workload, or what to make a synthetic one from."""

    source: Workload | tuple[str, int, float]
    batches: list[int]


def plan(tokens: Sequence[int], kept: Sequence[float], batch: Sequence[int], shapes: Sequence[str], trace: Trace | None) -> list[Case]:
    """Check all settings before anything is timed."""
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
    """One run on one back end."""

    def __init__(self, backend: str, config: Config, rounds: int) -> None:
        KVCache(config, backend)  # refuses a setting that the kernel lacks
        self.backend, self.config = backend, config
        self.rounds = check_integer("rounds", rounds, low=1)
        gpu_clock = GpuClock if torch.cuda.is_available() else NoClock
        self.clock: Clock = CpuClock() if backend == "cpu" else gpu_clock()
        self._screened: dict[tuple, dict[tuple[str, str], float]] = {}

    def rows(self, cases: Sequence[Case], progress: bool) -> Iterator[dict[str, Any]]:
        where = machine.describe(self.backend)
        for source, batches in tqdm(cases, desc="bench", unit="case", disable=not progress):
            is_ready = isinstance(source, Workload)
            workload: Any = source if is_ready else workloads.synthetic(*source, self.config)
            truth = workload.truth()
            for batch in batches:
                yield self._row(workload, truth, batch) | where
            del workload

    def _row(self, workload: Workload, truth: np.ndarray, batch: int) -> dict[str, Any]:
        _, kv_heads, tokens, head_dim = workload.k.shape
        key = (workload.q.shape, workload.k.shape, batch)
        if key not in self._screened:
            self._screened[key] = self._screen(workload, truth, batch)
        screened = self._screened[key]
        finalists = sorted(screened, key=screened.__getitem__)[:_FINALISTS]

        small_q, *small_kv = workload.tensors(1, self.clock.device, tokens=_WARM_TOKENS)
        q, *kv = workload.tensors(1, self.clock.device)
        q, k, v = q.repeat(batch, 1, 1), *(x.expand(batch, -1, -1, -1) for x in kv)
        small = KVCache.from_arrays(*small_kv, self.config, self.backend)  # type: ignore[call-arg]
        _, first_call_s = wall_seconds(lambda: decode(small_q, small))
        cache, build_s = wall_seconds(lambda: KVCache.from_arrays(k, v, self.config, self.backend))
        cache.reserve(tokens + self.config.page_size)
        new_token = k[:, :, -1:].clone(), v[:, :, -1:].clone()
        del k, v, kv
        result = decode(q, cache)

        contenders = [Contender(lambda: decode(q, cache), lambda: decode(small_q, small))]
        raced, data = [], {}
        for name, dtype in finalists:
            if dtype not in data and (not raced or self._fits(workload, batch, dtype)):
                data[dtype] = workload.tensors(batch, self.clock.device, dtype)
            if dtype in data:
                contenders.append(self._dense(name, data[dtype], workload, dtype))
                raced.append(f"{name} {dtype}")
        ours, *dense = race(self.clock, contenders, self.rounds)
        best = int(np.argmin(np.median(dense, axis=1)))
        del data, contenders

        ms, ceiling = np.median(ours), self.clock.ceiling()
        bytes_read = _bytes_read(cache, result.kept_fraction)
        output = _arrays.to_numpy(result.output).astype(np.float64)
        appends = self.config.page_size  # one of them seals a page
        append_s = np.nan
        if isinstance(self.clock, NoClock):
            first_call_s = build_s = np.nan
        else:
            _, append_s = wall_seconds(lambda: [cache.append(*new_token) for _ in range(appends)])
        return {
            **workload.labels,
            "tokens": tokens,
            "batch": batch,
            "kept": result.kept_fraction,
            "speedup": np.median(dense[best]) / ms,
            **_spread("ffd", ours),
            **_spread("dense", dense[best]),
            "dense_form": raced[best],
            "error": relative_error(output, truth).mean(),
            "bytes_read": bytes_read,
            "gb_per_s": bytes_read / ms / 1e6,
            "ceiling_gb_per_s": ceiling,
            "dense_bytes": 4 * batch * kv_heads * tokens * head_dim,
            "first_call_s": first_call_s,
            "build_s": build_s,
            "append_us": append_s / appends * 1e6,
            "dense_forms_ms": "; ".join(f"{n} {d} {t:.4g}" for (n, d), t in screened.items()),
            "query_heads": q.shape[1],
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "dtype": _arrays.dtype_name(workload.k),
            "config": repr(self.config),
            "backend": self.backend,
            "rounds": self.rounds,
        }

    def _screen(self, workload: Workload, truth: np.ndarray, batch: int) -> dict[tuple[str, str], float]:
        """The best time of each dense form and dtype that runs here and gives the right answer."""
        times = {}
        for dtype in ("bfloat16", "float16", "float32"):
            if not self._fits(workload, batch, dtype):
                continue
            data = workload.tensors(batch, self.clock.device, dtype)
            for name in baselines.forms(self.backend):
                with _unless_unsupported():
                    contender = self._dense(name, data, workload, dtype)
                    output = _arrays.to_numpy(contender.call().float()).reshape(batch, *truth.shape[1:])
                    if relative_error(output, truth).mean() < 0.25:  # 16-bit scores are this rough
                        times[name, dtype] = race(self.clock, [contender], rounds=3).min()
                contender = None  # type: ignore[assignment]
            del data
        if not times:
            raise ValueError(f"no dense form fits in memory at batch {batch} and this length")
        return times

    def _dense(self, name: str, data: list[torch.Tensor], workload: Workload, dtype: str) -> Contender:
        form = baselines.forms(self.backend)[name]
        small = workload.tensors(1, self.clock.device, dtype, tokens=_WARM_TOKENS)
        return Contender(form(*data), form(*small))

    def _fits(self, workload: Workload, batch: int, dtype: str) -> bool:
        on_card = self.clock.device == "cuda"
        if on_card:
            torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] if on_card else psutil.virtual_memory().available
        return 1.3 * 2 * batch * workload.k.size * _arrays.FLOATS[dtype].itemsize < free


@contextmanager
def _unless_unsupported() -> Iterator[None]:
    """Not every kernel takes every dtype, shape and card."""
    with warnings.catch_warnings(action="ignore"):
        try:
            yield
        except (RuntimeError, ValueError, KeyError, AssertionError, ImportError):
            return


def _bytes_read(cache: KVCache, kept_fraction: float) -> int:
    """What the method reads: all codes and statistics, kept residuals and values, and the tail."""
    store, page_size = cache._store, cache.config.page_size
    assert store is not None
    sealed = store.kv_heads * sum(length // page_size * page_size for length in cache.lengths)
    token_bytes = store.page_shapes()["residual"][-1] + store.channels * _arrays.FLOATS[store.dtype].itemsize
    return round(cache.nbytes - (1 - kept_fraction) * sealed * token_bytes)


def _spread(name: str, times: np.ndarray) -> dict[str, float]:
    low, median, high = np.quantile(times, (0.1, 0.5, 0.9))
    return {f"{name}_ms": median, f"{name}_ms_p10": low, f"{name}_ms_p90": high}

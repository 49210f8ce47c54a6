"""A real model's attention at a stated error, all layers in turn, against the memory limit."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from ffd_lab import _arrays
from ffd_lab._checks import check_choice, check_integer, check_memory, check_number
from ffd_lab.bench import baselines, machine, workloads
from ffd_lab.bench.clock import Contender, CpuClock, race
from ffd_lab.bench.rivals import Rivals
from ffd_lab.bench.workloads import WARM_TOKENS, Workload
from ffd_lab.config import PRESETS, Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import Result, decode
from ffd_lab.reference.explain import relative_error
from ffd_lab.reference.reads import total
from ffd_lab.traces import Trace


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
    error, rounds = check_number("error", error, 0, 1), check_integer("rounds", rounds, low=1)
    layers = list(workloads.recorded(trace))
    dense_bytes = sum(4 * layer.k.size for layer in layers)
    check_memory("this benchmark", dense_bytes * (4 + len(presets)))
    truths, clock = [layer.truth() for layer in layers], CpuClock()
    rows, ours = zip(*(_at_error(layers, truths, x, error) for x in presets), strict=True)
    form, dense = _fastest_dense(layers, truths[0], clock)
    times = race(clock, [*ours, dense, *clock.readers(dense_bytes)], rounds)
    read_ms, dense_ms = np.median(times[len(ours) + 1 :], axis=1).min(), np.median(times[len(ours)])
    first = layers[0].columns()
    shared = {name: first[name] for name in first if name not in ("layer", "target_kept", "shape")}
    shared |= {"layers": len(layers), "read_ms": read_ms, "dense_ms": dense_ms, "dense_form": form}
    shared |= {"read_gb_per_s": dense_bytes / read_ms / 1e6, "rounds": rounds}
    low, ms, high = np.quantile(times[: len(ours)], (0.1, 0.5, 0.9), axis=1)
    table = pd.DataFrame(list(rows)).assign(ffd_ms=ms, ffd_ms_p10=low, ffd_ms_p90=high)
    table = table.assign(over_read=read_ms / ms, over_dense=dense_ms / ms)
    return table.assign(**shared, **machine.describe("cpu"))


def _at_error(
    layers: list[Workload], truths: list[np.ndarray], preset: str, error: float
) -> tuple[dict[str, Any], Contender]:
    """A preset's columns and its contender, at the least δ whose mean error is within `error`."""
    config, first = Config.preset(preset), layers[0]
    caches = [KVCache.from_arrays(x.k, x.v, config, "cpu") for x in layers]
    queries = [np.array(x.q) for x in layers]

    def step(delta: float) -> list[Result]:
        return [decode(q, cache, delta=delta) for q, cache in zip(queries, caches, strict=True)]

    def error_at(delta: float) -> float:
        outputs = [_arrays.to_numpy(result.output).astype(np.float64) for result in step(delta)]
        return float(np.mean(list(map(relative_error, outputs, truths))))

    if (least := error_at(workloads.LARGEST_DELTA)) > error:
        raise ValueError(f"{preset} cannot reach error={error:g}: its least is {least:.3g}")
    found = workloads.least_delta(lambda delta: error_at(delta) <= error)
    reads = total(result.reads for result in step(found))
    row = {"preset": preset, "delta": found, "error": error_at(found)}
    small = KVCache.from_arrays(
        first.k[:, :, :WARM_TOKENS], first.v[:, :, :WARM_TOKENS], config, "cpu"
    )
    contender = Contender(partial(step, found), partial(decode, queries[0], small, delta=found))
    return row | {"kept": reads.kept_fraction, "traffic": reads.traffic}, contender


def _fastest_dense(
    layers: list[Workload], truth: np.ndarray, clock: CpuClock
) -> tuple[str, Contender]:
    """The form that is fastest on the first layer, on all of them."""
    times = Rivals("cpu", clock).screen(layers[0], truth, 1)
    name, dtype = min(times, key=times.__getitem__)
    form = baselines.forms("cpu")[name]
    calls: list[Callable[[], torch.Tensor]] = [form(*x.tensors(1, "cpu", dtype)) for x in layers]
    warm_up = form(*layers[0].tensors(1, "cpu", dtype, WARM_TOKENS))
    return f"{name} {dtype}", Contender(lambda: [call() for call in calls], warm_up)

"""Check the Triton kernel on a GPU, tune it and time it, within some minutes.

With no GPU the same steps run as a rehearsal in the interpreter, on tiny sizes and untimed.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ffd_lab import _arrays, reference, traces
from ffd_lab.bench import speed, workloads
from ffd_lab.bench.machine import Contender, race
from ffd_lab.config import Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import Result, decode
from ffd_lab.kernels.gpu.store import (
    Launch,
    TritonStore,
    candidate_launches,
    save_tuning,
    tuning_path,
)
from ffd_lab.reference.explain import relative_error

Log = Callable[[str], None]

_MARGIN = 2e-3  # nats from the threshold, within which a block may go either way
_SETTINGS = [
    (Config.fast(), "bfloat16"),
    (Config.centered(), "float16"),
    (Config.paper(), "bfloat16"),
    (Config.released(bits=4), "float32"),
    (Config.centered(block_size=1), "float16"),
]


def run(seconds: float, log: Log) -> Iterator[dict[str, Any]]:
    """The benchmark's rows, most telling first. None is begun that would end after `seconds`."""
    deadline = time.monotonic() + seconds
    on_gpu = torch.cuda.is_available()
    benches = [speed.Bench("triton", x, rounds=30) for x in (Config.fast(), Config.centered())]
    benches[1].rivals = benches[0].rivals  # the dense forms are screened once
    device = benches[0].clock.device
    check_steps(device, None if on_gpu else 700, log)
    check_growth(device, log)
    for bench in benches:
        shape, tokens = ("llama-8b", 1 << 17) if on_gpu else ("one-kv-head", 300)
        tune(bench, workloads.synthetic(shape, tokens, 0.02, bench.config), log)
    cases = list(product(_cases(on_gpu), benches))
    longest = 0.0
    for done, (case, bench) in enumerate(cases):
        if (start := time.monotonic()) + longest > deadline and done:
            log(f"Out of time: {len(cases) - done} of {len(cases)} cases were left out.")
            break
        yield from bench.rows([case], progress=False)
        longest = max(longest, time.monotonic() - start)
        log(f"ran case {done + 1} of {len(cases)}")
    for name, cause in benches[0].rivals.left_out().items():
        log(f"The rival {name} was left out: {cause}")


def check_steps(device: str, tokens: int | None, log: Log) -> None:
    """Compare each kind of kernel with the reference, on real attention."""
    step = workloads.Workload({}, *traces.example().inputs(18))
    for config, dtype in _SETTINGS:
        q, k, v = step.tensors(1, device, dtype, tokens)
        _compare(decode(q, KVCache.from_arrays(k, v, config, "triton")), q, k, v, config)
        log(f"agrees with the reference: {dtype}, {config}")


def check_growth(device: str, log: Log) -> None:
    """Append and decode across the end of a page. On a GPU, as replays of one CUDA graph."""
    config = Config.centered()
    start = 3 * 128 - 2
    workload = workloads.Workload({}, *traces.example().inputs(18))
    q, k, v = workload.tensors(1, device, tokens=start + 4)
    cache = KVCache.from_arrays(k[:, :, :start], v[:, :, :start], config, "triton")
    cache.reserve(k.shape[2])
    new_k, new_v = (x[:, :, start : start + 1].clone() for x in (k, v))

    def step() -> Result:
        cache.append(new_k, new_v)
        return decode(q, cache)

    result = step()  # compiles
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
    for stop in range(start + 2, k.shape[2] + 1):
        new_k.copy_(k[:, :, stop - 1 : stop])
        new_v.copy_(v[:, :, stop - 1 : stop])
        if device == "cuda":
            graph.replay()
        else:
            result = step()
        _compare(result, q, k[:, :, :stop], v[:, :, :stop], config)
    log(f"agrees while it grows, {'in a CUDA graph' if device == 'cuda' else 'with no graph'}")


def tune(bench: speed.Bench, workload: workloads.Workload, log: Log) -> None:
    """Race the ways to launch the fused kernel, and save the best of those that give the answer."""
    q, k, v = workload.tensors(1, bench.clock.device)
    cache = KVCache.from_arrays(k, v, bench.config, "triton")
    store = cast(TritonStore, cache._store)
    shape = store.shape(q.shape[1] // k.shape[1])
    expected = decode(q, cache).output

    def launched(launch: Launch) -> Tensor:
        store.launch = launch
        return decode(q, cache).output

    launches = candidate_launches(shape, store.dtype)[: None if q.is_cuda else 2]
    for launch in launches:
        if not torch.allclose(launched(launch), expected, atol=2e-3):
            raise ValueError(f"the Triton kernel is wrong here: {launch} changes its output")
    calls = [partial(launched, launch) for launch in launches]
    times = np.median(race(bench.clock, [Contender(call, call) for call in calls], 15), axis=1)
    if q.is_cuda:
        best = launches[times.argmin()]
        save_tuning(store.device.name, shape, store.dtype, best)
        log(f"tuned: {best}, {times.min():.4f} ms against {times[0]:.4f}, saved in {tuning_path()}")


def _cases(on_gpu: bool) -> list[speed.Case]:
    if not on_gpu:
        return speed.list_cases([300], [0.9], [1], ["one-kv-head"], None)
    shares, lengths = [0.01, 0.05, 0.2, 1.0], [1 << 16, 1 << 14, 1 << 12]
    return [
        *speed.list_cases([1 << 18], shares, [1, 8], ["llama-8b"], None),
        *speed.list_cases(lengths, shares, [1, 8], ["llama-8b"], traces.example()),
        *speed.list_cases([1 << 18, *lengths], shares, [1, 8], ["smollm2"], None),
        *speed.list_cases([1 << 20], [0.01], [1], ["llama-8b"], None),
    ]


def _compare(result: Result, q: Tensor, k: Tensor, v: Tensor, config: Config) -> None:
    expected = reference.explain(q, k, v, config)
    kept, output = _arrays.to_numpy(result.kept), _arrays.to_numpy(result.output.float())
    fewest, most = (expected.with_delta(config.delta + x).kept for x in (-_MARGIN, _MARGIN))
    if kept.shape != most.shape or (kept < fewest).any() or (kept > most).any():
        raise ValueError(f"the Triton kernel is wrong here: it keeps other blocks for {config}")
    error = relative_error(output, expected.output).max()
    allowed = 0.05 if (kept != expected.kept).any() else 1e-3 + torch.finfo(q.dtype).eps
    if not error < allowed:
        raise ValueError(f"the Triton kernel is wrong here: its error is {error:.2g} for {config}")

"""Properties of the CPU kernel that a race against dense attention does not show.

All use synthetic data, and `centered` unless they say otherwise.
Whatever is compared is timed in turns.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ffd_lab.bench import machine, workloads
from ffd_lab.bench.machine import Contender, CpuClock, in_turns, race
from ffd_lab.config import Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.cpu.lanes import path_environments
from ffd_lab.kernels.decode import decode

Measurement = tuple[str, float, str]  # what, how much, and the unit
_CONFIG = Config.centered()


def run(tokens: int, rounds: int) -> Iterator[dict[str, Any]]:
    costs = (compilation, fixed_cost, packing, linearity, peak_memory)
    for check in (*costs, threads, alternation, vector_paths):
        for what, value, unit in check(tokens, rounds):
            yield {"measure": what, "value": value, "unit": unit, **machine.describe("cpu")}


def compilation(tokens: int, rounds: int) -> Iterator[Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        for what in ("first cache and step ever", "first cache and step of a later process"):
            with _process({"NUMBA_CACHE_DIR": folder}) as process:
                yield what, process.submit(_first_call_seconds).result(), "s"


def fixed_cost(tokens: int, rounds: int) -> Iterator[Measurement]:
    for shape in ("llama-8b", "smollm2"):
        call = _step(shape, 1, 0)
        yield f"a call on one token, {shape}", np.median(_times_in_a_row(call)) * 1e6, "µs"


def packing(tokens: int, rounds: int) -> Iterator[Measurement]:
    _, _, k, v = workloads.synthetic("smollm2", 8192, 0.05, _CONFIG)

    def pack(config: Config) -> list[KVCache]:
        return [KVCache.from_arrays(k, v, config, "cpu") for _ in range(30)]

    for name in ("centered", "fast"):
        call = partial(pack, Config.preset(name))
        seconds = np.median([CpuClock.seconds(call)[1] for _ in range(rounds)])
        yield f"packing 30 layers of smollm2 at 8,192 tokens, {name}", seconds, "s"


def linearity(tokens: int, rounds: int) -> Iterator[Measurement]:
    """The longer caches repeat the shortest one's tokens."""
    length = tokens * 100 // 128
    _, q, k, v = workloads.synthetic("llama-8b", length, 0.05, _CONFIG)
    calls = {}
    for copies in (1, 3, 10):
        longer = KVCache(_CONFIG, "cpu")
        calls[copies * length] = partial(decode, q, longer)
        for _ in range(copies):
            longer.append(k, v)
    for total, ms in zip(calls, _race(list(calls.values()), rounds), strict=True):
        yield f"time for each token at {total:,} tokens, 5% kept", ms / total * 1e6, "ns"


def peak_memory(tokens: int, rounds: int) -> Iterator[Measurement]:
    for pieces in (1, 100) if os.path.exists("/proc/self/clear_refs") else ():
        with _process({}) as process:
            ratio = process.submit(_peak_over_packed, tokens, pieces).result()
        yield f"peak memory over the packed size, in {pieces} appends and a decode", ratio, "×"


def threads(tokens: int, rounds: int) -> Iterator[Measurement]:
    import numba

    step = _step("one-kv-head", 4 * tokens, 0.05)
    most = numba.get_num_threads()

    def on_one_thread() -> None:
        numba.set_num_threads(1)
        step()
        numba.set_num_threads(most)

    alone, together = _race([on_one_thread, step], rounds)
    yield f"one KV head: gain from {most} threads over 1", alone / together, "×"


def alternation(tokens: int, rounds: int) -> Iterator[Measurement]:
    """Whether the kernel and torch share their threads. If not, the ratio is far above 1."""
    step = _step("smollm2", 8192, 0.2)
    linear = partial(torch.nn.functional.linear, torch.ones(1, 576), torch.ones(3072, 576))
    calls = (step, linear, lambda: (step(), linear()))
    samplers = [partial(_mean_seconds, call) for call in calls]
    ours, theirs, both = np.median(in_turns(samplers, rounds), axis=1)
    yield "decode and a torch layer in turns, over the two alone", both / (ours + theirs), "×"


def vector_paths(tokens: int, rounds: int) -> Iterator[Measurement]:
    with ExitStack() as stack:
        processes = {p: stack.enter_context(_process(e)) for p, e in path_environments().items()}
        for kept in (0.01, 0.05, 0.2):
            samplers = [partial(_sample_in, x, tokens, kept) for x in processes.values()]
            times = in_turns(samplers, rounds + 1)[:, 1:]  # the first round compiles
            for path, ms in zip(processes, np.median(times, axis=1), strict=True):
                yield f"{path} at {tokens:,} tokens, {kept:.0%} kept", ms, "ms"


def _step(shape: str, tokens: int, kept: float) -> Callable[[], Any]:
    _, q, k, v = workloads.synthetic(shape, tokens, kept, _CONFIG)
    return partial(decode, q, KVCache.from_arrays(k, v, _CONFIG, "cpu"))


def _race(calls: list[Callable[[], Any]], rounds: int) -> np.ndarray:
    warm_up = _step("llama-8b", workloads.WARM_TOKENS, 0.05)
    return np.median(race(CpuClock(), [Contender(c, warm_up) for c in calls], rounds), axis=1)


def _times_in_a_row(call: Callable[[], Any]) -> np.ndarray:
    stamps = []
    for _ in range(100):
        call()
        stamps.append(time.perf_counter())
    return np.diff(stamps[10:])


def _mean_seconds(call: Callable[[], Any]) -> float:
    return _times_in_a_row(call).mean()


def _sample_in(process: ProcessPoolExecutor, tokens: int, kept: float) -> float:
    return process.submit(_sample_ms, tokens, kept).result()


def _process(environment: dict[str, str]) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"), _set_environment, (environment,))


# The rest runs in other processes.


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def _first_call_seconds() -> float:
    _, q, k, v = workloads.synthetic("smollm2", 4096, 0.05, _CONFIG)  # enough to start the threads
    return CpuClock.seconds(lambda: decode(q, KVCache.from_arrays(k, v, _CONFIG, "cpu")))[1]


def _peak_over_packed(tokens: int, pieces: int) -> float:
    def kilobytes(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    _step("llama-8b", workloads.WARM_TOKENS, 0.05)()
    _, q, k, v = workloads.synthetic("llama-8b", tokens, 0.05, _CONFIG)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = kilobytes("VmRSS")
    packed = KVCache(_CONFIG, "cpu")
    for piece in zip(np.array_split(k, pieces, 2), np.array_split(v, pieces, 2), strict=True):
        packed.append(*piece)
    decode(q, packed)
    return (kilobytes("VmHWM") - before) * 1024 / packed.nbytes


def _sample_ms(tokens: int, kept: float) -> float:
    time.sleep(0.05)  # until the threads of the last process have stopped spinning
    return _sampler(tokens, kept)()


@lru_cache(maxsize=1)
def _sampler(tokens: int, kept: float) -> Callable[[], float]:
    warm_up = _step("llama-8b", workloads.WARM_TOKENS, kept)
    return CpuClock().sampler(Contender(_step("llama-8b", tokens, kept), warm_up))

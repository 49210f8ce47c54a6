"""The machine that a benchmark runs on: its description, and clocks that time cold data on it."""

import math
import platform
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ffd_lab import _about


def describe(backend: str) -> dict[str, str | int]:
    """The columns of a result that say where and when it was measured."""
    if backend == "triton":
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        compiler = "triton"
        details = {"cuda": str(torch.version.cuda)}
    else:
        from ffd_lab.kernels.cpu.lanes import host

        hardware = processor_name()
        compiler = "numba"
        details = {"vector_path": host().path}
    versions = [f"ffd_lab {_about.VERSION}", f"python {platform.python_version()}"]
    versions += [f"{name} {version(name)}" for name in ("torch", compiler)]
    return {
        "hardware": hardware,
        **details,
        "threads": torch.get_num_threads(),
        "versions": "; ".join(versions),
        "date": datetime.now(UTC).date().isoformat(),
    }


def processor_name() -> str:
    from llvmlite.binding import get_host_cpu_name

    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return f"{name.strip()} ({get_host_cpu_name()})"


class Contender(NamedTuple):
    """A call to time."""

    call: Callable[[], Any]
    # The same code on other, tiny data. Emptying the caches evicts the interpreter too, and
    # running this brings it back, so that what is timed is cold data and warm code.
    warm_up: Callable[[], Any]


class CpuClock:
    """Times calls by the wall clock, after reading a buffer that flushes the caches."""

    device = "cpu"

    def __init__(self) -> None:
        self._flush_buffer = torch.ones(max(256 << 20, 4 * _last_level_cache_bytes()) // 4)

    def sampler(self, contender: Contender) -> Callable[[], float]:
        """A function that times one call, in milliseconds."""

        def sample() -> float:
            self._flush_buffer.sum()
            for _ in range(3):
                contender.warm_up()
            start = time.perf_counter()
            contender.call()
            return (time.perf_counter() - start) * 1e3

        return sample

    @staticmethod
    def seconds(call: Callable[[], Any]) -> tuple[Any, float]:
        """The result and the wall time of one call, as the caches happen to be."""
        start = time.perf_counter()
        return call(), time.perf_counter() - start

    def ceiling(self) -> float:
        """The best GB/s that all threads reach when they only read memory."""
        times = race(self, _readers(self._flush_buffer), rounds=7)
        return self._flush_buffer.nbytes / times.min() / 1e6

    def readers(self, size: int) -> list[Contender]:
        """Ways to read that many bytes and do next to nothing with them."""
        return _readers(torch.from_numpy(np.ones(size // 8 * 2, np.float32)))  # on huge pages


class GpuClock:
    """Times replays of a CUDA graph, as a serving engine would run the step."""

    device = "cuda"

    def __init__(self) -> None:
        self._flush_buffer = torch.ones(1 << 28, device="cuda")  # 1 GiB, far more than any L2

    def sampler(self, contender: Contender) -> Callable[[], float]:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            contender.call()  # compiles, which a capture must not do
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            contender.call()

        def sample(alive: Contender = contender) -> float:  # the graph reads the call's tensors
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._flush_buffer.sum()  # also keeps the card busy while the rest is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end)

        return sample

    def seconds(self, call: Callable[[], Any]) -> tuple[Any, float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = call()
        torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def ceiling(self) -> float:
        target = torch.empty_like(self._flush_buffer)
        moves = (self._flush_buffer.sum, lambda: target.copy_(self._flush_buffer))
        read, copy = race(self, [Contender(move, move) for move in moves], rounds=7).min(axis=1)
        return self._flush_buffer.nbytes / min(read, copy / 2) / 1e6


class NoClock:
    """For a rehearsal in Triton's interpreter, whose times mean nothing: calls run, untimed."""

    device = "cpu"

    def sampler(self, contender: Contender) -> Callable[[], float]:
        contender.call()
        return lambda: math.nan

    def seconds(self, call: Callable[[], Any]) -> tuple[Any, float]:
        return call(), math.nan

    def ceiling(self) -> float:
        return math.nan


Clock = CpuClock | GpuClock | NoClock


def race(clock: Clock, contenders: Sequence[Contender], rounds: int) -> np.ndarray:
    """Time the contenders on cold data: milliseconds [contenders, rounds]."""
    return in_turns([clock.sampler(contender) for contender in contenders], rounds)


def in_turns(samplers: Sequence[Callable[[], float]], rounds: int) -> np.ndarray:
    """Samples [samplers, rounds]. They take turns, so that a slow period hits all alike."""
    return np.array([[sample() for sample in samplers] for _ in range(rounds)]).T


def _last_level_cache_bytes() -> int:
    """The processor's largest cache, or a generous guess where the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    kilobytes = [int(path.read_text().strip().removesuffix("K")) for path in sizes]
    return max(kilobytes, default=96 << 10) << 10


def _readers(memory: torch.Tensor) -> list[Contender]:
    first, second = memory.chunk(2)
    return [Contender(read, lambda: None) for read in (memory.sum, lambda: first @ second)]

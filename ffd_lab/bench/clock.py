"""Timing calls on data that is not in any cache, and the bandwidth that such data can reach."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ffd_lab.bench.machine import last_level_cache_bytes

Call = Callable[[], Any]


class Contender(NamedTuple):
    call: Call
    # The same code on other, tiny data. Emptying the caches evicts the interpreter too, and
    # running this brings it back, so that what is timed is cold data and warm code.
    warm_up: Call


class CpuClock:
    device = "cpu"

    def __init__(self) -> None:
        self._ballast = torch.ones(max(256 << 20, 4 * last_level_cache_bytes()) // 4)

    def sampler(self, contender: Contender) -> Callable[[], float]:
        """A function that times one call, in milliseconds."""

        def sample() -> float:
            self._ballast.sum()
            for _ in range(3):
                contender.warm_up()
            start = time.perf_counter()
            contender.call()
            return (time.perf_counter() - start) * 1e3

        return sample

    @staticmethod
    def seconds(call: Call) -> tuple[Any, float]:
        """The result and the wall time of one call, as the caches happen to be."""
        start = time.perf_counter()
        return call(), time.perf_counter() - start

    def ceiling(self) -> float:
        """The best GB/s that all threads reach when they only read memory."""
        times = race(self, _readers(self._ballast), rounds=7)
        return self._ballast.nbytes / times.min() / 1e6

    def readers(self, size: int) -> list[Contender]:
        """Ways to read that many bytes and do next to nothing with them."""
        return _readers(torch.from_numpy(np.ones(size // 8 * 2, np.float32)))  # on huge pages


def _readers(memory: torch.Tensor) -> list[Contender]:
    first, second = memory.chunk(2)
    return [Contender(read, lambda: None) for read in (memory.sum, lambda: first @ second)]


class GpuClock:
    """Times replays of a CUDA graph, as a serving engine would run the step."""

    device = "cuda"

    def __init__(self) -> None:
        self._ballast = torch.ones(1 << 28, device="cuda")  # 1 GiB, many times any L2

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
            self._ballast.sum()  # also keeps the card busy while the rest is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return start.elapsed_time(end)

        return sample

    def seconds(self, call: Call) -> tuple[Any, float]:
        torch.cuda.synchronize()
        start, result = time.perf_counter(), call()
        torch.cuda.synchronize()
        return result, time.perf_counter() - start

    def ceiling(self) -> float:
        target = torch.empty_like(self._ballast)
        moves = (self._ballast.sum, lambda: target.copy_(self._ballast))
        read, copy = race(self, [Contender(move, move) for move in moves], rounds=7).min(axis=1)
        return self._ballast.nbytes / min(read, copy / 2) / 1e6


class NoClock:
    """For a rehearsal in Triton's interpreter, whose times mean nothing: calls run, untimed."""

    device = "cpu"

    def sampler(self, contender: Contender) -> Callable[[], float]:
        contender.call()
        return lambda: math.nan

    def seconds(self, call: Call) -> tuple[Any, float]:
        return call(), math.nan

    def ceiling(self) -> float:
        return math.nan


Clock = CpuClock | GpuClock | NoClock


def race(clock: Clock, contenders: Sequence[Contender], rounds: int) -> np.ndarray:
    """Milliseconds [contenders, rounds]. They take turns, so that a slow spell hits all alike."""
    samplers = [clock.sampler(contender) for contender in contenders]
    return np.array([[sample() for sample in samplers] for _ in range(rounds)]).T

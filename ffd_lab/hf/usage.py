"""What the sparse steps of a run read."""

from collections.abc import Callable
from typing import NamedTuple

from ffd_lab.reference.reads import Reads


class Record(NamedTuple):
    layer: int
    step: int
    tokens: int  # of the longest sequence
    cache_bytes: int
    reads: Reads


class Usage:
    """Steps are counted only when someone asks, since counting one waits for the GPU."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        self._backlog: list[tuple[int, int, int, int, Callable[[], Reads]]] = []
        self._steps: dict[int, int] = {}

    def add(self, layer: int, tokens: int, cache_bytes: int, count: Callable[[], Reads]) -> None:
        step = self._steps[layer] = self._steps.get(layer, -1) + 1
        self._backlog.append((layer, step, tokens, cache_bytes, count))

    def records(self) -> list[Record]:
        self._records += [Record(*entry[:4], entry[4]()) for entry in self._backlog]
        self._backlog = []
        return self._records

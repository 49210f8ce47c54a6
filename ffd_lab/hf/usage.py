"""What the sparse steps of a run read."""

from collections.abc import Callable
from typing import NamedTuple

from ffd_lab.reference.reads import Reads

_BACKLOG = 256  # results wait to be counted, since counting one waits for the GPU


class Record(NamedTuple):
    layer: int
    step: int
    tokens: int  # of the longest sequence
    cache_bytes: int
    reads: Reads


class Usage:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._backlog: list[tuple[int, int, int, int, Callable[[], Reads]]] = []
        self._steps: dict[int, int] = {}

    def add(self, layer: int, tokens: int, cache_bytes: int, count: Callable[[], Reads]) -> None:
        step = self._steps[layer] = self._steps.get(layer, -1) + 1
        self._backlog.append((layer, step, tokens, cache_bytes, count))
        if len(self._backlog) >= _BACKLOG:
            self.records()

    def records(self) -> list[Record]:
        backlog, self._backlog = self._backlog, []
        self._records += [Record(*entry[:4], entry[4]()) for entry in backlog]
        return self._records

"""What the sparse steps of a run read."""

import math
from collections.abc import Callable
from typing import NamedTuple

_BACKLOG = 256  # results wait to be counted, since counting one waits for the GPU


class Record(NamedTuple):
    layer: int
    step: int
    tokens: int  # of the longest sequence
    cache_bytes: int
    kept: int  # blocks or tokens
    offered: int
    traffic: float


class Usage:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._backlog: list[tuple[int, int, int, int, Callable[[], tuple[int, int, float]]]] = []
        self._steps: dict[int, int] = {}

    def add(
        self, layer: int, tokens: int, cache_bytes: int, count: Callable[[], tuple[int, int, float]]
    ) -> None:
        """`count` gives the last three fields of a record."""
        step = self._steps[layer] = self._steps.get(layer, -1) + 1
        self._backlog.append((layer, step, tokens, cache_bytes, count))
        if len(self._backlog) >= _BACKLOG:
            self.records()

    def records(self) -> list[Record]:
        backlog, self._backlog = self._backlog, []
        self._records += [Record(*entry[:4], *entry[4]()) for entry in backlog]
        return self._records


def kept_fraction(records: list[Record]) -> float:
    return _share(sum(record.kept for record in records), records)


def traffic(records: list[Record]) -> float:
    return _share(sum(record.traffic * record.offered for record in records), records)


def _share(amount: float, records: list[Record]) -> float:
    """Of all that was offered. Steps with no sealed page are dense, so 1; with no step, NaN."""
    if offered := sum(record.offered for record in records):
        return amount / offered
    return 1.0 if records else math.nan

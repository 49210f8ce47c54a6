"""What the sparse steps of a run read."""

import math
from typing import NamedTuple

from ffd_lab.config import Config
from ffd_lab.kernels.decode import Result
from ffd_lab.reference import traffic

_BACKLOG = 256  # results wait to be counted, since counting one waits for the GPU


class Record(NamedTuple):
    layer: int
    step: int
    tokens: int  # of the longest sequence
    cache_bytes: int
    kept_blocks: int
    blocks: int


class Usage:
    def __init__(self) -> None:
        self._records: list[Record] = []
        self._backlog: list[tuple[int, int, int, int, Result]] = []
        self._steps: dict[int, int] = {}

    def add(self, layer: int, tokens: int, cache_bytes: int, result: Result) -> None:
        step = self._steps[layer] = self._steps.get(layer, -1) + 1
        self._backlog.append((layer, step, tokens, cache_bytes, result))
        if len(self._backlog) >= _BACKLOG:
            self.records()

    def records(self) -> list[Record]:
        backlog, self._backlog = self._backlog, []
        self._records += [Record(*entry[:4], *entry[4]._count()) for entry in backlog]
        return self._records


def kept_fraction(records: list[Record]) -> float:
    """Of all sealed blocks. Steps with no sealed page are dense, so 1; with no step, NaN."""
    if blocks := sum(record.blocks for record in records):
        return sum(record.kept_blocks for record in records) / blocks
    return 1.0 if records else math.nan


def traffic_of(records: list[Record], config: Config) -> float:
    kept = kept_fraction(records)
    return traffic(kept, config) if any(record.blocks for record in records) else kept

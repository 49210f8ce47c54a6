"""What the kernel knows at compile time, and where it finds its arrays at run time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ffd_lab.config import Config
from ffd_lab.kernels.cpu.ir import Array, Value, size_of, unrolled
from ffd_lab.kernels.cpu.target import Target
from ffd_lab.reference.reads import LINE
from ffd_lab.reference.selection import channel_count, exact_keys

SPAN = 1024  # tokens that are scanned before any of them is attended
TILE = 16  # tokens or channels that fill the widest register
BATCH = 64  # kept tokens that are attended together. Their rows are prefetched that far ahead.
QUAD = 4  # bytes that one lane multiplies and sums


@dataclass(frozen=True)
class Plan:
    target: Target
    config: Config
    dtype: str
    head_dim: int
    channels: int
    group: int = 1
    query_dtype: str = "float32"  # and the output's

    @property
    def lanes(self) -> int:
        return self.target.lanes

    @property
    def width(self) -> int:
        """Query heads that share each load: at most four."""
        return math.ceil(self.group / math.ceil(self.group / 4))

    @property
    def heads(self) -> int:
        """The group, filled up to whole widths with copies of its last head."""
        return math.ceil(self.group / self.width) * self.width

    @property
    def by_channel(self) -> bool:
        """Whether codes lie channel by channel, so that a scan can leave some out."""
        return self.config.scan_channels < 1

    @property
    def scanned(self) -> int:
        """Channels in the scan, filled up to whole tiles."""
        count = channel_count(self.head_dim, self.config)
        return math.ceil(count / TILE) * TILE if self.by_channel else self.channels

    @property
    def span_pages(self) -> int:
        return SPAN // self.config.page_size

    @property
    def run(self) -> int:
        """The bytes of one channel of a page. Plane p of byte i is token p · run + i."""
        return max(TILE, self.config.page_size * self.config.bits // 8)

    def head_groups(self) -> Iterator[list[Any]]:
        for first in unrolled(self.heads, self.width, most=1):
            yield [first + i for i in range(self.width)]

    def registers(self) -> Any:
        """The first channel of each register."""
        return unrolled(self.channels, self.lanes)

    @cached_property
    def span(self) -> "Layout":
        """What is stored of one span of one KV head. `Store` says what the arrays hold."""
        config, pages, channels = self.config, self.span_pages, self.channels
        by_token = "int32", pages, channels * config.bits // 32, config.page_size
        residual = "fp8" if config.residual == "fp8" else "int8"
        return Layout(
            codes=("int8", channels, pages, self.run) if self.by_channel else by_token,
            statistics=("float16", pages, 1 + (config.quantizer == "centered"), channels),
            means=(self.dtype, pages * (config.compensate and config.mean_of == "page"), channels),
            units=("bfloat16", SPAN * (config.value_bits == 8)),
            residual=(residual, SPAN * (config.residual != "none"), channels),
            v=("int8" if config.value_bits == 8 else self.dtype, SPAN, channels),
        )


class Layout:
    """Arrays that lie one after another, each on lines of its own."""

    def __init__(self, **arrays: tuple[Any, ...]) -> None:
        """Each is given as its kind and then its shape."""
        self.arrays, self.size = {}, 0
        for name, (kind, *shape) in arrays.items():
            self.arrays[name] = self.size, kind, shape
            self.size += math.ceil(math.prod(shape) * size_of(kind) / LINE) * LINE


class Record(NamedTuple):
    """The arrays of a layout at some address, as attributes."""

    layout: Layout
    address: Value

    def __getattr__(self, name: str) -> Array:
        offset, kind, shape = self.layout.arrays[name]
        return Array.at(self.address, "int8")[offset:].seen_as(kind, *shape[1:])


Span = Record


class Head(NamedTuple):
    """One KV head of one sequence."""

    first_span: Span
    stride: Value  # from one span to the next
    tail: Array  # [page_size, C]
    sink: Array  # [exact keys, C]
    value_sum: Array  # [C], over the sealed pages
    length: Value

    def span(self, index: Any) -> Span:
        return Span(self.first_span.layout, self.first_span.address + self.stride * index)


class Cache(NamedTuple):
    """The first of a program's arguments. Those in capitals are addresses."""

    SPANS: Any  # [spans, B, Hkv], each a `Plan.span`
    TAILS: Any
    SINKS: Any
    VALUE_SUMS: Any
    LENGTHS: Any  # int64 [B]
    kv_heads: Any
    rows: Any  # B · Hkv

    def head(self, plan: Plan, row: Value) -> Head:
        config, channels = plan.config, plan.channels
        return Head(
            Span(plan.span, self.SPANS + row * plan.span.size),
            self.rows * plan.span.size,
            Array.at(self.TAILS, plan.dtype, config.page_size, channels)[row],
            Array.at(self.SINKS, plan.dtype, exact_keys(config), channels)[row],
            Array.at(self.VALUE_SUMS, "float32", channels)[row],
            Array.at(self.LENGTHS, "int64").load(row // self.kv_heads),
        )

"""What a program knows at compile time, and where it finds its arguments and arrays at run time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

from ffd_lab.config import Config
from ffd_lab.kernels.cpu import ir
from ffd_lab.kernels.cpu.ir import Array, Index, Value, Variable
from ffd_lab.kernels.cpu.lanes import Target
from ffd_lab.reference.reads import LINE
from ffd_lab.reference.selection import channel_count, exact_keys

SPAN = 1024  # tokens that are scanned before any of them is attended
TILE = 16  # tokens or channels that fill the widest register
BATCH = 64  # kept tokens that are attended together
QUAD = 4  # bytes that one lane multiplies and sums
ENDS = 2  # parts of a softmax that the ends make: the tail's and the exact sink's
# A program's phases, as bits. All threads finish one before the next, and one thread runs the last.
FIRST, SECOND, LAST = 1, 2, 4


@dataclass(frozen=True)
class Spec:
    """All that a program is compiled for."""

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
    def keys_at_once(self) -> int:
        """How many listed tokens are scored together: 2 or 4, as the registers allow."""
        return min(4, self.target.accumulators // self.width) // 2 * 2

    @property
    def by_channel(self) -> bool:
        """Whether codes lie channel by channel, so that a scan can leave some out."""
        return self.config.scan_channels < 1

    @property
    def in_pairs(self) -> bool:
        """Whether the scan of candidates.py takes the place of the usual one."""
        fits = 8 <= self.lanes <= self.run // 2 and self.scanned << self.config.bits <= 512
        return self.by_channel and self.config.sample and fits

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

    def parts(self, splits: Any) -> Any:
        """How many softmaxes a KV head has: the ends', each split's, and those of what it skips."""
        return splits * (2 if self.config.adds_mean else 1) + ENDS

    def head_groups(self) -> Iterator[list[Index]]:
        """The query heads, a width at a time."""
        for first in ir.unrolled(self.heads, self.width, most=1):
            yield [first + i for i in range(self.width)]

    def registers(self) -> Iterable[Index]:
        """The first channel of each register."""
        return ir.unrolled(self.channels, self.lanes)

    @cached_property
    def span(self) -> "Struct":
        """What is stored of one span of one KV head. `PackedStore` says what the arrays hold."""
        config = self.config
        pages, channels = self.span_pages, self.channels
        by_token = "int32", pages, channels * config.bits // 32, config.page_size
        residual = "fp8" if config.residual == "fp8" else "int8"
        has_means = config.adds_mean and config.mean_of == "page"
        return Struct(
            codes=("int8", channels, pages, self.run) if self.by_channel else by_token,
            statistics=("float16", pages, 2 if config.quantizer == "centered" else 1, channels),
            means=(self.dtype, pages if has_means else 0, channels),
            units=("bfloat16", SPAN if config.value_bits == 8 else 0),
            residual=(residual, 0 if config.residual == "none" else SPAN, channels),
            v=("int8" if config.value_bits == 8 else self.dtype, SPAN, channels),
        )


class Struct:
    """Arrays that lie one after another, each on lines of its own."""

    def __init__(self, **arrays: tuple[Any, ...]) -> None:
        """Each is given as its kind and then its shape."""
        self.arrays = {}
        self.size = 0
        for name, (kind, *shape) in arrays.items():
            self.arrays[name] = self.size, kind, shape
            self.size += math.ceil(math.prod(shape) * ir.size_of(kind) / LINE) * LINE


class StructPointer(NamedTuple):
    """The arrays of a struct at some address, as attributes."""

    struct: Struct
    address: Value

    def __getattr__(self, name: str) -> Array:
        offset, kind, shape = self.struct.arrays[name]
        return Array.at(self.address, "int8")[offset:].seen_as(kind, *shape[1:])


# Pointers to `Spec.span`, and to the structs of these names in `Workspace`.
Span: TypeAlias = StructPointer
Work: TypeAlias = StructPointer
Query: TypeAlias = StructPointer
Softmax: TypeAlias = StructPointer


class KVHead(NamedTuple):
    """One KV head of one sequence."""

    first_span: Span
    stride: Value  # from one span to the next
    tail: Array  # [page_size, C]
    sink: Array  # [exact keys, C]
    value_sum: Array  # [C], over the sealed pages
    length: Value

    def span(self, index: Index) -> Span:
        return Span(self.first_span.struct, self.first_span.address + self.stride * index)


class CacheArguments(NamedTuple):
    """The first of a program's arguments. Those in capitals are addresses."""

    SPANS: Value  # [spans, B, Hkv], each a `Spec.span`
    TAILS: Value
    SINKS: Value
    VALUE_SUMS: Value
    LENGTHS: Value  # int64 [B]
    kv_heads: Value
    rows: Value  # B · Hkv

    def head(self, spec: Spec, row: Value) -> KVHead:
        return KVHead(
            Span(spec.span, self.SPANS + row * spec.span.size),
            self.rows * spec.span.size,
            Array.at(self.TAILS, spec.dtype, spec.config.page_size, spec.channels)[row],
            Array.at(self.SINKS, spec.dtype, exact_keys(spec.config), spec.channels)[row],
            Array.at(self.VALUE_SUMS, "float32", spec.channels)[row],
            Array.at(self.LENGTHS, "int64").load(row // self.kv_heads),
        )


class Worker:
    """One thread of a running program: its arguments, and its share of each phase's tasks."""

    def __init__(self, arguments: Value, phases: Value) -> None:
        # Before the arguments come a flag for refusals, and the tasks taken in each phase.
        self._numbers = Array.at(arguments, "int64")
        self._phases = phases
        self._next = itertools.count(3)

    def take(self, kind: Any) -> Any:
        """The next arguments, as a named tuple."""
        return kind(*(self._numbers.load(next(self._next)) for _ in kind._fields))

    def tasks(self, phase: int, total: Index) -> Iterator[Value]:
        """A loop in one phase, in which each thread takes the next number that no other has."""
        with ir.when((self._phases & phase).differs(0) & ~self.has_refused()):
            if phase == LAST:
                yield from ir.loop(0, total)
                return
            task = Variable(self._numbers[phase:].count_up())
            for _ in ir.as_long_as(lambda: task.value < total):
                yield task.value
                task.value = self._numbers[phase:].count_up()

    def refuse(self, condition: Value) -> None:
        """If the condition holds, no later phase runs."""
        with ir.when(condition):
            self._numbers.store(ir.constant(1), 0)

    def has_refused(self) -> Value:
        return self._numbers.load(0).differs(0)


class Workspace(NamedTuple):
    """Each thread has a `Work` and a spare softmax. Each KV head has a `Query` and some parts."""

    work: Struct
    query: Struct
    softmax: Struct

    def thread_size(self) -> int:
        return self.work.size + self.softmax.size

    def row_size(self, parts: Any) -> Any:
        return parts * self.softmax.size + self.query.size

    def of_thread(self, address: Value) -> tuple[Work, Softmax]:
        return Work(self.work, address), Softmax(self.softmax, address + self.work.size)

    def part(self, query: Query, index: Index) -> Softmax:
        return Softmax(self.softmax, query.address + self.row_size(index))


@lru_cache(256)
def workspace_of(spec: Spec) -> Workspace:
    heads = spec.heads
    scanned = spec.scanned
    pages = spec.span_pages + 1
    paired = spec.span_pages if spec.in_pairs else 0
    # A thread's notes on the span at hand. The last of the pages is for exact scans.
    work = Struct(
        digits=("int32", pages, heads, scanned // QUAD, QUAD),  # each word: a digit of 4 channels
        unit=("float32", pages, heads),
        base=("float32", pages, heads),
        margin=("float32", pages),
        folded=("float32", pages, heads, scanned),  # q·step
        offset=("float32", pages, heads),  # the gap of a token whose codes are all 0
        # If codes lie by channel, the chosen ones again, four to a lane.
        quads=("int32", pages if spec.by_channel else 0, scanned // QUAD, spec.run),
        # The same for candidates.py, two channels to a lane. Each int32 has its 16 bits twice.
        pairs=("int16", paired, scanned // 2, spec.run),
        pair_digits=("int32", paired, heads, scanned // 2),
        pair_base=("int32", paired, heads),
        to_units=("int32", paired),
        scores=("float32", heads, SPAN + TILE),  # rows 4 kB apart would share cache sets
        sure=("int8", SPAN // 8),  # a bit for each token
        maybe=("int8", SPAN // 8),
        listed=("int32", SPAN + 2 * BATCH),  # the tokens to attend
        waiting=("int64", 1),  # how many
        gaps=("float32", SPAN + TILE),  # with sampling: the log of the probability of each
        weights=("float32", heads, BATCH),
    )
    # What all threads know of one KV head's queries.
    query = Struct(
        q=("float32", heads, spec.channels),  # scaled
        threshold=("float32", heads),
        chosen=("int32", scanned),  # the channels that the scan reads, if not all
        chosen_q=("float32", heads, scanned),
    )
    # A running softmax over some of the tokens.
    softmax = Struct(
        peak=("float32", heads),  # what the weights are relative to
        total=("float32", heads),  # the sum of 2 ** (score - peak)
        unread=("float32", heads),  # the part of that which stands for tokens that were not read
        output=("float32", heads, spec.channels),  # the sum of 2 ** (score - peak) · value
    )
    return Workspace(work, query, softmax)

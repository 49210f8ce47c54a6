"""The CPU back end: a cache in main memory, with appends and steps in compiled code."""

import math
from array import array
from dataclasses import replace
from functools import partial
from threading import local
from typing import Any

import numpy as np

from ffd_lab import _arrays
from ffd_lab._arrays import FLOATS, KEY_LIMIT, Array, to_numpy
from ffd_lab.config import Config
from ffd_lab.kernels.cpu import append, kernel, threads
from ffd_lab.kernels.cpu.compiler import Emit, Program, compiled
from ffd_lab.kernels.cpu.plan import SPAN, Cache, Plan
from ffd_lab.kernels.cpu.target import host
from ffd_lab.kernels.cpu.work import Memory, memory_of
from ffd_lab.kernels.host import HostStore
from ffd_lab.kernels.memory import GrowingArray
from ffd_lab.kernels.store import Delta, Step
from ffd_lab.reference.reads import LINE

_KEYS_PER_THREAD = 1 << 17  # with fewer numbers to read, waking a thread costs more than it saves
_SPLITS_PER_THREAD = 6  # heads differ in what they keep, and this many tasks even that out
_DTYPES: dict[str, Any] = FLOATS | {
    "int8": np.dtype(np.int8),
    "fp8": np.dtype(np.uint8),
    "int32": np.dtype("u4"),
}


class _Room(local):
    """Working memory. All of a thread's steps share it, so it stays in the processor's cache."""

    size = 0

    def address(self, size: int) -> int:
        if size > self.size:
            self._memory = np.empty(size + LINE, np.uint8)
            self._start, self.size = self._memory.ctypes.data + LINE & -LINE, size
        return self._start


_room = _Room()


class CpuStore(HostStore):
    """All of a span of one KV head lies together, as `Plan.span` says, in one growing array.

    That gives the kernel constant strides, and lets even a short cache lie on huge pages.
    """

    def __init__(self, config: Config, k: Array, dtype: str) -> None:
        super().__init__(config, k, dtype)
        heads = self.batch, self.kv_heads
        self.paged = {"spans": GrowingArray((*heads, self._plan().span.size), np.uint8)}
        self.value_sum = np.zeros((*heads, self.channels), np.float32)
        self._programs: dict[tuple, tuple[Program, Plan, Memory]] = {}

    @property
    def lengths(self) -> list[int]:
        """The compiled append counts, so that an interrupt cannot part them from the tails."""
        return self._lengths.tolist()

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        self._lengths = array("q", lengths)
        self._located: tuple[Cache, tuple] | None = None

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        keys, values, counted = to_numpy(k), to_numpy(v), array("q", counts)
        if keys.itemsize == 8:
            _arrays.check_tokens(k, v, counts)
            with np.errstate(over="ignore"):  # in the padding
                keys, values = keys.astype(np.float32), values.astype(np.float32)
        both = [x if x.strides[3] == x.itemsize else x.copy() for x in (keys, values)]
        tokens = [n for x in both for n in (x.ctypes.data, *x.strides[:3])]
        count = threads.available(min(self.batch * self.kv_heads, keys.size // _KEYS_PER_THREAD))
        if not self._run(self._program(append.append)[0], count, *tokens, _address(counted)):
            _arrays.check_tokens(k, v, counts)  # names the cause

    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        given, (batch, heads, _), size = to_numpy(q), q.shape, self.config.page_size
        if given.itemsize == 8:
            _arrays.check_finite("q", given, KEY_LIMIT)
            given = given.astype(np.float32)
        given, output = np.ascontiguousarray(given), np.empty(given.shape, given.dtype)
        program, plan, memory = self._program(kernel.step, heads // self.kv_heads, given.dtype)
        lengths, rows = self.lengths, batch * self.kv_heads
        spans = -(-(max(lengths) // size * size) // SPAN)
        count = threads.available(sum(lengths) * self.kv_heads * self.channels // _KEYS_PER_THREAD)
        splits = min(spans, -(-_SPLITS_PER_THREAD * count // rows) if count > 1 else 1)
        numbers = array("d", (scale, *(delta if isinstance(delta, tuple) else [delta] * heads)))
        if sink_logits is None:
            numbers.extend([-math.inf] * heads)
        else:
            numbers.extend(_arrays.checked_sink_logits(sink_logits, heads))
        mass, tallies = array("f", bytes(4 * batch * heads)), array("q", bytes(8 * 3 * batch))
        kept = array("B", bytes(rows * spans * SPAN // 8))
        of_rows = rows * memory.row_size(kernel.parts_of(plan, splits))
        room = _room.address(of_rows + count * memory.thread_size())
        small: Any = numbers, mass, kept, tallies
        arrays = given.ctypes.data, output.ctypes.data, *map(_address, small)
        if not self._run(program, count, *arrays, room, room + of_rows, spans, splits):
            _arrays.check_finite("q", given, KEY_LIMIT)  # names the cause
        skipped = np.ndarray((batch, heads), np.float32, mass) if self.config.compensate else None
        blocks = partial(_blocks, kept, self.kv_heads, lengths, self.config)
        counted = np.ndarray((batch, 3), np.int64, tallies)
        return Step(output, blocks, counted, self.kv_heads, skipped)

    def reserve(self, tokens: int) -> None:
        super().reserve(tokens)
        self.capacity += -self.capacity % (SPAN // self.config.page_size)  # room comes in spans

    def select(self, sequences: list[int]) -> None:
        self.value_sum, self._located = self.value_sum[sequences], None
        super().select(sequences)

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and compiled code are this process's own."""
        return vars(self) | {"_programs": {}, "_located": None}

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        size, before = self.config.page_size, self.lengths
        super()._rewind(lengths, tails)
        unsealed = any(a // size != b // size for a, b in zip(before, lengths, strict=True))
        if unsealed and self.config.compensate and self.config.mean_of == "all":
            self._run(self._program(append.sum_values)[0], 1)

    def _grow(self, pages: int) -> None:
        self._located = None
        self.paged["spans"].grow(math.ceil(pages * self.config.page_size / SPAN))

    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        if name not in (plan := self._plan()).span.arrays:
            return getattr(self, name)[index]
        (offset, kind, shape), (pages, sequence) = plan.span.arrays[name], index
        spans = self.paged["spans"].array[:, sequence, :, offset:]
        stored = spans[..., : math.prod(shape) * _DTYPES[kind].itemsize].view(_DTYPES[kind])
        span, page = np.divmod(np.arange(pages.start, pages.stop), plan.span_pages)
        if name == "codes" and plan.by_channel:
            return stored.reshape(*stored.shape[:2], *shape).view(np.uint8)[span, :, :, page]
        one = shape[1:] if name == "codes" else self.page_shapes()[name][2:]
        return stored.reshape(*stored.shape[:2], plan.span_pages, *one)[span, :, page]

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        if not (plan := self._plan()).by_channel:
            return super()._unpack(codes)
        bits, planes = self.config.bits, range(self.config.page_size // plan.run)
        return np.concatenate([codes >> p * bits & 2**bits - 1 for p in planes], axis=-1).mT

    def _plan(self, *queries: Any) -> Plan:
        config = replace(self.config, delta=0.0)
        return Plan(host(), config, self.dtype, self.head_dim, self.channels, *queries)

    def _program(self, emit: Emit, group: int = 1, dtype: Any = "") -> tuple[Program, Plan, Memory]:
        if (key := (emit, group, dtype)) not in self._programs:  # quicker than comparing plans
            plan = self._plan(group, str(dtype))
            self._programs[key] = compiled(emit, plan), plan, memory_of(plan)
        return self._programs[key]

    def _run(self, program: Program, count: int, *arguments: int) -> bool:
        if (located := self._located) is None:
            arrays = self.paged["spans"].array, self.tail, self.sink, self.value_sum
            sizes = _address(self._lengths), self.kv_heads, self.batch * self.kv_heads
            cache = Cache._make([*(x.ctypes.data for x in arrays), *sizes])
            # The arrays cannot move or go while a program has their addresses.
            located = self._located = cache, (*arrays, self._lengths)
        return threads.run(program, (*located[0], *arguments), count)


def _address(numbers: array) -> int:
    """Python's own arrays give theirs ten times faster than NumPy's."""
    return numbers.buffer_info()[0]


def _blocks(kept: array, kv_heads: int, lengths: list[int], config: Config) -> np.ndarray:
    """A bit for each token -> bool [B, Hkv, blocks]."""
    rows, sealed = len(lengths) * kv_heads, max(lengths) // config.page_size * config.page_size
    bits = np.array(kept).reshape(len(lengths), kv_heads, len(kept) // rows)
    tokens = np.unpackbits(bits, axis=-1, count=sealed, bitorder="little")
    return np.ascontiguousarray(tokens[..., :: config.block_size]).view(bool)

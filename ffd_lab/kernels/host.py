"""The store in main memory. Its step is the reference's, and the CPU kernel builds on it."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ffd_lab import reference
from ffd_lab._arrays import (
    FLOATS,
    KEY_LIMIT,
    Array,
    check_finite,
    check_tokens,
    checked_sink_logits,
    to_numpy,
)
from ffd_lab.config import Config
from ffd_lab.kernels.store import Delta, PackedStore, Step
from ffd_lab.reference.quantize import encode_values
from ffd_lab.reference.reads import Tally
from ffd_lab.reference.selection import exact_keys

_SEAL_ELEMENTS = 1 << 16  # keys quantized at once: the temporaries stay in the processor's cache
_HUGE_PAGE = 2 << 20


class HostStore(PackedStore):
    """NumPy arrays, with codes as uint32 [pages, B, Hkv, words, page_size].

    A word holds channels of one token, four to a plane: byte j of plane p is channel 4p + j of the
    word's channels. So one shift and one mask give the four bytes that a dot instruction takes.
    """

    def __init__(self, config: Config, k: Array, dtype: str) -> None:
        super().__init__(config, k, dtype)
        shapes = self.page_shapes()
        words = self.channels * config.bits // 32
        self.paged = {
            "codes": MappedArray((self.batch, self.kv_heads, words, config.page_size), np.uint32),
            "statistics": MappedArray(shapes["statistics"], np.float16),
            "residual": MappedArray(shapes["residual"], np.uint8),
            "v": MappedArray(shapes["v"], np.int8 if config.value_bits == 8 else FLOATS[dtype]),
            "units": MappedArray(shapes["units"], FLOATS["bfloat16"]),
        }
        self.tail = np.zeros(shapes["v"], FLOATS[dtype])
        self.sink = self.tail[:, :, : exact_keys(config)].copy()

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        check_tokens(k, v, counts)
        k, v = to_numpy(k), to_numpy(v)
        if len(set(self.lengths)) == len(set(counts)) == 1:
            runs = [(slice(None), self.lengths[0], counts[0])]
        else:
            runs = [(slice(b, b + 1), self.lengths[b], n) for b, n in enumerate(counts)]
        # Pages are written beyond the lengths and tails last, so a failure loses nothing.
        for rows, length, count in runs:
            self._write_values(rows, length, v[rows, :, :count])
            self._seal_pages(rows, length, k[rows, :, :count])
        for rows, length, count in runs:
            end = (length + count) % self.config.page_size
            new = min(count, end)
            self.tail[rows, :, end - new : end, : self.head_dim] = k[rows, :, count - new : count]
        self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]

    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        check_finite("q", q, KEY_LIMIT)
        config = self.config
        heads = self.batch, self.kv_heads
        groups = to_numpy(q).astype(np.float64).reshape(*heads, -1, self.head_dim) * scale
        blocks = max(self.lengths) // config.page_size * config.page_size // config.block_size
        output, mass = np.empty(groups.shape), np.empty(groups.shape[:-1])
        kept = np.zeros((*heads, blocks), bool)
        deltas = np.full(q.shape[1], delta).reshape(self.kv_heads, -1)
        logits: list[None] | np.ndarray = [None] * self.kv_heads
        if sink_logits is not None:
            logits = checked_sink_logits(sink_logits, q.shape[1]).reshape(deltas.shape)
        for b in range(self.batch):
            pages, tail, values = self.read(b)
            for h in range(self.kv_heads):  # one KV head at a time bounds the float64 copies
                sink = self.sink[b, h, :, : self.head_dim]
                scores = reference.score(groups[b, h], pages.of_head(h), tail[h], config, sink)
                threshold = reference.pseudo_max(scores, config) - deltas[h]
                counts = reference.block_counts(scores, threshold, config)
                v = values[h].astype(np.float64)
                output[b, h], skipped = reference.sparse_attention(
                    scores, counts, v, config, logits[h]
                )
                kept[b, h, : len(counts)] = counts > 0
                mass[b, h] = skipped
        skipped_mass = mass.reshape(self.batch, -1) if config.estimates_skipped else None
        tallies = np.array([Tally.of(kept[b], n, config) for b, n in enumerate(self.lengths)])
        return Step(output.reshape(q.shape), kept.copy, tallies, self.kv_heads, skipped_mass)

    def _gather(self, sequences: list[int]) -> None:
        used = max(self.lengths) // self.config.page_size + 1
        if len(sequences) == self.batch:  # as in beam search, where most stay where they are
            moved = [b for b, source in enumerate(sequences) if b != source]
            for paged in self.paged.values():
                paged.array[:used, moved] = paged.array[:used, [sequences[b] for b in moved]]
        else:
            self.paged = {name: x.gathered(sequences, used) for name, x in self.paged.items()}
        self.tail, self.sink = self.tail[sequences], self.sink[sequences]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # joblib hands its workers read-only arrays, and appends write.
        arrays = {name: np.array(x) for name, x in state.items() if isinstance(x, np.ndarray)}
        vars(self).update(state | arrays)

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        for b, keys in tails.items():
            self.tail[b, :, : keys.shape[1], : self.head_dim] = keys
        self.lengths = lengths

    def _write_values(self, rows: slice, length: int, v: np.ndarray) -> None:
        """Store v [b, Hkv, T, D] after the first `length` tokens."""
        values = self.paged["v"].array
        size = self.config.page_size
        done = 0
        while done < v.shape[2]:
            page, slot = divmod(length + done, size)
            piece = v[:, :, done : done + size - slot]
            place = np.s_[page, rows, :, slot : slot + piece.shape[2]]
            if self.config.value_bits == 8:
                piece, self.paged["units"].array[place] = encode_values(piece)
            values[*place, : self.head_dim] = piece
            done += piece.shape[2]

    def _seal_pages(self, rows: slice, length: int, k: np.ndarray) -> None:
        """Quantize the pages that k [b, Hkv, T, D] completes."""
        size = self.config.page_size
        first, waiting = divmod(length, size)
        stop = (length + k.shape[2]) // size
        batch = max(1, _SEAL_ELEMENTS // (k.shape[0] * self.kv_heads * size * self.channels))
        for page in range(first, stop, batch):
            count = min(batch, stop - page)
            keys = np.zeros((*k.shape[:2], count * size, self.channels), np.float32)
            old = waiting if page == first else 0
            keys[:, :, :old] = self.tail[rows, :, :old]
            start = page * size - length
            keys[:, :, old:, : self.head_dim] = k[:, :, start + old : start + count * size]
            if page == 0:
                self.sink[rows] = keys[:, :, : self.sink.shape[2]]
            self._write_pages(np.s_[page : page + count, rows], reference.seal(keys, self.config))

    def _write_pages(self, where: tuple, pages: reference.Pages) -> None:
        vectors = [pages.step, pages.center][: self.paged["statistics"].array.shape[-2]]
        packed = {"codes": self._pack(pages.codes), "statistics": np.concatenate(vectors, axis=-2)}
        if pages.residual is not None:
            packed["residual"] = pages.residual.view(np.uint8)
        for name, array in packed.items():
            self.paged[name].array[where] = np.moveaxis(array, 2, 0)

    def _pack(self, codes: np.ndarray) -> np.ndarray:
        bits = self.config.bits
        planes = codes.view(np.uint32).reshape(*codes.shape[:-1], -1, 8 // bits)
        words = planes[..., 0].copy()
        for plane in range(1, 8 // bits):
            words |= planes[..., plane] << plane * bits
        return words.mT

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        bits = self.config.bits
        shifts = np.arange(0, 8, bits, dtype=np.uint32)
        planes = (codes.mT[..., None] >> shifts) & 0x01010101 * (2**bits - 1)
        quads = planes.reshape(*planes.shape[:-2], self.channels // 4)
        return np.ascontiguousarray(quads).view(np.uint8)

    def _grow(self, pages: int) -> None:
        for array in self.paged.values():
            array.grow(pages)

    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        return (self.paged[name].array if name in self.paged else getattr(self, name))[index]


class MappedArray:
    """A NumPy `array` that grows along its first axis, in place where the system can do that.

    It lies in mapped memory: aligned, zeroed, and costing nothing until it is written. Linux
    enlarges a mapping without copying it, so a long cache never exists twice.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.array = np.empty((0, *row_shape), dtype)
        self._memory = _map(1)

    def grow(self, rows: int) -> None:
        old_shape, dtype = self.array.shape, self.array.dtype
        shape = (max(rows, old_shape[0]), *old_shape[1:])
        size = max(1, math.prod(shape) * dtype.itemsize)
        if size > _HUGE_PAGE:  # Linux aligns a mapping of whole huge pages
            size += -size % _HUGE_PAGE
        del self.array  # a mapping cannot move while an array points into it
        try:
            self._enlarge(size)
        except BaseException:
            shape = old_shape
            raise
        finally:
            self.array = np.frombuffer(self._memory, dtype, math.prod(shape)).reshape(shape)

    def gathered(self, columns: list[int], rows: int) -> "MappedArray":
        """A new array of as many rows, whose first `rows` are array[:rows, columns]."""
        new = MappedArray((len(columns), *self.array.shape[2:]), self.array.dtype)
        new.grow(len(self.array))
        for i, column in enumerate(columns):
            new.array[:rows, i] = self.array[:rows, column]
        return new

    def _enlarge(self, size: int) -> None:
        try:
            self._memory.resize(size)
        except (BufferError, OSError, OverflowError, SystemError, AttributeError):
            larger = _map(size)  # someone holds a view, or the system cannot resize
            larger.write(self._memory)
            self._memory = larger
        with suppress(AttributeError, OSError):  # huge pages spare scattered reads TLB misses
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def __getstate__(self) -> np.ndarray:
        return self.array

    def __setstate__(self, array: np.ndarray) -> None:
        MappedArray.__init__(self, array.shape[1:], array.dtype)
        self.grow(len(array))
        self.array[:] = array


def _map(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the cache needs {size / 1e9:,.1f} GB for one array") from error

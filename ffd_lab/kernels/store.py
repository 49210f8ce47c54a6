"""`PackedStore`: the arrays behind a cache, and what every back end does with them alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ffd_lab._arrays import FLOATS, KEY_LIMIT, Array
from ffd_lab.config import Config
from ffd_lab.reference.quantize import RESIDUAL_DTYPES, Pages, coarse_keys, residual_keys
from ffd_lab.reference.reads import Reads, Tally, total
from ffd_lab.reference.selection import exact_keys

Delta: TypeAlias = float | tuple[float, ...]  # for all query heads, or for each
NO_ROOM, NOT_FINITE = 1, 2  # faults that a GPU finds by itself
_RESTORED_PAGES = 8  # of each sequence, which is more than any draft spans


class Step(NamedTuple):
    """The outcome of one step on a store. Kept blocks stay packed until they are asked for."""

    output: Array  # [B, Hq, D]
    kept: Callable[[], np.ndarray]  # gives bool [B, Hkv, blocks of the longest sequence]
    tallies: Array  # integers [B, 3], a `Tally` each. A negative length is a fault.
    kv_heads: int
    skipped_mass: Array | None = None  # [B, Hq]

    def counter(self, config: Config) -> Callable[[], Reads]:
        """A function that gives what the step read. It keeps only a few numbers alive."""
        return partial(_count, self.tallies, self.kv_heads, self.output.shape[2], config)


class PackedStore(ABC):
    """Packed keys and values. Callers check the shapes of input, and a store its values.

    Pages are the outermost axis, so growing never rearranges what is stored. With C channels
    (D padded with zeros to suit vector loads), a store has these arrays:

        codes       [pages, B, Hkv, ...]            bit-packed as the kernel likes them
        statistics  [pages, B, Hkv, 1 or 2, C]      float16: the step, then the center if any
        residual    [pages, B, Hkv, page_size, C]   bytes; no channels if there is no residual
        v           [pages, B, Hkv, page_size, C]   the tail's values are in the open page
        units       [pages, B, Hkv, page_size, 1]   bfloat16: the scales of values that are int8
        means       [pages, B, Hkv, 1, C]           of a page's values; no channels unless needed
        tail        [B, Hkv, page_size, C]          the tail's keys
        sink        [B, Hkv, sink_tokens, C]        with exact_sink, the first keys
    """

    def __init__(self, config: Config, k: Array, dtype: str) -> None:
        self.config = config
        self.batch, self.kv_heads, _, self.head_dim = k.shape
        self.dtype = dtype
        multiple = max(16, 32 // config.bits)
        self.channels = -(-self.head_dim // multiple) * multiple
        self.lengths = [0] * self.batch
        self.capacity = 0  # pages, the open one included
        # For each sequence and page, the keys [Hkv, n, D] that a crop has restored. A later crop
        # reuses them, so that they are rounded only once.
        self._restored: list[dict[int, np.ndarray]] = [{} for _ in self.lengths]

    def page_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one page of each array that all back ends lay out alike."""
        heads = self.batch, self.kv_heads
        config = self.config
        residual_channels = 0 if config.residual == "none" else self.channels
        mean_channels = self.channels if config.adds_mean and config.mean_of == "page" else 0
        return {
            "statistics": (*heads, 2 if config.quantizer == "centered" else 1, self.channels),
            "residual": (*heads, config.page_size, residual_channels),
            "v": (*heads, config.page_size, self.channels),
            "units": (*heads, config.page_size, int(config.value_bits == 8)),
            "means": (*heads, 1, mean_channels),
        }

    def bytes_for(self, pages: int, tail_tokens: int) -> int:
        """The size of that many sealed pages and unquantized tokens, in all KV heads."""
        of_page, of_token = self._sizes
        return self.kv_heads * (pages * of_page + tail_tokens * of_token)

    def stored_bytes(self, lengths: list[int]) -> int:
        """The size of sequences of these lengths."""
        size = self.config.page_size
        pages = sum(length // size for length in lengths)
        sinks = self.key_bytes(exact_keys(self.config)) * sum(n >= size for n in lengths)
        return self.bytes_for(pages, sum(lengths) - pages * size) + sinks

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """The bytes of a sealed page and of a token in the tail, in one KV head."""
        shapes = self.page_shapes()
        size = FLOATS[self.dtype].itemsize
        value = self.channels + 2 if self.config.value_bits == 8 else self.channels * size
        per_token = self.channels * self.config.bits // 8 + shapes["residual"][-1] + value
        vectors = 2 * shapes["statistics"][-2] * self.channels + shapes["means"][-1] * size
        return self.config.page_size * per_token + vectors, self.channels * size + value

    def key_bytes(self, tokens: int) -> int:
        """The size of that many unquantized keys, in all KV heads."""
        return self.kv_heads * tokens * self.channels * FLOATS[self.dtype].itemsize

    def reserve(self, tokens: int) -> None:
        """Make room for sequences of this length."""
        pages = tokens // self.config.page_size + 1
        if pages > self.capacity:
            # A constant factor makes appending amortized O(1). A small one wastes little.
            pages = max(pages, self.capacity + self.capacity // 8)
            self._grow(pages)
            self.capacity = pages

    def current_lengths(self) -> list[int]:
        """`lengths`, brought up to date if a device may have appended by itself."""
        return self.lengths

    def leave_graph(self) -> None:  # noqa: B027
        """Note that no CUDA graph uses the arrays any more."""

    def read(self, sequence: int, first_page: int = 0) -> tuple[Pages, np.ndarray, np.ndarray]:
        """One sequence unpacked: its pages, tail keys [Hkv, tail, D] and values [Hkv, T, D]."""
        length = self.current_lengths()[sequence]
        dim = self.head_dim
        sealed, in_tail = divmod(length, self.config.page_size)

        def by_head(name: str, pages: int = sealed) -> np.ndarray:
            return self._fetch(name, np.s_[first_page:pages, sequence]).swapaxes(0, 1)

        statistics = by_head("statistics")[..., :dim]
        step = statistics[..., :1, :]
        center = statistics[..., 1:, :] if statistics.shape[-2] == 2 else np.zeros_like(step)
        residual = None
        if self.config.residual != "none":
            residual = by_head("residual")[..., :dim].view(RESIDUAL_DTYPES[self.config.residual])
        pages = Pages(self._unpack(by_head("codes"))[..., :dim], center, step, residual)
        values = by_head("v", sealed + 1).reshape(self.kv_heads, -1, self.channels)
        if self.config.value_bits == 8:
            units = by_head("units", sealed + 1).reshape(self.kv_heads, -1, 1)
            values = values * units.astype(np.float32)
        tail = self._fetch("tail", np.s_[sequence, :, :in_tail, :dim])
        return pages, tail, values[:, : length - first_page * self.config.page_size, :dim]

    def restore(self, sequence: int, first_page: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """One sequence's keys from codes and residuals, and its values: [Hkv, tokens, D] each."""
        pages, tail, values = self.read(sequence, first_page)
        keys = np.empty(values.shape, FLOATS[self.dtype])
        sealed = keys.shape[1] - tail.shape[1]
        for h in range(self.kv_heads):  # one KV head at a time bounds the float64 copies
            head = pages.of_head(h)
            whole = coarse_keys(head, self.config) + residual_keys(head, self.config)
            keys[h, :sealed] = whole.clip(-KEY_LIMIT, KEY_LIMIT)
        keys[:, sealed:] = tail
        if sealed and not first_page and (exact := exact_keys(self.config)):
            keys[:, :exact] = self._fetch("sink", np.s_[sequence, ..., : self.head_dim])
        return keys, values

    def crop(self, lengths: list[int]) -> None:
        """Shorten the sequences. What remains of a sealed page becomes the tail again."""
        size = self.config.page_size
        tails = {}
        for b, (old, new) in enumerate(zip(self.current_lengths(), lengths, strict=True)):
            if new // size < old // size and new % size:
                keys = tails[b] = self.restore(b, new // size)[0][:, : new % size].copy()
                earlier = self._restored[b].pop(new // size, keys)[:, : new % size]
                keys[:, : earlier.shape[1]] = earlier
                self._restored[b][new // size] = keys
        self._shorten(lengths, tails)

    def reorder(self, sequences: list[int]) -> None:
        """Make the batch these sequences, in this order."""
        self._gather(sequences)
        self.batch = len(sequences)
        self.lengths = [self.lengths[b] for b in sequences]
        self._restored = [dict(self._restored[b]) for b in sequences]

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes, exactly, all that is appended from now on."""
        lengths = self.current_lengths()
        size = self.config.page_size
        tails = self._fetch("tail", np.s_[..., : self.head_dim])
        kept = {b: tails[b, :, : n % size].copy() for b, n in enumerate(lengths)}
        return partial(self._shorten, lengths, kept)

    def _shorten(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        """Rewind, and forget the restored keys that lie beyond the new lengths."""
        self._rewind(lengths, tails)
        size = self.config.page_size
        for b, length in enumerate(lengths):
            left = sorted(page for page in self._restored[b] if page * size < length)
            self._restored[b] = {
                page: self._restored[b][page][:, : length - page * size]
                for page in left[-_RESTORED_PAGES:]
            }

    @abstractmethod
    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        """Set the lengths, and the tail keys [Hkv, n, D] of some sequences."""

    @abstractmethod
    def _gather(self, sequences: list[int]) -> None:
        """Reorder the arrays."""

    @abstractmethod
    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        """Add the first counts[b] tokens of k, v [B, Hkv, T, D] to each sequence b."""

    @abstractmethod
    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        """One decode step for q [B, Hq, D]."""

    @abstractmethod
    def _grow(self, pages: int) -> None:
        """Enlarge the arrays to this many pages."""

    @abstractmethod
    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        """Part of one of the arrays."""

    @abstractmethod
    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        """Packed pages -> uint8 [..., page_size, C]."""


def _count(tallies: Array, kv_heads: int, head_dim: int, config: Config) -> Reads:
    each = [Tally(*numbers) for numbers in tallies.tolist()]
    raise_faults([-min(0, tally.length) for tally in each])
    return total(tally.reads(kv_heads, head_dim, config) for tally in each)


def raise_faults(faults: list[int]) -> None:
    """Report what a device found wrong with an append, by sequence."""
    for sequence, fault in enumerate(faults):
        if fault == NO_ROOM:
            raise ValueError(
                f"a CUDA graph appended more tokens than were reserved to sequence {sequence}"
            )
        if fault:
            raise ValueError(
                f"an earlier step appended k or v that is too large or not finite to sequence "
                f"{sequence}. Its outputs have been NaN since, and the cache cannot go on"
            )

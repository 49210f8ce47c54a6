"""The KV cache that users hold. It checks all input before a back end's store sees it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Self

import numpy as np

from ffd_lab import _arrays
from ffd_lab._arrays import Array
from ffd_lab._checks import check_choice, check_integer, check_integers
from ffd_lab.config import Config, check_config
from ffd_lab.kernels import backends
from ffd_lab.kernels.store import PackedStore
from ffd_lab.reference.selection import exact_keys


class KVCache:
    """Keys as few-bit codes and residuals, and their values, for a batch of sequences.

    The first `append` fixes B, Hkv, D, the dtype and the device. float64 is stored as float32.
    `backend` is "reference", "cpu", "triton", or "auto": Triton for CUDA tensors, else the CPU.

    Queries and keys must lie within ±32,000, since page statistics are float16, and values within
    ±2⁹⁶. D is stored padded to a multiple of 16, or of 32 for 1-bit codes. Caches and results can
    be pickled. Several threads may decode from one cache, but not while another appends.

    Both kernels take 1, 2 or 4 bits. The CPU's takes pages of 16 to 1,024 tokens. Triton's takes
    pages of 16 to 256, D up to 256, and 2³¹ tokens. A kernel that is asked for by name refuses a
    setting that it lacks, and "auto" then warns and uses the reference.

    The back ends keep the same blocks, but for those within 1e-4 + 2e-6·R nats of the threshold,
    where R = scale · Σ|q|·max|k|. With the same blocks, outputs agree to rounding.

    On a GPU, `append` and `decode` can be captured as one CUDA graph, which serves as the text
    grows. Call `reserve` first, and each of them once outside the graph. A replay that runs out of
    room or appends NaN gives NaN from then on, and `lengths` raises with the cause.
    """

    _may_warn = True  # of a step that leaves most of a head's weight unread

    def __init__(self, config: Config, backend: str = "auto") -> None:
        self._config = check_config(config)
        self._backend = check_choice("backend", backend, backends.BACKENDS)
        backends.check_backend(backend, config)
        self._store: PackedStore | None = None

    @classmethod
    def from_arrays(
        cls,
        k: Array,
        v: Array,
        config: Config,
        backend: str = "auto",
        *,
        lengths: Sequence[int] | None = None,
    ) -> Self:
        """A cache of k, v [B, Hkv, T, D], NumPy or torch. For `lengths`, see `append`."""
        cache = cls(config, backend)
        cache.append(k, v, lengths=lengths)
        return cache

    def append(self, k: Array, v: Array, *, lengths: Sequence[int] | None = None) -> None:
        """Add k, v [B, Hkv, T, D], for any T. Bad input leaves the cache as it was.

        With `lengths`, sequence b takes only its first lengths[b] tokens: the rest is padding.
        One token on a GPU is checked there without waiting, so a later call reports a NaN in it.
        """
        _arrays.check_keys_and_values(k, v)
        batch, _, tokens, _ = k.shape
        counts = [tokens] * batch
        if lengths is not None:
            counts = check_integers("lengths", lengths, 0, tokens, count=batch)
        dtype = _arrays.dtype_name(k).replace("64", "32")
        store, backend = self._store, self._backend
        if store is not None:
            _check_fit(store, k, dtype)
        else:
            backend = backends.choose_backend(backend, self._config, k)
            store = backends.new_store(backend, self._config, k, dtype)
        store.reserve(max(n + new for n, new in zip(store.current_lengths(), counts, strict=True)))
        store.append(k, v, counts)
        self._store, self._backend = store, backend

    def crop(self, tokens: int | Sequence[int]) -> None:
        """Remove the last `tokens` of every sequence, or tokens[b] of each sequence b.

        Keys that return from a sealed page to the tail are rounded as their residuals were, but
        only once, however often a draft crosses the page's end.
        """
        store = self._started("crop")
        each = [tokens] * store.batch if np.ndim(tokens) == 0 else tokens
        counts = check_integers("tokens", each, low=0, count=store.batch)
        lengths = [length - n for length, n in zip(store.lengths, counts, strict=True)]
        if min(lengths) < 0:
            raise ValueError(f"tokens must be at most the lengths {store.lengths}, got {counts}")
        store.crop(lengths)

    def reorder(self, sequences: Sequence[int]) -> None:
        """Make the batch these sequences, in this order. They may repeat or be left out."""
        store = self._started("reorder")
        store.reorder(check_integers("sequences", sequences, 0, store.batch - 1))

    def reserve(self, tokens: int) -> None:
        """Make room for sequences of this length now, as a CUDA graph needs. Else optional."""
        self._started("reserve").reserve(check_integer("tokens", tokens, low=0))

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Keys as codes and residuals give them, and values: NumPy [B, Hkv, T, D], zero-padded."""
        store = self._started("read")
        shape = (store.batch, store.kv_heads, max(store.lengths), store.head_dim)
        k, v = (np.zeros(shape, _arrays.FLOATS[store.dtype]) for _ in range(2))
        for b, length in enumerate(store.lengths):
            k[b, :, :length], v[b, :, :length] = store.restore(b)
        store.current_lengths()  # by now a GPU has reported any fault
        return k, v

    @property
    def config(self) -> Config:
        return self._config

    @property
    def backend(self) -> str:
        """The back end in use. It is "auto" only until the first append."""
        return self._backend

    @property
    def lengths(self) -> tuple[int, ...]:
        """The number of tokens in each sequence."""
        return tuple(self._store.current_lengths()) if self._store else ()

    @property
    def nbytes(self) -> int:
        """The size of what is stored: codes, page statistics, residuals, values and tails."""
        return self._store.stored_bytes(self._store.current_lengths()) if self._store else 0

    @property
    def allocated_bytes(self) -> int:
        """`nbytes` and the room to grow. Every sequence has as much room as the longest."""
        if (store := self._store) is None:
            return 0
        keys = store.key_bytes(self._config.page_size + exact_keys(self._config))
        return store.batch * (store.bytes_for(store.capacity, 0) + keys)

    def __copy__(self) -> Self:
        return deepcopy(self)  # a shallow copy would grow with the original

    def __repr__(self) -> str:
        lengths = list(self.lengths)
        return f"KVCache(backend={self._backend!r}, lengths={lengths}, nbytes={self.nbytes:,})"

    def _started(self, action: str) -> PackedStore:
        """The store, with its lengths up to date."""
        if self._store is None:
            raise ValueError(f"the cache has no shape yet: append to it before you {action} it")
        self._store.current_lengths()
        return self._store


def _check_fit(store: PackedStore, k: Array, dtype: str) -> None:
    batch, kv_heads, _, head_dim = k.shape
    if (batch, kv_heads, head_dim) != (store.batch, store.kv_heads, store.head_dim):
        raise ValueError(
            f"k and v must have shape [B={store.batch}, Hkv={store.kv_heads}, T, "
            f"D={store.head_dim}], like the cache, got {list(k.shape)}"
        )
    if dtype != store.dtype:
        raise ValueError(f"k and v must be {store.dtype}, like the cache, got {k.dtype}")

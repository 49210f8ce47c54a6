"""Our layers of a transformers cache, which take the place of the stock ones.

A `PackedLayer` is what the kernels read. A `MemoryLayer` keeps the stock keys and values, with what
a rule remembers of them. Since that lies in the model's cache, it follows copies, batches and
beams.
"""

import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from ffd_lab import _arrays
from ffd_lab._checks import memory_is_short
from ffd_lab.kernels.cache import KVCache
from ffd_lab.methods import Method
from ffd_lab.methods.head import GrowingArray
from ffd_lab.methods.registry import full_name

_SPARE = 256  # tokens by which a MemoryLayer's buffers are longer than it
_MOST_SUMMARIES = 16  # a rule that makes a new function at every step must not fill the memory


class PackedLayer(CacheLayerMixin):
    """Takes the place of a `DynamicLayer` at its first decode step.

    transformers counts positions, padding included. The packed cache holds only real tokens.
    """

    is_sliding = False
    is_croppable = True
    supports_early_init = False
    window = math.inf  # a sliding one, if it is as long as the model's own

    def __init__(self, cache: KVCache) -> None:
        super().__init__()
        self.cache = cache
        self.is_initialized = True
        self.positions = 0
        self.real: Tensor | None = None  # bool [B, positions] on the host, if some are padding
        self._draft: _Draft | None = None

    @classmethod
    def in_place_of(cls, stock: CacheLayerMixin, cache: KVCache) -> "PackedLayer":
        """It takes over the stock layer's recurrent state, but not its keys and values."""
        has_state = isinstance(stock, LinearAttentionLayer)
        layer = _PackedLayerWithState(stock, cache) if has_state else cls(cache)
        layer.window = getattr(stock, "sliding_window", math.inf)
        return layer

    def update(self, k: Any, v: Any, *_: Any, **__: Any) -> tuple["NewTokens", "NewTokens"]:
        """Stores nothing: only the attention function is told which tokens are padding."""
        new = NewTokens(self, k, v)
        return new, new

    def append(self, k: Tensor, v: Tensor, real: Tensor | None) -> None:
        """Add k, v [B, Hkv, n, D]. `real` is bool [B, positions + n], or None if all are."""
        count = k.shape[2]
        if v.dtype != k.dtype:  # as under autocast
            v = v.to(k.dtype)
        if real is None or (new := real[:, real.shape[1] - count :]).all():
            self.cache.append(k, v)
        else:
            order = (~new).int().argsort(dim=1, stable=True).to(k.device)
            order = order[:, None, :, None].expand_as(k)
            self.cache.append(
                k.gather(2, order), v.gather(2, order), lengths=new.sum(dim=1).tolist()
            )
        self.positions += count
        self.real = real

    def check_next(self, count: int, real: Tensor | None) -> None:
        """Refuse `count` more tokens if they would not see just what has been packed."""
        if self.positions + count > self.window:
            raise ValueError(
                f"the text has outgrown the model's window of {self.window:,} tokens. Past it the "
                "model slides its window, which a packed cache cannot do: use a shorter text"
            )
        if real is None and self.real is None:
            return
        past = None if real is None else real[:, : self.positions]
        if past is None or self.real is None:
            same = all(x is None or bool(x.all()) for x in (past, self.real))
        else:
            same = torch.equal(past, self.real)
        if not same:
            raise ValueError(
                "attention_mask changed for tokens that are already packed. Pass the mask of the "
                "whole sequence, padding included, at every call"
            )

    def dense(self, like: Tensor) -> list[Tensor]:
        """Keys and values [B, Hkv, positions, D] for one dense pass, with the padding put back."""
        arrays = [_arrays.like(x, like, _arrays.dtype_name(like)) for x in self.cache.to_arrays()]
        if self.real is None:
            return arrays
        index = (self.real.cumsum(dim=1) - 1).clamp(min=0).to(like.device)[:, None, :, None]
        return [x.gather(2, index.expand(-1, x.shape[1], -1, x.shape[3])) for x in arrays]

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes, exactly, all that is appended from now on."""
        before = self.positions, self.real
        rewind = self.cache._started("crop").checkpoint()

        def roll_back() -> None:
            rewind()
            self.positions, self.real = before

        return roll_back

    def expect_crop(self, k: Tensor, v: Tensor) -> None:
        """Note a draft k, v [B, Hkv, n, D] that is about to be appended, and the tail before it.

        Rejecting it is then exact, even where it has sealed a page.
        """
        self._draft = _Draft(self.positions, self.checkpoint(), k.clone(), v.clone())

    def crop(self, tokens_to_remove: int) -> None:
        change = int(tokens_to_remove)  # negative; older versions also give a length to keep
        keep = max(0, min(change, self.positions) if change > 0 else self.positions + change)
        draft, self._draft = self._draft, None
        if draft and draft.start <= keep < self.positions == draft.start + draft.k.shape[2]:
            start, roll_back, k, v = draft
            real = None if self.real is None else self.real[:, :keep]
            roll_back()
            self.append(k[:, :, : keep - start], v[:, :, : keep - start], real)
        elif self.real is None:
            self.cache.crop(self.positions - keep)
        else:
            self.cache.crop(self.real[:, keep:].sum(dim=1).tolist())
            self.real = self.real[:, :keep]
        self.positions = keep

    def batch_select_indices(self, indices: Any) -> None:
        chosen = torch.arange(len(self.cache.lengths))[torch.as_tensor(indices).cpu()]
        self.cache.reorder(chosen.tolist())
        self._draft = None
        if self.real is not None:
            self.real = self.real[chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.cache.lengths)).repeat_interleave(repeats))

    def reset(self) -> None:
        PackedLayer.__init__(self, KVCache(self.cache.config, self.cache.backend))

    def get_seq_length(self) -> int:
        return self.positions

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.positions + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, k: Any, v: Any) -> None:
        """The packed cache takes its shape from its first tokens."""


class NewTokens:
    """What `update` hands to the attention function. Any other reader gets an error."""

    def __init__(self, layer: PackedLayer, k: Tensor, v: Tensor) -> None:
        self.layer = layer
        self._tokens = [(k, v)]

    def take(self) -> tuple[PackedLayer, Tensor, Tensor]:
        if not self._tokens:
            raise ValueError("layers that share keys and values are not supported")
        return self.layer, *self._tokens.pop()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ValueError(
            "this cache was packed by ffd_lab.hf.enable, and only FFD's attention can read it. "
            "Use it inside enable(...), or start from a new cache"
        )


class _Draft(NamedTuple):
    """Tokens that assisted decoding may yet reject."""

    start: int  # the position of the first
    roll_back: Callable[[], None]
    k: Tensor  # [B, Hkv, n, D]
    v: Tensor


class MemoryLayer(DynamicLayer):
    """A stock cache layer with its tokens' attention history, rules' states and `HeadCopy`s.

    It has room to grow, so that a step does not copy it.
    """

    keys: Any
    values: Any

    def __init__(self) -> None:
        super().__init__()
        self.received: np.ndarray | None = None  # [B, Hkv, positions]
        self.states: dict[str, list[dict] | None] = {}  # by rule, for each sequence; None if lost
        self._stepped = range(0)  # the positions that the states have seen
        self._buffers: list[Tensor] = []  # `keys` and `values` are the beginnings of these
        self._copies: dict[tuple[int, int], HeadCopy] = {}  # by sequence and KV head

    @classmethod
    def of(cls, cache: Cache, index: int) -> Self:
        """A layer of this cache, which becomes a `MemoryLayer` if it is not one yet."""
        if not isinstance(stock := cache.layers[index], cls):
            has_state = isinstance(stock, LinearAttentionLayer)
            cache.layers[index] = _MemoryLayerWithState(stock) if has_state else cls()
            cache.layers[index].update(stock.keys, stock.values)
        return cache.layers[index]

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        if k.requires_grad or v.requires_grad:  # writing in place would spoil the gradient
            return super().update(k, v)
        start = self.get_seq_length()
        stop = start + k.shape[2]
        if not self._is_in_buffers():
            self._buffers = []
            self._copies = {}
        if not self._can_write(stop):
            self._buffers = [x.new_empty(*x.shape[:2], stop + _SPARE, x.shape[3]) for x in (k, v)]
            if start:
                for buffer, old in zip(self._buffers, (self.keys, self.values), strict=True):
                    buffer[:, :, :start] = old
        for buffer, new in zip(self._buffers, (k, v), strict=True):
            buffer[:, :, start:stop] = new
        self.keys, self.values = (buffer[:, :, :stop] for buffer in self._buffers)
        return self.keys, self.values

    def copies(self) -> "dict[tuple[int, int], HeadCopy]":
        """The copies by sequence and KV head. They stay for the next step, if memory allows."""
        found = self._copies if self._is_in_buffers() else {}
        self._copies = {} if memory_is_short() else found
        return found

    def _is_in_buffers(self) -> bool:
        """False once anyone has put other tensors in place of `keys` and `values`."""
        pairs = zip(self._buffers, (self.keys, self.values), strict=False)
        return bool(self._buffers) and all(
            (a.data_ptr(), a.shape[:2], a.stride()) == (b.data_ptr(), b.shape[:2], b.stride())
            for a, b in pairs
        )

    def _can_write(self, tokens: int) -> bool:
        if not self._buffers or tokens > self._buffers[0].shape[2]:
            return False
        # Only inference mode may write to what it has made.
        return self._buffers[0].is_inference() == torch.is_inference_mode_enabled()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": [], "_copies": {}}

    def history(self, past: int, rule: Method) -> np.ndarray:
        """`received`, with zeros for the tokens that the layer has beyond its `past` ones."""
        if past == 0:
            self.received = np.zeros((*self.keys.shape[:2], 0))
        if self.received is None or self.received.shape[2] != past:
            raise ValueError(
                f"{rule.name} needs the attention history of this very text: fill the cache inside "
                "enable(...), and do not crop it"
            )
        self.received = np.pad(self.received, ((0, 0), (0, 0), (0, self.keys.shape[2] - past)))
        return self.received

    def states_of(self, rule: Method, position: int) -> list[dict]:
        """Each sequence's state, for the step of the token at `position`."""
        self._stepped = range(self._stepped.start if self.states else position, position + 1)
        states = self.states.setdefault(full_name(rule), [{} for _ in self.keys])
        if states is None:
            raise ValueError(
                f"{rule.name} has state from tokens that are gone: do not crop its steps, or crop "
                "all of them"
            )
        return states

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        left = self.get_seq_length()
        for head in self._copies.values():
            head.crop(left)
        if left < self._stepped.stop:
            self.states = dict.fromkeys(self.states if left > self._stepped.start else ())

    def reset(self) -> None:
        super().reset()
        self.states = {}
        self._buffers = []

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.arange(len(self.keys))[torch.as_tensor(indices).cpu()].tolist()
        super().batch_select_indices(rows)
        self.received = None if self.received is None else self.received[rows]
        for rule, states in self.states.items():
            if states is not None:  # beams that share a past part ways from here
                self.states[rule] = [
                    deepcopy(states[b]) if b in rows[:i] else states[b] for i, b in enumerate(rows)
                ]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))


class HeadCopy:
    """A KV head in float64 with rules' summaries of it, so that a step adds only its token."""

    def __init__(self) -> None:
        self._rows: list[GrowingArray] = []
        self.summaries: dict[Any, GrowingArray] = {}

    def extend(self, k: Tensor, v: Tensor) -> None:
        """Catch up with k and v [T, D], which begin with the tokens that it has."""
        if len(self.summaries) > _MOST_SUMMARIES:
            self.summaries.clear()
        self._rows = self._rows or [GrowingArray(np.empty((0, x.shape[1]))) for x in (k, v)]
        for rows, x in zip(self._rows, (k, v), strict=True):
            rows.append(float64(x[rows.count :]))

    @property
    def tokens(self) -> int:
        return self._rows[0].count if self._rows else 0

    def arrays(self, tokens: int) -> list[np.ndarray]:
        return [rows.first(tokens) for rows in self._rows]

    def crop(self, tokens: int) -> None:
        for rows in self._rows:
            rows.crop(tokens)
        for (_, size, _), rows in self.summaries.items():
            rows.crop(tokens // size)


def float64(x: Tensor) -> np.ndarray:
    return x.detach().cpu().double().numpy()


class _WithState(LinearAttentionLayer):
    """For a layer with a recurrent state beside its keys and values, as Falcon-H1 has.

    This first base holds the state. The second, `_kv_class`, holds the keys and values.
    """

    _kv_class: Any
    is_compileable = False

    def __init__(self, stock: Any, *arguments: Any) -> None:
        self.__dict__.update(vars(stock))
        self._kv_class.__init__(self, *arguments)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        base = LinearAttentionLayer if states else self._kv_class
        base.lazy_initialization(self, *keys_and_values, **states)

    def reset(self) -> None:
        super().reset()
        self._kv_class.reset(self)

    def reorder_cache(self, indices: Any) -> None:
        super().reorder_cache(indices)
        self._kv_class.reorder_cache(self, indices)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._kv_class.crop(self, tokens_to_remove)

    def get_seq_length(self) -> int:
        return self._kv_class.get_seq_length(self)


class _PackedLayerWithState(_WithState, PackedLayer):
    _kv_class = PackedLayer


class _MemoryLayerWithState(_WithState, MemoryLayer):
    _kv_class = MemoryLayer


# The kinds of cache layer whose place ours can take.
REPLACEABLE = {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionAndFullAttentionLayer}
REPLACEABLE |= {MemoryLayer, _MemoryLayerWithState}

"""One layer of a transformers cache, held packed."""

from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from ffd_lab import _arrays
from ffd_lab.hf.mixed import WithState
from ffd_lab.kernels.cache import KVCache


class PackedLayer(CacheLayerMixin):
    """Takes the place of a `DynamicLayer` at its first decode step.

    transformers counts positions, padding included. The packed cache holds only real tokens.
    """

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, cache: KVCache) -> None:
        super().__init__()
        self.cache, self.is_initialized = cache, True
        self.positions = 0
        self.real: torch.Tensor | None = (
            None  # bool [B, positions] on the host, if some are padding
        )
        self._draft: tuple[int, Callable[[], None], torch.Tensor, torch.Tensor] | None = None

    def update(self, k: Any, v: Any, *_: Any, **__: Any) -> tuple["NewTokens", "NewTokens"]:
        """Stores nothing: only the attention function is told which tokens are padding."""
        new = NewTokens(self, k, v)
        return new, new

    def append(self, k: torch.Tensor, v: torch.Tensor, real: torch.Tensor | None) -> None:
        """Add k, v [B, Hkv, n, D]. `real` is bool [B, positions + n], or None if all are."""
        count, v = k.shape[2], v if v.dtype == k.dtype else v.to(k.dtype)  # as under autocast
        if real is None or (new := real[:, real.shape[1] - count :]).all():
            self.cache.append(k, v)
        else:
            order = (~new).int().argsort(dim=1, stable=True).to(k.device)
            order = order[:, None, :, None].expand_as(k)
            self.cache.append(
                k.gather(2, order), v.gather(2, order), lengths=new.sum(dim=1).tolist()
            )
        self.positions, self.real = self.positions + count, real

    def check_past(self, real: torch.Tensor | None) -> None:
        """The mask must say of the packed tokens what it said when they were packed."""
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

    def dense(self, like: torch.Tensor) -> list[torch.Tensor]:
        """Keys and values [B, Hkv, positions, D] for one dense pass, with the padding put back."""
        arrays = [_arrays.like(x, like, _arrays.dtype_name(like)) for x in self.cache.to_arrays()]
        if self.real is None:
            return arrays
        index = (self.real.cumsum(dim=1) - 1).clamp(min=0).to(like.device)[:, None, :, None]
        return [x.gather(2, index.expand(-1, x.shape[1], -1, x.shape[3])) for x in arrays]

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes, exactly, all that is appended from now on."""
        before, rewind = (self.positions, self.real), self.cache._started("crop").checkpoint()

        def roll_back() -> None:
            rewind()
            self.positions, self.real = before

        return roll_back

    def expect_crop(self, k: torch.Tensor, v: torch.Tensor) -> None:
        """Note a draft k, v [B, Hkv, n, D] that is about to be appended, and the tail before it.

        Rejecting it is then exact, even where it has sealed a page.
        """
        self._draft = self.positions, self.checkpoint(), k.clone(), v.clone()

    def crop(self, tokens_to_remove: int) -> None:
        change = int(tokens_to_remove)  # negative; older versions also give a length to keep
        keep = max(0, min(change, self.positions) if change > 0 else self.positions + change)
        draft, self._draft = self._draft, None
        if draft and draft[0] <= keep < self.positions == draft[0] + draft[2].shape[2]:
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


class MixedPackedLayer(WithState, PackedLayer):
    _keys = PackedLayer


class NewTokens:
    """What `update` hands to the attention function. Any other reader gets an error."""

    def __init__(self, layer: PackedLayer, k: torch.Tensor, v: torch.Tensor) -> None:
        self.layer, self._tokens = layer, [(k, v)]

    def take(self) -> tuple[PackedLayer, torch.Tensor, torch.Tensor]:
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

"""How much attention each token has received, which rules such as H2O select by."""

from typing import Any, Self

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

_ROWS = 64  # queries at a time, so that their weights stay small


def received(
    q: torch.Tensor, k: torch.Tensor, scale: float, real: torch.Tensor | None = None
) -> torch.Tensor:
    """Causal attention weights, summed over queries and over each group: float32 [Hkv, T].

    q [Hq, n, D] belongs to the last n tokens of k [Hkv, T, D]. Padding, where `real` [T] is false,
    neither gives nor receives.
    """
    (kv_heads, tokens, _), keys = k.shape, k.float().mT
    groups = q.float().unflatten(0, (kv_heads, -1)) * scale
    total, position = keys.new_zeros(kv_heads, tokens), torch.arange(tokens, device=k.device)
    for start in range(0, q.shape[1], _ROWS):
        rows = groups[:, :, start : start + _ROWS]
        first = tokens - q.shape[1] + start
        stop = first + rows.shape[2]
        scores = (rows.flatten(1, 2) @ keys[..., :stop]).unflatten(1, rows.shape[1:3])
        own = position[first:stop]
        scores[..., first:].masked_fill_(own > own[:, None], -torch.inf)
        if real is not None:
            scores = scores.masked_fill_(~real[:stop], -torch.inf)[:, :, real[first:stop]]
        total[:, :stop] += scores.softmax(dim=-1).sum(dim=(1, 2))
    return total


class HistoryLayer(DynamicLayer):
    """A stock cache layer that carries `received` [B, Hkv, positions] through beam search."""

    received: np.ndarray

    @classmethod
    def of(cls, cache: Any, index: int, past: int, rule: str) -> Self:
        """The layer, after it has taken new tokens beyond its `past` ones. They start at 0."""
        layer = cache.layers[index]
        if past == 0:
            stock, layer = layer, cls()
            layer.update(stock.keys, stock.values)
            layer.received, cache.layers[index] = np.zeros((*layer.keys.shape[:2], 0)), layer
        if not isinstance(layer, cls) or layer.received.shape[2] != past:
            raise ValueError(
                f"{rule} needs the attention history of this very text: fill the cache inside "
                "enable(...), and do not crop it"
            )
        layer.received = np.pad(layer.received, ((0, 0), (0, 0), (0, layer.keys.shape[2] - past)))
        return layer

    def extend(self, q: torch.Tensor, k: torch.Tensor, scale: float, real: Any) -> None:
        """Add the dense attention of q [B, Hq, n, D], the last tokens of k [B, Hkv, T, D]."""
        for b in range(len(q) if q.shape[2] else 0):
            weights = received(q[b], k[b], scale, None if real is None else real[b])
            self.received[b, :, : k.shape[2]] += weights.numpy(force=True)

    def batch_select_indices(self, indices: Any) -> None:
        super().batch_select_indices(indices := torch.as_tensor(indices).cpu())
        self.received = self.received[indices.numpy()]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

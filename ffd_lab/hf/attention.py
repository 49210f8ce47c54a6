"""The attention of an enabled model: a prompt's tokens are dense, and each other takes a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
)

from ffd_lab import _arrays
from ffd_lab.hf.hooks import Call
from ffd_lab.hf.layer import NewTokens
from ffd_lab.hf.memory import MemoryLayer, MixedMemoryLayer
from ffd_lab.hf.usage import Usage

WHOLE_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionAndFullAttentionLayer}
WHOLE_LAYERS |= {MemoryLayer, MixedMemoryLayer}


class SparseAttention(ABC):
    """Only `layers` are sparse."""

    least_tokens = 1  # before anything can be skipped
    needs_history = False

    def __init__(self, layers: Collection[int]) -> None:
        self.layers, self.usage = layers, Usage()

    def __call__(self, call: Call) -> torch.Tensor:
        q, count, packed = call.q, call.q.shape[2], isinstance(call.k, NewTokens)
        past = call.k.layer.positions if packed else call.k.shape[2] - count
        # Logits beyond a prompt's last are a draft's. Each of its tokens takes its own step.
        is_step = past and count in (1, call.predicting)
        prompt = 0 if is_step else max(1, count - max(1, call.predicting) + 1)
        applies = call.layer in self.layers and (prompt < count or self.needs_history)
        if not (packed or (applies and _has_cache(call))):
            return call.dense()
        if prompt < count and q.requires_grad:
            raise ValueError("no gradient flows through a sparse step: use torch.no_grad()")
        k, v, step = self.begin(call, past, prompt, _real_tokens(call.mask, len(q)))
        outputs = []
        if prompt:
            mask = None if call.mask is None else call.mask[:, :, :prompt, : past + prompt]
            outputs.append(call._replace(q=q[:, :, :prompt], k=k, v=v, mask=mask).dense())
        outputs += [step(i)[:, None] for i in range(prompt, count)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    @abstractmethod
    def begin(
        self, call: Call, past: int, prompt: int, real: torch.Tensor | None
    ) -> tuple[Any, Any, Callable[[int], torch.Tensor]]:
        """Take a call whose first `prompt` tokens are dense, after `past` earlier positions.

        `real` is bool [B, positions], or None if there is no padding. Returns the keys and values
        that the prompt sees, and a function from a token's index to its output [B, Hq, D].
        """


def _has_cache(call: Call) -> bool:
    if call.cache is None:
        return False
    if type(layer := call.cache.layers[call.layer]) not in WHOLE_LAYERS:
        raise ValueError(f"FFD cannot take the place of a {type(layer).__name__} in the cache")
    # A window as long as the model's own is outgrown only by a text that is too long for it.
    return layer.keys.shape == call.k.shape


def _real_tokens(mask: Any, batch: int) -> torch.Tensor | None:
    """The positions that are not padding, bool [B, positions], from what the last query sees."""
    if mask is None or _arrays.in_graph_capture(mask):
        return None
    if mask.dtype != torch.bool or mask.shape[1] != 1:
        raise ValueError("FFD takes padding masks only, not additive masks or masks by head")
    real, (count, positions) = mask[:, 0, -1], mask.shape[2:]
    if count > 1:
        causal = torch.ones_like(mask[0, 0]).tril(positions - count)
        if not torch.equal(mask[:, 0], real[:, None] & causal):
            raise ValueError(
                "FFD takes causal masks with padding only, not trees or other patterns"
            )
    return real.expand(batch, -1)

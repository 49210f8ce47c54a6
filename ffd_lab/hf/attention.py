"""The attention function of an enabled model: dense prefill, and sparse decode steps.

Prefill runs on the stock cache, untouched. A layer is packed when its first decode step comes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ffd_lab import _arrays
from ffd_lab.config import Config
from ffd_lab.hf import models
from ffd_lab.hf.history import HistoryLayer
from ffd_lab.hf.layer import NewTokens, PackedLayer
from ffd_lab.hf.usage import Usage
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.store import Delta


def dense_attention(
    module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float | None = None, **options: Any
) -> tuple[torch.Tensor, None]:
    """transformers' SDPA, but for a CPU's decode step in the form that reads each KV head once."""
    batch, heads, count, dim = q.shape
    if count > 1 or q.is_cuda or mask is not None:
        return sdpa_attention_forward(module, q, k, v, mask, scaling=scaling, **options)
    rows = q.reshape(batch, k.shape[1], -1, dim)
    return scaled_dot_product_attention(rows, k, v, scale=scaling).reshape(
        batch, 1, heads, -1
    ), None


@dataclass
class SparseAttention:
    config: Config
    backend: str
    layers: Mapping[int, Delta]  # δ by layer; a layer that is absent stays dense
    longest: float  # the most tokens that the model takes
    usage: Usage = field(default_factory=Usage)

    needs_history = False

    @property
    def least_tokens(self) -> int:
        return self.config.page_size

    def __call__(
        self,
        cache: Any,
        predicting: int,
        module: Any,
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """q [B, Hq, n, D] -> [B, n, Hq, D].

        The model was called with `cache`, and asked for the logits of `predicting` tokens.
        """
        models.check_plain_attention(module, options)
        dense: Any = partial(dense_attention, module, scaling=scaling, **options)
        index, count = getattr(module, "layer_idx", None), q.shape[2]
        packed = isinstance(k, NewTokens)
        past = k.layer.positions if packed else k.shape[2] - count
        prompt = prompt_tokens(past, count, predicting)
        applies = index in self.layers and prompt < count
        if not (packed or (applies and is_plain_layer(cache, index, k, v, options, self.longest))):
            return dense(q, k, v, mask)

        real, outputs = real_tokens(mask, len(q)), []
        if packed:
            layer, k, v = k.take()
            self._check_layer(index, layer, real, q)
        else:
            layer = PackedLayer(KVCache(self.config, self.backend))
        first_step = k.shape[2] - count + prompt
        k_before, v_before = k[:, :, :first_step], v[:, :, :first_step]
        if prompt:
            seen = [k_before, v_before]
            if layer.positions:
                seen = [torch.cat(pair, dim=2) for pair in zip(layer.dense(k), seen, strict=True)]
            visible = None if mask is None else mask[:, :, :prompt, : past + prompt]
            outputs.append(dense(q[:, :, :prompt], *seen, visible)[0])
        if first_step:
            layer.append(k_before, v_before, _first(real, past + prompt))
        if not packed:
            cache.layers[index] = layer
        if predicting > 1:
            layer.expect_crop(k[:, :, first_step:], v[:, :, first_step:])
        for i in range(prompt - count, 0):
            outputs.append(
                self._step(index, layer, q[:, :, i], k[:, :, i], v[:, :, i], real, scaling)
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None

    def _step(
        self, index: Any, layer: PackedLayer, q: Any, k: Any, v: Any, real: Any, scale: float | None
    ) -> torch.Tensor:
        """One token: q [B, Hq, D] and k, v [B, Hkv, D] -> [B, 1, Hq, D]."""
        if q.requires_grad:
            raise ValueError("no gradient flows through FFD: decode under torch.no_grad()")
        layer.append(k[:, :, None], v[:, :, None], _first(real, layer.positions + 1))
        result = decode(q, layer.cache, delta=self.layers[index], scale=scale)
        if not _arrays.in_graph_capture(q):
            self.usage.add(index, max(layer.cache.lengths), layer.cache.nbytes, lambda: result.reads)
        return result.output[:, None]

    def _check_layer(self, index: Any, layer: PackedLayer, real: Any, q: torch.Tensor) -> None:
        if not _arrays.in_graph_capture(q):
            layer.check_past(real)
        if index not in self.layers:
            raise ValueError(f"layer {index} is to stay dense, but this cache has it packed")
        if vars(layer.cache.config) | {"delta": 0} != vars(self.config) | {"delta": 0}:
            raise ValueError(f"this cache was packed with {layer.cache.config}: only δ may change")


def prompt_tokens(past: int, count: int, predicting: int) -> int:
    """How many of `count` new tokens are a prompt's, and so attend densely.

    Logits beyond a prompt's last are a draft's. Each of its tokens takes its own step.
    """
    return 0 if past and count in (1, predicting) else max(1, count - max(1, predicting) + 1)


def is_plain_layer(
    cache: Any, index: Any, k: Any, v: Any, options: dict[str, Any], longest: float
) -> bool:
    """Sliding-window layers stay stock, unless the model can never outgrow their window."""
    if cache is None or index >= len(cache.layers):
        return False
    layer = cache.layers[index]
    window = options.get("sliding_window") or getattr(layer, "sliding_window", None) or math.inf
    if window < longest or type(layer) not in (
        DynamicLayer,
        DynamicSlidingWindowLayer,
        HistoryLayer,
    ):
        return False
    for given, stored in ((k, layer.keys), (v, layer.values)):
        if stored is None or (given.data_ptr(), given.shape) != (stored.data_ptr(), stored.shape):
            raise ValueError(
                f"layer {index} changes its keys or values between the cache and attention, "
                "which is not supported"
            )
    return True


def real_tokens(mask: Any, batch: int) -> torch.Tensor | None:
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


def _first(real: torch.Tensor | None, positions: int) -> torch.Tensor | None:
    return None if real is None else real[:, :positions].clone()

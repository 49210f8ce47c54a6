"""The one way into a model's attention, for decoding and for recording."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from ffd_lab.hf import models

_NAME = "ffd_lab"
_sdpa = torch.nn.functional.scaled_dot_product_attention


class Call(NamedTuple):
    """One layer's attention in one forward pass. Its output is [B, n, Hq, D]."""

    cache: Any
    predicting: int  # the number of tokens whose logits the model was asked for
    module: Any
    q: torch.Tensor  # [B, Hq, n, D]
    k: Any  # [B, Hkv, T, D], or what a packed layer gives in their place
    v: Any
    mask: Any
    scale: float
    options: dict[str, Any]

    @property
    def layer(self) -> Any:
        return getattr(self.module, "layer_idx", None)

    def dense(self) -> torch.Tensor:
        """transformers' SDPA, but on a CPU in forms that do not copy a KV head for each query."""
        _, _, module, q, k, v, mask, scale, options = self
        batch, heads, count, dim = q.shape
        if q.is_cuda or (mask is None and count > 1):
            return sdpa_attention_forward(module, q, k, v, mask, scaling=scale, **options)[0]
        if mask is not None:
            output = _sdpa(q, k, v, mask[..., : k.shape[2]], scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous()
        rows = q.reshape(batch, k.shape[1], -1, dim)
        output = _sdpa(rows, k, v, scale=scale)
        return output.reshape(batch, 1, heads, -1)


# transformers does not give the attention function the cache, so hooks on the model bind it.
_bound: ContextVar[Any] = ContextVar("bound", default=None)
_predicting: ContextVar[int] = ContextVar("predicting", default=1)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    if (bound := _bound.get()) is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.pop("scaling", None) or query.shape[3] ** -0.5
    models.check_softmax_attention(module, options)
    attend, *context = bound
    return attend(
        Call._make([*context, module, query, key, value, attention_mask, scale, options])
    ), None


transformers.AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)  # else a padded batch gets no mask at all


def attach(
    model: Any, attend: Callable[[Call], torch.Tensor], prepare: Callable[..., Any] | None = None
) -> Callable[[], None]:
    """Send the model's attention to `attend`. Returns the function that restores the model.

    `prepare(decoder, cache, options)` is called before each forward pass, and gives the cache.
    """
    original = {"": model.config._attn_implementation} | {
        name: getattr(model.config, name)._attn_implementation
        for name in model.config.sub_configs
        if getattr(model.config, name, None) is not None
    }
    model.set_attn_implementation(_NAME)
    decoders = {model.base_model, model.get_decoder()}  # models differ in which they call

    def bind(module: Any, arguments: tuple, options: dict[str, Any]) -> None:
        if module in decoders:  # a deep copy of the model has this hook too, and stays dense
            cache = next((x for x in (*arguments, *options.values()) if isinstance(x, Cache)), None)
            cache = prepare(module, cache, options) if prepare else cache
            _bound.set((attend, cache, _predicting.get()))

    def detach() -> None:
        for hook in hooks:
            hook.remove()
        model.set_attn_implementation(original if len(original) > 1 else original[""])

    hooks = [model.register_forward_pre_hook(_note_logits, with_kwargs=True)]
    for decoder in decoders:
        hooks.append(decoder.register_forward_pre_hook(bind, with_kwargs=True))
        hooks.append(decoder.register_forward_hook(_unbind, always_call=True))
    return detach


def _unbind(*_: Any) -> None:
    _bound.set(None)
    _predicting.set(1)


def _note_logits(model: Any, arguments: tuple, options: dict[str, Any]) -> None:
    count = options.get("logits_to_keep")
    _predicting.set(count if isinstance(count, int) else 1)

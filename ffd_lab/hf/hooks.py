"""The one way into a model's attention, for decoding and for recording."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
import transformers
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from ffd_lab.hf import compiled, models

_NAME = "ffd_lab"
_sdpa = torch.nn.functional.scaled_dot_product_attention


class Call(NamedTuple):
    """One layer's attention in one forward pass. Its output is [B, n, Hq, D]."""

    cache: Any
    predicting: int  # the number of tokens whose logits the model was asked for
    notes: dict[Any, Any]  # shared by the layers of this pass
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
        *_, module, q, k, v, mask, scale, options = self
        batch, heads, count, dim = q.shape
        if q.is_cuda or (mask is None and count > 1):
            return sdpa_attention_forward(module, q, k, v, mask, scaling=scale, **options)[0]
        if mask is not None:
            output = _sdpa(q, k, v, mask[..., : k.shape[2]], scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous()
        rows = q.reshape(batch, k.shape[1], -1, dim)
        output = _sdpa(rows, k, v, scale=scale)
        return output.reshape(batch, 1, heads, -1)


# transformers does not give the attention function the cache, so the model's forward binds it.
_bound: ContextVar[Any] = ContextVar("bound", default=None)
_predicting: ContextVar[int] = ContextVar("predicting", default=1)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    if isinstance(key, compiled.Unstored):
        return key.attend(query, module.layer_idx), None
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
    model: Any,
    attend: Callable[[Call], torch.Tensor],
    prepare: Callable[..., Any] | None = None,
    compiles: bool = False,
) -> Callable[[], None]:
    """Send the model's attention to `attend`. Returns the function that restores the model.

    `prepare(decoder, cache, options)` is called before each forward pass, and gives the cache.
    With `compiles`, decode steps go through `torch.compile`.
    """
    steps = compiled.Steps(model, compiles)
    original = {"": model.config._attn_implementation} | {
        name: getattr(model.config, name)._attn_implementation
        for name in model.config.sub_configs
        if getattr(model.config, name, None) is not None
    }
    model.set_attn_implementation(_NAME)
    decoders = {model.base_model, model.get_decoder()}  # models differ in which they call
    forwards = {decoder: decoder.forward for decoder in decoders}
    replaced = {decoder: vars(decoder).get("forward") for decoder in decoders}
    seen: dict[Any, tuple] = {}  # each layer's module, scale and options, for compiled steps

    def noting(call: Call) -> torch.Tensor:
        seen[call.layer] = call.module, call.scale, call.options
        return attend(call)

    def cache_in(module: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        cache = next((x for x in (*arguments, *options.values()) if isinstance(x, Cache)), None)
        return prepare(module, cache, options) if prepare else cache

    @torch.compiler.disable
    def ordinary(module: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        if module not in decoders:  # a deep copy of the model comes here too, and stays dense
            return type(module).forward(module, *arguments, **options)
        _bound.set((noting, cache_in(module, arguments, options), _predicting.get(), {}))
        try:
            return forwards[module](*arguments, **options)
        finally:
            _bound.set(None)
            _predicting.set(1)

    @torch.compiler.disable
    def begin_step(module: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        if module is not steps.decoder or not seen or _predicting.get() > 1:
            return None
        cache, notes = cache_in(module, arguments, options), dict[Any, Any]()

        def attend_layer(layer: int, q: torch.Tensor, k: Any, v: Any, mask: Any) -> torch.Tensor:
            part, scale, more = seen[layer]
            k, v, mask = compiled.stored(cache, layer, k, v, mask, more.get("sliding_window"))
            return attend(Call(cache, 1, notes, part, q, k, v, mask, scale, more))

        return steps.begin(cache, arguments, options, attend_layer)

    def forward(module: Any, *arguments: Any, **options: Any) -> Any:
        # The user's own torch.compile traces this too, and finds the same step inside.
        if compiles or torch.compiler.is_compiling():
            inputs = begin_step(module, arguments, options)
            if inputs is not None:
                return steps.run(*inputs)
        return ordinary(module, arguments, options)

    def detach() -> None:
        hook.remove()
        for decoder, own in replaced.items():
            vars(decoder).pop("forward", None)
            vars(decoder).update({"forward": own} if own else {})
        model.set_attn_implementation(original if len(original) > 1 else original[""])

    hook = model.register_forward_pre_hook(_note_logits, with_kwargs=True)
    for decoder in decoders:
        decoder.forward = MethodType(wraps(type(decoder).forward)(partial(forward)), decoder)
    return detach


@torch.compiler.disable
def _note_logits(model: Any, arguments: tuple, options: dict[str, Any]) -> None:
    count = options.get("logits_to_keep")
    _predicting.set(count if isinstance(count, int) else 1)

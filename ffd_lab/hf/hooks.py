"""The one way into a model's attention, for decoding and for recording."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
import transformers
from torch.nn.functional import pad
from transformers.cache_utils import Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from ffd_lab.hf import models

if TYPE_CHECKING:
    from ffd_lab.hf.compiled import Steps

_NAME = "ffd_lab"
_ALIGNED = 8  # channels, for SDPA's fast kernels
_sdpa = torch.nn.functional.scaled_dot_product_attention


class Call(NamedTuple):
    """One layer's attention in one forward pass. Its output is [B, n, Hq, D]."""

    cache: Any
    predicting: int  # the number of tokens whose logits the model was asked for, or 0 for all
    notes: dict[Any, Any]  # shared by the layers of this pass
    layer: Any
    module: Any
    q: torch.Tensor  # [B, Hq, n, D]
    k: Any  # [B, Hkv, T, D], or what a packed layer gives in their place
    v: Any
    mask: Any
    scale: float
    options: dict[str, Any]

    @property
    def sink_logits(self) -> torch.Tensor | None:
        return self.options.get("s_aux")

    def dense(self) -> torch.Tensor:
        """transformers' SDPA, but on a CPU in forms that do not copy a KV head for each query."""
        *_, module, q, k, v, mask, scale, options = self
        batch, heads, count, dim = q.shape
        if self.sink_logits is not None:
            return self._with_sink_token(self.sink_logits).dense()[:, -count:, :, : v.shape[3]]
        if q.is_cuda or (mask is None and count > 1):
            return sdpa_attention_forward(module, q, k, v, mask, scaling=scale, **options)[0]
        if mask is not None:
            output = _sdpa(q, k, v, mask[..., : k.shape[2]], scale=scale, enable_gqa=True)
            return output.transpose(1, 2).contiguous()
        rows = q.reshape(batch, k.shape[1], -1, dim)
        output = _sdpa(rows, k, v, scale=scale)
        return output.reshape(batch, 1, heads, -1)

    def _with_sink_token(self, logits: torch.Tensor) -> "Call":
        """SDPA takes no sink logits. So a further channel gives them to a token with no value."""
        dim, room = self.q.shape[3], (0, _ALIGNED, 1, 0)
        # Without a mask, the first query sees only the first key, so that needs one of its own.
        q = pad(self.q, (0, _ALIGNED, int(self.mask is None and self.q.shape[2] > 1), 0))
        k, v, mask = pad(self.k, room), pad(self.v, room), self.mask
        q[..., dim], k[:, :, 0, dim] = logits[:, None] / self.scale, 1
        if mask is not None:
            mask = pad(mask[..., : self.k.shape[2]], (1, 0), value=int(mask.dtype == torch.bool))
        return self._replace(q=q, k=k, v=v, mask=mask, options=self.options | {"s_aux": None})


class Unstored:
    """In a compiled step, its own keys and values [B, Hkv, 1, D] on their way to our operator."""

    def __init__(self, k: torch.Tensor, v: torch.Tensor) -> None:
        self.k, self.v = k, v


# transformers does not give the attention function the cache, so the model's forward binds it.
_bound: ContextVar[Any] = ContextVar("bound", default=None)
_predicting: ContextVar[int] = ContextVar("predicting", default=0)
_attached: WeakSet[Any] = WeakSet()
# For attention modules that serve several layers or do not know their own: the layers, in turn.
numbers: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    if isinstance(key, Unstored):
        return torch.ops.ffd_lab.attend(query, key.k, key.v, module.layer_idx), None
    return _attend(module, query, key, value, attention_mask, options), None


@torch.compiler.disable
def _attend(module: Any, q: Any, k: Any, v: Any, mask: Any, options: dict[str, Any]) -> Any:
    scale = options.pop("scaling", None) or q.shape[3] ** -0.5
    models.check_softmax_attention(module, options)
    bound: Any = _bound.get() or (Call.dense, None, 0, {})
    attend, cache, predicting, notes = bound
    layer = getattr(module, "layer_idx", None)
    if turns := numbers.get(module):
        notes[module] = notes.get(module, -1) + 1
        layer = turns[notes[module] % len(turns)]
    return attend(Call(cache, predicting, notes, layer, module, q, k, v, mask, scale, options))


transformers.AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, sdpa_mask)  # else a padded batch gets no mask at all


def attach(
    model: Any,
    attend: Callable[[Call], torch.Tensor],
    prepare: Callable[..., Any] | None = None,
    steps: "Steps | None" = None,
    finish: Callable[[Any, int], None] | None = None,
) -> Callable[[], None]:
    """Send the attention of the model's text side to `attend`. Returns what restores the model.

    `prepare(decoder, cache, options)` is called before each forward pass, and gives the cache.
    `finish(output, predicting)` is called after it. `steps` takes those that are compiled.
    """
    if model in _attached:
        raise ValueError("FFD is already enabled on this model: disable that run first")
    text = model.config.get_text_config()
    configs = [x.config for x in model.modules() if type(getattr(x, "config", None)) is type(text)]
    original = [(x, x._attn_implementation) for x in (model.config, text, *configs)]
    decoders = {models.uncompiled(x) for x in (model.base_model, model.get_decoder())}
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
        predicting = _predicting.get()
        outer = _bound.set((noting, cache_in(module, arguments, options), predicting, {}))
        try:
            output = forwards[module](*arguments, **options)
        finally:
            _bound.reset(outer)  # one decoder may call the other
            _predicting.set(0)
        if finish and _bound.get() is None:
            finish(output, predicting)
        return output

    @torch.compiler.disable
    def begin_step(module: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        if not steps or module is not steps.decoder or not seen or _predicting.get() > 1:
            return None
        cache, notes = cache_in(module, arguments, options), dict[Any, Any]()

        def attend_layer(layer: int, q: torch.Tensor, k: Any, v: Any, mask: Any) -> torch.Tensor:
            part, scale, more = seen[layer]
            k, v, mask = steps.stored(cache, layer, k, v, mask, more.get("sliding_window"))
            return attend(Call(cache, 1, notes, layer, part, q, k, v, mask, scale, more))

        _predicting.set(0)
        return steps.begin(cache, arguments, options, attend_layer)

    def forward(module: Any, *arguments: Any, **options: Any) -> Any:
        # The user's own torch.compile traces this too, and finds the same step inside.
        if steps and (steps.compiles or torch.compiler.is_compiling()):
            inputs = begin_step(module, arguments, options)
            if inputs is not None:
                return steps.run(*inputs)
        return ordinary(module, arguments, options)

    def detach() -> None:
        hook.remove()
        _attached.discard(model)
        for decoder, own in replaced.items():
            vars(decoder).pop("forward", None)
            vars(decoder).update({"forward": own} if own else {})
        for config, name in original:
            config._attn_implementation_internal = name

    for config, _ in original:  # `set_attn_implementation` would switch a vision tower too
        config._attn_implementation_internal = _NAME
    _attached.add(model)
    hook = model.register_forward_pre_hook(note_logits, with_kwargs=True)
    for decoder in decoders:
        decoder.forward = MethodType(wraps(type(decoder).forward)(partial(forward)), decoder)
    return detach


@torch.compiler.disable
def note_logits(model: Any, arguments: tuple, options: dict[str, Any]) -> None:
    count = options.get("logits_to_keep")
    _predicting.set(count if isinstance(count, int) else 0)

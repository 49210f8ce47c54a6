"""What a model's layers do, found by running it on a few tokens. All else here goes by this."""

import inspect
import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from ffd_lab._checks import first_line, warn
from ffd_lab.hf import hooks, models
from ffd_lab.hf.caches import REPLACEABLE
from ffd_lab.hf.models import Unsupported

_PROMPT = 4  # tokens, and then one step
_SHARES = "shares keys and values with another layer"
_feed = partial(models.feed, hooked=False)  # a user's hook on the model may count its passes


class AttentionLayer(NamedTuple):
    """One layer with softmax attention. The two causes complete a sentence about it."""

    heads: int
    window: float  # the most tokens that it sees, in a sliding window or a chunk
    device: torch.device
    unusual: str | None  # why it is not plain causal attention
    unpackable: str | None  # why FFD cannot take the place of its cache


class ModelLayout(NamedTuple):
    """A model's layers and its cache."""

    depth: int  # the number of all layers
    attention: dict[int, AttentionLayer]
    cache_type: type
    kinds: set[type]  # of the cache's layers
    is_regular: bool  # whether each layer has attention, and its own part of the cache
    takes_steps: bool  # whether one pass can stand for several decode steps

    @property
    def keeps_state(self) -> bool:
        """Whether it has linear, convolution or state-space layers."""
        own_cache = self.cache_type is not DynamicCache
        return own_cache or any(issubclass(x, LinearAttentionCacheLayerMixin) for x in self.kinds)

    @property
    def is_plain(self) -> bool:
        """Whether the cache is nothing but every token's keys and values."""
        return self.is_regular and not self.keeps_state and self.kinds == {DynamicLayer}

    def seeing(self, tokens: float) -> list[int]:
        """The layers that attend to all of so many tokens."""
        return [i for i, layer in self.attention.items() if layer.window >= tokens]


_known: WeakKeyDictionary[PreTrainedModel, ModelLayout] = WeakKeyDictionary()


def of(model: PreTrainedModel) -> ModelLayout:
    """The layout of an unwrapped model. One whose attention is out of reach is refused."""
    if model not in _known:
        _known[model] = _find(model)
    return _known[model]


def sparse_layers(model: PreTrainedModel, dense: Collection[int] = ()) -> set[int]:
    """The layers that see the model's whole window, are not to stay `dense`, and can be packed."""
    layout = of(model)
    wanted = [i for i in layout.seeing(models.window(model.config)) if i not in dense]
    causes = {i: layout.attention[i].unusual or layout.attention[i].unpackable for i in wanted}
    if left := [i for i in wanted if causes[i]]:
        if left == wanted:
            raise Unsupported(f"layer {left[0]} {causes[left[0]]}, which is not supported")
        warn(f"layers {left} stay dense: layer {left[0]} {causes[left[0]]}")
    return set(wanted) - set(left)


def _find(model: PreTrainedModel) -> ModelLayout:
    name = type(model).__name__
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise Unsupported(f"{name} uses latent attention, which is not supported")
    ids = torch.arange(3, 4 + _PROMPT)[None]
    observer = _Observer()
    failure = None
    with models.evaluating(model):
        with hooks.Attachment(model, observer):
            try:
                ours, cache = observer.run(model, ids)
            except Unsupported:
                raise
            except Exception as error:  # a model with its own way to attend can fail in any way
                failure = error
        # transformers tests the models that have this flag with other attention functions.
        if failure or not observer.steps or not model._supports_attention_backend:
            stock, cache = _run_stock(model, ids)
            # A model may have failed on our masks, before it came to its attention.
            if not observer.prompts and not (failure and _calls_interface(model, ids)):
                raise Unsupported(f"{name} {_why_unreached(model)}")
            if cache is None:
                raise Unsupported(f"{name} keeps its keys and values to itself, not in a cache")
            if failure:
                raise Unsupported(
                    f"{name} fails with any attention but its own: {failure}"
                ) from failure
            if not _agree(ours, stock, model.dtype):
                raise Unsupported(f"{name} predicts otherwise with plain causal attention")
    if not isinstance(cache, DynamicCache):
        raise Unsupported(f"{name} has a cache of its own kind ({type(cache).__name__})")
    return _layout_from(observer, model, cache)


class _Update(NamedTuple):
    """A call of the cache's `update`."""

    layer: int
    returned: tuple[Tensor, Tensor]


class _Observer:
    """An attention function that notes its calls, and for a step the cache's update before each."""

    def __init__(self) -> None:
        self.prompts: list[hooks.AttentionCall] = []
        self.steps: list[tuple[hooks.AttentionCall, _Update | None]] = []
        self._is_step = False
        self._update: _Update | None = None

    def __call__(self, call: hooks.AttentionCall) -> Tensor:
        if self._is_step:
            self.steps.append((call, self._update))
            self._update = None
        else:
            self.prompts.append(call)
        return call.dense()

    def run(self, model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Cache]:
        """The logits [2, vocabulary] of a prompt and of a step, and the cache."""
        first, cache = _feed(model, ids[:, :-1], None)
        update = cache.update

        def noting(k: Tensor, v: Tensor, layer_idx: int, *more: Any, **options: Any) -> Any:
            self._update = _Update(layer_idx, update(k, v, layer_idx, *more, **options))
            return self._update.returned

        cache.update = noting
        self._is_step = True
        return torch.cat([first, _feed(model, ids[:, -1:], cache)[0]]), cache


def _layout_from(observer: _Observer, model: PreTrainedModel, cache: Cache) -> ModelLayout:
    found: dict[int, AttentionLayer] = {}
    numbers: dict[Module, list[int]] = {}
    for prompt, (call, update) in zip(observer.prompts, observer.steps, strict=True):
        number = update.layer if update else call.layer
        stored = cache.layers[number] if update else None
        window = call.options.get("sliding_window") or getattr(stored, "sliding_window", None)
        unusual = "attends more than once" if number in found else _unusual(prompt, window)
        readers = sum(other.k is call.k for other, _ in observer.steps)
        cause = _SHARES if readers > 1 or not update else _unpackable(call, stored, update)
        heads = call.q.shape[1]
        found[number] = AttentionLayer(heads, window or math.inf, call.q.device, unusual, cause)
        numbers.setdefault(call.module, []).append(number)
    odd = {x: each for x, each in numbers.items() if each != [getattr(x, "layer_idx", None)]}
    hooks.layer_numbers.update(odd)
    stated_depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    kinds = set(map(type, cache.layers))
    shares = any(layer.unpackable == _SHARES for layer in found.values())
    return ModelLayout(
        depth=max(stated_depth, max(found) + 1),
        attention=found,
        cache_type=type(cache),
        kinds=kinds,
        is_regular=len(found) == len(cache.layers) and not odd and not shares,
        takes_steps=(
            "logits_to_keep" in inspect.signature(model.forward).parameters
            and type(cache) is DynamicCache
            and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
            and not models.rope_follows_length(model)
        ),
    )


def _unusual(prompt: hooks.AttentionCall, window: int | None) -> str | None:
    if prompt.q.shape[2] < _PROMPT:
        return "attends only for a prompt's last token"
    if prompt.k.shape[3] != prompt.v.shape[3]:
        return "has values of another size than its keys"
    if (mask := prompt.mask) is None:
        is_causal = getattr(prompt.module, "is_causal", True)
        return None if is_causal else "attends to later tokens too"
    if mask.dtype != torch.bool:
        return "adds a bias to its scores"
    if mask.is_meta or (window or math.inf) < _PROMPT:  # its pattern cannot be checked
        return None
    return None if (mask == torch.ones_like(mask).tril()).all() else "is not plain causal attention"


def _unpackable(call: hooks.AttentionCall, stored: Any, update: _Update) -> str | None:
    for x, kept in zip((call.k, call.v), update.returned, strict=False):
        if (x.data_ptr(), x.shape) != (kept.data_ptr(), kept.shape):
            return "changes its keys or values between the cache and attention"
    if type(stored) not in REPLACEABLE:
        return f"has a cache of its own kind ({type(stored).__name__})"
    return None


def _run_stock(model: PreTrainedModel, ids: Tensor) -> tuple[Tensor, Any]:
    try:
        first, cache = _feed(model, ids[:, :-1], None)
    except Exception as error:
        cause = first_line(error)
        raise Unsupported(f"{type(model).__name__} cannot read token ids alone: {cause}") from error
    return torch.cat([first, _feed(model, ids, None)[0]]), cache


def _calls_interface(model: PreTrainedModel, ids: Tensor) -> bool:
    """Whether the model comes to our attention function, given the masks that all models take."""
    observer = _Observer()
    with hooks.Attachment(model, observer, eager_masks=True):
        try:
            observer.run(model, ids)
        except Exception as error:
            return isinstance(error, Unsupported) or bool(observer.prompts)
    return bool(observer.prompts)


def _why_unreached(model: PreTrainedModel) -> str:
    if any("Attention" in type(x).__name__ for x in model.modules()):
        return "does not use transformers' attention interface, so its attention cannot be reached"
    return "has no softmax attention"


def _agree(ours: Tensor, stock: Tensor, dtype: torch.dtype) -> bool:
    rounding = max(2e-3, 16 * max(torch.finfo(x).eps for x in (dtype, stock.dtype)))
    return stock.is_meta or bool((ours - stock).float().norm() <= rounding * stock.float().norm())

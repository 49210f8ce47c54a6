"""What a model's layers do, found by running it on a few tokens. All else here goes by this."""

import inspect
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionCacheLayerMixin,
)

from ffd_lab._checks import warn
from ffd_lab.hf import hooks, models
from ffd_lab.hf.attention import WHOLE_LAYERS
from ffd_lab.hf.models import Unsupported

_PROMPT = 4  # tokens, and then one step
_feed = partial(models.feed, hooked=False)  # a user's hook on the model may count its passes
_SHARES = "shares keys and values with another layer"


class Layer(NamedTuple):
    """One layer with softmax attention. The two causes complete a sentence about it."""

    heads: int
    window: float  # the most tokens that it sees, in a sliding window or a chunk
    device: torch.device
    unusual: str | None  # why it is not plain causal attention
    unpackable: str | None  # why FFD cannot take the place of its cache


class Layout(NamedTuple):
    depth: int  # the number of all layers
    attention: dict[int, Layer]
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


_known: WeakKeyDictionary[Any, Layout] = WeakKeyDictionary()


def of(model: Any) -> Layout:
    """Of an unwrapped model. One whose attention is out of reach is refused."""
    if model not in _known:
        _known[model] = _probe(model)
    return _known[model]


def sparse_layers(model: Any, dense: Collection[int] = ()) -> set[int]:
    """Those that see the model's whole window, are not to stay `dense`, and can be packed."""
    layout = of(model)
    wanted = [i for i in layout.seeing(models.window(model.config)) if i not in dense]
    causes = {i: layout.attention[i].unusual or layout.attention[i].unpackable for i in wanted}
    if left := [i for i in wanted if causes[i]]:
        if left == wanted:
            raise Unsupported(f"layer {left[0]} {causes[left[0]]}, which is not supported")
        warn(f"layers {left} stay dense: layer {left[0]} {causes[left[0]]}")
    return set(wanted) - set(left)


def _probe(model: Any) -> Layout:
    name = type(model).__name__
    if getattr(model.config.get_text_config(), "kv_lora_rank", None):
        raise Unsupported(f"{name} uses latent attention, which is not supported")
    ids, watcher = torch.arange(3, 4 + _PROMPT)[None], _Watcher()
    with _undisturbed(model):
        detach, failure = hooks.attach(model, watcher), None
        try:
            ours, cache = watcher.logits(model, ids)
        except Unsupported:
            raise
        except Exception as error:  # a model that has its own way to attend can fail in any way
            failure = error
        finally:
            detach()
        # transformers tests the models that have this flag with other attention functions.
        if failure or not watcher.steps or not model._supports_attention_backend:
            stock, cache = _stock(model, ids)
            if not watcher.prompts and (cause := _why_unreached(model, failure is not None)):
                raise Unsupported(f"{name} {cause}")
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
    return watcher.layout(model, cache)


class _Watcher:
    """An attention function that notes its calls, and for a step what the cache gave out."""

    def __init__(self) -> None:
        self.prompts: list[hooks.Call] = []
        self.steps: list[tuple[hooks.Call, Any]] = []
        self._updates: list[tuple[int, Any]] | None = None

    def __call__(self, call: hooks.Call) -> torch.Tensor:
        if self._updates is None:
            self.prompts.append(call)
        else:
            self.steps.append((call, self._updates.pop() if self._updates else None))
            self._updates.clear()
        return call.dense()

    def logits(self, model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, Any]:
        first, cache = _feed(model, ids[:, :-1], None)
        update, updates = cache.update, list[tuple[int, Any]]()

        def noting(k: Any, v: Any, layer_idx: int, *more: Any, **options: Any) -> Any:
            updates.append((layer_idx, given := update(k, v, layer_idx, *more, **options)))
            return given

        cache.update, self._updates = noting, updates
        return torch.cat([first, _feed(model, ids[:, -1:], cache)[0]]), cache

    def layout(self, model: Any, cache: Any) -> Layout:
        found: dict[int, Layer] = {}
        numbers: dict[Any, list[int]] = {}
        for prompt, (call, update) in zip(self.prompts, self.steps, strict=True):
            number = update[0] if update else call.layer
            stored = cache.layers[number] if update else None
            window = call.options.get("sliding_window") or getattr(stored, "sliding_window", None)
            unusual = "attends more than once" if number in found else _unusual(prompt, window)
            users = sum(other.k is call.k for other, _ in self.steps)
            cause = _SHARES if users > 1 or not update else _unpackable(call, stored, update[1])
            found[number] = Layer(
                call.q.shape[1], window or math.inf, call.q.device, unusual, cause
            )
            numbers.setdefault(call.module, []).append(number)
        odd = {x: each for x, each in numbers.items() if each != [getattr(x, "layer_idx", None)]}
        hooks.numbers.update(odd)
        stated = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
        count, kinds = max(stated, max(found) + 1), set(map(type, cache.layers))
        is_regular = len(found) == len(cache.layers) and not odd
        is_regular &= not any(layer.unpackable == _SHARES for layer in found.values())
        takes_steps = "logits_to_keep" in inspect.signature(model.forward).parameters
        takes_steps &= kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        takes_steps &= type(cache) is DynamicCache and not models.rope_follows_length(model)
        return Layout(count, found, type(cache), kinds, is_regular, takes_steps)


def _unusual(prompt: hooks.Call, window: int | None) -> str | None:
    if prompt.q.shape[2] < _PROMPT:
        return "attends only for a prompt's last token"
    if prompt.k.shape[3] != prompt.v.shape[3]:
        return "has values of another size than its keys"
    if (mask := prompt.mask) is None:
        is_causal = getattr(prompt.module, "is_causal", True)
        return None if is_causal else "attends to later tokens too"
    if mask.dtype != torch.bool:
        return "adds a bias to its scores"
    if (
        mask.is_meta
        or (window or math.inf) < _PROMPT
        or (mask == torch.ones_like(mask).tril()).all()
    ):
        return None
    return "is not plain causal attention"


def _unpackable(call: hooks.Call, stored: Any, given: Any) -> str | None:
    for x, kept in zip((call.k, call.v), given, strict=False):
        if (x.data_ptr(), x.shape) != (kept.data_ptr(), kept.shape):
            return "changes its keys or values between the cache and attention"
    if type(stored) not in WHOLE_LAYERS:
        return f"has a cache of its own kind ({type(stored).__name__})"
    return None


def _stock(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, Any]:
    try:
        first, cache = _feed(model, ids[:, :-1], None)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unsupported(f"{type(model).__name__} cannot read token ids alone: {cause}") from error
    return torch.cat([first, _feed(model, ids, None)[0]]), cache


def _why_unreached(model: Any, has_failed: bool) -> str | None:
    """None if the model would have come to our attention, had it not failed before."""
    parts = [x for x in model.modules() if "Attention" in type(x).__name__]
    if not parts:
        return "has no softmax attention"
    for part in parts if has_failed else ():
        names = inspect.unwrap(type(part).forward).__code__.co_names
        if hasattr(part, "layer_idx") and "ALL_ATTENTION_FUNCTIONS" in names:
            return None
    return "does not use transformers' attention interface, so its attention cannot be reached"


def _agree(ours: torch.Tensor, stock: torch.Tensor, dtype: torch.dtype) -> bool:
    rounding = max(2e-3, 16 * max(torch.finfo(x).eps for x in (dtype, stock.dtype)))
    return stock.is_meta or bool((ours - stock).float().norm() <= rounding * stock.float().norm())


@contextmanager
def _undisturbed(model: Any) -> Iterator[None]:
    """With no dropout, gradient or compiling, and with the random numbers left as they were."""
    training = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([]), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, was in training.items():
            module.training = was

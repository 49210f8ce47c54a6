"""A model's decode step under `torch.compile`.

The compiler never sees the cache, so nothing is recompiled as that grows. It traces the model on
one token with a cache that stores nothing. In its graph attention is one opaque operator, and
behind that the token is stored and attended as in any other step.
"""

import inspect
import os
import shutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from ffd_lab.hf import layout, models
from ffd_lab.hf.hooks import Unstored

_OPTIONS: dict[str, Any] = {"size_asserts": False}  # the guards have just checked the same
_compiled: WeakKeyDictionary[Any, Callable[..., Any]] = WeakKeyDictionary()


class _Step(NamedTuple):
    attend: Callable[..., Tensor]  # takes the layer's number, q, k, v and the mask
    mask: Tensor | None  # bool [B, 1, 1, positions], if there is padding
    cache: Any


_step: ContextVar[Any] = ContextVar("step", default=None)


def _attend(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    step = _step.get()
    return step.attend(layer, q, k, v, step.mask).contiguous()


_library = torch.library.Library("ffd_lab", "DEF")
_library.define("attend(Tensor q, Tensor k, Tensor v, int layer) -> Tensor")
_library.impl("attend", _attend, "CompositeExplicitAutograd")


@torch.library.register_fake("ffd_lab::attend", lib=_library)
def _output_of(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    return q.new_empty(q.shape[0], 1, q.shape[1], v.shape[3])


class _EmptyLayer(DynamicLayer):
    """Its length is a tensor, as a static cache's is, so the graph holds for every length."""

    def __init__(self, length: Tensor) -> None:
        self._length = length

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        new = Unstored(k, v)
        return new, new

    def get_seq_length(self) -> Any:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return 1, 0  # the model's mask goes unused, and the compiler drops it


class _RowByRow(TorchFunctionMode):
    """One token's linear layers as sums of products, which the compiler fuses with what is around.

    On a CPU, a library call for each layer costs about as much as reading its weights.
    """

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and not options:
            x, weight, *bias = arguments
            is_plain = type(weight) is torch.nn.Parameter and weight.dtype == x.dtype
            if is_plain and x.numel() == x.shape[-1] and x.is_cpu:
                y = (x.float()[..., None, :] * weight.float()).sum(dim=-1)
                return (y + bias[0] if bias and bias[0] is not None else y).to(x.dtype)
        return function(*arguments, **options or {})


def _traced(forward: Any, name: str, layers: int, length: Tensor, options: dict[str, Any]) -> Any:
    with _RowByRow():
        output = forward(**options, **{name: Cache(layers=[_EmptyLayer(length)] * layers)})
    return type(output)(**{key: x for key, x in output.items() if key != name})


class Steps:
    """The decode steps of one model. Without `compiles`, the caller's own compiler traces them."""

    def __init__(self, model: Any, compiles: bool) -> None:
        self.decoder, self.compiles = models.uncompiled(model.get_decoder()), compiles
        self._forward, self._name = self.decoder.forward, models.cache_argument(self.decoder)
        self._parameters = list(inspect.signature(self._forward).parameters)
        self._obstacle, self._step = obstacle(model), _traced
        if compiles:
            check(model)
            self._step = _compiled[model] = _compiled.get(model) or _new_compiled()

    def begin(
        self, cache: Any, arguments: tuple, options: dict[str, Any], attend: Callable[..., Tensor]
    ) -> tuple[Tensor, dict[str, Any], int] | None:
        """The arguments of `run`, or None if this pass is not a plain decode step."""
        given = dict(zip(self._parameters, arguments, strict=False)) | options
        mask, _ = given.pop("attention_mask", None), given.pop(self._name, None)
        given = {name: x for name, x in given.items() if x is not None}
        tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
        is_step = cache is not None and tokens.shape[1] == 1 and (past := cache.get_seq_length())
        wants_more = any(x is True for name, x in given.items() if name.startswith("output_"))
        if not is_step or wants_more or self._obstacle or torch.is_grad_enabled():
            return None
        if mask is not None:
            if getattr(mask, "shape", None) != (len(tokens), past + 1):
                return None
            mask = None if mask.all() else mask.bool()[:, None, None]
        if mask is not None and "position_ids" not in given:  # some models count them in the mask
            return None
        _step.set(_Step(attend, mask, cache))
        for name, x in given.items():
            if isinstance(x, Tensor):  # a slice's strides would grow with the text
                given[name] = x.clone(memory_format=torch.contiguous_format)
        return torch.full((), past, device=tokens.device), given, len(cache.layers)

    @staticmethod
    def stored(cache: Any, layer: int, k: Tensor, v: Tensor, mask: Any, window: int | None) -> Any:
        """Store a step's token, and give the keys, values and mask that it attends to."""
        k, v = cache.layers[layer].update(k, v)
        if isinstance(k, Tensor):
            if window and k.shape[2] > window:
                k, v = k[:, :, -window:], v[:, :, -window:]
            mask = None if mask is None else mask[..., -k.shape[2] :]
        return k, v, mask

    def run(self, length: Tensor, options: dict[str, Any], layers: int) -> Any:
        return self._end(self._step(self._forward, self._name, layers, length, options))

    @torch.compiler.disable
    def _end(self, output: Any) -> Any:
        cache = _step.get().cache
        _step.set(None)
        return type(output)(**output, **{self._name: cache})


def obstacle(model: Any) -> str | None:
    """Why one graph cannot serve all steps of this model."""
    if models.rope_follows_length(model):
        return "dynamic RoPE and LongRoPE depend on the length of the text"
    if getattr(model.config.get_text_config(), "attention_chunk_size", None):
        return "it has chunked attention"
    found = layout.of(model)
    if found.keeps_state or not found.kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return "some of its layers keep a state of their own"
    if not found.is_regular:
        return "some of its layers share their weights or their keys, or have no attention"
    return None


def check(model: Any) -> None:
    if cause := obstacle(model):
        raise ValueError(f"this model's step cannot be compiled: {cause}")
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(name := os.environ.get("CXX", usual)):
        raise ValueError(
            f"compile=True needs a C++ compiler, and {name!r} was not found. Install it, name "
            "another in the variable CXX, or leave compile out"
        )


def _new_compiled() -> Callable[..., Any]:
    # torch keeps a few graphs for each function, so each model gets a function of its own.
    own = FunctionType(_traced.__code__.replace(), globals())
    step = torch.compile(own, fullgraph=True, options=_OPTIONS)

    def explained(*arguments: Any) -> Any:
        try:
            # By default torch would not notice a hook that was added since it compiled.
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                return step(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"torch cannot compile this model's step ({cause}). Leave compile out"
            ) from error

    return explained

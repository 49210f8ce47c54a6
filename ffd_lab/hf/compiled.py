"""A model's whole decode step with no Python inside it: under `torch.compile`, or as a CUDA graph.

The compiler never sees the cache, so nothing is recompiled as that grows. It traces the model on
one token with a cache that stores nothing. In its graph attention is one opaque operator, and
behind that the token is stored and attended as in any other step.
"""

import inspect
import os
import shutil
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from ffd_lab._checks import first_line
from ffd_lab.hf import hooks, layout, models
from ffd_lab.hf.caches import PackedLayer

_OPTIONS: dict[str, Any] = {"size_asserts": False}  # the guards have just checked the same
_compiled: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()


class CompilableAttachment(hooks.Attachment):
    """An attachment whose decode steps can be compiled. Any other pass runs as it always does.

    With `compiles` it compiles them. Without, it does no more than `hooks.Attachment`, unless the
    user's own `torch.compile` is tracing the model.
    """

    def __init__(
        self, model: PreTrainedModel, attend: hooks.Attend, compiles: bool, **callbacks: Any
    ) -> None:
        self._compiles = compiles
        self._decoder = models.uncompiled(model.get_decoder())
        self._decoder_forward = self._decoder.forward
        self._parameters = list(inspect.signature(self._decoder.forward).parameters)
        self._cache_name = models.cache_argument(self._decoder)
        self._can_compile = not _why_not_compilable(model)
        self._layers: dict[int, tuple[Module, float, dict[str, Any]]] = {}
        self._run_step: Callable[..., Any] = _traced_step
        if compiles:
            check_compilable(model)
            self._run_step = _compiled[model] = _compiled.get(model) or _compile_step()
        super().__init__(model, attend, **callbacks)

    def forward(self, decoder: Module, *arguments: Any, **options: Any) -> Any:
        if self._compiles or torch.compiler.is_compiling():
            inputs = self._begin_step(decoder, arguments, options)
            if inputs is not None:
                output = self._run_step(self._decoder_forward, self._cache_name, *inputs)
                return self._end_step(output)
        return hooks.Attachment.forward(self, decoder, *arguments, **options)

    def attend(self, call: hooks.AttentionCall) -> Tensor:
        # The operator is given only tensors, so an ordinary pass has to tell the rest.
        self._layers[call.layer] = call.module, call.scale, call.options
        return self._attend(call)

    def store_and_attend(
        self, step: "_RunningStep", layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        """What the operator does: add k and v [B, Hkv, 1, D] to the real cache, and attend."""
        module, scale, options = self._layers[layer]
        k, v = step.cache.layers[layer].update(k, v)
        mask = step.mask
        if isinstance(k, Tensor):  # the layer is not packed
            if (window := options.get("sliding_window")) and k.shape[2] > window:
                k, v = k[:, :, -window:], v[:, :, -window:]
            mask = None if mask is None else mask[..., -k.shape[2] :]
        call = hooks.AttentionCall(
            step.cache, 1, step.notes, layer, module, q, k, v, mask, scale, options
        )
        return self._attend(call)

    @torch.compiler.disable
    def _begin_step(
        self, decoder: Module, arguments: tuple, options: dict[str, Any]
    ) -> tuple[int, Tensor, dict[str, Any]] | None:
        """The last arguments of `_traced_step`, or None if this pass is not a plain decode step."""
        if decoder is not self._decoder or not self._layers or hooks.logit_count.get() > 1:
            return None
        cache = self._cache_in(decoder, arguments, options)
        hooks.logit_count.set(0)
        given = dict(zip(self._parameters, arguments, strict=False)) | options
        mask = given.pop("attention_mask", None)
        given = {name: x for name, x in given.items() if x is not None and name != self._cache_name}
        tokens: Any = given.get("input_ids", given.get("inputs_embeds"))
        is_step = cache is not None and tokens.shape[1] == 1 and (past := cache.get_seq_length())
        wants_more = any(x is True for name, x in given.items() if name.startswith("output_"))
        if not is_step or wants_more or not self._can_compile or torch.is_grad_enabled():
            return None
        if mask is not None:
            if getattr(mask, "shape", None) != (len(tokens), past + 1):
                return None
            mask = None if mask.all() else mask.bool()[:, None, None]
        if mask is not None and "position_ids" not in given:  # some models count them in the mask
            return None
        _step.set(_RunningStep(self, cache, mask, {}))
        for name, x in given.items():
            if isinstance(x, Tensor):  # a slice's strides would grow with the text
                given[name] = x.clone(memory_format=torch.contiguous_format)
        return len(cache.layers), torch.full((), past, device=tokens.device), given

    @torch.compiler.disable
    def _end_step(self, output: Any) -> Any:
        """The output, with the real cache in it."""
        cache = _step.get().cache
        _step.set(None)
        return type(output)(**output, **{self._cache_name: cache})


def check_compilable(model: PreTrainedModel) -> None:
    if cause := _why_not_compilable(model):
        raise ValueError(f"this model's step cannot be compiled: {cause}")
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(name := os.environ.get("CXX", usual)):
        raise ValueError(
            f"compile=True needs a C++ compiler, and {name!r} was not found. Install it, name "
            "another in the variable CXX, or leave compile out"
        )


class _RunningStep(NamedTuple):
    """The compiled step that is under way."""

    attachment: CompilableAttachment
    cache: Cache
    mask: Tensor | None  # bool [B, 1, 1, positions], if there is padding
    notes: dict[Any, Any]


_step: ContextVar[Any] = ContextVar("step", default=None)


def _operator(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    step = _step.get()
    return step.attachment.store_and_attend(step, layer, q, k, v).contiguous()


_library = torch.library.Library("ffd_lab", "DEF")
_library.define("attend(Tensor q, Tensor k, Tensor v, int layer) -> Tensor")
_library.impl("attend", _operator, "CompositeExplicitAutograd")


@torch.library.register_fake("ffd_lab::attend", lib=_library)
def _output_of(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
    return q.new_empty(q.shape[0], 1, q.shape[1], v.shape[3])


class _EmptyLayer(DynamicLayer):
    """A cache layer that stores nothing. Its length is a tensor, so one graph serves all."""

    def __init__(self, length: Tensor) -> None:
        self._length = length

    def update(self, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
        new = hooks.Unstored(k, v)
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


def _traced_step(
    forward: Callable[..., Any],
    cache_name: str,
    layers: int,
    length: Tensor,
    options: dict[str, Any],
) -> Any:
    """What the compiler sees: the decoder on one token, after a text of this `length`."""
    with _RowByRow():
        output = forward(**options, **{cache_name: Cache(layers=[_EmptyLayer(length)] * layers)})
    return type(output)(**{key: x for key, x in output.items() if key != cache_name})


def _compile_step() -> Callable[..., Any]:
    # torch keeps a few graphs for each function, so each model gets a function of its own.
    own = FunctionType(_traced_step.__code__.replace(), globals())
    step = torch.compile(own, fullgraph=True, options=_OPTIONS)

    def checked_step(*arguments: Any) -> Any:
        try:
            # By default torch would not notice a hook that was added since it compiled.
            with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
                return step(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise ValueError(
                f"torch cannot compile this model's step ({first_line(error)}). Leave compile out"
            ) from error

    return checked_step


def _why_not_compilable(model: PreTrainedModel) -> str | None:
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


class GraphStep:
    """A decode step as one CUDA graph: call it with token ids [B, 1] for logits [B, vocabulary].

    The next call overwrites those. While it exists, the cache can neither grow past the room given
    nor be reordered.
    """

    def __init__(self, model: PreTrainedModel, cache: Cache, tokens: int) -> None:
        self._layers = list(getattr(cache, "layers", ()))
        if not self._layers or not all(isinstance(layer, PackedLayer) for layer in self._layers):
            raise ValueError(
                "a CUDA graph needs every layer of the cache packed: take one decode step first, "
                "in a model with no dense or sliding-window layer"
            )
        if models.rope_follows_length(model):
            raise ValueError(
                "dynamic RoPE and LongRoPE read the length on the host, so cannot be captured"
            )
        lengths = self._layers[0].cache.lengths
        models.check_window(model, max(lengths) + tokens)
        for layer in self._layers:
            layer.cache.reserve(max(lengths) + tokens)
        self._steps_left = tokens
        self._expected_positions = self._layers[0].positions
        for layer in self._layers:
            weakref.finalize(self, layer.cache._started("capture").leave_graph).atexit = False
        self._positions = torch.tensor(lengths, device=model.device)[:, None]
        self._ids = torch.zeros_like(self._positions)
        before = [(layer.positions, layer.real) for layer in self._layers]

        @torch.no_grad()
        def step() -> None:
            self._logits, _ = models.feed(model, self._ids, cache, position_ids=self._positions)
            self._positions += 1

        try:
            self._replay = capture_graph(step, model.device)
        finally:  # capturing ran the host's side of a step, and nothing of the device's
            for layer, (positions, real) in zip(self._layers, before, strict=True):
                layer.positions, layer.real = positions, real

    def __call__(self, input_ids: Tensor) -> Tensor:
        if input_ids.shape != self._ids.shape:
            raise ValueError(
                f"input_ids must have shape {list(self._ids.shape)}, got {list(input_ids.shape)}"
            )
        if self._steps_left == 0:
            raise ValueError("the graph has taken all the steps that it was given room for")
        if self._layers[0].positions != self._expected_positions:
            raise ValueError(
                "the cache has changed since the graph's last step: capture a new graph"
            )
        self._ids.copy_(input_ids)
        self._replay()
        self._steps_left -= 1
        self._expected_positions += 1
        real = self._layers[0].real
        real = None if real is None else torch.nn.functional.pad(real, (0, 1), value=True)
        for layer in self._layers:
            layer.positions += 1
            layer.real = real
        return self._logits


def capture_graph(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Capture `step` as a CUDA graph, and return the function that replays it."""
    if device.type != "cuda":
        raise ValueError(f"a CUDA graph needs the model on a GPU, but it is on {device}")
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay

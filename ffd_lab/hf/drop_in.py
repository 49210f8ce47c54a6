"""Switch a loaded model to FFD, and back."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self
from uuid import uuid4

import numpy as np
from torch.nn import Module
from transformers.cache_utils import Cache, DynamicCache

from ffd_lab import methods
from ffd_lab._checks import check_choice, check_deltas, check_integer, check_integers, warn
from ffd_lab.config import Config
from ffd_lab.hf import compiled, hooks, layout, models
from ffd_lab.hf.attention import KernelAttention, SparseAttention, StepUsage
from ffd_lab.hf.rules import RuleAttention
from ffd_lab.kernels.decode import warn_if_unread
from ffd_lab.kernels.store import Delta
from ffd_lab.methods.registry import MethodLike
from ffd_lab.reference.reads import Reads, total

if TYPE_CHECKING:
    import pandas as pd

_SCORING = (
    "scoring a whole text in one pass, as log-likelihood tasks do, is a prefill, and FFD changes "
    "only decode steps. Use generate(), or ffd.evals.fidelity"
)


def enable(
    model: Any,
    config: MethodLike,
    *,
    dense_layers: Sequence[int] = (),
    delta: Any = None,
    backend: str = "auto",
    compile: bool = False,
) -> "Run":
    """Make a causal Hugging Face model decode with FFD, until the `with` block or `disable()`.

    A layer's dense cache is dropped when it is packed, at its first step. Padding is left out, so
    each row gives what it gives alone. A packed cache can be copied, and used again under any δ. A
    later turn is read densely, against keys restored from it. A last chunk of one token counts as a
    step, and so does each draft token of a call with `logits_to_keep`. Masks must be causal,
    attention weights are not returned, and no gradient flows through a step.

    A hook on the model's layers also sees the five tokens on which the model is examined, once.
    Adapters that act outside the layers, such as prompt tuning, work only here.

    Args:
        model: It may be wrapped by PEFT or `torch.compile`.
        config: A `Config` or a calibration, which run in the kernels. Or any other rule that
            `methods.get` takes, which runs slowly in NumPy.
        dense_layers: Layers that keep stock attention. Sliding-window layers always do.
        delta: δ in nats in place of the config's: a number, an array [layers] or [layers, Hq], or
            a dictionary that gives some layers a number or an array [Hq].
        backend: As for `KVCache`.
        compile: Whether decode steps go through `torch.compile`, which needs a C++ compiler.
            Another batch size, dtype or hook compiles again. Models with a recurrent state, shared
            keys, chunked attention, dynamic RoPE or LongRoPE are refused.
    """
    inner = models.unwrapped(model)
    method = methods.get(config)
    compile = check_choice("compile", compile, (False, True))
    found = layout.of(inner)
    if not (isinstance(dense_layers, Sequence) and len(dense_layers) == 0):
        dense_layers = check_integers("dense_layers", dense_layers, 0, found.depth - 1)
    sparse = layout.sparse_layers(inner, dense_layers)
    heads = {layer: found.attention[layer].heads for layer in sparse}
    fitted = method._scanning_rule._fitted_deltas(heads, found.depth)
    if fitted is not None and delta is not None:
        raise ValueError("a calibration has its own δ: leave delta out, or change its shift")
    method.warn_if_other(models.describe(inner)["model"])
    if (settings := method.kernel_config) is None:
        if delta is not None or backend != "auto":
            raise ValueError(f"delta and backend apply to FFD's kernels, and not to {method.name}")
        return Run(model, RuleAttention(method, sparse), compile)
    deltas = fitted or _deltas(settings.delta if delta is None else delta, settings, found)
    return Run(model, KernelAttention(settings, backend, {i: deltas[i] for i in sparse}), compile)


class Run:
    """The handle that `enable` returns. Its figures cover the layers that decoded sparsely."""

    def __init__(self, model: Any, attention: SparseAttention, compile: bool = False) -> None:
        self._model = models.unwrapped(model)
        self._attention = attention
        self._has_graph = False
        self._pass_lacks_cache = False
        self._scoring_passes: set[str] = set()  # over a text, which no step has followed
        attachment = compiled.CompilableAttachment(
            self._model, attention, compile, before=self._before_pass, after=self._after_pass
        )
        self._is_enabled = True
        self._undo = ExitStack()
        self._undo.enter_context(attachment)
        self._undo.enter_context(models.eval_mode(model))
        if self._model is not model:  # PEFT goes past the inner model's hooks
            hook = model.register_forward_pre_hook(hooks.note_logit_count, with_kwargs=True)
            self._undo.callback(hook.remove)

    def disable(self) -> None:
        """Restore the model. The figures stay readable."""
        if not self._restore() or not (self._attention.layers or self._has_only_windows()):
            return
        scored = len(self._scoring_passes)
        if not self._has_graph and self.reads.tokens == self.reads.in_tail:
            message = (
                "FFD was enabled, but no sparse step ran. That takes a cache (use_cache=True), a "
                f"second new token, {self._attention.least_tokens} tokens of context, and a "
                "layer that is neither dense nor a sliding window"
            )
            warn(f"{message}. Also, {_SCORING}" if scored else message)
        elif scored:
            warn(f"{scored} of this run's forward passes stayed dense: {_SCORING}")
        if self._attention.may_warn:
            warn_if_unread(np.fmax.reduce([x.most_skipped for x in self._steps], initial=0))

    def cuda_graph(self, cache: Cache, tokens: int) -> compiled.GraphStep:
        """The model's whole decode step as a CUDA graph, with room for `tokens` more steps.

        One ordinary step must have packed every layer of `cache`. The run does not count the
        graph's steps. It is tested by replaying without a GPU, and has not run on one.

            first = model.generate(**inputs, max_new_tokens=2, return_dict_in_generate=True)
            step = run.cuda_graph(first.get("cache") or first.past_key_values, tokens=200)
            token = step(first.sequences[:, -1:]).argmax(dim=-1, keepdim=True)
        """
        self._has_graph = True
        return compiled.GraphStep(self._model, cache, check_integer("tokens", tokens, low=1))

    @property
    def reads(self) -> Reads:
        """Every byte and token of all steps so far."""
        return total(x.reads for x in self._steps)

    @property
    def kept_fraction(self) -> float:
        """The share of all tokens that were attended. NaN before the first step."""
        return self.reads.kept_fraction

    @property
    def traffic(self) -> float:
        """All bytes that were read, as a share of what dense 16-bit steps read."""
        return self.reads.traffic

    @property
    def skipped_mass(self) -> float:
        """The mean estimate of a head's weight on what was not read. NaN if the rule makes none."""
        return fmean([x.skipped_mass for x in self._steps] or [math.nan])

    @property
    def cache_bytes(self) -> int:
        """The size of the packed layers at the latest step."""
        return sum({x.layer: x.cache_bytes for x in self._steps}.values())

    def table(self) -> "pd.DataFrame":
        """A row for each layer and step, with its tokens and each of the figures above."""
        import pandas as pd

        rows = [
            (*x[:3], x.reads.kept_fraction, x.reads.traffic, x.cache_bytes, x.skipped_mass)
            for x in self._steps
        ]
        names = ["layer", "step", "tokens", "kept", "traffic", "cache_bytes", "skipped_mass"]
        return pd.DataFrame(rows, columns=names)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if error_type is None:
            self.disable()
        self._restore()

    def __repr__(self) -> str:
        return f"Run(kept_fraction={self.kept_fraction:.3f}, traffic={self.traffic:.3f})"

    @property
    def _steps(self) -> list[StepUsage]:
        return self._attention.usage.steps()

    def _restore(self) -> bool:
        """Restore the model with no warning. Returns whether that was still to do."""
        self._undo.close()
        was_enabled, self._is_enabled = self._is_enabled, False
        return was_enabled

    def _has_only_windows(self) -> bool:
        return not layout.of(self._model).seeing(models.window(self._model.config))

    def _before_pass(self, decoder: Module, cache: Any, options: dict[str, Any]) -> Cache | None:
        """Check the pass's cache, and make one if the rule needs it."""
        self._scoring_passes.discard(getattr(cache, "_ffd_lab_pass", ""))
        own_type = layout.of(self._model).cache_type
        wants_cache = options.get("use_cache") is not False
        if cache is None and wants_cache and self._attention.needs_history:
            # The model would make its own, out of sight, and the history has to go into it.
            cache = DynamicCache(config=decoder.config) if own_type is DynamicCache else own_type()
            options[models.cache_argument(decoder)] = cache
        is_default = type(cache) in (DynamicCache, own_type)
        if cache is not None and (not is_default or cache.offloading):
            kind = "an offloaded cache" if is_default else type(cache).__name__
            raise ValueError(f"FFD packs the default DynamicCache, and cannot use {kind}")
        self._pass_lacks_cache = cache is None
        return cache

    def _after_pass(self, output: Any, logit_count: int) -> None:
        """A dense pass with many tokens' logits scores a text, unless its cache comes back."""
        is_dense = not logit_count or (logit_count > 1 and self._pass_lacks_cache)
        if is_dense and output[0].shape[1] > 1:
            self._scoring_passes.add(mark := uuid4().hex)
            for x in output.values() if isinstance(output, Mapping) else output:
                if isinstance(x, Cache):
                    x._ffd_lab_pass = mark


def _deltas(delta: Any, config: Config, found: layout.ModelLayout) -> dict[int, Delta]:
    """δ for each layer with attention, from any form that `enable` takes."""
    layers = found.depth
    given = delta.tolist() if hasattr(delta, "tolist") else delta
    if isinstance(given, list | tuple):
        if len(given) != layers:
            raise ValueError(
                f"delta must have an entry for each of {layers} layers, got {len(given)}"
            )
        given = dict(enumerate(given))
    elif not isinstance(given, Mapping):
        given = dict.fromkeys(range(layers), given)
    for layer in given:
        check_integer("a layer in delta", layer, 0, layers - 1)
    return {
        i: check_deltas(given.get(i, config.delta), layer.heads, f"delta of layer {i}")
        for i, layer in found.attention.items()
    }

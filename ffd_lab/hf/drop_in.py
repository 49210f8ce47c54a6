"""Switch a loaded model to FFD, and back."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self
from weakref import WeakSet

from transformers.cache_utils import DynamicCache

from ffd_lab import methods
from ffd_lab._checks import check_choice, check_deltas, check_integer, check_integers
from ffd_lab.config import Config
from ffd_lab.hf import hooks, models, usage
from ffd_lab.hf.attention import SparseAttention
from ffd_lab.hf.graph import GraphStep
from ffd_lab.hf.kernels import KernelAttention
from ffd_lab.hf.rules import RuleAttention
from ffd_lab.kernels.store import Delta
from ffd_lab.methods import Calibration
from ffd_lab.methods.registry import MethodLike
from ffd_lab.reference.reads import Reads, total

if TYPE_CHECKING:
    import pandas as pd

_enabled: WeakSet[Any] = WeakSet()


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

    Args:
        config: A `Config` or a calibration, which run in the kernels. Or any other rule that
            `methods.get` takes, which runs slowly in NumPy.
        dense_layers: Layers that keep stock attention. Sliding-window layers always do.
        delta: δ in nats in place of the config's: a number, an array [layers] or [layers, Hq], or
            a dictionary that gives some layers a number or an array [Hq].
        backend: As for `KVCache`.
        compile: Whether decode steps go through `torch.compile`, which needs a C++ compiler.
    """
    models.check_model(model)
    method, compile = methods.get(config), check_choice("compile", compile, (False, True))
    if model in _enabled:
        raise ValueError("FFD is already enabled on this model: disable that run first")
    sizes = model.config.get_text_config()
    if getattr(sizes, "attn_logit_softcapping", None):
        raise ValueError(
            "this model uses soft-capped scores (attn_logit_softcapping), which is not supported"
        )
    if getattr(sizes, "num_kv_shared_layers", None):
        raise ValueError("this model has layers that share keys and values, which is not supported")
    longest = models.window(sizes)
    count, heads = sizes.num_hidden_layers, sizes.num_attention_heads
    sparse = set(range(count))
    if not (isinstance(dense_layers, Sequence) and len(dense_layers) == 0):
        sparse -= set(check_integers("dense_layers", dense_layers, 0, count - 1))
    if isinstance(method, Calibration):
        if delta is not None:
            raise ValueError("a calibration has its own δ: leave delta out, or change its shift")
        sparse = _calibrated_layers(method, model, sparse)
        delta = {layer: method.deltas(layer, heads) for layer in sparse}
    if (settings := method.kernel_config) is None:
        if delta is not None or backend != "auto":
            raise ValueError(f"delta and backend apply to FFD's kernels, and not to {method.name}")
        return Run(model, RuleAttention(method, sparse, longest), compile)
    deltas = _deltas(settings.delta if delta is None else delta, settings, count, heads)
    attention = KernelAttention(settings, backend, {i: deltas[i] for i in sparse}, longest)
    return Run(model, attention, compile)


def _calibrated_layers(calibration: Calibration, model: Any, sparse: set[int]) -> set[int]:
    """Those of `sparse` that have a δ. Only sliding-window layers may lack one."""
    sizes, name = model.config.get_text_config(), models.describe(model)["model"]
    if max(calibration.delta) >= sizes.num_hidden_layers:
        raise ValueError(
            f"the calibration is for another model: it has a layer {max(calibration.delta)}, and "
            f"this has {sizes.num_hidden_layers} layers"
        )
    kinds = getattr(sizes, "layer_types", None) or ["full_attention"] * sizes.num_hidden_layers
    if lacking := [i for i in sorted(sparse - set(calibration.delta)) if "full" in kinds[i]]:
        raise ValueError(
            f"the calibration has no δ for layers {lacking}: name them in dense_layers"
        )
    calibration.warn_if_other(name)
    return sparse & set(calibration.delta)


class Run:
    """The handle that `enable` returns. Its figures cover the layers that decoded sparsely."""

    def __init__(self, model: Any, attention: SparseAttention, compile: bool = False) -> None:
        self._model, self._attention, self._graphed = model, attention, False
        self._detach: Callable[[], None] | None = hooks.attach(
            model, attention, self._cache_for, compile
        )
        _enabled.add(model)

    def disable(self) -> None:
        """Restore the model. The figures stay readable."""
        expected = self._attention.layers and not self._graphed
        if self._restore() and expected and self.reads.tokens == self.reads.in_tail:
            warnings.warn(
                "FFD was enabled, but no sparse step ran. That takes a cache (use_cache=True), a "
                f"second new token, {self._attention.least_tokens} tokens of context, and a "
                "layer that is neither dense nor a sliding window",
                stacklevel=2,
            )

    def cuda_graph(self, cache: Any, tokens: int) -> GraphStep:
        """The model's whole decode step as a CUDA graph, with room for `tokens` more steps."""
        self._graphed = True
        return GraphStep(self._model, cache, check_integer("tokens", tokens, low=1))

    @property
    def reads(self) -> Reads:
        """Every byte and token of all steps so far."""
        return total(record.reads for record in self._records)

    @property
    def kept_fraction(self) -> float:
        """The share of all tokens that were attended. NaN before the first step."""
        return self.reads.kept_fraction

    @property
    def traffic(self) -> float:
        """All bytes that were read, as a share of what dense 16-bit steps read."""
        return self.reads.traffic

    @property
    def cache_bytes(self) -> int:
        """The size of the packed layers at the latest step."""
        return sum({record.layer: record.cache_bytes for record in self._records}.values())

    def table(self) -> "pd.DataFrame":
        """A row for each layer and step: layer, step, tokens, kept, traffic and cache_bytes."""
        import pandas as pd

        rows = [
            (r.layer, r.step, r.tokens, r.reads.kept_fraction, r.reads.traffic, r.cache_bytes)
            for r in self._records
        ]
        return pd.DataFrame(
            rows, columns=["layer", "step", "tokens", "kept", "traffic", "cache_bytes"]
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if error_type is None:
            self.disable()
        self._restore()

    def __repr__(self) -> str:
        return f"Run(kept_fraction={self.kept_fraction:.3f}, traffic={self.traffic:.3f})"

    @property
    def _records(self) -> list[usage.Record]:
        return self._attention.usage.records()

    def _restore(self) -> bool:
        """Whether there was anything to restore."""
        detach, self._detach = self._detach, None
        if detach:
            detach()
            _enabled.discard(self._model)
        return detach is not None

    def _cache_for(self, decoder: Any, cache: Any, options: dict[str, Any]) -> Any:
        if (
            cache is None
            and self._attention.needs_history
            and options.get("use_cache") is not False
        ):
            # The model would make its own, out of sight, and the history has to go into it.
            cache = options[models.cache_argument(decoder)] = DynamicCache(config=decoder.config)
        if cache is not None and (type(cache) is not DynamicCache or cache.offloading):
            kind = "an offloaded cache" if type(cache) is DynamicCache else type(cache).__name__
            raise ValueError(f"FFD packs the default DynamicCache, and cannot use {kind}")
        return cache


def _deltas(delta: Any, config: Config, layers: int, heads: int) -> dict[int, Delta]:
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
        i: check_deltas(given.get(i, config.delta), heads, f"delta of layer {i}")
        for i in range(layers)
    }

"""The attention of an enabled model: a prompt's tokens are dense, and each other takes a step.

`SparseAttention` tells the two apart. `KernelAttention` takes the steps in FFD's kernels, and
rules.py takes them under any other rule.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ffd_lab import _arrays
from ffd_lab._arrays import Array
from ffd_lab.config import Config, settings_of
from ffd_lab.hf.caches import REPLACEABLE, NewTokens, PackedLayer
from ffd_lab.hf.hooks import AttentionCall
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.store import Delta
from ffd_lab.reference.reads import Reads


class SparseAttention(ABC):
    """An attention function for `hooks.Attachment`, under which only `layers` are sparse."""

    least_tokens = 1  # before anything can be skipped
    needs_history = False
    may_warn = True  # of a step that leaves most of a head's weight unread and unsampled

    def __init__(self, layers: Collection[int]) -> None:
        self.layers = layers
        self.usage = Usage()

    def __call__(self, call: AttentionCall) -> Tensor:
        q = call.q
        count = q.shape[2]
        is_packed = isinstance(call.k, NewTokens)
        past = call.k.layer.positions if is_packed else call.k.shape[2] - count
        # Logits beyond a prompt's last are a draft's. Each of its tokens takes its own step.
        is_step = past and count in (1, call.logit_count)
        prompt = 0 if is_step else max(1, count - max(1, call.logit_count) + 1)
        applies = call.layer in self.layers and (prompt < count or self.needs_history)
        if not (is_packed or (applies and _caches_whole_text(call))):
            return call.dense()
        if prompt < count and q.requires_grad:
            raise ValueError("no gradient flows through a sparse step: use torch.no_grad()")
        k, v, step = self.begin(call, past, prompt, _real_tokens(call.mask, len(q)))
        outputs = []
        if prompt:
            mask = None if call.mask is None else call.mask[:, :, :prompt, : past + prompt]
            outputs.append(call._replace(q=q[:, :, :prompt], k=k, v=v, mask=mask).dense())
        outputs += [step(i)[:, None] for i in range(prompt, count)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)

    @abstractmethod
    def begin(
        self, call: AttentionCall, past: int, prompt: int, real: Tensor | None
    ) -> tuple[Tensor, Tensor, Callable[[int], Tensor]]:
        """Take a call whose first `prompt` tokens are dense, after `past` earlier positions.

        `real` is bool [B, positions], or None if there is no padding. Returns the keys and values
        that the prompt sees, and a function from a token's index to its output [B, Hq, D].
        """


class KernelAttention(SparseAttention):
    """Steps in FFD's kernels. A layer of the stock cache is packed when its first step comes."""

    def __init__(self, config: Config, backend: str, deltas: Mapping[int, Delta]) -> None:
        super().__init__(deltas)
        KVCache(config, backend)  # checks both
        self.config = config
        self.backend = backend
        self.deltas = deltas
        self.least_tokens = config.page_size
        self.may_warn = not config.sample

    def __call__(self, call: AttentionCall) -> Tensor:
        """Nearly every call is one token for a packed layer, so that takes the shortest way."""
        q = call.q
        is_plain = call.mask is None and call.logit_count <= 1 and not q.requires_grad
        is_packed = isinstance(call.k, NewTokens) and call.k.layer.positions
        if not (is_plain and is_packed and q.shape[2] == 1):
            return super().__call__(call)
        layer, k, v = call.k.take()
        self._check_layer(call, layer, None)
        layer.append(k, v, None)
        return self._decode(call, layer, q.squeeze(2)).unsqueeze(1)

    def _decode(self, call: AttentionCall, layer: PackedLayer, q: Tensor) -> Tensor:
        """One step of the kernel: q [B, Hq, D] to its output [B, Hq, D]."""
        cache = layer.cache
        delta = self.deltas[call.layer]
        cache._may_warn = False  # the run warns, once for all layers
        result = decode(q, cache, delta=delta, scale=call.scale, sink_logits=call.sink_logits)
        if not _arrays.in_graph_capture(q):
            self.usage.add(
                call.layer,
                max(cache.lengths),
                cache.nbytes,
                result._reads,
                result._step.skipped_mass,
            )
        return result.output

    def begin(
        self, call: AttentionCall, past: int, prompt: int, real: Tensor | None
    ) -> tuple[Tensor, Tensor, Callable[[int], Tensor]]:
        if real is not None:  # the layers of a pass share one copy, on the host
            if (key := id(call.mask)) not in call.notes:
                call.notes[key] = call.mask, real.to("cpu", copy=True)
            real = call.notes[key][1]

        def real_until(positions: int) -> Tensor | None:
            return None if real is None else real[:, :positions]

        if isinstance(call.k, NewTokens):
            layer, k, v = call.k.take()
            self._check_layer(call, layer, real)
        else:
            k, v = call.k, call.v
            stock = call.cache.layers[call.layer]
            layer = PackedLayer.in_place_of(stock, KVCache(self.config, self.backend))
            if hasattr(getattr(call.module, "config", None), "cross_attention_layers"):
                layer.keys = k.new_empty(0)  # Mllama asks every layer whether it holds a picture
        first_step = k.shape[2] - call.q.shape[2] + prompt
        k_before, v_before = k[:, :, :first_step], v[:, :, :first_step]
        k_seen, v_seen = k_before, v_before
        if prompt and layer.positions:
            k_packed, v_packed = layer.dense(k)
            k_seen = torch.cat([k_packed, k_before], dim=2)
            v_seen = torch.cat([v_packed, v_before], dim=2)
        if first_step:
            layer.append(k_before, v_before, real_until(past + prompt))
        call.cache.layers[call.layer] = layer
        if call.logit_count > 1:
            layer.expect_crop(k[:, :, first_step:], v[:, :, first_step:])

        def step(i: int) -> Tensor:
            at = first_step + i - prompt
            layer.append(k[:, :, at : at + 1], v[:, :, at : at + 1], real_until(past + i + 1))
            return self._decode(call, layer, call.q[:, :, i])

        return k_seen, v_seen, step

    def _check_layer(self, call: AttentionCall, layer: PackedLayer, real: Tensor | None) -> None:
        if not _arrays.in_graph_capture(call.q):
            layer.check_next(call.q.shape[2], real)
        if call.layer not in self.layers:
            raise ValueError(f"layer {call.layer} is to stay dense, but this cache has it packed")
        if (packed := layer.cache.config) is self.config:
            return
        if settings_of(packed) | {"delta": 0} != settings_of(self.config) | {"delta": 0}:
            raise ValueError(f"this cache was packed with {packed}: only δ may change")


class StepUsage(NamedTuple):
    """What one layer read in one step."""

    layer: int
    step: int
    tokens: int  # of the longest sequence
    cache_bytes: int
    reads: Reads
    skipped_mass: float  # as estimated, or NaN: the mean over query heads, and then the largest
    most_skipped: float


class Usage:
    """What a run's steps read. They are counted only on demand, as that waits for the GPU."""

    def __init__(self) -> None:
        self._counted: list[StepUsage] = []
        self._uncounted: list[tuple[int, int, int, int, Callable[[], Reads], Any]] = []
        self._latest_step: dict[int, int] = {}

    def add(
        self,
        layer: int,
        tokens: int,
        cache_bytes: int,
        count: Callable[[], Reads],
        skipped: Array | None,
    ) -> None:
        """`skipped` is each query head's estimate of its skipped mass, if the rule makes one."""
        step = self._latest_step[layer] = self._latest_step.get(layer, -1) + 1
        self._uncounted.append((layer, step, tokens, cache_bytes, count, skipped))

    def steps(self) -> list[StepUsage]:
        for layer, step, tokens, cache_bytes, count, skipped in self._uncounted:
            mass = np.array(np.nan) if skipped is None else _arrays.to_numpy(skipped)
            masses = float(mass.mean()), float(mass.max())
            self._counted.append(StepUsage(layer, step, tokens, cache_bytes, count(), *masses))
        self._uncounted = []
        return self._counted


def _caches_whole_text(call: AttentionCall) -> bool:
    if call.cache is None:
        return False
    if type(layer := call.cache.layers[call.layer]) not in REPLACEABLE:
        raise ValueError(f"FFD cannot take the place of a {type(layer).__name__} in the cache")
    # A window as long as the model's own is outgrown only by a text that is too long for it.
    return layer.keys.shape == call.k.shape


def _real_tokens(mask: Tensor | None, batch: int) -> Tensor | None:
    """The positions that are not padding, bool [B, positions], from what the last query sees."""
    if mask is None or _arrays.in_graph_capture(mask):
        return None
    if mask.dtype != torch.bool or mask.shape[1] != 1:
        raise ValueError("FFD takes padding masks only, not additive masks or masks by head")
    real = mask[:, 0, -1]
    count, positions = mask.shape[2:]
    if count > 1:
        causal = torch.ones_like(mask[0, 0]).tril(positions - count)
        if not torch.equal(mask[:, 0], real[:, None] & causal):
            raise ValueError(
                "FFD takes causal masks with padding only, not trees or other patterns"
            )
    return real.expand(batch, -1)

"""Decode steps in FFD's kernels. A layer of the stock cache is packed when its first step comes."""

from collections.abc import Mapping
from typing import Any

import torch

from ffd_lab import _arrays
from ffd_lab.config import Config, settings_of
from ffd_lab.hf.attention import SparseAttention
from ffd_lab.hf.hooks import Call
from ffd_lab.hf.layer import MixedPackedLayer, NewTokens, PackedLayer
from ffd_lab.hf.mixed import is_mixed
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.store import Delta


class KernelAttention(SparseAttention):
    def __init__(self, config: Config, backend: str, deltas: Mapping[int, Delta]) -> None:
        super().__init__(deltas)
        KVCache(config, backend)  # checks both
        self.config, self.backend, self.deltas = config, backend, deltas
        self.least_tokens = config.page_size

    def __call__(self, call: Call) -> torch.Tensor:
        q = call.q
        is_plain = call.mask is None and call.predicting <= 1 and not q.requires_grad
        if (
            is_plain
            and isinstance(call.k, NewTokens)
            and q.shape[2] == 1
            and call.k.layer.positions
        ):
            layer, k, v = call.k.take()  # nearly every call is this, so it takes the shortest way
            self._check_layer(call, layer, None)
            layer.append(k, v, None)
            return self._decode(call, layer, q.squeeze(2)).unsqueeze(1)
        return super().__call__(call)

    def begin(self, call: Call, past: int, prompt: int, real: torch.Tensor | None) -> Any:
        if real is not None:  # the layers of a pass share one copy, on the host
            if (key := id(call.mask)) not in call.notes:
                call.notes[key] = call.mask, real.to("cpu", copy=True)
            real = call.notes[key][1]

        def real_until(positions: int) -> torch.Tensor | None:
            return None if real is None else real[:, :positions]

        def step(i: int) -> torch.Tensor:
            new = slice(at := first_step + i - prompt, at + 1)
            layer.append(k[:, :, new], v[:, :, new], real_until(past + i + 1))
            return self._decode(call, layer, call.q[:, :, i])

        if isinstance(call.k, NewTokens):
            layer, k, v = call.k.take()
            self._check_layer(call, layer, real)
        else:
            stock, empty, k, v = (
                call.cache.layers[call.layer],
                KVCache(self.config, self.backend),
                call.k,
                call.v,
            )
            layer = MixedPackedLayer(stock, empty) if is_mixed(stock) else PackedLayer(empty)
            if hasattr(getattr(call.module, "config", None), "cross_attention_layers"):
                layer.keys = k.new_empty(0)  # Mllama asks every layer whether it holds a picture
        first_step = k.shape[2] - call.q.shape[2] + prompt
        seen = k_before, v_before = [k[:, :, :first_step], v[:, :, :first_step]]
        if prompt and layer.positions:
            seen = [torch.cat(pair, dim=2) for pair in zip(layer.dense(k), seen, strict=True)]
        if first_step:
            layer.append(k_before, v_before, real_until(past + prompt))
        call.cache.layers[call.layer] = layer
        if call.predicting > 1:
            layer.expect_crop(k[:, :, first_step:], v[:, :, first_step:])
        return *seen, step

    def _decode(self, call: Call, layer: PackedLayer, q: torch.Tensor) -> torch.Tensor:
        cache, number = layer.cache, call.layer
        delta = self.deltas[number]
        result = decode(q, cache, delta=delta, scale=call.scale, sink_logits=call.sink_logits)
        if not _arrays.in_graph_capture(q):
            self.usage.add(number, max(cache.lengths), cache.nbytes, result._reads)
        return result.output

    def _check_layer(self, call: Call, layer: PackedLayer, real: Any) -> None:
        if not _arrays.in_graph_capture(call.q):
            layer.check_past(real)
        if call.layer not in self.layers:
            raise ValueError(f"layer {call.layer} is to stay dense, but this cache has it packed")
        if (packed := layer.cache.config) is self.config:
            return
        if settings_of(packed) | {"delta": 0} != settings_of(self.config) | {"delta": 0}:
            raise ValueError(f"this cache was packed with {packed}: only δ may change")

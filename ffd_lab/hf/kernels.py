"""Decode steps in FFD's kernels. A layer of the stock cache is packed when its first step comes."""

from collections.abc import Mapping
from typing import Any

import torch

from ffd_lab import _arrays
from ffd_lab.config import Config, settings_of
from ffd_lab.hf.attention import SparseAttention
from ffd_lab.hf.hooks import Call
from ffd_lab.hf.layer import NewTokens, PackedLayer
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.store import Delta


class KernelAttention(SparseAttention):
    def __init__(
        self, config: Config, backend: str, deltas: Mapping[int, Delta], longest: float
    ) -> None:
        super().__init__(deltas, longest)
        KVCache(config, backend)  # checks both
        self.config, self.backend, self.deltas = config, backend, deltas
        self.least_tokens = config.page_size

    def begin(self, call: Call, past: int, prompt: int, real: torch.Tensor | None) -> Any:
        def real_until(positions: int) -> torch.Tensor | None:
            return None if real is None else real[:, :positions].clone()

        def step(i: int) -> torch.Tensor:
            new = slice(at := first_step + i - prompt, at + 1)
            layer.append(k[:, :, new], v[:, :, new], real_until(past + i + 1))
            cache, delta = layer.cache, self.deltas[call.layer]
            result = decode(call.q[:, :, i], cache, delta=delta, scale=call.scale)
            if not _arrays.in_graph_capture(call.q):
                self.usage.add(call.layer, max(cache.lengths), cache.nbytes, lambda: result.reads)
            return result.output

        if isinstance(call.k, NewTokens):
            layer, k, v = call.k.take()
            self._check_layer(call, layer, real)
        else:
            layer, k, v = PackedLayer(KVCache(self.config, self.backend)), call.k, call.v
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

    def _check_layer(self, call: Call, layer: PackedLayer, real: Any) -> None:
        if not _arrays.in_graph_capture(call.q):
            layer.check_past(real)
        if call.layer not in self.layers:
            raise ValueError(f"layer {call.layer} is to stay dense, but this cache has it packed")
        packed, ours = (settings_of(x) | {"delta": 0} for x in (layer.cache.config, self.config))
        if packed != ours:
            raise ValueError(f"this cache was packed with {layer.cache.config}: only δ may change")

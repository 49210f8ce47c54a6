"""A model's whole decode step as one CUDA graph."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ffd_lab.hf import models
from ffd_lab.hf.layer import PackedLayer


class GraphStep:
    """Call it with token ids [B, 1] for the next logits [B, vocabulary], which it then reuses.

    While it exists, the cache can neither grow past the room given nor be reordered.
    """

    def __init__(self, model: Any, cache: Any, tokens: int) -> None:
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
        self._left, self._next = tokens, self._layers[0].positions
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
            self._replay = capture(step, model.device)
        finally:  # capturing ran the host's side of a step, and nothing of the device's
            for layer, (positions, real) in zip(self._layers, before, strict=True):
                layer.positions, layer.real = positions, real

    def __call__(self, input_ids: torch.Tensor) -> torch.Tensor:
        if input_ids.shape != self._ids.shape:
            raise ValueError(
                f"input_ids must have shape {list(self._ids.shape)}, got {list(input_ids.shape)}"
            )
        if self._left == 0:
            raise ValueError("the graph has taken all the steps that it was given room for")
        if self._layers[0].positions != self._next:
            raise ValueError(
                "the cache has changed since the graph's last step: capture a new graph"
            )
        self._ids.copy_(input_ids)
        self._replay()
        self._left, self._next = self._left - 1, self._next + 1
        real = self._layers[0].real
        real = None if real is None else torch.nn.functional.pad(real, (0, 1), value=True)
        for layer in self._layers:
            layer.positions, layer.real = layer.positions + 1, real
        return self._logits


def capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    if device.type != "cuda":
        raise ValueError(f"a CUDA graph needs the model on a GPU, but it is on {device}")
    with torch.cuda.device(device), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay

"""The inputs that the benchmark times."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ffd_lab import _arrays, reference, traces
from ffd_lab.config import Config

# Hq, Hkv and D.
SHAPES = {"llama-8b": (32, 8, 128), "smollm2": (9, 3, 64), "one-kv-head": (8, 1, 128)}
LARGEST_DELTA = 40.0
WARM_TOKENS = 2048  # of the problem that a contender warms up on: enough to wake its threads


class Workload(NamedTuple):
    """One sequence's step, and the columns that describe it."""

    labels: dict[str, Any]
    q: np.ndarray  # [1, Hq, D]
    k: np.ndarray  # [1, Hkv, T, D]
    v: np.ndarray

    def tensors(
        self, batch: int, device: str, dtype: str | None = None, tokens: int | None = None
    ) -> list[torch.Tensor]:
        """q, k and v for `batch` copies of the sequence, each in its own memory."""
        tensors = []
        for x in (self.q, self.k[:, :, :tokens], self.v[:, :, :tokens]):
            source = _arrays.to_tensor(x)
            kind = getattr(torch, dtype) if dtype else source.dtype
            tensors.append(_empty((batch, *x.shape[1:]), kind, device).copy_(source))
        return tensors

    def columns(self) -> dict[str, Any]:
        _, kv_heads, tokens, head_dim = self.k.shape
        sizes = {"query_heads": self.q.shape[1], "kv_heads": kv_heads, "head_dim": head_dim}
        return self.labels | sizes | {"dtype": _arrays.dtype_name(self.k), "tokens": tokens}

    def truth(self) -> np.ndarray:
        return reference.dense_attention(self.q, self.k, self.v)


def synthetic(shape: str, tokens: int, kept: float, config: Config) -> Workload:
    query_heads, kv_heads, head_dim = SHAPES[shape]
    trace = traces.synthetic(
        tokens,
        kept=kept,
        config=config,
        query_heads=query_heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
    )
    labels = {"data": "synthetic", "shape": shape, "layer": None, "target_kept": kept}
    return Workload(labels, *trace.inputs(0))


def recorded(trace: traces.Trace) -> Iterator[Workload]:
    """The last step of each layer."""
    for layer in trace.layers:
        q, k, v = trace.inputs(layer)
        names = {sizes: name for name, sizes in SHAPES.items()}
        shape = names.get((q.shape[1], k.shape[1], k.shape[3]), "other")
        data = trace.info.get("model") or trace.info.get("source")
        yield Workload({"data": data, "shape": shape, "layer": layer, "target_kept": None}, q, k, v)


def least_delta(is_enough: Callable[[float], bool], halvings: int = 12) -> float:
    """By bisection. Twelve halvings find it to a hundredth of a nat."""
    low, high = 0.0, LARGEST_DELTA
    for _ in range(halvings):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> torch.Tensor:
    if device != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages, as FFD's cache does, and torch does not. Both sides get them.
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size]).view(dtype).view(shape)

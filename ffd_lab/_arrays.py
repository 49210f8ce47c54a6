"""Users' arrays, NumPy or torch: conversion and checks, without importing torch."""

import math
import sys
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any  # a NumPy array or a torch tensor

FLOATS = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
}

# Page statistics are float16, and a step can be twice the largest key.
KEY_LIMIT = 32_000.0
# Leaves a float32 sum of values room for a billion tokens.
VALUE_LIMIT = 2.0**96


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def on_gpu(x: Array) -> bool:
    return getattr(x, "is_cuda", False)


def in_graph_capture(x: Array) -> bool:
    return on_gpu(x) and sys.modules["torch"].cuda.is_current_stream_capturing()


def dtype_name(x: Array) -> str:
    return _name_of(x.dtype)


@cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def to_numpy(x: Array) -> np.ndarray:
    """`x` as a NumPy array, sharing its memory if that is on the host."""
    if isinstance(x, np.ndarray):
        return x
    torch = sys.modules["torch"]
    if x.dtype == torch.bfloat16:
        return x.detach().view(torch.int16).numpy(force=True).view(FLOATS["bfloat16"])
    return x.numpy(force=True)


def to_tensor(x: Array) -> Any:
    """`x` as a torch tensor, sharing its memory if torch can."""
    torch = sys.modules["torch"]
    if not isinstance(x, np.ndarray):
        return x.detach() if x.requires_grad else x
    if not x.flags.writeable or min(x.strides, default=0) < 0:
        x = x.copy()
    if x.dtype == FLOATS["bfloat16"]:
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def like(x: Array, model: Array, dtype: str | None = None) -> Array:
    """`x` in the array type and on the device of `model`, and in `dtype` if that is given."""
    if isinstance(model, np.ndarray):
        return to_numpy(x) if dtype is None else to_numpy(x).astype(FLOATS[dtype], copy=False)
    x = to_tensor(x)
    kind = dtype and getattr(sys.modules["torch"], dtype)
    return x if x.dtype == kind and x.device == model.device else x.to(model.device, kind)


def read_only(x: np.ndarray) -> np.ndarray:
    """A view of `x` that cannot be written to."""
    view = x.view()
    view.flags.writeable = False
    return view


def check_array(name: str, x: Any, axes: tuple[str, ...]) -> None:
    """`x` is a floating-point array with these `axes`, of which only T may be empty."""
    if (not isinstance(x, np.ndarray) and not is_tensor(x)) or hasattr(x, "mask"):
        raise ValueError(f"{name} must be a NumPy array or a torch tensor, got {type(x).__name__}")
    if dtype_name(x) not in FLOATS:
        raise ValueError(f"{name} must have one of the dtypes {', '.join(FLOATS)}, got {x.dtype}")
    shape = x.shape
    if len(shape) != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(shape)}")
    if 0 in shape and any(n == 0 and axis != "T" for n, axis in zip(shape, axes, strict=True)):
        raise ValueError(f"{name} [{', '.join(axes)}] has an empty axis: {list(shape)}")


def check_keys_and_values(k: Any, v: Any, axes: tuple[str, ...] = ("B", "Hkv", "T", "D")) -> None:
    check_array("k", k, axes)
    check_array("v", v, axes)
    if tuple(k.shape) != tuple(v.shape):
        raise ValueError(f"v must have the shape of k, {list(k.shape)}, got {list(v.shape)}")
    if dtype_name(k) != dtype_name(v):
        raise ValueError(f"v must have the dtype of k, {dtype_name(k)}, got {dtype_name(v)}")


def check_query(q: Any, batch: int, kv_heads: int, head_dim: int) -> None:
    check_array("q", q, ("B", "Hq", "D"))
    rows, heads, channels = q.shape
    if rows != batch or channels != head_dim or heads % kv_heads:
        raise ValueError(
            f"q must have shape [B={batch}, Hq, D={head_dim}] with Hq a multiple of "
            f"Hkv={kv_heads}, to match the keys, got {list(q.shape)}"
        )


def check_sink_logits(x: Any, heads: int) -> None:
    check_array("sink_logits", x, ("Hq",))
    if len(x) != heads:
        raise ValueError(f"sink_logits must hold a number for each of Hq={heads}, got {len(x)}")


def checked_sink_logits(x: Any, heads: int) -> np.ndarray:
    """As float64 [Hq]."""
    check_sink_logits(x, heads)
    check_finite("sink_logits", x, KEY_LIMIT)
    return to_numpy(x).astype(np.float64)


def check_finite(name: str, x: Array, limit: float) -> None:
    """Every element of `x` is finite and within ±`limit`. For a GPU tensor this waits."""
    if on_gpu(x):
        # NaN fails the comparison. Only then is the tensor fetched, to name the element.
        if x.numel() == 0 or x.detach().norm(math.inf).item() <= limit:
            return
    elif _is_within(to_numpy(x), limit):
        return
    x = to_numpy(x)
    index = np.unravel_index(np.argmax(_magnitudes(x) > limit_bits(x.dtype, limit)), x.shape)
    raise ValueError(
        f"{name} must be finite and within ±{limit:g}, got {float(x[index])} at index "
        f"{[int(i) for i in index]}"
    )


def check_tokens(k: Array, v: Array, counts: list[int]) -> None:
    """The first counts[b] tokens of each sequence b of k and v [B, Hkv, T, D] can be stored."""
    for name, x, limit in (("k", k, KEY_LIMIT), ("v", v, VALUE_LIMIT)):
        if min(counts) == x.shape[2]:
            check_finite(name, x, limit)
        else:
            for b, count in enumerate(counts):
                check_finite(f"{name}[{b}]", x[b, :, :count], limit)


def _is_within(x: np.ndarray, limit: float) -> bool:
    if x.size > 1 << 18:  # halves, so that temporaries stay small
        halves = np.array_split(x, 2, axis=next(i for i, n in enumerate(x.shape) if n > 1))
        return all(_is_within(half, limit) for half in halves)
    return _magnitudes(x).max(initial=0) <= limit_bits(x.dtype, limit)


def _magnitudes(x: np.ndarray) -> np.ndarray:
    """Bit patterns less the sign. They order like |x| with NaN last, and compare much faster."""
    return x.view(f"u{x.itemsize}") & ((1 << 8 * x.itemsize - 1) - 1)


@cache
def limit_bits(dtype: np.dtype, limit: float) -> int:
    return int(_magnitudes(np.array([min(limit, float(ml_dtypes.finfo(dtype).max))], dtype))[0])

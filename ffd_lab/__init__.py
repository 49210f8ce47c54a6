"""Sparse attention for long-context decoding, built around Faster Flash Decoding (FFD).

Shapes everywhere: B sequences, Hq query heads, Hkv KV heads, G = Hq / Hkv, T tokens, D channels.
"""

from importlib import import_module
from typing import Any

from ffd_lab.config import Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import Result, decode

__version__ = "0.1.0"
__all__ = ["Config", "KVCache", "Result", "calibrate", "decode", "sweep"]

_SUBMODULES = (
    "bench",
    "course",
    "evals",
    "figures",
    "hf",
    "methods",
    "plots",
    "reference",
    "roofline",
    "sweeps",
    "tables",
    "traces",
    "widgets",
)


def __getattr__(name: str) -> Any:
    # Submodules load on first use, since some of them pull in torch or matplotlib.
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in ("calibrate", "sweep"):
        return getattr(import_module(f"{__name__}.sweeps"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]

"""Sparse attention for long-context decoding, built around Faster Flash Decoding (FFD).

Shapes everywhere: B sequences, Hq query heads, Hkv KV heads, G = Hq / Hkv, T tokens, D channels.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ffd_lab.config import Config

if TYPE_CHECKING:
    from ffd_lab.kernels.cache import KVCache
    from ffd_lab.kernels.decode import Result, decode
    from ffd_lab.sweeps import calibrate, sweep

__version__ = "0.1.0"
__all__ = ["Config", "KVCache", "Result", "calibrate", "decode", "sweep"]

_HOMES = {
    "KVCache": "kernels.cache",
    "Result": "kernels.decode",
    "decode": "kernels.decode",
    "calibrate": "sweeps",
    "sweep": "sweeps",
}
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
    # Everything loads on first use, so that the import and the command's help are instant.
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]

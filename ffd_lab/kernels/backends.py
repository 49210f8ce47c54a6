"""The back ends: what each can do, and which one `auto` picks."""

import warnings
from importlib import import_module
from importlib.util import find_spec

from ffd_lab._arrays import Array, on_gpu
from ffd_lab._checks import require
from ffd_lab.config import Config
from ffd_lab.kernels.store import Store

BACKENDS = ("auto", "reference", "cpu", "triton")

_STORES = {
    "reference": ("host", "HostStore"),
    "cpu": ("cpu.store", "CpuStore"),
    "triton": ("gpu.store", "TritonStore"),
}
_LARGEST_PAGE = {"cpu": 1024, "triton": 256}
_LARGEST_TRITON_HEAD = 256


def missing_setting(backend: str, config: Config, head_dim: int = 1) -> str | None:
    """The first setting that a back end lacks, in words."""
    if backend not in _LARGEST_PAGE:
        return None
    if config.pseudo_max == "true":
        return "pseudo_max='true'"
    if config.pseudo_max != "scan" and not (config.sink_tokens or config.keep_last_page):
        # Every block could then fall short, and only a second pass could find the best one.
        return f"pseudo_max={config.pseudo_max!r} with neither sink_tokens nor keep_last_page"
    if config.bits == 8:
        return "bits=8"
    if not 16 <= config.page_size <= _LARGEST_PAGE[backend]:
        return f"page_size={config.page_size} (it takes 16 to {_LARGEST_PAGE[backend]})"
    if backend == "triton" and head_dim > _LARGEST_TRITON_HEAD:
        return f"a head size D={head_dim} (it takes up to {_LARGEST_TRITON_HEAD})"
    return None


def check_backend(backend: str, config: Config, head_dim: int = 1) -> None:
    """Refuse a back end that was asked for by name and cannot serve."""
    if lacking := missing_setting(backend, config, head_dim):
        raise ValueError(
            f"backend={backend!r} does not support {lacking}. backend='reference' does."
        )
    if backend == "triton":
        require("backend='triton'", "triton", "torch", "triton")


def choose_backend(backend: str, config: Config, k: Array) -> str:
    """The back end for keys k [B, Hkv, T, D]."""
    if backend != "auto":
        check_backend(backend, config, k.shape[-1])
        return backend
    backend = "triton" if on_gpu(k) and find_spec("triton") else "cpu"
    if lacking := missing_setting(backend, config, k.shape[-1]):
        _warn(f"the {backend} kernel does not support {lacking}: using the slow reference")
        return "reference"
    if backend == "cpu" and on_gpu(k):
        _warn("triton is not installed: keys on the GPU are copied to the cpu kernel")
    return backend


def new_store(backend: str, config: Config, k: Array, dtype: str) -> Store:
    module, name = _STORES[backend]
    return getattr(import_module(f"ffd_lab.kernels.{module}"), name)(config, k, dtype)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)

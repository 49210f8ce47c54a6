"""Say which back ends and extras work here, and why others do not."""

import argparse
import math
import platform
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import ffd_lab
from ffd_lab._checks import MissingDependencyError, require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> None:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"ffd_lab {ffd_lab.__version__}, {system}")
    print("Each back end decodes a small case.\n")
    checks: dict[str, Callable[[], str]] = {
        "reference": _reference,
        "cpu": _cpu,
        "triton": _triton,
        "explorers": _explorers,
        "JupyterLab": _jupyter,
        "models": lambda: _imports("ffd_lab.evals", "torch", "transformers"),
        "Dask": _dask,
    }
    broken = []
    for name, check in checks.items():
        try:
            verdict = f"yes     {check()}"
        except MissingDependencyError as error:
            verdict = f"no      {error}"
        except Exception as error:  # whatever it is, that is the diagnosis
            verdict = f"BROKEN  {type(error).__name__}: {' '.join(str(error).split())}"
            broken.append(name)
        print(f"{name:11} {verdict}", flush=True)
    if broken:
        raise ValueError(f"installed, but not working: {', '.join(broken)}")


def _decodes(backend: str) -> None:
    q, k, v = ffd_lab.traces.synthetic(400, query_heads=2, kv_heads=1, head_dim=32).inputs(0)
    cache = ffd_lab.KVCache.from_arrays(k, v, ffd_lab.Config.centered(math.inf), backend)
    miss = abs(ffd_lab.decode(q, cache).output - ffd_lab.reference.dense_attention(q, k, v)).max()
    if not miss < 0.05:
        raise ArithmeticError(f"its output is {miss:.3g} from dense attention's")


def _reference() -> str:
    _decodes("reference")
    return _imports("ffd_lab.traces", "numpy")


def _cpu() -> str:
    _decodes("cpu")
    import numba

    from ffd_lab.kernels.cpu.target import host

    return f"numba {numba.__version__}, the {host().path} path, {numba.get_num_threads()} threads"


def _triton() -> str:
    _decodes("triton")
    import torch

    if torch.cuda.is_available():
        return f"triton {version('triton')} on {torch.cuda.get_device_name()}"
    cause = "torch finds no GPU" if torch.version.cuda else "this torch was built without CUDA"
    return f"triton {version('triton')}, but only in its slow interpreter: {cause}"


def _explorers() -> str:
    ffd_lab.widgets.explore()
    return _imports("ffd_lab.widgets", "ipywidgets", "matplotlib")


def _jupyter() -> str:
    require("running the notebooks here", "lab", "jupyterlab", "ipykernel")
    if int(version("ipykernel").partition(".")[0]) >= 7:
        return 'but ipykernel 7 can corrupt live figures. Run: pip install "ipykernel<7"'
    return _imports("jupyterlab", "jupyterlab", "ipykernel")


def _dask() -> str:
    require("a cluster", "dask", "distributed")
    return _imports("distributed", "distributed")


def _imports(module: str, *packages: str) -> str:
    import_module(module)
    try:
        return ", ".join(f"{name} {version(name)}" for name in packages)
    except PackageNotFoundError:
        return ""

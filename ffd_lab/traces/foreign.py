"""Traces from files of q, k and v that other programs wrote. No file can make code run."""

import math
import re
import zipfile
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from safetensors import safe_open

from ffd_lab import _arrays
from ffd_lab._checks import (
    MissingDependencyError,
    check_choice,
    check_integer,
    check_memory,
    first_line,
    require,
)
from ffd_lab._files import PathLike
from ffd_lab.traces.trace import Trace, call, from_arrays

LAYOUTS = ("heads_first", "tokens_first")
_SAFE_FLOATS = ("F16", "BF16", "F32", "F64")
# A layer's number if it comes first, which array it is, and the number if it comes last.
_NAME = re.compile(
    r"(?:\D*?(\d+)\D*?[._/-])?(q|k|v|query|queries|keys?|values?)(?:_states)?(?:[._/-]?(\d+))?",
    re.I,
)


def from_file(
    path: PathLike,
    *,
    layout: str | None = None,
    query_layout: str | None = None,
    sequence: int | None = None,
    scale: float | None = None,
    steps: int | None = None,
) -> Trace:
    """A trace of the arrays named q, k and v in a .npz, .safetensors or .pt file, after RoPE.

    Names may carry a layer's number, as `layers.3.q` or `k_3` do. The queries are the last tokens',
    unless the file has their `positions`. It may have the `scale` too, and the `tokens` as an array
    of strings or of ids. Arrays [tokens, D] are one head's.

    Args:
        layout: "heads_first" for [heads, tokens, D] or "tokens_first" for [tokens, heads, D],
            after a batch axis if there is one. It may be left out if only one can be right.
        query_layout: The same for q, if that differs. q may also lack its axis of tokens.
        sequence: Which one to take from a batch of several.
        scale: The factor on q·k. By default 1 / sqrt(D).
        steps: Keep only this many last queries.
    """
    check_choice("layout", layout, (None, *LAYOUTS))
    check_choice("query_layout", query_layout, (None, *LAYOUTS))
    last = np.s_[:] if steps is None else np.s_[-check_integer("steps", steps, low=1) :]
    options = {"layout": layout, "query_layout": query_layout, "sequence": sequence, "scale": scale}
    try:
        stored = _read(Path(path))
        q, k, v = {}, {}, {}
        for layer, arrays in _by_layer(stored).items():
            queries, k[layer], v[layer] = _arrange(arrays, layout, query_layout, sequence)
            q[layer] = queries[last]
        if scale is None and "scale" in stored:
            scale = _numbers(stored["scale"]).item()
        positions: Any = None
        if "positions" in stored:
            positions = _numbers(stored["positions"]).ravel()[last]
        info = {"source": "arrays", "file": Path(path).name}
        trace = from_arrays(q, k, v, scale=scale, positions=positions, info=info, **_text(stored))
        trace._code = call("from_file", str(Path(path).resolve()), **options, steps=steps)
        return trace
    except MissingDependencyError:
        raise
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    readers = {".npz": _npz, ".safetensors": _safetensors, ".pt": _torch, ".pth": _torch}
    reader = readers[check_choice("its ending", path.suffix.lower(), list(readers))]
    if not path.is_file():
        raise ValueError("there is no such file")
    try:
        size = path.stat().st_size
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                size = sum(member.file_size for member in archive.infolist())
        check_memory("it", size)
        return reader(path)
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # three libraries, and a dozen ways for each to fail
        cause = first_line(error)
        raise ValueError(
            f"it is damaged, cut short, or not a {path.suffix} file ({cause})"
        ) from None


def _is_wanted(name: str) -> bool:
    return name in ("scale", "positions", "tokens", "token_ids") or bool(_NAME.fullmatch(name))


def _text(stored: dict[str, Any]) -> dict[str, Any]:
    """The arguments `tokens` and `token_ids`. Numbers are ids under either name."""
    arrays = (_numbers(stored[name]).ravel() for name in ("tokens", "token_ids") if name in stored)
    return {"tokens" if x.dtype.kind == "U" else "token_ids": x.tolist() for x in arrays}


def _numbers(x: Any) -> np.ndarray:
    return np.asarray(x.tolist() if hasattr(x, "tolist") else x)


def _npz(path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if not _is_wanted(name := member.removesuffix(".npy")):
                found[name] = None
                continue
            with archive.open(member) as file:
                if npy.read_magic(file) == (1, 0):
                    shape, _, dtype = npy.read_array_header_1_0(file)
                else:
                    shape, _, dtype = npy.read_array_header_2_0(file)
                check_memory(f"{name} {list(shape)}", math.prod(shape) * dtype.itemsize)
                file.seek(0)
                x = npy.read_array(file, allow_pickle=False)
            if x.dtype == "V2":  # how NumPy stores bfloat16, for which it has no name
                x = x.view(_arrays.FLOATS["bfloat16"])
            found[name] = x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))
    return found


def _safetensors(path: Path) -> dict[str, Any]:
    with safe_open(path, "numpy") as opened:
        if "ffd_lab.trace" in (opened.metadata() or {}):
            raise ValueError("it is a trace already: use traces.load")
        names = opened.keys()
        for name in filter(_NAME.fullmatch, names):
            check_choice(f"the dtype of {name}", opened.get_slice(name).get_dtype(), _SAFE_FLOATS)
        return {name: opened.get_tensor(name) if _is_wanted(name) else None for name in names}


def _torch(path: Path) -> dict[str, Any]:
    require("a .pt file", "torch", "torch")
    from pickle import UnpicklingError

    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError:
        raise ValueError(
            "it is damaged, or holds objects other than tensors, which are never loaded"
        ) from None
    if not isinstance(stored, Mapping):
        raise ValueError(f"it must hold a dictionary of tensors, got {type(stored).__name__}")
    return {str(name): x for name, x in stored.items()}


def _by_layer(arrays: dict[str, Any]) -> dict[int, dict[str, Any]]:
    layers: dict[int, dict[str, Any]] = {}
    for name, x in arrays.items():
        if match := _NAME.fullmatch(name):
            layer = layers.setdefault(int(match[1] or match[3] or 0), {})
            role = match[2][0].lower()
            if role in layer:
                raise ValueError(f"{name!r} is a second {role} for its layer")
            layer[role] = x
    if not layers or any(len(layer) < 3 for layer in layers.values()):
        raise ValueError(
            f"each layer needs arrays named q, k and v, but it has {list(arrays)[:12]}"
        )
    return layers


def _arrange(
    arrays: dict[str, Any], layout: str | None, query_layout: str | None, sequence: int | None
) -> list[np.ndarray]:
    """q [steps, Hq, D] and k, v [Hkv, T, D]."""
    q, k, v = (_checked(name, arrays[name]) for name in "qkv")
    shapes = f"q {list(q.shape)} and k {list(k.shape)}"
    if k.ndim == q.ndim == 2 and k.shape == v.shape:
        return [q[:, None], k[None], v[None]]
    if k.ndim < 3 or k.shape != v.shape or k.ndim - q.ndim not in (0, 1):
        raise ValueError(
            "k and v must have one shape with 2 to 4 axes, and q as many axes or one fewer, got "
            f"{shapes}, and v {list(v.shape)}"
        )
    # Without a batch axis, heads-first keys may come with queries as `Trace.layer` gives them.
    like_a_trace = layout == "heads_first" and q.ndim == k.ndim == 3 and q.shape[1] != k.shape[1]
    query_layout = query_layout or (None if like_a_trace else layout)
    if k.ndim == 3 and sequence:
        raise ValueError(f"{shapes} have no batch axis to take sequence {sequence} from")
    if k.ndim == 4:
        if len(q) != len(k) or (sequence is None and len(k) > 1):
            raise ValueError(
                f"{shapes} must have one batch size, and over 1 you must choose a sequence"
            )
        q, k, v = (x[check_integer("sequence", sequence or 0, 0, len(k) - 1)] for x in (q, k, v))
    readings = {}  # by shape and strides, since two layouts may give the same arrays
    key_layouts = [layout] if layout else LAYOUTS
    query_layouts = [query_layout] if query_layout else LAYOUTS
    for of_k, of_q in product(key_layouts, query_layouts):
        if q.ndim == 2:
            queries = q[None]
        elif of_q == "heads_first":
            queries = q.swapaxes(0, 1)
        else:
            queries = q
        keys, values = (x if of_k == "heads_first" else x.swapaxes(0, 1) for x in (k, v))
        if queries.shape[1] % len(keys) == 0 and len(queries) <= keys.shape[1]:
            form = queries.shape, queries.strides, keys.shape, keys.strides
            readings[form] = [queries, keys, values]
    if not readings:
        raise ValueError(
            f"{shapes} do not fit {'the layout' if layout else 'either layout'}: the query heads "
            "must be a multiple of the KV heads, with no more queries than keys"
        )
    if len(readings) > 1:
        raise ValueError(
            f"{shapes} can be read in more than one way: state the "
            f"{'query_layout' if layout else 'layout'}, heads_first or tokens_first"
        )
    return readings.popitem()[1]


def _checked(name: str, x: Any) -> np.ndarray:
    axes = min(4, max(2, getattr(x, "ndim", 3)))
    _arrays.check_array(name, x, ("B", "heads", "tokens", "D")[-axes:])
    check_memory(f"{name} {list(x.shape)}", math.prod(x.shape) * x.itemsize)  # it may be a view
    if _arrays.is_tensor(x) and (x.is_sparse or x.is_meta):
        raise ValueError(f"{name} must be an ordinary dense tensor")
    return _arrays.to_numpy(x)

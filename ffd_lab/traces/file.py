"""The trace file: safetensors, with one JSON entry in its metadata. See docs/reference.md."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from ffd_lab._checks import check_memory
from ffd_lab._files import PathLike, check_version, replacing

VERSION = 2
_KEY = "ffd_lab.trace"
_NOT_OURS = (
    "ffd_lab did not write it. For your own arrays, use `ffd-lab convert`, traces.from_file or "
    "traces.from_arrays"
)


class Header(NamedTuple):
    scales: dict[int, float]  # by layer
    positions: list[int]
    tokens: Sequence[str] | None
    token_ids: Sequence[int] | None
    info: dict[str, Any]


def write(
    path: PathLike,
    header: Header,
    layers: Mapping[int, Mapping[str, np.ndarray]],
    sink_logits: Mapping[int, list[float]],
) -> None:
    tensors = {
        f"layers.{number}.{name}": np.ascontiguousarray(array)
        for number, arrays in layers.items()
        for name, array in arrays.items()
    }
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    fields = {"version": 1, **header._asdict(), "checksums": checksums}
    if sink_logits:  # only then must earlier releases refuse the file
        fields |= {"version": 2, "sink_logits": sink_logits}
    try:
        metadata = {_KEY: json.dumps(fields, allow_nan=False)}
    except (TypeError, ValueError) as error:
        raise ValueError(f"info must hold only what JSON can store: {error}") from None
    with replacing(path) as draft:
        save_file(tensors, draft, metadata)


class TraceFile:
    """A trace file whose header has been read. It holds no file open."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        if not self.path.is_file():
            raise ValueError(f"there is no trace file at {path}")
        with self.path.open("rb") as start:
            if start.read(4) == b"PK\x03\x04":  # a zip archive, as .npz and .pt files are
                raise ValueError(f"cannot read the trace {path}: {_NOT_OURS}")
        with naming_the_file(path), safe_open(self.path, "numpy") as opened:
            self.header, self._checksums, self.sink_logits = _parse(opened.metadata() or {})
            names = {*opened.keys(), *self._checksums}
            self.has_history = any(name.endswith(".history") for name in names)
            shapes = [
                [opened.get_slice(f"layers.{layer}.{name}").get_shape() for name in "qk"]
                for layer in self.header.scales
            ]
            sizes = {(q[0], k[1]) for q, k in shapes}
            if len(sizes) != 1:
                raise ValueError("it has no layers, or they differ in steps or tokens")
        self.steps, self.length = sizes.pop()

    def read(self, layer: int, *arrays: str) -> list[np.ndarray]:
        names = [f"layers.{layer}.{name}" for name in arrays]
        with naming_the_file(self.path):
            if not self.path.is_file():
                raise ValueError("it has been moved or deleted since it was opened")
            with safe_open(self.path, "numpy") as opened:
                numbers = sum(math.prod(opened.get_slice(name).get_shape()) for name in names)
                check_memory(f"layer {layer}", 2 * numbers)
                tensors = [opened.get_tensor(name) for name in names]
            for name, tensor in zip(names, tensors, strict=True):
                if _checksum(tensor) != self._checksums[name]:
                    raise ValueError(f"{name} is damaged, or has changed since the file was opened")
        return tensors


@contextmanager
def naming_the_file(path: PathLike) -> Iterator[None]:
    """Turn any fault in reading into a ValueError that names the file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read the trace {path}: {error}") from None
    except (SafetensorError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it is damaged, cut short, or not a safetensors file ({error})"
        raise ValueError(f"cannot read the trace {path}: {cause}") from None


def _parse(metadata: dict[str, str]) -> tuple[Header, dict[str, int], dict[int, Any]]:
    """The header, the checksums by array, and the sink logits by layer."""
    if _KEY not in metadata:
        raise ValueError(_NOT_OURS)
    fields = json.loads(metadata[_KEY])
    check_version("it", fields["version"], VERSION)
    header = Header._make(fields[name] for name in Header._fields)
    scales = {int(layer): scale for layer, scale in header.scales.items()}
    sinks = {int(layer): x for layer, x in fields.get("sink_logits", {}).items()}
    return header._replace(scales=scales), fields["checksums"], sinks


def _checksum(tensor: np.ndarray) -> int:
    return crc32(tensor.view(np.uint8).data)

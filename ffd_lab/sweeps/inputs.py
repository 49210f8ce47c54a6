"""The traces of a sweep or a calibration, and which parts of them to use."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd

from ffd_lab import traces
from ffd_lab._checks import check_choice, check_integer
from ffd_lab.config import Config
from ffd_lab.methods.grid import as_list
from ffd_lab.traces import Trace


class Source(NamedTuple):
    name: str
    trace: Trace
    layers: list[int]
    heads: list[int]
    steps: list[int]

    def columns(self) -> dict[str, Any]:
        origin = {name: self.trace.info.get(name) for name in ("source", "model", "revision")}
        return {"trace": self.name, "tokens": max(self.trace.positions) + 1, **origin}

    def places(self, by: list[str]) -> pd.DataFrame:
        """A row for each head and step that is told apart, with the count of those behind it."""
        axes = {"head": self.heads, "step": self.steps}
        places = pd.DataFrame(list(product(*(axes[name] for name in by))), columns=by)
        if "step" in by:
            places["context_length"] = _lengths(self.trace.positions)[places.step]
        return places.assign(samples=len(self.heads) * len(self.steps) // len(places))

    def fingerprint(self, history: bool, every_layer: bool) -> list[Any]:
        chosen = self.trace.positions, self.layers, self.heads, self.steps
        seen = self._replace(layers=list(self.trace.layers)) if every_layer else self
        return [self.name, seen.checksum(history), *chosen]

    def checksum(self, history: bool) -> int:
        checksum = 0
        for layer in self.layers:
            q, k, v, scale = self.trace.layer(layer)
            past = [self.trace.history(layer)] if history else []
            more = [x for x in (*past, self.trace.sink_logits(layer)) if x is not None]
            for x in (q, k, v, np.array([scale]), *more):
                checksum = crc32(np.ascontiguousarray(x).view(np.uint8).data, checksum)
        self.trace.release()
        return checksum


def sources(given: Any, layers: Any = None, heads: Any = None, steps: Any = None) -> list[Source]:
    """From a trace or its path, a list of them, or a dictionary of them by name."""
    if isinstance(given, Mapping) and given:
        named = [(str(name), _open(x)) for name, x in given.items()]
    else:
        items = as_list("traces", given)
        named = [(_name(x, i, len(items)), _open(x)) for i, x in enumerate(items)]
    if len({name for name, _ in named}) < len(named):
        raise ValueError("two traces have the same name: pass a dictionary of names to traces")
    found = []
    for name, trace in named:
        try:
            found.append(_source(name, trace, layers, heads, steps))
        except ValueError as error:
            raise ValueError(f"in the trace {name!r}, {error}") from None
    return found


def _source(name: str, trace: Trace, layers: Any, heads: Any, steps: Any) -> Source:
    def chosen(what: str, values: Any, low: int, count: int) -> list[int]:
        values = range(count) if values is None else as_list(what, values)
        return sorted({check_integer(what, x, low, count - 1) % count for x in values})

    numbers = trace.layers if layers is None else as_list("layers", layers)
    numbers = sorted(
        check_choice("layers", check_integer("layers", x), trace.layers) for x in numbers
    )
    query_heads, count = trace.layer(numbers[0]).q.shape[1], len(trace.positions)
    trace.release()
    heads = chosen("heads", heads, 0, query_heads)
    return Source(name, trace, numbers, heads, chosen("steps", steps, -count, count))


def _lengths(positions: Sequence[int]) -> np.ndarray:
    """Each step's tokens, with those that are spread over a page counted as the longest one."""
    lengths, longest = np.array(positions) + 1, np.inf
    for step in np.argsort(-lengths):
        longest = lengths[step] if lengths[step] <= longest - Config.page_size else longest
        lengths[step] = longest
    return lengths


def _open(given: Any) -> Trace:
    if isinstance(given, str) and given == "example":
        return traces.example()
    return traces.load(given) if isinstance(given, str | os.PathLike) else traces.check_trace(given)


def _name(given: Any, index: int, count: int) -> str:
    if isinstance(given, str | os.PathLike):
        return Path(given).stem
    return "trace" if count == 1 else f"trace {index}"

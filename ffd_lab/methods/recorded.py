"""The heads of a trace, as rules take them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffd_lab._checks import check_integer
from ffd_lab.methods.base import Head
from ffd_lab.traces import Layer, Trace, check_trace


class Recording(NamedTuple):
    """Some steps of one layer. It holds its arrays, so a worker needs no file."""

    layer: int
    arrays: Layer
    positions: list[int]
    history: np.ndarray | None

    @classmethod
    def of(cls, trace: Trace, layer: int, steps: Sequence[int], history: bool) -> "Recording":
        arrays, chosen = trace.layer(layer), list(steps)
        past = trace.history(layer)[chosen] if history else None
        trace.release()  # so that a sweep holds one layer, however many traces it has
        positions = [trace.positions[step] for step in steps]
        return cls(layer, arrays._replace(q=arrays.q[chosen]), positions, past)

    def heads(self, index: int) -> Iterator[tuple[int, Head]]:
        """KV head `index` at each step, in the order of the text. The steps share summaries."""
        q, k, v, scale = self.arrays
        groups = q.astype(np.float64).reshape(len(q), len(k), -1, q.shape[2])[:, index] * scale
        keys, values = k[index].astype(np.float64), v[index].astype(np.float64)
        place: Any = (self.layer, index, len(k), {})
        for step in np.argsort(self.positions, kind="stable").tolist():
            seen = self.positions[step] + 1
            past = None if self.history is None else self.history[step, index, :seen]
            yield step, Head(groups[step], keys[:seen], values[:seen], past, *place)


def head_of(trace: Trace, layer: int, index: int = 0, step: int = -1) -> Head:
    """KV head `index` of a trace at one step, to try a rule on."""
    steps = len(check_trace(trace).positions)
    step = check_integer("step", step, -steps, steps - 1)
    recording = Recording.of(trace, layer, [step], trace.has_history)
    return next(recording.heads(check_integer("index", index, 0, len(recording.arrays.k) - 1)))[1]

"""The heads of a trace, as rules take them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ffd_lab._checks import check_integer, check_memory, warn
from ffd_lab.methods.base import Method
from ffd_lab.methods.head import Head
from ffd_lab.traces import Layer, Trace, check_trace


class Recording(NamedTuple):
    """Some steps of one layer. It holds its arrays, so a worker needs no file."""

    layer: int
    arrays: Layer
    steps: list[int]  # their numbers in the trace
    positions: list[int]
    history: np.ndarray | None
    sink_logits: np.ndarray | None = None  # [Hq]

    @classmethod
    def of(cls, trace: Trace, layer: int, steps: Sequence[int], history: bool) -> "Recording":
        arrays = trace.layer(layer)
        chosen = list(steps)
        past = trace.history(layer)[chosen] if history else None
        positions = [trace.positions[step] for step in steps]
        arrays = arrays._replace(q=arrays.q[chosen])
        return cls(layer, arrays, chosen, positions, past, trace.sink_logits(layer))

    def order(self) -> list[int]:
        """Indices into `steps`, in the order of the text."""
        return np.argsort(self.positions, kind="stable").tolist()

    def heads(self, index: int, only: int | None = None) -> Iterator[tuple[int, Head]]:
        """KV head `index` at each step in `order`, or at `only` one. They share summaries."""
        q, k, v, scale = self.arrays
        check_memory(f"a KV head of {k.shape[1]:,} tokens in float64", 16 * k[index].size)
        groups = q.astype(np.float64).reshape(len(q), len(k), -1, q.shape[2])[:, index] * scale
        keys, values = k[index].astype(np.float64), v[index].astype(np.float64)
        place = (self.layer, index, len(k))
        summaries: dict = {}
        sinks = None if self.sink_logits is None else self.sink_logits.reshape(len(k), -1)[index]
        for i in self.order() if only is None else [only]:
            seen = self.positions[i] + 1
            past = None if self.history is None else self.history[i, index, :seen]
            arrays = groups[i], keys[:seen], values[:seen], past
            yield i, Head(*arrays, *place, summaries, sink_logits=sinks)


def needed_by(rule: Method, trace: Trace, layer: int, steps: Sequence[int]) -> list[Recording]:
    """What a rule must see for some steps of a layer. With state: all layers, and earlier steps."""
    history = rule.needs_history and trace.has_history
    if not rule.stateful:
        return [Recording.of(trace, layer, steps, history)]
    last = max(trace.positions[step] for step in steps)
    seen = [step for step, position in enumerate(trace.positions) if position <= last]
    return [Recording.of(trace, number, seen, history) for number in trace.layers]


def in_model_order(recordings: Sequence[Recording]) -> Iterator[tuple[int, Head]]:
    """Step by step, in each layer by layer, and in each KV head by KV head."""
    for i in recordings[0].order():
        for recording in recordings:
            for index in range(len(recording.arrays.k)):
                yield from recording.heads(index, only=i)


def warn_if_steps_skip(trace: Trace, rule: Method) -> None:
    remembers_steps = rule.stateful and not rule._scanning_rule._forgets_each_step
    if remembers_steps and np.any(np.diff(sorted(trace.positions)) != 1):
        warn(
            f"{rule.name} keeps state, but this trace's steps are not consecutive tokens, so what "
            "it remembers from step to step is not what it would in a model. Capture with "
            "steps=128, and neither spread nor lengths"
        )


def head_of(trace: Trace, layer: int, index: int = 0, step: int = -1) -> Head:
    """KV head `index` of a trace at one step, with an empty state, to try a rule on."""
    steps = len(check_trace(trace).positions)
    step = check_integer("step", step, -steps, steps - 1)
    recording = Recording.of(trace, layer, [step], trace.has_history)
    return next(recording.heads(check_integer("index", index, 0, len(recording.arrays.k) - 1)))[1]

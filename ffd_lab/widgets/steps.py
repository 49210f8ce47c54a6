"""One step of a trace in the reference, worked out so that a new δ costs next to nothing."""

from dataclasses import replace
from functools import lru_cache

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.traces import Trace


class OneGroup:
    """Explains the KV head that a query head belongs to, and remembers the latest."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._explained = trace, lru_cache(1)(self._explain)

    def explain(
        self, config: Config, layer: int, head: int, step: int
    ) -> tuple[reference.Explanation, int]:
        """The explanation, and the head's number in it."""
        q, k = self._trace.layer(layer)[:2]
        index, within = divmod(head, q.shape[1] // len(k))
        found = self._explained(replace(config, delta=0), layer, index, step)
        return found.with_delta(config.delta), within

    def _explain(self, config: Config, layer: int, index: int, step: int) -> reference.Explanation:
        q, k, v = self._trace.inputs(layer, step)
        group = q.shape[1] // k.shape[1]
        heads, sinks = slice(index * group, (index + 1) * group), self._trace.sink_logits(layer)
        arrays = q[:, heads], k[:, [index]], v[:, [index]]
        return reference.explain(
            *arrays, config, sink_logits=None if sinks is None else sinks[heads]
        )

"""What some peers work out before decoding: from the prompt's keys, or from a model's queries."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from ffd_lab.methods.base import Head
from ffd_lab.traces import Trace, check_trace

T = TypeVar("T")


def from_prompt(head: Head, fit: Callable[..., T], *arguments: Hashable) -> T:
    """`fit(k [n, D], *arguments)` of the prompt, worked out once and then the same object.

    A head does not say where its prompt ended, so the first 80% or more of its keys stand for it.
    """
    spare = max(0, len(head.k).bit_length() - 3)
    return head.summary(_fitted, len(head.k) >> spare << spare, fit, *arguments)[0]


def _fitted(k: np.ndarray, v: np.ndarray, fit: Callable[..., Any], *arguments: Any) -> np.ndarray:
    found = np.empty(1, object)
    found[0] = fit(k[0], *arguments)
    return found


@dataclass(frozen=True, eq=False)
class MeanQueries:
    """A model's usual queries, for the setting `queries` of Double Sparsity and RaBitQCache."""

    layers: dict[int, np.ndarray]  # [2, Hq, D]: the mean of q, and of |q|

    @classmethod
    def of(cls, *traces: Trace) -> Self:
        """From traces of other texts, best with steps spread over their whole length."""
        if not traces or len({tuple(check_trace(trace).layers) for trace in traces}) > 1:
            raise ValueError("give one trace or more, all with the same layers")
        found = {}
        for number in traces[0].layers:
            layers = (trace.layer(number) for trace in traces)
            q = np.concatenate([x.q.astype(np.float64) * x.scale for x in layers])
            found[number] = np.stack([q.mean(axis=0), np.abs(q).mean(axis=0)])
        return cls(found)

    def of_group(self, head: Head) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean q and the mean |q| of a KV head's group, as D numbers each."""
        (group, dim), means = head.q.shape, self.layers.get(head.layer)
        if means is None or means.shape[1:] != (head.kv_heads * group, dim):
            raise ValueError(f"queries are of another model, or lack layer {head.layer}")
        signed, absolute = means.reshape(2, -1, group, dim)[:, head.index].mean(axis=1).tolist()
        return tuple(signed), tuple(absolute)


def check_queries(queries: Any) -> None:
    if not isinstance(queries, MeanQueries | None):
        raise ValueError(f"queries must come from MeanQueries.of(trace), got {queries!r}")

"""Finding a phrase in a trace, and the heads that attend to it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffd_lab.reference.attention import weights_with_sink


class Attention(NamedTuple):
    layer: int
    head: int
    step: int
    weight: float


def find(tokens: Sequence[str] | None, phrase: str) -> list[range]:
    if tokens is None:
        raise ValueError("this trace has no text to search")
    if not isinstance(phrase, str) or not phrase.strip():
        raise ValueError(f"phrase must be some words, got {phrase!r}")
    ends = np.cumsum([len(token) for token in tokens])
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    places = []
    for match in re.finditer(pattern, "".join(tokens), re.IGNORECASE):
        first, last = np.searchsorted(ends, [match.start(), match.end() - 1], side="right").tolist()
        while first and not tokens[first - 1]:  # the earlier tokens of one character have no text
            first -= 1
        places.append(range(first, last + 1))
    return places


def heads_attending(
    layers: Iterable[tuple[int, Any, np.ndarray | None]],
    positions: Sequence[int],
    tokens: Sequence[str] | None,
    phrase: str,
) -> list[Attention]:
    if not (places := find(tokens, phrase)):
        raise ValueError(f"the trace's text does not hold {phrase!r}")
    found = []
    for layer, (q, k, _, scale), sink_logits in layers:
        group, weights = q.shape[1] // len(k), np.empty(q.shape[:2])
        for index, keys in enumerate(k):
            keys, heads = keys.astype(np.float64), slice(index * group, (index + 1) * group)
            sinks = None if sink_logits is None else sink_logits[heads]
            for step, position in enumerate(positions):
                scores = scale * q[step, heads].astype(np.float64) @ keys[: position + 1].T
                on_phrase = weights_with_sink(scores, sinks)[:, places[0].start : places[0].stop]
                weights[step, heads] = on_phrase.sum(axis=1)
        for head, by_step in enumerate(weights.T):
            found.append(Attention(layer, head, int(by_step.argmax()), float(by_step.max())))
    return sorted(found, key=lambda x: -x.weight)

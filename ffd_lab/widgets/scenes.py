"""What the linked view is sent: of a trace, of one KV head at one step, and of a head's steps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache

from ffd_lab.methods.base import Head, Method
from ffd_lab.methods.blocks import block_max
from ffd_lab.methods.recorded import warn_if_steps_skip
from ffd_lab.traces import Trace
from ffd_lab.widgets.parts import source_of, step_labels
from ffd_lab.widgets.rules import label_of
from ffd_lab.widgets.stops import Course, Heads, Masks, Place, courses, stops_of

_MAPPED_STEPS = 16  # the most that the map averages and the mask has rows for
_MASK_COLUMNS = 400
_FLOOR_NATS = 16  # below the best score, where a token has a ten-millionth of its weight
_CACHE_BYTES = 1 << 28
_READS = ("scan", "threshold", "kept", "tail", "dense", "attended")


def about(trace: Trace, layers: Sequence[int], steps: Sequence[int]) -> dict[str, Any]:
    labels, length = step_labels(trace), max(trace.positions[step] for step in steps) + 1
    return {
        "source": source_of(trace),
        "tokens": trace.tokens and trace.tokens[:length],
        "length": length,
        "layers": list(layers),
        "steps": [[step, labels[step]] for step in steps],
        "mappedSteps": mapped(steps),
    }


def shape_of(trace: Trace, layer: int) -> dict[str, int]:
    """A layer's query heads, and how many of them share a KV head."""
    q, k = trace.layer(layer)[:2]
    return {"heads": q.shape[1], "group": q.shape[1] // len(k)}


def mapped(steps: Sequence[int]) -> list[int]:
    """Evenly spread, if there are many."""
    chosen = np.linspace(0, len(steps) - 1, min(len(steps), _MAPPED_STEPS))
    return [steps[i] for i in chosen.round().astype(int)]


class Scenes:
    """One rule on one trace, at all stops of its knob."""

    def __init__(self, trace: Trace, rule: Method, heads: Heads, label: str = "") -> None:
        rule.warn_if_other(trace.info.get("model"))
        warn_if_steps_skip(trace, rule)
        self.rules, self._trace, self._heads = stops_of(rule), trace, heads
        unit = {"delta": " bits" if rule.name == "released" else ""}.get(rule.knob, "")
        knob = rule.knob.replace("delta", "δ")
        self._rule = {"label": label or label_of(rule), "knob": knob, "unit": unit}
        self._rule |= {"stops": [float(x) for x in self.rules]}  # type: ignore[dict-item]
        self._courses: Any = LRUCache(_CACHE_BYTES, lambda course: min(course.nbytes, _CACHE_BYTES))
        self._glances: dict[Place, dict[str, Any]] = {}

    def scenes(
        self, places: Sequence[Place], *, rival: bool = False, for_page: bool = False
    ) -> Iterator[tuple[Place, dict[str, Any]]]:
        """In any order. A `rival` needs no scores. `for_page` makes those of tiny blocks brief."""
        for place, course in self._found(places):
            brief = for_page and course.size < 8
            bits = 13 if brief else 24
            scene = {
                "rule": self._rule,
                "place": place._asdict(),
                "tokens": course.tokens,
                "size": course.size,
                "kept": course.kept._asdict(),
                "error": _rounded(course.error.T, bits),
                "mass": _rounded(course.mass.T, bits),
                "reads": {name: _rounded(course.reads[name]) for name in _READS},
                "failures": course.failures,
            }
            if not rival:
                scene |= shape_of(self._trace, place.layer)
                scene |= _scores(course, self._heads[place], brief)
            yield place, scene

    def overview(self, layer: int, kv_head: int, steps: Sequence[int]) -> dict[str, Any]:
        """A KV head's part of the map, [G, stops], and its mask, [stops, steps × columns]."""
        places = [Place(layer, kv_head, step) for step in steps]
        for _ in self._found([place for place in places if place not in self._glances]):
            pass
        glances = [self._glances[place] for place in places]
        found = {name: np.array([x[name] for x in glances]) for name in glances[0]}
        masks = np.unpackbits(found.pop("masks"), axis=-1, count=_MASK_COLUMNS).astype(bool)
        some, most = (Masks.of(list(mask))._asdict() for mask in masks.transpose(1, 2, 0, 3))
        return shape_of(self._trace, layer) | {
            "layer": layer,
            "kv_head": kv_head,
            "figures": {name: _rounded(x.mean(axis=0).T, 13) for name, x in found.items()},
            "worstStep": found["error"].argmax(axis=0).T.astype(np.uint8),
            "mask": some,
            "mostly": most,
            "maskTokens": max(self._trace.positions) + 1,
        }

    def _found(self, places: Sequence[Place]) -> Iterator[tuple[Place, Course]]:
        known = {place: self._courses[place] for place in places if place in self._courses}
        yield from known.items()
        if missing := [place for place in places if place not in known]:
            rules, wanted = list(self.rules.values()), set(missing)
            for place, course in courses(self._trace, rules, missing, self._heads):
                self._courses[place] = course
                self._glances[place] = _glance(course, max(self._trace.positions) + 1)
                if place in wanted:
                    yield place, course


def _scores(course: Course, head: Head, brief: bool) -> dict[str, Any]:
    """Nats and weights go as whole numbers of a small unit, which compress well.

    Brief ones have a digit less, and those too low to matter at any stop are raised to a floor.
    """
    decimals, weight_unit = (1, 1e-4) if brief else (2, 1e-5)
    exact, scores, unit = block_max(head.exact, course.size), course.scores, 10.0**-decimals
    threshold = _rounded(course.threshold.T, 13 if brief else 24)
    # Rounding the running sum keeps every span's weight right to one unit.
    weights = np.diff(np.rint(head.weights.cumsum(axis=1) / weight_unit), prepend=0)
    if brief:
        exact = np.maximum(exact, exact.max(axis=1, keepdims=True) - _FLOOR_NATS)
    packed: Any = _rounded(scores, 8 if brief else 24)
    if has_threshold := course.own is not None and bool(np.isfinite(threshold).all()):
        if brief:
            scores = np.maximum(scores, threshold.min(axis=1, keepdims=True) - 1)
        # A score lies just above the threshold that first lets it in, so only the rest is sent.
        enters = course.own.enters.reshape(exact.shape).clip(max=threshold.shape[1] - 1)
        level = np.take_along_axis(np.floor(threshold.astype(float) / unit), enters, axis=1)
        packed = _counted(np.rint(scores / unit) - level, unit)
    return {
        "decimals": decimals,
        "unit": unit,
        "hasFloor": brief,
        "exact": _counted(np.rint(exact / unit), unit),
        "scores": packed,
        "weights": _counted(weights, weight_unit),
        "scanOf": course.scan_of,
        "own": course.own and course.own._asdict(),
        "matters": course.matters._asdict(),
        "ends": course.ends,
        "threshold": threshold if has_threshold else None,
        "pseudoMax": _rounded(course.pseudo_max.T),
        "trueMax": exact.max(axis=1).tolist(),
    }


def _counted(counts: np.ndarray, unit: float) -> dict[str, Any]:
    """Whole numbers of a unit, in as few bytes as hold them."""
    if not (least := counts.min()) + 2**32 > counts.max() > -np.inf:
        return {"counts": counts.astype(np.float64), "least": 0, "unit": unit}
    kind = np.min_scalar_type(int(counts.max() - least))
    return {"counts": (counts - least).astype(kind), "least": float(least), "unit": unit}


def _rounded(x: np.ndarray, bits: int = 24) -> np.ndarray:
    """As float32 with so many significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**bits), exponent - bits).astype(np.float32)


def _glance(course: Course, longest: int) -> dict[str, Any]:
    """Figures [stops, G], and in bits the mask's columns of which some, and most, is read."""
    reads, ones = course.reads, np.ones_like(course.error)
    nbytes = reads["scan"] + reads["threshold"] + reads["kept"] + reads["tail"]
    edges = np.linspace(0, longest, _MASK_COLUMNS + 1)
    first = edges[:-1].astype(int)
    first = first[first < course.tokens] // course.size
    last = (
        np.ceil(edges[1 : len(first) + 1]).astype(int).clip(max=course.tokens) - 1
    ) // course.size
    masks = np.zeros((2, len(ones), _MASK_COLUMNS), bool)
    for i, kept in enumerate(course.kept.rows(len(ones))):
        blocks = np.flatnonzero(kept)
        count = np.searchsorted(blocks, last, "right") - np.searchsorted(blocks, first)
        masks[:, i, : len(first)] = count > 0, 2 * count >= last - first + 1
    return {
        "error": course.error,
        "mass": course.mass,
        "kept": (reads["attended"] / reads["tokens"])[:, None] * ones,
        "traffic": (nbytes / reads["dense"])[:, None] * ones,
        "masks": np.packbits(masks, axis=-1),
    }

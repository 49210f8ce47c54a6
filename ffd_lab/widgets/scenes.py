"""What the linked view is sent: a rule's results at every stop of its knob, packed for js/.

They are worked out ahead, so that a drag needs no Python. A saved page holds those of all heads.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from itertools import pairwise
from random import Random
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from ffd_lab._checks import check_choice, check_integers
from ffd_lab.methods import Head, Method, Scan, recorded
from ffd_lab.methods.blocks import block_max, block_sum
from ffd_lab.methods.explained import explain_head
from ffd_lab.methods.running import Runner, describe_choice
from ffd_lab.reference import Explanation, Reads
from ffd_lab.reference.explain import relative_error
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser
from ffd_lab.widgets.parts import source_of, step_labels

LARGEST_PAGE = 25e6  # bytes, about what an e-mail takes
_IN_BASE64 = 4 / 3
_MAPPED_STEPS = 16  # the most that the map averages and the mask has rows for
_MASK_COLUMNS = 400
_FLOOR_NATS = 16  # below the best score, where a token has a ten-millionth of its weight
_CACHE_BYTES = 1 << 28
_READS = ("scan", "threshold", "kept", "tail", "dense", "attended")


class Place(NamedTuple):
    layer: int
    kv_head: int
    step: int


class Reading(NamedTuple):
    """What a rule does for one query head at one stop."""

    rule: Method
    name: str  # with the knob's value, as the view writes it
    read: np.ndarray  # bool [tokens]
    traffic: float
    error: float


class Scenes:
    """One rule on one trace. A scene is one KV head at one step, at all stops of the knob.

    Attributes:
        stops: The rule at each value of its knob that the view can show.
    """

    def __init__(self, trace: Trace, rule: Method, heads: "HeadCache", label: str) -> None:
        rule.warn_if_other(trace.info.get("model"))
        recorded.warn_if_steps_skip(trace, rule)
        self.rule = rule
        self.stops = stops_of(rule)
        self._trace = trace
        self._heads = heads
        self._about_rule = {
            "label": label,
            "knob": rule.knob.replace("delta", "δ"),
            "unit": " bits" if (rule.name, rule.knob) == ("released", "delta") else "",
            "stops": [float(x) for x in self.stops],
        }
        self._cache: Any = LRUCache(_CACHE_BYTES, lambda x: min(x.nbytes, _CACHE_BYTES))
        self._summaries: dict[Place, dict[str, np.ndarray]] = {}

    def at(
        self, places: Sequence[Place], *, rival: bool = False, for_page: bool = False
    ) -> Iterator[tuple[Place, dict[str, Any]]]:
        """The scenes, in any order. A `rival` needs no scores. `for_page` rounds tiny blocks'."""
        for place, results in self._results(places):
            brief = for_page and results.size < 8
            bits = 13 if brief else 24
            scene = {
                "rule": self._about_rule,
                "place": place._asdict(),
                "tokens": results.tokens,
                "size": results.size,
                "kept": results.kept._asdict(),
                "error": _rounded(results.error.T, bits),
                "mass": _rounded(results.mass.T, bits),
                "reads": {name: _rounded(results.reads[name]) for name in _READS},
                "failures": results.failures,
            }
            if not rival:
                scene |= shape_of(self._trace, place.layer)
                scene |= _scores(results, self._heads[place], brief)
            yield place, scene

    def figures(self, place: Place) -> np.ndarray:
        """A scene's numbers in one row, to compare with those of another measurement."""
        results = self._result(place)
        arrays = results.error, results.mass, results.threshold, results.scores
        return np.concatenate([*arrays, *results.reads.values()], axis=None)

    def nbytes(self, place: Place) -> np.ndarray:
        """The bytes that are read [stops], to the digit as the browser adds them up."""
        results = self._result(place)
        return np.sum([_rounded(results.reads[x]) for x in _READS[:4]], axis=0, dtype=float)

    def reading(self, place: Place, within: int, stop: int) -> Reading:
        """Of query head number `within` of the group, at stop number `stop`."""
        results = self._result(place)
        value, rule = list(self.stops.items())[stop]
        name = "{label} at {knob} = {0:.12g}{unit}".format(value, **self._about_rule)
        read = results.kept.rows(len(self.stops))[stop].repeat(results.size)[: results.tokens]
        traffic = self.nbytes(place)[stop] / results.reads["dense"][stop]
        return Reading(rule, name, read, traffic, results.error[stop, within])

    def rising(self, place: Place) -> list[float]:
        """The stops in the order in which they keep more."""
        results = self._result(place)
        return sorted(self.stops, reverse=results.kept.reverse)

    def entering(self, place: Place) -> np.ndarray | None:
        """The knob's value from which each token is kept, or NaN if from none: [tokens].

        None if there is no such thing, since turning the knob both adds and drops blocks.
        """
        results = self._result(place)
        if results.kept.flips is not None or len(self.stops) < 2:
            return None
        values = np.append(self.rising(place), np.nan)
        return values[results.kept.enters].repeat(results.size)[: results.tokens]

    def explain(self, rule: Method, place: Place) -> Explanation:
        """One KV head under the rule at one stop. The rule must have no state."""
        return explain_head(rule, self._heads[place])

    def overview(self, layer: int, kv_head: int, steps: Sequence[int]) -> dict[str, Any]:
        """A KV head's part of the map, [G, stops], and its mask, [stops, steps × columns]."""
        found = self._summarized(layer, kv_head, steps)
        masks = _unpacked(found.pop("masks"))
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

    def kept_mask(self, layer: int, kv_head: int, steps: Sequence[int], stop: float) -> np.ndarray:
        """The mask's columns of which something is read at one stop: bool [steps, columns]."""
        masks = self._summarized(layer, kv_head, steps)["masks"]
        return _unpacked(masks[:, 0, list(self.stops).index(stop)])

    def _summarized(self, layer: int, kv_head: int, steps: Sequence[int]) -> dict[str, np.ndarray]:
        """Each part of `_summary`, with a first axis for the steps."""
        places = [Place(layer, kv_head, step) for step in steps]
        for _ in self._results([place for place in places if place not in self._summaries]):
            pass
        summaries = [self._summaries[place] for place in places]
        return {name: np.array([x[name] for x in summaries]) for name in summaries[0]}

    def _result(self, place: Place) -> "_HeadResults":
        return dict(self._results([place]))[place]

    def _results(self, places: Sequence[Place]) -> Iterator[tuple[Place, "_HeadResults"]]:
        known = {place: self._cache[place] for place in places if place in self._cache}
        yield from known.items()
        if not (missing := [place for place in places if place not in known]):
            return
        wanted = set(missing)
        runner = Runner(list(self.stops.values()), detailed=True)
        for place, head in self._heads_for(missing):
            self._cache[place] = results = _HeadResults(runner, head)
            self._summaries[place] = _summary(results, max(self._trace.positions) + 1)
            if place in wanted:
                yield place, results
        runner.warn_if_changed()

    def _heads_for(self, places: Sequence[Place]) -> Iterator[tuple[Place, Head]]:
        """Those of `places`, and for a rule with state all that come before them in a model."""
        if not self.rule.stateful:
            yield from ((place, self._heads[place]) for place in places)
            return
        steps = [place.step for place in places]
        recordings = recorded.needed_by(self.rule, self._trace, places[0].layer, steps)
        for i, head in recorded.in_model_order(recordings):
            yield Place(head.layer, head.index, recordings[0].steps[i]), head


class HeadCache:
    """A trace's heads by place. The latest KV head stays, with what rules have summarized of it."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._latest: dict[Place, Head] = {}

    def __getitem__(self, place: Place) -> Head:
        if place not in self._latest:
            self._latest = {}  # free the old heads first
            trace = self._trace
            steps = range(len(trace.positions))
            recording = recorded.Recording.of(trace, place.layer, steps, trace.has_history)
            found = recording.heads(place.kv_head)
            self._latest = {place._replace(step=step): head for step, head in found}
        return copy(self._latest[place])  # so that its exact scores are not held for every step


class Masks(NamedTuple):
    """Bool [stops, n], in a byte for each of the n if turning the knob one way only adds to it."""

    enters: np.ndarray  # [n]: the first stop that has it, counted from the last if `reverse`
    reverse: bool
    flips: np.ndarray | None  # packed bits [stops, n / 8]: where `enters` is wrong

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> "Masks":
        reverse = bool(np.count_nonzero(rows[0]) > np.count_nonzero(rows[-1]))
        rows = [row.ravel() for row in (rows[::-1] if reverse else rows)]
        enters = np.full(rows[0].size, len(rows), np.min_scalar_type(len(rows)))
        for row in rows:
            enters -= row
        flips = np.array([np.packbits(row ^ (enters <= i)) for i, row in enumerate(rows)])
        return cls(enters, reverse, flips if flips.any() else None)

    def rows(self, stops: int) -> np.ndarray:
        found = self.enters <= np.arange(stops, dtype=self.enters.dtype)[:, None]
        if self.flips is not None:
            found ^= np.unpackbits(self.flips, axis=1, count=len(self.enters)).astype(bool)
        return found[::-1] if self.reverse else found


def stops_of(rule: Method) -> dict[float, Method]:
    """The rule at its knob's own value, at the usual ones, and between those where it is cheap."""
    now = rule.settings()[rule.knob]
    usual = sorted(x for x in rule.usual_values() if x < math.inf)
    # Each stop of a rule with state is a pass through the whole trace.
    between = 1 if rule.stateful else 8 if rule.shared_scan else 3
    if rule.knob == "delta" and between == 8 and not rule.values:
        usual = [tenths / 10 for tenths in range(151)]
    elif any(isinstance(x, float) for x in usual):
        inner = (np.linspace(a, b, between + 1)[1:-1] for a, b in pairwise(usual))
        usual += [float(f"{x:.4g}") for values in inner for x in values]
    found = {}
    for value in sorted({now, *usual}):
        with suppress(ValueError):  # the rule's other settings may forbid a usual value
            found[value] = rule if value == now else rule.replace(**{rule.knob: value})
    return found


def about(trace: Trace, layers: Sequence[int], steps: Sequence[int], lead: str) -> dict[str, Any]:
    """The trace's text, and what the menus offer of it."""
    labels = step_labels(trace)
    length = max(trace.positions[step] for step in steps) + 1
    return {
        "source": source_of(trace),
        "tokens": trace.tokens and trace.tokens[:length],
        "length": length,
        "layers": list(layers),
        "steps": [[step, labels[step]] for step in steps],
        "mappedSteps": mapped(steps),
        "lead": lead,
    }


def shape_of(trace: Trace, layer: int) -> dict[str, int]:
    """A layer's query heads, and how many of them share a KV head."""
    q, k = trace.layer(layer)[:2]
    return {"heads": q.shape[1], "group": q.shape[1] // len(k)}


def mapped(steps: Sequence[int]) -> list[int]:
    """The steps that the map and the mask use: all, or some evenly spread."""
    chosen = np.linspace(0, len(steps) - 1, min(len(steps), _MAPPED_STEPS))
    return [steps[i] for i in chosen.round().astype(int)]


def saved_view(
    trace: Trace,
    sources: Mapping[str, Scenes],
    state: Mapping[str, Any],
    layers: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> str:
    """HTML of the view with every scene of `layers` and `steps` in it, so that it needs no Python.

    `sources` are those of the "scene" and of any "rival". It opens at `state` if it can.
    """
    count = len(trace.positions)
    layers = check_integers("layers", trace.layers if layers is None else layers, 0)
    layers = sorted({check_choice("layers", layer, trace.layers) for layer in layers})
    steps = check_integers("steps", range(count) if steps is None else steps, -count, count - 1)
    steps = sorted({step % count for step in steps})
    shapes = {layer: shape_of(trace, layer) for layer in layers}
    kv_heads = [(n, i) for n, x in shapes.items() for i in range(x["heads"] // x["group"])]
    Random(0).shuffle(kv_heads)  # so that the first few tell the size of all
    places = [Place(layer, kv_head, step) for layer, kv_head in kv_heads for step in steps]
    facts = browser.pack(about(trace, layers, steps, state["lead"]))
    data: dict[str, Any] = {"about": facts, "scene": {}, "rival": {}, "overview": {}}
    size = len(facts)
    for role, source in sources.items():
        before = size
        for place, scene in source.at(places, rival=role == "rival", for_page=True):
            data[role][",".join(map(str, place))] = packed = browser.pack(scene)
            size += len(packed)
            expected = _IN_BASE64 * (before + (size - before) * len(places) / len(data[role]))
            # Heads differ, so the fewer are done, the further over the limit the estimate must be.
            heads_done = max(1, len(data[role]) / len(steps))
            if expected > LARGEST_PAGE * (1 + 1 / math.sqrt(heads_done)):
                raise _too_large(expected, len(layers), len(steps))
    for layer, kv_head in kv_heads:
        overview = sources["scene"].overview(layer, kv_head, mapped(steps))
        data["overview"][f"{layer},{kv_head}"] = browser.pack(overview)
    opening = {
        "layer": state["layer"] if state["layer"] in layers else layers[0],
        "step": state["step"] if state["step"] in steps else steps[-1],
    }
    data |= {"shapes": shapes, "state": dict(state) | opening}
    html = browser.fragment("view-page.js", data)
    if len(html) > LARGEST_PAGE:
        raise _too_large(len(html), len(layers), len(steps))
    return html


def _too_large(nbytes: float, layers: int, steps: int) -> ValueError:
    advice = "Choose fewer, as with save_html(path, layers=[...], steps=[-1])"
    if layers == steps == 1:
        advice = "Choose a rule with larger blocks, or a shorter trace"
    held = [f"{n} {x}" if n == 1 else f"{n} {x}s" for n, x in ((layers, "layer"), (steps, "step"))]
    return ValueError(
        f"a page with {' and '.join(held)} would take about {nbytes / 1e6:,.0f} MB, and the limit "
        f"is {LARGEST_PAGE / 1e6:g} MB. {advice}"
    )


class _Stop(NamedTuple):
    scan: Scan
    kept: np.ndarray  # bool [blocks]
    sampled: np.ndarray  # the part of that which counts more than once
    own: np.ndarray | None  # bool [G, blocks]
    pseudo_max: np.ndarray  # [G]
    threshold: np.ndarray  # [G]
    delta: np.ndarray  # [G]
    reads: Reads
    output: np.ndarray  # [G, D]


class _HeadResults:
    """What one KV head does at one step, at each of n stops, beside dense attention.

    Attributes:
        size: Tokens in a block. If the knob changes that, it is what all sizes are made of.
        kept, own, matters: The blocks that the group reads, that each query head wants (if known),
            and that it would be wrong of that head to skip.
        sure: The kept blocks that are no sample, or None if the rule samples nothing.
        ends: How many blocks at each end of the text every stop keeps.
        scores, scan_of: The different scans [scans, G, blocks], and which one each stop has.
        threshold, pseudo_max, error, mass: [n, G], with NaN where the rule has none.
        reads: Each field of `Reads` [n].
        failures: Why the rule failed, by stop. Such a stop has a neighbour's masks and no figures.
    """

    def __init__(self, runner: Runner, head: Head) -> None:
        rules = runner.rules
        self.failures: dict[int, str] = {}
        found = dict(_stops(runner, head, self.failures))
        if not found:
            raise ValueError(next(iter(self.failures.values())))
        choices = [
            found.get(i) or found[min(found, key=lambda j: abs(i - j))] for i in range(len(rules))
        ]
        self.size = math.gcd(*(x.scan.block_size for x in choices))
        self.tokens = len(head.k)
        kept = [self._spread(x.kept, x.scan) for x in choices]
        own = [self._spread(x.own, x.scan) for x in choices if x.own is not None]
        self.kept = Masks.of(kept)
        self.sure = None
        if any(x.sampled.any() for x in choices):
            self.sure = Masks.of([self._spread(x.kept & ~x.sampled, x.scan) for x in choices])
        self.own = Masks.of(own) if len(own) == len(kept) else None
        always = np.all(kept, axis=0)
        if np.isfinite(choices[0].threshold).all():  # it may keep more than the ends at every stop
            scan = choices[0].scan
            ends = rules[0]._scanning_rule._always_kept(head, rules[0]._scanning_rules_scan(scan))
            always &= self._spread(ends, scan)
        self.ends = [int(np.append(row, False).argmin()) for row in (always, always[::-1])]
        self._keep_scores(choices)
        self._compare(head, choices, kept)

    @property
    def nbytes(self) -> int:
        masks = self.kept, self.own, self.matters, self.sure
        flips = (x.flips for x in masks if x and x.flips is not None)
        return 2 * self.scores.nbytes + sum(x.nbytes for x in flips) + 4 * self.error.nbytes

    def _spread(self, by_block: np.ndarray, scan: Scan) -> np.ndarray:
        """From a scan's own blocks to those of `size` tokens."""
        if scan.block_size == self.size:
            return by_block
        blocks = -(-self.tokens // self.size)
        return by_block.repeat(scan.block_size // self.size, -1)[..., :blocks]

    def _keep_scores(self, choices: list[_Stop]) -> None:
        scans = [choices[0].scan]
        self.scan_of = []
        for x in choices:
            if x.scan is not scans[-1] and not np.array_equal(x.scan.scores, scans[-1].scores):
                scans.append(x.scan)
            self.scan_of.append(len(scans) - 1)
        with np.errstate(over="ignore"):
            self.scores = np.array([self._spread(x.scores, x) for x in scans], np.float32)

    def _compare(self, head: Head, choices: list[_Stop], kept: list[np.ndarray]) -> None:
        weights = head.weights
        exact = block_max(head.exact, self.size)
        self.threshold = np.array([x.threshold for x in choices])
        self.pseudo_max = np.array([x.pseudo_max for x in choices])
        self.error = relative_error(np.array([x.output for x in choices]), weights @ head.v)
        by_block = block_sum(weights, self.size)
        self.mass = np.array([1 - by_block @ ~row for row in kept])
        self.reads = dict(zip(Reads._fields, np.array([x.reads for x in choices]).T, strict=True))
        for figures in (self.error, self.mass, *self.reads.values()):
            figures[list(self.failures)] = np.nan
        best = exact.max(axis=1)
        matters = [exact >= (best - x.delta)[:, None] for x in choices]
        # Most blocks that matter are kept whenever they do. Leaving those out shortens a page.
        ever_wrong = np.zeros(exact.shape, bool)
        for mask, row in zip(matters, kept, strict=True):
            ever_wrong |= mask & ~row
        self.matters = Masks.of([np.logical_and(mask, ever_wrong, out=mask) for mask in matters])


def _stops(runner: Runner, head: Head, failures: dict[int, str]) -> Iterator[tuple[int, _Stop]]:
    """What each stop chose. Why any failed goes into `failures`."""
    for outcome, choices in runner.run(head, failures):
        scan = outcome.scan
        outputs = outcome.attended.output
        for choice, kept, output in zip(choices, outcome.kept, outputs, strict=True):
            shown = describe_choice(runner.rules[choice.setting], head, scan, choice)
            yield choice.setting, _Stop(scan, kept, choice.counts > 1, *shown, choice.reads, output)


def _scores(results: _HeadResults, head: Head, brief: bool) -> dict[str, Any]:
    """A scene's scores and weights, as whole numbers of a small unit, which compress well.

    Brief ones have a digit less, and those too low to matter at any stop are raised to a floor.
    """
    decimals, weight_unit = (1, 1e-4) if brief else (2, 1e-5)
    unit = 10.0**-decimals
    exact = block_max(head.exact, results.size)
    scores = results.scores
    threshold = _rounded(results.threshold.T, 13 if brief else 24)
    # Rounding the running sum keeps every span's weight right to one unit.
    weights = np.diff(np.rint(head.weights.cumsum(axis=1) / weight_unit), prepend=0)
    if brief:
        exact = np.maximum(exact, exact.max(axis=1, keepdims=True) - _FLOOR_NATS)
    packed: Any = _rounded(scores, 8 if brief else 24)
    if has_threshold := results.own is not None and bool(np.isfinite(threshold).all()):
        if brief:
            raised = np.maximum(scores, threshold.min(axis=1, keepdims=True) - 1)
            is_ever_read = results.kept.enters < threshold.shape[1]  # its weight needs its score
            scores = np.where(is_ever_read, scores, raised) if results.sure else raised
        # A score lies just above the threshold that first lets it in, so only the rest is sent.
        enters = results.own.enters.reshape(exact.shape).clip(max=threshold.shape[1] - 1)
        level = np.take_along_axis(np.floor(threshold.astype(float) / unit), enters, axis=1)
        packed = _counted(np.rint(scores / unit) - level, unit)
    return {
        "decimals": decimals,
        "unit": unit,
        "hasFloor": brief,
        "exact": _counted(np.rint(exact / unit), unit),
        "scores": packed,
        "weights": _counted(weights, weight_unit),
        "scanOf": results.scan_of,
        "own": results.own and results.own._asdict(),
        "sure": results.sure and results.sure._asdict(),
        "matters": results.matters._asdict(),
        "ends": results.ends,
        "threshold": threshold if has_threshold else None,
        "pseudoMax": _rounded(results.pseudo_max.T),
        "trueMax": exact.max(axis=1).tolist(),
    }


def _counted(counts: np.ndarray, unit: float) -> dict[str, Any]:
    """Whole numbers of a unit, in as few bytes as hold them."""
    least = counts.min()
    if not counts.max() < least + 2**32:  # too far apart, or not all finite
        return {"counts": counts.astype(np.float64), "least": 0, "unit": unit}
    kind = np.min_scalar_type(int(counts.max() - least))
    return {"counts": (counts - least).astype(kind), "least": float(least), "unit": unit}


def _rounded(x: np.ndarray, bits: int = 24) -> np.ndarray:
    """As float32 with so many significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**bits), exponent - bits).astype(np.float32)


def _summary(results: _HeadResults, longest: int) -> dict[str, np.ndarray]:
    """The map's figures [stops, G], and the mask's columns of which some, and most, is read.

    The masks are packed bits [2, stops, columns / 8], over a text of `longest` tokens.
    """
    reads = results.reads
    ones = np.ones_like(results.error)
    nbytes = reads["scan"] + reads["threshold"] + reads["kept"] + reads["tail"]
    edges = np.linspace(0, longest, _MASK_COLUMNS + 1)
    first = edges[:-1].astype(int)
    first = first[first < results.tokens] // results.size
    ends = np.ceil(edges[1 : len(first) + 1]).astype(int).clip(max=results.tokens)
    last = (ends - 1) // results.size
    masks = np.zeros((2, len(ones), _MASK_COLUMNS), bool)
    for i, kept in enumerate(results.kept.rows(len(ones))):
        blocks = np.flatnonzero(kept)
        count = np.searchsorted(blocks, last, "right") - np.searchsorted(blocks, first)
        masks[:, i, : len(first)] = count > 0, 2 * count >= last - first + 1
    return {
        "error": results.error,
        "mass": results.mass,
        "kept": (reads["attended"] / reads["tokens"])[:, None] * ones,
        "traffic": (nbytes / reads["dense"])[:, None] * ones,
        "masks": np.packbits(masks, axis=-1),
    }


def _unpacked(masks: np.ndarray) -> np.ndarray:
    return np.unpackbits(masks, axis=-1, count=_MASK_COLUMNS).astype(bool)

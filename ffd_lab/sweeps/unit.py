"""A sweep's unit of work: one family of points on one layer. It runs on any worker.

A rule with state must see a trace as a model would, so one task then gives all of its layers.
"""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import ffd_lab
from ffd_lab.methods import Head, Method
from ffd_lab.methods.declarations import Watch, check_shared_scan
from ffd_lab.methods.recorded import Recording, in_model_order
from ffd_lab.methods.running import checked_scan, checked_selection, choices_by_head, finish
from ffd_lab.sweeps.metrics import METRICS, Truth, own_tokens

FIGURES = (*METRICS, "error_p95", "error_max")
_NUMBERS_AT_ONCE = 1 << 23  # bounds the masks of all settings, however many there are


class Task(NamedTuple):
    recordings: list[Recording]  # what the rule sees
    methods: list[Method]
    layers: list[int]  # these three are what is reported
    heads: list[int]
    steps: list[int]
    by: list[str]


def run(task: Task) -> list[dict[str, Any]]:
    """For each layer, plain lists: "figures" [n, heads or 1, steps or 1, FIGURES], and n "failures"
    or Nones. There is a "complaint" too if the rule changed itself."""
    watches = [Watch(method) for method in task.methods]
    if task.methods[0].stateful:
        by_layer, failures = _measure_with_state(task.recordings, task.methods)
        steps = [task.recordings[0].steps.index(step) for step in task.steps]
        layers = [by_layer[layer][:, task.heads][:, :, steps] for layer in task.layers]
    else:
        found, failures = measure(task.recordings[0], task.methods, task.heads)
        layers = [found]
    complaint = next(filter(None, (watch.complaint() for watch in watches)), None)
    shared = {"failures": failures} | ({"complaint": complaint} if complaint else {})
    return [{"figures": _means(found, task.by).tolist(), **shared} for found in layers]


def measure(
    recording: Recording, methods: Sequence[Method], heads: list[int]
) -> tuple[np.ndarray, list[str | None]]:
    """METRICS [n, heads, steps, metrics] for n settings with no state, and why any failed."""
    q, k = recording.arrays[:2]
    group, failures = q.shape[1] // len(k), [None] * len(methods)
    found, first = _empty(recording, methods), True
    for index in sorted({head // group for head in heads}):
        for step, head in recording.heads(index):
            truth, into = Truth(head), found[:, index * group : (index + 1) * group, step]
            waiting = [i for i, failure in enumerate(failures) if failure is None]
            for chosen in [waiting] if methods[0].shared_scan else [[i] for i in waiting]:
                _measure_head(methods, chosen, head, truth, into, failures, check=first)
            first = False
    return found[:, heads], failures  # type: ignore[return-value]


def _measure_with_state(
    recordings: list[Recording], methods: Sequence[Method]
) -> tuple[dict[int, np.ndarray], list[Any]]:
    found = {recording.layer: _empty(recording, methods) for recording in recordings}
    failures, states = [None] * len(methods), [dict[Any, Any]() for _ in methods]
    for step, head in in_model_order(recordings):
        truth, group = Truth(head), len(head.q)
        into = found[head.layer][:, head.index * group : (head.index + 1) * group, step]
        for i, state in enumerate(states):
            if failures[i] is None:
                _measure_head(methods, [i], head._with_state(state), truth, into, failures)
    return found, failures


def _measure_head(
    methods: Sequence[Method],
    chosen: list[int],
    head: Head,
    truth: Truth,
    into: np.ndarray,
    failures: list[Any],
    check: bool = False,
) -> None:
    """The `chosen` settings share one scan. Their METRICS go `into` [n, G, metrics]."""
    if not chosen:
        return
    try:
        scan = checked_scan(scanner := methods[chosen[0]], head)
        if check:
            check_shared_scan([methods[i] for i in chosen], head)
        size = max(1, _NUMBERS_AT_ONCE // head.exact.size)
        for start in range(0, len(chosen), size):
            selections, own = {}, []
            for i in chosen[start : start + size]:
                try:
                    kept, nbytes = checked_selection(methods[i], head, scan)
                    choices = choices_by_head(methods[i], head, scan, kept)
                    own.append(own_tokens(choices, scan.block_size, head))
                    selections[i] = kept, nbytes
                except Exception as error:
                    failures[i] = describe(error, head)
            if selections:
                outcome = finish(scanner, head, scan, list(selections.values()))
                into[list(selections)] = truth.measure(scanner, outcome, np.array(own))
    except Exception as error:
        for i in chosen:
            failures[i] = describe(error, head)


def _empty(recording: Recording, methods: Sequence[Method]) -> np.ndarray:
    steps, heads, _ = recording.arrays.q.shape
    return np.full((len(methods), heads, steps, len(METRICS)), np.nan)


def _means(found: np.ndarray, by: Sequence[str]) -> np.ndarray:
    """METRICS [n, heads, steps, metrics] -> FIGURES, over the axes that are not in `by`."""
    axes = tuple(axis for axis, name in ((1, "head"), (2, "step")) if name not in by)
    known = ~np.isnan(found)
    with np.errstate(invalid="ignore"):  # a metric that a rule never has is NaN
        means = found.sum(axes, where=known, keepdims=True) / known.sum(axes, keepdims=True)
        error = found[..., METRICS.index("error"), None]
        tails = np.quantile(error, [0.95, 1], axis=axes or -1, keepdims=True, method="higher")
    return np.concatenate([means, *tails], axis=-1)


def describe(error: Exception, head: Head) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(ffd_lab.__path__[0])]
    where = f"in {theirs[0].name}, line {theirs[0].lineno}, " if theirs else ""
    cause = " ".join(str(error).split())
    return f"{type(error).__name__}: {cause} ({where}KV head {head.index}, {len(head.k)} tokens)"

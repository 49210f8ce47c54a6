"""One step of any rule on a trace, as the reference's `Explanation`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ffd_lab._checks import check_choice, check_integer
from ffd_lab.methods import recorded
from ffd_lab.methods.base import Method
from ffd_lab.methods.head import Head
from ffd_lab.methods.registry import MethodLike, get
from ffd_lab.methods.running import Choice, Outcome, Runner, describe_choice
from ffd_lab.reference.explain import Decision, Explanation, check_fits
from ffd_lab.traces import Trace

# Bytes for each number of the keys: a head's keys and values in float64, and the most that a
# built-in rule adds while it runs on that head.
_HEAD_BYTES = 16
_RULE_BYTES = 32


def explain(trace: Trace, method: MethodLike, layer: int, step: int) -> Explanation:
    """What `Trace.explain` gives for anything but a `Config`."""
    rule = get(method)
    if config := rule._as_config:
        return replace(trace.explain(config, layer, step), _sealed_shares=False)
    steps = len(trace.positions)
    layer = check_choice("layer", check_integer("layer", layer), trace.layers)
    step = check_integer("step", step, -steps, steps - 1) % steps
    q, k, _, _ = trace.layer(layer)
    check_fits((1, len(k), trace.positions[step] + 1, k.shape[2]), q.shape[1], _HEAD_BYTES)
    rule.warn_if_other(trace.info.get("model"))
    recorded.warn_if_steps_skip(trace, rule)
    recordings = recorded.needed_by(rule, trace, layer, [step])
    runner = Runner([rule], detailed=True)
    results = []
    for i, head in recorded.in_model_order(recordings):
        outcome, choice = _run(runner, head)
        if (head.layer, recordings[0].steps[i]) == (layer, step):
            results.append((head, outcome, choice))
    runner.warn_if_changed()
    return _explanation(rule, results)


def explain_head(rule: Method, head: Head) -> Explanation:
    """Of one KV head, under a rule with no state."""
    return _explanation(rule, [(head, *_run(Runner([rule], detailed=True), head))])


def _run(runner: Runner, head: Head) -> tuple[Outcome, Choice]:
    """Rules differ in what they keep of each head, so memory is checked again before the next."""
    check_fits((1, 1, *head.k.shape), len(head.q), _RULE_BYTES)
    return runner.run_one(head)


def _explanation(rule: Method, results: Sequence[tuple[Head, Outcome, Choice]]) -> Explanation:
    """From what the rule did with each KV head of a layer."""
    heads, outcomes, choices = zip(*results, strict=True)
    scans = [outcome.scan for outcome in outcomes]

    def by_query_head(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays)[None]

    described, chosen, layouts = [], [], []
    for head, scan, choice in zip(heads, scans, choices, strict=True):
        described.append(describe_choice(rule, head, scan, choice))
        wanted = described[-1].wanted
        chosen.append(np.tile(choice.counts > 0, (len(head.q), 1)) if wanted is None else wanted)
        layouts.append(rule._scanning_rule._memory_layout(head, rule._scanning_rules_scan(scan)))
    decision = Decision(
        block_size=scans[0].block_size,
        block_scores=by_query_head([scan.scores for scan in scans]),
        pseudo_max=by_query_head([x.pseudo_max for x in described]),
        threshold=by_query_head([x.threshold for x in described]),
        delta=by_query_head([x.delta for x in described]),
        chosen=by_query_head(chosen),
        counts=np.array([[choice.counts for choice in choices]], np.float64),
        output=by_query_head([outcome.attended.output[0] for outcome in outcomes]),
        reads=[choice.reads for choice in choices],
        bits=[bits for _, bits in layouts],
    )
    weights = [head.weights for head in heads]
    return Explanation(
        config=layouts[0][0],  # type: ignore[arg-type]
        _scores=None,
        _exact=np.array([[head.exact for head in heads]]),
        _weights=np.array([weights]),
        _values=np.empty(0),  # only the reference needs them
        _dense=np.array([[x @ head.v for x, head in zip(weights, heads, strict=True)]]),
        _of_rule=decision,
        _sealed_shares=False,
    )

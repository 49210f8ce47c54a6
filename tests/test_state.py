"""Rules that remember, in sweeps and explanations. test_rules_in_models.py has them in models."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product

import numpy as np
import pytest
from support import small_trace
from test_sweeps import assert_same

import ffd_lab as ffd
from ffd_lab import sweep
from ffd_lab.methods import Method, Scan, apply, combine, head_of
from ffd_lab.sweeps import measure


def consecutive(layers=3, positions=(296, 297, 298, 299)):
    trace = small_trace(layers=layers, steps=len(positions))
    q, k, v = ({n: trace.layer(n)[i] for n in trace.layers} for i in range(3))
    return ffd.traces.from_arrays(q, k, v, positions=positions)


def test_calls_come_as_in_a_model_with_one_state_for_each_text_and_setting():
    states = []

    @dataclass
    class Noting(Method):
        budget: float = 0.1
        stateful = True

        def scan(self, head):
            if not head.state:
                states.append(head.state)
            head.state.setdefault("calls", []).append((len(head.k), head.layer, head.index))
            return Scan(head.exact, 0)

        def select(self, head, scan):
            return np.ones(len(head.k), bool)

    shuffled = consecutive(positions=(298, 296, 299, 297))
    sweep({"a": consecutive(), "b": shuffled}, Noting, budget=[0.1, 0.2])
    assert states == [{"calls": list(product(range(297, 301), range(3), range(2)))}] * 4


def test_each_figure_follows_from_the_order_of_calls(user_rules):
    rows = sweep(consecutive(), user_rules["Rotating"], by=["head", "step"])
    calls, tokens = 6 * rows.step + 2 * rows.layer + rows["head"] // 2 + 1, 297 + rows.step
    kept = -(-tokens // (rows.period + calls % 5))
    np.testing.assert_allclose(rows.kept, kept / tokens)
    np.testing.assert_allclose(rows.traffic, (calls + 64 * kept) / (64 * tokens))


def test_a_part_of_a_sweep_and_an_explanation_give_the_figures_of_the_whole(user_rules):
    trace, rule, figures = consecutive(), user_rules["Sticky"](), ["kept", "traffic", "error"]
    whole = sweep(trace, rule, by=["head", "step"]).query("layer == 1 and step == 2")
    part = sweep(trace, rule, layers=[1], steps=[2], heads=[3])
    np.testing.assert_allclose(part[figures], whole[figures][-1:])
    np.testing.assert_allclose(trace.explain(rule, 1, 2).error[0], whole.error)
    forgetful = apply(rule, head_of(trace, 1, 1, 2)).kept[0]
    assert (forgetful != trace.explain(rule, 1, 2).kept[0, 1]).any()


def test_workers_give_the_same_table(user_rules, cluster):
    traces = {"a": consecutive(), "b": consecutive(2)}
    combined = combine(user_rules["MeanKey"], "top-delta", kv_bits=8, rest="sample")
    rules = [user_rules["Sticky"], "lean:2", combined, "quest+kv8:0.1"]
    expected = sweep(traces, rules, jobs=1)
    assert_same(sweep(traces, rules, jobs=2, progress=False), expected)
    assert_same(sweep(traces, rules, client=cluster, progress=False), expected)


def test_a_sweep_that_stopped_between_layers_resumes_from_the_first(
    user_rules, tmp_path, monkeypatch
):
    trace, rules, run = consecutive(), [user_rules["Rotating"], "lean:2"], measure.run
    expected = sweep(trace, rules)
    monkeypatch.setattr(
        measure, "run", lambda task: run(task) if task.methods[0].stateful else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        sweep(trace, rules, output=tmp_path / "a.csv")
    monkeypatch.setattr(measure, "run", run)
    partial = tmp_path / "a.csv.partial"
    partial.write_text("".join(partial.read_text().splitlines(keepends=True)[:3]))
    assert_same(sweep(trace, rules, output=tmp_path / "a.csv"), expected)


def test_steps_with_gaps_are_pointed_out(user_rules):
    for use in (sweep, lambda trace, rule: trace.explain(rule, 0)):
        with pytest.warns(UserWarning, match="not consecutive"):
            use(small_trace(), user_rules["Rotating"])


@pytest.mark.parametrize(
    "remember",
    [
        lambda rule: setattr(rule, "count", getattr(rule, "count", 0) + 1),
        lambda rule: rule.notes.append(1),
        lambda rule: rule.SHARED.append(len(rule.SHARED)),
        lambda rule: rule.rng.random(),
    ],
    ids=["attribute", "setting", "class", "generator"],
)
@pytest.mark.parametrize("where", ["sweep", "joblib", "apply", "explain"])
def test_a_rule_that_changes_itself_is_told(mean_key, remember, where):
    @dataclass
    class Sly(mean_key):
        notes: list = field(default_factory=list)
        SHARED = deque()  # noqa: RUF012

        def __post_init__(self):
            self.rng = np.random.default_rng(0)

        def select(self, head, scan):
            remember(self)
            return super().select(head, scan)

    use = {
        "sweep": lambda trace: sweep(trace, Sly()),
        "joblib": lambda trace: sweep(trace, Sly(), jobs=2, progress=False),
        "apply": lambda trace: apply(Sly(), head_of(trace, 0)),
        "explain": lambda trace: trace.explain(Sly(), 0),
    }[where]
    with pytest.warns(UserWarning, match=r"Sly changes its own attribute.*stateful = True"):
        use(small_trace())


@pytest.mark.filterwarnings("error")
def test_a_cached_property_is_no_memory_but_an_undeclared_state_is(mean_key):
    @dataclass
    class Cached(mean_key):
        @cached_property
        def weights(self):
            return np.ones(16)

        def scan(self, head):
            return super().scan(head)._replace(notes=self.weights)

    @dataclass
    class Undeclared(mean_key):
        def scan(self, head):
            head.state["seen"] = True
            return super().scan(head)

    assert sweep(small_trace(), Cached).error.notna().all()
    with pytest.raises(ValueError, match="takes stateful = True"):
        apply(Undeclared, head_of(small_trace(), 0))

"""Rules made of parts. test_bytes.py counts their bytes, and test_state.py has them on workers."""

import math
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from released_rules import EveryHook, OwnChoice, fitted
from support import ROOT, python, small_trace
from test_methods import head
from test_state import consecutive
from test_sweeps import assert_same

import ffd_lab as ffd
from ffd_lab import Config, methods, sweep
from ffd_lab.methods import Scan, apply, combine, head_of
from ffd_lab.methods.registry import full_name
from ffd_lab.sweeps.measure import FIGURES

TRACE = small_trace(700)
BEST = {"select": "top-delta", "kv_bits": 8, "rest": "sample"}


def figures(rule, **options):
    return sweep(TRACE, rule, **options)[["method", "variant", "value", *FIGURES]]


@pytest.mark.parametrize("name", methods.names(built_in=True))
def test_with_nothing_changed_it_is_the_rule(name):
    own = {x: combine(name).settings()[x] for x in BEST}
    assert_same(figures(combine(name), layers=1), figures(name, layers=1))
    assert methods.get(combine(name, **own)) == methods.get(name)


@pytest.mark.parametrize(
    ("combined", "same"),
    [
        (combine("lean", rest="drop"), "lean,compensate=false"),
        (combine("centered", rest="mean", kv_bits=8), "centered,compensate=true,value_bits=8"),
        (combine("sparq", rest="mean"), "sparq,mean_value=true"),
        (combine("sparq-tuned", rest="drop"), "sparq-tuned,mean_value=false"),
        (combine("oracle-top-k", "top-p"), "oracle-top-p"),
        (combine("oracle-top-delta", "top-k"), "oracle-top-k"),
    ],
    ids=str,
)
def test_a_part_is_the_one_that_the_built_in_rules_have(combined, same):
    names = ["kept", "traffic", "error", "lse_error", "mass_estimate", "own_kept", "cache_share"]
    assert_same(figures(combined)[names], figures(same)[names])


def test_top_delta_keeps_what_holds_its_share_of_the_weight_beside_the_sink():
    weights = np.array([20 * math.e**3, 1e-9, 1e-9, 1e-9, 40, 25, 9, 6])  # 100 with the discount
    rule = combine("oracle-top-k", "top-delta")
    for share, kept in [(0.3, [0, 4]), (0.1, [0, 4, 5]), (0.07, [0, 4, 5, 6])]:
        outcome = apply(rule.replace(delta=-math.log(share)), head([1], np.log(weights)))
        assert np.flatnonzero(outcome.kept[0]).tolist() == kept
    assert apply(rule.replace(delta=0), head([1], [0, 0, 0, 0, 1, 2, 1])).kept[0].argmax() == 5


def test_a_sample_follows_the_formula_and_has_no_bias():
    rng = np.random.default_rng(0)
    k, v = rng.normal(size=(2, 3300, 2))
    rule, misses, sizes = (
        combine("oracle-top-k", "top-delta", rest="sample").replace(delta=5),
        [],
        [],
    )
    for tokens in range(2000, 3300):
        on = head([[1, 0], [0, 1]], k[:tokens], v[:tokens])
        outcome = apply(rule, on)
        kept = outcome.kept[0]
        p = np.exp(on.exact - outcome.scan.pseudo_max[:, None] + 5).max(axis=0).clip(max=1)
        p[p.argmax()] = 1  # the best is kept, even below the threshold
        weights = np.exp(on.exact[:, kept]) / p[kept]
        np.testing.assert_allclose(outcome.attended.lse[0], np.log(weights.sum(axis=1)))
        np.testing.assert_allclose(
            outcome.attended.output[0] * weights.sum(axis=1)[:, None], weights @ on.v[kept]
        )
        assert kept[p == 1].all()
        misses.append(weights.sum(axis=1) / np.exp(on.exact).sum(axis=1) - 1)
        sizes.append(kept.sum() / p.sum())
    for found in (*np.transpose(misses), np.subtract(sizes, 1)):
        standard_error = found.std() / math.sqrt(len(found))
        assert abs(found.mean()) < 4 * standard_error < 0.01


@pytest.mark.parametrize("period", [2, 34, 89, 128])
def test_sampling_mends_a_broad_head_even_if_its_text_repeats(period):
    rng = np.random.default_rng(period)
    kinds = np.arange(32768) % period < period / 2
    k = 0.1 * rng.normal(size=(32768, 16)) + 0.25 * kinds[:, None]
    v = 0.1 * rng.normal(size=k.shape) + np.where(kinds, 1, -1)[:, None]
    on = head(np.ones(16), k, v)

    def error(rule):
        return np.linalg.norm(apply(rule, on).attended.output - on.weights @ v) / 4

    assert error("fast:8") < 0.02 < 0.2 < error(combine("fast:8", rest="mean"))


def test_a_selection_with_no_threshold_samples_at_most_as_many_again():
    on = head([1], np.random.default_rng(0).normal(size=20000) / 10)
    assert 1.7 * 2000 < apply(combine("oracle-top-k:0.1", rest="sample"), on).kept.sum() < 2 * 2000


def test_many_values_at_once_give_what_each_does_alone():
    for rule in (combine("pqcache", **BEST), combine("lean", rest="sample")):
        together = figures(rule, delta=[2, 4, 6], layers=0)
        for i, delta in enumerate([2, 4, 6]):
            assert_same(
                together[i : i + 1].reset_index(drop=True),
                figures(rule.replace(delta=delta), layers=0),
            )


def test_its_hooks_can_be_called_as_any_rules():
    rule, on = combine("pqcache", **BEST).replace(delta=3), head_of(TRACE, 0)
    outcome, scan = apply(rule, on), rule.scan(on)
    kept = rule.select(on, scan)
    assert rule.nbytes(on, scan, kept) == outcome.nbytes[0]
    np.testing.assert_allclose(rule.attend(on, scan, kept[None]).output, outcome.attended.output)


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        (combine("pqcache", **BEST), "pqcache+top-delta+kv8+sample:9"),
        (combine("pqcache,bits=4", "top-p"), "pqcache+top-p:0.95,bits=4"),
        (combine("pqcache:0.2", "top-k", kv_bits=8), "pqcache+kv8:0.2"),
        (combine("lean:6", "top-delta"), "lean+top-delta:6"),
        (combine("lean", "top-delta"), "lean+top-delta:9"),
        (combine(Config.fast(7, bits=1), kv_bits=16), "fast+kv16:7,bits=1"),
        (combine("kivi:3", "top-k", kv_bits=8), "kivi+top-k+kv8:0.1,bits=3"),
        (combine(combine("quest:0.3", kv_bits=8), rest="sample"), "quest+kv8+sample:0.3"),
    ],
    ids=str,
)
def test_its_name_gives_it_again(rule, name):
    assert full_name(rule) == name
    assert methods.get(name).settings() == rule.settings()
    assert pickle.loads(pickle.dumps(rule)) == rule


def test_parts_can_be_typed_in_any_order_or_as_settings():
    for text in (
        "pqcache+sample+kv8+top-delta",
        "pqcache:9,rest=sample,select=top-delta,kv_bits=8",
    ):
        assert full_name(methods.get(text)) == "pqcache+top-delta+kv8+sample:9"
    assert full_name(methods.get("lean+top-delta")) == "lean+top-delta:9"
    assert methods.get("fast+kv8+sample+top-delta").kernel_config == Config.fast()


def test_a_sweep_takes_the_usual_range_unless_a_value_is_given():
    rules = [
        combine("quest", kv_bits=8),
        combine("quest:0.2", rest="sample"),
        "quest+top-p",
        "sparq+kv8:0.1",
    ]
    sizes = sweep(TRACE, rules, layers=0).groupby("method", sort=False).size()
    assert sizes.to_dict() == {
        "quest+kv8": 14,
        "quest+sample": 1,
        "quest+top-p": 13,
        "sparq+kv8": 1,
    }


def test_a_grid_reaches_its_parts_and_its_scans_settings():
    grid = {"select": ["top-k", "top-delta"], "kv_bits": [16, 8], "bits": [4], "layers": 0}
    table = sweep(TRACE, [combine("pqcache"), "quest:0.1"], delta=[3], budget=[0.1], **grid)
    names = ["pqcache", "pqcache+kv8", "pqcache+top-delta", "pqcache+top-delta+kv8", "quest"]
    assert (table.method.tolist(), table.kv_bits[:4].tolist()) == (names, [16, 8, 16, 8])
    assert table.error[3] == sweep(TRACE, "pqcache+top-delta+kv8:3,bits=4", layers=0).error[0]
    table = sweep(TRACE, {"a": "lean:2", "b": "quest:0.1"}, rest=["drop", "sample"], layers=0)
    assert table.method.tolist() == ["a+drop", "a+sample", "b+drop", "b+sample"]


def test_users_rules_calibrations_and_rules_with_state_can_be_combined(user_rules, tmp_path):
    on, (calibration, *_) = head_of(TRACE, 0), fitted()
    for rule in (user_rules["MeanKey"](), OwnChoice(), calibration):
        plain, sampled = apply(rule, on).kept, apply(combine(rule, rest="sample"), on).kept
        assert (sampled >= plain).all() and sampled.sum() > plain.sum()
    outcome = apply(combine(EveryHook, "top-p"), on)
    assert outcome.nbytes[0] == EveryHook().nbytes(on, EveryHook().scan(on), outcome.kept[0])
    calibration.save(path := tmp_path / "a.json")
    assert sweep(TRACE, f"{path}+kv8", layers=0).method.tolist() == ["lean-calibrated+kv8"]
    rules = [user_rules["Rotating"](), combine(user_rules["Rotating"](), kv_bits=8)]
    kept = sweep(consecutive(), rules).groupby("method").kept.mean()
    assert kept["Rotating"] == kept["Rotating+kv8"]  # each asks it once, with a state of its own


@pytest.mark.parametrize(
    ("scan", "parts", "message"),
    [
        ("streaming", {"select": "top-delta"}, "does not score the tokens"),
        ("h2o", {"rest": "sample"}, "does not score the tokens"),
        ("tidal", {"rest": "mean"}, "does not score the tokens"),
        ("quest", {"rest": "mean"}, "upper bounds"),
        ("kivi", {"kv_bits": 8}, "skips nothing"),
        ("vattention", {"rest": "drop"}, "combine pqcache"),
        ("pqcache,recent=0.1", {"select": "top-p"}, "recent has no effect"),
        ("centered,compensate=true", {"rest": "sample"}, "compensate has no effect"),
        (fitted()[0], {"select": "top-k"}, "only a way to select"),
        (EveryHook, {"kv_bits": 8}, "its own attend"),
        ("quest", {"select": "topk"}, "select must be one of"),
        ("quest", {"kv_bits": 4}, "kv_bits must be one of"),
        ("quest", {"rest": "median"}, "rest must be one of"),
        ("quest+kv4", {}, "no part 'kv4'"),
        ("quest+kv8+kv16", {}, "kv_bits twice"),
        ("quest+top-p:2", {}, "p must be from"),
        ("quest+top-p,budget=0.1", {}, "no setting 'budget'"),
    ],
    ids=str,
)
def test_a_combination_that_makes_no_sense_is_refused(scan, parts, message):
    with pytest.raises(ValueError, match=message):
        combine(scan, **parts)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (lambda on: on.weights.sum(axis=0), "one row of scores"),
        (lambda on: np.where(on.exact > 0, np.inf, 0), "infinite scores"),
    ],
)
def test_scores_that_are_no_estimates_are_refused(mean_key, scores, message):
    rule = type("Odd", (mean_key,), {"scan": lambda _, on: Scan(scores(on), 10)})
    with pytest.raises(ValueError, match=message):
        apply(combine(rule, "top-delta"), head_of(TRACE, 0))


def test_a_setting_with_a_parts_name_stays_the_rules_own(mean_key):
    @dataclass
    class Resting(mean_key):
        rest: int = 1

    table = sweep(TRACE, [Resting(), "quest:0.1"], rest=[1, 2], layers=0)
    assert table.variant.tolist() == ["default", "rest=2", "default"]
    with pytest.raises(ValueError, match="rename it"):
        combine(Resting, kv_bits=8)


def test_it_is_explained_as_a_sweep_measures_it():
    rule = combine("pqcache", **BEST).replace(delta=3)
    step, rows = TRACE.explain(rule, 1, 0), sweep(TRACE, rule, layers=1, steps=0, by="head")
    np.testing.assert_allclose(step.error[0], rows.error)
    np.testing.assert_allclose(step.pseudo_max - step.threshold, 3)
    assert step.reads.traffic == pytest.approx(rows.traffic.mean())
    assert f"{rows.traffic[3]:.0%}" in ffd.figures.method(step, 3).axes[2].get_title()


@pytest.mark.parametrize("rule", ["oracle-top-delta", "blasst,block_size=4", "pqcache+top-delta"])
@pytest.mark.parametrize("delta", [2, 7])
def test_a_block_is_wrongly_skipped_within_the_rules_own_delta(rule, delta):
    step = TRACE.explain(methods.get(rule).replace(delta=delta), 0)
    matters = step.exact_block_scores >= step.true_max[..., None] - delta
    assert (step.wrongly_skipped == (matters & ~step.attended)).all()
    assert "pqcache" in rule or not step.wrongly_skipped.any()


@pytest.mark.slow
def test_on_the_command_line(mean_key, tmp_path):
    TRACE.save(trace := tmp_path / "t.safetensors")
    rules = ["--rules", ROOT / "tests/user_rules.py", "--methods", "MeanKey+top-delta+sample"]
    grid = ["--delta", "3", "--set", "kv_bits=16,8"]
    python("-m", "ffd_lab", "sweep", trace, *rules, *grid, "-o", tmp_path / "a.csv")
    expected = sweep(trace, combine(mean_key, **BEST), delta=3, kv_bits=[16, 8])
    assert_same(ffd.tables.read(tmp_path / "a.csv")[list(FIGURES)], expected[list(FIGURES)])


def test_a_knob_that_the_scan_or_the_count_needs_is_not_taken_away():
    @dataclass
    class Channels(methods.Method):
        budget: float = 0.5

        def scan(self, head):
            count = max(1, int(self.budget * head.k.shape[1]))
            return Scan(head.q[:, :count] @ head.k[:, :count].T, 2 * count * len(head.k))

        def select(self, head, scan):
            return methods.top(scan.scores.max(axis=0), self.budget)

    class Counted(Channels):
        def scan(self, head):
            return Scan(head.exact, 2 * head.k.size)

        def nbytes(self, head, scan, kept):
            return scan.nbytes + self.budget * 2 * head.v.size

    for rule in (Channels, Counted):
        with pytest.raises(ValueError, match="depends on budget"):
            apply(combine(rule, "top-k"), head_of(TRACE, 1))
    assert apply(combine(Channels, kv_bits=8), head_of(TRACE, 1)).kept.mean() == 0.5


def test_top_k_gives_quest_one_budget_for_the_group():
    found = figures([methods.get("quest:0.25"), combine("quest:0.25", "top-k")], layers=1)
    assert found.kept[1] == pytest.approx(0.25, abs=0.01) and found.kept[0] > 0.28


def test_a_scan_that_has_run_is_paid_even_if_an_earlier_one_is_used():
    @dataclass
    class Peeks(methods.FFD):
        delta: float = 3
        stateful = True

        def scan(self, head):
            fresh = super().scan(head)
            return self.reuse(head, head.state.setdefault("first", fresh))

    one = head_of(TRACE, 1)
    assert apply(Peeks(), one).nbytes[0] >= apply("centered:3", one).nbytes[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (combine("quest", "top-p").replace(p=0.95), "quest+top-p:0.95"),
        (combine("quest:0.1", kv_bits=8), combine("quest:0.1", kv_bits=8, rest="drop")),
    ],
)
def test_a_combination_resumes_however_it_is_spelled(first, second, tmp_path):
    tables = [sweep(TRACE, x, layers=1, output=tmp_path / "a.csv") for x in (first, second)]
    assert tables[0].sweep[0] == tables[1].sweep[0]


def test_a_grid_of_parts_applies_to_named_settings_of_an_evaluation():
    from ffd_lab.evals.runner import expand

    found = expand({"quest:0.2": "quest:0.2"}, {"kv_bits": [8, 16]})
    assert list(found) == ["quest+kv8:0.2", "quest:0.2"]
    assert list(expand({"mine": combine("quest", "top-p")}, {})) == ["mine"]


def test_a_helper_that_a_hook_imports_is_part_of_the_rule(tmp_path, monkeypatch):
    @dataclass
    class Imports(methods.Method):
        budget: float = 0.5

        def scan(self, head):
            from my_costs import cost

            return Scan(head.exact, cost(head.layer))

        def select(self, head, scan):
            return methods.top(scan.scores.max(axis=0), self.budget)

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_costs.py").write_text("def cost(layer): return 10")
    sweep(TRACE, Imports(), output=tmp_path / "a.csv")
    for edited in TRACE.layers:
        code = f"def cost(layer): return 10 + 5000 * (layer == {edited})"
        exec(code, vars(sys.modules["my_costs"]))
        with pytest.raises(ValueError, match="another"):
            sweep(TRACE, Imports(), output=tmp_path / "a.csv")
    del sys.modules["my_costs"]

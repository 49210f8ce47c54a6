"""Reading tables: fronts, levels, intervals and replicates, mostly on tables made by hand."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import small_trace

import ffd_lab as ffd
from ffd_lab import sweep
from ffd_lab.methods import Method, Scan, top
from ffd_lab.sweeps import error_at, pareto, summary, traffic_at

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def made_up(**curves):
    """Points (traffic, error) for each variant, whose first letter is its method."""
    rows = [
        {"method": name[0], "variant": name, "value": i + 1, "traffic": x, "error": y}
        for name, points in curves.items()
        for i, (x, y) in enumerate(points)
    ]
    return pd.DataFrame(rows).assign(samples=1, failure=None, kept=lambda x: x.traffic)


def power_laws(factors):
    """For each method and text, error = factor / traffic."""
    traffics = [0.01, 0.1, 1]
    return pd.concat(
        made_up(**{name: [(x, factor / x) for x in traffics]}).assign(trace=f"text {i}")
        for name, each in factors.items()
        for i, factor in enumerate(each)
    )


def t_interval(samples):
    return stats.t.interval(0.95, len(samples) - 1, np.mean(samples), stats.sem(samples))


def test_fronts_by_hand():
    table = made_up(
        a1=[(0.1, 0.4), (0.4, 0.1), (0.5, 0.2)], a2=[(0.3, 0.3), (0.9, 0)], b=[(0.35, 0.05)]
    )
    assert pareto(table).traffic.tolist() == [0.1, 0.3, 0.4, 0.9, 0.35]
    assert pareto(table, by=[]).traffic.tolist() == [0.1, 0.3, 0.35, 0.9]
    with pytest.warns(UserWarning, match="grid is too narrow to read off b at 0.03"):
        found = traffic_at(table, [0.2, 0.03, 0.5])
    assert set(found.attrs["bounds"]) == {("a", 0.5), ("b", 0.2), ("b", 0.5)}
    np.testing.assert_allclose(found.loc["a"], [0.2, 0.84, 0.1])
    np.testing.assert_allclose(found.loc["b"], [0.35, np.nan, 0.35])
    np.testing.assert_allclose(error_at(table[:5], [0.2, 0.84]).loc["a"], [0.2, 0.03])


@pytest.mark.parametrize("seed", range(10))
def test_error_at_is_the_inverse_of_traffic_at(seed):
    rng = np.random.default_rng(seed)
    curves = {
        name: np.c_[np.sort([0.01, *rng.random(4), 1]), np.sort([1, *rng.random(4), 0])[::-1]]
        for name in ("a1", "a2")
    }
    table, levels = (
        made_up(**curves).assign(score=lambda x: 1 - x.error),
        rng.uniform(0.01, 0.99, 5),
    )
    np.testing.assert_allclose(error_at(table, traffic_at(table, levels).iloc[0]).iloc[0], levels)
    scores = table.drop(columns="error")
    np.testing.assert_allclose(
        traffic_at(scores, 1 - levels, error="score"), traffic_at(table, levels)
    )


def test_an_empty_cell_says_what_fell_short(example):
    rules = {"wide": "released", "short": "centered:2", "ended": "twilight,candidates=0.05"}
    table = sweep(example, rules, layers=[18], steps=[3, 4])
    with pytest.warns(UserWarning, match="read off short at 0.002:"):
        found = traffic_at(table, 0.002)
    causes = {"wide": "rule", "short": "grid", "ended": "rule"}
    assert found.attrs["empty"] == {(name, 0.002): cause for name, cause in causes.items()}
    assert "| wide | never |\n| short | off grid |" in ffd.tables.to_markdown(found)
    table = sweep(example, ["blasst", "streaming:0.5"], layers=[18], steps=[3])
    with pytest.warns(UserWarning, match="streaming at 0.2:"):
        assert list(error_at(table, 0.2).attrs["empty"].values()) == ["rule", "grid"]


def test_the_last_point_of_a_short_grid_is_marked_as_a_bound(example):
    table = sweep(example, {"short": "lean:5", "whole": "lean"}, layers=[18], steps=[3])
    with pytest.warns(UserWarning, match="read off short at 0.95:"):
        found = error_at(table, 0.95)
    assert found.attrs["bounds"] == {("short", 0.95): "≤"}
    assert f"| short | ≤ {table.error[0]:.3f} |" in ffd.tables.to_markdown(found)
    with pytest.warns(UserWarning, match="read off short at 5:"):
        difference = traffic_at(table, 5, against="whole").loc["short", 5]
    assert difference == table.traffic[0] - table.traffic.min()


def test_a_sweep_may_call_a_rule_dense():
    assert pareto(sweep(small_trace(), {"dense": "streaming:1"})).traffic.tolist() == [1]


def test_scores_that_tie_prove_no_equality():
    scores = {"dense": [1] * 6, "same": [1] * 6, "worse": [0, 0, 0, 0, 0, 1]}
    rows = [
        {"setting": name, "sample": i, "score": x}
        for name, xs in scores.items()
        for i, x in enumerate(xs)
    ]
    table = pd.DataFrame(rows).assign(task="t", traffic=1.0, counting="all")
    _, same, worse = summary(table, against="dense").itertuples()
    assert (1 - same.score_difference_high) ** 6 == pytest.approx(0.05)
    assert (same.score_low**6, same.score_high) == pytest.approx((0.05, 1))
    assert (worse.score_low, worse.score_difference_low) == (0, -1)


def test_a_means_interval_and_a_paired_difference_are_students():
    a, b = np.array([0.5, 0.7, 0.6, 0.9]), np.array([0.51, 0.72, 0.61, 0.93])
    table = power_laws({"a": a, "b": b}).query("value == 3")
    table = table.assign(variant="default", max_gap=table.error)
    first, second = summary(table, interval=["max_gap", "error"], against="a:3").itertuples()
    assert (first.max_gap_low, first.max_gap_high) == pytest.approx(t_interval(a))
    assert (second.error_difference_low, second.error_difference_high) == pytest.approx(
        t_interval(b - a)
    )
    assert second.error_low < first.error < second.error - second.error_difference_low
    assert (first.error_difference, first.resampled) == (0, "4 texts")


def test_intervals_of_levels_by_hand():
    a, b = np.array([1, 2, 4]) / 1e3, np.array([1.5, 2.6, 4.4]) / 1e3
    table = power_laws({"a": a, "b": b})
    for read_off in (traffic_at, error_at):  # either is the mean factor over the level
        found = read_off(table, 0.05, against="a")
        assert list(found) == [0.05, "0.05_low", "0.05_high", "resampled"]
        np.testing.assert_allclose(
            list(found.loc["b"][:3]), np.array([(b - a).mean(), *t_interval(b - a)]) / 0.05
        )
        whole, low, high, _ = read_off(table, 0.05, interval=True).loc["a"]
        assert (whole, low * high) == pytest.approx((a.mean() / 0.05, whole**2))


def test_intervals_cover_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    factors = {chr(0x4E00 + i): rng.lognormal(np.log(2e-3), 0.3, 3) for i in range(300)}
    found = traffic_at(power_laws(factors), 0.05, interval=True)
    truth = 2e-3 * np.exp(0.3**2 / 2) / 0.05
    covered = ((found["0.05_low"] < truth) & (truth < found["0.05_high"])).mean()
    assert 0.91 < covered < 0.99


def test_steps_are_resampled_where_there_is_one_text_and_it_says_so(example):
    table = sweep(example, "quest:0.1", layers=[2, 18], by="step")
    row = summary(table, interval="mass").iloc[0]
    assert row.resampled == "8 steps"
    assert (row.mass_low, row.mass_high) == pytest.approx(
        t_interval(table.groupby("step").mass.mean())
    )
    with pytest.raises(ValueError, match='by="step"'):
        summary(sweep(example, "quest:0.1", layers=2), interval=True)
    with pytest.raises(ValueError, match=r"one point, such as 'quest:0\.1'"):
        summary(table, against="lean")


@pytest.mark.parametrize("name", ["seed", "draw"])
def test_replicates_are_averaged_and_not_chosen_among(name):
    members = {
        "__annotations__": {"budget": float, name: int, "first": int},
        **{"budget": 0.1, name: 0, "first": 0},
        "scan": lambda rule, h: Scan(
            np.random.default_rng(getattr(rule, name)).random(len(h.k)), 0
        ),
        "select": lambda rule, h, scan: top(scan.scores[0], rule.budget, first=rule.first),
    }
    rule = dataclass(
        type("Drawn", (Method,), members | ({"replicates": name} if name != "seed" else {}))
    )
    table = sweep(small_trace(steps=1), [rule, "streaming"], first=[0, 1], **{name: range(4)})
    points = summary(table).query("method == 'Drawn'")
    assert set(points.variant) == {"default", "first=1"}
    assert ("replicates" in table) == (name != "seed")  # so a table stored before is averaged too
    means = table.groupby(["first", "budget"]).error.mean()
    np.testing.assert_allclose(points.error, means)
    by_seed = traffic_at(table.query("first == 0"), 0.5, by=name)
    averaged = traffic_at(table.query("first == 0"), 0.5).iloc[0, 0]
    assert by_seed.min().item() < 0.9 * averaged
    pd.testing.assert_frame_equal(traffic_at(summary(table)), traffic_at(table))


def test_it_warns_when_the_tail_decides():
    def with_tail(share, rival):
        ours = made_up(f=[(0.1 + share, 0.1), (0.2 + share, 0.01), (1, 0)])
        ours = ours.assign(tail_traffic=share, usual_tail_traffic=0.03)
        return pd.concat([ours, made_up(r=[(rival, 0.1), (rival + 0.1, 0.01), (1, 0)])])

    for use in (
        partial(traffic_at, errors=0.1),
        ffd.figures.error_traffic,
        partial(error_at, traffics=0.19),
    ):
        for share in (0.004, 0.056):
            with pytest.warns(UserWarning, match="the tail decides between f and r"):
                use(with_tail(share, 0.13))
            use(with_tail(share, 0.07))  # the rival wins with any tail
        use(with_tail(0.03, 0.13))  # half a page is what a long text sees on average


def test_the_winner_on_real_attention_changes_with_the_tail_and_is_warned_of(example):
    gaps = []
    for tail in (124, 6):  # the same queries, with tokens taken out of the middle
        tokens, layers = (
            np.r_[: 3896 + tail, 4093:4293],
            {n: example.layer(n) for n in example.layers},
        )
        k, v = ({n: x[i][:, tokens] for n, x in layers.items()} for i in (1, 2))
        trace = ffd.traces.from_arrays({n: x.q[-4:] for n, x in layers.items()}, k, v)
        with pytest.warns(UserWarning, match="between lean and sparq-tuned"):
            found = traffic_at(sweep(trace, ["lean", "sparq-tuned"], progress=False), 0.067)
        gaps.append(found.diff().iloc[1, 0])
    assert gaps[0] < 0 < gaps[1]


def test_rows_with_keys_charged_twice_are_not_mixed_with_new_ones():
    new = sweep(small_trace(), ["blasst", "quest"])
    old = new.drop(columns="tail_traffic").assign(method=lambda x: "old " + x.method)
    old.loc[old.method == "old blasst", "traffic"] = 0.5 + old.kept
    with pytest.warns(UserWarning, match="old blasst with keys.*left out"):
        assert set(summary(pd.concat([new, old])).method) == {"blasst", "quest", "old quest"}
    with pytest.warns(UserWarning, match="do not compare with newer"):
        assert len(summary(old)) == len(summary(new))

"""Evaluations over a grid, and their tables in the functions that sweeps' tables go to."""

import json
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import ROOT
from tiny_models import prompt, tiny, torch

import ffd_lab as ffd
from ffd_lab import Config, evals
from ffd_lab.evals.runner import expand
from ffd_lab.hf import enable, models
from ffd_lab.sweeps import error_at, summary, traffic_at

LEAN = "lean,page_size=16"


def texts(count=3, steps=16):
    made = [prompt(100 + steps, seed=i)[0].tolist() for i in range(count)]
    return [evals.Sample(f"text {i}", 0, ids[:100], ids[100:]) for i, ids in enumerate(made)]


@pytest.fixture(scope="module")
def rows():
    model, prefills = tiny("llama"), Counter()
    model.register_forward_pre_hook(
        lambda _, a, k: prefills.update([k["input_ids"].shape[1]]), with_kwargs=True
    )
    grid = {"delta": [0, 2, 4, 9], "budget": [0.1, 0.4, 0.8, 1]}
    table = evals.run(model, None, texts(), [LEAN, "streaming"], progress=False, **grid)
    assert prefills[99] == 3  # one for each text, whatever the grid
    return table


def test_a_grid_gives_the_rows_that_single_settings_do(rows):
    first = rows[rows.task == "text 0"]
    assert first.setting.tolist()[:3] == ["dense", "lean:0,page_size=16", "lean:2,page_size=16"]
    assert first.method.tolist() == ["dense", *["lean"] * 4, *["streaming"] * 4]
    assert first.value.tolist()[1:] == [0, 2, 4, 9, 0.1, 0.4, 0.8, 1]
    named = {"Ours": Config.lean(2, page_size=16), "streaming:0.4": "streaming:0.4", "q": "quest"}
    alone = evals.run(tiny("llama"), None, texts(1), named, progress=False)
    assert alone[["setting", "method", "value"]].to_numpy().tolist()[1:] == [
        ["Ours", "Ours", 2],
        ["streaming:0.4", "streaming", 0.4],
        ["q", "q", 0.1],
    ]
    np.testing.assert_allclose(
        alone[["kl", "traffic"]][1:3], first[["kl", "traffic"]].iloc[[2, 6]], 1e-5
    )
    own = {"lean, tuned": LEAN, "lean:a": LEAN, LEAN: LEAN}
    assert list(expand(own, {"delta": [2]})) == [
        f"{x}:2,page_size=16" for x in ("lean, tuned", "lean:a", "lean")
    ]
    with pytest.raises(ValueError, match="no method here has the setting 'budgets'"):
        evals.run(tiny("llama"), None, texts(1), named, budgets=[0.1])


def test_rows_their_summary_and_its_file_give_the_same_comparison(rows, tmp_path):
    ffd.tables.write(evals.summary(rows), tmp_path / "a.csv")
    point = rows[rows.setting == "streaming:0.4"]
    for table in (rows, evals.summary(rows), ffd.tables.read(tmp_path / "a.csv")):
        found = traffic_at(table, point.kl.mean(), error="kl", interval=True)
        assert found.loc["streaming"].iloc[0] == pytest.approx(point.traffic.mean())
        assert (list(found.index), found.resampled.iloc[0]) == (["lean", "streaming"], "3 texts")
        found = error_at(table, point.kept.mean(), error="kl", cost="kept")
        assert found.loc["streaming"].item() == pytest.approx(point.kl.mean())
        row = summary(table, against="dense").set_index("setting").loc["streaming:0.4"]
        reach = stats.t.ppf(0.975, 2) * stats.sem(point.kl)
        assert row.kl_difference_high == pytest.approx(point.kl.mean() + reach)
        assert row.perplexity == pytest.approx(stats.gmean(point.perplexity), rel=1e-4)
    with pytest.raises(ValueError, match="error must be one of 'kl'"):
        traffic_at(rows)


@pytest.mark.parametrize("error", ["kl", "perplexity", "token_perplexity", "top1"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_figure_with_bands_is_one_call(rows, error, count):
    rows = rows[rows.task < f"text {count}"]
    ax = ffd.figures.error_traffic(rows, error=error).axes[0]
    front = ffd.sweeps.pareto(rows, error=error).query("method == 'lean'")
    np.testing.assert_allclose(ax.lines[0].get_xydata(), front[["traffic", error]])
    assert ax.texts[0].get_text() == f"95% bands over {'3 texts' if count > 1 else '16 steps'}"
    assert ("dense" in ax.get_legend_handles_labels()[1]) == (error != "kl")
    from_summary = ffd.figures.error_traffic(evals.summary(rows), error="kl").axes[0]
    assert len(from_summary.collections) == 2


@torch.no_grad()
def test_the_interval_of_kl_comes_from_each_steps_own(rows):
    model, (sample,), log_probs = tiny("llama"), texts(1), []
    for rule in ("streaming:1", "streaming:0.4"):
        cache = models.feed(model, torch.tensor([sample.prompt[:-1]]), None)[1]
        with enable(model, rule):
            fed = [sample.prompt[-1], *sample.continuation[:-1]]
            logits = [models.feed(model, torch.tensor([[x]]), cache)[0] for x in fed]
        log_probs.append(torch.cat(logits).double().log_softmax(-1).numpy())
    kl = stats.entropy(*np.exp(log_probs), axis=1)
    row = evals.summary(rows).query("task == 'text 0' and setting == 'streaming:0.4'").iloc[0]
    assert (row.kl, row.resampled) == (pytest.approx(kl.mean(), rel=1e-3), "16 steps")
    reach = stats.t.ppf(0.975, 15) * stats.sem(kl) / kl.mean()  # on the logarithm, to first order
    assert np.log([row.kl_high / row.kl, row.kl / row.kl_low]) == pytest.approx(reach, rel=0.1)


def test_rows_from_a_csv_give_what_the_rows_themselves_do(rows, tmp_path):
    ffd.tables.write(rows, tmp_path / "a.csv")
    back = ffd.tables.read(tmp_path / "a.csv")
    figures = ["kl", "token_perplexity", "traffic"]
    for summarize in (evals.summary, summary):
        np.testing.assert_allclose(summarize(back)[figures], summarize(rows)[figures], rtol=1e-12)
    ours, theirs = (ffd.figures.drift(x).axes[0].lines[0].get_xydata() for x in (back, rows))
    np.testing.assert_allclose(ours, theirs)
    for use in (evals.summary, summary, ffd.figures.drift):
        with pytest.raises(ValueError, match="the column losses is damaged"):
            use(back.assign(losses=back.losses.str[:20]))


def test_drift_has_bands_for_a_few_curves_or_when_asked(rows):
    def bands(table, **options):
        return len(ffd.figures.drift(table, **options).axes[0].collections)

    few = rows[rows.setting.isin(["streaming:0.1", "streaming:0.4"])]
    assert (bands(few), bands(few, bands=False)) == (2, 0)
    assert (bands(rows), bands(rows, bands=True)) == (0, 8)


@pytest.fixture
def questions():
    """Four questions of one task and two of another. Three of the six are answered rightly."""
    return pd.DataFrame(
        {"task": task, "sample": i, "setting": setting, "traffic": traffic, "score": score}
        for task, scores in {"single": [1, 1, 1, 0], "multikey": [0, 0]}.items()
        for i, score in enumerate(scores)
        for setting, traffic in (("dense", 1), ("a:1", 0.1))
    ).assign(counting="all")


@pytest.mark.parametrize("by", [(), "task", "sample", "trace"])
def test_a_summary_of_a_summary_weighs_each_question_alike(questions, by, tmp_path):
    ffd.tables.write(summary(questions, by), tmp_path / "a.csv")
    for table in (summary(questions, by), ffd.tables.read(tmp_path / "a.csv")):
        found = summary(table)
        assert (found.score.tolist(), found.samples.tolist()) == ([0.5, 0.5], [6, 6])


def test_an_interval_over_questions_does_not_claim_as_many_texts(questions):
    by_task = evals.summary(questions)
    assert set(by_task.resampled) == {"4 questions", "2 questions"}
    assert set(summary(questions, interval=True).resampled) == {"6 questions"}
    for table in (by_task, summary(questions, "task")):
        assert set(summary(table, interval=True).resampled) == {"2 tasks"}
    ax = ffd.figures.curves(questions, "score").axes[0]
    assert ax.texts[0].get_text() == "95% bands over 6 questions"


@pytest.mark.parametrize(("spread", "fits"), [(2, True), (100, False)])
def test_a_logarithmic_axis_makes_room_for_bands_unless_they_would_flatten_it(spread, fits):
    table = uneven_texts(by_step=False).query("setting != 'dense'")
    table["kl"] *= np.repeat([1 / spread, 1, spread], 2)
    ax = ffd.figures.curves(table, "kl").axes[0]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    points = ax.lines[0].get_ydata()
    low, high = ax.get_ylim()
    assert band.max() > 2 * points.max()
    assert (low < band.min() and band.max() < high) == fits
    assert points.min() / 21 < low < points.min() and points.max() < high < points.max() * 21


# Each text's losses under dense attention. Under "a:1" each is 1 more, and under "a:2" 0.5 more.
LOSSES = {("book", 0): [1, 1, 1, 1, 1, 1], ("book", 1): [4, 6], ("code", 0): [2, 3, 3, 4]}
# (6 + 10 + 12) nats over 12 tokens. By text it would be (1 + 5 + 3) / 3.
BY_TOKEN = np.exp(28 / 12 + np.array([0, 1, 0.5]))


def uneven_texts(losses=LOSSES, by_step=True):
    rows = []
    for (task, sample), dense in losses.items():
        for setting, added, traffic in (("dense", 0, 1), ("a:1", 1, 0.1), ("a:2", 0.5, 0.4)):
            own = [x + added for x in dense]
            row = {"task": task, "sample": sample, "setting": setting, "traffic": traffic}
            row |= {"perplexity": math.exp(np.mean(own)), "losses": own, "kl": added, "top1": 1}
            rows.append(row | ({"by_step": {"kl": [added] * len(own)}} if by_step else {}))
    return pd.DataFrame(rows).assign(counting="all")


def forms_of(rows, folder):
    """The same results as rows, as summaries, as summaries of those, and from a file."""
    by_task = evals.summary(rows)
    ffd.tables.write(by_task, folder / "a.csv")
    summaries = [by_task, summary(rows, "task"), summary(by_task, "task"), summary(rows, "trace")]
    wholes = [summary(rows), summary(summary(by_task))]
    return [rows, *summaries, *wholes, ffd.tables.read(folder / "a.csv")]


@pytest.mark.parametrize("by_step", [True, False])
def test_token_perplexity_by_hand_in_every_form(by_step, tmp_path):
    rows = uneven_texts(by_step=by_step)
    book = evals.summary(rows).iloc[0]
    assert (book.token_perplexity, book.perplexity) == pytest.approx((math.exp(16 / 8),) * 2)
    assert summary(rows, "task").perplexity[0] == pytest.approx(math.exp((1 + 5) / 2))
    assert summary(rows).perplexity[0] == pytest.approx(math.exp((1 + 5 + 3) / 3))
    for table in forms_of(rows, tmp_path):
        found = summary(table)
        np.testing.assert_allclose(found.token_perplexity, BY_TOKEN, rtol=1e-12)
        assert found.scored_tokens.tolist() == [12] * 3
        level = error_at(table, 0.2, error="token_perplexity").iloc[0, 0]
        assert level == pytest.approx(math.exp(28 / 12 + 0.75))
        front = ffd.figures.error_traffic(table, error="token_perplexity").axes[0]
        np.testing.assert_allclose(front.lines[0].get_ydata(), BY_TOKEN[1:])
        np.testing.assert_allclose(front.lines[1].get_ydata(), BY_TOKEN[0])
        across = ffd.figures.curves(table, "kl", "token_perplexity").axes[0]
        np.testing.assert_allclose(across.lines[0].get_xdata(), BY_TOKEN[:0:-1])


@pytest.mark.parametrize("seed", range(3))
def test_token_perplexity_is_the_same_to_the_last_digit(seed, tmp_path):
    rng = np.random.default_rng(seed)
    losses = {(f"t{i % 3}", i): rng.exponential(3, rng.integers(1, 300)) for i in range(7)}
    rows = uneven_texts({key: x.round(5) for key, x in losses.items()})
    by_task = evals.summary(rows).token_perplexity.tolist()
    assert summary(rows, "task").token_perplexity.tolist() == by_task
    assert len({tuple(summary(x).token_perplexity) for x in forms_of(rows, tmp_path)}) == 1


def test_the_interval_of_token_perplexity_leaves_out_whole_texts():
    without_each = np.array([22 / 6, 18 / 10, 16 / 8])
    reach = stats.t.ppf(0.975, 2) * math.sqrt(2 * without_each.var())
    for table in (uneven_texts(), summary(uneven_texts(), "trace")):
        dense, worse, _ = summary(table, against="dense").itertuples()
        ends = dense.token_perplexity_low, dense.token_perplexity_high
        assert ends == pytest.approx(np.exp([28 / 12 - reach, 28 / 12 + reach]))
        assert worse.token_perplexity_difference == pytest.approx(BY_TOKEN[1] - BY_TOKEN[0])


def test_token_perplexity_is_given_only_where_each_texts_length_is_known():
    rows, added = uneven_texts(), ["token_perplexity", "scored_tokens"]
    by_token = evals.summary(rows).drop(columns=added[0])
    np.testing.assert_allclose(summary(by_token).token_perplexity, BY_TOKEN)
    by_text = summary(by_token, "task").drop(columns=added)
    assert "token_perplexity" not in summary(by_text)
    mixed = pd.concat([by_text[:3], summary(rows, "task")[3:]])
    assert summary(mixed).token_perplexity.isna().all()
    questions = rows[:3][["sample", "setting", "traffic", "counting"]].assign(task="q", score=1.0)
    np.testing.assert_allclose(summary(pd.concat([rows, questions])).token_perplexity, BY_TOKEN)


def test_task_scores_against_traffic():
    cells = {"dense": (1, 0.9), "a:1": (0.1, 0.2), "a:2": (0.2, 0.8), "a:3": (0.5, 0.7)}
    table = pd.DataFrame(
        {"task": "t", "sample": i, "setting": name, "score": float(i < 10 * score), "traffic": x}
        for name, (x, score) in cells.items()
        for i in range(10)
    ).assign(kept=0.1, counting="all")
    for form in (table, evals.summary(table)):
        assert ffd.sweeps.pareto(form, error="score").setting.tolist() == ["a:1", "a:2"]
        assert traffic_at(form, 0.6, error="score").iloc[0, 0] == pytest.approx(0.2 / 2**0.5)
        assert ffd.figures.error_traffic(form, error="score").axes[0].collections


@pytest.mark.parametrize("version", [1, 2])
def test_stored_results_resume_and_are_never_mixed_silently(tmp_path, recwarn, version):
    """Each file holds text 0 of these settings, as its release wrote it."""
    model, path = tiny("llama"), tmp_path / "a.jsonl"
    settings = {"config": Config.lean(0, page_size=16), "lean:1": f"{LEAN},delta=1", "q": "quest"}
    new = evals.run(model, None, texts(2, 2), settings, output=path, progress=False)
    weights = json.loads(path.read_text().split("\n")[0])["weights"]
    header, line = (ROOT / f"tests/data/results_v{version}_text.jsonl").read_text().splitlines()
    path.write_text(f"{json.dumps(json.loads(header) | {'weights': weights})}\n{line}\n")
    stored = evals.load(path)
    assert stored[["method", "value"]][1:].to_numpy().tolist() == [
        ["config", 0],
        ["lean", 1],
        ["q", 0.1],
    ]
    table = evals.run(model, None, texts(2, 2), settings, output=path, progress=False)
    pd.testing.assert_frame_equal(evals.load(path), table)
    np.testing.assert_array_equal(table.traffic, [*stored.traffic, *new.traffic[4:]])
    if version == 2:
        assert evals.summary(table).traffic.notna().all()
        assert not recwarn
        return
    with pytest.warns(UserWarning, match="config, lean:1 without the tail. They are left empty"):
        assert evals.summary(table).traffic.isna().tolist() == [0, 1, 1, 0] + [0] * 4
    with pytest.warns(UserWarning) as caught:
        assert summary(table).set_index("method").traffic["lean"] == pytest.approx(new.traffic[6])
    assert "Those rows are left out" in str(caught[0].message)
    with pytest.warns(UserWarning, match="do not compare with newer"):
        assert evals.summary(stored).traffic.tolist() == stored.traffic.tolist()

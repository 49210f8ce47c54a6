"""The paper's analyses, against figures worked out from the reference."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from support import small_trace

from ffd_lab import Config, traces
from ffd_lab.figures import paper
from ffd_lab.methods import block_max

TRACE = small_trace(700, steps=2)


def steps_of(config):
    return [TRACE.explain(config, layer, step) for layer in (0, 1) for step in (0, 1)]


@pytest.mark.parametrize("name", [x for x in paper.__all__ if x.startswith(("figure", "theorem"))])
def test_each_figure_draws_any_trace(name, tmp_path):
    figure = getattr(paper, name)(TRACE, style="neurips")
    figure.savefig(tmp_path / "figure.pdf")
    assert all(len(ax.lines) >= 2 for ax in figure.axes)
    with pytest.raises(ValueError, match="two pages"):
        getattr(paper, name)(small_trace(200))


def test_the_findings():
    found, steps = paper.findings(TRACE).set_index("measure").here, steps_of(Config.released())
    sparsity = 1 - np.mean([x.reads.kept_fraction for x in steps])
    assert found["sparsity at δ = 5"] == pytest.approx(sparsity)
    exact = [x.exact_scores[0] for x in steps]
    ends = [np.c_[x[:, :128], x[:, x.shape[1] // 128 * 128 - 128 :]].max(axis=1) for x in exact]
    gaps = np.concatenate([x.max(axis=1) for x in exact]) - np.concatenate(ends)
    assert found["exact pseudo-max within 0.01"] == np.mean(gaps < 0.01)
    own = [
        (128 * x.chosen[0].sum(axis=1) + x.reads.in_tail / 2) / x.weights.shape[2] for x in steps
    ]
    assert found["kept by a head, mean"] == pytest.approx(np.mean(own))


def test_ranks_by_token_and_by_block():
    ranks, steps = paper._rank_correlations(TRACE).loc[0], steps_of(Config.paper())[:2]
    exact = [row for x in steps for row in x.exact_scores[0]]
    scan = [row for x in steps for row in np.c_[x.scan_scores[0], x.exact_scores[0, :, 640:]]]
    for unit, size in (("tokens", 1), ("blocks", 16)):
        pairs = [[block_max(x, size) for x in pair] for pair in zip(scan, exact, strict=True)]
        assert ranks[unit, "paper"] == pytest.approx(np.mean([spearmanr(*x)[0] for x in pairs]))


def test_the_scans_errors_are_counted_and_lie_within_the_theorems_bound():
    table, steps = paper._scan_error_shares(TRACE), steps_of(Config.paper())[1::2]
    errors = np.abs([x.scan_scores - x.exact_scores[..., :640] for x in steps])
    assert 0 < table.measured[1.0] == pytest.approx(np.mean(errors >= 1))
    assert (table.measured <= table["the theorem's bound"]).all()


def test_table_6_finds_the_flat_heads_that_were_planted():
    """Of 20 heads, two have two best scores that nearly tie, and two others have little spread."""
    scores = np.random.default_rng(0).normal(0, 1, (20, 512))
    scores[:, 0] = 20 + np.arange(20)
    scores[:2, 200] = scores[:2, 0] - [0.1, 0.2]
    scores[2:4] *= 0.1
    k = np.zeros((20, 512, 16), np.float32)
    k[..., 0] = scores
    q = np.tile(np.eye(16, dtype=np.float32)[0], (1, 20, 1))
    table = paper.table_6(traces.from_arrays(q, k, np.ones_like(k), scale=1), "oracle-top-delta:5")
    assert table.share.to_dict() == {"regular": 16 / 20, "flat": 4 / 20}
    # Within 5 nats of the best: one token of a regular head, two of a tie, and all of a faint head.
    assert table.own_kept.tolist() == pytest.approx([1 / 512, (2 + 2 + 512 + 512) / 4 / 512])


def test_the_tables():
    four, step = paper.table_4(TRACE).loc[4], steps_of(Config.released(bits=4))
    assert 1 / four.modelled_speedup == pytest.approx(np.mean([x.reads.traffic for x in step]))
    kept = paper.ablation(TRACE).kept
    assert kept["2 bits", "top-k"] == pytest.approx(kept["2 bits", "top-δ"], abs=0.06)
    assert paper.table_3(TRACE).index.tolist() == ["top-δ", "top-k", "top-p"]
    scores = np.log([0.1, 0.5, 0.15, 0.25])
    for kept in (
        paper._top_delta(scores, -0.7, 1),
        paper._top_k(scores, 2),
        paper._top_p(scores, 0.7),
    ):
        assert kept.tolist() == [False, True, False, True]
    with pytest.raises(ValueError, match="one setting"):
        paper.table_5(TRACE, "lean")


def test_figure_6_names_the_scan_by_block_and_by_token():
    labels = paper.figure_6(TRACE).axes[1].get_legend_handles_labels()[1]
    assert {"paper: by block", "paper: by token"} <= set(labels)

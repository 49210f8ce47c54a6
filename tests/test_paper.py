"""The paper's analyses, against figures worked out from the reference."""

import numpy as np
import pytest
from support import small_trace

from ffd_lab import Config
from ffd_lab.figures import paper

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


def test_the_scans_errors_are_counted_and_lie_within_the_theorems_bound():
    table, steps = paper.measures.noise(TRACE), steps_of(Config.paper())[1::2]
    errors = np.abs([x.scan_scores - x.exact_scores[..., :640] for x in steps])
    assert 0 < table.measured[1.0] == pytest.approx(np.mean(errors >= 1))
    assert (table.measured <= table["the theorem's bound"]).all()


def test_the_tables():
    assert paper.table_6(TRACE).share.sum() == pytest.approx(1)
    four, step = paper.table_4(TRACE).loc[4], steps_of(Config.released(bits=4))
    assert 1 / four.modelled_speedup == pytest.approx(np.mean([x.reads.traffic for x in step]))
    kept = paper.ablation(TRACE).kept
    assert kept["2 bits", "top-k"] == pytest.approx(kept["2 bits", "top-δ"], abs=0.06)
    assert paper.table_3(TRACE).index.tolist() == ["top-δ", "top-k", "top-p"]
    scores, choose = np.log([0.1, 0.5, 0.15, 0.25]), paper.tables
    for kept in (
        choose._top_delta(scores, -0.7, 1),
        choose._top_k(scores, 2),
        choose._top_p(scores, 0.7),
    ):
        assert kept.tolist() == [False, True, False, True]
    with pytest.raises(ValueError, match="one setting"):
        paper.table_5(TRACE, "lean")

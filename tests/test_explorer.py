import numpy as np
import pytest
from matplotlib.figure import Figure
from support import peaked

import ffd_lab as ffd
from ffd_lab import Config


def drawn(ax):
    return {line.get_label(): line for line in ax.lines}


def test_the_picture_shows_the_explanation(example):
    step, ax = example.explain(Config.centered(), 18, 2), Figure().subplots()
    ffd.plots.block_scores(ax, step, 7)
    lines = drawn(ax)
    assert lines["threshold"].get_ydata()[0] == step.pseudo_max[0, 7] - 5
    np.testing.assert_array_equal(lines["exact score"].get_ydata(), step.exact_block_scores[0, 7])
    blocks = {
        name[6:]: (line.get_xdata() // 16).tolist()
        for name, line in lines.items()
        if "scan" in name
    }
    assert (
        sorted(blocks["kept"] + blocks["kept anyway"])
        == np.flatnonzero(step.attended[0, 7]).tolist()
    )
    assert blocks["wrongly skipped"] == np.flatnonzero(step.wrongly_skipped[0, 7]).tolist() != []
    assert sum(map(len, blocks.values())) == step.kept.shape[-1]


def test_a_needle_survives_binning():
    q, k, v = peaked(30000, dim=16)
    k[:, :, 12345] += 9 * q[0, 0]
    ax = Figure().subplots()
    ffd.plots.block_scores(ax, ffd.reference.explain(q, k, v, Config.centered(block_size=1)), 0)
    x, y = drawn(ax)["exact score"].get_data()
    assert len(x) <= 800
    assert x[y.argmax()] == 12345.5


def test_each_control_redraws(example):
    explorer, other = ffd.widgets.explore(example), ffd.widgets.explore(example)
    pictures = {bytes(explorer._image.value)}
    for name, value in {
        "layer": 10,
        "head": 4,
        "step": 1,
        "preset": "released",
        "delta": 7,
    }.items():
        getattr(explorer, name).value = value
        pictures.add(bytes(explorer._image.value))
    assert len(pictures) == 6
    expected = example.explain(Config.released(7), 10, 1)
    np.testing.assert_array_equal(explorer.explanation.kept, expected.kept)
    for number in (f"{1 - expected.skipped_mass.mean():.1%}", f"{expected.error[0, 4]:.3f}"):
        assert number in explorer._numbers.value
    assert other.explanation.config == Config.centered(5)


@pytest.mark.parametrize("tokens", [1, 128, 200])
def test_short_traces_with_hostile_text(tokens):
    q, k, v = peaked(tokens)
    trace = ffd.traces.from_arrays(q, k[0], v[0], tokens=["<img>$x$"] * tokens)
    shown = ffd.widgets.explore(trace)._blocks.value
    assert "&lt;img&gt;" in shown
    assert "<img>" not in shown
    assert "$x$" not in shown


def test_a_fault_shows_in_the_widget(example, tmp_path):
    example.save(path := tmp_path / "t")
    explorer = ffd.widgets.explore(ffd.traces.load(path))
    path.unlink()
    explorer.layer.value = 2
    assert "moved or deleted" in explorer._message.value


@pytest.mark.parametrize(
    "bad", [{"layer": 3}, {"head": 9}, {"step": 8}, {"preset": "x"}, {"delta": -1}]
)
def test_bad_starting_points(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ffd.widgets.explore(**bad)

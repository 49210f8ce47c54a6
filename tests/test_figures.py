"""Plots, figures and exported tables."""

import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from support import ROOT, peaked, python, small_trace

import ffd_lab as ffd
from ffd_lab import Config, figures
from ffd_lab.figures.build import FIGURES, build
from ffd_lab.plots.style import method_style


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


def test_the_command_gives_the_same_bytes_twice_and_the_committed_tables(tmp_path):
    python("-m", "ffd_lab", "figures", tmp_path / "a", "--svg")
    settings = {"text.usetex": True, "font.size": 30, "savefig.bbox": "tight", "pdf.fonttype": 3}
    with matplotlib.rc_context(settings):
        before = dict(matplotlib.rcParams.copy().items())
        paths = list(build(tmp_path / "b", formats=["pdf", "png", "svg"]))
        assert dict(matplotlib.rcParams.copy().items()) == before
    assert len(paths) == 3 * len(FIGURES) + 6
    manual = (ROOT / "figures/README.md").read_text("utf-8")
    for path in paths:
        assert path.read_bytes() == (tmp_path / "a" / path.name).read_bytes(), path.name
        assert path.stem in manual
        if path.suffix in (".md", ".tex"):
            assert path.read_bytes() == (ROOT / "figures" / path.name).read_bytes()
        elif path.suffix != ".svg":
            assert (ROOT / "figures" / path.name).exists()


@pytest.mark.parametrize(
    ("style", "column", "page"),
    [
        ("icml", 3.25, 6.75),
        ("neurips", 5.5, 5.5),
        ("iclr", 5.5, 5.5),
        ("acl", 3.03, 6.3),
        ("slides", 6, 12),
    ],
)
def test_exact_widths_and_embedded_fonts(style, column, page, tmp_path):
    for draw, inches in ((figures.ruler, column), (figures.speed, page)):
        draw(style=style).savefig(tmp_path / "a.pdf")
        pdf = (tmp_path / "a.pdf").read_bytes()
        assert float(re.search(rb"MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(72 * inches)
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf


def test_a_users_own_results_under_any_name(tmp_path):
    name = r"$\nosuch$ 50%"
    table = ffd.sweep(small_trace(), {name: "centered", "quest": "quest"}, by="head")
    for figure in (
        figures.error_traffic(table),
        figures.ablations(table),
        figures.pseudo_max_gap(table),
        figures.kept_by_head(table.query("method == 'quest' and budget == 0.1")),
    ):
        figure.savefig(tmp_path / "a.png")
    line = drawn(figures.error_traffic(table).axes[0])["quest"]
    front = ffd.sweeps.pareto(table).query("method == 'quest' and error > 1e-9")
    np.testing.assert_array_equal(line.get_xydata(), front[["traffic", "error"]])
    with pytest.raises(ValueError, match="must hold one point"):
        figures.kept_by_head(table)
    with pytest.raises(ValueError, match="summary"):
        figures.ruler(table)


def test_each_method_has_its_own_look():
    looks = [tuple(method_style(name).values()) for name in [*ffd.methods.names(), "dense", "Mine"]]
    assert len(set(looks)) == len(looks)
    assert method_style("centered:7") == method_style("centered")


def test_tables_as_latex_and_markdown():
    table = pd.DataFrame(
        {"a_b": ["5% & $x$", "[1]|<b>\n\\"], "n": [1.0, 2], "δ": [0.12345, np.nan]}
    )
    assert ffd.tables.to_latex(table).split("\n") == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r"a\_b & n & $\delta$ \\",
        r"\midrule",
        r"5\% \& \$x\$ & 1 & 0.123 \\",
        r"{[}1]\textbar{}\textless{}b\textgreater{} \textbackslash{} & 2 & -- \\",
        r"\bottomrule",
        r"\end{tabular}",
        "",
    ]
    assert ffd.tables.to_markdown(table.set_index("a_b"), digits=1).split("\n") == [
        "| a_b | n | δ |",
        "| --- | ---: | ---: |",
        r"| 5% \& \$x\$ | 1 | 0.1 |",
        r"| \[1\]\|\<b\> \\ | 2 | – |",
        "",
    ]


def test_renamed_methods_stay_apart_and_in_the_legend():
    table = ffd.sweep(
        small_trace(), dict.fromkeys(["_a", "b", "c", "d", "e"], "quest") | {"lean": "lean"}
    )
    lines, labels = (
        figures.error_traffic(table, labels={"lean": "Ours"}).axes[0].get_legend_handles_labels()
    )
    assert len({line.get_color() for line in lines}) == len(labels) == 6
    assert lines[labels.index("Ours")].get_color() == method_style("lean")["color"]

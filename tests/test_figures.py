"""Plots, figures and exported tables."""

import re
import warnings
from io import BytesIO
from itertools import cycle

import matplotlib
import numpy as np
import pandas as pd
import pytest
from fontTools.ttLib import TTFont
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager
from support import ROOT, peaked, python, small_trace

import ffd_lab as ffd
from ffd_lab import Config, figures
from ffd_lab.figures import styles
from ffd_lab.figures.build import FIGURES, build
from ffd_lab.plots.equal_error import ablation_labels
from ffd_lab.plots.style import distance, method_style, styles_of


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


@pytest.mark.slow
def test_the_command_gives_the_same_bytes_twice_and_the_committed_tables(tmp_path):
    python("-m", "ffd_lab", "figures", tmp_path / "a", "--svg")
    settings = {"text.usetex": True, "font.size": 30, "savefig.bbox": "tight", "pdf.fonttype": 3}
    with matplotlib.rc_context(settings):
        before = dict(matplotlib.rcParams.copy().items())
        again = list(build(tmp_path / "b", formats=[]))  # the tables
        for draw, kind in zip(FIGURES, cycle(["pdf", "png", "svg"])):
            again.append(tmp_path / "b" / f"{draw.__name__}.{kind}")
            draw().savefig(again[-1])
        assert dict(matplotlib.rcParams.copy().items()) == before
    for path in again:
        assert path.read_bytes() == (tmp_path / "a" / path.name).read_bytes(), path.name
    paths = list((tmp_path / "a").iterdir())
    assert len(paths) == 3 * len(FIGURES) + 14
    manual = (ROOT / "figures/README.md").read_text("utf-8")
    for path in paths:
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
    variants = styles_of([f"fast: bits={n}" for n in range(20)]).values()
    assert len({(x["marker"], x["linestyle"]) for x in variants}) == 20
    assert method_style("centered:7") == method_style("centered")


@pytest.mark.parametrize("lines", [True, False])
@pytest.mark.parametrize("seed", range(10))
def test_no_two_curves_differ_by_colour_alone(seed, lines):
    names = [*ffd.methods.names(), *"abcdefgh", *(f"fast: bits={n}" for n in range(9))]
    looks = styles_of(list(np.random.default_rng(seed).choice(names, 20, replace=False)), lines)
    in_grey = {
        (x["marker"], x["markerfacecolor"] == "white", lines and x["linestyle"])
        for x in looks.values()
    }
    assert len(in_grey) == 20


def test_the_variants_of_one_rule_have_colours_of_their_own():
    assert len({x["color"] for x in styles_of([f"fast: bits={n}" for n in range(9)]).values()}) == 9


@pytest.mark.parametrize("width", ["column", "page"])
@pytest.mark.parametrize("count", [8, 9, 13, 18])
def test_no_panel_stands_alone(count, width):
    table = figures.results("comparison_8k")
    table = table[table.method.isin(table.method.unique()[:count])]
    _, *small = axes = figures.error_traffic(table, width=width).axes
    assert sum(len(ax.get_legend_handles_labels()[1]) for ax in axes) == count
    for rows, columns in {ax.get_gridspec().get_geometry() for ax in small}:
        assert columns > 1
        assert len(small) == rows * columns


@pytest.mark.parametrize("base", [*ffd.methods.names(built_in=True), "Mine"])
def test_a_combined_rule_can_be_told_from_its_base(base):
    names = [base, *(base + x for x in ("+top-k", "+top-delta+kv8", "+top-delta+kv8+sample"))]
    together = list(styles_of(names).values())
    assert len({x["color"] for x in together}) == len(names)
    for first, *others in (together, [method_style(name) for name in names]):
        assert all(distance(x["color"], [first["color"]]) > 0.1 for x in others)
        assert base == "Mine" or all(x["linestyle"] != first["linestyle"] for x in others)


def test_a_combined_rule_changes_colour_only_if_another_curve_has_nearly_that():
    name = "pqcache+top-delta+kv8+sample"
    own = method_style(name)["color"]
    for other in ffd.methods.names():
        has_changed = styles_of([other, name])[name]["color"] != own
        assert has_changed == (distance(own, [method_style(other)["color"]]) < 0.1)


@pytest.mark.parametrize("draw", ["error_traffic", "curves", "ablations", "traffic_by"])
def test_a_mistyped_key_of_labels_is_named_once(draw):
    table = ffd.sweep(small_trace(), "lean", delta=[0, 3, 9])
    with pytest.warns(UserWarning, match="labels renames 'laen', but the table has 'lean'") as said:
        getattr(figures, draw)(table, labels={"laen": "Ours", "lean": "Ours"})
    assert sum("labels" in str(x.message) for x in said) == 1


def test_names_in_other_scripts_are_drawn_in_an_installed_font(tmp_path, monkeypatch):
    font = TTFont(findfont("DejaVu Sans Mono"))  # made into one with a Chinese and a Thai letter
    for codes in font["cmap"].tables:
        if codes.isUnicode():
            codes.cmap |= {ord("灯"): "A", ord("ร"): "B"}
    for record in font["name"].names:
        record.string = "Mine"
    font.save(tmp_path / "mine.ttf")
    monkeypatch.setattr(fontManager, "ttflist", list(fontManager.ttflist))
    monkeypatch.setattr(styles, "_family_with", styles._family_with.__wrapped__)
    fontManager.addfont(tmp_path / "mine.ttf")
    table = ffd.sweep(small_trace(), {"灯 ร كلمة שלום": "lean"})
    for figure in (figures.curves(table), figures.ablations(table)):
        with warnings.catch_warnings(action="error"):  # of a glyph that is missing
            figure.savefig(BytesIO(), format="png")
            figure.savefig(BytesIO(), format="pdf")


def test_long_names_with_no_spaces_are_wrapped_by_width_and_keep_their_vowels():
    chinese, thai = ablation_labels([("灯" * 30, "default"), ("ก" + "ที่" * 60, "default")])
    assert list(map(len, chinese.split("\n"))) == [12, 12, 6]
    assert [line[0] for line in thai.split("\n")] == ["ก", "ท", "ท"]


def test_only_one_panel_says_what_the_bands_are():
    table = ffd.sweep({"a": small_trace(), "b": small_trace(seed=1)}, "lean", delta=[1, 3])
    with figures.canvas(columns=2) as (_, axes):
        for ax in axes:
            ffd.plots.curves(ax, table)
    assert [(len(ax.collections), len(ax.texts)) for ax in axes] == [(1, 1), (1, 0)]


def test_a_combined_rule_keeps_its_whole_name(tmp_path):
    name = "pqcache+top-delta+kv8+sample"
    table = ffd.sweep(small_trace(), {"quest": "quest", name: "centered"})
    assert figures.error_traffic(table).axes[0].get_legend_handles_labels()[1] == ["quest", name]
    tick = figures.ablations(table).axes[0].get_yticklabels()[1].get_text()
    assert tick == "pqcache+top-delta+kv8\n+sample"
    ffd.tables.write(table, tmp_path / "a.csv")
    front = ffd.sweeps.pareto(ffd.tables.read(tmp_path / "a.csv"))[["method", "traffic"]]
    assert f"| {name} |" in ffd.tables.to_markdown(front)
    assert f"{name} &" in ffd.tables.to_latex(front)


def test_pictures_of_each_tokens_scan_score_refuse_a_rule_that_has_none():
    step = small_trace().explain("quest", 0)
    with pytest.raises(ValueError, match="only a preset"):
        ffd.plots.scan_against_exact(Figure().subplots(), step, 0)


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


def test_a_crowded_figure_has_seven_curves_and_small_panels_for_the_rest():
    large, *small = (ax.get_legend_handles_labels()[1] for ax in figures.error_traffic().axes)
    assert len(large) == 7
    assert max(map(len, small)) <= 5
    assert sorted(sum(small, large)) == sorted(set(figures.results("comparison_8k").method))
    chosen = figures.error_traffic(main=["lean", "twilight"], width="column").axes[0]
    assert chosen.get_legend_handles_labels()[1] == ["lean", "twilight"]


@pytest.mark.parametrize(
    ("x", "column"), [("layer", "layer"), ("length", "context_length"), ("kept", None)]
)
def test_any_figure_against_any_column_with_its_band(x, column):
    texts = {name: small_trace(900, steps=5, seed=i) for i, name in enumerate("abc")}
    table = ffd.sweep(texts, "lean", delta=[1, 3] if x == "kept" else 2, by="step")
    ax = figures.curves(table, "mass", x).axes[0]
    rows = ffd.sweeps.summary(table, column or (), interval="mass").sort_values(column or x)
    assert len(rows) == 2
    np.testing.assert_allclose(ax.lines[0].get_xydata(), rows[[column or x, "mass"]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert set(band) == {*rows.mass_low, *rows.mass_high}
    assert ax.texts[0].get_text() == "95% bands over 3 texts"
    assert not figures.curves(table, "mass", x, bands=False).axes[0].collections


@pytest.mark.parametrize("seed", range(20))
def test_a_users_rules_stand_apart_from_those_beside_them(seed):
    rng = np.random.default_rng(seed)
    names = [
        f"Rule{seed}",
        *map(str, rng.choice(ffd.methods.names(), 4, replace=False)),
        f"{seed}b",
    ]
    colours = [style["color"] for style in styles_of(names).values()]
    assert distance(colours[0], colours[1:]) > 0.1
    assert distance(colours[-1], colours[:-1]) > 0.1
    assert distance("black", ["white"]) == pytest.approx(0.5, abs=1e-3)


def test_a_canvas_looks_like_the_built_in_figures():
    with figures.canvas() as (_, ax):
        (line,) = ax.plot([0, 1], label="mine")
        assert not ax.legend().get_frame_on()
    built_in = figures.pseudo_max_gap().axes[0]
    for side in ax.spines:
        assert ax.spines[side].get_visible() == built_in.spines[side].get_visible()
    assert line.get_color() == method_style("centered")["color"]


def test_a_rule_with_no_threshold_is_drawn_at_its_exact_scores(example):
    step = example.explain("quest:0.1", 18, 2)
    ax, own = figures.block_scores(step, 7).axes
    x, y = drawn(ax)["kept"].get_data()
    np.testing.assert_array_equal(y, step.exact_block_scores[0, 7, (x // 16).astype(int)])
    np.testing.assert_array_equal(own.lines[0].get_ydata(), step.scan_block_scores[0, 7])
    assert "threshold" not in drawn(ax)
    assert figures.kept_by_head("streaming:0.25").axes[0].images[0].get_array().shape == (9, 4)


def test_tables_for_a_paper():
    columns = {
        0.05: [0.1234, 0.1231, 0.5],
        "0.05_low": [0.1, 0.12, np.nan],
        "0.05_high": [0.13, 0.2, np.nan],
    }
    table = pd.DataFrame(columns, pd.Index(["a_1", "**b**", "c"], name="method")).rename_axis(
        columns="kl"
    )
    options = {
        "plus_minus": True,
        "best": "min",
        "headers": {"method": "Rule #"},
        "caption": "5% $x$\n# y",
    }
    assert ffd.tables.to_latex(table, label="tab:a", **options).split("\n") == [
        r"\begin{table}",
        r"\centering",
        r"\caption{5\% \$x\$ \# y}",
        r"\label{tab:a}",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"Rule \# & At KL from dense 0.05 \\",
        r"\midrule",
        r"a\_1 & \textbf{0.123} $\pm$ 0.023 \\",
        r"{*}{*}b{*}{*} & \textbf{0.123} $\pm$ 0.077 \\",
        r"c & 0.500 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
        "",
    ]
    lines = ffd.tables.to_markdown(table, digits=4, **options).split("\n")
    assert lines[0] == r"**Table:** 5% \$x\$ # y"
    assert lines[4:6] == ["| a_1 | 0.1234 ± 0.0234 |", r"| \*\*b\*\* | **0.1231** ± 0.0769 |"]
    lopsided = pd.DataFrame({"kl": [0.1], "kl_low": [0.03], "kl_high": [0.3]})
    assert "| 0.10 (0.03 to 0.30) |" in ffd.tables.to_markdown(lopsided, digits=2, plus_minus=True)
    perfect = pd.DataFrame({"score": [1.0], "score_low": [0.37], "score_high": [1.0]})
    assert "| 1.00 (0.37 to 1.00) |" in ffd.tables.to_markdown(perfect, digits=2, plus_minus=True)
    for bad, message in [
        ({"best": "least"}, "best must be one of"),
        ({"best": {"kl": "min"}}, "a column in best"),
        ({"caption": "c", "label": "a}b"}, "label takes"),
    ]:
        with pytest.raises(ValueError, match=message):
            ffd.tables.to_latex(table, **bad)

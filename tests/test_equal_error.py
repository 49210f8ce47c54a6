"""What is read off at one error: the winning setting, and pictures by variant, layer and pair."""

import numpy as np
import pandas as pd
import pytest
from support import small_trace

import ffd_lab as ffd
from ffd_lab import figures
from ffd_lab.sweeps import best, summary, traffic_at

pytestmark = pytest.mark.filterwarnings("ignore:the (grid|tail)")


@pytest.fixture(scope="module")
def table():
    texts = {name: small_trace(900, steps=2, seed=i) for i, name in enumerate("abc")}
    grid = {"delta": [0, 2, 4, 6, 9, 17], "block_size": [1, 8], "compensate": [True, False]}
    return ffd.sweep(texts, "lean", **grid)


def points(*rows):
    columns = ["method", "variant", "value", "traffic", "error"]
    return pd.DataFrame(rows, columns=columns).assign(samples=1, failure=None)


def test_best_is_the_cheapest_measured_point_within_the_error():
    table = points(
        ("fast", "default", 7, 0.1, 0.06),
        ("fast", "default", 8, 0.3, 0.01),
        ("fast", "bits=1 block_size=4", 7.5, 0.2, 0.05),
        ("quest", "default", 0.5, 0.5, 0.2),
    )
    with pytest.warns(UserWarning, match=r"no measured setting of quest reaches error 0\.05"):
        found = best(table)
    assert found.method.tolist() == ["fast", "quest"]
    assert found.setting[0] == "fast:7.5,bits=1,block_size=4"
    assert found.loc[1, ["setting", "traffic", "error"]].isna().all()
    for options, words in (({"error": "kl"}, "of='kl'"), ({"of": "kl"}, "of must be one of")):
        with pytest.raises(ValueError, match=words):
            best(table, **options)
    assert best(table, 0.2).setting.tolist() == ["fast:7", "quest:0.5"]
    cosines = table.assign(output_cosine=1 - table.error)
    assert best(cosines[:3], 0.98, of="output_cosine").setting.tolist() == ["fast:8"]


def test_the_name_of_the_best_gives_its_figures_again(table):
    found = best(table, 0.1, by="trace").set_index("trace").loc["b"]
    again = summary(ffd.sweep(small_trace(900, steps=2, seed=1), found.setting)).iloc[0]
    assert (again.traffic, again.error) == pytest.approx((found.traffic, found.error))


def test_ablations_have_intervals_and_words(table):
    ax = figures.ablations(table, error=0.1, labels={"lean": "Ours"}).axes[0]
    cells = traffic_at(table, 0.1, by=["method", "variant"], interval=True)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], cells[0.1])
    ends = [lines.get_segments()[0][:, 0] for lines in ax.collections]
    np.testing.assert_allclose(ends, cells[["0.1_low", "0.1_high"]])
    labels = {tick.get_text().replace("\n", " ") for tick in ax.get_yticklabels()}
    assert labels == {"Ours", "no compensation", "blocks of 8", "blocks of 8, no compensation"}
    assert "3 texts" in ax.get_xlabel()


def test_traffic_by_layer(table):
    ax = figures.traffic_by(table, error=0.1).axes[0]
    each = {n: traffic_at(part, 0.1).iloc[0, 0] for n, part in table.groupby("layer")}
    np.testing.assert_allclose(ax.lines[0].get_xydata(), list(each.items()))
    assert len(ax.collections) == 1
    with pytest.raises(ValueError, match="no point"):
        figures.traffic_by(table.query("delta == 0"), error=1e-6)


def test_a_map_of_two_settings(table):
    ax = figures.traffic_map(table, "block_size", "compensate", error=0.1).axes[0]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["False", "True"]
    part = table.query("block_size == 8 and not compensate")
    assert ax.images[0].get_array()[0, 1] == pytest.approx(traffic_at(part, 0.1).iloc[0, 0])
    with pytest.raises(ValueError, match="one method"):
        figures.traffic_map(pd.concat([table, table.assign(method="x")]), "bits", "block_size")
    with pytest.raises(ValueError, match="y must be"):
        figures.traffic_map(table, "bits", "bits")


def test_a_mere_bound_is_not_drawn_in_silence(table):
    with pytest.warns(UserWarning, match="too narrow"):
        figures.traffic_by(table.query("delta > 4"), error=5)


def test_the_knob_is_no_axis(table):
    with pytest.raises(ValueError, match="x cannot be the knob"):
        figures.traffic_by(table, "delta")
    with pytest.raises(ValueError, match="y cannot be the knob"):
        figures.traffic_map(table, "block_size", "delta")


def test_a_new_name_holds_for_every_variant(table):
    (method,) = set(table.method)
    ax = figures.error_traffic(table, variants=True, labels={method: "Ours"}).axes[0]
    assert {x.partition(":")[0] for x in ax.get_legend_handles_labels()[1]} == {"Ours"}


def test_the_default_level_is_not_taken_for_a_cosine(table):
    with pytest.warns(UserWarning, match="give its own level"):
        best(table, of="output_cosine")

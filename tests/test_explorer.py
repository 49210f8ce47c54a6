"""The explorers without a browser."""

import gc
import importlib
import re
import runpy
import subprocess
import sys
import threading
import types
from base64 import b64decode
from io import BytesIO
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from matplotlib.artist import Artist
from PIL import Image
from support import ROOT, peaked, small_trace

import ffd_lab as ffd
from ffd_lab import Config, widgets
from ffd_lab.methods.registry import full_name
from ffd_lab.plots.style import distance
from ffd_lab.widgets import curves
from ffd_lab.widgets.generation import _side_by_side
from ffd_lab.widgets.lessons import _caption

PLACE = {"layer": 10, "head": 4}
# For each explorer, a change of each control.
CHANGES = {
    "explore": PLACE
    | {
        "step": 1,
        "preset": "released",
        "delta": 7.3,
        "zoom": (900, 1500),
        "against": "quest",
        "height": "exact score",
    },
    "explore_quantization": PLACE
    | {"step": 1, "quantizer": "symmetric", "bits": 4, "channel": 9, "page": 3},
    "explore_heads": PLACE
    | {"preset": "paper", "delta": 7.5, "maps": ("mass", "traffic"), "zoom": (9, 999)},
    "explore_kernel": PLACE | {"step": 1, "preset": "lean", "split": 1, "visit": 4, "delta": 7.3},
    "explore_roofline": {
        "model": "qwen2-7b",
        "card": "l4",
        "batch": 8,
        "tokens": 4096,
        "kept": 0.3,
    },
}
each_explorer = pytest.mark.parametrize("name", CHANGES)
HOSTILE = "<img>$x^$'\"\\"


def pixels(explorer):
    return np.asarray(Image.open(BytesIO(explorer._png())))


def reproduce(explorer, folder, monkeypatch):
    """Export it, run the exported Python from elsewhere, and compare the new explorer with it."""
    (folder / "out").mkdir()
    monkeypatch.chdir(folder)
    pdf, csv, script = explorer.export("out/it's mine")[:3]
    assert pdf.read_bytes().startswith(b"%PDF")
    assert len(ffd.tables.read(csv)) == len(explorer.table()) > 0
    with pytest.raises(ValueError, match="exists already"):
        explorer.export("out/it's mine")
    again = runpy.run_path(str(script))["explorer"]
    assert (folder / pdf.name).exists()
    np.testing.assert_array_equal(pixels(again), pixels(explorer))


def downloads(explorer):
    """What the button Export offers."""
    explorer._message.guard(explorer._offer_exports)()
    return [b64decode(x) for x in re.findall(r"base64,([^']*)'", explorer._links.value)]


@each_explorer
def test_each_control_redraws_and_the_export_reproduces_it(name, example, tmp_path, monkeypatch):
    explorer, other = (getattr(widgets, name)(example) for _ in range(2))
    before = other._png()
    pictures = {before}
    for control, value in CHANGES[name].items():
        getattr(explorer, control).value = value
        assert explorer._message.value == ""
        pictures.add(explorer._png())
    assert len(pictures) == len(CHANGES[name]) + 1
    other._redraw()
    assert other._png() == before
    reproduce(explorer, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", [*CHANGES, "explore_sweep"])
@pytest.mark.parametrize("tokens", [1, 128, 200])
def test_short_traces_with_hostile_text(name, tokens, tmp_path, monkeypatch):
    q, k, v = peaked(tokens)
    trace = ffd.traces.from_arrays(q, k[0], v[0], tokens=[HOSTILE] * tokens)
    if tokens == 1 and name in ("explore_quantization", "explore_kernel"):
        with pytest.raises(ValueError, match="takes 128 tokens"):
            getattr(widgets, name)(trace)
        return
    explorer = getattr(widgets, name)(trace)
    if tokens == 200:
        reproduce(explorer, tmp_path, monkeypatch)


def test_the_block_explorers_table_and_a_figure_that_is_held(example):
    explorer = widgets.explore(example, layer=18, head=7, step=2, zoom=(1100, 1300))
    figure = explorer.figure
    explorer.delta.value = 4.25  # between the knob's stops
    expected = example.explain(Config.centered(4.25), 18, 2)
    (line,) = [x for x in figure.axes[0].lines if x.get_label() == "threshold"]
    assert line.get_ydata()[0] == pytest.approx(expected.threshold[0, 7])
    np.testing.assert_array_equal(explorer.explanation.kept, expected.kept)
    table = explorer.table()
    assert table.first_token.tolist() == list(range(1088, 1300, 16))
    np.testing.assert_allclose(table.scan_score, expected.scan_block_scores[0, 7, 68:82])
    assert table.first_token[table.outcome == "kept"].tolist() == [73 * 16]


@pytest.mark.parametrize("method", ["centered", "fast", "quest"])
def test_the_table_has_every_mark_the_tail_included(method):
    table = widgets.explore(small_trace(), method=method).table()
    assert table.mass.sum() == pytest.approx(1)


def test_both_rules_are_exported_by_name_at_the_settings_shown(tmp_path, monkeypatch):
    trace = small_trace(900)
    given = {"method": {"$ours": "centered:3"}, "against": {"theirs": "sparq"}, "head": 3}
    explorer = widgets.explore(trace, **given)
    table = explorer.table()
    (budget,) = re.fullmatch(r"theirs at budget = (\S+)", table.against[0]).groups()
    assert f"against={{'theirs': 'sparq:{budget}'}}" in explorer.code()
    ours, theirs = (trace.explain(x, 1) for x in ("centered:3", f"sparq:{budget}"))
    nbytes = [x._decision.reads[1].nbytes for x in (ours, theirs)]
    assert nbytes[1] == pytest.approx(nbytes[0], rel=0.05)
    assert table.against_error[0] == pytest.approx(theirs.error[0, 3])
    read = theirs.attended[0, 3]
    np.testing.assert_allclose(
        table.against_read, [read[t : t + 16].mean() for t in table.first_token]
    )
    heads = widgets.explore_heads(trace, **given)
    np.testing.assert_allclose(
        heads.table().against_error, ffd.sweep(trace, f"sparq:{budget}", by="head").error
    )
    only_theirs = read & ~table.method_read.to_numpy(bool).repeat(16)[:900]
    for strips in (explorer.figure.axes[-1], heads.figure.axes[-1]):
        names = [x.get_text().partition(" (")[0] for x in strips.texts]
        assert names == [r"only \$ours at δ = 3", f"only theirs at budget = {budget}"]
        widths = [x.get_extents().width for x in strips.collections[1].get_paths()]
        assert sum(widths) == only_theirs.sum() > 0
    reproduce(explorer, tmp_path, monkeypatch)


def test_a_budgets_figure_has_each_block_at_the_budget_that_keeps_it():
    explorer = widgets.explore(trace := small_trace(900), method="quest:0.2")
    ax, table = explorer.figure.axes[0], explorer.table()
    assert (ax.get_ylabel(), ax.yaxis_inverted()) == ("budget that keeps it", True)
    np.testing.assert_array_equal(
        table.kept_from <= 0.2, trace.explain("quest:0.2", 1).attended[0, 0]
    )
    (kept,) = [x for x in ax.lines if x.get_label() == "kept"]
    np.testing.assert_array_equal(kept.get_ydata(), table.kept_from[table.outcome == "kept"])


def test_the_map_agrees_with_a_sweep_and_leads_to_the_blocks(example):
    explorer = widgets.explore_heads(example, delta=4)
    rows = ffd.sweep(example, "centered:4", by="head")
    np.testing.assert_allclose(explorer.table()[["kept", "error"]], rows[["kept", "error"]])
    layer, head = rows.loc[rows.error.idxmax(), ["layer", "head"]]
    explorer.layer.value, explorer.head.value = layer, head
    explorer.open_blocks()
    assert (explorer.blocks.layer.value, explorer.blocks.head.value) == (layer, head)
    by_step = ffd.sweep(example, "centered:4", layers=[layer], heads=[head], by="step")
    assert explorer.blocks.step.value == by_step.error.argmax()
    read = example.explain(Config.centered(4), layer, 0).attended[0, head].repeat(16)
    shown = explorer.figure.axes[-1].images[0].get_array()[0]
    assert shown[np.flatnonzero(read) * len(shown) // 4293].all()
    assert shown.mean() < read.mean() + 0.15


@pytest.mark.parametrize("name", ["explore", "explore_kernel", "explore_quantization"])
def test_no_label_is_cut_off(name, example):
    figure = getattr(widgets, name)(example, layer=26, head=2, step=6).figure
    figure.draw_without_rendering()
    assert figure.axes[0].yaxis.label.get_window_extent().x0 >= 0


def test_each_way_to_name_a_rule(mean_key, example):
    for given, expected in (
        ({"method": "quest-ends:0.2"}, "quest-ends:0.2"),
        ({"method": "quest", "budget": 0.3, "block_size": 32}, "quest:0.3,block_size=32"),
        ({"method": "lean:3", "delta": 5.0}, "lean:5"),
        ({"method": Config.released(7)}, "released:7"),
        ({"method": {"ours": mean_key}}, "MeanKey:0.2"),
    ):
        assert full_name(widgets.explore(example, **given).rule) == expected
    explorer = widgets.explore(example, method=["lean:3", "sparq"])
    assert explorer.against.value == "sparq"
    for rule, value in (("paper", 3), ("quest", 0.1), ("centered", 5)):  # δ goes along if it can
        explorer.preset.value = rule
        assert (explorer.knob.value, explorer._message.value) == (value, "")


def test_a_change_from_the_browser_that_fails_is_taken_back(example):
    explorer = widgets.explore(example, method="quest")
    explorer._view._answer({"changes": {"knob": 2, "layer": 2}, "id": 1})
    assert "budget must be from 0 to 1" in explorer._message.value
    assert (explorer._view.state["knob"], explorer.knob.value, explorer.layer.value) == (
        0.1,
        0.1,
        18,
    )


@pytest.mark.parametrize("name", ["explore", "explore_sweep"])  # one of each kind of view
def test_what_is_downloaded_runs_in_a_new_python(name, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    (home / "my_rules.py").write_text(
        (ROOT / "tests/user_rules.py").read_text().replace("@register", "")
    )
    monkeypatch.chdir(home)
    monkeypatch.syspath_prepend(home)
    monkeypatch.delitem(sys.modules, "my_rules", raising=False)
    rule = importlib.import_module("my_rules").MeanKey(block_size=4)
    explorer = getattr(widgets, name)(
        small_trace(), **{"method" + "s" * (name == "explore_sweep"): rule}
    )
    as_json = (
        "explorer.table().filter(regex='^(?!sweep$)').to_json(double_precision=6)"  # no run's id
    )
    script = downloads(explorer)[2].decode() + f"print({as_json})"
    assert "saved as trace-1.safetensors" in explorer._message.value
    (home / "my_rules.py").unlink()
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout.strip() == eval(as_json), ran.stderr


def test_the_sweep_builder(mean_key, tmp_path, monkeypatch):
    explorer = widgets.explore_sweep(small_trace(), "centered", delta=(2, 6), points=3)
    assert explorer.table().value.tolist() == [2, 4, 6]
    explorer.methods.value, explorer.block_size.value = ["MeanKey", "h2o"], 4
    explorer.run()
    explorer.pin("centered delta=4")
    expected = ffd.sweeps.summary(ffd.sweep(small_trace(), "centered:4")).error.item()
    (point,) = [x for x in explorer._view.data["points"] if x["label"] == "centered delta=4"]
    assert point["figures"]["error"] == pytest.approx(expected)
    explorer.open_worst("centered delta=4")
    worst = ffd.sweep(small_trace(), "centered:4").error_max.max()
    assert explorer.worst.explanation.error[0, explorer.worst.head.value] == pytest.approx(worst)
    explorer.show(y="recall", hidden=["h2o"])
    assert set(explorer.table().method) == {"centered", "MeanKey", "h2o"}
    reproduce(explorer, tmp_path, monkeypatch)
    explorer.pin("centered delta=4")
    assert explorer._view.state["pinned"] == []
    explorer.clear()
    assert explorer._view.data["points"] == []


def test_the_sweep_builder_keeps_variants_apart_and_exports_given_results(tmp_path, monkeypatch):
    explorer = widgets.explore_sweep(
        small_trace(), ["centered,bits=1", "centered,bits=4"], points=3
    )
    labels = explorer.figure.axes[0].get_legend_handles_labels()[1]
    assert labels == ["centered: bits=1", "centered: bits=4"]
    given = ffd.sweep(small_trace(), {"ours": "centered"}, layers=[1], delta=[3, 5])
    reproduce(widgets.explore_sweep(small_trace(), (), results=given), tmp_path, monkeypatch)


def test_a_sweeps_figure_has_every_point_that_is_on_the_screen():
    rules = ["centered", "quest", "oracle-top-p"]
    options = {"delta": (0, 20), "budget": (0.01, 1), "pinned": ["quest budget=1"]}
    explorer = widgets.explore_sweep(small_trace(900), rules, points=6, **options)
    ax, table = explorer.figure.axes[0], explorer.table()
    assert table.error.min() < 1e-9 < 0.6 < table.error.max()
    *lines, pin = ax.lines
    for line in lines:
        np.testing.assert_allclose(
            line.get_xdata(), table.traffic[table.method == line.get_label()]
        )
    assert (len(lines), pin.get_ydata()[0]) == (3, ax.get_ylim()[0])
    places = ax.transAxes.inverted().transform(
        ax.transData.transform(np.vstack([x.get_xydata() for x in ax.lines]))
    )
    assert np.abs(places - 0.5).max() < 0.5001


def test_a_sweeps_python_measures_a_users_rule_again(mean_key, tmp_path, monkeypatch):
    given = ffd.sweep(small_trace(), {"given": "centered"}, delta=[3, 5])
    unpicklable = type("Locked", (mean_key,), {"name": "Locked", "lock": threading.Lock()})
    explorer = widgets.explore_sweep(
        small_trace(), [mean_key, unpicklable], points=2, results=given
    )
    code = explorer.code()
    assert "ffd.sweep(trace, rule_2, budget=[0.02, 0.8])" in code
    assert re.findall(r"(\w+) = pd.DataFrame", code) == ["table_1", "table_3"]
    reproduce(explorer, tmp_path, monkeypatch)


def test_the_sweeps_curves_look_different_in_both_themes():
    looks = curves.looks([*ffd.methods.names(), *(f"fast: bits={n}" for n in range(9))])
    for colour in ("color", "onDark"):
        drawn = {(x[colour], x["marker"], str(x["dashes"])) for x in looks.values()}
        assert len(drawn) == len(looks)
        for names in combinations(["fast", "quest", "sparq"], 2):
            one, other = (looks[name][colour] for name in names)
            assert distance(one, [other]) > 0.2


def test_stopping_a_sweep_keeps_what_has_finished(mean_key):
    reached, go_on = threading.Event(), threading.Event()

    class Slow(mean_key):
        name = HOSTILE

        def scan(self, head):
            reached.set()
            go_on.wait(60)
            return super().scan(head)

    explorer = widgets.explore_sweep(small_trace(), ())
    explorer._offered[HOSTILE] = Slow()
    explorer.methods.options = list(explorer._offered)
    explorer.methods.value = ["quest", HOSTILE]
    senders = set()
    for widget in (explorer._view, explorer._status, explorer._bar, explorer._message):
        widget.observe(lambda _: senders.add(threading.current_thread()))
    explorer.run(wait=False)
    assert reached.wait(60)
    explorer._answer({"poll": explorer._view.poll})
    assert explorer._status.value.startswith("&lt;img&gt;")
    explorer.stop()
    go_on.set()
    explorer._job._thread.join(60)
    assert senders == {threading.current_thread()}  # Colab shows no other's messages
    explorer._answer({"poll": explorer._view.poll})
    assert (explorer._view.poll, explorer._status.value) == (0, "Stopped.")
    assert (
        list(explorer._view.data["curves"])
        == explorer.table().method.unique().tolist()
        == ["quest"]
    )
    explorer.run()
    assert (HOSTILE in set(explorer.table().method), explorer._message.value) == (True, "")


def test_clearing_ends_a_sweep_and_an_edited_rule_replaces_its_old_results(mean_key):
    reached, go_on = threading.Event(), threading.Event()

    def edit(cost):
        @ffd.methods.register
        class Mine(mean_key):
            def scan(self, head):
                reached.set()
                go_on.wait(60)
                return super().scan(head)._replace(nbytes=cost * head.k.size)

        return Mine

    explorer = widgets.explore_sweep(small_trace(layers=1), (), points=2)
    explorer._offered["Mine"] = edit(0)(block_size=4)
    explorer.methods.options, explorer.methods.value = ["Mine"], ["Mine"]
    explorer.run(wait=False)
    assert reached.wait(60)
    explorer.clear()
    go_on.set()
    explorer._job._thread.join(60)
    assert explorer._status.value == ""
    with pytest.raises(ValueError, match="no results yet"):
        explorer.pin(None)
    explorer.run()
    edit(1)
    explorer.budget.value = (0.3, 0.4)
    explorer.run()
    table = explorer.table()
    assert table.variant.tolist() == ["block_size=4"] * 2
    np.testing.assert_allclose(table.traffic - table.kept, 0.25)


def test_generation_marks_the_first_difference(real_model, example, tmp_path, monkeypatch):
    import torch

    model, tokenizer = real_model
    text = example.text(1050, 1300) + "\nThe secret password for the lighthouse door is"
    explorer = widgets.explore_generation(text, *real_model, method="centered:inf", tokens=4)
    ids = tokenizer(text, return_tensors="pt").input_ids
    stock = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False
    )
    assert explorer.table().token_id.tolist() == 2 * stock[0, -4:].tolist()
    assert "<mark>" not in explorer._texts.value
    explorer.method.value = "streaming:0.1"
    explorer.run()
    assert explorer._texts.value.count("<mark>") == 2
    assert "<mark> purple</mark>" in explorer._texts.value
    assert "nothing was skipped" not in explorer._texts.value
    explorer.prompt.value, explorer.method.value = "One, two, three,", "centered:5"
    explorer.run()
    assert " four" in explorer._texts.value
    assert "nothing was skipped" in explorer._texts.value
    reproduce(explorer, tmp_path, monkeypatch)


@pytest.fixture
def bytewise():
    """A tokenizer with a token for each byte after <s>, and a model that writes 绿茶 after 喝."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<s>"])
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    sizes = {"hidden_size": 64, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257, num_hidden_layers=1, max_position_embeddings=64, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval().requires_grad_(False)
    for weights in model.model.layers.parameters():
        weights.zero_()
    chain = tokenizer.encode("喝绿茶")[3:]
    model.model.embed_tokens.weight[chain[:-1]] = model.lm_head.weight[chain[1:]] = torch.eye(6, 64)
    return model, tokenizer


def test_generation_with_characters_of_several_tokens_and_a_start_token(bytewise):
    _, tokenizer = bytewise
    ids = tokenizer.encode("早上喝")
    q, k, v = peaked(len(ids))
    explorer = widgets.explore_generation(
        ffd.traces.from_arrays(q, k[0], v[0], token_ids=ids), *bytewise, tokens=6
    )
    rows = explorer.table()
    assert "".join(rows.token) == "绿茶绿茶"
    rows.loc[9, "token_id"] += 1  # the first byte of the sparse answer's 茶
    assert _side_by_side(rows).count(">绿<mark>茶</mark><") == 2
    assert explorer.prompt.value == "<s>早上喝"
    explorer.prompt.value = "<s>晚上喝"
    explorer.run()
    assert explorer._writer._ids == tokenizer.encode("晚上喝")
    explorer.tokens.value = 100
    with pytest.raises(
        ValueError, match=r"window of 64: shorten the prompt, or write fewer tokens$"
    ):
        explorer.run()


def test_the_export_button_offers_files_until_the_picture_changes(example):
    explorer = widgets.explore_kernel(example)
    assert [x[:4] for x in downloads(explorer)] == [b"%PDF", b"page", b"impo"]
    explorer.delta.value = 3
    assert explorer._links.value == ""


@each_explorer
@pytest.mark.slow
def test_updates_leave_nothing_behind(name):
    explorer = getattr(widgets, name)(small_trace(1000))
    control, value = list(CHANGES[name].items())[-1]
    both = value, getattr(explorer, control).value

    def artists_after(updates):
        for i in range(updates):
            getattr(explorer, control).value = both[i % 2]
            explorer._png()
        gc.collect()
        return sum(issubclass(type(x), Artist) for x in gc.get_objects())

    assert artists_after(2) >= artists_after(4)


def test_a_fault_shows_in_the_widget(example, tmp_path):
    example.save(path := tmp_path / "t")
    explorer = widgets.explore(ffd.traces.load(path))
    path.unlink()
    explorer.layer.value = 2
    assert "moved or deleted" in explorer._message.value


@pytest.mark.parametrize(
    "bad",
    [
        *({"layer": 3}, {"head": 9}, {"step": 8}, {"preset": "x"}, {"delta": -1}),
        {"height": "tall"},
        *({"zoom": (0, 9999)}, {"method": "x"}, {"budget": 0.1}, {"delta": 5, "method": "quest"}),
        {"preset": "lean", "method": "quest"},
        {"against": "paper", "method": ["lean", "quest"]},
    ],
)
def test_bad_starting_points(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        widgets.explore(**bad)


def test_the_roofline_rises_without_zigzags():
    table = widgets.explore_roofline(batch=64).table()
    assert table.kernel_speedup.is_monotonic_increasing
    assert table.end_to_end_speedup.is_monotonic_increasing


def test_the_roofline_says_what_does_not_fit_on_the_card():
    explorer = widgets.explore_roofline(batch=64)
    assert "take 1,115 GB, so do not fit on one card of 80 GB" in explorer._warning.value
    table = explorer.table()
    np.testing.assert_array_equal(table.fits, 15.01e9 + 64 * 2**17 * table.tokens <= 80e9)
    explorer.batch.value = 1
    assert explorer._warning.value == ""
    assert ffd.roofline.CARD_GB.keys() == ffd.roofline.CARDS.keys()


def test_the_kernel_explorers_unit_and_a_single_token():
    explorer = widgets.explore_kernel(small_trace(), preset="released")
    assert explorer.delta.unit == "bits"
    explorer.preset.value = "lean"
    assert explorer.delta.unit == "nats"
    visit = explorer._walk()[2][0]._replace(kept_tokens=1)
    assert " 1 token is kept" in _caption([visit], 128, True, False)


def test_the_kernel_explorer_draws_the_scan_score_that_kept_a_block(example):
    explorer = widgets.explore_kernel(example, layer=18, head=7, step=2, visit=10)
    lines = {line.get_label(): line for line in explorer.figure.axes[0].lines}
    step, pages = example.explain(Config.centered(), 18, 2), np.arange(0, 33, 3)
    crossing = step.chosen[0, 7].reshape(33, -1)[pages].any(axis=1)
    x, y = lines["scan, crossed"].get_data()
    assert set(x.astype(int)) == set(np.flatnonzero(crossing))
    assert y.min() >= step.threshold[0, 7]


def test_an_edited_function_of_a_rule_counts_as_an_edit(mean_key):
    own = {"mean_key": mean_key, "SIGN": 1, "__name__": "__main__"}
    exec(
        "class Signed(mean_key):\n def scan(self, head):\n  found = mean_key.scan(self, head)\n"
        "  return found._replace(scores=SIGN * found.scores)",
        own,
    )
    trace, rule = small_trace(), own["Signed"]
    sweep = widgets.explore_sweep(trace, rule, points=2, budget=(0.1, 0.4))
    view = widgets.explore(trace, method=rule)
    before, own["SIGN"] = view._view.scene, -1
    with pytest.raises(ValueError, match="has been edited"):
        sweep.open_worst("Signed budget=0.1")
    sweep.budget.value = (0.2, 0.3)
    sweep.run()
    assert sweep.table().value.tolist() == [0.2, 0.3]
    view._page()
    assert before != view._view.scene == widgets.explore(trace, method=rule)._view.scene


def test_a_mistyped_value_leaves_the_slider_and_one_rule_is_no_pair():
    view = widgets.explore(small_trace())
    view.delta.value = 500
    view.delta.value = 5
    assert max(view._view._sources["scene"].scenes.stops) == 15
    view._view._answer({"changes": {"against": "centered"}, "id": 1})
    assert (view.against.value, "both rules are" in view._message.value) == ("", True)


NOTEBOOK = """
import os
from dataclasses import dataclass
from types import SimpleNamespace
import numpy as np
from ffd_lab.methods import Method, Scan, top

SETTINGS, LOG, COSTS = SimpleNamespace(channels=16), [], {0: 1, 1: 1}

def scores_of(head, *, sign=1):
    LOG.append(head.layer)
    n = int(os.environ["CHANNELS_OF_MINE"] or SETTINGS.channels)
    return sign * head.q[:, :n] @ head.k[:, :n].T

@dataclass
class Mine(Method):
    budget: float = 0.1
    first: int = 1
    def scan(self, head):
        return Scan(scores_of(head), nbytes=COSTS.get(head.layer, 1) * head.k.size)
    def select(self, head, scan):
        return top(scan.scores.max(axis=0), self.budget, first=self.first)
"""
QUIET = NOTEBOOK.replace("LOG.append(head.layer)", "")  # its digest holds still while it runs
EDITS = {
    "class": QUIET.replace("max(axis=0)", "min(axis=0)"),
    "default": QUIET.replace("first: int = 1", "first: int = 20"),
    "keyword of a function": QUIET[: QUIET.index("@dataclass")].replace("sign=1", "sign=-1"),
    "attribute": "SETTINGS.channels = 2",
    "unseen by the digest": "os.environ['CHANNELS_OF_MINE'] = '2'",
}
NO_EDITS = {
    "unrelated variables": "k, layer, q, size = np.ones(3), 18, None, 5",
    "the cell again": QUIET,
    "other words": QUIET.replace("max(axis=0)", "T.max(axis=1)"),
    "an unused entry": "COSTS[99] = 3",
}


@pytest.fixture
def cell(monkeypatch):
    """Runs code as a notebook's cell, and gives its class `Mine`."""
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setenv("CHANNELS_OF_MINE", "")

    def run(source):
        exec(source, vars(notebook))
        return notebook.Mine

    return run


def sweep_of(rule):
    explorer = widgets.explore_sweep(small_trace(), [rule, "quest"], points=3, budget=(0.1, 0.4))
    explorer.pin(explorer._view.data["points"][0]["label"])
    return explorer


def figures(table):
    return table[["kept", "traffic", "mass", "error"]].to_numpy(float)


def ways_out(explorer, folder):
    return (
        explorer.table,
        explorer.code,
        lambda: explorer.export(folder / "out"),
        lambda: explorer.save_html(folder / "out.html"),
    )


@pytest.mark.parametrize("edit", [*EDITS.values(), "COSTS[0] = 2"], ids=[*EDITS, "one layer"])
def test_an_edited_rules_old_curve_is_refused_and_then_removed(edit, cell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    explorer = sweep_of(cell(QUIET))
    assert len(downloads(explorer)) == 3
    edited = cell(edit)
    for way in ways_out(explorer, tmp_path):
        with pytest.raises(ValueError, match=r"Mine has been edited.*press Run"):
            way()
    assert not list(tmp_path.glob("out*"))
    assert (downloads(explorer), "has been edited" in explorer._message.value) == ([], True)
    explorer.methods.value, explorer.budget.value = ["Mine"], (0.2, 0.3)
    explorer.run()
    assert "Removed the old points and pins of Mine," in explorer._message.value
    table = explorer.table()
    assert table.method.tolist() == ["quest"] * 3 + ["Mine"] * 3
    truth = ffd.sweep(small_trace(), edited, budget=table.value[3:], jobs=1)
    np.testing.assert_allclose(figures(table[3:]), figures(ffd.sweeps.summary(truth)))


@pytest.mark.parametrize(
    ("source", "change"),
    [*((QUIET, change) for change in NO_EDITS.values()), (NOTEBOOK, "")],
    ids=[*NO_EDITS, "a rule that logs"],
)
def test_an_unedited_rule_keeps_its_curve_and_pins(source, change, cell, tmp_path):
    explorer = sweep_of(cell(source))
    before = explorer.table()
    cell(change)
    for way in ways_out(explorer, tmp_path):
        way()
    explorer.methods.value = ["quest"]
    explorer.run()
    pd.testing.assert_frame_equal(explorer.table(), before)
    assert (explorer._view.state["pinned"], explorer._message.value) == (["Mine budget=0.1"], "")


def test_an_edit_that_breaks_a_rule_is_named_and_one_that_is_undone_is_none(cell):
    explorer = sweep_of(cell(QUIET))
    cell("SETTINGS.channels = 2")
    with pytest.raises(ValueError, match="has been edited"):
        explorer.table()
    cell("SETTINGS.channels = 16")
    assert len(explorer.table()) == 6
    cell("del SETTINGS")
    explorer.run()
    assert re.search("Removed .* of Mine, .* 3 points failed", explorer._message.value)


def test_the_digest_decides_for_a_rule_with_unseeded_randomness(cell):
    noisy = QUIET.replace("scores_of(head),", "np.random.default_rng().random(len(head.k)),")
    explorer = sweep_of(cell(noisy))
    cell(NO_EDITS["unrelated variables"])
    assert len(explorer.table()) == 6
    cell(noisy.replace("max(axis=0)", "min(axis=0)"))
    with pytest.raises(ValueError, match="has been edited"):
        explorer.table()


def test_a_lost_trace_file_is_no_edit(cell, tmp_path):
    small_trace().save(path := tmp_path / "t")
    explorer = widgets.explore_sweep(ffd.traces.load(path), cell(QUIET), points=2)
    path.unlink()
    cell(NO_EDITS["other words"])
    with pytest.raises((ValueError, OSError), match="moved or deleted"):
        explorer.run()
    assert len(explorer._view.data["points"]) == 2


@pytest.mark.parametrize("maker", [widgets.explore, widgets.explore_heads])
@pytest.mark.parametrize("name", EDITS | NO_EDITS)
def test_the_linked_view_shows_a_rule_as_it_is_now(name, maker, cell):
    explorer = maker(small_trace(), method=cell(QUIET), budget=0.05)
    before = explorer.table()
    fresh = maker(small_trace(), method=cell((EDITS | NO_EDITS)[name]), budget=0.05)
    pd.testing.assert_frame_equal(explorer.table(), fresh.table())
    assert explorer._view.scene == fresh._view.scene
    assert ("has been edited" in explorer._message.value) == (name in EDITS)
    assert before.equals(fresh.table()) == (name in NO_EDITS)


def test_generation_refuses_what_an_edited_rule_wrote(cell, real_model, example):
    rule = cell(QUIET)(budget=0.3)
    explorer = widgets.explore_generation(example.text(0, 60), *real_model, method=rule, tokens=3)
    cell(NO_EDITS["other words"])
    explorer.table()
    for edit in (EDITS["unseen by the digest"], EDITS["class"]):
        rule = cell(edit)(budget=0.3)
        with pytest.raises(ValueError, match=r"has been edited.*press Generate"):
            explorer.code()
        explorer.run()
    fresh = widgets.explore_generation(example.text(0, 60), *real_model, method=rule, tokens=3)
    pd.testing.assert_frame_equal(explorer.table(), fresh.table())


def combined(scan):
    return ffd.methods.combine(scan, "top-delta", kv_bits=8, rest="sample")


@pytest.mark.parametrize("scan", ["pqcache", "a user's"])
@pytest.mark.parametrize(
    "call", ["explore method", "explore against", "explore_heads method", "explore_sweep methods"]
)
def test_a_combined_rule_is_shown_saved_and_exported(call, scan, cell, tmp_path, monkeypatch):
    rule = combined(scan if scan == "pqcache" else cell(QUIET))
    maker, keyword = call.split()
    explorer = getattr(widgets, maker)(small_trace(), **{keyword: rule})
    table = explorer.table()
    if maker == "explore_sweep":
        truth = ffd.sweeps.summary(ffd.sweep(small_trace(), rule, delta=table.value, jobs=1))
        np.testing.assert_allclose(figures(table), figures(truth))
    elif maker == "explore_heads":
        truth = ffd.sweep(small_trace(), explorer.rule, by="head", jobs=1)
        np.testing.assert_allclose(figures(table), figures(truth))
    elif keyword == "method":
        kept = small_trace().explain(rule, 1).attended[0, 0]
        np.testing.assert_array_equal(table.outcome.str.match("kept|sampled"), kept)
    assert rule.name in explorer.save_html(tmp_path / "view.html").read_text("utf-8")
    if scan == "pqcache":  # its name is enough
        assert (f"'{rule.name}" in explorer.code(), "pickle" in explorer.code()) == (True, False)
    assert explorer._message.value == ""
    reproduce(explorer, tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["class", "attribute", "unseen by the digest", *NO_EDITS])
def test_an_edit_inside_a_combined_rule_is_noticed(name, cell):
    source = QUIET.replace("Scan(scores_of(head),", "Scan(1 * scores_of(head),")
    change = (EDITS | NO_EDITS | {"class": source.replace("Scan(1 *", "Scan(2 *")})[name]
    trace, rule = small_trace(), combined(cell(source))
    sweep = widgets.explore_sweep(trace, rule, points=2)
    view, pair = widgets.explore(trace, method=rule), widgets.explore_heads(trace, against=rule)
    rule = combined(cell(change))
    for explorer in (view, pair):
        explorer.code()
        assert ("has been edited" in explorer._message.value) == (name in EDITS)
    assert view._view.scene == widgets.explore(trace, method=rule)._view.scene
    assert pair._view.rival == widgets.explore(trace, against=rule)._view.rival
    if name in EDITS:
        with pytest.raises(ValueError, match="has been edited"):
            sweep.table()
    sweep.run()
    assert ("Removed" in sweep._message.value) == (name in EDITS)
    fresh = widgets.explore_sweep(trace, rule, points=2)
    np.testing.assert_allclose(figures(sweep.table()), figures(fresh.table()))


@pytest.mark.parametrize("scan", ["pqcache", "a user's"])
def test_generation_under_a_combined_rule(scan, cell, real_model, example, tmp_path, monkeypatch):
    rule = combined(scan if scan == "pqcache" else cell(QUIET))
    explorer = widgets.explore_generation(example.text(0, 300), *real_model, method=rule, tokens=3)
    assert explorer.table().kept.min() < 1
    if scan != "pqcache":
        cell(QUIET.replace("Scan(scores_of", "Scan(2 * scores_of"))
        with pytest.raises(ValueError, match="has been edited"):
            explorer.table()
        explorer.run()
    reproduce(explorer, tmp_path, monkeypatch)

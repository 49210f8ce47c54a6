"""The explorers as users meet them: in JupyterLab, in a real browser."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
from browsing import LAPTOP, command, end_kernels, grab_line, jupyter_lab, run_cell
from PIL import Image
from support import shown_by, wait_for_view

import ffd_lab as ffd

playwright = pytest.importorskip("playwright.sync_api")
RULE = """
from dataclasses import dataclass
from ffd_lab.methods import Method, Scan, register, top
@register
@dataclass
class Mine(Method):
    budget: float = 0.1
    def scan(self, head): return Scan(head.exact[0], nbytes={} * head.k.size)
    def select(self, head, scan): return top(scan.scores[0], self.budget)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyter_lab(tmp_path_factory.mktemp("lab")) as open_notebook:
        yield open_notebook


@pytest.fixture
def run(lab, page, request):
    """Run the first cell of a new notebook, on a laptop's screen. Gives the page."""
    name = re.sub(r"\W", "_", request.node.name) + ".ipynb"

    def run_first(source, *later):
        lab(page, name, f"import ffd_lab as ffd; {source}", *later)
        run_cell(page, 0)
        page.get_by_role("button", name="Export").wait_for()
        return page

    run_first.name = name
    yield run_first
    end_kernels(page)


def picture(page):
    """The bytes of the PNG that the browser shows."""
    read = "async x => [...new Uint8Array(await (await fetch(x.src)).arrayBuffer())]"
    with suppress(playwright.Error):  # it was replaced meanwhile
        return bytes(page.locator("img.widget-image").first.evaluate(read))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def press(page, label):
    page.locator(".jupyter-widgets").get_by_role("button", name=label, exact=True).first.click()


def python_of(page):
    press(page, "Export")
    with page.expect_download() as download:
        page.get_by_role("link", name="Python", exact=True).click()
    return download.value.path().read_text()


def type_into(box, text):
    box.fill(text)
    box.press("Enter")


def test_the_linked_view_and_python_follow_each_other(run, example):
    page = run(
        "view = ffd.widgets.explore(layer=18, head=7, step=2, delta=3.33); view",
        "view.layer.value, view.delta.value = 10, 6.25",
    )
    wait_for_view(page, example, "centered:3.33", 18, 7, 2)
    knob, text = (page.locator(x).first.bounding_box() for x in ("[type=range]", ".ffd-passage"))
    assert knob["y"] > 100
    assert text["y"] + text["height"] < LAPTOP["height"] - 30
    assert "delta=3.33," in python_of(page)
    page.get_by_label("rule", exact=True).select_option("quest-ends")
    page.get_by_label("head", exact=True).select_option("1")
    wait_for_view(page, example, "quest-ends:0.1", 18, 1, 2)
    type_into(box := page.get_by_label("budget as a number"), "12.3%")
    wait_for_view(page, example, "quest-ends:0.123", 18, 1, 2)
    type_into(box, "7")
    page.get_by_text("budget must be from 0 to 1").wait_for()
    wait_for_view(page, example, "quest-ends:0.123", 18, 1, 2)
    page.get_by_label("rule", exact=True).select_option("lean")
    page.get_by_label("δ as a number").wait_for()
    run_cell(page, 1)
    wait_for_view(page, example, "lean:6.25", 10, 1, 2)
    page.locator(".ffd-heads").first.scroll_into_view_if_needed()
    press(page, "Worst")
    rows = ffd.sweep(example, "lean:6.25", by=["head", "step"])
    layer, head = rows.groupby(["layer", "head"]).error.mean().idxmax()
    step = rows.query("layer == @layer and head == @head").error.argmax()
    wait_for_view(page, example, "lean:6.25", layer, head, step)


def test_keys_pressed_in_an_explorer_stay_in_it(run):
    page = run("ffd.widgets.explore()", "'below'")
    cells = "jupyterapp.shell.currentWidget.content.widgets.map(x => x.model.id + x.model.type)"
    before = page.evaluate(cells)
    for part in ("canvas[data-line]", ".ffd-numbers"):
        page.locator(part).click()
        page.keyboard.type("dd")
    for control in (".ffd select", ".ffd-passage", ".widget-dropdown select", ".jupyter-button"):
        page.locator(control).first.press("b")
    page.get_by_placeholder("Search the text").press("Shift+Enter")
    page.keyboard.press("Escape")  # which gives the notebook its keys back
    page.keyboard.press("a")
    wait_until(lambda: page.evaluate(cells)[0] != before[0])
    assert page.evaluate(cells)[1:] == before
    page.locator("canvas[data-line]").click()
    page.locator(".jp-InputPrompt", has_text="[1]").click()  # and so does a click outside
    page.keyboard.press("b")
    wait_until(lambda: len(page.evaluate(cells)) == 4)


def test_without_a_kernel_a_drag_works_and_a_reopened_notebook_has_its_picture(run, lab, example):
    page = run("ffd.widgets.explore(layer=18, head=7, step=2)")
    wait_for_view(page, example, "centered:5", 18, 7, 2)
    note = page.get_by_text("Run the cell to explore it.")
    note.wait_for(state="attached")
    assert not note.is_visible()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    end_kernels(page)
    x, y = grab_line(page)
    page.mouse.move(x, y + 20, steps=5)
    page.mouse.up()
    delta = float(page.get_by_label("δ as a number").input_value())
    assert delta > 6
    wait_for_view(page, example, f"centered:{delta}", 18, 7, 2)
    lab(page, run.name)
    note.wait_for()
    page.get_by_alt_text("explore").wait_for()


def test_the_theme_and_the_button_that_saves_a_page(run, example, tmp_path):
    page = run("ffd.widgets.explore(layer=10, head=3)", "ffd.widgets.explore_roofline()")
    page.get_by_label("with", exact=True).select_option("this layer")
    press(page, "Save as a page")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the page").click()
    download.value.save_as(saved := tmp_path / "view.html")
    run_cell(page, 1)
    page.locator("img.widget-image").wait_for()
    command(page, "apputils:change-theme", theme="JupyterLab Dark")
    image = page.locator("img.widget-image")
    wait_until(lambda: "feColorMatrix" in image.evaluate("x => getComputedStyle(x).filter"))
    orange = Image.open(BytesIO(image.screenshot())).convert("RGB")  # the line at `tokens`
    assert np.abs(np.asarray(orange, int) - [230, 159, 0]).max(axis=2).min() < 45
    page.evaluate("jupyterapp.shell.currentWidget.content.scrollToItem(0, 'start')")
    page.locator(".ffd-linked.ffd-dark").wait_for()
    page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    end_kernels(page)
    page.goto(saved.as_uri())
    wait_for_view(page, example, "centered:5", 10, 3, 7)
    assert page.get_by_label("layer", exact=True).inner_text() == "10"


def test_the_python_of_an_own_file_and_rule_runs_in_a_new_kernel(run, example, tmp_path):
    q, k, v, _ = example.layer(18)
    np.savez(arrays := tmp_path / "mine.npz", q=q, k=k[:, :700], v=v[:, :700])
    page = run(
        f"pass{RULE.format(1)}trace = ffd.traces.from_file({str(arrays)!r}, steps=2)\n"
        "ffd.widgets.explore(trace, method=Mine, budget=0.25)"
    )
    page.locator("canvas[data-line]").wait_for()
    script = python_of(page) + "print(f'{explorer.explanation.error[0, 0]:.3f}')"
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout.strip() == shown_by(page)["output error"], ran.stderr
    assert (tmp_path / "explore.pdf").exists()


def test_typing_a_share_into_the_roofline(run):
    page = run("ffd.widgets.explore_roofline(kept=0.0123)")
    box = page.get_by_label("kept as a number")
    assert (box.input_value(), "kept=0.0123," in python_of(page)) == ("1.23", True)
    for typed, kept in (("10%", 0.1), ("20", 0.2), (" 2,5 % ", 0.025)):
        type_into(box, typed)
        expected = ffd.widgets.explore_roofline(kept=kept)._png()
        wait_until(lambda: picture(page) == expected)  # noqa: B023
    for typed, complaint in (("120", "from 0 to 100%"), ("a tenth", "is not a number")):
        type_into(box, typed)
        page.get_by_text(complaint).wait_for()
    assert (box.input_value(), "kept=0.025," in python_of(page)) == ("2.5", True)


def test_a_drawn_explorer_keeps_its_keywords_and_a_listing_its_lines(run):
    listing = 'ffd.course.show("kernels/gpu/teaching.py", "split_kernel")'
    page = run("ffd.widgets.explore_kernel(delta=3.33, visit=6)", listing)
    assert "delta=3.33," in python_of(page)
    track = page.locator("[type=range]").bounding_box()
    page.mouse.move(track["x"] + 20, track["y"] + 8)
    page.mouse.down()
    for share in (0.9, 0.1, 0.6):
        page.mouse.move(track["x"] + share * track["width"], track["y"] + 8, steps=15)
    page.mouse.up()
    delta = float(page.get_by_label("δ as a number").input_value())
    assert (delta, delta > 8) == (round(delta, 1), True)
    expected = ffd.widgets.explore_kernel(delta=delta, visit=6)._png()
    wait_until(lambda: picture(page) == expected)
    assert f"delta={delta}," in python_of(page)
    run_cell(page, 1)
    code = page.locator(".jp-OutputArea pre", has_text="def split_kernel")
    heights = code.evaluate(
        "x => ['900px', '200px'].map(width => ((x.style.width = width), x.scrollHeight))"
    )
    assert heights[1] <= heights[0]


def pin_last_point(page):
    chart = page.locator(".ffd-front-chart canvas")
    for key in ["ArrowRight"] * 5 + ["Enter"]:
        chart.press(key)


def test_building_and_stopping_a_sweep_and_opening_its_worst_head(run, example):
    page = run("ffd.widgets.explore_sweep(methods=(), points=3, budget=(0.033, 0.125))")
    methods = page.locator("select[multiple]")
    methods.select_option(label="quest")
    press(page, "Run")
    page.get_by_text("Done.").wait_for()
    assert "budget=[0.033, 0.0642, 0.125]" in python_of(page)
    pin_last_point(page)
    press(page, "Open its worst head")
    rows = ffd.sweep(example, "quest:0.125", by=["head", "step"])
    worst = rows.loc[rows.error.idxmax(), ["layer", "head", "step"]]
    page.locator(".ffd-linked").scroll_into_view_if_needed()
    wait_for_view(page, example, "quest:0.125", *worst)
    methods.select_option(index=list(range(15)))
    press(page, "Run")
    press(page, "Stop")
    page.get_by_text("Stopped.").wait_for()


def test_the_sweep_builder_runs_a_rule_as_it_is_now(run):
    explorer = "ffd.widgets.explore_sweep(methods=Mine, budget=(0.1, 0.2), points=2)"
    page = run(f"pass{RULE.format(0)}{explorer}", RULE.format(1) + "print('edited', 1 + 1)")
    page.get_by_text("Done.").wait_for()
    run_cell(page, 1)
    page.get_by_text("edited 2").wait_for()
    press(page, "Clear")
    page.get_by_text("Done.").wait_for(state="hidden")
    page.locator(".jupyter-widgets").get_by_role("button", name="Run", exact=True).dblclick()
    page.get_by_text("Done.").wait_for()
    pin_last_point(page)
    page.get_by_role("cell", name="0.450").wait_for()  # a fifth kept, and a quarter for the scan
    assert not page.get_by_text("Not updated").count()


def test_generating_again_and_an_error_in_the_widget(run, real_model):
    prompt = "ffd.traces.example().text(1050, 1300) + ' The secret password is'"
    page = run(
        f"ffd.widgets.explore_generation({prompt}, {real_model[0].name_or_path!r}, tokens=8)"
    )
    method = page.locator(".widget-text input")
    for name, outcome in (
        ("nosuch", "there is no method 'nosuch'"),
        ("streaming:0.05", "first differ"),
    ):
        method.fill(name)
        press(page, "Generate")
        page.get_by_text(outcome).wait_for()
    wait_until(lambda: page.locator("mark").count() == 2)

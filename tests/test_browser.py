"""The explorers as users meet them: in JupyterLab, in a real browser."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest

import ffd_lab as ffd

nbformat = pytest.importorskip("nbformat")
playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH"),
]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A folder, and the address of a server of its own there."""
    tmp_path = tmp_path_factory.mktemp("lab")
    private = {f"JUPYTER_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "RUNTIME")}
    private["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += [
        "--expose-app-in-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
    ]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | private) as server:
        try:
            # The page that opens a browser is written once the server listens.
            while not list(tmp_path.glob("RUNTIME/jpserver-*-open.html")):
                assert server.poll() is None
                time.sleep(0.2)
            info = json.loads(next(tmp_path.glob("RUNTIME/jpserver-*.json")).read_text())
            yield tmp_path, f"{info['url']}lab/tree/{{}}?reset&token={info['token']}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def run(lab, browser, request):
    """Run the first cell of a new notebook, on a laptop's screen. Gives the page."""
    page, (folder, address) = browser.new_page(viewport={"width": 1366, "height": 860}), lab
    page.set_default_timeout(180_000)

    def run_cell(source, *later):
        name = re.sub(r"\W", "_", request.node.name) + ".ipynb"
        cells = list(map(nbformat.v4.new_code_cell, [f"import ffd_lab as ffd; {source}", *later]))
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / name)
        page.goto(address.format(name))
        page.get_by_text("| Idle").wait_for()
        page.locator(".jp-Cell .jp-InputArea-editor").first.click()
        page.keyboard.press("Control+Enter")
        page.locator("img.widget-image").first.wait_for()
        return page

    yield run_cell
    if shots := os.environ.get("FFD_LAB_SCREENSHOTS"):  # a folder, to look at both themes
        for theme in ("Dark", "Light"):
            change = f"'apputils:change-theme', {{theme: 'JupyterLab {theme}'}}"
            page.evaluate(f"jupyterapp.commands.execute({change}).then(() => 0)")
            page.wait_for_timeout(3000)
            page.screenshot(path=f"{shots}/{request.node.name}-{theme}.png")
    page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll().then(() => 0)")
    page.close()


def picture(page):
    """The bytes of the PNG that the browser shows."""
    read = "async x => [...new Uint8Array(await (await fetch(x.src)).arrayBuffer())]"
    with suppress(playwright.Error):  # it was replaced meanwhile
        return bytes(page.locator("img.widget-image").first.evaluate(read))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def press(page, label):
    page.locator(".jupyter-widgets").get_by_role("button", name=label, exact=True).first.click()


@pytest.mark.parametrize(
    ("maker", "control", "start"),
    [
        ("explore", "delta", {"layer": 18, "head": 7, "step": 2}),
        ("explore_quantization", "channel", {}),
        ("explore_heads", "delta", {}),
        ("explore_kernel", "delta", {"visit": 6}),
        ("explore_roofline", "kept", {}),
    ],
    ids=["blocks", "quantization", "heads", "kernel", "roofline"],
)
def test_a_fast_drag_ends_on_the_right_picture(run, maker, control, start):
    page = run(f"ffd.widgets.{maker}(**{start})")
    before, slider = picture(page), page.locator(".widget-slider").first
    track = slider.locator(".noUi-base, .ui-slider").bounding_box()  # ipywidgets 8, or 7
    slider.locator(".noUi-handle, .ui-slider-handle").hover()
    page.mouse.down()
    for share in (0.9, 0.1, 0.6):
        page.mouse.move(track["x"] + share * track["width"], track["y"], steps=15)
    page.mouse.up()
    readout = slider.locator(".widget-readout").inner_text()
    value = round(float(readout[:-1]) / 100, 3) if "%" in readout else json.loads(readout)
    expected = bytes(getattr(ffd.widgets, maker)(**start, **{control: value})._image.value)
    assert expected != before
    wait_until(lambda: picture(page) == expected)
    press(page, "Export")
    with page.expect_download() as download:
        page.get_by_role("link", name="Python", exact=True).click()
    assert f"{control}={value}" in download.value.path().read_text()


def test_building_and_stopping_a_sweep(run):
    page = run("ffd.widgets.explore_sweep(methods='centered', points=4)")
    before, methods = picture(page), page.locator("select[multiple]")
    methods.select_option(label="quest")
    press(page, "Run")
    wait_until(lambda: picture(page) not in (before, None))
    press(page, "Pin or unpin")
    page.get_by_role("cell", name="quest budget=0.8").wait_for()
    methods.select_option(index=list(range(15)))
    press(page, "Run")
    press(page, "Stop")
    page.get_by_text("Stopped.").wait_for()


def test_the_sweep_builder_runs_a_rule_as_it_is_now(run):
    rule = """
from dataclasses import dataclass
from ffd_lab.methods import Method, Scan, register, top
@register
@dataclass
class Mine(Method):
    budget: float = 0.1
    def scan(self, head): return Scan(head.exact[0], nbytes={} * head.k.size)
    def select(self, head, scan): return top(scan.scores[0], self.budget)
"""
    explorer = "ffd.widgets.explore_sweep(methods=Mine, budget=(0.1, 0.2), points=2)"
    page = run(f"pass{rule.format(0)}{explorer}", rule.format(1) + "print('edited', 1 + 1)")
    page.get_by_text("Done.").wait_for()
    page.evaluate("jupyterapp.commands.execute('notebook:move-cursor-down').then(() => 0)")
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => 0)")
    page.get_by_text("edited 2").wait_for()
    press(page, "Clear")
    page.get_by_text("Done.").wait_for(state="hidden")
    page.locator(".jupyter-widgets").get_by_role("button", name="Run", exact=True).dblclick()
    page.get_by_text("Done.").wait_for()
    press(page, "Pin or unpin")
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

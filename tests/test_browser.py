"""The first notebook as a newcomer meets it: in JupyterLab, in a real browser."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from support import ROOT

import ffd_lab as ffd

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")


@pytest.fixture
def lab(tmp_path):
    """The address of the first notebook, on a server of its own."""
    shutil.copy(ROOT / "notebooks/01_tour.ipynb", tmp_path)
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
            yield f"{info['url']}lab/tree/01_tour.ipynb?token={info['token']}"
        finally:
            server.terminate()


def test_dragging_delta(lab, example, tmp_path):
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM).new_page(
            viewport={"width": 1366, "height": 860}
        )
        page.set_default_timeout(180_000)
        page.goto(lab)
        page.get_by_text("| Idle").wait_for()
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells').then(() => 0)")
        page.evaluate(
            "jupyterapp.shell.currentWidget.content.scrollToItem(7, 'start').then(() => 0)"
        )
        handle, image = page.locator(".noUi-handle"), page.locator("img.widget-image")
        image.evaluate("image => image.scrollIntoView({block: 'center'})")
        handle.hover()
        before, box = image.get_attribute("src"), page.locator(".noUi-base").bounding_box()
        page.screenshot(path=tmp_path / "explorer.png")
        page.mouse.down()
        page.mouse.move(box["x"] + 0.6 * box["width"], box["y"], steps=25)
        page.mouse.up()

        delta = float(page.locator(".widget-readout").inner_text())
        assert delta == pytest.approx(9, abs=0.3)
        last = example.explain(ffd.Config.centered(delta), 18, 2)
        page.get_by_text(f"{last.attended[0, 7].sum()} of 264").wait_for()
        assert image.get_attribute("src") != before
        assert page.locator("mark").first.inner_text() == " purple"

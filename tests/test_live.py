"""The puzzles in a browser, from a plain file server, under a sub-path, with no other host."""

import json
import shutil
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from browsing import LAPTOP

import ffd_lab as ffd
from ffd_lab.cli import main


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def address(tmp_path, monkeypatch):
    pytest.importorskip("jupyterlite_pyodide_kernel")
    if not shutil.which("npm"):
        pytest.skip("needs npm")
    monkeypatch.setattr("ffd_lab.course.site._chapter", lambda _: "")  # slow, and tested elsewhere
    monkeypatch.setattr("ffd_lab.widgets.scenes.saved_view", lambda *_: "")  # likewise
    assert main(["site", str(tmp_path / "www/~ada/my course"), "--live"]) == 0
    handler = partial(Quiet, directory=tmp_path / "www")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/~ada/my%20course/"
        server.shutdown()


def run(page, holding, code=None):
    """Run the cell that holds some words, after typing other code into it. Gives its output."""
    find = """words => {
        const notebook = jupyterapp.shell.currentWidget.content;
        const holds = x => x.model.type == "code" && x.model.sharedModel.source.includes(words);
        notebook.activeCellIndex = notebook.widgets.findIndex(holds);
        return notebook.scrollToCell(notebook.activeCell);
    }"""
    page.evaluate(find, holding)
    cell = page.locator(".jp-Cell.jp-mod-active")
    cell.locator(".cm-content").click()
    if code:
        page.keyboard.press("Control+A")
        page.keyboard.insert_text(code)
    page.evaluate("jupyterapp.commands.execute('notebook:run-cell').then(() => 0)")
    return cell.locator(".jp-OutputArea")


def test_a_learner_solves_keeps_and_hands_in(browser, address, tmp_path):
    context, elsewhere = browser.new_context(viewport=LAPTOP), []
    context.route(
        lambda url: not url.startswith(address), lambda x: (elsewhere.append(x), x.abort())
    )
    page = context.new_page()
    page.set_default_timeout(240_000)
    page.goto(address)
    page.get_by_role("link", name="Solve the puzzles").click()
    page.get_by_role("heading", name="Build it yourself").wait_for()
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session?.kernel")
    run(page, "import numpy")

    wrong = "def dense_step(q, cache):\n    w = np.exp(cache.k[:] @ q)\n"
    wrong += "    return w @ cache.v[:] / w.sum()\n\ncheck(dense_step)"
    run(page, "def dense_step", wrong).get_by_text("overflow").wait_for()
    right = wrong.replace("np.exp(cache.k[:] @ q)", "np.exp((s := cache.k[:] @ q) - s.max())")
    output = run(page, "def dense_step", right)
    output.get_by_text("Right, in all").wait_for()
    assert output.locator("svg rect").count() == 2

    score = ffd.course.practice(ffd.course.ours.fewest_bytes).traffic
    entry = "def fewest_bytes():\n    return ours.fewest_bytes()\n\npractice(fewest_bytes)"
    run(page, "def fewest_bytes", entry).get_by_text(f"{score:.1%}").wait_for()

    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty", timeout=30_000)
    page.reload()
    page.get_by_role("heading", name="Build it yourself").wait_for()
    page.get_by_role("menuitem", name="File").click()
    with page.expect_download() as download:
        page.get_by_role("menuitem", name="Download", exact=True).click()
    download.value.save_as(handed_in := tmp_path / "class/ada.ipynb")
    context.close()
    assert right in ["".join(x["source"]) for x in json.loads(handed_in.read_bytes())["cells"]]
    assert main(["grade", str(handed_in.parent), "-o", str(tmp_path / "grades.csv")]) == 0
    assert list(ffd.tables.read(tmp_path / "grades.csv").passed) == [1]
    assert all(x.request.url.endswith("/favicon.ico") for x in elsewhere)  # the browser's own


def test_a_folder_called_live_is_not_replaced(tmp_path, capsys):
    pytest.importorskip("jupyterlite_pyodide_kernel")
    (tmp_path / "live").mkdir()
    assert main(["site", str(tmp_path), "--live"]) == 1
    assert "not part of this site" in capsys.readouterr().err
    assert [x.name for x in tmp_path.iterdir()] == ["live"]

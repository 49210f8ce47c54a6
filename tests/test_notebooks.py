import re
import runpy

import pytest
from support import ROOT

nbformat = pytest.importorskip("nbformat")
notebooks = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem
)


def check_outputs(notebook):
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any("image/png" in output.get("data", {}) for output in code[1].outputs)
    for output in (output for cell in code for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text


@notebooks
def test_runs_cleanly(path):
    check_outputs(runpy.run_path(str(ROOT / "notebooks/refresh.py"))["execute"](path))


@notebooks
def test_is_saved_with_pictures_and_no_widget_state(path):
    check_outputs(nbformat.read(path, as_version=4))
    assert path.stat().st_size < 1.5e6
    assert "vnd.jupyter.widget" not in path.read_text("utf-8")


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_manuals_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), {})
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()

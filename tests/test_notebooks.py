import re
import runpy

import pytest
from support import ROOT, python

import ffd_lab as ffd
from ffd_lab.cli import main

nbformat = pytest.importorskip("nbformat")
notebooks = pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/0*.ipynb")), ids=lambda p: p.stem
)


def check_outputs(notebook):
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any("image/png" in output.get("data", {}) for output in code[1].outputs)
    for output in (output for cell in code for output in cell.outputs):
        assert output.output_type != "error"
        assert output.get("name") != "stderr", output.text
    assert repr(code[-1].outputs).count("Your turn") == 1


@pytest.mark.slow
@notebooks
def test_runs_cleanly(path, request, tmp_path):
    if "_your_" in path.name:
        request.getfixturevalue("real_model")
    if path.name.startswith("07"):  # with a second text that is far shorter than `tokens`
        notebook = nbformat.read(path, as_version=4)
        first = notebook.cells[1]
        assert 'topics["compound"]' in first.source
        first.source = first.source.replace('topics["compound"]', 'topics["compound"][:3300]')
        nbformat.write(notebook, path := tmp_path / path.name)
    ran = runpy.run_path(str(ROOT / "notebooks/refresh.py"))["execute"](path)
    check_outputs(ran)
    if path.name.startswith("08"):
        (folder,) = re.findall(r"kl\.pdf and kl\.csv in the folder (\w+), beside", repr(ran))
        assert (path.parent / folder / "kl.pdf").exists()


@notebooks
def test_is_saved_with_pictures_and_no_widget_state(path):
    check_outputs(nbformat.read(path, as_version=4))
    assert path.stat().st_size < 1.5e6
    text = path.read_text("utf-8")
    assert "vnd.jupyter.widget" not in text
    assert str(ROOT) not in text
    assert all((path.parent / link).exists() for link in re.findall(r"\]\((\w+\.ipynb)\)", text))


@notebooks
def test_the_checker_takes_the_hidden_solution_and_no_other(path):
    (hidden,) = [
        x.source for x in nbformat.read(path, as_version=4).cells if "<details>" in x.source
    ]
    source = re.search(r"```python\n(.*)```", hidden, re.DOTALL)[1]
    if "triton" in source:
        pytest.importorskip("triton")
    assert "import numpy as np" in nbformat.read(path, as_version=4).cells[1].source
    exec("import numpy as np\n" + source, scope := {})
    np = scope["np"]
    solution = scope[re.search(r"def (\w+)", source)[1]]
    assert ffd.course.check(solution)
    for wrong in (lambda *x: np.subtract(1, solution(*x)), lambda *x: x[0], lambda *x: 1 / 0):
        wrong.__name__ = solution.__name__
        assert repr(ffd.course.check(wrong)).startswith("Not yet")


def test_copying_the_course_overwrites_nothing(tmp_path):
    (mine := tmp_path / "01_tour.ipynb").write_text("my notes")
    assert main(["notebooks", str(tmp_path)]) == 0
    assert (mine.read_text(), len(list(tmp_path.iterdir()))) == ("my notes", 11)
    assert main(["notebooks", str(mine)]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("number", ["05", "07", "08", "11"])
def test_the_first_cell_says_what_a_light_install_lacks(number):
    (path,) = ROOT.glob(f"notebooks/{number}*.ipynb")
    without = "import sys; sys.modules.update(dict.fromkeys(['torch', 'triton', 'transformers']))\n"
    done = python("-c", without + nbformat.read(path, as_version=4).cells[1].source, check=False)
    assert re.search(r'needs torch.*pip install "ffd-lab\[', done.stdout + done.stderr)

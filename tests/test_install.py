"""What a stranger's installation has. `.ci/plain` runs this on a wheel with no extras."""

import re
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT, python

import ffd_lab as ffd
from ffd_lab import cli

HEAVY = ("numpy", "torch", "triton", "numba", "transformers", "matplotlib", "ipywidgets", "pandas")
WITHOUT = "import sys; sys.modules.update(dict.fromkeys(('torch', 'triton', 'distributed')))\n"


def test_importing_and_the_help_load_nothing_heavy():
    code = f"""if True:
        import contextlib, sys, ffd_lab.cli
        with contextlib.suppress(SystemExit):
            ffd_lab.cli.main(["--help"])
        print([x for x in {HEAVY} if x in sys.modules])
    """
    assert python("-c", code).stdout.splitlines()[-1] == "[]"


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    found = {
        ".".join(p.parent.relative_to(ffd.__path__[0]).parts)
        for p in Path(ffd.__path__[0]).rglob("__init__.py")
    }
    assert {f"ffd_lab.{name}".rstrip(".") for name in found} <= set(listed["packages"])


def test_the_trace_the_course_and_the_results_come_along(tmp_path):
    assert cli.main(["notebooks", str(tmp_path / "é ü")]) == 0
    assert len(list(tmp_path.glob("*/*.ipynb"))) == 11
    assert ffd.course.practice(ffd.course.ours.fewest_bytes)
    assert "lean" in set(ffd.figures.results("comparison_8k").method)
    assert "password" in ffd.traces.example().text()


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("bench", "torch"),
        ("eval ruler m", "hf"),
        ("gpu-report", "t"),
        ("sweep example --scheduler x", "dask"),
    ],
)
def test_a_missing_extra_is_named_with_its_command(arguments, extra):
    code = WITHOUT + f"from ffd_lab.cli import main; sys.exit(main({arguments.split()}))"
    done = python("-c", code, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f'pip install "ffd-lab[{extra}' in done.stderr


@pytest.mark.slow
def test_the_doctor_says_what_works_and_what_is_missing(capsys, monkeypatch):
    report = python(
        "-c", WITHOUT + "from ffd_lab.cli import main; sys.exit(main(['doctor']))"
    ).stdout
    assert re.search(r"^cpu +yes +numba.*threads of (omp|tbb|workqueue)", report, re.MULTILINE)
    assert re.search(r"^triton +no +.*needs torch and triton", report, re.MULTILINE)
    monkeypatch.setattr(ffd.reference, "dense_attention", lambda *_: 9)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert cli.main(["doctor"]) == 1
    assert re.search(r"^cpu +BROKEN", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("name", ["", *ffd._SUBMODULES])
def test_the_public_names_are_those_of_the_manual(name):
    try:
        module = getattr(ffd, name) if name else ffd
    except ImportError as error:
        pytest.skip(str(error))
    manual = (ROOT / "docs/reference.md").read_text("utf-8")
    row = re.search(rf"^\| `{f'ffd.{name}'.rstrip('.')}` (.*)", manual, re.MULTILINE)[1]
    listed = re.findall(r"`(\w+)`", row)
    assert sorted(listed) == sorted(module.__all__)
    assert all(hasattr(module, x) for x in listed)


def test_the_manual_has_every_command():
    section = (ROOT / "docs/reference.md").read_text("utf-8").split("## Commands")[1]
    cells = re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
    assert set(re.findall(r"`([a-z-]+)`", "".join(cells))) == set(cli.COMMANDS)

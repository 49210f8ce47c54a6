"""Grades for a folder of submissions, each of which runs in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from ffd_lab._checks import check_number, require
from ffd_lab._files import read_json
from ffd_lab.course.judging import PUZZLES
from ffd_lab.course.submission import load_puzzles

_COLUMNS = ("student", "passed", "total", "traffic", "problem", "reasons")


def grade(
    folder: Path,
    puzzles: Sequence[str] | None = None,
    add: Path | None = None,
    time_limit: float = 120,
    output: Path | None = None,
) -> Iterator[dict[str, Any]]:
    """A row for each subfolder or file of `folder`, but for `add` and `output`.

    `time_limit` is for each submission, and one statement or check may take a quarter of it. `%pip`
    and `!` lines are skipped. Of several versions of an answer, the best counts. A file that is no
    notebook gets 0, with the cause in `problem`.
    """
    time_limit = check_number("--time-limit", time_limit, 1, 1e6)
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if add:
        load_puzzles(add)
    names = _chosen(puzzles)
    own = {path.resolve() for path in (add, output) if path}
    paths = [x for x in sorted(folder.iterdir()) if _is_visible(x.name) and x.resolve() not in own]
    if not paths:
        raise ValueError(f"{folder} holds no submissions")
    students = [path.name if path.is_dir() else path.stem for path in paths]
    repeats = Counter(students)
    for path, student in zip(paths, students, strict=True):
        notebooks, problems = _notebooks(path, names)
        found = _run(notebooks, names, add, time_limit) if notebooks else {}
        passed = {name: int(name in found.get("passed", ())) for name in names}
        problems += [found[x] for x in ("ended", "error") if x in found]
        yield {
            "student": _text(student if repeats[student] == 1 else path.name),
            "passed": sum(passed.values()),
            "total": len(names),
            **passed,
            "traffic": found.get("traffic"),
            "problem": _text("; ".join(problems)) or None,
            "reasons": _text(_reasons(found, [x for x in names if not passed[x]])) or None,
        }


def _reasons(found: dict[str, Any], failed: list[str]) -> str:
    """What the checker said of each answer that was attempted and failed."""
    said = {name: found.get(f"why {name}", "Your turn") for name in failed}
    return " ".join(f"[{name}] {x}" for name, x in said.items() if not x.startswith("Your turn"))


def _chosen(asked: Sequence[str] | None) -> list[str]:
    known = [*dict.fromkeys(x.track for x in PUZZLES.values()), *PUZZLES]
    if unknown := [name for name in asked or () if name not in known]:
        raise ValueError(f"--puzzles takes some of {', '.join(known)}, got {unknown[0]!r}")
    asked = asked or ("numpy", "added")
    names = [name for name, x in PUZZLES.items() if name in asked or x.track in asked]
    if taken := [name for name in names if name in _COLUMNS]:
        raise ValueError(f"a puzzle cannot be called {taken[0]}: choose another name")
    if any(PUZZLES[name].track == "triton" or name == "keep_page" for name in names):
        require("grading the puzzles in Triton", "triton", "torch", "triton")
    return names


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__")


def _text(name: str) -> str:
    """A file's name can hold bytes that are no text."""
    return name.encode("utf-8", "replace").decode()


def _notebooks(path: Path, names: list[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """Those notebooks of a submission that answer a graded puzzle, and what could not be read."""
    files = [path]
    if path.is_dir():
        files = [x for x in sorted(path.rglob("*")) if ".ipynb" in x.name.lower()]
        files = [x for x in files if all(map(_is_visible, x.relative_to(path).parts))]
    notebooks, problems = [], []
    for file in files:
        try:
            cells = read_json(file)["cells"] if file.is_file() else []
            code = ["".join(x["source"]) for x in cells if x["cell_type"] == "code"]
        except (ValueError, OSError, LookupError, TypeError):
            advice = ": unpack it first" if file.suffix == ".zip" else ", or is damaged or very old"
            problems.append(f"{file.name} is not a notebook{advice}")
            continue
        if any(name in cell and "def " in cell for name in names for cell in code):
            folder = file.parent.resolve() if path.is_dir() else None
            notebooks.append({"name": file.name, "cells": code, "folder": folder and str(folder)})
    if not notebooks and not problems:
        problems.append("no notebook answers a graded puzzle" if files else "there is no notebook")
    return notebooks, problems


def _run(
    notebooks: list[dict[str, Any]], names: list[str], add: Path | None, time_limit: float
) -> dict[str, Any]:
    """What `submission` reported, and under "ended" why it stopped early, if it did."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        job, report, work = (Path(scratch, name) for name in ("job.json", "report.jsonl", "work"))
        work.mkdir()
        report.touch()
        own = add and shutil.copy(add, work)
        task = {"notebooks": notebooks, "names": names, "add": own, "patience": time_limit / 4}
        job.write_text(json.dumps(task))
        command = [sys.executable, "-m", "ffd_lab.course.submission", str(job), str(report)]
        environment = os.environ | {"IPYTHONDIR": scratch, "MPLBACKEND": "agg"}
        quiet: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        process = subprocess.Popen(command, cwd=work, env=environment, **quiet)
        try:
            ended = f"crashed with exit status {process.wait(time_limit)}"
        except subprocess.TimeoutExpired:
            ended = f"stopped at the time limit of {time_limit:g} s"
        finally:
            _end(process)
        found: dict[str, Any] = {"at": "at its start"}
        for line in report.read_text("utf-8", "replace").splitlines():
            with suppress(ValueError, TypeError):  # the last line may be cut off
                found |= json.loads(line)
    if found["at"]:
        found["ended"] = f"{ended}, {found['at']}"
    return found


def _end(process: subprocess.Popen) -> None:
    """With whatever it has started."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
    process.wait()

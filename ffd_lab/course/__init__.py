"""What the notebooks use: the puzzles with their checker, and the package's own source.

All of it needs NumPy alone, but for the Triton puzzles and the chapters' exercises.

checker.py finds a puzzle by its answer's name, judging.py runs the answer on the cases of
puzzles.py, memory.py counts its loads, and diagnosis.py says what is wrong. Each case comes with
the results of likely mistakes, so those are known by what they give and not by their source.
"""

import ast
from pathlib import Path
from textwrap import dedent
from typing import Any

from ffd_lab._checks import MissingDependencyError, require, warn
from ffd_lab.course.checker import check, ours
from ffd_lab.course.contest import practice
from ffd_lab.course.heads import real_head
from ffd_lab.course.judging import Case, puzzle
from ffd_lab.course.memory import Cache

__all__ = ["Cache", "Case", "check", "needs", "ours", "practice", "puzzle", "real_head", "show"]


def needs(*packages: str, part: str | None = None) -> bool:
    """For a notebook's first cell: stop, with the command to run, unless these are installed.

    If only a `part` of the notebook needs them, that is printed, and the result is False.
    """
    extra = "triton" if "triton" in packages else "hf" if "transformers" in packages else "torch"
    try:
        require(part or "This notebook", extra, *packages)
    except MissingDependencyError as error:
        if part is None:
            raise
        print(error)
        return False
    return True


class Source(str):
    """Code that a notebook shows with highlighting."""

    __repr__ = str.__str__

    def _repr_markdown_(self) -> str:
        return f"```python\n{self}\n```"

    def _repr_html_(self) -> str:
        """JupyterLab would break long lines of Markdown in the middle of a word."""
        from pygments import highlight
        from pygments.formatters import HtmlFormatter
        from pygments.lexers import PythonLexer

        style = "white-space: pre; overflow-x: auto; margin: 0; padding: 8px; font-size: 13px"
        return highlight(self, PythonLexer(), HtmlFormatter(prestyles=style))


def show(file: str, name: str, start: str = "", stop: str = "") -> Source:
    """A function or `Class.method` of a file, such as show("reference/selection.py", "select").

    With `start` and `stop`, only from the line that holds one to the line that holds the other.
    The file is read as text, so that showing a Triton kernel needs no Triton.
    """
    text = (Path(__file__).parent.parent / file).read_text("utf-8")
    node: Any = ast.parse(text)
    for part in name.split("."):
        node = next((x for x in node.body if getattr(x, "name", None) == part), None)
        if node is None:
            raise ValueError(f"{file} has no {name}")
    lines = text.split("\n")[node.lineno - 1 : node.end_lineno]
    lines = lines[_line_with(start, lines, otherwise=0) :]
    if stop:
        lines = lines[: _line_with(stop, lines, otherwise=len(lines)) + 1]
    return Source(dedent("\n".join(lines)))


def _line_with(words: str, lines: list[str], otherwise: int) -> int:
    for number, line in enumerate(lines):
        if words in line:
            return number
    # A notebook that was copied from an earlier release must still run.
    warn(f"no line there holds {words!r} in this release, so more of the function is shown")
    return otherwise

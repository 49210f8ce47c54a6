"""Tables as LaTeX and Markdown. pandas' own need further packages, and do not escape Markdown."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab._checks import check_integer

_LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
    "δ": r"$\delta$",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "–": "--",
}


def to_latex(table: pd.DataFrame, *, digits: int = 3) -> str:
    """A tabular for the booktabs package. Text stays text."""
    header, rows, numeric = _cells(table, digits, lambda x: x.translate(str.maketrans(_LATEX)))
    lines = [" & ".join(row) + r" \\" for row in (header, *rows)]
    columns = "".join("r" if right else "l" for right in numeric)
    start = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", lines[0], r"\midrule"]
    return "\n".join([*start, *lines[1:], r"\bottomrule", r"\end{tabular}", ""])


def to_markdown(table: pd.DataFrame, *, digits: int = 3) -> str:
    """A table in GitHub's Markdown. Text stays text."""
    special = re.compile(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])")
    header, rows, numeric = _cells(table, digits, lambda x: special.sub(r"\\\g<0>", x))
    rule = ["---:" if right else "---" for right in numeric]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _cells(
    table: Any, digits: int, escape: Callable[[str], str]
) -> tuple[list[str], list[list[str]], list[bool]]:
    """The header, the rows, and which columns hold numbers. An index with names is shown."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    digits = check_integer("digits", digits, 0, 17)
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index()

    def text(x: Any) -> str:
        return escape(" ".join((" ".join(map(str, x)) if isinstance(x, tuple) else str(x)).split()))

    def column(values: pd.Series) -> list[str]:
        is_float = pd.api.types.is_float_dtype(values)
        places = 0 if is_float and np.all(values.dropna() % 1 == 0) else digits
        return [
            text("–" if missing else f"{x:.{places}f}".replace("inf", "∞") if is_float else x)
            for x, missing in zip(values, values.isna(), strict=True)
        ]

    rows = zip(*(column(values) for _, values in table.items()), strict=True)
    numeric = [pd.api.types.is_numeric_dtype(kind) for kind in table.dtypes]
    return [text(name) for name in table.columns], [list(row) for row in rows], numeric

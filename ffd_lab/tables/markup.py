"""Tables as LaTeX and Markdown. pandas' own need further packages, and do not escape Markdown."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, check_integer
from ffd_lab.tables.columns import EMPTY, with_index
from ffd_lab.tables.columns import label as usual_label

ByColumn: TypeAlias = Mapping[Any, str]
_LATEX = {sign: "\\" + sign for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # the default font encoding has it in no other face
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
    "×": r"$\times$",
    "∞": r"$\infty$",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "≠": r"$\neq$",
    "✓": r"$\surd$",
    "≈": r"$\approx$",
    "→": r"$\to$",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau"
_GREEK += " upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_LATEX |= {
    x: rf"$\{name}$"
    for x, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)
}
_LIGATURE = re.compile(r"(?<=[-–])(?=[-–])|(?<=')(?=')|(?<=,)(?=,)")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])")


class _Dialect(NamedTuple):
    escape: Callable[[str], str]
    bold: str

    def text(self, x: Any) -> str:
        words = " ".join(map(str, x)) if isinstance(x, tuple) else str(x)
        return self.escape(" ".join(words.split()))


def to_latex(
    table: pd.DataFrame,
    *,
    digits: int = 3,
    plus_minus: bool | ByColumn = False,
    best: str | ByColumn | None = None,
    headers: bool | ByColumn = False,
    caption: str | None = None,
    label: str | None = None,
) -> str:
    """A tabular for the booktabs package, inside a table if it has a caption. Text stays text.

    Args:
        plus_minus: True writes each column that has `NAME_low` and `NAME_high` as x ± the farther
            of the two, or as a range where that would reach below zero and the interval does not.
            A dictionary gives columns the column that holds their ±.
        best: "min" or "max" sets the best of each column of decimals in bold. A dictionary does so
            for some columns.
        headers: True writes columns' names in words. A dictionary does too, and gives some yours.
        label: For \\ref.
    """
    dialect = _Dialect(_as_latex, r"\textbf{%s}")
    header, rows, numeric = _cells(table, dialect, digits, plus_minus, best, headers)
    first, *others = [" & ".join(row) + r" \\" for row in (header, *rows)]
    columns = "".join("r" if right else "l" for right in numeric)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", first, r"\midrule"]
    lines += [*others, r"\bottomrule", r"\end{tabular}"]
    if label is not None and (caption is None or not re.fullmatch(r"[\w:./-]+", label)):
        raise ValueError(
            f"label takes a caption, and only letters, digits and _:./-, got {label!r}"
        )
    if caption is not None:
        title = [
            rf"\caption{{{dialect.text(caption)}}}",
            *([rf"\label{{{label}}}"] if label else []),
        ]
        lines = [r"\begin{table}", r"\centering", *title, *lines, r"\end{table}"]
    return "\n".join([*lines, ""])


def to_markdown(
    table: pd.DataFrame,
    *,
    digits: int = 3,
    plus_minus: bool | ByColumn = False,
    best: str | ByColumn | None = None,
    headers: bool | ByColumn = False,
    caption: str | None = None,
) -> str:
    """A table in GitHub's Markdown. Text stays text. The options are those of `to_latex`."""
    dialect = _Dialect(lambda x: _MARKDOWN.sub(r"\\\g<0>", x), "**%s**")
    header, rows, numeric = _cells(table, dialect, digits, plus_minus, best, headers)
    rule = ["---:" if right else "---" for right in numeric]
    title = "" if caption is None else f"**Table:** {dialect.text(caption)}\n\n"
    return title + "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _as_latex(text: str) -> str:
    """Signs that TeX would join, as -- into a dash, are kept apart."""
    return "{}".join(x.translate(str.maketrans(_LATEX)) for x in _LIGATURE.split(text))


def _cells(
    table: Any, dialect: _Dialect, digits: int, plus_minus: Any, best: Any, headers: Any
) -> tuple[list[str], list[list[str]], list[bool]]:
    """The header, the rows, and which columns hold numbers. An index with names is shown."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    digits, index, causes = (
        check_integer("digits", digits, 0, 17),
        table.index,
        table.attrs.get("empty", {}),
    )
    if not isinstance(best, Mapping):
        decimals = [name for name, x in table.items() if best and pd.api.types.is_float_dtype(x)]
        others = re.compile(r"value|(.*_)?(low|high)")
        best = {name: best for name in decimals if not others.fullmatch(str(name))}
    table = with_index(table)
    for option, given in (("best", best), ("headers", headers), ("plus_minus", plus_minus)):
        for name in given if isinstance(given, Mapping) else ():
            check_choice(f"a column in {option}", name, list(table))
    intervals, folded = _intervals(table, plus_minus, digits)

    def column(name: Any, values: pd.Series) -> list[str]:
        is_float = pd.api.types.is_float_dtype(values)
        whole = is_float and name not in intervals and np.all(values.dropna() % 1 == 0)
        cells = [
            f"{x:z.{0 if whole else digits}f}".replace("inf", "∞")
            if is_float and pd.notna(x)
            else x
            for x in values
        ]
        winners = []
        if name in best and values.notna().any():
            if not pd.api.types.is_numeric_dtype(values):
                raise ValueError(f"best takes columns of numbers, got {name!r}")
            top = getattr(values, check_choice("best", best[name], ("min", "max")))()
            winners = [
                x
                for x, value in zip(cells, values, strict=True)
                if pd.notna(value) and value == top
            ]
        for i, (cell, missing) in enumerate(zip(cells, values.isna(), strict=True)):
            if missing:
                cells[i] = dialect.text(EMPTY.get(causes.get((index[i], name)), "–"))
                continue
            cells[i] = dialect.bold % dialect.text(cell) if cell in winners else dialect.text(cell)
            if sign := table.attrs.get("bounds", {}).get((index[i], name)):
                cells[i] = f"{dialect.text(sign)} {cells[i]}"
            if name in intervals and intervals[name][i]:
                cells[i] += " " + dialect.text(intervals[name][i])
        return cells

    shown = [(name, values) for name, values in table.items() if name not in folded]
    header = [dialect.text(_header(name, table.columns.name, headers)) for name, _ in shown]
    rows = [list(row) for row in zip(*(column(*x) for x in shown), strict=True)]
    return header, rows, [pd.api.types.is_numeric_dtype(values) for _, values in shown]


def _intervals(
    table: pd.DataFrame, plus_minus: Any, digits: int
) -> tuple[dict[Any, list[str]], list[Any]]:
    """What follows each cell of some columns, and the columns that this makes needless."""

    def words(x: float, low: float, high: float) -> str:
        if pd.isna([x, low, high]).any():
            return ""
        if low >= 0 and high - x > x:  # ± would reach below zero
            return f"({low:.{digits}f} to {high:.{digits}f})"
        return f"± {max(x - low, high - x):.{digits}f}"

    found, folded = {}, []
    if isinstance(plus_minus, Mapping):
        for name, other in plus_minus.items():
            folded.append(check_choice("a ± in plus_minus", other, list(table)))
            found[name] = ["" if pd.isna(x) else f"± {x:.{digits}f}" for x in table[other]]
        return found, folded
    for name in table if check_choice("plus_minus", plus_minus, (False, True)) else ():
        ends = ["low", "high"] if name == "difference" else [f"{name}_low", f"{name}_high"]
        if all(end in table for end in ends):
            found[name] = [words(*row) for row in table[[name, *ends]].to_numpy(float)]
            folded += ends
    if plus_minus and not found:
        raise ValueError("plus_minus needs intervals: make the table with interval=True")
    return found, folded


def _header(name: Any, levels_of: Any, headers: Any) -> Any:
    """`levels_of` is what columns that are numbers stand for, as in `traffic_at`."""
    if isinstance(headers, Mapping) and name in headers:
        return headers[name]
    if headers is False:
        return name
    words = usual_label(" ".join(map(str, name)) if isinstance(name, tuple) else name)
    if levels_of and isinstance(name, float):
        words = f"at {usual_label(levels_of).partition(' (')[0]} {name:g}"
    return words[:1].upper() + words[1:]

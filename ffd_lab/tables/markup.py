"""Tables as LaTeX and Markdown. pandas' own need further packages, and do not escape Markdown."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, check_integer
from ffd_lab.tables.columns import EMPTY, better_end
from ffd_lab.tables.columns import label as usual_label
from ffd_lab.tables.csv_file import with_index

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
_NEVER_BEST = re.compile(r"value|(.*_)?(low|high)")  # a knob's value, and the ends of intervals
_OF_A_LEVEL = re.compile(r"[-+.\de]+_(low|high)|resampled")
_SHRINK = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_MARKDOWN = re.compile(r"[\\`*\[\]<>|$~&]|(?<![^\W_])_|_(?![^\W_])")


class _Dialect(NamedTuple):
    escape: Callable[[str], str]
    bold: str  # with %s for the text
    minus: str
    math: bool

    def text(self, x: object) -> str:
        return self.escape(" ".join(_words(x).split()))

    def value(self, x: object, words: str) -> str:
        """A cell or a heading `x`, written as `words`. A negative number gets a minus sign."""
        return self.text(re.sub("^-", self.minus, words) if isinstance(x, Real) else words)

    def own_text(self, x: object) -> str:
        """A caption or a heading that the user wrote, which may hold mathematics."""
        if not self.math:
            return self.text(x)
        pieces = re.split(r"(?<!\\)\$", " ".join(_words(x).split()))
        if len(pieces) % 2 == 0:
            raise ValueError(f"a $ is not closed in {x!r}. Write a dollar sign as \\$")
        pieces[::2] = [self.escape(words.replace("\\$", "$")) for words in pieces[::2]]
        if self.escape is _as_latex:
            pieces[1::2] = map(_as_formula, pieces[1::2])
        return "$".join(pieces)


def to_latex(
    table: pd.DataFrame,
    *,
    digits: int = 3,
    plus_minus: bool | ByColumn = False,
    best: str | ByColumn | None = None,
    headers: bool | ByColumn = False,
    caption: str | None = None,
    label: str | None = None,
    math: bool = False,
    width: str | None = None,
    caption_below: bool = False,
) -> str:
    """A tabular for the booktabs package, inside a table if it has a caption. Text stays text.

    Args:
        plus_minus: True writes each column that has `NAME_low` and `NAME_high` as x ± the farther
            of the two, or as a range where that would pass 0 or 1 and the interval does not.
            A dictionary gives columns the column that holds their ±.
        best: "min" or "max" sets the best of each column of decimals in bold, but passes over
            figures that are better the other way, such as "score" under "min". A dictionary gives
            each column its own.
        headers: True writes columns' names in words. A dictionary does too, and gives some yours.
        label: For \\ref.
        math: Whether what stands between two $ in the caption and your `headers` is mathematics.
            A dollar sign there is then written \\$.
        width: "column" or "page", of a document with two columns. A table that is wider shrinks to
            fit, which takes the graphicx package. "page" makes it a table*.
        caption_below: As ACL has it. ICML and NeurIPS put it above.
    """
    check_choice("width", width, (None, "column", "page"))
    if label is not None and (caption is None or not re.fullmatch(r"[\w:./-]+", label)):
        raise ValueError(
            f"label takes a caption, and only letters, digits and _:./-, got {label!r}"
        )
    dialect = _Dialect(_as_latex, r"\textbf{%s}", "−", check_choice("math", math, (False, True)))
    header, rows, numeric = _cells(table, dialect, digits, plus_minus, best, headers)
    first, *others = [" & ".join(row) + r" \\" for row in (header, *rows)]
    columns = "".join("r" if right else "l" for right in numeric)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    if words := _what_cells_are(table, headers):
        left = table.index.nlevels
        right = len(header) - ("resampled" in table)
        lines.append(
            "& " * left + rf"\multicolumn{{{right - left}}}{{c}}{{{dialect.text(words)}}} \\"
        )
        lines.append(rf"\cmidrule(lr){{{left + 1}-{right}}}")
    lines += [first, r"\midrule", *others, r"\bottomrule", r"\end{tabular}"]
    if width:
        lines = [_SHRINK, *lines[:-1], lines[-1] + "}"]
    if caption is not None or width == "page":
        title = [] if caption is None else [rf"\caption{{{dialect.own_text(caption)}}}"]
        if label:
            title.append(rf"\label{{{label}}}")
        kind = "table*" if width == "page" else "table"
        body = [*lines, *title] if caption_below else [*title, *lines]
        lines = [rf"\begin{{{kind}}}", r"\centering", *body, rf"\end{{{kind}}}"]
    return "\n".join([*lines, ""])


def to_markdown(
    table: pd.DataFrame,
    *,
    digits: int = 3,
    plus_minus: bool | ByColumn = False,
    best: str | ByColumn | None = None,
    headers: bool | ByColumn = False,
    caption: str | None = None,
    math: bool = False,
) -> str:
    """A table in GitHub's Markdown. Text stays text. The options are those of `to_latex`."""
    dialect = _Dialect(lambda x: _MARKDOWN.sub(r"\\\g<0>", x), "**%s**", "-", math)
    header, rows, numeric = _cells(table, dialect, digits, plus_minus, best, headers)
    rule = ["---:" if right else "---" for right in numeric]
    title = "" if caption is None else f"**Table:** {dialect.own_text(caption)}\n\n"
    if caption is None and headers and (words := _what_cells_are(table, headers)):
        title = f"**Table:** {dialect.text(words)}\n\n"
    return title + "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _as_latex(text: str) -> str:
    """Signs that TeX would join, as -- into a dash, are kept apart."""
    return "{}".join(x.translate(str.maketrans(_LATEX)) for x in _LIGATURE.split(text))


def _as_formula(text: str) -> str:
    """Signs such as δ become commands, and a % does not begin a comment."""
    commands = {sign: f"{x.strip('$')} " for sign, x in _LATEX.items() if x.startswith("$")}
    return re.sub(r"(?<!\\)%", r"\\%", text.translate(str.maketrans(commands)))


def _cells(
    table: pd.DataFrame,
    dialect: _Dialect,
    digits: int,
    plus_minus: bool | ByColumn,
    best: str | ByColumn | None,
    headers: bool | ByColumn,
) -> tuple[list[str], list[list[str]], list[bool]]:
    """The header, the rows, and which columns hold numbers. An index with names is shown."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    digits = check_integer("digits", digits, 0, 17)
    if not isinstance(best, Mapping):
        best = dict.fromkeys(_columns_best_at(best, table), best) if best else {}
    index = table.index
    causes = table.attrs.get("empty", {})  # these two are by (index, column), from `traffic_at`
    bounds = table.attrs.get("bounds", {})
    table = with_index(table)
    for option, given in (("best", best), ("headers", headers), ("plus_minus", plus_minus)):
        for name in given if isinstance(given, Mapping) else ():
            check_choice(f"a column in {option}", name, list(table))
    intervals, folded = _intervals(table, plus_minus, digits)

    def column(name: Hashable, values: pd.Series) -> Iterator[str]:
        texts = _formatted(values, digits, has_interval=name in intervals)
        # Cells that print as the best does are bold too.
        winners = [texts[i] for i in _best_rows(values, best[name])] if name in best else []
        for i, missing in enumerate(values.isna()):
            if missing:
                yield dialect.text(EMPTY.get(causes.get((index[i], name)), "–"))
                continue
            cell = dialect.value(values.iloc[i], texts[i])
            if texts[i] in winners:
                cell = dialect.bold % cell
            if sign := bounds.get((index[i], name)):
                cell = f"{dialect.text(sign)} {cell}"
            elif name in intervals and intervals[name][i]:
                cell = f"{cell} {dialect.text(intervals[name][i])}"
            yield cell

    shown = [(name, values) for name, values in table.items() if name not in folded]
    header = [_header(name, table.columns.name, headers, dialect) for name, _ in shown]
    rows = [list(row) for row in zip(*(column(*x) for x in shown), strict=True)]
    return header, rows, [pd.api.types.is_numeric_dtype(values) for _, values in shown]


def _formatted(values: pd.Series, digits: int, has_interval: bool) -> list[str]:
    """A column as text. Floats that are all whole, and have no interval, get no decimals."""
    if not pd.api.types.is_float_dtype(values):
        return [_words(x) for x in values]
    if not has_interval and np.all(values.dropna() % 1 == 0):
        digits = 0
    return [f"{x:z.{digits}f}".replace("inf", "∞") if pd.notna(x) else "" for x in values]


def _columns_best_at(end: str, table: pd.DataFrame) -> list[Hashable]:
    """The columns of decimals, less those whose best is known not to be their "min" or "max"."""
    check_choice("best", end, ("min", "max"))
    found: list[Hashable] = []
    for name, values in table.items():
        figure = table.attrs.get("cells") if isinstance(name, float) else name  # a level's column
        is_figure = pd.api.types.is_float_dtype(values) and not _NEVER_BEST.fullmatch(str(name))
        if is_figure and better_end(figure) in (end, None):
            found.append(name)
    return found


def _best_rows(values: pd.Series, best: str) -> list[int]:
    if values.isna().all():
        return []
    if not pd.api.types.is_numeric_dtype(values):
        raise ValueError(f"best takes columns of numbers, got {values.name!r}")
    top = values.agg(check_choice("best", best, ("min", "max")))
    return [i for i, x in enumerate(values) if pd.notna(x) and x == top]


def _intervals(
    table: pd.DataFrame, plus_minus: bool | ByColumn, digits: int
) -> tuple[dict[Hashable, list[str]], list[Hashable]]:
    """What follows each cell of some columns, and the columns that this makes needless."""

    def words(x: float, low: float, high: float) -> str:
        if pd.isna([x, low, high]).any():
            return ""
        farther = max(x - low, high - x)
        if x - farther < 0 <= low or high <= 1 < x + farther:
            return f"({low:.{digits}f} to {high:.{digits}f})"
        return f"± {farther:.{digits}f}"

    found: dict[Hashable, list[str]] = {}
    folded: list[Hashable] = []
    if isinstance(plus_minus, Mapping):
        for name, other in plus_minus.items():
            folded.append(check_choice("a ± in plus_minus", other, list(table)))
            found[name] = ["" if pd.isna(x) else f"± {x:.{digits}f}" for x in table[other]]
        return found, folded
    if not check_choice("plus_minus", plus_minus, (False, True)):
        return {}, []
    for name in table:
        ends = ["low", "high"] if name == "difference" else [f"{name}_low", f"{name}_high"]
        if all(end in table for end in ends):
            found[name] = [words(*row) for row in table[[name, *ends]].to_numpy(float)]
            folded += ends
    if not found:
        raise ValueError("plus_minus needs intervals: make the table with interval=True")
    return found, folded


def _header(
    name: Hashable, levels_of: Hashable, headers: bool | ByColumn, dialect: _Dialect
) -> str:
    """A column's heading. Names that are numbers are levels of `levels_of`, as in `traffic_at`."""
    if isinstance(headers, Mapping) and name in headers:
        return dialect.own_text(headers[name])
    if headers is False:
        return dialect.value(name, _words(name))
    words = usual_label(_words(name))
    if levels_of and isinstance(name, float):
        words = f"at {_short_label(levels_of)} {name:g}"
    return dialect.value(name, _capital(words))


def _what_cells_are(table: pd.DataFrame, headers: bool | ByColumn) -> str:
    """For a table of `traffic_at` or `error_at`, whose columns are named only by their levels."""
    is_as_made = all(isinstance(x, float) or _OF_A_LEVEL.fullmatch(str(x)) for x in table)
    if "cells" not in table.attrs or not is_as_made or not table.columns.name:
        return ""
    words = usual_label(table.attrs["cells"])
    if rival := table.attrs["against"]:
        words = f"{_short_label(table.attrs['cells'])} less that of {rival}"
    if headers is False:
        words += f" at {_short_label(table.columns.name)}"
    return _capital(words)


def _short_label(column: Hashable) -> str:
    return usual_label(column).partition(" (")[0]


def _capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def _words(x: object) -> str:
    return " ".join(map(str, x)) if isinstance(x, tuple) else str(x)

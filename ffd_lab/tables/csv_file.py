"""Tables as CSV, read back rightly even after a spreadsheet has saved them again."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from io import StringIO
from typing import Any

import pandas as pd

from ffd_lab._files import PathLike, check_version, plain_newlines, read_exactly, write_text

VERSION = 2
_VERSION_COLUMN = "format_version"
# These columns are text even if they look like numbers.
_TEXT_COLUMNS = {"trace", "method", "variant", "task", "setting", "model", "revision", "sweep"}
_TEXT_COLUMNS |= {"pseudo_max"}
# The header's line, with the separator that comes before or after the version's column.
_HEADER = re.compile(
    rf"^[^\n]*?([,;\t|])[ \"]*{_VERSION_COLUMN}\b|^[ \"]*{_VERSION_COLUMN}[ \"]*([,;\t|])",
    re.I | re.M,
)
# Spreadsheets translate these.
_TRUE = {"true", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "истина"}
_FALSE = {"false", "falsch", "faux", "falso", "onwaar", "ложь"}
_ERROR_VALUE = re.compile(r"#[^\s#]+[!?]|#N[/.]?[ABDV]|#{3,}|Err:\d+")
_ENDS_PLAINLY = re.compile(rf'{_VERSION_COLUMN}"?\n')
_FORMULA = re.compile(r"['=+\-@\t\r]")
_SPACES = " \u00a0\u2009\u202f'’"  # these may part thousands in any country
_SIGN = "[-+−]?"
_NUMBERS = {  # by decimal mark
    mark: re.compile(
        rf"""\s*(?:
            {_SIGN} (?:[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+ | \d*)  # grouped or not
            (?:[{mark}]\d+)? (?: (?:e{_SIGN}\d+)? (?<=\d) | (?<=\d) [{_SPACES}]? % )
            | {_SIGN} inf
        )\s*""",
        re.I | re.VERBOSE,
    )
    for mark, thousands in {".": ",", ",": "."}.items()
}


def write(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table, whole or not at all. An index of integers with no name is left out.

    Column names, lists and dictionaries come back as text, as do the numbers of a column that also
    holds text. A header of several rows is refused, and so are repeated or empty names.
    """
    write_text(path, to_text(table))


def read(path: PathLike, encoding: str | None = None) -> pd.DataFrame:
    """Read a table that `write` wrote, even if a spreadsheet has saved it again.

    It may have semicolons or tabs, decimal commas, thousands separators, percentages, title rows
    and empty rows. An error value such as #DIV/0! is refused, and so is `1,234` if nothing settles
    whether it has decimals.
    """
    return _parsed(read_exactly(path, encoding), path)


def saving(rows: Iterable[dict[str, Any]], path: PathLike | None) -> Iterator[dict[str, Any]]:
    """Pass rows on, and write the table after each, so that an interruption loses none."""
    done = []
    for row in rows:
        done.append(row)
        if path:
            write(pd.DataFrame(done), path)
        yield row


def to_text(table: pd.DataFrame) -> str:
    """The CSV that `write` writes."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    if table.columns.nlevels > 1:
        raise ValueError(
            "a table has one header row, and this one's is grouped. Join the names first, as in "
            "table.columns = table.columns.map('_'.join)"
        )
    table = with_index(table)
    guarded = _map_text(table, _guarded)
    text = guarded.to_csv(index=False, lineterminator="\n")
    # Version 1 has no guards. Earlier releases can read it, so it is used where none is needed.
    version = 1 if text == table.to_csv(index=False, lineterminator="\n") else 2
    quoting = csv.QUOTE_NONNUMERIC if "\r" in text else csv.QUOTE_MINIMAL
    guarded.insert(guarded.shape[1], _VERSION_COLUMN, version, allow_duplicates=True)
    text = guarded.to_csv(index=False, lineterminator="\n", quoting=quoting)  # type: ignore[call-overload]
    _check_comes_back(table, text)
    return text


def with_index(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its index as columns, unless that numbers the rows or repeats a column."""
    index = table.index
    if not any(index.names) and (pd.api.types.is_integer_dtype(index) or index.empty):
        return table
    repeated: list[Any] = [name for name in index.names if name is not None and name in table]
    for name in repeated:
        if not index.get_level_values(name).equals(pd.Index(table[name])):
            raise ValueError(f"the table's index and a column are both called {name!r}: rename one")
    return table.drop(columns=repeated).reset_index()


def with_steps_parsed(table: pd.DataFrame) -> pd.DataFrame:
    """An evaluation's rows, with `losses` and `by_step` as numbers even if a CSV made them text."""

    def parsed(cell: Any, name: str) -> Any:
        if not isinstance(cell, str):
            return cell
        plain = re.sub(r"np\.float\d+\((.*?)\)", r"\1", cell)  # as NumPy prints a number
        as_json = plain.replace("'", '"').replace("inf", "Infinity").replace("nan", "NaN")
        try:
            return json.loads(as_json)
        except ValueError:
            raise ValueError(
                f"the column {name} is damaged at {cell[-30:]!r}. A spreadsheet cuts long cells "
                "short: use what evals.run or evals.load gives"
            ) from None

    names = table.columns.intersection(["losses", "by_step"])
    return table.assign(**{name: [parsed(x, name) for x in table[name]] for name in names})


def _guarded(text: str, is_name: bool) -> str:
    """Put a ' before text that a spreadsheet would take for a formula, or `read` for a number."""
    misread = not text.strip() or not (is_name or _is_plain_text(text))
    return "'" + text if misread or _FORMULA.match(text) else text


def _check_comes_back(table: pd.DataFrame, text: str) -> None:
    names = [str(name) for name in table]
    for name in names:
        if name != name.strip() or not name or [*names, _VERSION_COLUMN].count(name) > 1:
            raise ValueError(
                f"a column cannot be called {name!r}: names must differ from each other and from "
                f"{_VERSION_COLUMN}, and cannot be empty or have spaces at their ends"
            )
    if "\0" in text:
        raise ValueError("the table holds a zero character, which CSV cannot")
    back = _parsed(text, "the table would not read back: it")
    if list(back) != names or len(back) != len(table):
        raise ValueError(f"the table would not read back: its columns are {names}")


def _parsed(text: str, path: PathLike) -> pd.DataFrame:
    cells, separator = _cells(text, path)
    versions = cells.pop(_VERSION_COLUMN)
    if versions.isna().any():
        raise ValueError(
            f"{path} is damaged: row {versions.isna().argmax() + 1} is cut short, or was added "
            f"without a {_VERSION_COLUMN}"
        )
    numbers = pd.to_numeric(versions.str.replace(",", "."), errors="coerce")
    for text, version in dict(zip(versions, numbers, strict=True)).items():
        if pd.isna(version):
            raise ValueError(f"{path} is damaged: it has {text!r} for a format version")
        check_version(path, int(version) if version % 1 == 0 else version, VERSION)
    others = [name for name in cells if name not in _TEXT_COLUMNS]
    for name in others:
        _check_no_error_value(cells[name], path)
    # Semicolons come from countries that write 32.768 for 32768.
    doubted = ",." if separator == ";" else ","
    plain = _with_decimal_points(cells[others].join(versions), path, doubted)
    for name in others:
        cells[name] = _typed(plain[name])
    return _map_text(cells, lambda x, _: x.removeprefix("'")) if (numbers == 2).any() else cells


def _cells(text: str, path: PathLike) -> tuple[pd.DataFrame, str]:
    """The cells as text, from the header on and with no empty row or column; and the separator."""
    if not _ENDS_PLAINLY.search(text[: 1 << 16]):  # else a return can only be a cell's own
        text = plain_newlines(text)
    if not (header := _HEADER.search(text[: 1 << 16])):
        raise ValueError(f"{path} is not a table of ffd_lab: it has no column {_VERSION_COLUMN}")
    start = header.start()
    stop = f"{text}\n".index("\n", header.end() - 1)
    while start and text.count('"', start, stop) % 2:  # a column's name has a line break
        start = text.rfind("\n", 0, start - 1) + 1
    separator = header[1] or header[2]
    try:
        rows = pd.read_csv(
            StringIO(text[start:]),
            sep=separator,
            lineterminator="\n",
            header=None,
            dtype=str,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=f" {_VERSION_COLUMN}" in header[0].lower(),
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a CSV table: {str(error).strip()}") from None
    rows = rows.mask(rows.apply(lambda column: column.str.isspace()) == True)  # noqa: E712
    rows = rows.dropna(how="all").dropna(axis=1, how="all")
    names = [name.strip() for name in rows.iloc[0].fillna("")]
    if _VERSION_COLUMN not in names:  # the header was restyled, so its letter case means nothing
        names = [name.lower() for name in names]
    if len(set(names)) < len(names) or _VERSION_COLUMN not in names:
        raise ValueError(f"{path} is damaged: its columns are {names}")
    return rows.iloc[1:].set_axis(names, axis=1).reset_index(drop=True), separator


def _check_no_error_value(column: pd.Series, path: PathLike) -> None:
    words = column.dropna().unique()
    errors = [x for x in words if _ERROR_VALUE.fullmatch(x.strip())]
    if 0 < len(errors) < len(words) and not any(map(_is_plain_text, words)):
        raise ValueError(
            f"{path} has the spreadsheet error {errors[0]!r} in row "
            f"{(column == errors[0]).argmax() + 1} of the column {column.name}: mend or empty it"
        )


@lru_cache(1 << 12)
def _is_plain_text(text: str) -> bool:
    word = text.strip()
    with suppress(ValueError):
        float(word)
        return False
    return not (_is_number(text) or word.lower() in _TRUE | _FALSE or _ERROR_VALUE.fullmatch(word))


def _typed(column: pd.Series) -> pd.Series:
    """A column of text as booleans, integers or floats, if all of it can be."""
    words = {word: word.strip().lower() for word in column.dropna().unique()}
    if words and set(words.values()) <= _TRUE | _FALSE:
        return column.map({word: lower in _TRUE for word, lower in words.items()})
    try:
        whole = column.notna().all() and all(x.lstrip("+-").isdecimal() for x in words.values())
        return column.astype(object).astype("int64" if whole else "float64")
    except (ValueError, OverflowError):
        return column


def _map_text(table: pd.DataFrame, change: Callable[[str, bool], str]) -> pd.DataFrame:
    """Change every string. `change` is also told whether its place makes it text in any case."""

    def changed(x: Any, is_name: bool) -> Any:
        return change(x, is_name) if isinstance(x, str) else x

    table = table.copy()
    for i, (name, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            table.isetitem(i, column.map(partial(changed, is_name=name in _TEXT_COLUMNS)).array)
    return table.rename(columns=partial(changed, is_name=True))


def _with_decimal_points(cells: pd.DataFrame, path: PathLike, doubted: str) -> pd.DataFrame:
    """Text cells, with those columns that hold numbers rewritten as Python writes them.

    The whole table has one decimal mark. If no number settles which, one such as 1,234 is refused
    if its mark is among the `doubted`.
    """
    only: dict[str, str] = {}  # for each mark, a number that only it can explain
    numeric = []
    unsettled = None
    for name, column in cells.items():
        words = column.dropna().unique()
        if not all(map(_is_number, words)):
            continue
        numeric.append(name)
        for word in words:
            fits = [mark for mark, style in _NUMBERS.items() if style.fullmatch(word)]
            if len(fits) == 1:
                only.setdefault(fits[0], f"{word!r} in {name}")
            elif set(doubted) & set(word):
                unsettled = f"{word!r} in {name}, where the {'comma' if ',' in word else 'point'}"
    if len(only) == 2:
        raise ValueError(f"{path} mixes decimal points and commas: {' and '.join(only.values())}")
    if unsettled and not only:
        raise ValueError(
            f"{path} has {unsettled} may mark decimals or thousands: save it "
            "with commas between the columns, decimal points and no thousands separator"
        )
    mark, group = (",", ".") if "," in only else (".", ",")
    # An exponent gives the float nearest to 4.2%, which dividing by 100 need not.
    rewrite = str.maketrans({mark: ".", "−": "-", "%": "e-2"} | dict.fromkeys(group + _SPACES, ""))
    return cells.assign(**{str(name): cells[name].str.translate(rewrite) for name in numeric})


def _is_number(word: str) -> bool:
    return any(style.fullmatch(word) for style in _NUMBERS.values())

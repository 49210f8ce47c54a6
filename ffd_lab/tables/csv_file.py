"""Tables as CSV, read back rightly even after a spreadsheet has saved them again."""

import re
from collections.abc import Iterable, Iterator
from io import StringIO
from typing import Any

import pandas as pd

from ffd_lab._files import PathLike, check_version, read_text, write_text
from ffd_lab.tables.numbers import with_decimal_points

VERSION = 2
_VERSION_COLUMN = "format_version"
# These are text even if they look like numbers.
_NAMES = (
    "trace",
    "method",
    "variant",
    "task",
    "setting",
    "model",
    "revision",
    "sweep",
    "pseudo_max",
)
_HEADER = re.compile(
    rf"^[^\n]*?([,;\t|])[ \"]*{_VERSION_COLUMN}\b|^[ \"]*{_VERSION_COLUMN}[ \"]*([,;\t|])",
    re.I | re.M,
)
# Spreadsheets translate these.
_TRUE = {"true", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar", "истина"}
_FALSE = {"false", "falsch", "faux", "falso", "onwaar", "ложь"}
_FORMULA = re.compile(r"['=+\-@\t\r]")


def write(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table, whole or not at all. An index is written only if it has a name."""
    write_text(path, to_text(table))


def saving(rows: Iterable[dict[str, Any]], path: PathLike | None) -> Iterator[dict[str, Any]]:
    """Pass rows on, and write the table after each, so that an interruption loses none."""
    done = []
    for row in rows:
        done.append(row)
        if path:
            write(pd.DataFrame(done), path)
        yield row


def to_text(table: pd.DataFrame) -> str:
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must be a pandas DataFrame, got {type(table).__name__}")
    if any(name and name not in table for name in table.index.names):
        table = table.reset_index()
    guarded = _map_text(table, lambda x: "'" + x if _FORMULA.match(x) else x)
    unguarded, text = (x.to_csv(index=False) for x in (table, guarded))
    version = 1 if unguarded == text else 2  # earlier releases can then read most tables
    return guarded.assign(**{_VERSION_COLUMN: version}).to_csv(index=False, lineterminator="\n")


def read(path: PathLike, encoding: str | None = None) -> pd.DataFrame:
    """Read a table that `write` wrote, even if a spreadsheet has saved it again."""
    cells = _cells(path, encoding)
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
    others = [name for name in cells if name not in _NAMES]
    for name, column in with_decimal_points(cells[others], path).items():
        cells[name] = _typed(column)
    return _map_text(cells, lambda x: x.removeprefix("'")) if (numbers == 2).any() else cells


def _cells(path: PathLike, encoding: str | None) -> pd.DataFrame:
    """All as text, from the header row on, with no empty row or unnamed empty column."""
    text = read_text(path, encoding)
    if not (header := _HEADER.search(text[: 1 << 16])):
        raise ValueError(f"{path} is not a table of ffd_lab: it has no column {_VERSION_COLUMN}")
    options: Any = {"dtype": str, "header": None, "keep_default_na": False, "na_values": [""]}
    options["skipinitialspace"] = f" {_VERSION_COLUMN}" in header[0].lower()
    try:
        rows = pd.read_csv(StringIO(text[header.start() :]), sep=header[1] or header[2], **options)
    except pd.errors.ParserError as error:
        raise ValueError(f"{path} is not a CSV table: {str(error).strip()}") from None
    rows = rows.mask(rows.apply(lambda column: column.str.isspace()) == True)  # noqa: E712
    rows = rows.dropna(how="all").dropna(axis=1, how="all")
    names = [name.strip() for name in rows.iloc[0].fillna("")]
    if _VERSION_COLUMN not in names:  # the header was restyled, so its letter case means nothing
        names = [name.lower() for name in names]
    if len(set(names)) < len(names) or _VERSION_COLUMN not in names:
        raise ValueError(f"{path} is damaged: its columns are {names}")
    return rows.iloc[1:].set_axis(names, axis=1).reset_index(drop=True)


def _typed(column: pd.Series) -> pd.Series:
    words = {word: word.strip().lower() for word in column.dropna().unique()}
    if words and set(words.values()) <= _TRUE | _FALSE:
        return column.map({word: lower in _TRUE for word, lower in words.items()})
    try:
        whole = column.notna().all() and all(x.lstrip("+-").isdecimal() for x in words.values())
        return column.astype(object).astype("int64" if whole else "float64")
    except (ValueError, OverflowError):
        return column


def _map_text(table: pd.DataFrame, change: Any) -> pd.DataFrame:
    """Change every string, in the cells and in the header."""

    def changed(x: Any) -> Any:
        return change(x) if isinstance(x, str) else x

    table = table.copy()
    for i, (_, column) in enumerate(table.items()):
        if not pd.api.types.is_numeric_dtype(column):
            table.isetitem(i, column.map(changed).array)
    return table.rename(columns=changed)

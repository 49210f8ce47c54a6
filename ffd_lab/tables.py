"""Result tables as CSV files that say which format they have. See docs/formats.md."""

from io import StringIO

import pandas as pd

from ffd_lab._files import PathLike, check_version, read_text, write_text
from ffd_lab._markup import to_latex, to_markdown

__all__ = ["read", "to_latex", "to_markdown", "write"]

VERSION = 1
_VERSION_COLUMN = "format_version"
# These are text even if they look like numbers.
_NAMES = ("trace", "method", "variant", "task", "setting", "model", "revision", "sweep")


def write(table: pd.DataFrame, path: PathLike) -> None:
    """Write a table, whole or not at all."""
    write_text(path, to_text(table))


def to_text(table: pd.DataFrame) -> str:
    return table.assign(**{_VERSION_COLUMN: VERSION}).to_csv(index=False, lineterminator="\n")


def read(path: PathLike) -> pd.DataFrame:
    """Read a table that `write` wrote."""
    try:
        table = pd.read_csv(
            StringIO(read_text(path)),
            dtype=dict.fromkeys(_NAMES, str),
            keep_default_na=False,
            na_values=[""],
        )
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{path} is not a CSV table: {error}") from None
    if _VERSION_COLUMN not in table:
        raise ValueError(f"{path} is not a table of ffd_lab: it has no column {_VERSION_COLUMN}")
    versions = table.pop(_VERSION_COLUMN)
    if versions.isna().any():
        raise ValueError(f"{path} is damaged: row {versions.isna().argmax() + 1} is cut short")
    for version in set(versions):
        check_version(path, version, VERSION)
    return table

"""Finished work on disk: JSON Lines, a header and then a line for each piece as it ends."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ffd_lab._files import check_version, read_json_lines, write_text


class Contents(NamedTuple):
    header: dict[str, Any]
    entries: list[dict[str, Any]]
    clean: bool


def has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def read(path: Path, kind: str, version: int, what: str, fields: set[str]) -> Contents:
    """A file whose header names this `kind` and `version`, and whose entries have `fields`."""
    data, lines = path.read_bytes(), []
    whole = data.endswith(b"\n")
    try:
        for line in read_json_lines(path):
            lines.append(line)
    except ValueError:
        # A kill can cut the last line short, and only that one.
        if whole or not lines or len(lines) != sum(bool(x.strip()) for x in data.split(b"\n")) - 1:
            raise
    header = lines[0][1] if lines else {}
    if header.get("format") != kind:
        raise ValueError(f"{path} is not a file of ffd_lab's {what}")
    check_version(path, header.get("version"), version)
    for place, entry in lines[1:]:
        if missing := fields - set(entry):
            raise ValueError(f"{place}, lacks {sorted(missing)}")
    return Contents(header, [entry for _, entry in lines[1:]], whole and data.startswith(b'{"'))


def mend(path: Path, contents: Contents) -> None:
    """Make the file fit to append to: plain UTF-8, with no last line that was cut short."""
    if not contents.clean:
        _write(path, [contents.header, *contents.entries])


def append(path: Path, header: dict[str, Any], entry: dict[str, Any]) -> None:
    """Add to a file that has this header, or start it."""
    if not has_content(path):
        _write(path, [header, entry])
        return
    with path.open("rb") as start:
        if json.loads(start.readline()) != header:
            raise ValueError(f"another run, with other settings, has begun to write {path}")
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(json.dumps(entry) + "\n")
        file.flush()
        os.fsync(file.fileno())


def _write(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(line) + "\n" for line in lines))

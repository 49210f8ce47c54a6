"""Finished work on disk: JSON Lines, a header and then a line for each piece as it ends."""

import json
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from ffd_lab._files import check_version, has_content, read_json_lines, write_text, writing

Entry: TypeAlias = dict[str, Any]


class Format(NamedTuple):
    name: str
    version: int
    what: str  # in words
    fields: set[str]  # that each entry has
    key: Callable[[Entry], Hashable]


class Journal:
    """`entries` by their keys. With a path, they begin as the file's, and each new one goes there.

    `stored` is the file's header, for the caller to check, or None if there was no file.
    """

    def __init__(self, kind: Format, path: Path | None) -> None:
        self._kind, self._path, self._fit_to_append = kind, path, True
        self.stored: Entry | None = None
        self.entries: dict[Hashable, Entry] = {}
        if path and has_content(path):
            data = path.read_bytes()
            self.stored, *entries = _read(path, data, kind)
            clean = data.startswith(b'{"') and data.endswith(b"\n")  # UTF-8, and not cut short
            self._fit_to_append = clean and self.stored["version"] == kind.version
            self.entries = {kind.key(entry): entry for entry in entries}

    def add(self, header: Entry, entry: Entry) -> None:
        header = {"format": self._kind.name, "version": None, **header}
        header["version"], self.entries[self._kind.key(entry)] = self._kind.version, entry
        if self._path is None:
            return
        if not (self._fit_to_append and has_content(self._path)):
            lines = [header, *self.entries.values()]
            write_text(self._path, "".join(json.dumps(x) + "\n" for x in lines))
            self._fit_to_append = True
            return
        with self._path.open("rb") as start:
            if json.loads(start.readline()) != header:
                raise ValueError(f"another run, with other settings, has begun {self._path}")
        with writing(self._path), self._path.open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


def _read(path: Path, data: bytes, kind: Format) -> list[Entry]:
    lines = []
    try:
        for line in read_json_lines(path):
            lines.append(line)
    except ValueError:
        # A kill can cut the last line short, and only that one.
        others = sum(bool(x.strip()) for x in data.split(b"\n")) - 1
        if data.endswith(b"\n") or not lines or len(lines) != others:
            raise
    if not lines or lines[0][1].get("format") != kind.name:
        raise ValueError(f"{path} is not a file of ffd_lab's {kind.what}")
    check_version(path, lines[0][1].get("version"), kind.version)
    for place, entry in lines[1:]:
        if missing := kind.fields - set(entry):
            raise ValueError(f"{place}, lacks {sorted(missing)}")
    return [entry for _, entry in lines]

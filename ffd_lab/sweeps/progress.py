"""A sweep's files: the table at the end, and until then a journal of finished units beside it."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any
from zlib import crc32

import pandas as pd

from ffd_lab import _journal, tables
from ffd_lab._files import PathLike, check_writable

VERSION = 1
_FORMAT = "ffd_lab.sweep"
Key = tuple[int, int, int]  # trace, layer and family


class Progress:
    """What a sweep has done, in this run and in earlier ones.

    Attributes:
        finished: The table, if an earlier run wrote it and left nothing to try again.
        units: The results so far.
    """

    def __init__(self, output: PathLike | None, parts: dict[str, Any]) -> None:
        """`parts` describe the sweep. Files that were made with others are refused."""
        digests = {
            name: sha256(json.dumps(x).encode()).hexdigest()[:6] for name, x in parts.items()
        }
        self.id = "-".join(digests.values())
        self.finished: pd.DataFrame | None = None
        self.units: dict[Key, dict[str, Any]] = {}
        self._output, self._parts = None if output is None else check_writable(output), list(parts)
        if self._output is None:
            return
        if self._output.suffix.lower() != ".csv":
            raise ValueError(f"output is written as CSV, so must end in .csv, got {output}")
        self._journal = self._output.with_name(self._output.name + ".partial")
        if _journal.has_content(self._output):
            table = tables.read(self._output)
            if "sweep" not in table or table.empty:
                raise ValueError(f"{output} exists and is not a sweep's table: use another file")
            self._check_id(self._output, str(table.sweep.iloc[0]))
            self.finished = table
        if _journal.has_content(self._journal):
            fields = {"unit", "figures", "failures", "checksum"}
            contents = _journal.read(self._journal, _FORMAT, VERSION, "unfinished sweeps", fields)
            self._check_id(self._journal, str(contents.header.get("sweep")))
            if any(x["checksum"] != _checksum(x["unit"], x) for x in contents.entries):
                raise ValueError(f"{self._journal} is damaged: delete it to begin again")
            _journal.mend(self._journal, contents)
            self.finished = None
            self.units = {tuple(entry["unit"]): entry for entry in contents.entries}

    def add(self, key: Key, result: dict[str, Any]) -> None:
        if self._output and not any(result["failures"]):  # what failed is tried again
            header = {"format": _FORMAT, "version": VERSION, "sweep": self.id}
            _journal.append(
                self._journal, header, {"unit": key, **result, "checksum": _checksum(key, result)}
            )
        self.units[key] = result

    def finish(self, table: pd.DataFrame) -> None:
        if self._output is None:
            return
        tables.write(table, self._output)
        if not any(any(unit["failures"]) for unit in self.units.values()):
            self._journal.unlink(missing_ok=True)

    def _check_id(self, path: Path, stored: str) -> None:
        if stored != self.id:
            pairs = zip(self._parts, self.id.split("-"), stored.split("-"), strict=False)
            other = " and ".join(name for name, ours, theirs in pairs if ours != theirs)
            raise ValueError(
                f"{path} is from a sweep with other {other or 'settings'}: use another file, or "
                "delete that one"
            )


def _checksum(key: Any, result: dict[str, Any]) -> int:
    return crc32(json.dumps([key, result["figures"], result["failures"]]).encode())

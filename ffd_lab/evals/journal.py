"""The results file: JSON Lines, one line for the run and then one for each finished sample."""

import json
import os
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd

from ffd_lab._files import PathLike, check_writable, read_json_lines, replacing
from ffd_lab.evals.samples import Sample

VERSION = 1
_FORMAT = "ffd_lab.evals"
_MUST_MATCH = ("model", "revision", "model_dtype", "weights", "settings")


class Journal:
    """Finished samples. With a path, each is on disk before the next begins."""

    def __init__(self, path: PathLike | None, header: dict[str, Any]) -> None:
        self._path = None if path is None else check_writable(path)
        self.header = json.loads(json.dumps({"format": _FORMAT, "version": VERSION, **header}))
        self._entries: dict[tuple[str, int], dict[str, Any]] = {}
        if self._path and self._path.exists() and self._path.stat().st_size:
            stored, entries, whole = _read(self._path)
            for name in _MUST_MATCH:
                if stored.get(name) != self.header[name]:
                    raise ValueError(
                        f"{path} is for other {name}, {stored.get(name)}: use another file"
                    )
            self._entries = {(entry["task"], entry["sample"]): entry for entry in entries}
            if not whole:
                self._write_all([stored, *entries])

    def has(self, sample: Sample) -> bool:
        entry = self._entries.get((sample.task, sample.index))
        if entry and entry["fingerprint"] != _fingerprint(sample):
            raise ValueError(
                f"{self._path} holds another sample {sample.index} of {sample.task} (a different "
                "length, seed or text). Use another file"
            )
        return entry is not None

    def add(self, sample: Sample, rows: list[dict[str, Any]]) -> None:
        entry = {"task": sample.task, "sample": sample.index, "fingerprint": _fingerprint(sample)}
        entry |= {"columns": {"tokens": len(sample.prompt), **sample.columns}, "rows": rows}
        if self._path and not (self._path.exists() and self._path.stat().st_size):
            self._write_all([self.header, entry])
        elif self._path:
            with self._path.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps(entry) + "\n")
                file.flush()
                os.fsync(file.fileno())
        self._entries[sample.task, sample.index] = entry

    def table(self, samples: list[Sample]) -> pd.DataFrame:
        return _table(self.header, [self._entries[s.task, s.index] for s in samples])

    def _write_all(self, lines: list[dict[str, Any]]) -> None:
        assert self._path
        with replacing(self._path) as draft:
            draft.write_text(
                "".join(json.dumps(line) + "\n" for line in lines), "utf-8", newline="\n"
            )


def load(path: PathLike) -> pd.DataFrame:
    """The table of all samples in a results file, even of a run that is still going."""
    header, entries, _ = _read(Path(path))
    return _table(header, entries)


def _read(path: Path) -> tuple[dict[str, Any], list[dict[str, Any]], bool]:
    """The header, the entries, and whether the file ends where a line does."""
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
    if header.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a file of ffd_lab's evaluation results")
    if header.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this ffd_lab reads up to "
            f"{VERSION}. Upgrade ffd_lab"
        )
    for place, entry in lines[1:]:
        if missing := {"task", "sample", "fingerprint", "columns", "rows"} - set(entry):
            raise ValueError(f"{place}, lacks {sorted(missing)}")
    # Two runs at once may both have written a sample.
    entries = {(entry["task"], entry["sample"]): entry for _, entry in lines[1:]}
    return header, list(entries.values()), whole


def _table(header: dict[str, Any], entries: list[dict[str, Any]]) -> pd.DataFrame:
    origin = {name: header.get(name) for name in ("model", "revision", "model_dtype")}
    return pd.DataFrame(
        {"task": entry["task"], "sample": entry["sample"], **entry["columns"], **row, **origin}
        for entry in entries
        for row in entry["rows"]
    )


def _fingerprint(sample: Sample) -> str:
    return sha256(json.dumps(list(asdict(sample).values())).encode()).hexdigest()[:16]

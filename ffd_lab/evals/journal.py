"""The results file: JSON Lines, one line for the run and then one for each finished sample."""

import json
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd

from ffd_lab import _journal
from ffd_lab._files import PathLike, check_writable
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
        if self._path and _journal.has_content(self._path):
            contents = _read(self._path)
            stored = contents.header
            for name in _MUST_MATCH:
                if stored.get(name) != self.header[name]:
                    raise ValueError(
                        f"{path} is for other {name}, {stored.get(name)}: use another file"
                    )
            self._entries, self.header = _by_sample(contents), stored
            _journal.mend(self._path, contents)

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
        if self._path:
            _journal.append(self._path, self.header, entry)
        self._entries[sample.task, sample.index] = entry

    def table(self, samples: list[Sample]) -> pd.DataFrame:
        return _table(self.header, [self._entries[s.task, s.index] for s in samples])


def load(path: PathLike) -> pd.DataFrame:
    """The table of all samples in a results file, even of a run that is still going."""
    contents = _read(Path(path))
    return _table(contents.header, list(_by_sample(contents).values()))


def _read(path: Path) -> _journal.Contents:
    fields = {"task", "sample", "fingerprint", "columns", "rows"}
    return _journal.read(path, _FORMAT, VERSION, "evaluation results", fields)


def _by_sample(contents: _journal.Contents) -> dict[tuple[str, int], dict[str, Any]]:
    """Two runs at once may both have written a sample."""
    return {(entry["task"], entry["sample"]): entry for entry in contents.entries}


def _table(header: dict[str, Any], entries: list[dict[str, Any]]) -> pd.DataFrame:
    origin = {name: header.get(name) for name in ("model", "revision", "model_dtype")}
    table = pd.DataFrame(
        {"task": entry["task"], "sample": entry["sample"], **entry["columns"], **row, **origin}
        for entry in entries
        for row in entry["rows"]
    )
    table.attrs["model"] = origin | {"transformers": header.get("transformers")}
    return table


def _fingerprint(sample: Sample) -> str:
    return sha256(json.dumps(list(asdict(sample).values())).encode()).hexdigest()[:16]

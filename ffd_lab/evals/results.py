"""The results file: JSON Lines, one line for the run and then one for each finished sample."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd

from ffd_lab._files import PathLike
from ffd_lab._journal import Entry, Format, Journal
from ffd_lab.evals.samples import Sample

_FIELDS = {"task", "sample", "fingerprint", "columns", "rows"}
FORMAT = Format(
    "ffd_lab.evals", 1, "evaluation results", _FIELDS, lambda x: (x["task"], x["sample"])
)


def load(path: PathLike) -> pd.DataFrame:
    """The table of all samples in a results file, even of a run that is still going."""
    journal = Journal(FORMAT, Path(path))
    if journal.stored is None:
        raise ValueError(f"there are no evaluation results at {path}")
    return table_of(journal.stored, journal.entries.values())


def resume(path: Path | None, header: Entry, samples: Iterable[Sample]) -> Journal:
    """The finished samples, if they are of this model, these settings and these very prompts."""
    journal = Journal(FORMAT, path)
    for name in ("model", "revision", "model_dtype", "weights", "settings"):
        if journal.stored and (stored := journal.stored.get(name)) != header[name]:
            raise ValueError(f"{path} is for other {name}, {stored}: use another file")
    for sample in samples:
        entry = journal.entries.get((sample.task, sample.index))
        if entry and entry["fingerprint"] != _fingerprint(sample):
            raise ValueError(
                f"{path} holds another sample {sample.index} of {sample.task} (a different "
                "length, seed or text). Use another file"
            )
    return journal


def entry_of(sample: Sample, rows: list[dict[str, Any]]) -> Entry:
    entry = {"task": sample.task, "sample": sample.index, "fingerprint": _fingerprint(sample)}
    return entry | {"columns": {"tokens": len(sample.prompt), **sample.columns}, "rows": rows}


def table_of(header: Entry, entries: Iterable[Entry]) -> pd.DataFrame:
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

"""A sweep's files: the table at the end, and until then a journal of finished units beside it.

Stored results are used only if they are what this sweep would measure. For built-in rules the
sweep's id says so. A user's rule is measured again to see.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd

from ffd_lab import _legacy, tables
from ffd_lab._files import PathLike, check_writable, has_content, replacing
from ffd_lab._journal import Format, Journal
from ffd_lab.sweeps import measure
from ffd_lab.sweeps.measure import FIGURES
from ffd_lab.sweeps.plan import Batch, Key, Plan, Units

_FIELDS = {"unit", "figures", "failures", "checksum"}
FORMAT = Format("ffd_lab.sweep", 3, "unfinished sweeps", _FIELDS, lambda x: tuple(x["unit"]))
_TOLERANCE: Any = {"rtol": 1e-5, "atol": 1e-7}  # for another machine's rounding


class OtherSweep(ValueError):
    """The file is of another plan."""


class Progress:
    """What a sweep has done, in this run and in earlier ones. Files of another plan are refused.

    Args:
        run: Measures batches of the plan.

    Attributes:
        finished: The table, if an earlier run wrote it and left nothing to try again.
        units: The results so far.
    """

    def __init__(
        self,
        output: PathLike | None,
        plan: Plan,
        run: Callable[[Plan, list[Batch]], Iterator[Units]],
    ) -> None:
        self._plan = plan
        self._run = run
        self._parts = {name: _digest(x) for name, x in plan.description().items()}
        self.id = "-".join(self._parts.values())
        self.finished: pd.DataFrame | None = None
        self.units: Units = {}
        self._output = None if output is None else check_writable(output)
        if self._output is None:
            return
        if self._output.suffix.lower() != ".csv":
            raise ValueError(f"output is written as CSV, so must end in .csv, got {output}")
        self._partial = self._output.with_name(self._output.name + ".partial")
        self._journal = Journal(FORMAT, self._partial)
        self._checked: int | None = None  # when the table that was last checked had been written
        table = self._own_table()
        header = self._journal.stored
        if header:
            self._resume(header)
        elif table is not None and table.failure.isna().all():
            if len(table) != plan.rows():
                raise ValueError(f"{output} has lost or gained rows: use another file")
            self.finished = table
        _legacy.warn_if_sweep_is_old(output, header["version"] if header else None, self.finished)

    def add(self, key: Key, result: dict[str, Any]) -> None:
        self.units[key] = entry = {"unit": key, **result}
        if self._output and not any(result["failures"]):  # what failed is tried again
            self._own_table()
            self._journal.add({"sweep": self.id}, entry | {"checksum": _checksum(entry)})

    def finish(self, table: pd.DataFrame) -> None:
        if self._output:
            self._own_table()
            tables.write(table, self._output)
            if not any(any(unit["failures"]) for unit in self.units.values()):
                self._partial.unlink(missing_ok=True)

    def _resume(self, header: dict[str, Any]) -> None:
        """Take over the journal's units, and write it anew if its header is not today's."""
        families = self._families_to_check(self._partial, header.get("sweep"))
        for key, entry in self._journal.entries.items():
            if entry["checksum"] != _checksum(entry):
                raise ValueError(f"{self._partial} is damaged: delete it to begin again")
            figures = _legacy.upgraded_figures(entry["figures"], header["version"], FIGURES)
            if figures is not None:
                self.units[key] = entry | {"figures": figures}  # type: ignore[index]
        if families:
            batches = self._plan.batches()
            sizes = (
                len(x["failures"]) == len(self._plan.rules(key[2])) for key, x in self.units.items()
            )
            if not self.units.keys() <= {key for keys in batches for key in keys} or not all(sizes):
                raise _refusal(self._partial, "methods or settings")
            stored = self._plan.table(self.units, self.id)
            fresh = self._check_by_measuring(self._partial, header.get("sweep"), stored, families)
            self.units |= {key: {"unit": key, **x} for key, x in fresh.items() if key in self.units}
        if self.units and (header.get("sweep"), header["version"]) == (self.id, FORMAT.version):
            return
        with replacing(self._partial) as draft:
            journal = Journal(FORMAT, draft)
            for entry in self.units.values():
                journal.add({"sweep": self.id}, entry | {"checksum": _checksum(entry)})
        self._journal = Journal(FORMAT, self._partial)

    def _own_table(self) -> pd.DataFrame | None:
        """The output, if it is new since the last look. Another run may write it at any time."""
        if not (self._output and has_content(self._output)):
            return None
        if (written := self._output.stat().st_mtime_ns) == self._checked:
            return None
        table = tables.read(self._output)
        if "sweep" not in table or table.empty:
            raise ValueError(f"{self._output} exists and is not a sweep's table: use another file")
        stored_id = table.sweep.iloc[0]
        if families := self._families_to_check(self._output, stored_id):
            if len(table) != self._plan.rows():
                raise _refusal(self._output, "rows")
            self._check_by_measuring(self._output, stored_id, table, families)
        self._checked = written
        return table

    def _families_to_check(self, path: Path, stored_id: Any) -> list[int]:
        """The families that only measuring can confirm. A file of another sweep is refused."""
        stored, ours = str(stored_id).split("-"), list(self._parts.values())
        pairs = zip(self._parts.items(), stored, strict=False)
        other = [name for (name, part), theirs in pairs if part != theirs and name != "code"]
        families = self._plan.users_families()
        if _legacy.code_is_among_settings(stored, ours):
            other = [name for name in other if name != "methods or settings"]
            families = list(range(len(self._plan.families)))
        elif len(stored) != len(ours):
            other = other or ["settings"]
        if other:
            raise _refusal(path, " and ".join(other))
        return families

    def _check_by_measuring(
        self, path: Path, stored_id: Any, stored: pd.DataFrame, families: list[int]
    ) -> Units:
        """Measure a stored unit of each family again; or every one, if the code seems changed.

        Returns those that were found to be the same.
        """
        plan = self._plan
        same_code = stored_id == self.id
        batches = [
            keys
            for keys in plan.batches()
            if keys[0][2] in families and any(_has_figures(plan, stored, key) for key in keys)
        ]
        if same_code:
            batches = list({keys[0][2]: keys for keys in batches}.values())
        may_lack = _legacy.metrics_that_may_lack(str(stored_id).split("-"))
        confirmed: Units = {}
        for units in self._run(plan, batches):
            if _agree(plan, stored, units, may_lack):
                confirmed |= units
                continue
            if same_code and not _is_repeatable(plan, tuple(units)):
                continue  # behaviour cannot tell, so the digest decides
            name = plan.families[next(iter(units))[2]][0].name
            raise _refusal(path, f"methods or settings ({name} now gives other figures)")
        return confirmed


def _rows_of(plan: Plan, table: pd.DataFrame, key: Key) -> np.ndarray:
    """A unit's FIGURES in a table, which may have been sorted anew: [rows, FIGURES]."""
    i, layer, j = key
    point = plan.families[j][0].columns()
    is_place = (table.trace == plan.inputs[i].name) & (table.layer == layer)
    rows = table[is_place & (table.method == point["method"])]
    if not (rows.variant == point["variant"]).any():
        point = _legacy.as_described(point)
    rows = rows[rows.variant == point["variant"]]
    rows = rows.assign(value=pd.to_numeric(rows.value, errors="coerce"))
    rows = rows.sort_values(["value", *plan.by], kind="stable")
    return rows.reindex(columns=FIGURES).to_numpy(float)


def _has_figures(plan: Plan, table: pd.DataFrame, key: Key) -> bool:
    """Whether a unit is not left empty. One whose rows are missing counts, and so differs."""
    rows = _rows_of(plan, table, key)
    return not (len(rows) and np.isnan(rows).all())


def _agree(plan: Plan, stored: pd.DataFrame, units: Units, may_lack: Sequence[str] = ()) -> bool:
    """Whether these units now have the figures that are stored. Rows that failed then pass."""
    fresh = plan.table(units, "")
    for key in units:
        old, new = _rows_of(plan, stored, key), _rows_of(plan, fresh, key)
        if old.shape != new.shape:
            return False
        unknown = np.isnan(old) & (np.isnan(old).all(axis=1)[:, None] | np.isin(FIGURES, may_lack))
        if not (np.isclose(old, new, equal_nan=True, **_TOLERANCE) | unknown).all():
            return False
    return True


def _is_repeatable(plan: Plan, keys: Batch) -> bool:
    first, second = (dict(zip(keys, measure.run(plan.task(keys)), strict=True)) for _ in range(2))
    return _agree(plan, plan.table(first, ""), second)


def _refusal(path: Path, what: str) -> OtherSweep:
    return OtherSweep(
        f"{path} is from a sweep with other {what}: use another file, or delete that one"
    )


def _digest(x: Any) -> str:
    return sha256(json.dumps(x).encode()).hexdigest()[:6]


def _checksum(entry: dict[str, Any]) -> int:
    return crc32(json.dumps([entry["unit"], entry["figures"], entry["failures"]]).encode())

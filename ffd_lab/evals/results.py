"""The results file: JSON Lines, one line for the run and then one for each finished sample.

Stored results are used only if they are what this run would give. Built-in rules are trusted by
their description. The model and a user's rules can change unseen, so they are run to find out.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from ffd_lab import _about, _legacy
from ffd_lab._checks import warn
from ffd_lab._files import PathLike, check_writable
from ffd_lab._journal import Entry, Format, Journal
from ffd_lab.evals.decoding import DENSE
from ffd_lab.evals.samples import Sample, length_with_answer, score
from ffd_lab.hf import models
from ffd_lab.methods import Method
from ffd_lab.methods.identity import has_user_code, identify
from ffd_lab.methods.registry import columns_of

Rows: TypeAlias = list[dict[str, Any]]  # of one sample: one for each setting, dense first
# Runs these samples densely and under the settings of these names.
RunSamples: TypeAlias = Callable[[Sequence[Sample], Collection[str]], Iterable[tuple[Sample, Rows]]]

_REPEATS = 3  # more runs that must agree, before a rule counts as free of randomness
_SAME_LOSS = 1e-4  # nats, by which a rule's losses may differ where dense attention's are the same
# Other rounding also tips some of a rule's codes and choices. That may move its losses by this
# share of their distance from dense attention's.
_TIPPED = 0.25


def load(path: PathLike) -> pd.DataFrame:
    """The table of all samples in a results file, even of a run that is still going."""
    try:
        journal = Journal(FORMAT, Path(path), allow_conflicts=True)
        if journal.stored is None:
            raise ValueError(f"there are no evaluation results at {path}")
        table = _table(journal.stored, [*journal.entries.values(), *journal.conflicting])
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {type(error).__name__}: {error}") from None
    if twice := journal.conflicting:
        warn(
            f"two different runs have shared {path}, so it holds some samples twice, such as "
            f"sample {twice[0]['sample']} of {twice[0]['task']}. The table has the rows of both"
        )
    return table


def stored_settings(output: PathLike | None) -> list[str]:
    """The names of the settings in a results file, if there is one."""
    header = None if output is None else Journal(FORMAT, check_writable(output)).stored
    return list((header or {}).get("settings", ()))


class Results:
    """What an evaluation has done, in this run and in earlier ones.

    Args:
        model: What `models.identify` gives. With an `output`, also the model's "probe".
        points: Each setting's columns, as a sweep has them.
    """

    def __init__(
        self,
        output: PathLike | None,
        model: Entry,
        rules: Mapping[str, Method],
        points: Mapping[str, Entry],
    ) -> None:
        self._path = None if output is None else check_writable(output)
        self._model = model
        self._journal = Journal(FORMAT, self._path)
        self._entries = dict(self._journal.entries)
        descriptions = {name: _descriptions(rule) for name, rule in rules.items()}
        self._digests = {  # of the user's own rules
            name: descriptions[name][0]["digest"] for name in rules if has_user_code(rules[name])
        }
        if stored := self._journal.stored:
            self._check_header(stored, model, descriptions)
        settings = {name: forms[0] for name, forms in descriptions.items()}
        header = stored or {"settings": settings, "ffd_lab": _about.VERSION}
        self._header = model | header | {"points": dict(points)}

    def resume(self, samples: Sequence[Sample], run: RunSamples) -> list[Sample]:
        """The samples that are still to do. Stored results that no longer hold are refused."""
        stored = [sample for sample in samples if _key(sample) in self._entries]
        for sample in stored:
            entry = self._entries[_key(sample)]
            if entry["fingerprint"] != _fingerprint(sample):
                raise ValueError(
                    f"{self._path} holds another sample {sample.index} of {sample.task} (a "
                    "different length, seed or text). Use another file"
                )
            if _legacy.was_scored_otherwise(sample.metric):
                for row in entry["rows"]:
                    row["score"] = score(sample, row["prediction"])
        self._check_by_running(stored, run)
        return [sample for sample in samples if _key(sample) not in self._entries]

    def add(self, sample: Sample, rows: Rows) -> None:
        entry = {
            "task": sample.task,
            "sample": sample.index,
            "fingerprint": _fingerprint(sample),
            "columns": {"tokens": len(sample.prompt), **sample.columns},
            "rows": rows,
        }
        self._journal.add(self._header, entry)
        self._entries[_key(sample)] = entry

    def table(self, samples: Sequence[Sample]) -> pd.DataFrame:
        return _table(self._header, [self._entries[_key(sample)] for sample in samples])

    def _check_header(self, stored: Entry, model: Entry, descriptions: dict[str, list]) -> None:
        """Refuse a file of another model, or of rules with other names or settings."""
        if other := models.difference(stored, model):
            both = f"{stored.get(other)}, and this one has {model[other]}"
            raise self._refusal(f"a model with other {other}: {both}")
        if models.predicts_otherwise(stored, model):
            raise self._refusal(f"another model: this one {models.PREDICTS_OTHERWISE}")

        def is_same(name: str) -> bool:
            if name in self._digests:
                return settings[name] | {"digest": self._digests[name]} in descriptions[name]
            return settings[name] in descriptions[name]

        settings = stored.get("settings", {})
        if settings.keys() != descriptions.keys() or not all(map(is_same, settings)):
            raise self._refusal(f"other settings, under the names {', '.join(settings)}")

    def _check_by_running(self, stored: list[Sample], run: RunSamples) -> None:
        """Run the shortest stored sample again, and all of them under rules with a new digest."""
        settings = self._header["settings"]
        changed = [name for name, x in self._digests.items() if settings[name].get("digest") != x]
        confirmed = 0
        if stored:
            shortest = min(stored, key=length_with_answer)
            others = [sample for sample in stored if changed and sample is not shortest]
            for some, names in (([shortest], list(self._digests)), (others, changed)):
                for sample, rows in run(some, names):
                    confirmed += self._confirms(sample, rows, changed, run)
        if not changed:
            return
        if self._entries and not confirmed:
            raise ValueError(
                f"{self._path} may be for other settings: the code of {changed[0]} seems to have "
                "changed, and no sample here shows that it gives the stored results. Pass the "
                "stored samples too, or use another file"
            )
        # A digest says that every stored sample holds for it. With none, all are run next time too.
        is_whole = confirmed == len(self._entries)
        noted = {
            x: settings[x] | {"digest": self._digests[x] if is_whole else None} for x in changed
        }
        self._header["settings"] = settings | noted
        self._journal.add(self._header)

    def _confirms(self, sample: Sample, rows: Rows, changed: list[str], run: RunSamples) -> bool:
        """Whether fresh rows show that the stored ones hold. If they show the opposite, refuse."""
        differing = _differing(self._header, self._entries[_key(sample)]["rows"], rows)
        for name in differing or ():
            # Where the results cannot tell, the digest decides.
            if name not in changed and (
                self._may_be_rounding(name, sample) or self._is_random(name, sample, rows, run)
            ):
                continue
            where = f"sample {sample.index} of {sample.task}"
            if name == DENSE:
                raise self._refusal(
                    f"another model: on {where} this one {models.PREDICTS_OTHERWISE}"
                )
            raise self._refusal(f"other settings: {name} now gives other results for {where}")
        return differing is not None and DENSE not in differing

    def _may_be_rounding(self, name: str, sample: Sample) -> bool:
        """Whether this is another machine, on which answers and 16-bit results vary too much."""
        is_other_machine = self._header["probe"] != self._model["probe"]
        is_coarse = not sample.continuation or _dtype(self._header).itemsize < 4
        return name != DENSE and is_other_machine and is_coarse

    def _is_random(self, name: str, sample: Sample, rows: Rows, run: RunSamples) -> bool:
        """Whether further runs under this setting differ from the one that gave `rows`."""
        first = _by_setting(rows)
        for _ in range(_REPEATS):
            ((_, again),) = run([sample], [name])
            second = _by_setting(again)
            if json.dumps(first[DENSE]) == json.dumps(second[DENSE]):  # so rounding is no cause
                if json.dumps(first[name]) != json.dumps(second[name]):
                    return True
            elif name in (_differing(self._header, rows, again) or ()):
                return True
        return False

    def _refusal(self, what: str) -> ValueError:
        return ValueError(f"{self._path} is for {what}. Use another file")


def _descriptions(rule: Method) -> list[Any]:
    """What a results file may say of a rule, the form that is now written first."""
    found = [identify(rule)]
    if config := rule._as_config:  # the same whether it was given as a config or by name
        found.insert(0, _legacy.stored_config(config))
    return json.loads(json.dumps(found))


def _differing(header: Entry, stored: Rows, fresh: Rows) -> list[str] | None:
    """The settings whose fresh rows differ from the stored ones by more than rounding.

    If dense attention's do, the others say nothing, and are left out. None if that is an answer in
    16 bits, where another machine's rounding is enough to choose another word.
    """
    dtype = _dtype(header)
    before, now = _by_setting(stored), _by_setting(fresh)
    noise = _gap(before[DENSE], now.pop(DENSE))
    if noise > models.rounding(dtype):
        return None if "prediction" in before[DENSE] and dtype.itemsize < 4 else [DENSE]
    most_share = max(1e-3, torch.finfo(dtype).eps)  # relative

    def agree(old: Entry, new: Entry) -> bool:
        shares = ["kept", "traffic"] if _legacy.counting(header, old) == "all" else []
        if not all(math.isclose(old[x], new[x], rel_tol=most_share) for x in shares):
            return False
        other_rounding = 4 * noise + _TIPPED * _gap(old, before[DENSE]) if noise else 0
        return _gap(old, new) <= _SAME_LOSS + other_rounding

    return [name for name in now if name not in before or not agree(before[name], now[name])]


def _gap(a: Entry, b: Entry) -> float:
    """How far apart two rows' predictions are, in nats a step. Infinite for different answers."""
    if "prediction" in a:
        return 0 if a["prediction"] == b["prediction"] else math.inf
    x, y = (np.nan_to_num([*row["losses"], row["kl"]], nan=-1, posinf=1e9) for row in (a, b))
    distances = np.abs(x - y)
    return float(max(distances[:-1].mean(), distances[-1]))


def _dtype(header: Entry) -> torch.dtype:
    return getattr(torch, header["model_dtype"])


def _by_setting(rows: Rows) -> dict[str, Entry]:
    return {str(row["setting"]): row for row in rows}


def _table(header: Entry, entries: list[Entry]) -> pd.DataFrame:
    origin = {name: header.get(name) for name in ("model", "revision", "model_dtype")}
    table = pd.DataFrame(
        {"task": entry["task"], "sample": entry["sample"], **entry["columns"]}
        | {"setting": row["setting"], **_point(header, str(row["setting"])), **row}
        | {"counting": _legacy.counting(header, row), **origin}
        for entry in entries
        for row in entry["rows"]
    )
    table.attrs["model"] = origin | {"transformers": header.get("transformers")}
    return table


def _point(header: Entry, setting: str) -> dict[str, Any]:
    """The setting as a sweep would name it."""
    if (point := header.get("points", {}).get(setting)) is None:
        knob, value = _legacy.knob_of_setting(header, setting)
        point = columns_of(setting)
        point |= {"knob": knob, "value": value if math.isnan(point["value"]) else point["value"]}
    pseudo_max = header.get("settings", {}).get(setting, {}).get("pseudo_max")
    earlier = point["method"], point["variant"], header.get("ffd_lab"), pseudo_max
    return point | {"variant": _legacy.variant_now(*earlier)}


def _key(sample: Sample) -> tuple[str, int]:
    return sample.task, sample.index


def _fingerprint(sample: Sample) -> str:
    fields = [x for name, x in vars(sample).items() if name != "shared"]  # it changes no result
    return sha256(json.dumps(fields).encode()).hexdigest()[:16]


def _header_difference(theirs: Entry, ours: Entry) -> str | None:
    if other := models.difference(theirs, ours):
        return f"other {other}"
    if models.predicts_otherwise(theirs, ours):
        return f"a model that {models.PREDICTS_OTHERWISE}"
    return None if theirs.get("settings") == ours["settings"] else "other settings"


def _entry_difference(header: Entry, a: Entry, b: Entry) -> str | None:
    if a["fingerprint"] != b["fingerprint"]:
        return "another prompt"
    differing = _differing(header, a["rows"], b["rows"])
    return f"other results under {differing[0]}" if differing else None


FORMAT = Format(
    name="ffd_lab.evals",
    version=2,
    what="evaluation results",
    fields={"task", "sample", "fingerprint", "columns", "rows"},
    key=lambda entry: (entry["task"], entry["sample"]),
    header_difference=_header_difference,
    entry_difference=_entry_difference,
)

"""All that earlier releases' files need. docs/reference.md says what each version changed.

Nothing else in the package asks how old a file is.
"""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ffd_lab._checks import warn
from ffd_lab.config import PRESETS, Config, settings_of

if TYPE_CHECKING:
    import pandas as pd

# Settings. One that a release adds is stored only where it is not the default, so that files and
# digests of the settings before it stay as they were.

_FIRST_SETTINGS = {"delta", "bits", "quantizer", "residual", "page_size", "block_size"}
_FIRST_SETTINGS |= {"pseudo_max", "sink_tokens", "keep_last_page", "compensate"}


def added_setting(default: Any) -> Any:
    """The dataclass field of a setting that a released rule has gained."""
    return dataclasses.field(default=default, metadata={"added": True})


def unstored_fields(x: Any) -> set[str]:
    """The added settings of a config or a rule that have their defaults."""
    fields = dataclasses.fields(x)
    if isinstance(x, Config):
        added = [item for item in fields if item.name not in _FIRST_SETTINGS]
    else:
        added = [item for item in fields if item.metadata.get("added")]
    return {item.name for item in added if getattr(x, item.name) == item.default}


def stored_config(config: Config) -> dict[str, Any]:
    """A config's settings as files and digests hold them."""
    unstored = unstored_fields(config)
    return {name: x for name, x in settings_of(config).items() if name not in unstored}


# Before 0.2, `fast` did not sample. That form is now its variant "sample=False".

_HARD_CUT = "sample=False"
_FAST = ("fast", "fast-calibrated")


def as_described(point: dict[str, Any]) -> dict[str, Any]:
    """A point's columns for a sweep's id, in which the earlier `fast` is what it was."""
    if "sample" in point:  # a config that does not sample leaves this setting out
        return point
    rest = [x for x in point["variant"].split(" ") if x != _HARD_CUT]
    return point | {"variant": " ".join(rest) or "default"}


def stored_name(name: Any, stored: Collection[str]) -> Any:
    """An evaluation's setting, under the name that it has in a file of the earlier `fast`."""
    earlier = str(name).replace(f",{_HARD_CUT}", "")
    return earlier if earlier != str(name) and earlier in stored else name


def variant_now(method: Any, variant: Any, version: Any, pseudo_max: Any) -> Any:
    """What a row that this `version` of the package wrote would be called today."""
    # Under a name of the user's, it is known by the pseudo-max that no other preset has.
    is_fast = method in _FAST or (pseudo_max == "sampled" and method not in (*PRESETS, "narrow"))
    is_earlier = not isinstance(version, str) or version.startswith("0.1")
    if not (is_earlier and is_fast) or "sample=" in variant:
        return variant
    words = [] if variant == "default" else variant.split(" ")
    targets = [x for x in words if x.startswith("target_")]
    return " ".join([*(x for x in words if x not in targets), _HARD_CUT, *targets])


def apart_from_sampling(rows: "pd.DataFrame") -> "pd.DataFrame":
    """In a mixture of releases, keep the earlier `fast` off the curve of today's."""
    if "ffd_lab" not in rows or rows.ffd_lab.nunique(dropna=False) < 2:
        return rows
    columns = rows.reindex(columns=["method", "variant", "ffd_lab", "pseudo_max"])
    return rows.assign(variant=[variant_now(*row) for row in columns.itertuples(index=False)])


# Exported scripts hold pickled rules, which name the modules that they came from.

_MOVED_MODULES = {
    "presets": ("narrow",),
    "indexed": ("fitted", "vattention"),
    "peers": ("kivi", "oracles", "tidal"),
}


def alias_moved_modules() -> None:
    for new, old_names in _MOVED_MODULES.items():
        for old in old_names:
            sys.modules[f"ffd_lab.methods.{old}"] = sys.modules[f"ffd_lab.methods.{new}"]


# GPU tuning


def tuning_key(key: str, version: int) -> str:
    """Version 1 tuned only `centered` on one sequence, and its keys did not say so."""
    return key + ", batch 1, blocks of 16" if version == 1 else key


# Sweeps

METRICS_ADDED = {
    2: ("own_kept", "output_cosine", "rank_correlation_16", "tail_traffic", "usual_tail_traffic"),
    3: ("line_traffic", "cache_share"),
}


def upgraded_figures(figures: list, version: int, names: tuple[str, ...]) -> list | None:
    """A stored unit's figures [..., names] with the later metrics empty, or None to measure it."""
    lacking = [name for since, added in METRICS_ADDED.items() if since > version for name in added]
    had = [name for name in names if name not in lacking]
    old = dict(zip(had, np.moveaxis(np.array(figures), -1, 0), strict=True))
    if version == 1 and _may_charge_keys_twice(old["traffic"], old["kept"]).any():
        return None
    empty = np.full_like(old["kept"], np.nan)
    return np.stack([old.get(name, empty) for name in names], axis=-1).tolist()


def warn_if_sweep_is_old(path: Any, version: int | None, table: "pd.DataFrame | None") -> None:
    """Of the `version` of its journal, or its finished table."""
    if version == 1 or (table is not None and METRICS_ADDED[2][0] not in table):
        warn(
            f"an earlier ffd_lab began {path}. What it measured has no "
            f"{', '.join(METRICS_ADDED[2])}, and is wrong for a rule that remembers anything. To "
            "measure all of it anew, use another file"
        )


def blank_partial_metrics(table: "pd.DataFrame") -> None:
    """Where a resumed rule has a later metric for only some layers, their mean would mislead."""
    for name, added in (("tail_traffic", METRICS_ADDED[2]), ("cache_share", METRICS_ADDED[3])):
        lacks = table[name].isna() & table.kept.notna()
        table.loc[lacks.groupby([table.method, table.variant]).transform("any"), [*added]] = np.nan


def code_is_among_settings(stored_id: list[str], sweep_id: list[str]) -> bool:
    """Before a sweep's id had a part for users' code, the part for its settings covered that."""
    return len(stored_id) == 3 < len(sweep_id)


def metrics_that_may_lack(stored_id: list[str]) -> list[str]:
    """In a file with this id, of a user's rule."""
    return [x for added in METRICS_ADDED.values() for x in added] if len(stored_id) == 3 else []


def as_version_1_named(rules: Any) -> Any:
    """Rules as `sweep` takes them. Version 1 named a config after the nearest preset."""
    if isinstance(rules, Mapping):
        return {name: as_version_1_named(x) for name, x in rules.items()}
    if isinstance(rules, list | tuple):
        return [as_version_1_named(x) for x in rules]
    if isinstance(rules, Config):
        return dataclasses.replace(rules, preset_name=None)
    if "config" in getattr(rules, "__dataclass_fields__", ()) and not isinstance(rules, type):
        return dataclasses.replace(rules, config=as_version_1_named(rules.config))  # a calibration
    return rules


def comparable_rows(rows: "pd.DataFrame") -> "pd.DataFrame":
    """Warn of rows whose traffic was counted otherwise, and leave them out of a mixture."""
    current = rows.reindex(columns=["tail_traffic"]).tail_traffic.notna()
    if "counting" in rows:
        earlier = (rows.counting != "all") & (rows.method != "dense")
        how = "without the tail"
    else:
        earlier = ~current & _may_charge_keys_twice(rows.traffic, rows.get("kept", np.nan))
        how = "with keys that a scan had read charged again"
    if not earlier.any():
        return rows
    names = ", ".join(map(str, rows.method[earlier].unique()))
    mixed = current.any()
    fate = "Those rows are left out" if mixed else "They do not compare with newer figures"
    warn(f"an earlier ffd_lab counted the traffic of {names} {how}. {fate}: measure them again")
    return rows[~earlier] if mixed else rows


def _may_charge_keys_twice(traffic: Any, kept: Any) -> Any:
    """Version 1 charged kept keys even if the scan had cost as much as all keys."""
    return traffic - kept >= 0.5 - 1e-4


# Evaluation results


def knob_of_setting(header: dict[str, Any], setting: str) -> tuple[str | None, float]:
    """The knob and its value. Version 1 has them only in the setting's description."""
    described = header.get("settings", {}).get(setting, {})
    return next(iter(described.get("settings", described).items()), (None, np.nan))


def counting(header: dict[str, Any], row: dict[str, Any]) -> str:
    """Whether a row counts "all" bytes and tokens, or as an "earlier" release did."""
    described = header.get("settings", {}).get(str(row["setting"]))
    if "tail_traffic" in row or described is None:
        return "all"
    name = described.get("method", "paper")  # a config's description has none
    left_out_the_tail = name.removesuffix("-calibrated") in PRESETS
    if left_out_the_tail or _may_charge_keys_twice(row["traffic"], row["kept"]):
        return "earlier"
    return "all"


def was_scored_otherwise(metric: str) -> bool:
    """Whether stored answers must be scored again: "edit" was once Levenshtein's distance."""
    return metric == "edit"


def comparable_shares(table: "pd.DataFrame") -> "pd.DataFrame":
    """An evaluation's rows, with shares that were counted otherwise blank in a mixture."""
    if "counting" not in table or not (earlier := table.counting != "all").any():
        return table
    mixed = "tail_traffic" in table and bool(table.tail_traffic.notna().any())
    fate = "They are left empty" if mixed else "They do not compare with newer figures"
    names = ", ".join(map(str, table.setting[earlier].unique()))
    warn(f"an earlier ffd_lab counted kept and traffic of {names} without the tail. {fate}")
    shares = {name: table[name].mask(earlier & mixed) for name in ("kept", "traffic")}
    return table.assign(**shares, counting=np.where(earlier, "earlier", "all"))

"""From methods and lists of settings to the points of a sweep."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ffd_lab._checks import check_memory
from ffd_lab.methods.base import Method
from ffd_lab.methods.combined import CHOICES, Combined, suffix
from ffd_lab.methods.identity import as_cell, assignments, digest
from ffd_lab.methods.registry import combine, get, lacks_value

_POINT_BYTES = 4000
_ROW_BYTES = 1500


class Point(NamedTuple):
    """One setting of one rule, or why it cannot be made."""

    name: str
    variant: str
    settings: dict[str, Any]  # the knob first
    method: Method | None
    failure: str | None = None
    replicates: str = ""  # the names of the settings to average over

    def columns(self) -> dict[str, Any]:
        knob, value = next(iter(self.settings.items()))
        place = {"method": self.name, "variant": self.variant or "default"}
        return place | {"knob": knob, "value": value} | self.settings


class _Entry(NamedTuple):
    name: str | None  # if the user gave one
    rule: Method
    wants_range: bool


def families(methods: Any, grid: Mapping[str, Any], rows: int = 1) -> list[list[Point]]:
    """The points, in families that differ only in their knob. Each will have `rows` rows."""
    lists = {name: as_list(name, values) for name, values in grid.items()}
    entries = _with_each_part(_entries(methods), lists)
    check_known([entry.rule for entry in entries], lists)
    found: dict[tuple[str, str], dict[Any, Point]] = {}
    count = 0
    for name, rule, wants_range in entries:
        axes = {key: values for key, values in lists.items() if key in rule.settings()}
        if isinstance(rule, Combined):
            axes = {key: values for key, values in axes.items() if key not in CHOICES}
        if wants_range:
            axes.setdefault(rule.knob, list(rule.usual_values()))
        count += math.prod(map(len, axes.values()))
        what = f"a grid of {count:,} points and {count * rows:,} rows"
        check_memory(what, count * (_POINT_BYTES + _ROW_BYTES * rows))
        combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
        points = [_point(name, rule, changes) for changes in combinations]
        _check_each_value_works(axes, combinations, points)
        for point in points:
            family = found.setdefault((point.name, point.variant), {})
            family.setdefault(point.settings[rule.knob], point)
            _check_same_rule(next(iter(family.values())), point)
    return [list(family.values()) for family in found.values()]


def check_known(rules: list[Method], grid: Iterable[str]) -> None:
    known = dict.fromkeys(name for rule in rules for name in rule.settings())
    if unknown := [name for name in grid if name not in known]:
        raise ValueError(f"no method here has the setting {unknown[0]!r}: they have {list(known)}")


def applies(setting: str, rule: Method, rules: Iterable[Method]) -> bool:
    """A setting applies to the rules that have it. A part that none has applies to all."""
    if setting in rule.settings():
        return True
    return setting in CHOICES and not any(setting in other.settings() for other in rules)


def as_list(name: str, values: Any) -> list[Any]:
    """One value or several, as a list with no repeats."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    with suppress(TypeError):
        check_memory(f"{name}, with {len(values):,} values,", 100 * len(values))  # type: ignore[arg-type]
    if not (items := list(values)):
        raise ValueError(f"{name} is empty")
    with suppress(TypeError):  # not all values can be hashed
        return list(dict.fromkeys(items))
    return items


def _entries(methods: Any) -> list[_Entry]:
    if isinstance(methods, Mapping) and methods:
        named = list(methods.items())
    else:
        named = [(None, given) for given in as_list("methods", methods)]
    entries = []
    for name, given in named:
        rule = given if isinstance(given, Combined) else get(given)
        entries.append(_Entry(None if name is None else str(name), rule, lacks_value(given)))
    # Calibrations of one config have one name, so their files tell them apart.
    files = [i for i, (name, x) in enumerate(named) if name is None and str(x).endswith(".json")]
    names = [entries[i].rule.name for i in files]
    for i, name in zip(files, names, strict=True):
        if names.count(name) > 1:
            entries[i] = entries[i]._replace(name=f"{name}:{Path(named[i][1]).stem}")
    return entries


def _with_each_part(entries: list[_Entry], lists: Mapping[str, list[Any]]) -> list[_Entry]:
    """A rule for each choice of parts. These come first, since they decide its other settings."""
    for part in (part for part in CHOICES if part in lists):
        rules = [entry.rule for entry in entries]
        before, entries = entries, []
        for entry in before:
            is_combined = isinstance(entry.rule, Combined)
            is_users_setting = part in entry.rule.settings() and not is_combined
            if is_users_setting or not applies(part, entry.rule, rules):
                entries.append(entry)
                continue
            for x in lists[part]:
                rule = combine(entry.rule, **{part: x})
                is_named = entry.name not in (None, entry.rule.name)
                name = f"{entry.name}{suffix({part: x})}" if is_named else None
                has_new_knob = rule.knob != entry.rule.knob
                entries.append(_Entry(name, rule, entry.wants_range or has_new_knob))
    return entries


def _point(name: str | None, rule: Method, changes: dict[str, Any]) -> Point:
    method = failure = None
    try:
        changed = rule.replace(**changes)
    except ValueError as error:
        failure = f"ValueError: {error}"
        changed = rule
        settings = rule._stored_settings() | changes
        variant = rule.variant() | {key: x for key, x in changes.items() if key != rule.knob}
    else:
        method = get(changed) if isinstance(changed, Combined) else changed
        settings = changed._stored_settings()
        variant = changed.variant()
    declared = as_list("replicates", rule.replicates or "")
    return Point(
        name=changed.name if name is None else name,
        variant=" ".join(assignments(variant)),
        settings={key: as_cell(x) for key, x in settings.items()},
        method=method,
        failure=failure,
        replicates=" ".join(key for key in list(settings)[1:] if key in declared),
    )


def _check_each_value_works(
    axes: dict[str, list[Any]], combinations: list[dict[str, Any]], points: list[Point]
) -> None:
    """Two values may clash, which fails that point alone. One that never works is a mistake."""
    pairs = list(zip(points, combinations, strict=True))
    for name in axes:
        working = {id(used[name]) for point, used in pairs if not point.failure}
        for point, used in pairs:
            if id(used[name]) not in working:
                raise ValueError(f"{point.name}: {str(point.failure).removeprefix('ValueError: ')}")


def _check_same_rule(first: Point, second: Point) -> None:
    """Points of one name and variant make one curve, so must differ in the knob alone."""
    a, b = first.method, second.method
    if a is None or b is None or a is b:
        return
    if type(a._scanning_rule) is not type(b._scanning_rule) or _hidden(a) != _hidden(b):
        raise ValueError(
            f"two different methods are called {first.name!r}: name them in a dictionary"
        )


def _hidden(method: Method) -> Any:
    """What tells two rules apart though their settings read the same."""
    by_head = getattr(method._scanning_rule, "delta", None)
    return digest([*list(method.settings().values())[1:], isinstance(by_head, Mapping) and by_head])

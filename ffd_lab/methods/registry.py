"""Rules by name: the one list of them, and how a name is written and read.

A name is NAME, NAME:VALUE or NAME:VALUE,SETTING=X. NAME may end in parts, as "quest+kv8" does.
"""

import dataclasses
import inspect
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from ffd_lab.config import Config
from ffd_lab.methods import indexed, peers
from ffd_lab.methods.base import Method, Parts
from ffd_lab.methods.calibrated import Calibration
from ffd_lab.methods.combined import CHOICES, SUFFIXES, Combined
from ffd_lab.methods.fathom import Fathom
from ffd_lab.methods.identity import as_cell, assignments
from ffd_lab.methods.openattention import OpenAttention
from ffd_lab.methods.presets import Narrow, Preset

MethodLike: TypeAlias = Method | type[Method] | Config | str | os.PathLike[str]
M = TypeVar("M", bound=type[Method])

_DESCRIPTIONS = {"name", "gqa", "values", "needs_history", "evicts"}
_DESCRIPTIONS |= {"stateful", "replicates", "shared_scan"}
_BUILT_IN: dict[str, Method] = {
    method.name: method
    for method in (
        *(Preset(preset=name) for name in ("released", "paper", "centered", "lean")),
        Preset.of(Config.fast()),
        Narrow(),
        peers.StreamingLLM(),
        peers.H2O(),
        peers.Quest(),
        peers.QuestEnds(),
        peers.SparQ(),
        peers.SparQTuned(),
        peers.Twilight(),
        peers.BLASST(),
        peers.KIVI(),
        indexed.DoubleSparsity(),
        indexed.PQCache(),
        indexed.VAttention(),
        indexed.RaBitQCache(),
        peers.TidalDecode(),
        Fathom(),
        OpenAttention(),
        peers.OracleTopK(),
        peers.OracleTopP(),
        peers.OracleTopDelta(),
    )
}
_registered = dict(_BUILT_IN)


def register(rule: M) -> M:
    """A class decorator that makes a rule known by its name. Running it again replaces the rule."""
    method = get(rule)
    if method.name in _BUILT_IN:
        raise ValueError(f"{method.name!r} is a built-in rule: choose another name")
    if not re.fullmatch(r"[^:,]+", method.name):
        raise ValueError(f"a rule's name cannot be empty or hold ':' or ',', got {method.name!r}")
    _registered[method.name] = method
    return rule


def names(*, built_in: bool = False) -> list[str]:
    """The registered rules, or only those that come with the package."""
    return list(_BUILT_IN if built_in else _registered)


def get(method: MethodLike) -> Method:
    """A rule from itself, its class, a `Config`, a calibration's file, or its name.

    A name may carry the knob's value and other settings: "quest:0.2,block_size=32".
    """
    if isinstance(method, Config):
        return Preset.of(method)
    if isinstance(method, os.PathLike) or (isinstance(method, str) and method.endswith(".json")):
        return Calibration.load(method)
    if isinstance(method, str):
        return _named(method)
    if isinstance(method, type) and issubclass(method, Method):
        kind = method
        try:
            method = kind()
        except TypeError as error:
            raise ValueError(
                f"{kind.__name__} needs scan, select and a default for each setting: {error}"
            ) from None
    if isinstance(method, Combined):
        return method.rule if method.changes == Parts() else method
    if not isinstance(method, Method):
        raise ValueError(
            "a method must be a Config such as Config.fast(), a name such as 'quest:0.1', or "
            f"a subclass of Method, got {method!r}"
        )
    return _checked(method)


def combine(
    scan: MethodLike,
    select: str | None = None,
    *,
    kv_bits: int | None = None,
    rest: str | None = None,
) -> Method:
    """A rule from one rule's scan and other parts. Each part that is left out stays the rule's own.

    Its name shows the parts that changed, as "pqcache+top-delta+kv8+sample" does, and `get` takes
    that name. Unless `scan` gives its knob a value, a sweep runs it over the usual range.

    A rule that already has a top-k or a top-p keeps its own form of it. With top-p and top-δ, a
    scan other than FFD's or an oracle's also keeps the first 4 and the newest 64 tokens. Here top-δ
    sums the total weight over the whole scan. With 8 bits, each page that has a kept key costs its
    center and step. With no threshold, a sample is at most about as large as what was kept. A sweep
    can turn the parts too, as in `kv_bits=[16, 8]`.

    Args:
        scan: Any rule. Under another selection its fixed sink and recent tokens are still kept, but
            a window that grew with its budget is not.
        select: "top-k" with the knob `budget`, "top-p" with `p`, or "top-delta" with `delta`, in
            nats below the head's total weight as in `fast`.
        kv_bits: How the kept keys and values are stored: 16, as most rules do, or 8 as `fast` does.
        rest: What stands for the skipped tokens: "drop" for nothing, as most rules have it; "mean"
            for their estimated weight on the mean value; or "sample" for a weighted sample of them.
    """
    rule = scan if isinstance(scan, Combined) else get(scan)
    if not isinstance(rule, Combined):
        rule = Combined(rule, Parts(), has_no_value=lacks_value(scan))
    given = {"select": select, "kv_bits": kv_bits, "rest": rest}
    found = rule._replace({part: x for part, x in given.items() if x is not None})
    if found.knob != rule.knob or lacks_value(scan):
        return found
    return found.replace(**{rule.knob: rule.settings()[rule.knob]})


def lacks_value(method: MethodLike) -> bool:
    """Whether it is a class, or a name or a combination that gives its knob no value."""
    if isinstance(method, str) and not method.endswith(".json"):
        name, value, changes = parse_name(method)
        return value is None and ".json+" not in name and get(method).knob not in changes
    return isinstance(method, type) or (isinstance(method, Combined) and method.has_no_value)


def one_setting(rule: Method) -> Method:
    """The rule at its knob's present value, so that no sweep runs it over the usual range."""
    if isinstance(rule, Combined):
        return get(dataclasses.replace(rule, has_no_value=False))
    return rule


def _named(text: str) -> Method:
    name, value, typed = parse_name(text)
    rule, asked = _without_suffixes(name)
    own = rule.settings()
    asked |= {x: parse_value(typed.pop(x)) for x in CHOICES if x in typed and x not in own}
    if asked:
        first = {x: typed.pop(x) for x in list(own)[1:] if x in typed}  # these can decide its parts
        rule = _with_typed(rule, first)
        if not isinstance(rule, Combined):
            rule = Combined(rule, Parts(), has_no_value=True)
        rule = combine(rule, **asked)
    if value is not None:
        typed = {rule.knob: value} | typed
    return one_setting(_with_typed(rule, typed))


def _without_suffixes(name: str) -> tuple[Method, dict[str, Any]]:
    """The rule that a name begins with, and the parts that follow it."""
    if name in _registered:
        return _registered[name], {}
    if name.endswith(".json"):
        return Calibration.load(name), {}
    base, plus, word = name.rpartition("+")
    if not plus:
        raise ValueError(f"there is no method {name!r}: choose from {', '.join(_registered)}")
    if word not in SUFFIXES:
        raise ValueError(f"there is no part {word!r}: choose from {', '.join(SUFFIXES)}")
    rule, asked = _without_suffixes(base)
    part, x = SUFFIXES[word]
    if part in asked:
        raise ValueError(f"{name} gives {part} twice")
    return rule, asked | {part: x}


def _with_typed(rule: Method, typed: Mapping[str, str]) -> Method:
    usual = rule.settings()
    return rule.replace(**{key: parse_value(x, usual.get(key)) for key, x in typed.items()})


def full_name(rule: Method) -> str:
    """The rule as it is typed, with its knob's value and its variant."""
    return format_name(rule.name, rule.settings()[rule.knob], rule.variant())


def format_name(name: str, value: Any = None, settings: Mapping[str, Any] | None = None) -> str:
    """NAME, NAME:VALUE or NAME:VALUE,SETTING=X."""
    typed = "" if value is None else f":{str(as_cell(value)).removesuffix('.0')}"
    return ",".join([name + typed, *assignments(settings or {})])


def parse_name(text: str) -> tuple[str, str | None, dict[str, str]]:
    """The name, the knob's value if there is one, and the other settings, all still as text."""
    first, *others = text.split(",")
    name, colon, value = first.strip().partition(":")
    if not all("=" in other for other in others):
        raise ValueError(f"a method is written NAME:VALUE,SETTING=VALUE, got {text!r}")
    pairs = (other.split("=", 1) for other in others)
    return name, value if colon else None, {setting.strip(): x for setting, x in pairs}


def columns_of(text: str) -> dict[str, Any]:
    """The `method`, `variant` and `value` of a table's row, from a rule's spelling or any name."""
    with suppress(ValueError):
        name, value, settings = parse_name(text)
        if isinstance(number := parse_value(value or ""), int | float):
            variant = " ".join(assignments({key: parse_value(x) for key, x in settings.items()}))
            return {"method": name, "variant": variant or "default", "value": number}
    return {"method": text, "variant": "default", "value": math.nan}


def settings_of(variant: str) -> list[tuple[str, str]]:
    """Each name and value in a variant such as "bits=1 block_size=4"."""
    return re.findall(r"(\w+)=(.*?)(?= \w+=|$)", variant)


def parse_value(text: str, like: Any = None) -> Any:
    """A setting as it is typed: a number, true or false, unless what it is `like` is a word."""
    if isinstance(like, str):
        return text.strip()
    with suppress(ValueError):
        return json.loads(text.strip().lower().replace("inf", "Infinity").replace("none", "null"))
    with suppress(ValueError):
        return float(text)
    return text.strip()


def _checked(method: Method) -> Method:
    kind = type(method)
    own = {name: x for name, x in vars(kind).items() if name not in _DESCRIPTIONS}
    annotated = set(inspect.get_annotations(kind)) - _DESCRIPTIONS
    if not dataclasses.is_dataclass(kind) or (annotated and "__dataclass_fields__" not in own):
        raise ValueError(f"{kind.__name__} must be a dataclass: put @dataclass above the class")
    for name, x in own.items():
        if isinstance(x, int | float) and name[0].islower() and name not in annotated:
            raise ValueError(
                f"{kind.__name__}.{name} is no setting without a type: write `{name}: "
                f"{type(x).__name__} = {x}`, or name a constant in capitals"
            )
    if taken := sorted(_DESCRIPTIONS & set(method.settings())):
        raise ValueError(f"{kind.__name__}.{taken[0]} is not a setting: leave its type out")
    if method.evicts and not method.needs_history:
        raise ValueError(f"{kind.__name__} evicts, which takes needs_history = True")
    replicates = [method.replicates] if isinstance(method.replicates, str) else method.replicates
    if unknown := set(replicates) - set(list(method.settings())[1:]):
        raise ValueError(
            f"{kind.__name__}.replicates must name settings after the knob, got {min(unknown)!r}"
        )
    method._check_definition()
    if not method.settings():
        raise ValueError(f"{kind.__name__} needs a setting to sweep, such as `budget: float = 0.1`")
    return method

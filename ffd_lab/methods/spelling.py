"""A rule as it is typed and printed: NAME, NAME:VALUE or NAME:VALUE,SETTING=X."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ffd_lab.methods.identity import as_cell


def spell(name: str, value: Any = None, settings: Mapping[str, Any] | None = None) -> str:
    typed = "" if value is None else f":{str(as_cell(value)).removesuffix('.0')}"
    return ",".join([name + typed, *assignments(settings or {})])


def assignments(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name}={as_cell(x)}" for name, x in settings.items()]


def parse(text: str) -> tuple[str, str | None, dict[str, str]]:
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
        name, value, settings = parse(text)
        if isinstance(number := parse_value(value or ""), int | float):
            variant = " ".join(assignments({key: parse_value(x) for key, x in settings.items()}))
            return {"method": name, "variant": variant or "default", "value": number}
    return {"method": text, "variant": "default", "value": math.nan}


def parse_value(text: str, like: Any = None) -> Any:
    """A setting as it is typed: a number, true or false, unless what it is `like` is a word."""
    if isinstance(like, str):
        return text.strip()
    with suppress(ValueError):
        return json.loads(text.strip().lower().replace("inf", "Infinity").replace("none", "null"))
    with suppress(ValueError):
        return float(text)
    return text.strip()

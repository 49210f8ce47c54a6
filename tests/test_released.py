"""Every released name, argument and flag is still there, and can be used as it was."""

import json
import re

import pytest
import surface
from support import ROOT

import ffd_lab as ffd

RELEASED = json.loads((ROOT / "tests/data/surface_0.1.0.json").read_text("utf-8"))


def breaks(old, new):
    """The released arguments that are lost, changed or moved, and new ones that are required."""
    lost = [x for x in old if x not in new]
    moved = [x for i, x in enumerate(old) if " POSITIONAL" in x and new[i : i + 1] != [x]]
    demanded = [x for x in new if x not in old and x.endswith(surface.REQUIRED) and "VAR_" not in x]
    return lost + moved + demanded


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_arguments(module):
    try:
        now = surface.names(module)
    except ImportError as error:
        pytest.skip(str(error))
    for name, arguments in RELEASED[f"ffd.{module}".rstrip(".")].items():
        assert name in now
        assert arguments is None or not breaks(arguments, now[name]), name


def test_flags():
    now, released = surface.flags(), RELEASED["ffd-lab"]
    for flag, (count, required, choices) in released.items():
        assert now[flag][:2] == [count, required], flag
        assert now[flag][2] is None or set(choices) <= set(now[flag][2]), flag
    commands = {flag.removesuffix("--help") for flag in released if flag.endswith("--help")}
    added = [flag for flag in now if flag not in released and now[flag][1]]
    assert not [flag for flag in added if re.split(r"(?<= )(-|argument)", flag)[0] in commands]


def test_rules_and_their_settings():
    for name, settings in RELEASED["rules"].items():
        now = ffd.methods.get(name)
        assert now.knob == next(iter(settings))
        assert settings.items() <= now.settings().items()


@pytest.mark.parametrize(
    "changed",
    [
        lambda a: 0,
        lambda a, b=2: 0,
        lambda a, *, b=1: 0,
        lambda c, a, b=1: 0,
        lambda a, b=1, *, c: 0,
    ],
)
def test_a_break_would_be_noticed(changed):
    old = surface.arguments(lambda a, b=1: 0)
    assert breaks(old, surface.arguments(changed))
    assert not breaks(old, surface.arguments(lambda a, b=1, c=2, *, d=3, **more: 0))

import math

import pytest

from ffd_lab import Config


def test_presets():
    assert Config() == Config.paper(5.0)
    assert Config.released(5).delta == 5 * math.log(2)
    assert Config.released(5) == Config.paper(5 * math.log(2))
    paper, ours = Config.paper(), Config.centered()
    assert (paper.quantizer, paper.residual, paper.block_size) == ("symmetric", "fp8", 128)
    assert (ours.quantizer, ours.residual, ours.block_size) == ("centered", "int8", 16)
    assert (ours.pseudo_max, ours.sink_tokens, ours.keep_last_page) == ("refined", 16, True)


def test_blocks_follow_the_page():
    assert Config.paper(page_size=32).block_size == 32
    assert Config.centered(page_size=8).block_size == 8


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("delta", -1),
        ("delta", math.nan),
        ("delta", "5"),
        ("bits", 3),
        ("bits", True),
        ("quantizer", "uniform"),
        ("residual", None),
        ("page_size", 100),
        ("page_size", 0),
        ("block_size", 256),
        ("block_size", 12),
        ("pseudo_max", "best"),
        ("sink_tokens", -1),
        ("compensate", "yes"),
    ],
)
@pytest.mark.parametrize("preset", ["paper", "released", "centered"])
def test_bad_settings_are_named(preset, name, value):
    with pytest.raises(ValueError, match=name):
        Config.preset(preset, **{name: value})

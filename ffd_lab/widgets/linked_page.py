"""The linked view with all that it can show worked out ahead, for a page that needs no Python."""

from collections.abc import Mapping, Sequence
from typing import Any

from ffd_lab._checks import check_choice, check_integers
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser
from ffd_lab.widgets.scenes import Scenes, about, mapped, shape_of
from ffd_lab.widgets.stops import Place

LARGEST_PAGE = 25e6  # bytes, about what an e-mail takes
_IN_BASE64 = 4 / 3


def fragment(
    trace: Trace, sources: Sequence[Scenes], state: Mapping[str, Any], layers: Any, steps: Any
) -> str:
    """`sources` are the rule and any rival, and `state` is where the page opens if it can."""
    count = len(trace.positions)
    layers = check_integers("layers", trace.layers if layers is None else layers, 0)
    layers = sorted({check_choice("layers", layer, trace.layers) for layer in layers})
    steps = check_integers("steps", range(count) if steps is None else steps, -count, count - 1)
    steps = sorted({step % count for step in steps})
    shapes = {layer: shape_of(trace, layer) for layer in layers}
    kv_heads = {layer: shape["heads"] // shape["group"] for layer, shape in shapes.items()}
    places = [Place(n, i, step) for n in layers for i in range(kv_heads[n]) for step in steps]
    facts = browser.pack(about(trace, layers, steps) | {"lead": state["lead"]})
    data: dict[str, Any] = {"about": facts, "scene": {}, "rival": {}, "overview": {}}
    size = len(facts)
    for role, source in zip(("scene", "rival"), sources, strict=False):
        before, done = size, data[role]
        for place, scene in source.scenes(places, rival=role == "rival", for_page=True):
            done[_key(*place)] = packed = browser.pack(scene)
            size += len(packed)
            # Heads differ, so an early estimate must be far over the limit to stop the work.
            expected = before + (size - before) * len(places) / len(done)
            _check_size(expected, expected / 2, len(layers), len(steps))
    for layer, kv_head in dict.fromkeys(place[:2] for place in places):
        packed = browser.pack(sources[0].overview(layer, kv_head, mapped(steps)))
        data["overview"][_key(layer, kv_head)] = packed
    opening = {
        "layer": state["layer"] if state["layer"] in layers else layers[0],
        "step": state["step"] if state["step"] in steps else steps[-1],
    }
    html = browser.fragment(
        "view-page.js", data | {"shapes": shapes, "state": dict(state) | opening}
    )
    _check_size(len(html) / _IN_BASE64, len(html) / _IN_BASE64, len(layers), len(steps))
    return html


def _key(*numbers: int) -> str:
    return ",".join(map(str, numbers))


def _check_size(expected: float, at_least: float, layers: int, steps: int) -> None:
    if at_least * _IN_BASE64 > LARGEST_PAGE:
        advice = (
            "Choose fewer, as with save_html(path, layers=[...], steps=[-1])"
            if layers * steps > 1
            else "Choose a rule with larger blocks, or a shorter trace"
        )
        raise ValueError(
            f"a page with {layers} layer{'s' * (layers > 1)} and {steps} step{'s' * (steps > 1)} "
            f"would take about {expected * _IN_BASE64 / 1e6:,.0f} MB, and the limit is "
            f"{LARGEST_PAGE / 1e6:g} MB. {advice}"
        )

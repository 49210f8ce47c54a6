"""Controls and pieces of HTML that explorers are made of. They suit light and dark themes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

import ipywidgets

from ffd_lab import traces
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.config import PRESETS, Config
from ffd_lab.traces import Trace
from ffd_lab.widgets.knob import Knob

_CELL = "padding:0 10px 0 0;line-height:1.6;vertical-align:top"
_FITTED = {"description_width": "initial"}


def trace_or_example(trace: Trace | None) -> Trace:
    return traces.example() if trace is None else traces.check_trace(trace)


def source_of(trace: Trace) -> str:
    return str(trace.info.get("model") or f"{trace.info.get('source', 'unnamed')} data")


def row(*children: Any) -> ipywidgets.HBox:
    return ipywidgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "flex-start"})


def button(text: str, action: Callable[..., None]) -> ipywidgets.Button:
    made = ipywidgets.Button(description=text, layout={"width": "auto"})
    made.on_click(action)
    return made


def choice(name: str, options: Iterable[Any], value: Any) -> ipywidgets.Dropdown:
    """`options` are values, or pairs of a label and a value."""
    options = list(options)
    value = check_choice(name, value, [x[1] if isinstance(x, tuple) else x for x in options])
    layout = {"width": "max-content", "margin": "2px 14px 2px 2px"}
    return ipywidgets.Dropdown(
        options=options, value=value, description=name, style=_FITTED, layout=layout
    )


def counter(name: str, value: int, low: int, high: int, width: int = 425) -> ipywidgets.IntSlider:
    layout, style = {"width": f"{width}px", "max_width": "98%"}, {"description_width": "62px"}
    value = check_integer(name, value, low, high)
    return ipywidgets.IntSlider(value, low, high, description=name, style=style, layout=layout)


def delta_knob(delta: float) -> Knob:
    return Knob("δ", check_number("delta", delta, 0, 1000), 0, 1000, 0.1, span=(0, 15))


def place(trace: Trace, layer: int | None, head: int, step: int) -> dict[str, Any]:
    """The menus of the layer, the head and the step."""
    layers = layer_choice(trace, layer)
    heads = head_choice(trace, layers.value, head)
    return {"layer": layers, "head": heads, "step": step_choice(trace, step)}


def pages_of(trace: Trace, purpose: str) -> int:
    if not (pages := (max(trace.positions) + 1) // Config.page_size):
        raise ValueError(
            f"the trace has no page to {purpose}: that takes {Config.page_size} tokens"
        )
    return pages


def layer_choice(trace: Trace, layer: int | None) -> ipywidgets.Dropdown:
    layer = trace.layers[len(trace.layers) // 2] if layer is None else layer
    return choice("layer", trace.layers, check_integer("layer", layer))


def head_choice(trace: Trace, layer: int, head: int) -> ipywidgets.Dropdown:
    heads = trace.layer(layer).q.shape[1]
    return choice("head", range(heads), check_integer("head", head, 0, heads - 1))


def step_labels(trace: Trace) -> list[str]:
    labels = []
    for i, position in enumerate(trace.positions):
        before = " ".join(trace.text(max(0, position - 2), position + 1).split())[-24:]
        labels.append(f"{i}: …{before}" if before else f"{i}: token {position:,}")
    return labels


def step_choice(trace: Trace, step: int) -> ipywidgets.Dropdown:
    steps = len(trace.positions)
    step = check_integer("step", step, -steps, steps - 1) % steps
    return choice("step", zip(step_labels(trace), range(steps), strict=True), step)


def preset_choice(preset: str) -> ipywidgets.Dropdown:
    return choice("preset", PRESETS, preset)


def html_text(text: str) -> str:
    """Users' text for HTML. Dollar signs get an element each, or MathJax would pair them up."""
    safe = escape(text.replace("\n", "↵"))
    return safe.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def html_table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> str:
    """Rows of HTML. The columns in `right` are aligned that way."""
    lines = (
        "".join(
            f"<td style='{_CELL};text-align:{'right' if i in right else 'left'}'>{cell}</td>"
            for i, cell in enumerate(cells)
        )
        for cells in rows
    )
    body = "".join(f"<tr>{line}</tr>" for line in lines)
    return f"<table style='white-space:nowrap'>{body}</table>"


def html_figures(sections: Mapping[str, Mapping[str, str]]) -> str:
    rows: list[tuple[str, str]] = []
    for title, figures in sections.items():
        rows += [(f"<b>{title}</b>", ""), *figures.items()]
    return f"<div style='margin-left:8px'>{html_table(rows, right=[1])}</div>"


def html_passage(content: str, lines: int) -> str:
    """A box of fixed height, so that the page holds still while its text changes."""
    return (
        f"<div style='height:{1.5 * lines}em;line-height:1.5;overflow-y:auto;white-space:pre-wrap;"
        f"overflow-wrap:anywhere;max-width:900px;padding:2px 6px;border:1px solid #8886'>"
        f"{content}</div>"
    )

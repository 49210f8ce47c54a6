"""The explorer of block scores and the threshold."""

import ipywidgets
import numpy as np

from ffd_lab import traces
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.config import PRESETS, Config
from ffd_lab.plots.attention import BlockScores, outcomes
from ffd_lab.reference import Explanation
from ffd_lab.traces import Trace
from ffd_lab.widgets.base import Explorer, html_text

_TOP_BLOCKS = 5
_SHOWN_TOKENS = 24  # of a block, around its strongest
_CELL = "padding:0 10px 0 0;line-height:1.6;vertical-align:top"


def explore(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    step: int = -1,
    preset: str = "centered",
    delta: float = 5.0,
) -> "BlockExplorer":
    """Explore the block scores of a trace, by default the bundled one, from these settings."""
    trace = traces.example() if trace is None else traces.check_trace(trace)
    layer = trace.layers[len(trace.layers) // 2] if layer is None else layer
    steps = len(trace.positions)
    return BlockExplorer(
        trace,
        layer,
        check_integer("head", head, 0, trace.layer(layer).q.shape[1] - 1),
        check_integer("step", step, -steps, steps - 1) % steps,
        check_choice("preset", preset, PRESETS),
        check_number("delta", delta, 0, 1000),
    )


class BlockExplorer(Explorer):
    """Made by `explore`. Setting `.value` of `layer`, `head`, `step`, `preset` or `delta` redraws.

    Attributes:
        explanation: The step that is shown.
    """

    explanation: Explanation

    def __init__(
        self, trace: Trace, layer: int, head: int, step: int, preset: str, delta: float
    ) -> None:
        super().__init__(inches=(7.2, 3.4))
        self._trace = trace
        self._scored: tuple | None = None
        self.layer = _choice("layer", trace.layers, layer, 125)
        self.head = _choice("head", range(trace.layer(layer).q.shape[1]), head, 125)
        self.step = _choice(
            "step", [(_step_label(trace, i), i) for i in range(len(trace.positions))], step, 260
        )
        self.preset = _choice("preset", PRESETS, preset, 160)
        self.delta = ipywidgets.FloatSlider(
            delta,
            min=0,
            max=max(15, delta),
            step=0.1,
            description="δ",
            readout_format=".1f",
            style={"description_width": "45px"},
            layout={"width": "686px", "max_width": "98%"},
        )
        self._numbers, self._blocks = ipywidgets.HTML(), ipywidgets.HTML()
        self._picture = BlockScores(self.figure.add_axes((0.085, 0.135, 0.905, 0.72)))
        choices, wrap = [self.layer, self.head, self.step, self.preset], {"flex_flow": "row wrap"}
        middle = ipywidgets.HBox([self._image, self._numbers], layout=wrap)
        rows = [ipywidgets.HBox(choices, layout=wrap), self.delta, middle, self._blocks]
        self._start([*choices, self.delta], rows)

    def _draw(self) -> None:
        config = Config.preset(self.preset.value, self.delta.value)
        wanted = (self.layer.value, self.step.value, self.preset.value)
        if wanted != self._scored:  # a new δ or head needs no new scores
            self.explanation = self._trace.explain(config, self.layer.value, self.step.value)
            self._scored = wanted
        self.explanation = self.explanation.with_delta(config.delta)
        heads = self.explanation.weights.shape[1]
        if heads != len(self.head.options):  # a model's layers may differ
            self.head.options = range(heads)
        self._picture.show(self.explanation, self.head.value)
        self._numbers.value = _numbers(self.explanation, self.head.value)
        self._blocks.value = _top_blocks(self._trace, self.explanation, self.head.value)


def _choice(name: str, options: object, value: object, width: int) -> ipywidgets.Dropdown:
    sizes = {"style": {"description_width": "45px"}, "layout": {"width": f"{width}px"}}
    return ipywidgets.Dropdown(options=options, value=value, description=name, **sizes)


def _step_label(trace: Trace, step: int) -> str:
    position = trace.positions[step]
    before = " ".join(trace.text(max(0, position - 2), position + 1).split())
    return f"{step}: …{before}" if before else f"{step}: token {position:,}"


def _numbers(step: Explanation, head: int) -> str:
    attended = step.attended[0, head]
    sections = {
        "This head": {
            "blocks kept": f"{attended.sum():,} of {attended.size:,}",
            "wrongly skipped": f"{step.wrongly_skipped[0, head].sum():,}",
            "mass kept": f"{1 - step.skipped_mass[0, head]:.1%}",
            "output error": f"{step.error[0, head]:.3f}",
        },
        "The whole layer": {
            "blocks kept": f"{step.kept_fraction:.1%}",
            "traffic": f"{step.traffic:.1%}",
            "mass kept": f"{1 - step.skipped_mass.mean():.1%}",
            "output error": f"{step.error.mean():.3f}",
        },
        "The cut": {"δ in nats": f"{step.config.delta:.2f}"},
    }
    rows = []
    for title, numbers in sections.items():
        rows.append(_row([f"<b>{title}</b>", ""]))
        rows += [_row(pair, right=(1,)) for pair in numbers.items()]
    return f"<table style='margin-left:8px'>{''.join(rows)}</table>"


def _top_blocks(trace: Trace, step: Explanation, head: int) -> str:
    """The blocks with the most attention, and the tail if it is among them."""
    size, weights, outcome = (
        step.config.block_size,
        step.weights[0, head],
        outcomes(step, (0, head)),
    )
    sealed = len(outcome) * size
    mass = np.append(
        step.block_mass[0, head], weights[sealed:].sum() if len(weights) > sealed else []
    )
    rows = [
        _row([f"<b>{name}</b>" for name in ("tokens", "mass", "outcome", "text")], right=(0, 1))
    ]
    for block in np.argsort(-mass)[:_TOP_BLOCKS]:
        start, in_tail = block * size, block == len(outcome)
        stop = len(weights) if in_tail else start + size
        best = start + int(weights[start:stop].argmax())
        first = max(start, min(best - _SHOWN_TOKENS // 2, stop - _SHOWN_TOKENS))
        cuts = ((first, best), (best, best + 1), (best + 1, min(stop, first + _SHOWN_TOKENS)))
        before, token, after = (html_text(trace.text(*cut)) for cut in cuts)
        fate = "tail, always read" if in_tail else outcome[block]
        text = f"<span style='white-space:pre-wrap'>{before}<mark>{token}</mark>{after}</span>"
        rows.append(_row([f"{start}–{stop - 1}", f"{mass[block]:.1%}", fate, text], right=(0, 1)))
    return f"<table style='white-space:nowrap'>{''.join(rows)}</table>"


def _row(cells: "list[str] | tuple[str, str]", right: tuple[int, ...] = ()) -> str:
    sides = ("right" if i in right else "left" for i in range(len(cells)))
    tags = (
        f"<td style='{_CELL};text-align:{side}'>{cell}</td>"
        for cell, side in zip(cells, sides, strict=True)
    )
    return f"<tr>{''.join(tags)}</tr>"

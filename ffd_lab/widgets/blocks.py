"""The explorer of block scores and the threshold."""

from itertools import pairwise
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from ffd_lab._checks import check_integers
from ffd_lab.config import Config
from ffd_lab.plots.attention import OUTCOMES, BlockScores, block_table, outcomes
from ffd_lab.reference import Explanation
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.parts import html_text
from ffd_lab.widgets.steps import Curves, OneGroup

_TOP_BLOCKS = 3
_SHOWN_TOKENS = 24  # of a block, around its strongest
_PASSAGE_TOKENS = 1200


def explore(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    step: int = -1,
    preset: str = "centered",
    delta: float = 5.0,
    zoom: tuple[int, int] | None = None,
) -> "BlockExplorer":
    """Explore the block scores of a trace, by default the bundled one. `zoom` is (from, to)."""
    return BlockExplorer(parts.trace_or_example(trace), layer, head, step, preset, delta, zoom)


class BlockExplorer(Explorer):
    """Made by `explore`. Its controls are `layer`, `head`, `step`, `preset`, `delta` and `zoom`."""

    _maker = "explore"
    _trace: Trace

    def __init__(
        self,
        trace: Trace,
        layer: int | None,
        head: int,
        step: int,
        preset: str,
        delta: float,
        zoom: tuple[int, int] | None = None,
    ) -> None:
        super().__init__((7.2, 3.0), trace)
        self.layer, self.step = parts.layer_choice(trace, layer), parts.step_choice(trace, step)
        self.head = parts.head_choice(trace, self.layer.value, head)
        self.preset, self.delta = parts.preset_choice(preset), parts.delta_slider(delta)
        tokens = max(trace.positions) + 1
        span = sorted(check_integers("zoom", (0, tokens) if zoom is None else zoom, 0, tokens, 2))
        self.zoom = parts.slider(ipywidgets.IntRangeSlider, "zoom", span, min=0, max=tokens)
        self._group = OneGroup(trace)
        self._curves: tuple[tuple, Curves] | None = None
        self._numbers, self._blocks, self._passage = (ipywidgets.HTML() for _ in range(3))
        with self.figure.styled():
            self._picture = BlockScores(self.figure.add_axes((0.085, 0.145, 0.905, 0.71)))
        choices = [self.layer, self.head, self.step, self.preset]
        middle = parts.row(self._image, self._numbers)
        rows = [parts.row(*choices), self.delta, self.zoom, middle, self._passage, self._blocks]
        self._start([*choices, self.delta, self.zoom], rows)

    @property
    def explanation(self) -> Explanation:
        """The step that is shown, for all heads."""
        config = Config.preset(self.preset.value, self.delta.value)
        return self._trace.explain(config, self.layer.value, self.step.value)

    def table(self) -> pd.DataFrame:
        step, head = self._shown()
        blocks, (start, stop) = block_table(step, head), self._span(step)
        return blocks[blocks.first_token.between(start - step.config.block_size + 1, stop - 1)]

    def _arguments(self) -> dict[str, Any]:
        return parts.values(self, "layer", "head", "step", "preset", "delta", "zoom")

    def _shown(self) -> tuple[Explanation, int]:
        return self._group.explain(**parts.values(self, "preset", "delta", "layer", "head", "step"))

    def _span(self, step: Explanation) -> tuple[int, int]:
        """The zoom, as at least one token that this step sees."""
        (start, stop), tokens = self.zoom.value, step.weights.shape[-1]
        start = min(start, tokens - 1)
        return start, max(start + 1, min(stop, tokens))

    def _draw(self) -> tuple[Any, list[Any]]:
        place = self.layer.value, [self.step.value], self.preset.value
        heads = self._trace.layer(self.layer.value).q.shape[1]
        if heads != len(self.head.options):  # a model's layers may differ
            self.head.options = range(heads)
        if self._curves is None or self._curves[0] != place:
            self._curves = place, Curves(self._trace, *place, spacing=self.delta.step)
        step, head = self._shown()
        self._picture.show(step, head, tokens=(span := self._span(step)))
        figures = self._curves[1].at(self.delta.value)
        self._numbers.value = _numbers(step, head, figures, self.head.value)
        self._blocks.value = _top_blocks(self._trace, step, head)
        self._passage.value = _passage(self._trace, step, head, *span)
        return (place, self.head.value, span), self._picture.moving


def _numbers(step: Explanation, within: int, figures: dict[str, np.ndarray], head: int) -> str:
    attended = step.attended[0, within]
    sections = {
        "This head": {
            "blocks kept": f"{attended.sum():,} of {attended.size:,}",
            "wrongly skipped": f"{step.wrongly_skipped[0, within].sum():,}",
            "mass kept": f"{figures['mass'][head]:.1%}",
            "output error": f"{figures['error'][head]:.3f}",
        },
        "The whole layer": {
            "tokens kept": f"{figures['kept'].mean():.1%}",
            "traffic": f"{figures['traffic'].mean():.1%}",
            "mass kept": f"{figures['mass'].mean():.1%}",
            "output error": f"{figures['error'].mean():.3f}",
        },
        "The cut": {"δ in nats": f"{step.config.delta:.2f}"},
    }
    if not attended.size:
        return f"Nothing is skipped below {step.config.page_size} tokens."
    return parts.html_figures(sections)


def _passage(trace: Trace, step: Explanation, head: int, start: int, stop: int) -> str:
    """The text of the zoom, shaded where it was read. Of a long one, the part with most weight."""
    if trace.tokens is None:
        return ""
    weights, title = step.weights[0, head], ""
    if stop - start > _PASSAGE_TOKENS:
        after_sink = max(start, 16)
        best = after_sink + int(weights[after_sink:stop].argmax())
        start = max(start, best - 40)
        stop, title = min(stop, start + _PASSAGE_TOKENS), " Zoom to choose others."
    read = np.ones(len(weights), bool)
    sealed = step.attended[0, head].repeat(step.config.block_size)
    read[: len(sealed)] = sealed
    edges = [start, *(start + 1 + np.flatnonzero(np.diff(read[start:stop]))), stop]
    styles = ("opacity:0.55", "background:#56B4E966")
    text = "".join(
        f"<span style='{styles[int(read[a])]}'>{html_text(trace.text(a, b))}</span>"
        for a, b in pairwise(edges)
    )
    return f"Tokens {start:,} to {stop - 1:,}, in blue if read.{title}" + parts.html_passage(
        text, 4
    )


def _top_blocks(trace: Trace, step: Explanation, head: int) -> str:
    """The blocks with the most attention, and the tail if it is among them."""
    size, weights, outcome = (
        step.config.block_size,
        step.weights[0, head],
        outcomes(step, (0, head)),
    )
    tail = weights[len(outcome) * size :]
    mass = np.append(step.block_mass[0, head], tail.sum() if len(tail) else [])
    most = np.argpartition(-mass, min(_TOP_BLOCKS, len(mass)) - 1)[:_TOP_BLOCKS]
    rows = [[f"<b>{name}</b>" for name in ("tokens", "mass", "outcome", "text")]]
    for block in most[np.argsort(-mass[most])]:
        start, in_tail = block * size, block == len(outcome)
        stop = len(weights) if in_tail else start + size
        best = start + int(weights[start:stop].argmax())
        first = max(start, min(best - _SHOWN_TOKENS // 2, stop - _SHOWN_TOKENS))
        cuts = ((first, best), (best, best + 1), (best + 1, min(stop, first + _SHOWN_TOKENS)))
        before, token, after = (html_text(trace.text(*cut)) for cut in cuts)
        fate = "tail, always read" if in_tail else OUTCOMES[outcome[block]]
        text = f"<span style='white-space:pre-wrap'>{before}<mark>{token}</mark>{after}</span>"
        rows.append([f"{start}–{stop - 1}", f"{mass[block]:.1%}", fate, text])
    return parts.html_table(rows, right=(0, 1))

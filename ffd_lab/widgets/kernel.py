"""The explorer that steps through one split of the fused kernel."""

from collections.abc import Mapping
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.plots.kernel import SplitScores
from ffd_lab.reference import Explanation, Visit
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.drawn import DrawnExplorer
from ffd_lab.widgets.steps import OneGroup

_PAGES = 12  # in a split, so that each can be seen


def explore_kernel(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    step: int = -1,
    preset: str = "centered",
    delta: float = 5.0,
    split: int = 0,
    visit: int = 0,
) -> "KernelExplorer":
    """Follow one split of the fused loop from page to page. `visit` counts its pages from 0."""
    trace = parts.trace_or_example(trace)
    controls = parts.place(trace, layer, head, step) | {"preset": parts.preset_choice(preset)}
    splits = -(-(pages := parts.pages_of(trace, "scan")) // _PAGES)
    controls["split"] = parts.choice("split", range(splits), split)
    controls["delta"] = parts.delta_knob(delta)
    controls["visit"] = parts.counter("visit", visit, 0, (pages - 1) // splits, 540)
    return KernelExplorer(trace, controls)


class KernelExplorer(DrawnExplorer):
    """Made by `explore_kernel`, whose keywords are its controls."""

    _maker = "explore_kernel"

    def __init__(self, trace: Trace, controls: Mapping[str, Any]) -> None:
        super().__init__((7.2, 3.0), trace, controls)
        self._group, self._splits = OneGroup(trace), len(self.split.options)
        self._story = ipywidgets.HTML(layout={"min_height": "3.2em", "max_width": "900px"})
        with self.figure.styled():
            self._picture = SplitScores(self.figure.add_axes((0.105, 0.145, 0.885, 0.76)))
        moves = [parts.button(text, self._mover(by)) for text, by in (("Back", -1), ("Next", 1))]
        self._start([*self._control_rows(*moves), self._picture_row(), self._story])

    def table(self) -> pd.DataFrame:
        _, _, visits = self._walk()
        return pd.DataFrame(visits[: self.visit.value + 1]).drop(columns="weighted")

    def _mover(self, by: int) -> Any:
        return lambda _: setattr(self.visit, "value", self.visit.value + by)

    def _walk(self) -> tuple[Explanation, int, list[Visit]]:
        now = self._now
        config = Config.preset(now.preset, now.delta)
        step, head = self._group.explain(config, now.layer, now.head, now.step)
        if not (visits := reference.walk(step, head, self.split.value, self._splits)):
            raise ValueError("at this step the text is too short to give this split a page")
        return step, head, visits

    def _draw(self) -> tuple[Any, list[Any]]:
        step, head, visits = self._walk()
        now = min(self.visit.value, len(visits) - 1)
        self._picture.show(step, head, visits, now)
        done, size = visits[: now + 1], step.config.page_size
        read, dense = sum(x.nbytes for x in done), 4 * size * len(done[0].weighted) * len(done)
        sections = {
            f"Split {self.split.value} of {self._splits}": {
                "pages scanned": f"{len(done)} of {len(visits)}",
                "tokens attended": f"{sum(x.kept_tokens for x in done):,}",
                "bytes read": f"{read:,}",
                "dense would read": f"{dense:,}",
            },
            "Its running softmax": {
                "peak": f"{done[-1].peak:.2f}",
                "total": f"{done[-1].total:.3f}",
                "log-sum-exp": f"{done[-1].part().lse:.2f}",
            },
        }
        self._numbers.value = parts.html_figures(sections)
        best = step.scan_scores[0, head, done[-1].page * size :][:size].max()
        self._story.value = _story(
            done, size, best >= step.threshold[0, head], now == len(visits) - 1
        )
        return vars(self._now) | {"delta": None, "visit": None}, self._picture.moving


def _story(done: list[Visit], page_size: int, reaches: bool, is_last: bool) -> str:
    now, before = done[-1], done[-2].peak if len(done) > 1 else -np.inf
    words = f"<b>Page {now.page}.</b> The codes of its {page_size} tokens are scanned. "
    if not now.kept_tokens:
        words += "No block is kept, so no residual or value is read."
    else:
        words += f"{now.kept_tokens} tokens are kept, refined with their residuals, and attended."
        if not reaches:
            words += " This head wanted none: they are for its group, or lie at an end of the text."
    if -np.inf < before < now.peak:
        words += f" The peak rises, so the sums so far shrink by {np.exp(before - now.peak):.3g}."
    if is_last:
        words += " The split ends here, and is merged with the others and the tail."
    return f"<div style='line-height:1.5'>{words}</div>"

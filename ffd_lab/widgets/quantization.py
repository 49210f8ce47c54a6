"""The explorer of one channel's codes, and of the scan's error."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import plots, reference
from ffd_lab.config import Config
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.drawn import DrawnExplorer
from ffd_lab.widgets.steps import OneGroup

_PRESETS = {"symmetric": "paper", "centered": "centered"}


def explore_quantization(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    step: int = -1,
    quantizer: str = "centered",
    bits: int = 2,
    channel: int = 0,
    page: int = 0,
) -> "QuantizationExplorer":
    """Explore what the codes make of one channel of the keys, and of one query head's scores."""
    trace = parts.trace_or_example(trace)
    controls = parts.place(trace, layer, head, step)
    channels = trace.layer(controls["layer"].value).k.shape[2]
    controls["quantizer"] = parts.choice("quantizer", _PRESETS, quantizer)
    controls["bits"] = parts.choice("bits", (1, 2, 4), bits)
    controls["channel"] = parts.counter("channel", channel, 0, channels - 1)
    controls["page"] = parts.counter("page", page, 0, parts.pages_of(trace, "quantize") - 1)
    return QuantizationExplorer(trace, controls)


class QuantizationExplorer(DrawnExplorer):
    """Made by `explore_quantization`, whose keywords are its controls."""

    _maker = "explore_quantization"
    _trace: Trace

    def __init__(self, trace: Trace, controls: Mapping[str, Any]) -> None:
        super().__init__((9, 3.2), trace, controls)
        self._group = OneGroup(trace)
        self._right_shows: Any = None
        with self.figure.styled():
            boxes = (0.07, 0.15, 0.52, 0.75), (0.67, 0.15, 0.32, 0.75)
            self._left, self._right = map(self.figure.add_axes, boxes)
        self._start([*self._control_rows(), self._picture_row()])

    def table(self) -> pd.DataFrame:
        (step, head), k = self._shown(), self._keys()[:, [self.channel.value]]
        pages = reference.seal(k[: step.scan_scores.shape[-1]], step.config)
        tokens = np.arange(pages.codes.size)
        columns = {
            "token": tokens,
            "key": k[tokens, 0].astype(float),
            "code": pages.codes.ravel(),
            "as_scanned": reference.coarse_keys(pages, step.config)[:, 0],
            "exact_score": step.exact_scores[0, head, tokens],
            "scan_score": step.scan_scores[0, head],
        }
        return pd.DataFrame(columns)

    def _shown(self) -> tuple[reference.Explanation, int]:
        now = self._now
        config = Config.preset(_PRESETS[now.quantizer], bits=now.bits)
        return self._group.explain(config, now.layer, now.head, now.step)

    def _keys(self) -> np.ndarray:
        q, k, _ = self._trace.inputs(self.layer.value, self.step.value)
        return k[0, self.head.value * k.shape[1] // q.shape[1]]

    def _draw(self) -> None:
        (step, head), k = self._shown(), self._keys()
        self._left.clear()
        plots.channel_levels(self._left, k, step.config, self.channel.value, page=self.page.value)
        if self._right_shows != (key := vars(self._now) | {"channel": None, "page": None}):
            q = self._trace.inputs(self.layer.value, self.step.value)[0][0, [self.head.value]]
            pages = reference.seal(k[: step.scan_scores.shape[-1]], step.config)
            noise = reference.scan_noise(q.astype(np.float64) * q.shape[1] ** -0.5, pages)
            self._right.clear()
            plots.scan_error(self._right, step, head, noise)
            self._right_shows = key

"""The explorer of one channel's codes, and of the scan's error."""

from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from ffd_lab import plots, reference
from ffd_lab._checks import check_integer
from ffd_lab.config import Config
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.steps import OneGroup

_PRESETS = {"symmetric": "paper", "centered": "centered"}
_CONTROLS = ("layer", "head", "step", "quantizer", "bits", "channel", "page")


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
    given = layer, head, step, quantizer, bits, channel, page
    return QuantizationExplorer(parts.trace_or_example(trace), *given)


class QuantizationExplorer(Explorer):
    """Made by `explore_quantization`, whose keywords are its controls."""

    _maker = "explore_quantization"
    _trace: Trace

    def __init__(
        self,
        trace: Trace,
        layer: int | None,
        head: int,
        step: int,
        quantizer: str,
        bits: int,
        channel: int,
        page: int,
    ) -> None:
        super().__init__((9, 3.2), trace)
        self.layer, self.step = parts.layer_choice(trace, layer), parts.step_choice(trace, step)
        self.head = parts.head_choice(trace, self.layer.value, head)
        self.quantizer = parts.choice("quantizer", _PRESETS, quantizer)
        self.bits = parts.choice("bits", (1, 2, 4), bits)
        if not (pages := (max(trace.positions) + 1) // Config.page_size):
            raise ValueError(
                f"the trace has no page to quantize: that takes {Config.page_size} tokens"
            )

        def counter(name: str, value: int, count: int) -> Any:
            value = check_integer(name, value, 0, count - 1)
            return parts.slider(ipywidgets.IntSlider, name, value, 425, min=0, max=count - 1)

        self.channel = counter("channel", channel, trace.layer(self.layer.value).k.shape[2])
        self.page = counter("page", page, pages)
        self._group = OneGroup(trace)
        self._noise: tuple[tuple, np.ndarray] | None = None
        with self.figure.styled():
            boxes = (0.07, 0.15, 0.52, 0.75), (0.67, 0.15, 0.32, 0.75)
            self._left, self._right = map(self.figure.add_axes, boxes)
        controls = [getattr(self, name) for name in _CONTROLS]
        self._start(controls, [parts.row(*controls[:5]), parts.row(*controls[5:]), self._image])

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

    def _arguments(self) -> dict[str, Any]:
        return parts.values(self, *_CONTROLS)

    def _shown(self) -> tuple[reference.Explanation, int]:
        chosen = parts.values(self, "layer", "head", "step", "bits")
        return self._group.explain(_PRESETS[self.quantizer.value], 5.0, **chosen)

    def _keys(self) -> np.ndarray:
        q, k, _ = self._trace.inputs(self.layer.value, self.step.value)
        return k[0, self.head.value * k.shape[1] // q.shape[1]]

    def _draw(self) -> None:
        (step, head), k = self._shown(), self._keys()
        self._left.clear()
        plots.channel_levels(self._left, k, step.config, self.channel.value, page=self.page.value)
        key = tuple(parts.values(self, *_CONTROLS[:5]).values())
        if self._noise is None or self._noise[0] != key:
            q = self._trace.inputs(self.layer.value, self.step.value)[0][0, [self.head.value]]
            pages = reference.seal(k[: step.scan_scores.shape[-1]], step.config)
            noise = reference.scan_noise(q.astype(np.float64) * q.shape[1] ** -0.5, pages)
            self._right.clear()
            plots.scan_error(self._right, step, head, noise)
            self._noise = key, noise

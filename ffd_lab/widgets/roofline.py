"""The roofline calculator."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import plots, roofline, sweeps
from ffd_lab._checks import check_integer, check_number
from ffd_lab.config import Config
from ffd_lab.plots.style import ORANGE
from ffd_lab.traces import Trace, check_trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.drawn import DrawnExplorer
from ffd_lab.widgets.knob import Knob

_LENGTHS = [1 << power for power in range(10, 21)]


def explore_roofline(
    trace: Trace | None = None,
    *,
    model: str = "llama-3.1-8b",
    card: str | float = "h100",
    preset: str = "centered",
    batch: int = 1,
    tokens: int = 131072,
    kept: float | None = None,
) -> "RooflineExplorer":
    """Model what FFD could gain on a card, given by name or in GB/s.

    `kept` starts at what the preset keeps of `trace` at δ = 5, or without a trace at 5%.
    """
    if kept is None and trace is not None:
        kept = sweeps.sweep(check_trace(trace), Config.preset(preset), progress=False).kept.mean()
    cards: list[Any] = [(f"{name}, {rate:,} GB/s", name) for name, rate in roofline.CARDS.items()]
    if not isinstance(card, str):
        cards.append((f"{check_number('card', card, 1e-3, 1e9):,.0f} GB/s", float(card)))
    batches = {1, 2, 4, 8, 16, 32, 64, check_integer("batch", batch, low=1)}
    lengths = sorted({*_LENGTHS, check_integer("tokens", tokens, low=1)})
    kept = check_number("kept", 0.05 if kept is None else kept, 0, 1)
    controls = {
        "model": parts.choice("model", roofline.MODELS, model),
        "card": parts.choice("card", cards, card),
        "preset": parts.preset_choice(preset),
        "batch": parts.choice("batch", sorted(batches), batch),
        "tokens": parts.choice("tokens", [(f"{n:,}", n) for n in lengths], tokens),
        "kept": Knob("kept", kept, 0, 1, 0.005, percent=True),
    }
    return RooflineExplorer(controls)


class RooflineExplorer(DrawnExplorer):
    """Made by `explore_roofline`, whose keywords are its controls."""

    _maker = "explore_roofline"

    def __init__(self, controls: Mapping[str, Any]) -> None:
        super().__init__((6.6, 3.0), None, controls)
        with self.figure.styled():
            self._ax = self.figure.add_axes((0.095, 0.145, 0.88, 0.76))
        self._start([*self._control_rows(), self._picture_row()])

    def table(self) -> pd.DataFrame:
        # Whole pages only: lengths with different tails would make the lines zigzag.
        pages = np.geomspace(_LENGTHS[0], _LENGTHS[-1], 41) / Config.page_size
        lengths = sorted({*pages.round().astype(int) * Config.page_size, self.tokens.value})
        rows = [{"tokens": n, **self._predict(n)._asdict()} for n in lengths]
        return pd.DataFrame(rows).assign(source="modelled")

    def _predict(self, tokens: int) -> roofline.Prediction:
        now = self._now
        options = {"kept": now.kept, "batch": now.batch, "config": Config.preset(now.preset)}
        return roofline.predict(now.model, now.card, tokens=tokens, **options)

    def _draw(self) -> None:
        self._ax.clear()
        plots.predicted_speedup(self._ax, self.table())
        self._ax.axvline(self.tokens.value, color=ORANGE, linewidth=1)
        found, model = self._predict(self.tokens.value), roofline.MODELS[self.model.value]
        sections = {
            "Modelled ms a token": {
                "weights": f"{found.weights_ms:.2f}",
                "dense attention": f"{model.layers * found.dense_ms:.2f}",
                "FFD attention": f"{model.layers * found.ffd_ms:.2f}",
            },
            "Speed-up at best": {
                "attention alone": f"{found.kernel_speedup:.1f}×",
                "the whole model": f"{found.end_to_end_speedup:.2f}×",
            },
        }
        numbers = 2 * self.batch.value * self.tokens.value * model.layers * model.kv_heads
        sections["Memory"] = {"a dense cache": f"{2 * numbers * model.head_dim / 1e9:,.1f} GB"}
        self._numbers.value = parts.html_figures(sections)

"""The explorer of all layers and heads at once."""

from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from ffd_lab import plots
from ffd_lab.config import Config
from ffd_lab.methods.presets import Preset
from ffd_lab.methods.recorded import Recording
from ffd_lab.plots.rules import heat_map
from ffd_lab.plots.style import COLUMNS, VERMILION
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.blocks import BlockExplorer
from ffd_lab.widgets.steps import Curves

_CONTROLS = ("preset", "layer", "head", "delta")
_WORST_SHOWN = 0.3  # the top of the error's colours, fixed so that they compare across δ


def explore_heads(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    preset: str = "centered",
    delta: float = 5.0,
) -> "HeadExplorer":
    """Explore kept share and error by layer and head, and what one head reads at each step."""
    return HeadExplorer(parts.trace_or_example(trace), layer, head, preset, delta)


class HeadExplorer(Explorer):
    """Made by `explore_heads`, whose keywords are its controls.

    Attributes:
        blocks: The block explorer of the chosen head, once it has been opened.
    """

    _maker = "explore_heads"
    _trace: Trace

    def __init__(
        self, trace: Trace, layer: int | None, head: int, preset: str, delta: float
    ) -> None:
        super().__init__((9, 4.2), trace)
        self.layer = parts.layer_choice(trace, layer)
        self.head = parts.head_choice(trace, self.layer.value, head)
        self.preset, self.delta = parts.preset_choice(preset), parts.delta_slider(delta, 0.5)
        self.blocks: BlockExplorer | None = None
        self._curves: dict[str, dict[int, Curves]] = {}
        self._shortfall: tuple[tuple, np.ndarray] | None = None
        self._below = ipywidgets.VBox()
        self._lay_out()
        worst = parts.button("Go to the worst head", self._guarded(self._go_to_worst))
        opens = parts.button("Show its blocks", self._guarded(self.open_blocks))
        controls = [getattr(self, name) for name in _CONTROLS]
        self._start(controls, [parts.row(*controls[:3], worst, opens), self.delta, self._image])
        self.children = [*self.children, self._below]

    def open_blocks(self) -> None:
        """Show the chosen head's block scores below the maps, at the step of its largest error."""
        chosen = parts.values(self, *_CONTROLS)
        curves = self._curves[self.preset.value][self.layer.value]
        chosen["step"] = curves.worst_step(self.delta.value, self.head.value)
        if self.blocks is None:
            self.blocks = BlockExplorer(self._trace, **chosen)
            self._below.children = [self.blocks]
        for name, value in chosen.items():
            getattr(self.blocks, name).value = value

    def table(self) -> pd.DataFrame:
        preset, layers = self.preset.value, self._trace.layers
        if preset not in self._curves:
            steps = list(range(len(self._trace.positions)))
            self._curves[preset] = {
                layer: Curves(self._trace, layer, steps, preset, self.delta.step)
                for layer in tqdm(layers, preset, unit="layer", delay=5, leave=False)
            }
        found = [self._curves[preset][layer].at(self.delta.value) for layer in layers]
        heads = [len(figures["kept"]) for figures in found]
        columns = {
            "layer": np.repeat(layers, heads),
            "head": np.concatenate([*map(np.arange, heads)]),
        }
        for name in ("kept", "traffic", "mass", "error"):
            columns[name] = np.concatenate([figures[name] for figures in found])
        return pd.DataFrame(columns)

    def _arguments(self) -> dict[str, Any]:
        return parts.values(self, *_CONTROLS)

    def _lay_out(self) -> None:
        table, steps = self.table(), len(self._trace.positions)
        with self.figure.styled():
            self._maps, self._marks = {}, []
            for name, left in (("kept", 0.06), ("error", 0.555)):
                ax = self.figure.add_axes((left, 0.52, 0.43, 0.46))
                self._maps[name] = heat_map(
                    ax, _grid(table, name), name, _WORST_SHOWN * (name == "error")
                )
                ax.set_xlabel("layer (mean over steps)")
                self._marks += ax.plot(
                    [], [], color=VERMILION, linewidth=2, scalex=False, scaley=False
                )
            ax = self.figure.add_axes((0.06, 0.11, 0.92, 0.27))
            self._mask = plots.kept_mask(ax, np.zeros((steps, 1)), max(self._trace.positions) + 1)

    def _go_to_worst(self) -> None:
        worst = (table := self.table()).iloc[table.error.argmax()]
        self.layer.value, self.head.value = int(worst["layer"]), int(worst["head"])

    def _draw(self) -> tuple[Any, list[Any]]:
        table, layer, head = self.table(), self.layer.value, self.head.value
        for name, image in self._maps.items():
            image.set_data(_grid(table, name))
        x, y = self._trace.layers.index(layer) - 0.5, head - 0.5
        for mark in self._marks:
            mark.set_data([x, x + 1, x + 1, x, x], [y, y, y + 1, y + 1, y])
        key = self.preset.value, layer, head
        if self._shortfall is None or self._shortfall[0] != key:
            self._shortfall = key, _shortfall(self._trace, *key)
        self._mask.set_data(self._shortfall[1] <= Config.preset(key[0], self.delta.value).delta)
        self._mask.axes.set_xlabel(f"token position (dark: read for layer {layer}, head {head})")
        return (layer, head), [*self._maps.values(), self._mask, *self._marks]


def _grid(table: pd.DataFrame, name: str) -> pd.DataFrame:
    return table.pivot(index="head", columns="layer", values=name)


def _shortfall(trace: Trace, preset: str, layer: int, head: int) -> np.ndarray:
    """The least δ at which anything in a pixel column is read: [steps, columns]."""
    recording = Recording.of(trace, layer, range(len(trace.positions)), history=False)
    (q, k, _, _), tokens, rule = recording.arrays, max(trace.positions) + 1, Preset(preset=preset)
    by_token = np.full((len(q), tokens), np.inf, np.float32)
    for step, seen in recording.heads(head * len(k) // q.shape[1]):
        scan = rule.scan(seen)
        least = (np.c_[scan.pseudo_max] - scan.scores).min(axis=0)
        least = np.where(scan.notes.always, -np.inf, least).repeat(scan.block_size)
        by_token[step, : len(seen.k)] = least[: len(seen.k)]
    starts = np.linspace(0, tokens, min(tokens, COLUMNS), endpoint=False).astype(int)
    return np.minimum.reduceat(by_token, starts, axis=1)

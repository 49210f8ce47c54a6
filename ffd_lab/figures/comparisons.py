"""Figures that compare rules, from a sweep or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ffd_lab import methods, plots
from ffd_lab._checks import check_choice
from ffd_lab.figures.gallery import results
from ffd_lab.figures.styles import StyledFigure, canvas
from ffd_lab.methods.grid import as_list
from ffd_lab.plots.lines import Lines, legend_beside
from ffd_lab.plots.style import legend_above, log_axis

_MOST_CURVES, _IN_A_PANEL = 7, 5
_FIRST = ("released", "centered", "lean", "fast", "quest-ends", "pqcache", "h2o")


def error_traffic(
    table: pd.DataFrame | None = None,
    *,
    style: str = "icml",
    width: str = "page",
    main: Sequence[str] | None = None,
    **options: Any,
) -> StyledFigure:
    """Each method's front. `error`, `cost`, `labels` and so on are those of `plots.fronts`.

    The large panel has the methods in `main`: by default up to 7, your own first. Any others are in
    small panels below it, in front of those in grey.
    """
    return _fronts(
        results("comparison_8k") if table is None else table, style, width, main, **options
    )


def curves(
    table: pd.DataFrame,
    y: str = "error",
    x: str = "traffic",
    *,
    style: str = "icml",
    width: str = "column",
    **options: Any,
) -> StyledFigure:
    """Any figure against traffic, kept share, length or layer, as `plots.curves` draws it."""
    with canvas(style, width, aspect=_aspect(width)) as (figure, ax):
        plots.curves(ax, table, y, x, legend=False, **options)
        _legend(ax, width)
    return figure


def _fronts(
    table: pd.DataFrame,
    style: str,
    width: str,
    main: Sequence[str] | None,
    *,
    error: str = "error",
    floor: float = 0.005,
    variants: bool = False,
    labels: Mapping[str, str] | None = None,
    cost: str = "traffic",
    bands: bool | None = None,
) -> StyledFigure:
    lines = Lines.of_fronts(table, error, cost, variants, bands)
    large, panels = _panels(list(lines.styles), main)
    across = 3 if width == "page" else 2
    rows, small = -(-len(panels) // across), 0.7
    with canvas(style, width, aspect=_aspect(width) * (1 + small * rows)) as (figure, ax):
        if panels:
            ax.remove()
            top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(1, small * rows)).flat
            ax, below = top.subplots(), bottom.subplots(rows, across, squeeze=False).ravel()
        lines.draw(ax, large, labels=labels, floor=floor)
        _legend(ax, width)
        lines.resampled = ""  # bands would drown a small panel
        for i, panel in enumerate(below if panels else ()):
            if i >= len(panels):
                panel.remove()
                continue
            lines.draw_faintly(panel, large)
            lines.draw(panel, panels[i], labels=labels, floor=floor)
            for line in panel.lines:
                line.set_markersize(0.7 * line.get_markersize())
            log_axis(panel, "x", (1,))
            panel.set(xlabel="", ylabel="")
            legend_above(panel, 2, fontsize="x-small")
    return figure


def _panels(names: list[str], main: Sequence[str] | None) -> tuple[list[str], list[list[str]]]:
    """The curves of the large panel, and those of each small one, kind by kind."""
    built_in = methods.names(built_in=True)

    def kind(name: str) -> str:
        rule = name.partition(":")[0].removesuffix("-calibrated")
        if rule not in built_in:
            return "yours"
        is_ours = isinstance(methods.get(rule), methods.FFD)
        return "ours" if is_ours else "oracles" if rule.startswith("oracle") else "peers"

    if main is None:
        main = sorted(names, key=lambda x: (kind(x) != "yours", x not in _FIRST))[:_MOST_CURVES]
    chosen = [check_choice("main", name, names) for name in as_list("main", main)]
    kinds: dict[str, list[str]] = {}
    for name in (name for name in names if name not in chosen):
        kinds.setdefault(kind(name), []).append(name)
    panels = [x[i : i + _IN_A_PANEL] for x in kinds.values() for i in range(0, len(x), _IN_A_PANEL)]
    return [name for name in names if name in chosen], panels


def _aspect(width: str) -> float:
    return 0.46 if width == "page" else 0.85


def _legend(ax: Any, width: str) -> None:
    if width == "page":
        legend_beside(ax)
    else:
        legend_above(ax, 3)

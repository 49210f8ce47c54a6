"""The marks of the linked view in matplotlib, at the heights that js/marks.js gives them."""

from itertools import compress

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ffd_lab.methods import Method
from ffd_lab.plots.attention import OUTCOMES
from ffd_lab.plots.style import ORANGE, legend_above, literal, log_axis, peaks

HEIGHTS = ("scan score", "where it enters", "exact score", "rule's score")


def height_shown(blocks: pd.DataFrame, asked: str) -> str:
    """The height that was asked for if the rule has it, or else its first."""
    has_threshold = np.isfinite(blocks.threshold).all()
    kinds = list(compress(HEIGHTS, (has_threshold, "kept_from" in blocks, True, not has_threshold)))
    return asked if asked in kinds else kinds[0]


def draw_knob(ax: Axes, rule: Method, stops: list[float]) -> None:
    """Make the knob the y axis, with a line at its value. Blocks at stops[0] are at the top."""
    name = literal(rule.knob.replace("delta", "δ"))
    value = rule.settings()[rule.knob]
    if min(stops) > 0 and max(stops) / min(stops) > 20:
        log_axis(ax, "y")
    ax.axhline(value, color=ORANGE, linewidth=1.8, label=f"{name} = {value:g}")
    ax.update_datalim([(0, stop) for stop in stops])
    ax.autoscale(axis="y")
    ax.yaxis.set_inverted(stops[0] < stops[-1])
    ax.set_ylabel(f"{name} that keeps it")


def draw(ax: Axes, blocks: pd.DataFrame, size: int, height: str) -> None:
    """Rows of the view's table, of `size` tokens each, once the x limits and any knob are set."""
    if height == "where it enters":  # a block that never does lies on the floor
        values = blocks.kept_from.fillna(ax.get_ylim()[0])
    elif height == "exact score":
        values = blocks.exact_score
        ax.set_ylabel("exact score (nats)")
    else:
        values = blocks.scan_score
        ax.set_ylabel("the rule's own score")
    position = np.clip(blocks.first_token.to_numpy() + size / 2, *ax.get_xlim())
    for name, style in OUTCOMES.items():
        x, y = peaks(position, np.where(blocks.outcome == name, values, -np.inf))
        if len(x):
            ax.plot(x, y, linestyle="", markeredgewidth=0, clip_on=False, label=name, **style)
    legend_above(ax, 5)
    ax.set_xlabel("token position")

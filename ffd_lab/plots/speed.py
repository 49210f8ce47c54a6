"""Benchmark tables beside the roofline model."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from ffd_lab.plots.style import BLUE, GREEN, GREY, INK, ORANGE, VERMILION, label_axes
from ffd_lab.roofline import compare

if TYPE_CHECKING:
    import pandas as pd

_SERIES = [(BLUE, "o"), (GREEN, "s"), (ORANGE, "^"), (VERMILION, "D")]


def roofline(ax: Axes, table: "pd.DataFrame", *, call_us: float = 5.0) -> None:
    """Each row's measured times against the model's. Distance above the diagonal is the miss."""
    rows = compare(table, call_us=call_us)
    ax.plot(
        rows.model_dense_ms, rows.dense_ms, "x", color=GREY, markersize=4, label="fastest dense"
    )
    synthetic = rows.target_kept.notna()
    for i, (kept, part) in enumerate(rows[synthetic].groupby("target_kept")):
        color, marker = _SERIES[i % len(_SERIES)]
        label = f"FFD, synthetic, {kept:.0%} kept"
        ax.plot(part.model_ffd_ms, part.ffd_ms, marker, color=color, markersize=4, label=label)
    if len(real := rows[~synthetic]):
        ax.plot(real.model_ffd_ms, real.ffd_ms, "*", color=INK, label="FFD, recorded trace")
    ends = np.array([rows.model_ffd_ms.min(), rows.model_dense_ms.max()])
    ax.plot(ends, ends, color=INK, linewidth=1, label="memory limit (modelled)")
    ax.set(xscale="log", yscale="log")
    ax.legend(frameon=False, fontsize="small")
    label_axes(ax, "modelled time (ms)", "measured time (ms)")


def speedup(ax: Axes, table: "pd.DataFrame", *, call_us: float = 5.0) -> None:
    """Speed-up against length, measured and modelled, for synthetic rows of one shape and batch."""
    rows = compare(table, call_us=call_us).dropna(subset="target_kept").sort_values("tokens")
    if len(rows[["shape", "batch"]].drop_duplicates()) != 1:
        raise ValueError("table must hold synthetic rows of exactly one shape and one batch size")
    for i, (kept, part) in enumerate(rows.groupby("target_kept")):
        color, marker = _SERIES[i % len(_SERIES)]
        ax.plot(part.tokens, part.speedup, color=color, marker=marker, label=f"{kept:.0%} kept")
        ax.plot(part.tokens, part.model_speedup, color=color, linestyle=":")
    ax.plot([], [], color=INK, linestyle=":", label="modelled")
    lengths = rows.tokens.unique()
    ax.set_xscale("log")
    ax.set_xticks(lengths, [f"{n / 1024:g}K" for n in lengths])
    ax.minorticks_off()
    ax.set_ylim(bottom=0)
    ax.legend(frameon=False, fontsize="small", ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    label_axes(ax, "tokens (synthetic)", "speed-up over the fastest dense form")

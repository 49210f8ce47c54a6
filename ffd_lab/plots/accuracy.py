"""Evaluations' summaries."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from ffd_lab._checks import check_choice
from ffd_lab.plots.style import (
    PALE,
    VERMILION,
    check_columns,
    in_order,
    label_axes,
    legend_above,
    literal,
    method_style,
    styles_of,
)


def needle_grid(ax: Axes, summary: pd.DataFrame, setting: str) -> AxesImage:
    """One setting's score at each length and depth."""
    check_columns(summary, "an evaluation of needles", "setting", "length", "depth", "score")
    rows = summary[summary.setting == check_choice("setting", setting, in_order(summary.setting))]
    grid = rows.pivot_table("score", "depth", "length")
    image = ax.imshow(grid, "cividis", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.set_xticks(range(grid.shape[1]), [f"{int(n) / 1024:g}K" for n in grid.columns])
    ax.set_yticks(range(len(grid)), [f"{depth:.0%}" for depth in grid.index])
    for lines, count in ((ax.axhline, len(grid)), (ax.axvline, grid.shape[1])):
        for edge in range(1, count):
            lines(edge - 0.5, color="white", linewidth=0.8)
    ax.set(xlabel="tokens", ylabel="depth of the needle")
    ax.set_title(f"{literal(setting)} ({rows.score.mean():.2f})", size="medium")
    return image


def task_scores(ax: Axes, summary: pd.DataFrame) -> None:
    """Each task's score under each setting. A dagger marks a task that dense attention fails."""
    check_columns(summary, "evals.summary", "task", "setting", "score", "dense_fails")
    tasks = summary.drop_duplicates("task").sort_values("dense_fails", kind="stable")
    settings = styles_of(in_order(summary.setting))
    for i, (setting, style) in enumerate(settings.items()):
        scores = summary[summary.setting == setting].set_index("task").score.reindex(tasks.task)
        style["linestyle"] = ""
        rows = np.arange(len(tasks)) + 0.7 * ((i + 0.5) / len(settings) - 0.5)
        ax.plot(scores, rows, label=literal(setting), **style)
    for row in range(0, len(tasks), 2):
        ax.axhspan(row - 0.5, row + 0.5, color=PALE, alpha=0.35, linewidth=0, zorder=0)
    names = zip(tasks.task, tasks.dense_fails, strict=True)
    ax.set_yticks(range(len(tasks)), [literal(task) + " †" * fails for task, fails in names])
    ax.tick_params(axis="y", length=0)
    ax.set(ylim=(len(tasks) - 0.5, -0.5), xlim=(-0.03, 1.03))
    legend_above(ax, 3)
    label_axes(ax, "score", "")


def token_probabilities(ax: Axes, table: pd.DataFrame) -> None:
    """How sure each setting was of each token that it wrote, and where they first part."""
    check_columns(table, "evals.side_by_side", "setting", "step", "token_id", "probability")
    for setting, part in table.groupby("setting", sort=False):
        ax.plot(part.step, part.probability, label=literal(setting), **method_style(str(setting)))
    tokens = table.pivot(index="step", columns="setting", values="token_id")
    if (differ := tokens.nunique(axis=1, dropna=False) > 1).any():
        ax.axvline(
            differ.argmax().item(), color=VERMILION, linestyle="--", label="first difference"
        )
    ax.set_ylim(0, 1.05)
    ax.locator_params(axis="x", integer=True)
    legend_above(ax, 3)
    label_axes(ax, "new token", "its probability")

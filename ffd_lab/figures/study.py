"""The figures and tables of the project's study of long contexts. figures/study measures them."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import plots, sweeps
from ffd_lab.figures.comparisons import error_traffic
from ffd_lab.figures.gallery import results
from ffd_lab.figures.styles import StyledFigure, canvas
from ffd_lab.plots.style import in_order
from ffd_lab.tables.columns import EMPTY

_LONGEST = "model == 'granite' and length == 32768"
_MAIN = ("released", "centered", "lean", "fast", "quest", "pqcache", "vattention")


def long_error(*, style: str = "icml") -> StyledFigure:
    return error_traffic(_rows("errors").query(_LONGEST), style=style, main=_MAIN)


def long_kl(*, style: str = "icml") -> StyledFigure:
    return _by_case(_rows("kl"), "kl", style)


def long_tasks(*, style: str = "icml") -> StyledFigure:
    figure = _by_case(_rows("tasks"), "score", style)
    for note in (text for ax in figure.axes for text in ax.texts):
        note.set_text(note.get_text().replace("texts", "questions about one haystack"))
    return figure


def tables() -> dict[str, tuple[pd.DataFrame, dict[str, Any]]]:
    """By name, each with its options for export."""
    errors, tasks, paper = _rows("errors"), _rows("tasks"), results("study_paper")
    by_error = _traffic_at(errors, "error", 0.05)
    stored = errors.query(_LONGEST).sort_values("error", key=lambda x: (x - 0.05).abs())
    by_error["cache at 32K"] = (
        stored.groupby("method").cache_share.first().dropna().map("{:.0%}".format)
    )
    here = paper.pivot_table("here", ["item", "measure"], "model", sort=False)
    return {
        "calibration": (_calibrations(results("study_calibration")), {}),
        "long_error": (by_error.fillna("").reset_index(), {}),
        "long_kl": (_traffic_at(_rows("kl"), "kl", 0.005).reset_index(), {}),
        "long_tasks": (_scores(tasks), {}),
        "paper": (
            paper.groupby(["item", "measure"], sort=False)[["paper"]]
            .first()
            .join(here)
            .reset_index(),
            {},
        ),
    }


def _rows(stage: str) -> pd.DataFrame:
    """A peer goes by its own name, whichever form was best."""
    table = results(f"study_{stage}")
    return table.assign(
        method=table.method.str.replace("-ends|-tuned", "", regex=True), variant="default"
    )


def _by_case(table: pd.DataFrame, figure_name: str, style: str) -> StyledFigure:
    """A panel for each model and length. The legend takes the place after the last."""
    parts = table.groupby(["model", "length"])
    rows = len(parts) // 3 + 1
    options: Any = {"rows": rows, "columns": 3, "sharey": True}
    with canvas(style, "page", aspect=0.3 * rows, **options) as (figure, axes):
        for ax, ((model, length), part) in zip(axes.flat, parts, strict=False):
            plots.curves(ax, part, figure_name, legend=False, bands=figure_name == "score")
            ax.set_title(f"{model}, {length:,} tokens", size="medium")
            ax.set_ylabel(ax.get_ylabel() * ax.get_subplotspec().is_first_col())
        lines = {line.get_label(): line for ax in axes.flat for line in ax.lines}
        for ax in axes.flat[len(parts) :]:
            ax.axis("off")
        names = in_order(name for name in lines if not name.startswith("_"))
        ax.legend([lines[name] for name in names], names, loc="center")
    return figure


def _traffic_at(table: pd.DataFrame, name: str, level: float) -> pd.DataFrame:
    """A column for each model and length, with 95% intervals over the texts."""
    columns = {}
    for (model, length), part in table.groupby(["model", "length"]):
        with warnings.catch_warnings(action="ignore"):  # of empty cells, which the table shows
            cells = sweeps.traffic_at(part, level, error=name, interval=True)
        words = cells.apply(lambda x: "{:.3f} ({:.3f} to {:.3f})".format(*x), axis=1)
        words = words.str.replace(" (nan to nan)", "")
        words = words.replace("nan", EMPTY["grid"])
        columns[f"{model}, {length:,}"] = words
    return pd.DataFrame(columns).loc[in_order(table.method)].fillna("").rename_axis("rule")


def _scores(table: pd.DataFrame) -> pd.DataFrame:
    """In points of 100, with the paired 95% interval of the difference from dense attention."""
    rows = []
    for length, part in table.groupby("length"):
        by_task = part.pivot_table("score", "setting", "task", sort=False)
        points: Any = sweeps.summary(part, interval="score", against="dense")
        for x in points.itertuples():
            rule = f"{x.method}:{x.value:g}".removesuffix(":nan")
            change = "{:+.1f} ({:+.1f} to {:+.1f})".format(
                *(100 * getattr(x, f"score_difference{end}") for end in ("", "_low", "_high"))
            )
            place = {"tokens": length, "rule": rule, "traffic": f"{x.traffic:.3f}"}
            scores = {"score": x.score} | by_task.loc[x.setting].to_dict()
            words = {name: f"{100 * score:.1f}" for name, score in scores.items()}
            rows.append(place | words | {"against dense": "" if rule == "dense" else change})
    return pd.DataFrame(rows)


def _calibrations(table: pd.DataFrame) -> pd.DataFrame:
    """Each calibration's KL on each text, beside that of one δ at the same traffic."""
    rows = []
    calibrated: Any = table[table.method.str.endswith("-calibrated")].sort_values("method")
    for x in calibrated.itertuples():
        place = {"model": x.model, "method": x.method.removesuffix("-calibrated"), "task": x.task}
        one = table[(table[list(place)] == pd.Series(place)).all(axis=1)].sort_values("traffic")
        kl = np.exp(np.interp(np.log(x.traffic), np.log(one.traffic), np.log(one.kl)))
        rows.append([*place.values(), f"{x.traffic:.3f}", f"{x.kl:.4f}", f"{kl:.4f}"])
    return pd.DataFrame(rows, columns=["model", "preset", "text", "traffic", "KL", "KL of one δ"])

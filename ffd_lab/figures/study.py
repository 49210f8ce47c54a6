"""The figures and tables of the project's study, from what figures/study has measured."""

import warnings
from collections.abc import Callable
from math import comb
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import plots, sweeps
from ffd_lab._intervals import Resampled
from ffd_lab.figures import gallery
from ffd_lab.figures.gallery import results
from ffd_lab.figures.styles import StyledFigure, canvas
from ffd_lab.plots.style import BLUE, GREY, INK, PALE, log_axis

_ERROR = 0.05
_SOURCES = {
    "centered codes": "KIVI",
    "single tokens": "SparQ",
    "threshold": "ours",
    "channel scan": "SparQ",
    "8-bit values": "common practice",
    "sampling": "MagicPIG, vAttention, SANTA",
}


def level_field(*, style: str = "icml") -> StyledFigure:
    """Each rule's traffic at one error, as published and at its best. A panel for each length."""
    found = _traffic(_errors(), ["length", "rule", "form"]).unstack()
    order = _by_least_traffic(found.query("length == 8192").droplevel("length"))
    fast = plots.method_style("fast")["color"]
    options: Any = {"columns": 2, "sharex": True, "sharey": True}
    with canvas(style, "page", aspect=0.48, **options) as (figure, axes):
        for ax, length in zip(axes, found.index.unique("length"), strict=True):
            part = found.loc[length].loc[order]
            ax.hlines(order, part.best, part.published, GREY, linewidth=0.8)
            ax.plot(part.published, order, "o", color=INK, mfc="white", label="as it comes")
            ax.plot(part.best, order, "s", color=BLUE, label="tuned, with our parts")
            ax.axvline(
                part.published["fast"], color=fast, linewidth=0.8, linestyle=":", label="fast"
            )
            ax.grid(axis="y", color=PALE, linewidth=0.4)
            ax.set_xlabel(f"traffic at error {_ERROR}, {length // 1024}K tokens")
            log_axis(ax, "x")
        axes[0].invert_yaxis()
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def level_field_table() -> pd.DataFrame:
    """Traffic at one error, and each rule's best form over `fast` as it comes."""

    def over_fast(table: pd.DataFrame) -> pd.Series:
        traffic = _traffic(table, ["rule", "form"])
        return traffic.groupby("rule").min() / traffic["fast", "published"]

    columns = {}
    for _, part in _errors().groupby("length"):
        traffic = _traffic(part, ["rule", "form"]).unstack()
        size = f"{part.length.iloc[0] // 1024}K"
        columns[f"{size}: published"] = traffic.published
        columns[f"{size}: best"] = traffic.best
        columns[f"{size}: over fast"] = _with_interval(over_fast, part, "traffic", "{:.2f}")
    table = pd.DataFrame(columns)
    return table.loc[_by_least_traffic(table[["8K: published", "8K: best"]])].reset_index()


def parts(*, style: str = "icml") -> StyledFigure:
    """From `released` to `fast` a part at a time, with each part's share of the gain and source."""
    table = results("study_parts")
    steps = [frozenset(list(_SOURCES)[:count]) for count in range(len(_SOURCES) + 1)]
    traffic = list(map(_traffic_by_parts(table).get, steps))
    shares = _with_interval(_shares_of_gain, table, "share", "{:.0%}")
    names = ["released", *(f"+ {part}" for part in _SOURCES)]
    names[-1] += " = fast"
    colors = [plots.method_style(x)["color"] for x in ("released", "fast")]
    options: Any = {"columns": 2, "sharey": True, "width_ratios": (1, 1.1)}
    with canvas(style, "page", aspect=0.28, **options) as (figure, (ax, words)):
        bars = ax.barh(names, traffic, color=[colors[0], *[GREY] * (len(steps) - 2), colors[1]])
        ax.bar_label(bars, fmt="%.3f", padding=2, size="small")
        ax.set(xlabel=f"traffic at error {_ERROR}", xmargin=0.12)
        ax.invert_yaxis()
        words.axis("off")
        columns: dict[str, Any] = {"share of gain (95% interval)": shares, "idea from": _SOURCES}
        for x, (title, cells) in zip((0, 0.54), columns.items(), strict=True):
            words.text(x, 0, title, va="center", style="italic")
            for row, part in enumerate(_SOURCES, 1):
                words.text(x, row, cells[part], va="center")
    return figure


def kl(*, style: str = "icml") -> StyledFigure:
    """The KL of the next token against traffic, at 8K tokens."""
    table = _kl_by_level().query("length == 8192 and kept < 0.99")
    return gallery.curves(table, "kl", style=style, labels=_short_names(table))


def kl_table() -> pd.DataFrame:
    """Each setting's traffic and KL: means over the passages, and the worst one's KL."""
    table = _kl_by_level()
    names = table.method.replace(_short_names(table))
    at = (" at error " + table.at_error.map("{:g}".format)).where(table.at_error.notna())
    table["rule"] = names + at.fillna(table.value.map(":{:g}".format))
    groups = table.groupby(["length", "rule"], sort=False)
    found = groups.agg(traffic=("traffic", "mean"), KL=("kl", "mean"), worst=("kl", "max"))
    return found.reset_index().sort_values("length", kind="stable")


def tasks_table() -> pd.DataFrame:
    """Scores out of 100, with the paired 95% interval of the difference from dense attention."""
    table = results("study_tasks")
    by_task = table.pivot_table("score", "setting", "task", sort=False)
    names = _short_names(table)
    rows = []
    for _, point in sweeps.summary(table, interval="score", against="dense").iterrows():
        rule = f"{names.get(point.method, point.method)}:{point.value:g}".removesuffix(":nan")
        scores = {"score": point.score} | by_task.loc[point.setting].to_dict()
        change = 100 * point.filter(like="score_difference")  # then its low and its high
        row = {"rule": rule, "traffic": f"{point.traffic:.3f}"}
        row |= {name: f"{100 * score:.1f}" for name, score in scores.items()}
        words = "{:+.1f} ({:+.1f} to {:+.1f})".format(*change).replace("-", "−")
        rows.append(row | {"against dense": "" if rule == "dense" else words})
    return pd.DataFrame(rows)


def drift(*, style: str = "icml") -> StyledFigure:
    """KL against position, with a panel for each kind of text."""
    table = results("study_drift")
    table["position"] = table.step // 256 * 256 + 128
    with canvas(style, "page", aspect=0.36, columns=3, sharey=True) as (figure, axes):
        for ax, (kind, part) in zip(axes, table.groupby("kind", sort=False), strict=True):
            plots.curves(ax, part, "kl", "position", legend=False)
            ax.set_xticks([0, 1000, 2000], ["0", "1,000", "2,000"])
            ax.set_ylim(1e-5, 1)
            ax.set_title(str(kind), size="medium")
            ax.label_outer()
            for note in ax.texts:
                note.set_text(note.get_text().replace("steps", "runs of 32 steps"))
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def calibration_table() -> pd.DataFrame:
    """Each calibration's KL on each text, beside that of one δ at the same traffic."""
    table = results("study_calibration")
    rows = []
    for _, x in table[table.method.str.endswith("-calibrated")].sort_values("method").iterrows():
        preset = x.method.removesuffix("-calibrated")
        one = table[(table.method == preset) & (table.task == x.task)]
        one = one.sort_values("traffic")
        same = np.exp(np.interp(np.log(x.traffic), np.log(one.traffic), np.log(one.kl)))
        rows.append([preset, x.task, f"{x.traffic:.3f}", f"{x.kl:.4f}", f"{same:.4f}"])
    return pd.DataFrame(rows, columns=["preset", "text", "traffic", "KL", "KL of one δ"])


def paper_table() -> pd.DataFrame:
    """The paper's figures, beside our mean over the passages of each length."""
    table = results("study_paper")
    theirs = table.groupby(["item", "measure"], sort=False)[["paper"]].first()
    ours = table.pivot_table("here", ["item", "measure"], "length", sort=False).sort_index(axis=1)
    return theirs.join(ours.rename(columns=lambda x: f"{x // 1024}K")).reset_index()


def _errors() -> pd.DataFrame:
    return results("study_errors").query("rule != 'oracle-top-k'")


def _kl_by_level() -> pd.DataFrame:
    """A knob differs from passage to passage, so the output error that it was set for names it."""
    table = results("study_kl")
    return table.assign(value=table.at_error.fillna(table.value), variant="default")


def _short_names(table: pd.DataFrame) -> dict[str, str]:
    return {x: f"{x.partition('+')[0]} with our parts" for x in table.method if "+" in x}


def _traffic(table: pd.DataFrame, by: list[str]) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):  # of empty cells, which the table shows
        return sweeps.traffic_at(table, _ERROR, by=by)[_ERROR]


def _by_least_traffic(traffic: pd.DataFrame) -> list[str]:
    return list(traffic.min(axis=1).sort_values().index)


def _traffic_by_parts(table: pd.DataFrame) -> dict[frozenset[str], float]:
    traffic = _traffic(table, ["method"])
    return {frozenset(str(name).split(" + ")[1:]): x for name, x in traffic.items()}


def _shares_of_gain(table: pd.DataFrame) -> pd.Series:
    """Shapley's: the logarithm of what a part saves, as a mean over every order of the parts."""
    traffic = _traffic_by_parts(table)
    gains = pd.Series(0.0, list(_SOURCES))
    for before in traffic:
        for part in _SOURCES.keys() - before:
            orders = comb(len(_SOURCES) - 1, len(before))
            gains[part] += np.log(traffic[before] / traffic[before | {part}]) / orders
    return gains / gains.sum(skipna=False)


def _with_interval(
    figure: Callable[[pd.DataFrame], pd.Series], table: pd.DataFrame, name: str, form: str
) -> pd.Series:
    """A figure of the table in words, with its 95% interval if there are several passages."""
    whole = figure(table).dropna()
    words = whole.map(form.format)
    if table.trace.nunique() == 1:
        return words
    left_out = [figure(table[table.trace != x]).reindex(whole.index) for x in table.trace.unique()]
    present = np.ones(np.shape(left_out), bool)
    ends = Resampled(whole.to_numpy(), np.array(left_out), present).intervals(name).T
    return words + [f" ({form} to {form})".format(*x) if x[0] < x[1] else "" for x in ends]

"""The traffic that reaches one error: for each variant, by layer, or over two settings."""

from collections.abc import Mapping, Sequence
from textwrap import wrap
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from ffd_lab._checks import check_choice, check_number
from ffd_lab.methods.registry import settings_of
from ffd_lab.plots.style import (
    INK,
    PALE,
    check_columns,
    check_labels,
    in_order,
    label_axes,
    leading_marks,
    legend_beside,
    literal,
    log_axis,
    method_style,
    note_once,
    styles_of,
    text_width,
)
from ffd_lab.sweeps.fronts import Fronts
from ffd_lab.sweeps.rows import figures_in
from ffd_lab.tables.columns import EMPTY, label

_SETTINGS = {
    "bits": "{}-bit codes",
    "value_bits": "{}-bit values",
    "block_size": "blocks of {}",
    "page_size": "pages of {}",
    "quantizer": "{} levels",
    "sink_tokens": "a sink of {}",
    "scan_channels": "{} of the channels",
    "pseudo_max": "pseudo-max: {}",
}
_SWITCHES = {"compensate": "compensation", "sample": "sampling"}


def ablations(
    ax: Axes, table: pd.DataFrame, *, error: float = 0.05, labels: Mapping[str, str] | None = None
) -> None:
    """The traffic at which each method and variant reaches `error`. Shorter is better.

    With several texts or steps, each bar has its 95% interval. `labels` renames any of them.
    """
    cells = _cells(table, ["method", "variant"], error)
    methods = in_order(cells.index.get_level_values("method"))
    names = sorted(cells.index, key=lambda x: (methods.index(x[0]), x[1] != "default"))
    labels = check_labels(labels, (part for name in names for part in name))
    for row, name in enumerate(names):
        cell = cells.loc[name]
        method, variant = name
        color = method_style(method)["color"]
        ax.barh(row, cell.traffic, color=color, alpha=0.9 if variant == "default" else 0.5)
        if cell.low < cell.high:
            ax.hlines(row, cell.low, cell.high, INK, linewidth=0.8)
        end = np.nanmax([0, cell.traffic, cell.high])
        ax.text(end, row, f" {cell.words}", va="center", size="small")
    ax.set_yticks(range(len(names)), ablation_labels(names, labels))
    for tick, (_, variant) in zip(ax.get_yticklabels(), names, strict=True):
        tick.set_fontweight("bold" if variant == "default" else "normal")
    ax.tick_params(axis="y", length=0)
    longest = np.nan_to_num(cells[["traffic", "high"]].max().max(), nan=1)
    ax.set(ylim=(len(names) - 0.4, -0.6), xlim=(0, 1.25 * longest))
    intervals = f"\nwith 95% intervals over {cells.over.iloc[0]}" if cells.low.notna().any() else ""
    label_axes(ax, f"traffic at error {error:g}{intervals}", "")


def ablation_labels(
    names: Sequence[tuple[str, str]], labels: Mapping[str, str] | None = None
) -> list[str]:
    """A label for each (method, variant). A method is named once if its default is among them."""
    labels = labels or {}
    headed = {method for method, variant in names if variant == "default"}
    found = []
    for method, variant in names:
        rule = labels.get(method, method)
        change = labels.get(variant, _in_words(variant))
        if method in headed:
            text = rule if variant == "default" else change
        else:
            text = f"{rule}, {change}"
        found.append(literal(_wrapped(text)))
    return found


def traffic_by(
    ax: Axes,
    table: pd.DataFrame,
    x: str = "layer",
    *,
    error: float = 0.05,
    legend: bool = True,
    labels: Mapping[str, str] | None = None,
) -> None:
    """Each method's traffic at `error`, for each value of a column such as "layer".

    The knob and the variant are chosen anew at each. A gap is where a method does not reach the
    error. A warning names the points that a wider grid may change.
    """
    cells = _cells(table, ["method", _check_axis("x", x, table)], error, warn_of_grids=True)
    places = cells.index.unique(x).sort_values()
    methods = in_order(cells.index.unique("method"))
    labels = check_labels(labels, methods)
    for name, style in styles_of(methods).items():
        part = cells.loc[name].reindex(places)
        ax.plot(places, part.traffic, label=literal(labels.get(name, name)), **style)
        if part.low.notna().any():
            ax.fill_between(places, part.low, part.high, color=style["color"], alpha=0.16, lw=0)
            note_once(ax, f"95% bands over {cells.over.iloc[0]}")
    if cells.traffic.isna().all():
        raise ValueError(f"no point in the table reaches an error of {error:g}")
    ax.set_ylim(cells.traffic.min() / 2, cells.traffic.max() * 2)  # wide bands would flatten it
    log_axis(ax, "y")
    if pd.api.types.is_integer_dtype(places):
        ax.locator_params(axis="x", integer=True)
    ax.grid(color=PALE, linewidth=0.4)
    label_axes(ax, literal(label(x)), f"traffic at error {error:g}")
    if legend:
        legend_beside(ax)


def traffic_map(ax: Axes, table: pd.DataFrame, x: str, y: str, *, error: float = 0.05) -> AxesImage:
    """One method's traffic at `error`, for each pair of values of the settings `x` and `y`."""
    check_columns(table, "a sweep", "method", "knob")
    if table.method.nunique() > 1:
        raise ValueError(f"table must hold one method, but has {', '.join(table.method.unique())}")
    axes = [_check_axis("y", y, table.drop(columns=_check_axis("x", x, table))), x]
    cells = _cells(table, axes, error).sort_index()
    grid = cells.traffic.unstack()
    words = cells.words.unstack().fillna("")
    least, most = cells.traffic.min(), cells.traffic.max() * 1.001
    image = ax.imshow(grid, "cividis", vmin=least, vmax=most, aspect="auto")
    image.set_interpolation("nearest")
    for (row, column), traffic in np.ndenumerate(grid.to_numpy(float)):
        is_dark = traffic < (least + most) / 2
        options: Any = {"ha": "center", "va": "center", "color": "white" if is_dark else INK}
        options["weight"] = "bold" if traffic == least else "normal"
        ax.text(column, row, str(words.iat[row, column]), size="small", **options)
    ax.set_xticks(range(grid.shape[1]), [literal(value) for value in grid.columns])
    ax.set_yticks(range(len(grid)), [literal(value) for value in grid.index])
    ax.set(xlabel=literal(label(x)), ylabel=literal(label(y)))
    ax.figure.colorbar(image, ax=ax, label=f"traffic at error {error:g}", pad=0.02)
    return image


def _check_axis(argument: str, column: str, table: pd.DataFrame) -> str:
    check_columns(table, "a sweep", "method", "knob")
    if column in ("value", *table.knob):
        raise ValueError(f"{argument} cannot be the knob, {column}: that is set to reach the error")
    return check_choice(argument, column, [str(x) for x in table if x not in figures_in(table)])


def _cells(
    table: pd.DataFrame, by: list[str], error: float, warn_of_grids: bool = False
) -> pd.DataFrame:
    """For each group: its `traffic`, that in `words`, and any interval with what it is `over`."""
    level = check_number("error", error, 1e-12)
    fronts = Fronts(table, by, "error", "traffic")
    found = fronts.read_off([level], "error", bool(fronts.points.unit), warn_of_grids=warn_of_grids)
    words = [
        EMPTY[found.attrs["empty"][group, level]]
        if np.isnan(traffic)
        else f"{found.attrs['bounds'].get((group, level), '')}{traffic:.3f}"
        for group, traffic in found[level].items()
    ]
    names = {level: "traffic", f"{level}_low": "low", f"{level}_high": "high", "resampled": "over"}
    return found.reindex(columns=list(names)).rename(columns=names).assign(words=words)


def _in_words(variant: str) -> str:
    """Such as "1-bit codes, blocks of 4"."""

    def words(name: str, x: str) -> str:
        name_in_words = _SWITCHES.get(name, name.replace("_", " "))
        if x in ("True", "False"):
            return f"{'with' if x == 'True' else 'no'} {name_in_words}"
        return _SETTINGS[name].format(x) if name in _SETTINGS else f"{name_in_words}: {x}"

    return ", ".join(words(*x) for x in settings_of(variant)) or variant


def _wrapped(text: str) -> str:
    """In lines about 24 letters wide. A name such as "a+top-k+kv8" is broken only before a +."""
    density = (len(text) + 1) / (text_width(text) + 1)
    if "+" in text:
        lines = wrap(text.replace("+", " +"), round(26 * density), break_on_hyphens=False)
    else:
        lines = wrap(text, round(24 * density))
    wrapped = ""
    for line in lines:  # a script with no spaces is cut anywhere, even before a vowel sign
        marks = leading_marks(line)
        wrapped += f"{marks}\n{line.removeprefix(marks)}"
    return wrapped.strip("\n").replace(" +", "+")

"""One figure of a sweep or an evaluation against another, with a band for its 95% interval."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ffd_lab._checks import check_choice, check_integer
from ffd_lab._intervals import COSTS, PERPLEXITIES
from ffd_lab.methods.registry import format_name
from ffd_lab.plots.style import (
    GREY,
    INK,
    PALE,
    check_columns,
    check_labels,
    in_order,
    label_axes,
    legend_beside,
    literal,
    log_axis,
    note_once,
    styles_of,
)
from ffd_lab.sweeps.fronts import ERRORS, Fronts
from ffd_lab.sweeps.points import Points
from ffd_lab.sweeps.rows import DENSE, figures_in, tidy
from ffd_lab.tables.columns import label

_OUTPUT_ERRORS = ("error", "error_p95", "error_max")
LOGARITHMIC = (*COSTS, *_OUTPUT_ERRORS, "lse_error", "kl")
_EXACT = 1e-9  # such a point has no place on a logarithmic axis, and a line to it would mislead
_MOST_BANDS = 5  # more of them hide each other
_BAND_ROOM = 10  # how far bands may widen a logarithmic axis: more would flatten the curves
_USELESS = 0.6  # an output error above which rules are not worth telling apart

Labels = Mapping[str, str] | None  # new names for methods or curves


def fronts(
    ax: Axes,
    table: pd.DataFrame,
    *,
    error: str = "error",
    floor: float = 0.005,
    legend: bool = True,
    variants: bool = False,
    labels: Labels = None,
    cost: str = "traffic",
    bands: bool | None = None,
) -> None:
    """Each method's Pareto front of `error` against `cost`, from a sweep or an evaluation.

    An output error is shown down to `floor`. With `variants`, each has its own curve. `labels`
    renames methods, which keep their colours. `bands` are drawn by default for up to 5 curves, if
    there are several texts or steps to resample.
    """
    Lines.of_fronts(table, error, cost, variants, bands, labels).draw(ax, floor=floor)
    if legend:
        legend_beside(ax)


def curves(
    ax: Axes,
    table: pd.DataFrame,
    y: str = "error",
    x: str = "traffic",
    *,
    legend: bool = True,
    labels: Labels = None,
    bands: bool | None = None,
) -> None:
    """Any figure `y` of a sweep or an evaluation against `x`.

    Against another figure, such as "traffic" or "kept", each variant of a method is a curve along
    its knob. Against "length", "layer" or another column, each point is a curve.
    """
    Lines.of_columns(table, y, x, bands, labels).draw(ax)
    if legend:
        legend_beside(ax)


def drift(
    ax: Axes,
    rows: pd.DataFrame,
    y: str = "kl",
    *,
    bins: int = 8,
    legend: bool = True,
    labels: Labels = None,
    bands: bool | None = None,
) -> None:
    """The mean of `y` in each of so many `bins` of steps, from the rows of an evaluation.

    `bands` are drawn by default for up to 5 curves. They are over the texts if each bin has
    several, and else over the bin's steps. For one conversation, a thin line marks where each later
    answer begins.
    """
    check_columns(rows, "evals.run or evals.load, on texts or free answers", "by_step")
    steps = tidy(rows[rows.by_step.notna()], steps_apart=True)
    count = steps.step.max() + 1
    edges = np.linspace(0, count, min(count, check_integer("bins", bins, low=1)) + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    position = middles[np.searchsorted(edges, steps.step, side="right") - 1]
    binned = steps.drop(columns="setting").assign(position=position)
    if bands is None and count < 2 * len(middles):  # some bin has a single step
        bands = False
    Lines.of_columns(binned, y, "position", bands, labels).draw(ax)
    ax.set_xlim(0, count)
    if "answers_at" in steps and steps.trace.nunique() == 1:
        for start in str(steps.answers_at.iloc[0]).split()[1:]:
            ax.axvline(int(start), color=GREY, linewidth=0.5, zorder=0)
    if legend:
        legend_beside(ax)


class Lines:
    """The curves of one picture: rows of a summary, each with its `curve` and its band's ends."""

    def __init__(
        self, points: Points, rows: pd.DataFrame, x: str, y: str, bands: bool | None, labels: Labels
    ) -> None:
        self.x, self.y = x, y
        self.bands_over = ""  # such as "3 texts". While it is empty, no bands are drawn
        self.rows = rows
        self.labels = check_labels(labels, [*points.table.method, *rows.curve])
        check_choice("bands", bands, (None, False, True))
        if bands or (bands is None and rows.curve.nunique() <= _MOST_BANDS):
            self._add_bands(points, required=bool(bands))
        self.styles = styles_of(in_order(sorted(dict.fromkeys(rows.curve), key=len)))
        dense = points.table[points.is_dense]
        self.dense = dense[y].iloc[0] if len(dense) and x in COSTS else None

    @classmethod
    def of_fronts(
        cls,
        table: pd.DataFrame,
        error: str,
        cost: str,
        variants: bool,
        bands: bool | None,
        labels: Labels,
    ) -> "Lines":
        found = Fronts(table, ["method", "variant"] if variants else "method", error, cost)
        usual = ERRORS if error == "error" else found.rows[error].quantile([0.25, 0.5, 0.75])
        found.warn_if_tail_decides(list(usual), error)
        rows = found.points.table.loc[found.unbeaten()]
        curve = with_variant(rows) if variants else rows.method
        return cls(found.points, rows.assign(curve=curve), cost, error, bands, labels)

    @classmethod
    def of_columns(
        cls, table: pd.DataFrame, y: str, x: str, bands: bool | None, labels: Labels
    ) -> "Lines":
        columns = list(getattr(table, "columns", ()))
        if x == "length":
            x = next((name for name in ("context_length", "length") if name in columns), "tokens")
        figures = figures_in(table) if columns else []
        if "perplexity" in figures:  # `token_perplexity` comes with the summary
            figures += PERPLEXITIES
        along_knob = x == "value" or x in figures
        points = Points(table, () if along_knob else x, needed=y)
        rows = points.table.dropna(subset=[x, check_choice("y", y, figures_in(points.table))])
        if along_knob or y in (*LOGARITHMIC, "top1"):  # where dense attention is trivially best
            rows = rows[~points.is_dense[rows.index]]
        if rows.empty:
            raise ValueError(f"table has no point whose {x} and {y} were measured")
        curve = with_variant(rows)
        if not along_knob:
            values = [format_name("", value) if pd.notna(value) else "" for value in rows.value]
            curve = rows.method + values + (" " + rows.variant).replace(" default", "")
        rows = rows.assign(curve=curve).sort_values(x, kind="stable")
        return cls(points, rows, x, y, bands, labels)

    def draw(self, ax: Axes, names: list[str] | None = None, floor: float | None = None) -> None:
        """Draw the curves called `names`, or all. The axes always have room for all."""
        for name in names or self.styles:
            part = self._shown(name)
            style = self.styles[name]
            text = literal(self._renamed(name))
            ax.plot(part[self.x], part[self.y], label=text, **style)
            if self.bands_over:
                band = part[self.x], part._low, part._high
                if len(part) > 1:
                    ax.fill_between(*band, color=style["color"], alpha=0.16, linewidth=0)
                else:
                    ax.vlines(*band, style["color"], alpha=0.4)
        if self.dense is not None and self.y not in LOGARITHMIC:
            text = literal(self.labels.get(DENSE, DENSE))
            ax.axhline(self.dense, color=INK, linestyle=":", linewidth=0.8, label=text)
        if self.bands_over:
            note_once(ax, f"95% bands over {self.bands_over}")
        self._set_axes(ax, floor)

    def draw_faintly(self, ax: Axes, names: list[str]) -> None:
        for part in map(self._shown, names):
            ax.plot(part[self.x], part[self.y], color=PALE, linewidth=0.8, zorder=1)

    def _renamed(self, curve: str) -> str:
        """A method's new name holds for all of its curves, unless one has its own."""
        method = self.rows.method[self.rows.curve == curve].iloc[0]
        return self.labels.get(curve, self.labels.get(method, method) + curve.removeprefix(method))

    def _shown(self, name: str) -> pd.DataFrame:
        """The points of a curve that the y axis has a place for."""
        part = self.rows[self.rows.curve == name]
        if self.y not in LOGARITHMIC:
            return part
        part = part[(part[self.y] > _EXACT) | (len(part) == 1)]
        return part.assign(**{self.y: part[self.y].clip(lower=_EXACT)})

    def _add_bands(self, points: Points, required: bool) -> None:
        rows, y = points.rows, self.y
        # A summary of one text or task brings the interval that its steps or samples gave.
        one_each = not points.unit and len(rows) == len(points.table)
        if one_each and f"{y}_low" in rows and rows[f"{y}_low"].notna().any():
            low, high = rows[[f"{y}_low", f"{y}_high"]].to_numpy(float).T
            self.bands_over = rows.resampled.iloc[-1]
        elif required or (points.unit and y != "error_max"):
            low, high = points.resample(y).intervals(y)
            self.bands_over = points.resampled_over
        else:
            return
        self.rows = self.rows.join(pd.DataFrame({"_low": low, "_high": high}))

    def _log_limits(self, floor: float | None) -> tuple[float, float]:
        """The ends of a logarithmic y axis."""
        y, curve = self.rows[self.y], self.rows.curve
        inexact = y[y > _EXACT]
        if self.y not in _OUTPUT_ERRORS or floor is None:
            low = np.nan_to_num(inexact.min(), nan=_EXACT) / 2
            high = y.max() * 2
            if self.bands_over:
                low = np.clip(np.fmin(low, self.rows._low.min() / 1.1), low / _BAND_ROOM, low)
                high = np.clip(np.fmax(high, self.rows._high.max() * 1.1), high, high * _BAND_ROOM)
            return low, high
        # Every curve must show its best point, and two points to make a line.
        worst_best = y.groupby(curve).min().max()
        second_worst = inexact.groupby(curve).agg(lambda x: x.nlargest(2).min())
        low = min(floor, y.max() / 5, np.nan_to_num(second_worst.min(), nan=1) / 1.3)
        return low, max(min(y.max() * 1.3, _USELESS), worst_best * 1.3)

    def _set_axes(self, ax: Axes, floor: float | None) -> None:
        x, y = self.rows[self.x], self.rows[self.y]
        if self.y in LOGARITHMIC:
            if y.max() <= _EXACT:
                words = "All are exact: the text is too short to skip in."
                ax.text(0.5, 0.7, words, ha="center", transform=ax.transAxes)
            low, high = self._log_limits(floor)
            ax.set_ylim(max(low, _EXACT / 10), max(high, y.min() * 3, _EXACT))
            log_axis(ax, "y", (1,) if high > 2000 * low else (1, 2, 5))
            x = x[y <= ax.get_ylim()[1]]
        if self.x in COSTS:
            ax.set_xlim(min(0.2, max(0.008, x[x > 0].min() / 1.2)), max(1.1, x.max() * 1.1))
            log_axis(ax, "x")
        elif pd.api.types.is_integer_dtype(x) and x.nunique() <= 8:
            ax.set_xticks(x.unique(), [f"{n:,}" for n in x.unique()])
        ax.grid(color=PALE, linewidth=0.4)
        label_axes(ax, literal(label(self.x)), label(self.y))


def with_variant(rows: pd.DataFrame) -> pd.Series:
    """Each row's method, as "method: variant" unless its variant is the default."""
    return rows.method.where(rows.variant == "default", rows.method + ": " + rows.variant)

"""Compare rules: Pareto fronts, traffic at equal error, and error at equal traffic.

A curve is one variant of a method along its knob. Its error is first turned into a loss, for which
lower is always better. A level is a value of the error, or of the cost, at which curves are read.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, check_number, warn
from ffd_lab._intervals import COSTS, HIGHER_IS_BETTER, LOWER_IS_BETTER, Resampled
from ffd_lab.methods.base import USUAL_VALUES
from ffd_lab.methods.grid import as_list
from ffd_lab.methods.registry import format_name, settings_of
from ffd_lab.sweeps.points import Points
from ffd_lab.sweeps.rows import POINT

ERRORS = (0.02, 0.05, 0.1)
# The curves that compete for one row of a result. Each is the numbers of its rows in the summary.
_Group: TypeAlias = list[np.ndarray]


def pareto(
    table: pd.DataFrame,
    *,
    by: str | Sequence[str] = "method",
    error: str = "error",
    cost: str = "traffic",
) -> pd.DataFrame:
    """The points that no other beats in both `cost` and `error`, within each group of `by`."""
    fronts = Fronts(table, by, error, cost)
    return fronts.points.table.loc[fronts.unbeaten()].reset_index(drop=True)


def traffic_at(
    table: pd.DataFrame,
    errors: float | Sequence[float] = ERRORS,
    *,
    by: str | Sequence[str] = "method",
    error: str = "error",
    cost: str = "traffic",
    interval: bool = False,
    against: str | None = None,
) -> pd.DataFrame:
    """The least traffic that reaches each of `errors`: a row for each group, a column for each.

    It interpolates between neighbouring values of a knob on logarithmic axes, takes each group's
    best variant, and never extrapolates. For each cell that is NaN, `attrs["empty"]` says whether
    the "rule" fell short or the "grid" did. `attrs["bounds"]` has the cells that are only what the
    grid's last point reached. A warning names those that a wider grid may change.

    A rule falls short if it keeps 99% already, or its knob is at the end of its usual range. An
    interval is Student's, from the jackknife on the logarithm, and is empty if the level cannot be
    reached without one of the texts. It warns if another tail would change the winner.

    Args:
        table: From a sweep or an evaluation.
        error: The figure to hold equal, such as "error", "kl" or "score".
        cost: "traffic", or a kept share.
        interval: Add each column's 95% interval, in `LEVEL_low` and `LEVEL_high`.
        against: A method. Cells are then differences from it on the same texts, with intervals
            if there are texts or steps to resample.
    """
    levels = [check_number("errors", level, 1e-12) for level in as_list("errors", errors)]
    return Fronts(table, by or "method", error, cost).read_off(levels, error, interval, against)


def error_at(
    table: pd.DataFrame,
    traffics: float | Sequence[float] = (0.1, 0.2, 0.4),
    *,
    by: str | Sequence[str] = "method",
    error: str = "error",
    cost: str = "traffic",
    interval: bool = False,
    against: str | None = None,
) -> pd.DataFrame:
    """The least error (or best score) within each of `traffics`. It is `traffic_at`'s inverse."""
    levels = [check_number("traffics", level, 1e-12) for level in as_list("traffics", traffics)]
    return Fronts(table, by or "method", error, cost).read_off(levels, cost, interval, against)


def best(
    table: pd.DataFrame,
    error: float = 0.05,
    *,
    by: str | Sequence[str] = (),
    of: str = "error",
    cost: str = "traffic",
) -> pd.DataFrame:
    """A row for each rule: the measured setting that reads least within `error`.

    `setting` names it, and the other columns are those of `summary`. Nothing is interpolated. A
    rule that never gets within the error has an empty row, and gives a warning.

    Args:
        by: Columns such as "layer" or "trace", to get a row for each of their values too.
        of: The figure that `error` is a level of, such as "kl". A "score" must reach it.
    """
    if isinstance(error, str):
        raise ValueError(f"here error is the level to stay within: pass error=0.01, of={error!r}")
    level = check_number("error", error, 0)
    check_choice("of", of, (*LOWER_IS_BETTER, *HIGHER_IS_BETTER))
    if of in HIGHER_IS_BETTER and level == 0.05:
        warn(f"{of} need only reach 0.05, which is the default for an error: give its own level")
    keys = list(dict.fromkeys([*([by] if isinstance(by, str) else by), "method"]))
    fronts = Fronts(table, keys, of, cost, argument="of")
    rows = fronts.rows
    within = rows[rows[of] >= level if of in HIGHER_IS_BETTER else rows[of] <= level]
    winners = within.sort_values([cost, of], kind="stable").drop_duplicates(keys)
    if "setting" not in winners or "error" in winners:  # an evaluation has named its own
        winners = winners.assign(setting=[_name(x) for _, x in winners.iterrows()])
    every = fronts.points.table.loc[~fronts.points.is_dense, keys].drop_duplicates()
    found = every.merge(winners, how="left", on=keys)
    if missing := list(found.method[found.setting.isna()].unique()):
        warn(f"no measured setting of {', '.join(missing)} reaches {of} {level:g}")
    return found[list(dict.fromkeys([*keys, "setting", *found]))]


def _name(point: pd.Series) -> str:
    value = None if pd.isna(point.value) else point.value
    return format_name(point.method, value, dict(settings_of(point.variant)))


class Fronts:
    """A curve of `error` against `cost` for each variant of each method, in the groups of `by`."""

    def __init__(
        self,
        table: pd.DataFrame,
        by: str | Sequence[str],
        error: str,
        cost: str,
        argument: str = "error",
    ) -> None:
        """`argument` is what the user calls `error`, for a message."""
        self.points = Points(table, by, needed=error)
        means = self.points.table
        errors = [x for x in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER) if x in means]
        self.error = check_choice(argument, error, errors)
        self.cost = check_choice("cost", cost, [x for x in COSTS if x in means])
        self.rows = means[~self.points.is_dense].dropna(subset=[cost, error])
        if self.rows.empty:
            raise ValueError(f"table has no point whose {cost} and {error} were measured")
        self._costs = means[cost].to_numpy(float)
        self._errors = means[error].to_numpy(float)

    def unbeaten(self) -> pd.Index:
        """The rows of `points.table` that are on their group's front, by group and cost."""
        rows = self.rows.assign(_loss=self._loss(self.rows[self.error]))
        rows = rows.sort_values([self.cost, "_loss"], kind="stable")
        groups = [rows[name] for name in self.points.by] or np.zeros(len(rows))
        lowest = rows._loss.groupby(groups, dropna=False).cummin()
        of_cheaper = lowest.groupby(groups, dropna=False).shift(fill_value=np.inf)
        return rows[rows._loss < of_cheaper].sort_values(self.points.by, kind="stable").index

    def read_off(
        self,
        levels: list[float],
        given: str,
        interval: bool = False,
        against: str | None = None,
        *,
        warn_of_grids: bool = True,
    ) -> pd.DataFrame:
        """For each group, the cost at each level of the error, or the reverse.

        `given` names the figure that the levels are of.
        """
        index, groups = self._groups(self.points.by)
        cells = self._cells(groups, levels, given, self._costs, self._errors)
        self.warn_if_tail_decides(levels, given)
        empty, bounds = self._empty_cells_and_bounds(index, groups, levels, given, cells)
        if warn_of_grids:
            _warn_of_grids(empty, bounds)
        if against is not None:
            rivals = self._rivals(against, index)
            cells -= self._cells(rivals, levels, given, self._costs, self._errors)
            bounds = {}
        if interval or (against is not None and self.points.unit):
            table = self._with_intervals(index, groups, levels, given, against)
        else:
            table = pd.DataFrame(cells, index, levels)
        figure = self.cost if given == self.error else self.error
        table.attrs |= {"empty": empty, "bounds": bounds, "cells": figure, "against": against}
        return table.rename_axis(columns=given)

    def warn_if_tail_decides(self, levels: Sequence[float], given: str) -> None:
        """Warn if two methods would change places between an empty tail and a full one.

        FFD attends its tail whole, so steps at one place in a page favour or hurt it.
        """
        means = self.points.table
        if "usual_tail_traffic" not in means:
            return
        tail = means.tail_traffic.fillna(0).to_numpy()
        usual = means.usual_tail_traffic.fillna(0).to_numpy()  # that of half a page
        is_unusual = np.abs(tail - usual) > usual / 4
        if not is_unusual.any():
            return
        places = [name for name in self.points.by if name not in POINT]
        index, groups = self._groups([*places, "method"])
        keys = [key if places else (key,) for key in index]

        def with_tail(share: np.ndarray | float) -> np.ndarray:
            change = np.where(is_unusual, share - tail, 0) * (1 - self._costs)
            return self._cells(groups, levels, given, self._costs + change, self._errors)

        empty, full = with_tail(0), with_tail(2 * usual)
        for a, b in combinations(range(len(keys)), 2):
            flips = (empty[a] - empty[b]) * (full[a] - full[b]) < 0
            if flips.any() and keys[a][:-1] == keys[b][:-1]:
                warn(
                    f"the tail decides between {keys[a][-1]} and {keys[b][-1]} at {given} "
                    f"{levels[flips.argmax()]:.3g}: at another length modulo the page, the other "
                    "one would win. Capture with spread=True, or evaluate over 128 steps"
                )
                return

    def _groups(self, keys: list[str]) -> tuple[pd.Index, list[_Group]]:
        groups = self.rows.groupby(keys, sort=False, dropna=False)
        return groups.size().index, [_curves(part) for _, part in groups]

    def _rivals(self, method: str, index: pd.Index) -> list[_Group]:
        """For each group, the curves of `method` on the same traces or layers."""
        check_choice("against", method, list(self.rows.method.unique()))
        rows = self.rows[self.rows.method == method]
        places = [x for x in self.points.by if x not in POINT and rows[x].nunique() > 1]
        rivals = [
            _curves(rows[(rows[places] == group[places]).all(axis=1)])
            for _, group in index.to_frame().iterrows()
        ]
        if not all(rivals):
            raise ValueError(f"{method} was not measured for every value of {', '.join(places)}")
        return rivals

    def _cells(
        self,
        groups: list[_Group],
        levels: Sequence[float],
        given: str,
        costs: np.ndarray,
        errors: np.ndarray,
    ) -> np.ndarray:
        """The best of each group's curves at each level: [groups, levels]."""
        losses = self._loss(errors)

        def read(rows: np.ndarray) -> list[float]:
            curve = _Curve(costs[rows], losses[rows])
            if given == self.error:
                return [curve.cost_at(self._loss(level)) for level in levels]
            return [curve.loss_at(level) for level in levels]

        best = np.array([np.fmin.reduce([read(rows) for rows in group]) for group in groups])
        return best if given == self.error else self._loss(best)

    def _with_intervals(
        self,
        index: pd.Index,
        groups: list[_Group],
        levels: list[float],
        given: str,
        against: str | None,
    ) -> pd.DataFrame:
        """The cells with their intervals, from reading every curve again without each unit."""
        cost = self.points.resample(self.cost)
        error = self.points.resample(self.error)

        def resample(groups: list[_Group], level: float) -> Resampled:
            whole = self._cells(groups, [level], given, cost.whole, error.whole)
            left_out = [
                self._cells(groups, [level], given, costs, errors)
                for costs, errors in zip(cost.left_out, error.left_out, strict=True)
            ]
            present = [cost.present[:, np.concatenate(group)].any(axis=1) for group in groups]
            return Resampled(whole[:, 0], np.array(left_out)[..., 0], np.transpose(present))

        name = self.cost if given == self.error else self.error
        if against is not None:
            name = f"{name}_difference"
            rivals = self._rivals(against, index)
            is_rival = index.to_frame().reindex(columns=["method"]).method.to_numpy() == against
        columns: dict[float | str, np.ndarray] = {}
        for level in levels:
            cells = resample(groups, level)
            if against is not None:
                cells = cells.minus(resample(rivals, level), same=is_rival)
            columns[level] = cells.whole
            columns[f"{level}_low"], columns[f"{level}_high"] = cells.intervals(name)
        return pd.DataFrame(columns, index).assign(resampled=self.points.resampled_over)

    def _empty_cells_and_bounds(
        self,
        index: pd.Index,
        groups: list[_Group],
        levels: list[float],
        given: str,
        cells: np.ndarray,
    ) -> tuple[dict[tuple, str], dict[tuple, str]]:
        """By (group, level): the cause of each empty cell, and the sign of each mere bound."""
        sign = "≥" if given == self.cost and self.error in HIGHER_IS_BETTER else "≤"
        empty, bounds = {}, {}
        for i, j in np.ndindex(cells.shape):
            cell = index[i], levels[j]
            ends = [x for rows in groups[i] for x in self._open_ends(rows, levels[j], given)]
            if np.isnan(cells[i, j]):
                empty[cell] = "grid" if ends else "rule"
            elif np.isclose(cells[i, j], ends, rtol=1e-12, atol=0).any():
                bounds[cell] = sign
        return empty, bounds

    def _open_ends(self, curve: np.ndarray, level: float, given: str) -> list[float]:
        """What a curve reads at each end that `level` lies beyond, if its knob could go further."""
        rows = self.points.table.loc[curve].sort_values([self.cost, "value"])
        first, last = rows.iloc[0], rows.iloc[-1]
        losses = self._loss(rows[self.error])
        usual = USUAL_VALUES.get(first.get("knob"))
        could_rise = not (last.get("kept", 0) >= 0.99 or (usual and last.value >= usual[-1]))
        ends = []
        if given == self.error:
            could_fall = not (usual and first.value <= usual[0])
            if could_fall and self._loss(level) > losses.iloc[0]:
                ends.append(first[self.cost])
            if could_rise and self._loss(level) < losses.min():
                ends.append(np.nan)
        else:
            could_fall = not (usual and first.value <= min(usual[0], 0))
            # A kept token costs at most its dense bytes, so the rest is the scan.
            scan = first.traffic - first.get("kept", 1) if self.cost == "traffic" else -np.inf
            if could_fall and scan <= level < first[self.cost]:
                ends.append(np.nan)
            if could_rise and level > last[self.cost]:
                ends.append(self._loss(losses.min()))
        return ends

    def _loss(self, error: Any) -> Any:
        """Turn errors into losses, or back."""
        return 1 - error if self.error in HIGHER_IS_BETTER else np.maximum(error, 0)


class _Curve:
    """Points by rising cost, each with the least loss that its cost buys."""

    def __init__(self, costs: np.ndarray, losses: np.ndarray) -> None:
        order = np.argsort(costs, kind="stable")
        self.costs = costs[order]
        self.losses = np.minimum.accumulate(losses[order])

    def cost_at(self, loss: float) -> float:
        """The least cost that reaches `loss`, or NaN."""
        if not self.losses[-1] <= loss:
            return np.nan
        after = int(np.argmax(self.losses <= loss))
        if after == 0:
            return self.costs[0]
        return self._interpolate(loss, self.losses, self.costs, after)

    def loss_at(self, cost: float) -> float:
        """The least loss within `cost`, or NaN."""
        after = int(np.searchsorted(self.costs, cost, side="right"))
        if after == 0:
            return np.nan
        if after == len(self.costs):
            return self.losses[-1]
        return self._interpolate(cost, self.costs, self.losses, after)

    def _interpolate(self, x: float, xs: np.ndarray, ys: np.ndarray, after: int) -> float:
        """y at x on logarithmic axes, between the point `after` and the one before it."""
        x0, x1 = xs[after - 1], xs[after]
        y0, y1 = ys[after - 1], ys[after]
        # An exact or a free point lies infinitely far on such axes, so the line to it is straight.
        if self.losses[after] <= 1e-6 * self.losses[after - 1] or self.costs[after - 1] <= 0:
            return y0 + (y1 - y0) * (x - x0) / (x1 - x0)
        return y0 * (y1 / y0) ** (np.log(x / x0) / np.log(x1 / x0))


def _curves(rows: pd.DataFrame) -> _Group:
    return [part.index.to_numpy() for _, part in rows.groupby(["method", "variant"], dropna=False)]


def _warn_of_grids(empty: dict[tuple, str], bounds: dict[tuple, str]) -> None:
    cells = [cell for cell, cause in empty.items() if cause == "grid"] + list(bounds)
    if cells:
        listed = "; ".join(f"{group} at {level:g}" for group, level in cells[:5])
        warn(
            f"the grid is too narrow to read off {listed}: such a cell is empty, or only what "
            "the last point reached. Try more values of the knob"
        )

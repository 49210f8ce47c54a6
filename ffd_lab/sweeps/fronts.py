"""Comparing rules: Pareto fronts, traffic at equal error, and error at equal traffic."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, check_number, warn
from ffd_lab.methods.base import USUAL_VALUES
from ffd_lab.methods.grid import as_list
from ffd_lab.sweeps.points import Points
from ffd_lab.sweeps.rows import POINT
from ffd_lab.tables.columns import COSTS, HIGHER_IS_BETTER, LOWER_IS_BETTER

ERRORS = (0.02, 0.05, 0.1)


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


class Fronts:
    """A curve of `error` against `cost` for each variant of each method, in the groups of `by`."""

    def __init__(self, table: Any, by: str | Sequence[str], error: str, cost: str) -> None:
        self.points = Points(table, by, needed=error)
        known, rows = list(self.points.table), self.points.table
        errors = [x for x in (*LOWER_IS_BETTER, *HIGHER_IS_BETTER) if x in known]
        self.error = check_choice("error", error, errors)
        self.cost = check_choice("cost", cost, [x for x in COSTS if x in known])
        self.rows = rows[~self.points.is_dense].dropna(subset=[cost, error])
        if self.rows.empty:
            raise ValueError(f"table has no point whose {cost} and {error} were measured")

    def unbeaten(self) -> pd.Index:
        """The rows of `points.table` that are on their group's front, by group and cost."""
        keys = self.points.by
        rows = self.rows.assign(_loss=self._loss(self.rows[self.error]))
        rows = rows.sort_values([self.cost, "_loss"], kind="stable")
        groups = [rows[name] for name in keys] or np.zeros(len(rows))
        lowest = rows._loss.groupby(groups, dropna=False).cummin()
        before = lowest.groupby(groups, dropna=False).shift(fill_value=np.inf)
        return rows[rows._loss < before].sort_values(keys, kind="stable").index

    def read_off(
        self,
        levels: list[float],
        given: str,
        interval: bool = False,
        against: str | None = None,
        *,
        warn_of_grids: bool = True,
    ) -> pd.DataFrame:
        """For each group, `cost` at each level of `error`, or the reverse, by which is `given`."""
        index, groups = self._groups(self.points.by)
        whole = self._best(groups, levels, given, *self._figures())
        self.warn_if_tail_decides(levels, given)
        empty, bounds = {}, {}
        for i, j in np.ndindex(whole.shape):
            cell, ends = (index[i], levels[j]), self._open_ends(groups[i], levels[j], given)
            if np.isnan(whole[i, j]):
                empty[cell] = "grid" if ends else "rule"
            elif any(np.isclose(whole[i, j], x, rtol=1e-12, atol=0) for x in ends):
                bounds[cell] = "≥" if given == self.cost and self.error in HIGHER_IS_BETTER else "≤"
        short = [cell for cell, cause in empty.items() if cause == "grid"] + list(bounds)
        if warn_of_grids and short:
            cells = "; ".join(f"{group} at {level:g}" for group, level in short[:5])
            warn(
                f"the grid is too narrow to read off {cells}: such a cell is empty, or only what "
                "the last point reached. Try more values of the knob"
            )
        if against is not None:
            whole = whole - self._best(
                self._curves_of(against, index), levels, given, *self._figures()
            )
        found = pd.DataFrame(whole, index, levels)
        if interval or (against is not None and self.points.units):
            found = self._with_intervals(index, groups, levels, given, against)
        found.attrs |= {"empty": empty, "bounds": bounds if against is None else {}}
        return found.rename_axis(columns=given)

    def warn_if_tail_decides(self, levels: Sequence[float], given: str) -> None:
        """FFD attends its tail whole, so steps at one place in a page favour or hurt it."""
        rows = self.points.table
        if "usual_tail_traffic" not in rows:
            return
        tail, usual = (rows[x].fillna(0).to_numpy() for x in ("tail_traffic", "usual_tail_traffic"))
        if not (unusual := np.abs(tail - usual) > usual / 4).any():
            return
        places = [name for name in self.points.by if name not in POINT]
        index, groups = self._groups([*places, "method"])
        cost, error = self._figures()
        changes = (unusual * (other - tail) * (1 - cost) for other in (0, 2 * usual))
        short, long = (self._best(groups, levels, given, cost + x, error) for x in changes)
        for a, b in combinations(range(len(index)), 2):
            flips = (short[a] - short[b]) * (long[a] - long[b]) < 0
            if flips.any() and (not places or index[a][:-1] == index[b][:-1]):
                first, second = (index[i][-1] if places else index[i] for i in (a, b))
                warn(
                    f"the tail decides between {first} and {second} at {given} "
                    f"{levels[flips.argmax()]:.3g}: at another length modulo the page, the other "
                    "one would win. Capture with spread=True, or evaluate over 128 steps"
                )
                return

    def _with_intervals(
        self, index: pd.Index, groups: list, levels: list[float], given: str, against: str | None
    ) -> pd.DataFrame:
        points, name = self.points, self.cost if given == self.error else self.error
        (cost, costs), (error, errors) = points.resampled(self.cost), points.resampled(self.error)

        def measured(groups: list) -> tuple[np.ndarray, np.ndarray]:
            """[1 + units, groups, levels], the whole first; and presence [units, groups]."""
            pairs = zip([cost, *costs], [error, *errors], strict=True)
            present = [points.present[:, np.concatenate(curves)].any(axis=1) for curves in groups]
            return np.array([self._best(groups, levels, given, *x) for x in pairs]), np.transpose(
                present
            )

        values, present = measured(groups)
        if against is not None:
            theirs, also = measured(self._curves_of(against, index))
            values, name = values - theirs, f"{name}_difference"
            present = (present | also) & (
                index.to_frame().get("method", pd.Series(index=index)) != against
            ).to_numpy()
        columns: dict[Any, Any] = {}
        for j, level in enumerate(levels):
            low, high = points.interval(name, values[0, :, j], values[1:, :, j], present).values()
            columns |= {level: values[0, :, j], f"{level}_low": low, f"{level}_high": high}
        return pd.DataFrame(columns | {"resampled": points.resampled_over}, index)

    def _groups(self, keys: list[str]) -> tuple[pd.Index, list[list[np.ndarray]]]:
        """The groups, and for each its curves, as rows of `points.table`."""
        groups = self.rows.groupby(keys, sort=False, dropna=False)
        return groups.size().index, [_curves(part) for _, part in groups]

    def _curves_of(self, method: str, index: pd.Index) -> list[list[np.ndarray]]:
        """For each group, the curves of `method` on the same traces or layers."""
        rows = self.rows[
            self.rows.method == check_choice("against", method, list(self.rows.method.unique()))
        ]
        places = [x for x in self.points.by if x not in POINT and rows[x].nunique() > 1]
        found = [
            _curves(rows[(rows[places] == group[places]).all(axis=1)])
            for _, group in index.to_frame().iterrows()
        ]
        if not all(found):
            raise ValueError(f"{method} was not measured for every value of {', '.join(places)}")
        return found

    def _best(
        self, groups: list, levels: Sequence[float], given: str, cost: np.ndarray, error: np.ndarray
    ) -> np.ndarray:
        """Over each group's curves: [groups, levels]."""
        loss, wants_cost = self._loss(error), given == self.error
        find: Callable[..., float] = _cost_of if wants_cost else _loss_at
        asked = self._loss(np.array(levels)) if wants_cost else levels
        found = np.array(
            [
                np.fmin.reduce(
                    [[find(*_sorted(cost[x], loss[x]), level) for level in asked] for x in curves]
                )
                for curves in groups
            ]
        )
        return found if wants_cost else self._loss(found)

    def _open_ends(self, curves: list[np.ndarray], level: float, given: str) -> list[float]:
        """The other figure at each end of a curve that `level` lies beyond, if its knob goes on."""
        found, wants_cost = [], given == self.error
        for curve in curves:
            rows = self.points.table.loc[curve].sort_values([self.cost, "value"])
            cheap, dear = rows.iloc[0], rows.iloc[-1]
            least, most = np.take(USUAL_VALUES.get(cheap.get("knob"), [-np.inf, np.inf]), [0, -1])
            if wants_cost:
                losses, loss = self._loss(rows[self.error]), self._loss(level)
                below, above = losses.iloc[0] < loss, losses.min() > loss
            else:
                below, above = level < cheap[self.cost], level > dear[self.cost]
                # A kept token costs at most its dense bytes, so the rest is the scan.
                below &= self.cost != "traffic" or cheap.traffic - cheap.get("kept", 1) <= level
                least = min(least, 0)
            if below and not _is_beyond(cheap.value, least, -1):
                found.append(cheap[self.cost] if wants_cost else np.nan)
            if above and not (dear.get("kept", 0) >= 0.99 or _is_beyond(dear.value, most, 1)):
                found.append(
                    np.nan if wants_cost else self._loss(self._loss(rows[self.error]).min())
                )
        return found

    def _figures(self) -> tuple[np.ndarray, np.ndarray]:
        return self.points.table[self.cost].to_numpy(float), self.points.table[self.error].to_numpy(
            float
        )

    def _loss(self, x: Any) -> Any:
        """Lower is better. It is its own inverse."""
        return 1 - x if self.error in HIGHER_IS_BETTER else np.maximum(x, 0)


def _is_beyond(value: Any, end: float, direction: int) -> bool:
    return bool(np.isfinite(end) and direction * (value - end) >= 0)


def _curves(rows: pd.DataFrame) -> list[np.ndarray]:
    return [part.index.to_numpy() for _, part in rows.groupby(["method", "variant"], dropna=False)]


def _sorted(cost: np.ndarray, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By rising cost, each with the least loss that it buys."""
    order = np.argsort(cost, kind="stable")
    return cost[order], np.minimum.accumulate(loss[order])


def _cost_of(x: np.ndarray, y: np.ndarray, loss: float) -> float:
    if not y[-1] <= loss:
        return np.nan
    after = int(np.argmax(y <= loss))
    return _between(loss, y, x, after, _is_straight(x, y, after)) if after else x[0]


def _loss_at(x: np.ndarray, y: np.ndarray, cost: float) -> float:
    after = int(np.searchsorted(x, cost, side="right"))
    if after in (0, len(x)):
        return y[-1] if after else np.nan
    return _between(cost, x, y, after, _is_straight(x, y, after))


def _is_straight(x: np.ndarray, y: np.ndarray, after: int) -> bool:
    """An exact or a free point lies infinitely far on a logarithmic axis."""
    return y[after] <= 1e-6 * y[after - 1] or x[after - 1] <= 0


def _between(at: float, given: np.ndarray, other: np.ndarray, after: int, straight: bool) -> float:
    (a0, a1), (b0, b1) = given[after - 1 : after + 1], other[after - 1 : after + 1]
    if straight:
        return b0 + (b1 - b0) * (at - a0) / (a1 - a0)
    return b0 * (b1 / b0) ** (np.log(at / a0) / np.log(a1 / a0))

"""The means of each point of a sweep or an evaluation, with their 95% intervals.

A point is one variant of a method at one value of its knob.
"""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, warn
from ffd_lab._intervals import PARTS_OF_A_NAT, PERPLEXITIES, Resampled, means_without_each
from ffd_lab.methods.registry import columns_of
from ffd_lab.sweeps.rows import DENSE, POINT, figures_in, is_evaluation, merge_replicates, tidy

_PLACES = ("trace", "layer", "head", "step")
_UNITS = {"texts": ["trace"], "steps": ["trace", "step"]}  # and the columns that tell them apart
_MAIN_FIGURES = ("traffic", "error", "kl", "perplexity", "score", "token_perplexity")
_INTERVAL_COLUMN = re.compile(r"(.*_)?(low|high|difference)|resampled")


def summary(
    table: pd.DataFrame,
    by: str | Sequence[str] = (),
    *,
    interval: bool | str | Sequence[str] = False,
    against: str | None = None,
) -> pd.DataFrame:
    """A row for each point of a sweep or an evaluation, and for each value of the columns `by`.

    Figures are means over all heads, steps and replicates. `error_max` is the worst of all, and
    `error_p95` the mean of the rows' own. A point that failed anywhere has no figures.
    `token_perplexity` is exp of the mean loss over all `scored_tokens`. Prefer it to `perplexity`,
    in which a short text counts as much as a long one.

    Args:
        interval: The figures that get a 95% interval, in `NAME_low` and `NAME_high`. True stands
            for traffic and the error, KL, perplexity or score. `resampled` says from what.
        against: A point, such as "centered:5". Those figures then get `NAME_difference` too, with
            the interval of the difference on the same texts.
    """
    points = Points(table, by)
    if not interval and against is None:
        return points.table
    known = figures_in(points.rows)
    if isinstance(interval, bool):
        interval = [name for name in _MAIN_FIGURES if name in known]
    columns: dict[str, np.ndarray] = {}
    for name in [interval] if isinstance(interval, str) else interval:
        figure = points.resample(check_choice("interval", name, known))
        columns[f"{name}_low"], columns[f"{name}_high"] = figure.intervals(name)
        if against is not None:
            rival = points.rows_of(against)
            change = figure.minus(figure.take(rival), same=rival == np.arange(len(rival)))
            name = f"{name}_difference"
            columns[name] = change.whole
            columns[f"{name}_low"], columns[f"{name}_high"] = change.intervals(name)
    return points.table.assign(**columns, resampled=points.resampled_over)


class Points:
    """A table's `rows` grouped by point and by the columns `by`. `table` has each group's means.

    An evaluation may hold both texts and questions. Only its rows with the figure `needed` count.
    """

    def __init__(
        self, table: pd.DataFrame, by: str | Sequence[str] = (), needed: str | None = None
    ) -> None:
        names = [by] if isinstance(by, str) else by or ()
        rows = tidy(table, steps_apart="step" in names)
        if needed in rows and is_evaluation(rows) and rows[needed].notna().any():
            rows = rows[rows[needed].notna()]
        self.by = [check_choice("by", name, list(map(str, rows))) for name in names]
        _warn_if_uneven(rows, [name for name in self.by if name in _PLACES])
        self.rows = merge_replicates(rows)
        keys = list(dict.fromkeys([*self.by, *POINT]))
        self._point = self.rows.groupby(keys, sort=False, dropna=False).ngroup().to_numpy()
        self.table = self._means()
        self.is_dense = (self.table.method == DENSE) & is_evaluation(rows)

    @cached_property
    def unit(self) -> str | None:
        """What is left out in turn: "texts" if each point has several, else "steps", else None."""
        for unit, columns in _UNITS.items():
            if all(name in self.rows and self.rows[name].notna().all() for name in columns):
                numbers = self.rows.groupby(columns, sort=False).ngroup()
                if numbers.groupby(self._point).nunique().min() > 1:
                    return unit
        return None

    @property
    def resampled_over(self) -> str:
        """Such as "3 texts", or "2 to 3 texts" if the points differ."""
        counts = self._present.sum(axis=0)
        if counts.min() == counts.max():
            return f"{counts.min()} {self._unit_name()}"
        return f"{counts.min()} to {counts.max()} {self._unit_name()}"

    def _unit_name(self) -> str | None:
        """Questions may all be about one text, so their interval must not claim several."""
        rows = self.rows
        if not (is_evaluation(rows) and "score" in rows and rows.score.notna().any()):
            return self.unit
        if "sample" not in rows or rows["sample"].isna().any():  # a summary
            return "tasks"
        return "questions" if rows.score.notna().all() else "texts and questions"

    def resample(self, name: str) -> Resampled:
        """The figure `name` of each row of `table`, with and without each unit."""
        if name == "error_max":
            raise ValueError("error_max is one worst case, and has no interval")
        terms, weights = self._terms(name)
        left_out = means_without_each(self._sums_by_unit(terms), self._sums_by_unit(weights))
        if name in PERPLEXITIES:
            left_out = np.exp(left_out)
        whole = self.table[name].to_numpy(float)
        return Resampled(whole, np.where(np.isnan(whole), np.nan, left_out), self._present)

    def rows_of(self, point: str) -> np.ndarray:
        """For each row of `table`, the row of `point` that has the same values of `by`."""
        table = self.table
        chosen = table.method == point
        if not chosen.any():
            wanted = columns_of(str(point))
            chosen = (table.method == wanted["method"]) & (table.variant == wanted["variant"])
            chosen &= table.value == wanted["value"]
        places = [name for name in self.by if name not in POINT]
        group = table.groupby(places or np.zeros(len(table)), dropna=False).ngroup()
        if not (chosen.groupby(group).sum() == 1).all():
            example = table.iloc[-1]
            raise ValueError(
                f"against must name one point, such as '{example.method}:{example.value:g}', that "
                f"is in every group, got {point!r}"
            )
        return pd.Series(table.index[chosen], group[chosen])[group].to_numpy()

    def _means(self) -> pd.DataFrame:
        figures = figures_in(self.rows)
        table = self._other_columns(figures)
        for name in figures:
            table[name] = self._mean(name)
        table[figures] = table[figures].where(table.failure.isna(), axis=0)
        return table[[name for name in self.rows if name in table]].reset_index(drop=True)

    def _other_columns(self, figures: list[str]) -> pd.DataFrame:
        """Each point's counts and first failure, and whatever else all of its rows agree on."""
        rows = self.rows.drop(columns=figures)
        if "resampled" in rows:  # a summary's intervals do not hold for a summary of it
            rows = rows.drop(columns=[x for x in rows if _INTERVAL_COLUMN.fullmatch(str(x))])
        groups = rows.groupby(self._point)
        table = groups.first().where(groups.nunique() <= 1)
        places = [x for x in _PLACES if x in table and x not in self.by]
        table = table.drop(columns=[x for x in places if table[x].isna().any()])
        table["samples"] = groups.samples.sum().round().astype(int)
        table["failure"] = groups.failure.first()
        if "token_perplexity" in figures and "scored_tokens" in rows:
            table["scored_tokens"] = groups.scored_tokens.sum(min_count=1)
        return table

    def _mean(self, name: str) -> np.ndarray:
        if name == "error_max":
            return self.rows[name].groupby(self._point).max().to_numpy()
        sums, weights = (np.bincount(self._point, x) for x in self._terms(name))
        means = sums / np.where(weights > 0, weights, np.nan)
        return np.exp(means) if name in PERPLEXITIES else means

    def _terms(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Each row's part of a weighted mean's numerator and denominator.

        Perplexities are averaged as losses.
        """
        values = self.rows[name].to_numpy(float)
        if name in PERPLEXITIES:
            values = np.log(values)
        if name == "token_perplexity":
            # A text whose length is not known must empty the mean, and not drop out of it.
            texts = self.rows.reindex(columns=["scored_tokens", *PERPLEXITIES])
            is_text = texts.notna().any(axis=1)
            weights = np.where(is_text, texts.scored_tokens * PARTS_OF_A_NAT, 0)
            return np.where(is_text, np.round(values * weights), 0), weights
        weights = np.where(np.isnan(values), 0, self.rows.samples.to_numpy(float))
        return np.where(weights > 0, values, 0) * weights, weights

    @cached_property
    def _present(self) -> np.ndarray:
        return self._sums_by_unit(np.ones(len(self.rows))) > 0

    def _sums_by_unit(self, values: np.ndarray) -> np.ndarray:
        """A value of each row, summed into [units, points]."""
        if self.unit is None:
            raise ValueError(
                "an interval needs several texts, or else a row for each step: sweep with "
                'by="step", or pass what evals.run or evals.load gives, and not a summary or a CSV'
            )
        unit = self.rows.groupby(_UNITS[self.unit], sort=False).ngroup().to_numpy()
        sums = np.zeros((unit.max() + 1, len(self.table)))
        np.add.at(sums, (unit, self._point), values)
        return sums


def _warn_if_uneven(rows: pd.DataFrame, within: list[str]) -> None:
    """Warn if the points cover different layers or texts, since their means do not compare."""
    places = list(dict.fromkeys([*within, *(x for x in ("trace", "layer") if x in rows)]))
    # A failed point has no mean anyway, so it counts as covering its places.
    measured = rows.get("error", rows.traffic).notna() | rows.failure.notna()
    groups = [rows[x] for x in (*POINT, *places)]
    counts = rows.samples.where(measured, 0).groupby(groups, dropna=False).sum().round(6)
    grid = counts.unstack(places, fill_value=0) if places else counts.to_frame()
    # These may have more: a summary has summed its replicates, and each run has its own dense rows.
    repeated = {DENSE}
    if "replicates" in rows:
        repeated.update(rows.method[rows.replicates.notna()])
    usual = grid[~grid.index.get_level_values(0).isin(repeated)].max()
    lacks_rows = ((grid < usual) | ((grid == 0) & (grid.max() > 0))).any(axis=1)
    if lacks_rows.any():
        first: Any = lacks_rows.idxmax()
        warn(
            "the points cover different traces, layers, heads or steps, so do not compare: "
            f"{first[0]} ({first[1]}) at {first[2]} lacks rows that another has"
        )

"""Reading a sweep's table: means over layers, Pareto fronts, and traffic at equal error."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab._checks import check_choice, check_number
from ffd_lab.methods.grid import as_list
from ffd_lab.sweeps.unit import FIGURES

_POINT = ["method", "variant", "value"]
_PLACES = ("trace", "layer", "head", "step")


def summary(table: pd.DataFrame, by: str | Sequence[str] = ()) -> pd.DataFrame:
    """A row for each point, and for each value of the columns `by`, such as "trace".

    Figures are means over all heads and steps. `error_max` is the worst of all, and `error_p95` the
    mean of the rows' own. A point that failed anywhere has no figures.
    """
    _columns(table, ())
    if missing := [name for name in (*_POINT, "samples", "failure", *FIGURES) if name not in table]:
        raise ValueError(f"table must come from sweep, but has no column {missing[0]!r}")
    for name in (*FIGURES, "samples"):
        if not pd.api.types.is_numeric_dtype(table[name]):
            odd = table[name][pd.to_numeric(table[name], errors="coerce").isna()].dropna()
            raise ValueError(f"the column {name} must hold numbers, but has {odd.head(1).tolist()}")
    keys = list(dict.fromkeys([*_columns(table, by), *_POINT]))
    _warn_if_uneven(table, [name for name in keys if name in _PLACES])
    figures, groups = table[list(FIGURES)], [table[name] for name in keys]

    def grouped(part: Any) -> Any:
        return part.groupby(groups, sort=False, dropna=False)

    weights = figures.notna().mul(table.samples, axis=0)
    means = grouped(figures * weights).sum() / grouped(weights).sum()
    means["error_max"] = grouped(table.error_max).max()
    rest = grouped(table.drop(columns=[*keys, *FIGURES]))
    same = rest.first().where(rest.nunique() <= 1)  # what all of a group's rows share
    same = same.drop(columns=[name for name in _PLACES if name in same and same[name].isna().any()])
    same = same.assign(samples=grouped(table.samples).sum(), failure=grouped(table.failure).first())
    rows = same.join(means.where(same.failure.isna(), axis=0)).reset_index()
    return rows[[name for name in table if name in rows]]


def pareto(
    table: pd.DataFrame, *, by: str | Sequence[str] = "method", error: str = "error"
) -> pd.DataFrame:
    """The points that no other beats in both traffic and `error`, within each group of `by`."""
    keys = _columns(table, by)
    rows = _measured(table, keys, error).sort_values(["traffic", error], kind="stable")
    groups = [rows[name] for name in keys] or np.zeros(len(rows))
    lowest = rows[error].groupby(groups, dropna=False).cummin()
    before = lowest.groupby(groups, dropna=False).shift(fill_value=np.inf)
    front = rows[rows[error] < before]
    return front.sort_values(keys, kind="stable").reset_index(drop=True)


def traffic_at(
    table: pd.DataFrame,
    errors: float | Sequence[float] = (0.02, 0.05, 0.1),
    *,
    by: str | Sequence[str] = "method",
    error: str = "error",
) -> pd.DataFrame:
    """The least traffic that reaches each of `errors`: a row for each group, a column for each.

    It interpolates between neighbouring values of a knob on logarithmic axes, takes each group's
    best variant, and never extrapolates. NaN means that no point was that accurate.
    """
    levels = [check_number("errors", level, 1e-12) for level in as_list("errors", errors)]
    keys = _columns(table, by) or ["method"]
    curves = _measured(table, keys, error).groupby(
        list(dict.fromkeys([*keys, "method", "variant"])), sort=False, dropna=False
    )
    found: Any = curves[["traffic", error]].apply(
        lambda curve: pd.Series([_reach(curve.traffic, curve[error], x) for x in levels], levels)
    )
    return found.groupby(keys, sort=False, dropna=False).min().rename_axis(columns=error)


def _warn_if_uneven(table: pd.DataFrame, within: list[str]) -> None:
    """Means over different layers or traces do not compare. Failed points have no mean anyway."""
    places = list(dict.fromkeys([*within, *(x for x in ("trace", "layer") if x in table)]))
    counted = table.samples.where(table.error.notna() | table.failure.notna(), 0)
    counts = counted.groupby([table[x] for x in (*_POINT, *places)], dropna=False).sum()
    grid = counts.unstack(places, fill_value=0) if places else counts.to_frame()
    if (uneven := (grid != grid.max()).any(axis=1)).any():
        point: Any = uneven.idxmax()
        warnings.warn(
            "the points cover different traces, layers, heads or steps, so do not compare: "
            f"{point[0]} ({point[1]}) at {point[2]} lacks rows that another has",
            stacklevel=3,
        )


def _reach(traffic: pd.Series, error: pd.Series, level: float) -> float:
    order = np.argsort(traffic.to_numpy(), kind="stable")
    x, y = traffic.to_numpy()[order], np.minimum.accumulate(error.to_numpy()[order])
    if y[-1] > level:
        return np.nan
    if (after := int(np.argmax(y <= level))) == 0:
        return float(x[0])
    (x0, x1), (y0, y1) = x[after - 1 : after + 1], y[after - 1 : after + 1]
    if y1 < 1e-6 * y0 or x0 == 0:  # an exact point lies infinitely far on a logarithmic axis
        return float(x0 + (x1 - x0) * (y0 - level) / (y0 - y1))
    return float(x0 * (x1 / x0) ** (np.log(y0 / level) / np.log(y0 / y1)))


def _measured(table: pd.DataFrame, keys: list[str], error: str) -> pd.DataFrame:
    check_choice("error", error, ("error", "error_p95", "error_max", "lse_error"))
    rows = summary(table, keys).dropna(subset=["traffic", error])
    if rows.empty:
        raise ValueError("table has no point that was measured")
    return rows


def _columns(table: pd.DataFrame, by: str | Sequence[str]) -> list[str]:
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"table must come from sweep, got {type(table).__name__}")
    return [
        check_choice("by", name, list(map(str, table)))
        for name in ([by] if isinstance(by, str) else by or ())
    ]

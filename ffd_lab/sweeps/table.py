"""From a plan and its units' results to a tidy table."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

import ffd_lab
from ffd_lab.sweeps.metrics import LATER_METRICS, NEWEST_METRICS
from ffd_lab.sweeps.plan import Plan
from ffd_lab.sweeps.unit import FIGURES


def build(plan: Plan, units: Mapping[Any, dict[str, Any]], sweep_id: str) -> pd.DataFrame:
    points = pd.DataFrame(
        point.columns() | ({"replicates": point.replicates} if point.replicates else {})
        for family in plan.families
        for point in family
    )
    pieces = []
    for i, source in enumerate(plan.inputs):
        places, figures, failures = source.places(plan.by), [], []
        missing = np.full((len(places), len(FIGURES)), np.nan)
        for layer, (j, family) in product(source.layers, enumerate(plan.families)):
            result, nth = units.get((i, layer, j), {}), 0
            for point in family:
                failures.append(point.failure or result["failures"][nth])
                figures.append(
                    missing if failures[-1] else np.reshape(result["figures"][nth], missing.shape)
                )
                nth += point.method is not None
        rows = pd.DataFrame({"trace": source.name, "layer": source.layers})
        rows = rows.merge(points, "cross").merge(places, "cross")
        rows[list(FIGURES)] = np.vstack(figures)
        rows["failure"] = np.repeat(np.array(failures, object), len(places))
        pieces.append(rows.assign(**source.columns(), ffd_lab=ffd_lab.__version__, sweep=sweep_id))
    table = pd.concat(pieces, ignore_index=True)
    # Earlier units lack the later metrics, and a mean over the other layers would mislead.
    for name, lacking in (("tail_traffic", LATER_METRICS), ("cache_share", NEWEST_METRICS)):
        earlier = table[name].isna() & table.failure.isna()
        spoiled = earlier.groupby([table.method, table.variant]).transform("any")
        table.loc[spoiled, list(lacking)] = np.nan
    return typed(table)


def typed(table: pd.DataFrame) -> pd.DataFrame:
    """The same types whether a table was just made or read back."""
    for name in ("trace", "method", "variant", "failure", "source", "model", "revision"):
        table[name] = table[name].astype("string")
    return table

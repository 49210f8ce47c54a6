"""Bring the table of a sweep or an evaluation into one form, so that the same functions take both.

A row then has a point (`method`, `variant`, `value`), its weight in `samples`, and its text in
`trace`.
"""

import re
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import _legacy
from ffd_lab._intervals import PERPLEXITIES, token_perplexity
from ffd_lab.methods.registry import columns_of
from ffd_lab.sweeps.measure import FIGURES
from ffd_lab.tables.csv_file import with_steps_parsed

POINT = ["method", "variant", "value"]
DENSE = "dense"
_MODEL_FIGURES = ("score", "kl", "top1", *PERPLEXITIES)


def tidy(table: pd.DataFrame, steps_apart: bool = False) -> pd.DataFrame:
    """The checked rows of a sweep, an evaluation, or a summary of either.

    `steps_apart` says that an evaluation's steps will be shown, and not only averaged.
    """
    if not isinstance(table, pd.DataFrame) or table.empty:
        found = "no rows" if isinstance(table, pd.DataFrame) else type(table).__name__
        raise ValueError(f"table must come from sweep or evals, got {found}")
    rows = table.reset_index(drop=True)
    if is_evaluation(rows) and "setting" in rows:
        rows = _evaluation_rows(with_steps_parsed(rows), steps_apart)
    if missing := [x for x in (*POINT, "samples", "failure", "traffic") if x not in rows]:
        raise ValueError(f"table must come from sweep or evals, but has no column {missing[0]!r}")
    for name in (*figures_in(rows), "samples"):
        if not pd.api.types.is_numeric_dtype(rows[name]):
            odd = rows[name][pd.to_numeric(rows[name], errors="coerce").isna()].dropna()
            raise ValueError(f"the column {name} must hold numbers, but has {odd.head(1).tolist()}")
    return _legacy.comparable_rows(_legacy.apart_from_sampling(rows))


def is_evaluation(table: pd.DataFrame) -> bool:
    return "task" in table and "layer" not in table and "error" not in table


def figures_in(rows: pd.DataFrame) -> list[str]:
    """The columns that hold measured figures."""
    # In a sweep's table, a column such as "score" is some rule's setting.
    names = FIGURES if "error" in rows else (*FIGURES, *_MODEL_FIGURES)
    return [name for name in rows.columns if name in names]


def merge_replicates(rows: pd.DataFrame) -> pd.DataFrame:
    """Give one variant to all rows that differ only in a seed, or in other `replicates`."""

    def without(variant: str, replicates: str) -> str:
        for name in ("seed", *replicates.split()):
            variant = re.sub(rf"(^| ){re.escape(name)}=.*?(?= \w+=|$)", "", variant)
        return variant.strip() or "default"

    declared = rows.get("replicates", pd.Series("", rows.index)).fillna("")
    pairs = list(zip(map(str, rows.variant), map(str, declared), strict=True))
    variants = {pair: without(*pair) for pair in set(pairs)}
    if all(old == new for (old, _), new in variants.items()):
        return rows
    merged = rows.assign(variant=[variants[pair] for pair in pairs])
    seeded = (declared == "") & (merged.variant != rows.variant)
    return merged.assign(replicates=declared.mask(seeded, "seed").replace("", None))


def _evaluation_rows(table: pd.DataFrame, steps_apart: bool) -> pd.DataFrame:
    """The rows of `evals.run` or of a summary. A text's figures get a row for each step."""
    named = pd.DataFrame([columns_of(str(setting)) for setting in table.setting])
    point = {x: table[x].fillna(named[x]) if x in table else named[x] for x in POINT}
    rows = table.assign(**point, trace=table.task, failure=None, counting=table.get("counting"))
    if "sample" in rows:
        texts = rows.task.astype(str) + " " + rows["sample"].astype(str)
        # A summary may keep the column too. Its rows stand for several samples, and weigh as many.
        weights = rows.reindex(columns=["samples"]).samples.fillna(1)
        rows = rows.assign(trace=texts.where(rows["sample"].notna(), rows.task), samples=weights)
    rows = rows.assign(**_token_columns(table))
    if "by_step" in rows:
        records = rows.to_dict("records")
        rows = pd.DataFrame([x for row in records for x in _step_rows(row, steps_apart)])
    return rows.drop(columns=["by_step", "losses", "prediction"], errors="ignore")


def _token_columns(table: pd.DataFrame) -> dict[str, pd.Series]:
    """Each row's `token_perplexity`, and in `scored_tokens` how many tokens it is over."""
    known = table.reindex(
        columns=["token_perplexity", "scored_tokens", "losses", "perplexity", "steps"]
    )
    losses = known.losses[known.losses.map(pd.api.types.is_list_like)]
    perplexity = known.token_perplexity.fillna(losses.map(token_perplexity).astype(float))
    if "failure" not in table:  # so not from `sweeps.summary`, whose `perplexity` is by text
        perplexity = perplexity.fillna(known.perplexity.where(known.steps.notna()))
    if perplexity.isna().all():
        return {}
    tokens = known.scored_tokens.fillna(losses.map(len).astype(float)).fillna(known.steps)
    return {"token_perplexity": perplexity, "scored_tokens": tokens}


def _step_rows(row: dict[Any, Any], steps_apart: bool) -> list[dict[Any, Any]]:
    if not isinstance(row["by_step"], dict):
        return [row]
    count = len(row["losses"])
    by_step = dict.fromkeys(PERPLEXITIES, np.exp(row["losses"]))
    for name, values in row["by_step"].items():  # they are rounded, so are scaled to the row's mean
        scale = row[name] / np.mean(values) if any(values) and not steps_apart else 1
        by_step[name] = np.multiply(values, scale)
    shared = row | {"samples": 1 / count, "scored_tokens": 1}
    if steps_apart:  # the run's mean tail is no step's, and older results have only that
        shared |= {"samples": 1, "tail_traffic": np.nan}
    return [
        shared | {"step": i} | {name: values[i] for name, values in by_step.items()}
        for i in range(count)
    ]

"""Means by task and setting, with paired confidence intervals of the difference from dense."""

from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import _legacy
from ffd_lab._intervals import interval_of_mean, token_perplexity
from ffd_lab.evals.decoding import DENSE
from ffd_lab.tables.csv_file import with_steps_parsed

# What all rows of a task and setting share. The length and the depth are a needle's.
_SHARED = ("task", "length", "depth", "setting", "method", "variant", "knob", "value", "replicates")
_SHARES = ("kept", "traffic", "tail_traffic", "usual_tail_traffic")
_TOO_HARD = 0.2  # a dense score below this leaves too little to lose


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each task and setting of what `run` or `load` gave.

    `difference`, with its 95% interval from `low` to `high`, is that of the score from dense over
    the same samples. For a text it is that of the loss in nats, over the same tokens. `kl` and
    `score` have their own intervals, over what `resampled` says. `token_perplexity` is exp of the
    mean loss over all `steps`, and means the same in `sweeps.summary`.

    Intervals are Student's t, which treats a text's tokens as independent. If all n scores tie with
    dense, up to 1 - 0.05^(1/n) of further samples could differ, and the interval shows that.
    """
    if not isinstance(table, pd.DataFrame) or not {"task", "sample", "setting"} <= set(table):
        raise ValueError(
            "table must hold at least one result of evals.run. A summary goes to sweeps.summary"
        )
    table = with_steps_parsed(table)
    rows = []
    for task, of_task in _legacy.comparable_shares(table).groupby("task", sort=False):
        dense = of_task[of_task.setting == DENSE].set_index("sample")
        # In joined tables, one name can stand for different variants.
        keys = [name for name in ("setting", "variant") if name in of_task]
        for _, part in of_task.groupby(keys, sort=False, dropna=False):
            if not set(part["sample"]) <= set(dense.index) or not dense.index.is_unique:
                raise ValueError(f"{task} needs exactly one dense row for each sample")
            rows.append(_row(part, dense.loc[part["sample"]]))
    return pd.DataFrame(rows)


def _row(part: pd.DataFrame, dense: pd.DataFrame) -> dict[str, Any]:
    """The summary of one task and setting. `dense` has the same samples in the same order."""
    row = {name: part[name].iloc[-1] for name in _SHARED if name in part}
    row["samples"] = len(part)
    if "losses" in part and part.losses.notna().all():
        row |= _text_figures(part, dense)
    else:
        row |= _question_figures(part, dense)
    row |= {name: part[name].mean(skipna=False) for name in _SHARES if name in part}
    if "counting" in part:
        row["counting"] = part.counting.max()
    return row


def _question_figures(part: pd.DataFrame, dense: pd.DataFrame) -> dict[str, Any]:
    scores = part.score.to_numpy(float)
    low, high = interval_of_mean("score", scores)
    # A tie with dense may be luck, except for dense itself.
    kind = "difference" if part.setting.iloc[0] == DENSE else "score_difference"
    return {
        "score": part.score.mean(),
        "score_low": low,
        "score_high": high,
        "resampled": f"{len(part)} questions",
        **_difference(kind, scores - dense.score.to_numpy()),
        "dense_fails": dense.score.mean() < _TOO_HARD,
    }


def _text_figures(part: pd.DataFrame, dense: pd.DataFrame) -> dict[str, Any]:
    losses = np.concatenate(list(part.losses))
    by_step = part.iloc[0].get("by_step")
    if len(part) == 1 and isinstance(by_step, dict):
        kls, unit = np.array(by_step["kl"]), "steps"
    else:
        kls, unit = part.kl.to_numpy(float), "texts"
    low, high = interval_of_mean("kl", kls)
    return {
        "steps": len(losses),
        "perplexity": np.exp(losses.mean()),
        "token_perplexity": token_perplexity(losses),
        "kl": part.kl.mean(),
        "top1": part.top1.mean(),
        "kl_low": low,
        "kl_high": high,
        "resampled": f"{len(kls)} {unit}",
        **_difference("difference", losses - np.concatenate(list(dense.losses))),
    }


def _difference(kind: str, differences: np.ndarray) -> dict[str, float]:
    low, high = interval_of_mean(kind, differences)
    return {"difference": float(differences.mean()), "low": low, "high": high}

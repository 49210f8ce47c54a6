"""Means by task and setting, with paired confidence intervals of the difference from dense."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ffd_lab.evals.decoding import DENSE

_TOO_HARD = 0.2  # a dense score below this leaves too little to lose


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """A row for each task and setting of what `run` or `load` gave.

    `difference`, with its 95% interval from `low` to `high`, is that of the score from dense over
    the same samples. For a text it is that of the loss in nats, over the same tokens.
    """
    if not isinstance(table, pd.DataFrame) or not {"task", "sample", "setting"} <= set(table):
        raise ValueError("table must hold at least one result of evals.run")
    rows = []
    for task, of_task in table.groupby("task", sort=False):
        dense = of_task[of_task.setting == DENSE].set_index("sample")
        for setting, part in of_task.groupby("setting", sort=False):
            if not set(part["sample"]) <= set(dense.index) or not dense.index.is_unique:
                raise ValueError(f"{task} needs exactly one dense row for each sample")
            paired = dense.loc[part["sample"]]
            is_text = "losses" in part and part.losses.notna().all()
            figures = _of_text(part, paired) if is_text else _of_questions(part, paired)
            read = {"kept": part.kept.mean(), "traffic": part.traffic.mean()}
            grid = {x: part[x].iloc[0] for x in ("length", "depth") if x in part}  # of needles
            rows.append(
                {"task": task, **grid, "setting": setting, "samples": len(part), **figures, **read}
            )
    return pd.DataFrame(rows)


def _of_questions(part: pd.DataFrame, dense: pd.DataFrame) -> dict[str, Any]:
    differences = part.score.to_numpy() - dense.score.to_numpy()
    return {
        "score": part.score.mean(),
        **_interval(differences, bounded=part.setting.iloc[0] != DENSE),
        "dense_fails": dense.score.mean() < _TOO_HARD,
    }


def _of_text(part: pd.DataFrame, dense: pd.DataFrame) -> dict[str, Any]:
    losses, dense_losses = np.concatenate(list(part.losses)), np.concatenate(list(dense.losses))
    means = {"perplexity": np.exp(losses.mean()), "kl": part.kl.mean(), "top1": part.top1.mean()}
    return {"steps": len(losses), **means, **_interval(losses - dense_losses, bounded=False)}


def _interval(differences: np.ndarray, bounded: bool) -> dict[str, float]:
    """Student's t. If all scores moved alike, that would be a point, which n samples cannot show.

    Then it is how far the mean could be moved by a share of samples too small to have been met.
    """
    n, mean = len(differences), float(differences.mean())
    if bounded and np.ptp(differences) < 1e-12:
        unseen = 1 - 0.05 ** (1 / n)
        low, high = mean - unseen * (1 + mean), mean + unseen * (1 - mean)
    else:
        reach = stats.t.ppf(0.975, n - 1) * stats.sem(differences) if n > 1 else np.nan
        low, high = mean - reach, mean + reach
    low, high = np.clip([low, high], -1, 1) if bounded else (low, high)
    return {"difference": mean, "low": low, "high": high}

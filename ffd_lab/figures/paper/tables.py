"""The paper's tables."""

import time
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import methods, sweeps
from ffd_lab._checks import check_number
from ffd_lab.figures.paper import measures
from ffd_lab.figures.paper.measures import AUTHORS

_TIMED_HEADS, _ROUNDS = 32, 5


def table_3(trace: Any = None, *, kept: float = 0.273) -> pd.DataFrame:
    """The time that each rule takes to keep the same share of one query head's scan scores.

    It is NumPy's on this machine, and not a GPU's. Each rule is given the value that keeps `kept`.
    """
    kept, rule, seconds = check_number("kept", kept, 1e-9, 1), methods.get("paper,block_size=1"), []
    for _, head in islice(measures.heads_of(trace), _TIMED_HEADS):
        scores = rule.scan(head).scores[0]
        best, chosen = scores.max(), methods.top(scores, kept)
        choices = [
            partial(_top_delta, scores, best, best - scores[chosen].min()),
            partial(_top_k, scores, chosen.sum()),
            partial(_top_p, scores, methods.weights_of(scores)[chosen].sum()),
        ]
        seconds.append(np.min([list(map(_seconds, choices)) for _ in range(_ROUNDS)], axis=0))
    times, index = np.median(seconds, axis=0), pd.Index(["top-δ", "top-k", "top-p"], name="rule")
    return pd.DataFrame({"microseconds": 1e6 * times, "over_top_delta": times / times[0]}, index)


def table_4(trace: Any = None) -> pd.DataFrame:
    """Scans of 2, 4 and 8 bits. The speed-up is modelled: that of a kernel bound only by bytes."""
    rows = sweeps.summary(measures.swept(trace, AUTHORS, bits=[2, 4, 8])).set_index("bits")
    return rows[["kept", "traffic", "error"]].assign(modelled_speedup=1 / rows.traffic)


def table_5(trace: Any = None, rule: Any = AUTHORS) -> pd.DataFrame:
    """Over the query heads: the share that each keeps of its own accord, and the recall."""
    rows = measures.by_query_head(trace, rule).groupby(["layer", "head"])
    return rows[["own_kept", "recall"]].mean().agg(["mean", "std", "min", "max"])


def table_6(trace: Any = None, rule: Any = AUTHORS) -> pd.DataFrame:
    """Flat heads against the rest: those in the lowest tenth by top-two gap or by spread."""
    rows = measures.by_query_head(trace, rule)
    shape = rows[["top_two_gap", "spread"]]
    kind = np.where((shape <= shape.quantile(0.1)).any(axis=1), "flat", "regular")
    groups = rows.groupby(pd.Index(kind, name="heads"))
    found = groups[["own_kept", "recall", "error"]].mean()
    return found.assign(share=groups.size() / len(rows)).reindex(["regular", "flat"])


def ablation(trace: Any = None, *, delta: float = 5.0) -> pd.DataFrame:
    """A 16-bit or a 2-bit scan, with top-δ or with a top-k whose budget is what top-δ keeps."""
    found = {}
    for scan, by_delta, by_budget in (
        ("16 bits", measures.ExactTopDelta, measures.ExactTopK),
        ("2 bits", measures.ScanTopDelta, measures.ScanTopK),
    ):
        row = found[scan, "top-δ"] = sweeps.summary(measures.swept(trace, by_delta(delta))).iloc[0]
        budget = max(0.0, (row.kept - row.tail_traffic) / (1 - row.tail_traffic))
        found[scan, "top-k"] = sweeps.summary(measures.swept(trace, by_budget(budget))).iloc[0]
    table = pd.DataFrame(found).T.rename_axis(["scan", "rule"])
    return table[["kept", "traffic", "error", "error_p95"]].astype(float)


def _top_delta(scores: np.ndarray, pseudo_max: float, delta: float) -> np.ndarray:
    return scores >= pseudo_max - delta


def _top_k(scores: np.ndarray, count: int) -> np.ndarray:
    return scores >= np.partition(scores, -count)[-count]


def _top_p(scores: np.ndarray, p: float) -> np.ndarray:
    falling = np.sort(scores)[::-1]
    mass = np.exp(falling - falling[0]).cumsum()
    return scores >= falling[mass[:-1].searchsorted(p * mass[-1])]


def _seconds(choose: Any) -> float:
    start = time.perf_counter()
    choose()
    return time.perf_counter() - start

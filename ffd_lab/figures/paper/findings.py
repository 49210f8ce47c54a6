"""The paper's figures beside a trace's, in one table."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import sweeps
from ffd_lab.figures.paper import measures, tables


def findings(trace: Any = None) -> pd.DataFrame:
    """A row for each measure, with the authors' figure for Llama-3.1-8B where they print one."""
    gap = measures.gaps(trace).groupby("method").max_gap
    near = gap.agg(lambda x: (x.abs() < 0.01).mean())
    above = gap.agg(lambda x: (x < -1).mean())
    curves = sweeps.summary(measures.retrieval(trace)).groupby("method")
    mass = {name: np.interp(0.05, x.kept, x.mass, math.nan, math.nan) for name, x in curves}
    ranks = measures.correlations(trace).pivot_table("rank_correlation_16", "layer", "method")
    usual = sweeps.summary(measures.swept(trace, "released", delta=[5, 7])).set_index("value")
    speed, noise = tables.table_4(trace).modelled_speedup, measures.noise(trace).loc[5.0]
    heads, flat, parts = tables.table_5(trace), tables.table_6(trace), tables.ablation(trace).error
    rows = [
        ("Figure 5", "exact pseudo-max within 0.01", 0.861, near["exact scores"]),
        ("Figure 5", "2-bit pseudo-max over 1 nat too high", math.nan, above["2-bit scores"]),
        ("Figure 6", "mass in 5% of tokens, FFD", math.nan, mass["paper"]),
        ("Figure 6", "mass in 5% of tokens, Quest", math.nan, mass["quest"]),
        ("Figure 7", "layers where FFD ranks better", 1.0, (ranks.paper > ranks.quest).mean()),
        ("Figure 8", "sparsity at δ = 5", 0.82, 1 - usual.kept[5]),
        ("Figure 8", "sparsity at δ = 7", 0.73, 1 - usual.kept[7]),
        ("Figure 8", "output error at δ = 5", math.nan, usual.error[5]),
        ("Figure 8", "output error at δ = 7", math.nan, usual.error[7]),
        ("Table 4", "speed of 2 bits over 8 (ours: bytes)", 10.65 / 2.82, speed[2] / speed[8]),
        ("Table 5", "kept by a head, mean", 0.0642, heads.own_kept["mean"]),
        ("Table 5", "kept by a head, deviation", 0.1414, heads.own_kept["std"]),
        ("Table 5", "salient tokens hit", 0.8745, heads.recall["mean"]),
        ("Table 6", "kept by regular heads", 0.0243, flat.own_kept["regular"]),
        ("Table 6", "kept by flat heads", 0.1315, flat.own_kept["flat"]),
        ("Table 6", "hit by regular heads", 0.6374, flat.recall["regular"]),
        ("Table 6", "hit by flat heads", 0.7467, flat.recall["flat"]),
        *(
            ("Table 9", f"error of {rule}, {scan}", math.nan, x)
            for (scan, rule), x in zip(parts.index, parts, strict=True)
        ),
        ("Theorem B.2", "scan errors of 5 nats or more", math.nan, noise["measured"]),
        ("Theorem B.2", "the bound on that", math.nan, noise["the theorem's bound"]),
    ]
    return pd.DataFrame(rows, columns=["item", "measure", "paper", "here"])

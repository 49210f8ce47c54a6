"""What the columns of result tables are called in figures and papers, and what kind each is."""

from typing import Any

import pandas as pd

LABELS = {
    "kept": "share kept",
    "own_kept": "share kept, before the union",
    "traffic": "traffic (share of dense)",
    "line_traffic": "traffic in 64-byte lines",
    "cache_share": "cache size (share of dense)",
    "mass": "mass kept",
    "mass_estimate": "mass kept, as estimated",
    "error": "output error",
    "error_p95": "output error, 95th percentile",
    "error_max": "output error, worst",
    "lse_error": "log-sum-exp error (nats)",
    "output_cosine": "cosine with dense output",
    "rank_correlation": "rank correlation",
    "rank_correlation_16": "rank correlation, blocks of 16",
    "max_gap": "true max − pseudo-max (nats)",
    "tail_traffic": "traffic of the tail",
    "kl": "KL from dense (nats)",
    "top1": "top-1 agreement",
    "length": "context length (tokens)",
    "context_length": "context length (tokens)",
}
COSTS = ("traffic", "kept", "own_kept", "line_traffic")
LOWER_IS_BETTER = ("error", "error_p95", "error_max", "lse_error", "kl", "perplexity")
HIGHER_IS_BETTER: tuple[str, ...] = (
    "score",
    "top1",
    "mass",
    "recall",
    "output_cosine",
)  # 1 is the best
HIGHER_IS_BETTER += ("rank_correlation", "rank_correlation_16")
EMPTY = {"rule": "never", "grid": "off grid"}  # by what fell short, in `traffic_at` or `error_at`


def label(column: object) -> str:
    return LABELS.get(str(column), str(column).replace("_", " "))


def with_index(table: pd.DataFrame) -> pd.DataFrame:
    """The table with its index as columns, unless that numbers the rows or repeats a column."""
    index = table.index
    if not any(index.names) and (pd.api.types.is_integer_dtype(index) or index.empty):
        return table
    repeated: list[Any] = [name for name in index.names if name is not None and name in table]
    for name in repeated:
        if not index.get_level_values(name).equals(pd.Index(table[name])):
            raise ValueError(f"the table's index and a column are both called {name!r}: rename one")
    return table.drop(columns=repeated).reset_index()

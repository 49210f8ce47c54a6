"""What the columns of result tables are called in figures and papers, and which end is good."""

from ffd_lab._intervals import COSTS, HIGHER_IS_BETTER, LOWER_IS_BETTER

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
    "token_perplexity": "perplexity (over all tokens)",
    "top1": "top-1 agreement",
    "position": "tokens after the prompt",
    "length": "context length (tokens)",
    "context_length": "context length (tokens)",
}
EMPTY = {"rule": "never", "grid": "off grid"}  # by what fell short, in `traffic_at` or `error_at`


def label(column: object) -> str:
    return LABELS.get(str(column), str(column).replace("_", " "))


def better_end(column: object) -> str | None:
    """Whether the "min" or the "max" of a figure is its best, or None if that is not known."""
    name = str(column).removesuffix("_difference")
    if name in (*HIGHER_IS_BETTER, "mass_estimate") or name.endswith(("speedup", "_per_s")):
        return "max"
    if name in (*LOWER_IS_BETTER, *COSTS, "cache_share") or name.endswith(("_traffic", "_ms")):
        return "min"
    return None

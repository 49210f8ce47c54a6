"""How close a rule came to dense attention, on one head at one step."""

from typing import Any

import numpy as np

from ffd_lab.methods.base import Head, Method
from ffd_lab.methods.blocks import block_max, block_sizes, block_sum, tokens_in
from ffd_lab.methods.ffd import FFD
from ffd_lab.methods.running import Outcome, reads_of
from ffd_lab.reference.explain import MATTERS_WITHIN, relative_error
from ffd_lab.reference.reads import Bits, spare_bytes

# Tables and unfinished sweeps of version 1 lack these.
LATER_METRICS = (
    "own_kept",
    "output_cosine",
    "rank_correlation_16",
    "tail_traffic",
    "usual_tail_traffic",
)
NEWEST_METRICS = ("line_traffic", "cache_share")  # and those of version 2 lack these
METRICS = (
    "kept",
    "traffic",
    "mass",
    "mass_estimate",
    "recall",
    "error",
    "lse_error",
    "rank_correlation",
    "max_gap",
    *LATER_METRICS,
    *NEWEST_METRICS,
)
COMMON_BLOCK = 16  # on which rules with any size of block are compared


class Truth:
    """Dense attention on a head, worked out once for all rules."""

    def __init__(self, head: Head) -> None:
        self.head, self.peak = head, head.exact.max(axis=-1)
        weights = np.exp(head.exact - self.peak[:, None])
        total = weights.sum(axis=-1)
        self.weights, self.lse = weights / total[:, None], self.peak + np.log(total)
        self.on_sink: Any = 0
        if head.sink_logits is not None:
            self.weights, self.lse = head.weights, np.logaddexp(self.lse, head.sink_logits)
            self.on_sink = np.exp(head.sink_logits - self.lse)
        self.output = self.weights @ head.v
        # For each query head, the best token of each block that matters.
        padding = ((0, 0), (0, -len(head.k) % COMMON_BLOCK))
        by_block = np.pad(weights, padding).reshape(len(weights), -1, COMMON_BLOCK)
        best = by_block.argmax(axis=-1) + np.arange(by_block.shape[1]) * COMMON_BLOCK
        matters = np.take_along_axis(weights, best, -1) >= np.exp(-MATTERS_WITHIN)
        self._strong = [tokens[chosen] for tokens, chosen in zip(best, matters, strict=True)]
        self._ranks: dict[int, np.ndarray] = {}

    def measure(self, method: Method, outcome: Outcome, own: np.ndarray) -> np.ndarray:
        """METRICS [n, G, metrics] of n selections, of which each head chose `own` [n, G] tokens."""
        (scan, kept, nbytes, attended), (tokens, dim) = outcome, self.head.k.shape
        size, chosen = scan.block_size, kept.astype(np.float64)
        correlation = common = self._rank_correlation(scan.scores, size)
        if size != COMMON_BLOCK:
            by_token = scan.scores.repeat(size, axis=-1)[:, :tokens]
            common = self._rank_correlation(block_max(by_token, COMMON_BLOCK), COMMON_BLOCK)
        lengths = np.linalg.norm(attended.output, axis=-1) * np.linalg.norm(self.output, axis=-1)
        stored = [method.stored_bytes(self.head, scan, row) for row in kept]
        spare: Any = np.nan  # unless it is known how the bytes lie
        if isinstance(method, FFD) and method._bits(dim) == Bits.of(method._config, dim):
            spare = [spare_bytes(row, tokens, dim, method._config) for row in kept]
        found = reads_of(method, self.head, outcome).shares() | {
            "kept": chosen @ block_sizes(tokens, size)[:, None] / tokens,
            "traffic": nbytes[:, None] / (4 * dim * tokens),
            "line_traffic": (nbytes + spare)[:, None] / (4 * dim * tokens),
            "cache_share": np.reshape(stored, (-1, 1)) / (4 * dim * tokens),
            "mass": chosen @ block_sum(self.weights, size).T + self.on_sink,
            "mass_estimate": np.nan if attended.skipped_mass is None else 1 - attended.skipped_mass,
            "recall": np.stack([kept[:, t // size].mean(axis=-1) for t in self._strong], axis=-1),
            "error": relative_error(attended.output, self.output),
            "lse_error": np.abs(attended.lse - self.lse),
            "rank_correlation": correlation,
            "rank_correlation_16": common,
            "own_kept": own / tokens,
            "output_cosine": (attended.output * self.output).sum(axis=-1)
            / lengths.clip(min=1e-300),
            "max_gap": np.nan if scan.pseudo_max is None else self.peak - scan.pseudo_max,
        }
        return np.stack(np.broadcast_arrays(*(found[name] for name in METRICS)), axis=-1)

    def _rank_correlation(self, scores: np.ndarray, size: int) -> np.ndarray:
        if size not in self._ranks:
            self._ranks[size] = _ranks(block_max(self.head.exact, size))
        return (_ranks(scores) * self._ranks[size]).sum(axis=-1)


def own_tokens(blocks: np.ndarray | None, size: int, head: Head) -> list[float]:
    """The tokens in each row of bool [G, blocks], or NaN for None."""
    if blocks is None:
        return [np.nan] * len(head.q)
    return [tokens_in(row, size, len(head.k)) for row in blocks]


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Ranks of [G, n], centered and of length 1, so that products sum to Spearman's ρ.

    Ties share their mean rank, and a row that is all ties is NaN.
    """
    ranks = np.empty(scores.shape)
    for row, x in zip(ranks, scores, strict=True):
        rising = x[order := x.argsort()]
        edges = np.flatnonzero(np.r_[True, rising[1:] != rising[:-1], True])
        row[order] = ((edges[1:] + edges[:-1] - len(x)) / 2).repeat(np.diff(edges))
    with np.errstate(invalid="ignore"):
        return ranks / np.linalg.norm(ranks, axis=-1, keepdims=True)

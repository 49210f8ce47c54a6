"""How close a rule came to dense attention, on one head at one step."""

import numpy as np

from ffd_lab.methods.base import Head
from ffd_lab.methods.blocks import block_max, block_sizes, block_sum
from ffd_lab.methods.running import Outcome
from ffd_lab.reference.explain import relative_error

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
)
RECALL_BLOCK, RECALL_NATS = 16, 5.0


class Truth:
    """Dense attention on a head, worked out once for all rules."""

    def __init__(self, head: Head) -> None:
        self.head, self.peak = head, head.exact.max(axis=-1)
        weights = np.exp(head.exact - self.peak[:, None])
        total = weights.sum(axis=-1)
        self.weights, self.lse = weights / total[:, None], self.peak + np.log(total)
        self.output = self.weights @ head.v
        # For each query head, the best token of each block that matters.
        padding = ((0, 0), (0, -len(head.k) % RECALL_BLOCK))
        by_block = np.pad(weights, padding).reshape(len(weights), -1, RECALL_BLOCK)
        best = by_block.argmax(axis=-1) + np.arange(by_block.shape[1]) * RECALL_BLOCK
        matters = np.take_along_axis(weights, best, -1) >= np.exp(-RECALL_NATS)
        self._strong = [tokens[chosen] for tokens, chosen in zip(best, matters, strict=True)]
        self._ranks: dict[int, np.ndarray] = {}

    def measure(self, outcome: Outcome) -> np.ndarray:
        """Each of METRICS for each selection and query head: [n, G, metrics]."""
        (scan, kept, nbytes, attended), (tokens, dim) = outcome, self.head.k.shape
        size, chosen = scan.block_size, kept.astype(np.float64)
        if size not in self._ranks:
            self._ranks[size] = _ranks(block_max(self.head.exact, size))
        found = {
            "kept": chosen @ block_sizes(tokens, size)[:, None] / tokens,
            "traffic": nbytes[:, None] / (4 * dim * tokens),
            "mass": chosen @ block_sum(self.weights, size).T,
            "mass_estimate": np.nan if attended.skipped_mass is None else 1 - attended.skipped_mass,
            "recall": np.stack([kept[:, t // size].mean(axis=-1) for t in self._strong], axis=-1),
            "error": relative_error(attended.output, self.output),
            "lse_error": np.abs(attended.lse - self.lse),
            "rank_correlation": (_ranks(scan.scores) * self._ranks[size]).sum(axis=-1),
            "max_gap": np.nan if scan.pseudo_max is None else self.peak - scan.pseudo_max,
        }
        return np.stack(np.broadcast_arrays(*(found[name] for name in METRICS)), axis=-1)


def _ranks(scores: np.ndarray) -> np.ndarray:
    """Ranks of [G, n], centered and of length 1, so that products sum to Spearman's ρ.

    Ties share their mean rank, and a row that is all ties is NaN.
    """
    ranks = np.empty(scores.shape)
    for row, x in zip(ranks, scores, strict=True):
        _, group, counts = np.unique(x, return_inverse=True, return_counts=True)
        row[:] = (counts.cumsum() - (counts + len(x)) / 2)[group]
    with np.errstate(invalid="ignore"):
        return ranks / np.linalg.norm(ranks, axis=-1, keepdims=True)

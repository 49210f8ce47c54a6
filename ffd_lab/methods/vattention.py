"""vAttention, over PQCache. docs/methods.md gives its source, and where this departs from it."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ffd_lab._checks import check_number
from ffd_lab.methods.base import Attended, Head, Scan
from ffd_lab.methods.blocks import attend_kept, count_of
from ffd_lab.methods.indexed import PQCache


@dataclass(frozen=True)
class VAttention(PQCache):
    """PQCache's tokens, and a uniform sample of the rest that is weighted to stand for them all.

    A first sample of `base_rate` tells how many it takes for softmax's denominator to be within
    `epsilon` of the truth, but for a chance of `risk`.
    """

    recent: float = 0.0
    sink_tokens: int = 128
    recent_tokens: int = 128
    epsilon: float = 0.05
    risk: float = 0.05
    base_rate: float = 0.05

    name = "vattention"
    values = (0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.0)
    gqa = "one sample for the group, as large as its most demanding head needs"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("epsilon", self.epsilon, 1e-9, 1)
        check_number("risk", self.risk, 1e-9, 0.5)
        check_number("base_rate", self.base_rate, 0, 1)

    def scan(self, head: Head) -> Scan:
        """Its notes are the number of tokens [T] that each stands for."""
        scan = super().scan(head)
        counts = super().select(head, scan).astype(np.float64)
        if len(rest := np.flatnonzero(counts == 0)):
            np.random.default_rng([self.seed, head.layer, head.index, len(head.k)]).shuffle(rest)
            size = self._sample_size(head, np.flatnonzero(counts), rest)
            counts[rest[:size]] = len(rest) / size
        return scan._replace(notes=counts)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return scan.notes > 0

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        def weighted(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            scores, values = head._tokens(tokens)
            return scores + np.log(scan.notes[tokens].clip(min=1)), values

        return Attended(*attend_kept(weighted, len(head.k), kept, 1))

    def _sample_size(self, head: Head, chosen: np.ndarray, rest: np.ndarray) -> int:
        """By the central limit theorem. `rest` is shuffled, so the first sample is part of it."""
        base = rest[: max(2, count_of(self.base_rate, len(rest)))]
        if len(base) == len(rest):
            return len(rest)
        scores = head.q @ head.k[np.r_[chosen, base]].T
        known, sampled = np.hsplit(np.exp(scores - scores.max(axis=1)[:, None]), [len(chosen)])
        allowed = self.epsilon * (known.sum(axis=1) + len(rest) * sampled.mean(axis=1))
        spread = NormalDist().inv_cdf(1 - self.risk) * len(rest) * sampled.std(axis=1, ddof=1)
        return min(len(rest), max(len(base), math.ceil((spread / allowed).max() ** 2)))

"""FFD as one rule among others. It gives what the reference gives, for many δ at once."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.methods.base import Attended, Head, Method, Scan
from ffd_lab.methods.blocks import attend_blocks, block_max, block_sum
from ffd_lab.reference.attention import Part
from ffd_lab.reference.reads import Bits, Reads, count_reads
from ffd_lab.reference.selection import always_kept


class Notes(NamedTuple):
    scores: reference.Scores
    always: np.ndarray  # bool [blocks]: the ends of the text, and the tail


class FFD(Method):
    """The method on the settings in `config`."""

    config: Config = Config.centered()
    gqa = "a block that reaches the threshold of any head is kept for all"

    def scan(self, head: Head) -> Scan:
        scores, judged_by = self._scores(head)
        config, sealed = self.config, judged_by.shape[1]
        by_block = block_max(np.hstack([judged_by, scores.tail]), config.block_size)
        always = np.ones(by_block.shape[1], bool)
        always[: sealed // config.block_size] = always_kept(sealed // config.block_size, config)
        pseudo_max = reference.pseudo_max(scores, config) if sealed else head.exact.max(axis=-1)
        nbytes = self._count(head, np.zeros_like(always)).nbytes
        return Scan(by_block, nbytes, config.block_size, pseudo_max, Notes(scores, always))

    def threshold(self, head: Head, scan: Scan) -> np.ndarray:
        """The score that a block must reach, for each query head: [G]."""
        return np.subtract(scan.pseudo_max, self.config.delta)  # type: ignore[arg-type]

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        margin = (scan.scores - self.threshold(head, scan)[:, None]).max(axis=0)
        kept = (margin >= 0) | scan.notes.always
        return kept if kept.any() else margin == margin.max()  # softmax needs one token

    def nbytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return self._count(head, kept).nbytes

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        scores, config, size = scan.notes.scores, self.config, scan.block_size
        read = attend_blocks(np.hstack([scores.refined, scores.tail]), head.v, kept, size)
        if not config.compensate:
            return Attended(*read)
        means = head.summary(_mean_values, config.page_size)
        skipped = _compensation(scores.scan, means, kept, size)
        whole = reference.merge([read, skipped])
        return Attended(*whole, np.exp(skipped.lse - whole.lse))

    def _scores(self, head: Head) -> tuple[reference.Scores, np.ndarray]:
        """All scores, and those [G, S] by which the sealed tokens are judged."""
        keys = head.summary(stored_keys, self.config.page_size, storage(self.config))
        sealed = len(keys) * self.config.page_size
        coarse, residual = (head.q @ keys.mT).transpose(1, 2, 0, 3).reshape(2, len(head.q), sealed)
        return reference.Scores(coarse, coarse + residual, head.exact[:, sealed:]), coarse

    def _bits(self, head_dim: int) -> Bits:
        return Bits.of(self.config)

    def _count(self, head: Head, kept: np.ndarray) -> Reads:
        tokens, dim = head.k.shape
        return count_reads(kept, tokens, dim, self.config, self._bits(dim))


def storage(config: Config) -> Config:
    """The config less what has no bearing on the stored keys, so that more rules share them."""
    selection = ("delta", "pseudo_max", "sink_tokens", "keep_last_page", "compensate")
    return replace(config, block_size=1, **{name: getattr(Config, name) for name in selection})


def stored_keys(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Coarse keys and residuals: [pages, page_size, D] -> [pages, 2, page_size, D]."""
    pages = reference.seal(k, config)
    return np.stack(
        [reference.coarse_keys(pages, config), reference.residual_keys(pages, config)], 1
    )


def _mean_values(k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return v.mean(axis=1)


def _compensation(scan: np.ndarray, means: np.ndarray, kept: np.ndarray, size: int) -> Part:
    """`reference.compensation` of scan [G, S] and means [pages, D] for each of kept [n, blocks]."""
    (heads, sealed), count, pages = scan.shape, len(kept), len(means)
    if not pages:
        return Part(np.zeros((count, heads, means.shape[1])), np.full((count, heads), -np.inf))
    peak = scan.max(axis=-1, keepdims=True)
    weights = block_sum(np.exp(scan - peak), size).reshape(heads, pages, -1)
    skipped = (~kept[:, : sealed // size]).astype(np.float64).reshape(count, pages, -1)
    by_page = (skipped.swapaxes(0, 1) @ weights.transpose(1, 2, 0)).transpose(1, 2, 0)
    total = by_page.sum(axis=-1)
    with np.errstate(divide="ignore"):
        return Part(
            by_page @ means / np.where(total > 0, total, 1)[..., None], np.log(total) + peak.T
        )

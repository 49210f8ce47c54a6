"""FFD as one rule among others. It gives what the reference gives, for many δ at once."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ffd_lab import reference
from ffd_lab.config import Config, settings_of
from ffd_lab.methods.base import Attended, Head, Method, Scan
from ffd_lab.methods.blocks import attend_blocks, block_max, block_sum
from ffd_lab.reference.attention import Part
from ffd_lab.reference.reads import Bits, Reads, count_reads
from ffd_lab.reference.selection import always_kept

_PAGES_AT_ONCE = 8  # so that what lies between the keys and their codes stays in the cache


class Notes(NamedTuple):
    scores: reference.Scores
    always: np.ndarray  # bool [blocks]: the ends of the text, and the tail


class FFD(Method):
    """The method in parts. Subclass it as a dataclass, and replace any of the four.

    They are `quantize`, `scan_bits`, `threshold` and `choose`. All else is done and counted as
    `config` says, where a setting that has the name of one of its fields, such as `delta` or
    `block_size`, takes that field's place.
    """

    config: Config = Config.centered()
    gqa = "a block that reaches the threshold of any head is kept for all"

    def quantize(self, k: np.ndarray) -> np.ndarray:
        """The keys as the scan sees them: [pages, page_size, D] -> the same shape."""
        return reference.coarse_keys(reference.seal(k, self._config), self._config)

    def scan_bits(self, head_dim: int) -> float:
        """What the scan reads for each number of a key: its code, and its share of any scales."""
        return Bits.of(replace(self._config, compensate=False)).scan

    def threshold(self, head: Head, scan: Scan) -> np.ndarray:
        """The score that a block must reach, for each query head: [G]."""
        return np.subtract(scan.pseudo_max, self._config.delta)  # type: ignore[arg-type]

    def choose(self, head: Head, scan: Scan) -> np.ndarray:
        """The blocks that each query head wants, bool [G, blocks], or the whole group, [blocks].

        The ends of the text and the tail are added to them.
        """
        threshold = np.reshape(self.threshold(head, scan), (-1, 1))
        if len(threshold) not in (1, len(head.q)) or np.isnan(threshold).any():
            raise ValueError(f"{self.name}.threshold must give a number for each query head: [G]")
        return scan.scores >= threshold

    def scan(self, head: Head) -> Scan:
        scores, judged_by = self._scores(head)
        config, sealed = self._config, judged_by.shape[1]
        by_block = block_max(np.hstack([judged_by, scores.tail]), config.block_size)
        always = np.ones(by_block.shape[1], bool)
        always[: sealed // config.block_size] = always_kept(sealed // config.block_size, config)
        pseudo_max = reference.pseudo_max(scores, config) if sealed else head.exact.max(axis=-1)
        nbytes = self._count(head, np.zeros_like(always)).nbytes
        return Scan(by_block, nbytes, config.block_size, pseudo_max, Notes(scores, always))

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        chosen = np.asarray(self.choose(head, scan))
        if chosen.dtype != bool or chosen.shape not in (scan.scores.shape, scan.scores.shape[1:]):
            raise ValueError(
                f"{self.name}.choose must return bool [G, blocks] = {list(scan.scores.shape)} or "
                f"[blocks], got {chosen.dtype} {list(chosen.shape)}"
            )
        if (kept := np.atleast_2d(chosen).any(axis=0) | scan.notes.always).any():
            return kept
        margin = (scan.scores - np.reshape(self.threshold(head, scan), (-1, 1))).max(axis=0)
        return margin == margin.max()  # softmax needs one token

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray | None:
        if self.stateful:  # asking it to choose again might change what it remembers
            return None
        return self.choose(head, scan) | scan.notes.always

    def nbytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return self._count(head, kept).nbytes

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        scores, config, size = scan.notes.scores, self._config, scan.block_size
        read = attend_blocks(np.hstack([scores.refined, scores.tail]), head.v, kept, size)
        if not config.compensate:
            return Attended(*read)
        means = head.summary(_mean_values, config.page_size)
        skipped = _compensation(scores.scan, means, kept, size)
        whole = reference.merge([read, skipped])
        return Attended(*whole, np.exp(skipped.lse - whole.lse))

    def _scores(self, head: Head) -> tuple[reference.Scores, np.ndarray]:
        """All scores, and those [G, S] by which the sealed tokens are judged."""
        config = self._config
        if type(self).quantize is FFD.quantize:  # then all rules that store alike share the work
            keys = head.summary(stored_keys, config.page_size, storage(config))
        else:
            keys = head.summary(self._own_keys, config.page_size)
        sealed = len(keys) * config.page_size
        coarse, residual = (head.q @ keys.mT).transpose(1, 2, 0, 3).reshape(2, len(head.q), sealed)
        return reference.Scores(coarse, coarse + residual, head.exact[:, sealed:]), coarse

    def _own_keys(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """As `stored_keys`. An int8 residual spans the largest error of its page and channel."""
        coarse = np.asarray(self.quantize(k), np.float64) if len(k) else k
        if coarse.shape != k.shape or not np.isfinite(coarse).all():
            raise ValueError(f"{self.name}.quantize must return finite keys {list(k.shape)}")
        levels, bits = (
            1 + np.count_nonzero(np.diff(np.sort(coarse, 1), axis=1), axis=1),
            self._config.bits,
        )
        if type(self).scan_bits is FFD.scan_bits and (levels > 2**bits).any():
            raise ValueError(
                f"{self.name}.quantize gives a channel of a page {levels.max()} levels, which "
                f"{bits} bits cannot hold: say in scan_bits what the scan reads"
            )
        step = 2 * np.abs(k - coarse).max(axis=1, keepdims=True)
        rounded = reference.encode_residual(k - coarse, step, self._config)
        residual = reference.residual_keys(reference.Pages(k, step, step, rounded), self._config)
        return np.stack([coarse, residual.reshape(k.shape)], axis=1)

    @property
    def _config(self) -> Config:
        known = settings_of(self.config)
        return _changed(self.config, *((k, x) for k, x in self.settings().items() if k in known))

    def _bits(self, head_dim: int) -> Bits:
        bits, config = Bits.of(self._config), self._config
        if type(self).scan_bits is FFD.scan_bits:
            return bits
        mean_values = 16 * config.compensate / config.page_size
        return bits._replace(scan=self.scan_bits(head_dim) + mean_values)

    def _count(self, head: Head, kept: np.ndarray) -> Reads:
        tokens, dim = head.k.shape
        return count_reads(kept, tokens, dim, self._config, self._bits(dim))


@lru_cache(256)
def _changed(config: Config, *settings: tuple[str, Any]) -> Config:
    return replace(config, **dict(settings))


@lru_cache(256)
def storage(config: Config) -> Config:
    """The config less what has no bearing on the stored keys, so that more rules share them."""
    selection = ("delta", "pseudo_max", "sink_tokens", "keep_last_page", "compensate")
    return replace(config, block_size=1, **{name: getattr(Config, name) for name in selection})


def stored_keys(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Coarse keys and residuals: [pages, page_size, D] -> [pages, 2, page_size, D]."""
    both = np.empty((len(k), 2, *k.shape[1:]))
    for start in range(0, len(k), _PAGES_AT_ONCE):
        pages = reference.seal(k[part := slice(start, start + _PAGES_AT_ONCE)], config)
        both[part, 0] = reference.coarse_keys(pages, config)
        both[part, 1] = reference.residual_keys(pages, config)
    return both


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

"""One decode step with everything in between laid open, beside the dense truth."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ffd_lab._arrays import Array, checked_sink_logits
from ffd_lab.config import Config, check_config
from ffd_lab.reference import selection
from ffd_lab.reference.attention import grouped_inputs, weights_with_sink
from ffd_lab.reference.quantize import seal, stored_values
from ffd_lab.reference.reads import Bits, Reads, count_reads, total
from ffd_lab.reference.step import sparse_attention

MATTERS_WITHIN = 5.0  # nats of the true maximum, for a rule that has no δ to say so
_FREE_OF_DELTA = ("scan_block_scores", "exact_block_scores", "block_mass", "pseudo_max")


def explain(
    q: Array,
    k: Array,
    v: Array,
    config: Config,
    *,
    scale: float | None = None,
    sink_logits: Array | None = None,
) -> "Explanation":
    """Run one step on q [B, Hq, D] and unquantized k, v [B, Hkv, T, D], as `decode` would."""
    groups, k, v = grouped_inputs(q, k, v, scale)
    sealed = k.shape[-2] - k.shape[-2] % check_config(config).page_size
    pages = seal(k[..., :sealed, :], config)
    scores = selection.score(groups, pages, k[..., sealed:, :], config, sink=k)
    exact, values = groups @ k.astype(np.float64).mT, stored_values(v, config)
    if sink_logits is not None:
        sink_logits = checked_sink_logits(sink_logits, q.shape[1]).reshape(groups.shape[1:3])
    weights = weights_with_sink(exact, sink_logits)
    dense = weights @ v.astype(np.float64)
    return Explanation(config, scores, exact, weights, values, dense, sink_logits)


class BesideDense:
    """What follows from a rule's choice and dense attention, whichever the rule."""

    config: Any
    block_size: Any
    kept: Any
    chosen: Any
    output: Any
    scan_block_scores: Any
    exact_block_scores: Any
    block_mass: Any
    pseudo_max: Any
    threshold: Any
    kept_fraction: Any
    traffic: Any
    _exact: np.ndarray  # these three have the axes [B, Hkv, G, ...]
    _weights: np.ndarray
    _dense: np.ndarray
    _delta: Any
    _reads: Any  # these two are lists, by sequence and KV head
    _bits: Any

    @property
    def exact_scores(self) -> np.ndarray:
        """Scores from the unquantized keys, tail included: [B, Hq, T]."""
        return _by_query_head(self._exact)

    @property
    def weights(self) -> np.ndarray:
        """Dense attention's weights: [B, Hq, T]."""
        return _by_query_head(self._weights)

    @property
    def true_max(self) -> np.ndarray:
        """The best exact score: [B, Hq]."""
        return self.exact_scores.max(axis=-1)

    @property
    def attended(self) -> np.ndarray:
        """`kept`, repeated for each query head of a group: bool [B, Hq, blocks]."""
        return self.kept.repeat(self._exact.shape[2], axis=1)

    @property
    def wrongly_skipped(self) -> np.ndarray:
        """Skipped blocks whose exact score is within δ of the true max: bool [B, Hq, blocks]."""
        cut = self.true_max - self._delta
        return ~self.attended & (self.exact_block_scores >= cut[..., None])

    @property
    def skipped_mass(self) -> np.ndarray:
        """Dense attention's true weight on the skipped blocks: [B, Hq]."""
        return self.block_mass.sum(axis=-1, where=~self.attended)

    @property
    def dense_output(self) -> np.ndarray:
        """Dense attention's output: [B, Hq, D]."""
        return _by_query_head(self._dense)

    @property
    def error(self) -> np.ndarray:
        """‖output − dense‖ / ‖dense‖ for each query head: [B, Hq]."""
        return relative_error(self.output, self.dense_output)

    @property
    def reads(self) -> Reads:
        """Every byte and token of the step, as sweeps and evaluations count them."""
        return total(self._reads)

    def __repr__(self) -> str:
        return (
            f"Explanation(of all tokens {self.reads.kept_fraction:.3f} kept, of all bytes "
            f"{self.reads.traffic:.3f} read, mean error {self.error.mean():.3f})"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanation(BesideDense):
    """What `explain` found, in float64. Scores are in nats, and S tokens lie in sealed pages."""

    config: Config
    _scores: selection.Scores  # these five have the axes [B, Hkv, G, ...] or [B, Hkv, T, D]
    _exact: np.ndarray
    _weights: np.ndarray
    _values: np.ndarray
    _dense: np.ndarray
    _sink_logits: np.ndarray | None = None  # [Hkv, G]

    def with_delta(self, delta: float) -> "Explanation":
        """The same step at another δ in nats. No score is computed again."""
        other = replace(self, config=replace(self.config, delta=delta))
        vars(other).update({name: x for name, x in vars(self).items() if name in _FREE_OF_DELTA})
        return other

    @property
    def scan_scores(self) -> np.ndarray:
        """Scores from the codes alone: [B, Hq, S]."""
        return _by_query_head(self._scores.scan)

    @property
    def refined_scores(self) -> np.ndarray:
        """Scores from codes and residuals, which kept blocks are attended with: [B, Hq, S]."""
        return _by_query_head(self._scores.refined)

    @cached_property
    def scan_block_scores(self) -> np.ndarray:
        """The best scan score of each block: [B, Hq, blocks]."""
        return selection.block_scores(self.scan_scores, self.config.block_size)

    @cached_property
    def exact_block_scores(self) -> np.ndarray:
        """The best exact score of each block: [B, Hq, blocks]."""
        return selection.block_scores(self._sealed(self.exact_scores), self.config.block_size)

    @cached_property
    def block_mass(self) -> np.ndarray:
        """Dense attention's weight on each block: [B, Hq, blocks]."""
        shape = (*self.scan_block_scores.shape, self.config.block_size)
        return self._sealed(self.weights).reshape(shape).sum(axis=-1)

    @cached_property
    def pseudo_max(self) -> np.ndarray:
        """The stand-in for the best score: [B, Hq]."""
        return _by_query_head(selection.pseudo_max(self._scores, self.config))

    @property
    def threshold(self) -> np.ndarray:
        """The pseudo-max less δ: [B, Hq]."""
        return self.pseudo_max - self.config.delta

    @cached_property
    def kept(self) -> np.ndarray:
        """The blocks that each KV head reads: bool [B, Hkv, blocks]."""
        threshold = self.threshold.reshape(self._exact.shape[:3])
        return selection.select(self._scores, threshold, self.config)

    @cached_property
    def output(self) -> np.ndarray:
        """The sparse step's output: [B, Hq, D]."""
        chosen = self._scores, self.kept, self._values
        output, _ = sparse_attention(*chosen, self.config, self._sink_logits)
        return _by_query_head(output)

    @property
    def chosen(self) -> np.ndarray:
        """The blocks that reach a query head's own threshold: bool [B, Hq, blocks]."""
        return self.scan_block_scores >= self.threshold[..., None]

    @property
    def block_size(self) -> int:
        return self.config.block_size

    @property
    def kept_fraction(self) -> float:
        """As `Result`'s: the share of sealed blocks that are read, or 1 if there are none."""
        return self.reads.sealed_kept_fraction

    @property
    def traffic(self) -> float:
        """As `Result`'s: bytes read from sealed pages, as a share of a dense 16-bit step's."""
        return self.reads.sealed_traffic

    @property
    def _delta(self) -> float:
        return self.config.delta

    @property
    def _reads(self) -> list[Reads]:
        tokens, dim = self._values.shape[2:]
        return [count_reads(row, tokens, dim, self.config) for rows in self.kept for row in rows]

    @property
    def _bits(self) -> list[Bits]:
        return [Bits.of(self.config, self._values.shape[-1])] * math.prod(self.kept.shape[:2])

    def _sealed(self, by_token: np.ndarray) -> np.ndarray:
        return by_token[..., : self._scores.scan.shape[-1]]


def relative_error(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """‖output − truth‖ / ‖truth‖ over the last axis; 0 where the two are equal."""
    miss = np.linalg.norm(output - truth, axis=-1)
    with np.errstate(divide="ignore"):
        return miss / np.where(miss > 0, np.linalg.norm(truth, axis=-1), 1)


def _by_query_head(grouped: np.ndarray) -> np.ndarray:
    batch, kv_heads, group, *rest = grouped.shape
    return grouped.reshape(batch, kv_heads * group, *rest)

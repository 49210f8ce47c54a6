"""One decode step with everything in between laid open, beside the dense truth."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ffd_lab._arrays import Array, check_array, checked_sink_logits
from ffd_lab._checks import check_memory
from ffd_lab.config import Config, check_config
from ffd_lab.reference import selection
from ffd_lab.reference.attention import grouped_inputs, weights_with_sink
from ffd_lab.reference.quantize import seal, stored_values
from ffd_lab.reference.reads import Bits, Reads, count_reads, total
from ffd_lab.reference.step import sparse_attention

MATTERS_WITHIN = 5.0  # nats of the true maximum, for a rule that has no δ to say so
_BYTES_PER_SCORE = 64  # a head's scores and weights are held in up to eight float64 forms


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
    check_array("k", k, ("B", "Hkv", "T", "D"))
    check_array("q", q, ("B", "Hq", "D"))
    check_fits(k.shape, q.shape[1], 20 if check_config(config).value_bits == 16 else 27)
    groups, k, v = grouped_inputs(q, k, v, scale)
    sealed = k.shape[-2] - k.shape[-2] % config.page_size
    pages = seal(k[..., :sealed, :], config)
    scores = selection.score(groups, pages, k[..., sealed:, :], config, sink=k)
    exact = groups @ k.astype(np.float64).mT
    values = stored_values(v, config)
    if sink_logits is not None:
        sink_logits = checked_sink_logits(sink_logits, q.shape[1]).reshape(groups.shape[1:3])
    weights = weights_with_sink(exact, sink_logits)
    dense = weights @ v.astype(np.float64)
    return Explanation(config, scores, exact, weights, values, dense, sink_logits)


def check_fits(key_shape: tuple[int, ...], query_heads: int, bytes_per_number: float) -> None:
    """Refuse a step on keys [B, Hkv, T, D] whose float64 copies and scores would not fit."""
    batch, _, tokens, _ = key_shape
    for_scores = _BYTES_PER_SCORE * batch * query_heads * tokens
    nbytes = bytes_per_number * math.prod(key_shape) + for_scores
    check_memory(f"explaining a step on {tokens:,} tokens", nbytes)


class Decision(NamedTuple):
    """What a rule did at one step. `Explanation` describes the arrays."""

    block_size: int
    block_scores: np.ndarray
    pseudo_max: np.ndarray
    threshold: np.ndarray
    delta: np.ndarray | float  # within which of the true maximum a block matters
    chosen: np.ndarray
    counts: np.ndarray
    output: np.ndarray
    reads: list[Reads]  # these two by sequence and KV head
    bits: list[Bits]


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """One step beside dense attention, in float64. Scores are in nats.

    Under a config, S tokens lie in sealed pages and the blocks cover those. Under any other rule
    the blocks cover all tokens, the last may be short, and `config` is None unless the rule is a
    form of FFD. What the step read is in `reads`.
    """

    config: Config
    _scores: selection.Scores | None  # None unless the reference ran the step
    _exact: np.ndarray  # these four have the axes [B, Hkv, G, ...] or [B, Hkv, T, D]
    _weights: np.ndarray
    _values: np.ndarray
    _dense: np.ndarray
    _sink_logits: np.ndarray | None = None  # [Hkv, G]
    _of_rule: Decision | None = None  # in place of the reference's
    _sealed_shares: bool = True  # whether `traffic` and `kept_fraction` leave out the tail

    def with_delta(self, delta: float) -> "Explanation":
        """The same step at another δ in nats. No score is computed again."""
        scores = self._reference_scores
        return replace(self, config=replace(self.config, delta=delta), _scores=scores)

    @property
    def exact_scores(self) -> np.ndarray:
        """Scores from the unquantized keys, tail included: [B, Hq, T]."""
        return _by_query_head(self._exact)

    @property
    def scan_scores(self) -> np.ndarray:
        """Scores from the codes alone: [B, Hq, S]."""
        return _by_query_head(self._reference_scores.scan)

    @property
    def refined_scores(self) -> np.ndarray:
        """Scores from codes and residuals, which kept blocks are attended with: [B, Hq, S]."""
        return _by_query_head(self._reference_scores.refined)

    @property
    def weights(self) -> np.ndarray:
        """Dense attention's weights: [B, Hq, T]."""
        return _by_query_head(self._weights)

    @property
    def true_max(self) -> np.ndarray:
        """The best exact score: [B, Hq]."""
        return self.exact_scores.max(axis=-1)

    @property
    def block_size(self) -> int:
        return self._decision.block_size

    @property
    def scan_block_scores(self) -> np.ndarray:
        """The best scan score of each block: [B, Hq, blocks]."""
        return self._decision.block_scores

    @cached_property
    def exact_block_scores(self) -> np.ndarray:
        """The best exact score of each block: [B, Hq, blocks]."""
        return self._by_block(np.maximum, self.exact_scores)

    @cached_property
    def block_mass(self) -> np.ndarray:
        """Dense attention's weight on each block: [B, Hq, blocks]."""
        return self._by_block(np.add, self.weights)

    @property
    def pseudo_max(self) -> np.ndarray:
        """The stand-in for the best score, or NaN if the rule has none: [B, Hq]."""
        return self._decision.pseudo_max

    @property
    def threshold(self) -> np.ndarray:
        """The score that a block must reach, or NaN if the rule has none: [B, Hq]."""
        return self._decision.threshold

    @property
    def chosen(self) -> np.ndarray:
        """The blocks that a query head wants for itself: bool [B, Hq, blocks]."""
        return self._decision.chosen

    @property
    def kept(self) -> np.ndarray:
        """The blocks that each KV head reads: bool [B, Hkv, blocks]."""
        return self.counts > 0

    @property
    def counts(self) -> np.ndarray:
        """How often each block counts: 1 if kept, 0 if skipped, more if sampled. Like `kept`."""
        return self._decision.counts

    @property
    def attended(self) -> np.ndarray:
        """`kept`, repeated for each query head of a group: bool [B, Hq, blocks]."""
        return self.kept.repeat(self._exact.shape[2], axis=1)

    @property
    def wrongly_skipped(self) -> np.ndarray:
        """Skipped blocks whose exact score is within δ of the true max: bool [B, Hq, blocks].

        For a rule that has no δ, it is 5 nats.
        """
        cut = self.true_max - self._decision.delta
        return ~self.attended & (self.exact_block_scores >= cut[..., None])

    @property
    def skipped_mass(self) -> np.ndarray:
        """Dense attention's true weight on the skipped blocks: [B, Hq]."""
        return self.block_mass.sum(axis=-1, where=~self.attended)

    @property
    def output(self) -> np.ndarray:
        """The sparse step's output: [B, Hq, D]."""
        return self._decision.output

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
        """Every byte and token of the step. Its `traffic` is what all tables and figures show."""
        return total(self._decision.reads)

    @property
    def kept_fraction(self) -> float:
        """Prefer `reads.kept_fraction`. Under a `Config`, this is of the sealed pages alone."""
        reads = self.reads
        return reads.sealed_kept_fraction if self._sealed_shares else reads.kept_fraction

    @property
    def traffic(self) -> float:
        """Prefer `reads.traffic`. Under a `Config`, this is of the sealed pages alone."""
        return self.reads.sealed_traffic if self._sealed_shares else self.reads.traffic

    def __repr__(self) -> str:
        return (
            f"Explanation(of all tokens {self.reads.kept_fraction:.3f} kept, of all bytes "
            f"{self.reads.traffic:.3f} read, mean error {self.error.mean():.3f})"
        )

    @property
    def _reference_scores(self) -> selection.Scores:
        if self._scores is None:
            raise AttributeError("only a config or a preset has scores by token and `with_delta`")
        return self._scores

    @cached_property
    def _decision(self) -> Decision:
        if self._of_rule is not None:
            return self._of_rule
        config = self.config
        scores = self._reference_scores
        pseudo_max = selection.pseudo_max(scores, config)
        threshold = pseudo_max - config.delta
        counts = selection.block_counts(scores, threshold, config)
        output, _ = sparse_attention(scores, counts, self._values, config, self._sink_logits)
        block_scores = selection.block_scores(scores.scan, config.block_size)
        tokens, dim = self._values.shape[2:]
        reads = [count_reads(row, tokens, dim, config) for rows in counts > 0 for row in rows]
        return Decision(
            block_size=config.block_size,
            block_scores=_by_query_head(block_scores),
            pseudo_max=_by_query_head(pseudo_max),
            threshold=_by_query_head(threshold),
            delta=config.delta,
            chosen=_by_query_head(block_scores >= threshold[..., None]),
            counts=counts,
            output=_by_query_head(output),
            reads=reads,
            bits=[Bits.of(config, dim)] * len(reads),
        )

    def _by_block(self, join: np.ufunc, by_token: np.ndarray) -> np.ndarray:
        end = self.kept.shape[-1] * self.block_size
        return join.reduceat(by_token[..., :end], np.arange(0, end, self.block_size), axis=-1)


def relative_error(output: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """‖output − truth‖ / ‖truth‖ over the last axis; 0 where the two are equal."""
    miss = np.linalg.norm(output - truth, axis=-1)
    with np.errstate(divide="ignore"):
        return miss / np.where(miss > 0, np.linalg.norm(truth, axis=-1), 1)


def _by_query_head(grouped: np.ndarray) -> np.ndarray:
    batch, kv_heads, group, *rest = grouped.shape
    return grouped.reshape(batch, kv_heads * group, *rest)

"""Published rules, and oracles. Each names the code that it was checked against.

Those that fit an index to the prompt are in indexed.py.
"""

from dataclasses import dataclass

import numpy as np

from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab._legacy import added_setting
from ffd_lab.methods.base import Method, Parts, Ranked, Scan
from ffd_lab.methods.blocks import (
    block_max,
    count_of,
    ends,
    mass_above,
    rounded,
    top,
    union,
    weights_of,
)
from ffd_lab.methods.head import Head, from_prompt
from ffd_lab.methods.parts import TOP_DELTA, TOP_K, TOP_P, summed_weights
from ffd_lab.methods.stored import Store, Tokens
from ffd_lab.reference.reads import Reads


@dataclass(frozen=True)
class StreamingLLM(Ranked):
    """The first `sink_tokens` and the newest tokens, `budget` of all in total.

    Checked against mit-han-lab/streaming-llm, which numbers the kept keys anew. Ours keep their
    positions. Its scan reads nothing.
    """

    budget: float = 0.1
    sink_tokens: int = 4

    name = "streaming"
    gqa = "all heads keep the same positions"
    shared_scan = True
    _selection = TOP_K
    _scores_are = "order"

    def scan(self, head: Head) -> Scan:
        return Scan(np.arange(len(head.k)), nbytes=0)

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return self.nbytes(head, scan, kept)  # all else is thrown away

    def _ranking(self, scan: Scan) -> np.ndarray:
        return scan.scores[0]

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        return ends(len(head.k), scan.block_size, self.sink_tokens, 1)


@dataclass(frozen=True)
class H2O(Method):
    """The newest tokens, for `recent` of the budget, and those with the most attention so far.

    Checked against FMInference/H2O. Attention is summed over a group, and each kept token is
    charged a running sum. On a trace each step is the first after a dense prefill, so nothing has
    been evicted before. In a model eviction is final, but a later turn's prefill sees all tokens.
    """

    budget: float = 0.1
    recent: float = 0.5

    name = "h2o"
    gqa = "attention is summed over the group"
    shared_scan = needs_history = evicts = True
    _scores_are = "order"

    def __post_init__(self) -> None:
        check_number("budget", self.budget, 0, 1)
        check_number("recent", self.recent, 0, 1)

    def scan(self, head: Head) -> Scan:
        assert head.history is not None
        return Scan(head.history, nbytes=0)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        history = scan.scores[0]
        window = count_of(self.budget * self.recent, len(history))
        return top(history, self.budget, last=window) & (history > -np.inf)

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return self.nbytes(head, scan, kept)

    def _own_parts(self) -> Parts:
        return Parts("top-k", 16, "drop")

    def _count_reads(self, head: Head, scan: Scan, kept: np.ndarray) -> Reads:
        found = super()._count_reads(head, scan, kept)
        return found._replace(kept=found.kept + 2 * found.attended)  # each token's running sum


@dataclass(frozen=True)
class Quest(Ranked):
    """The blocks with the highest bound on their scores, from each channel's least and greatest.

    The newest block is always kept, and so are the first `sink_tokens` and the newest
    `recent_tokens`. With `shared`, the group has one budget in place of one for each head.

    Checked against mit-han-lab/Quest. It is charged each block's minima and maxima. The original
    leaves two layers dense; here all rules get the same layers. All heads of a group attend the
    union of their choices, which costs no more bytes.
    """

    budget: float = 0.1
    block_size: int = 16
    sink_tokens: int = 0
    recent_tokens: int = 0
    shared: bool = False

    name = "quest"
    gqa = "the union of each head's blocks; with shared, the softmax of the bounds is summed"
    shared_scan = True
    _selection = TOP_K
    _scores_are = "bounds"
    _selection_settings = ("shared",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("block_size", self.block_size, low=1)
        check_choice("shared", self.shared, (False, True))

    def scan(self, head: Head) -> Scan:
        ranges = head.summary(_ranges, self.block_size)
        if len(rest := head.k[len(ranges) * self.block_size :]):
            ranges = np.vstack([ranges, _ranges(rest[None], rest)])
        bounds = np.hstack([head.q.clip(max=0), head.q.clip(min=0)]) @ ranges.T
        # The newest block is kept whatever its bound, which is therefore not read.
        return Scan(bounds, 2 * ranges[:-1].size, self.block_size)

    def keys_read(self, head: Head, scan: Scan) -> bool:
        return False  # bounds are no keys, however small the blocks

    @property
    def _selects_by_head(self) -> bool:
        return not self.shared

    def _ranking(self, scan: Scan) -> np.ndarray:
        return summed_weights(scan.scores) if self.shared else scan.scores

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        return ends(len(head.k), scan.block_size, self.sink_tokens, max(1, self.recent_tokens))

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return scan.nbytes


@dataclass(frozen=True)
class QuestEnds(Quest):
    """Quest in its best form: both ends of the text kept, and one budget for the group.

    Those are the first 16 and the last 128 tokens. For its source, see `Quest`.
    """

    sink_tokens: int = 16
    recent_tokens: int = 128
    shared: bool = True

    name = "quest-ends"
    shared_scan = True


def _ranges(k: np.ndarray, v: np.ndarray) -> np.ndarray:
    """Each channel's least, then each channel's greatest: [blocks, size, D] -> [blocks, 2D]."""
    return np.hstack([k.min(axis=1), k.max(axis=1)])


@dataclass(frozen=True)
class SparQ(Ranked):
    """The tokens that score best on the largest `channels` of q (a share of D), and the newest.

    With `mean_value`, the estimated weight of the rest goes to the mean of all values. By default
    it does so only without GQA.

    Checked against graphcore-research/llm-inference-research, which sums a group's scores where we
    sum its estimated weights. The step's own token counts in the budget. It is charged those
    channels of all keys and the mean value, and stores its keys twice.
    """

    budget: float = 0.1
    channels: float = 0.25
    recent: float = 0.25
    sink_tokens: int = 0
    mean_value: bool | None = None

    name = "sparq"
    gqa = "channels by the sum of |q|, and tokens by the sum of estimated weights"
    shared_scan = True
    _selection = TOP_K
    _scores_are = "relative"
    _selection_settings = ("recent",)
    _rest_settings = ("mean_value",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("channels", self.channels, 0, 1)
        check_number("recent", self.recent, 0, 1)
        check_choice("mean_value", self.mean_value, (None, False, True))

    def scan(self, head: Head) -> Scan:
        chosen = top(np.abs(head.q).sum(axis=0), self.channels)
        q = head.q * chosen
        covered = np.abs(q).sum(axis=-1) / np.abs(head.q).sum(axis=-1).clip(min=1e-300)
        scores = q @ head.k.T / np.sqrt(covered.clip(min=1e-300))[:, None]
        nbytes = 2 * len(head.k) * int(chosen.sum())
        return Scan(scores, nbytes, notes=weights_of(scores))

    def keys_read(self, head: Head, scan: Scan) -> bool:
        return count_of(self.channels, head.k.shape[1]) == head.k.shape[1]

    def _ranking(self, scan: Scan) -> np.ndarray:
        return scan.notes.sum(axis=0)

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        window = (
            1 if self._replaced_parts.select else count_of(self.budget * self.recent, len(head.k))
        )
        return ends(len(head.k), 1, self.sink_tokens, window)

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return 2 * head.k.size  # the keys lie by channel for the scan, and again by token

    def _own_parts(self) -> Parts:
        return Parts("top-k", 16, {None: None, False: "drop", True: "mean"}[self.mean_value])

    def _adds_mean(self, head: Head, scan: Scan) -> bool:
        if self.mean_value is None and self._replaced_parts.rest is None:
            return len(head.q) == 1
        return super()._adds_mean(head, scan)


@dataclass(frozen=True)
class SparQTuned(SparQ):
    """SparQ in its best form: an eighth of the channels, and the mean value under GQA too."""

    channels: float = 0.125
    mean_value: bool | None = True

    name = "sparq-tuned"
    shared_scan = True


@dataclass(frozen=True)
class Twilight(Ranked):
    """Of Quest's `candidates`, the fewest tokens that hold mass `p` by their `bits`-bit keys.

    With candidates=1 there is no Quest stage, and its bytes are saved. With `smooth`, each
    channel's mean is taken from the keys before they are rounded. The first `dense_layers` skip
    nothing.

    Checked against tsinghua-ideal/Twilight, which ships as `twilight:0.85,dense_layers=2`. Keys are
    rounded by token, one of its two choices. Its offset is the minimum, and ours the mean, which
    leaves less noise. It is charged Quest's bounds, and the candidates' keys with a scale and a
    zero each. A group attends the union.
    """

    p: float = 0.95
    candidates: float = 0.25
    bits: int = 4
    sink_tokens: int = 0
    recent_tokens: int = 0
    smooth: bool = added_setting(False)
    dense_layers: int = added_setting(0)

    name = "twilight"
    gqa = "the union of each head's candidates, then of each head's tokens"
    shared_scan = True
    _selection = TOP_P

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("candidates", self.candidates, 0, 1)
        check_integer("bits", self.bits, 1, 16)
        check_choice("smooth", self.smooth, (False, True))
        check_integer("dense_layers", self.dense_layers, low=0)

    def scan(self, head: Head) -> Scan:
        tokens, dim = head.k.shape
        if head.layer < self.dense_layers:
            return Scan(head.exact, 2 * head.k.size, notes=np.zeros(head.exact.shape))
        offered = np.ones(tokens, bool)
        nbytes = 0.0
        if self.candidates < 1:
            quest = Quest(self.candidates, 16, self.sink_tokens, self.recent_tokens)
            bounds = quest.scan(head)
            offered = quest.select(head, bounds).repeat(16)[:tokens]
            nbytes = bounds.nbytes
        nbytes += np.count_nonzero(offered) * (dim * self.bits / 8 + 4)  # with scale and zero
        offsets = from_prompt(head, _mean) if self.smooth else (0,)
        keys = head.summary(_rounded_by_token, 1, self.bits, offsets)
        scores = np.where(offered, head.q @ keys.T, -np.inf)
        above = np.full(scores.shape, np.inf)
        above[:, offered] = mass_above(scores[:, offered])
        return Scan(scores, nbytes, notes=above)

    def keys_read(self, head: Head, scan: Scan) -> bool | np.ndarray:
        return head.layer < self.dense_layers or (self.bits == 16 and scan.scores[0] > -np.inf)

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        return super()._always_kept(head, scan) | (head.layer < self.dense_layers)

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        if head.layer < self.dense_layers:
            return 0
        tokens, dim = head.k.shape
        bounds = 4 * dim * (tokens // 16) if self.candidates < 1 else 0
        return tokens * (dim * self.bits / 8 + 4) + bounds


def _mean(k: np.ndarray) -> tuple[float, ...]:
    return tuple(k.mean(axis=0).tolist())


def _rounded_by_token(k: np.ndarray, v: np.ndarray, bits: int, offsets: tuple) -> np.ndarray:
    return rounded(k[:, 0] - offsets, bits) + offsets


@dataclass(frozen=True)
class BLASST(Ranked):
    """Reads all keys in order, and the values of blocks within `delta` = -ln λ of the best yet.

    Checked against NVIDIA/Model-Optimizer. Ours has no splits, and does not scale λ by the length.
    """

    delta: float = 5.0
    block_size: int = 128

    name = "blasst"
    gqa = "a block is skipped only if every head would skip it"
    shared_scan = True
    _selection = TOP_DELTA

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("block_size", self.block_size, low=1)

    def scan(self, head: Head) -> Scan:
        scores = block_max(head.exact, self.block_size)
        shortfall = np.maximum.accumulate(scores, axis=-1) - scores
        return Scan(scores, 2 * head.k.size, self.block_size, notes=shortfall)

    def _token_scores(self, head: Head, scan: Scan) -> np.ndarray:
        return head.exact

    def _threshold_of(self, head: Head, scan: Scan) -> np.ndarray:
        return scan.scores + scan.notes - self.delta

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return 0


@dataclass(frozen=True)
class KIVI(Method):
    """Reads every token in `bits` bits: keys rounded by channel, and values by token.

    Each `group_size` numbers share a scale and a zero. The newest `window` values stay in 16 bits,
    as do the keys that do not yet fill a window, and the first `sink_tokens` of both.

    Checked against jy-yuan/KIVI, whose kernels have 2, 4 and 8 bits. `sink_tokens` is our addition,
    and helps it a good deal.
    """

    bits: int = 2
    group_size: int = 32
    window: int = 128
    sink_tokens: int = 0

    name = "kivi"
    gqa = "all heads read all tokens"
    values = (2, 3, 4, 5, 6, 8)

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 1, 16)
        check_integer("sink_tokens", self.sink_tokens, low=0)
        check_integer("group_size", self.group_size, low=1)
        if check_integer("window", self.window, low=1) % self.group_size:
            raise ValueError(f"window must be a multiple of group_size, got {self.window}")

    def scan(self, head: Head) -> Scan:
        store = _KiviStore(self)
        every = np.ones(len(head.k), bool)
        return Scan(store.scores(head, slice(None)), store.nbytes(head, every, ~every))

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return np.ones(len(head.k), bool)

    def keys_read(self, head: Head, scan: Scan) -> bool | np.ndarray:
        """Its own store has no more of a key than the scan has read."""
        if self._replaced_parts.kv_bits is None:
            return True
        tokens = len(head.k)
        return ends(tokens, 1, self.sink_tokens, tokens % self.window)

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return self.nbytes(head, scan, np.ones(len(head.k), bool))

    @property
    def _kept_store(self) -> Store:
        return super()._kept_store if self._replaced_parts.kv_bits else _KiviStore(self)

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        return ends(len(head.k), 1, self.sink_tokens, 1)

    def _own_parts(self) -> Parts:
        return Parts(None, None, "drop")

    def _check_replaceable(self, replaced: Parts) -> None:
        if not replaced.select:
            raise ValueError(
                "kivi skips nothing and is only a way to store: give it a selection too, such as "
                "'top-k', to use its keys as a scan"
            )


@dataclass(frozen=True)
class _KiviStore(Store):
    rule: KIVI

    def scores(self, head: Head, tokens: Tokens) -> np.ndarray:
        rule = self.rule
        dim = head.k.shape[1]
        sink, stop = self._rounded_keys(head)
        keys = head.summary(_kivi_keys, rule.group_size, rule.bits).reshape(-1, dim)
        parts = head.k[:sink], keys[sink:stop], head.k[stop:]
        return np.hstack([head.q @ part.T for part in parts])[:, tokens]

    def values(self, head: Head, tokens: Tokens) -> np.ndarray:
        sink, stop = self._rounded_values(head)
        values = head.summary(_kivi_values, 1, self.rule.bits, self.rule.group_size)
        return np.vstack([head.v[:sink], values[sink:stop], head.v[stop:]])[tokens]

    def nbytes(self, head: Head, keys: np.ndarray, values: np.ndarray) -> float:
        """The sink lies among the rounded tokens too, so is read twice."""
        dim = head.k.shape[1]
        size = self.rule.group_size
        codes = dim * self.rule.bits / 8
        total = 0.0
        for read, (sink, stop), scales in (
            (keys, self._rounded_keys(head), dim / size),
            (values, self._rounded_values(head), -(-dim // size)),
        ):
            total += read[:stop].sum() * (codes + 4 * scales)
            total += (read[:sink].sum() + read[stop:].sum()) * 2 * dim
        return float(total)

    def _rounded_keys(self, head: Head) -> tuple[int, int]:
        """Where they begin and end."""
        stop = len(head.k) - len(head.k) % self.rule.window
        return min(self.rule.sink_tokens, stop), stop

    def _rounded_values(self, head: Head) -> tuple[int, int]:
        stop = max(0, len(head.k) - self.rule.window)
        return min(self.rule.sink_tokens, stop), stop


def _kivi_keys(k: np.ndarray, v: np.ndarray, bits: int) -> np.ndarray:
    return rounded(k, bits, axis=1)


def _kivi_values(k: np.ndarray, v: np.ndarray, bits: int, size: int) -> np.ndarray:
    return np.hstack([rounded(v[:, 0, at : at + size], bits) for at in range(0, v.shape[2], size)])


@dataclass(frozen=True)
class TidalDecode(Ranked):
    """Layer `first` attends densely and chooses the best tokens for the layers after it.

    Layer `again` does so once more, and those before `first` are dense. With `shared`, a group has
    one budget in place of one for each head.

    Checked against DerrickYLJ/TidalDecode. If a trace lacks a layer that chooses, the next one that
    it has does so. `shared` and the kept ends are our additions. Other layers are charged the kept
    tokens' positions.
    """

    budget: float = 0.1
    first: int = 2
    again: int = 13
    shared: bool = False
    sink_tokens: int = 0
    recent_tokens: int = 0

    name = "tidal"
    gqa = "the union of each head's tokens; with shared, attention is summed"
    values = (0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
    stateful = _forgets_each_step = True
    _selection = TOP_K
    _scores_are = "order"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("shared", self.shared, (False, True))
        check_integer("first", self.first, low=0)
        check_integer("again", self.again, low=0)

    def scan(self, head: Head) -> Scan:
        """Its notes are the tokens to attend, or None for all."""
        if head.layer >= self.first:
            layer, chosen = head.state.get(head.index, (np.inf, ()))
            # If a trace lacks a layer that chooses, the next one that it has takes its place.
            is_due = layer < self.again <= head.layer or layer >= head.layer
            if not is_due and len(chosen) == len(head.k):
                return Scan(chosen, 4 * int(chosen.sum()), notes=chosen)  # their positions
        scan = Scan(head.exact, 2 * head.k.size)
        if head.layer >= self.first:
            head.state[head.index] = head.layer, union(self._keep(head, scan))
        return scan

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return np.ones(len(head.k), bool) if scan.notes is None else scan.notes

    def keys_read(self, head: Head, scan: Scan) -> bool:
        return scan.notes is None

    def _ranking(self, scan: Scan) -> np.ndarray:
        return summed_weights(scan.scores) if self.shared else scan.scores

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return 0


class _Oracle(Ranked):
    """Knows the exact scores and pays nothing for them. It is a yardstick, and not a method."""

    gqa = "the union of each head's tokens"
    _is_oracle = True

    def scan(self, head: Head) -> Scan:
        return Scan(head.exact, nbytes=0, notes=self._selection.rank(head.exact))


@dataclass(frozen=True)
class OracleTopK(_Oracle):
    """The `budget` of tokens with the most attention."""

    budget: float = 0.1

    name = "oracle-top-k"
    gqa = "attention is summed over the group"
    shared_scan = True
    _selection = TOP_K


@dataclass(frozen=True)
class OracleTopP(_Oracle):
    """The fewest tokens that hold mass `p`."""

    p: float = 0.95

    name = "oracle-top-p"
    shared_scan = True
    _selection = TOP_P


@dataclass(frozen=True)
class OracleTopDelta(_Oracle):
    """The tokens within `delta` nats of the best."""

    delta: float = 5.0

    name = "oracle-top-delta"
    shared_scan = True
    _selection = TOP_DELTA

    def scan(self, head: Head) -> Scan:
        best = head.exact.max(axis=-1)
        return Scan(head.exact, 0, pseudo_max=best, notes=best[:, None] - head.exact)

    def _threshold_of(self, head: Head, scan: Scan) -> np.ndarray:
        return np.subtract(scan.pseudo_max, self.delta)  # type: ignore[arg-type]

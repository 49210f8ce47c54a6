"""Published rules that fit an index to the prompt."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods.base import Attended, Parts, Ranked, Scan
from ffd_lab.methods.blocks import count_of, ends, mass_above, rounded, top
from ffd_lab.methods.head import Head, from_prompt
from ffd_lab.methods.parts import TOP_K, TOP_P, attend_sample, summed_weights
from ffd_lab.traces import Trace, check_trace

_ROUNDS = 10  # of k-means
_KEYS_PER_CENTROID = 64


@dataclass(frozen=True, eq=False)
class MeanQueries:
    """A model's usual queries, for the setting `queries` of some rules."""

    layers: dict[int, np.ndarray]  # [2, Hq, D]: the mean of q, and of |q|
    moments: dict[int, np.ndarray] = field(default_factory=dict)  # [Hkv, D, D]: the mean of qᵀq

    @classmethod
    def of(cls, *traces: Trace) -> Self:
        """From traces of other texts, best with steps spread over their whole length."""
        if not traces or len({tuple(check_trace(trace).layers) for trace in traces}) > 1:
            raise ValueError("give one trace or more, all with the same layers")
        means, moments = {}, {}
        for number in traces[0].layers:
            layers = [trace.layer(number) for trace in traces]
            q = np.concatenate([x.q.astype(np.float64) * x.scale for x in layers])
            means[number] = np.stack([q.mean(axis=0), np.abs(q).mean(axis=0)])
            groups = np.split(q, len(layers[0].k), axis=1)
            rows = np.reshape(groups, (len(groups), -1, q.shape[2]))
            moments[number] = rows.mT @ rows / rows.shape[1]
        return cls(means, moments)

    @property
    def _identity(self) -> tuple:
        """What a digest covers. The moments are of the same queries, so add nothing."""
        return type(self), self.layers

    def moment_of_group(self, head: Head) -> np.ndarray:
        """The mean of qᵀq over a KV head's group: [D, D]."""
        self.of_group(head)
        if head.layer not in getattr(self, "moments", ()):
            raise ValueError("these queries hold only means: make them with MeanQueries.of(trace)")
        return self.moments[head.layer][head.index]

    def of_group(self, head: Head) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean q and the mean |q| of a KV head's group, as D numbers each."""
        group, dim = head.q.shape
        means = self.layers.get(head.layer)
        if means is None or means.shape[1:] != (head.kv_heads * group, dim):
            raise ValueError(f"queries are of another model, or lack layer {head.layer}")
        signed, absolute = means.reshape(2, -1, group, dim)[:, head.index].mean(axis=1).tolist()
        return tuple(signed), tuple(absolute)


def check_queries(queries: Any) -> None:
    if not isinstance(queries, MeanQueries | None):
        raise ValueError(f"queries must come from MeanQueries.of(trace), got {queries!r}")


def weights_after_sink(scores: np.ndarray, sink_tokens: int) -> np.ndarray:
    """`summed_weights` [T] without the sink, which is kept anyway and can take all of a head's."""
    rest = scores[:, min(sink_tokens, scores.shape[1] - 1) :]
    return np.pad(summed_weights(rest), (scores.shape[1] - rest.shape[1], 0))


class Indexed(Ranked):
    """The scan reads all of the index, which is stored beside the keys and values."""

    def keys_read(self, head: Head, scan: Scan) -> bool:
        return False

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return scan.nbytes


@dataclass(frozen=True)
class DoubleSparsity(Indexed):
    """The best tokens by a `bits`-bit copy of a few `channels` (a share of D), chosen beforehand.

    Those are where |q|·|k| is largest on average, or |k| alone without `queries`. With `smooth`,
    each channel's mean is first taken from the keys.

    Checked against andy-yang-1/DoubleSparse, which picks channels by the mean |q·k| of each query
    head, rounds q and has dense layers. `smooth` and the kept ends are our additions. It is charged
    the copy, with a scale and a zero for each token.
    """

    budget: float = 0.1
    channels: float = 0.25
    bits: int = 4
    smooth: bool = False
    sink_tokens: int = 0
    recent_tokens: int = 0
    queries: MeanQueries | None = None

    name = "double-sparsity"
    shared_scan = True
    _selection = TOP_K
    _scores_are = "relative"
    gqa = "one set of channels for the group, and tokens by the sum of estimated weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("channels", self.channels, 0, 1)
        check_integer("bits", self.bits, 1, 16)
        check_choice("smooth", self.smooth, (False, True))
        check_queries(self.queries)

    def scan(self, head: Head) -> Scan:
        sizes = self.queries.of_group(head)[1] if self.queries else 1.0
        chosen, offsets = from_prompt(head, _heavy_channels, sizes, self.channels, self.smooth)
        labels = head.summary(_labels, 1, chosen, offsets, self.bits)
        scores = head.q[:, chosen] @ labels.T * np.sqrt(head.k.shape[1] / len(chosen))
        nbytes = len(labels) * (len(chosen) * self.bits / 8 + 4)  # with scale and zero
        return Scan(scores, nbytes, notes=summed_weights(scores))


def _heavy_channels(k: np.ndarray, sizes: tuple, share: float, smooth: bool) -> tuple[tuple, tuple]:
    offsets = k.mean(axis=0) if smooth else np.zeros(k.shape[1])
    chosen = np.flatnonzero(top(np.abs(k - offsets).mean(axis=0) * sizes, share))
    return tuple(chosen.tolist()), tuple(offsets[chosen].tolist())


def _labels(k: np.ndarray, v: np.ndarray, chosen: tuple, offsets: tuple, bits: int) -> np.ndarray:
    return rounded(k[:, 0, chosen] - offsets, bits)


@dataclass(frozen=True)
class PQCache(Indexed):
    """The best tokens by product quantization: each of a key's `parts` is one of 2^`bits` means.

    The first `sink_tokens` are kept, and the newest for `recent` of the budget, or at least
    `recent_tokens`.

    Checked against HugoZHL/PQCache. Our k-means takes 10 rounds on at most 64 keys a centroid, from
    the first 80% or more of the text. The sink counts in the budget. It is charged the codes and
    the codebook. Its cache of fetched tokens saves no reads, so is left out.
    """

    budget: float = 0.1
    parts: int = 2
    bits: int = 6
    recent: float = 0.5
    sink_tokens: int = 32
    recent_tokens: int = 1
    seed: int = 0

    name = "pqcache"
    shared_scan = True
    _selection = TOP_K
    _selection_settings = ("recent",)
    gqa = "estimated weights are summed over the group"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("recent", self.recent, 0, 1)
        check_integer("parts", self.parts, low=1)
        check_integer("bits", self.bits, 1, 12)
        check_integer("seed", self.seed, low=0)

    def scan(self, head: Head) -> Scan:
        tokens, dim = head.k.shape
        if dim % self.parts:
            raise ValueError(f"parts must divide the head size {dim}, got {self.parts}")
        book = from_prompt(head, Codebook, self.parts, self.bits, self.seed)
        # A kernel would look each part's score up in a table. These are the same numbers.
        scores = head.q @ head.summary(book.nearest, 1).T
        nbytes = tokens * self.parts * self.bits / 8 + 2 * book.centroids.size
        return Scan(scores, nbytes, notes=weights_after_sink(scores, self.sink_tokens))

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        window = (
            1 if self._replaced_parts.select else count_of(self.budget * self.recent, len(head.k))
        )
        return ends(len(head.k), 1, self.sink_tokens, max(self.recent_tokens, window))


class Codebook:
    """`centroids` [parts, 2^bits, D / parts], by k-means on a sample of keys [T, D]."""

    def __init__(self, k: np.ndarray, parts: int, bits: int, seed: int) -> None:
        sample = k[np.random.default_rng(seed).permutation(len(k))[: _KEYS_PER_CENTROID << bits]]
        pieces = sample.reshape(len(sample), parts, -1).swapaxes(0, 1)
        self.centroids = pieces[:, : 1 << bits].copy()
        for _ in range(_ROUNDS):
            for means, x, codes in zip(self.centroids, pieces, self.encode(sample).T, strict=True):
                counts = np.bincount(codes, minlength=len(means))[:, None]
                sums = np.transpose([np.bincount(codes, column, len(means)) for column in x.T])
                np.divide(sums, counts, out=means, where=counts > 0)

    def nearest(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """The keys as their codes give them: [T, 1, D] -> [T, D]."""
        return self.centroids[range(len(self.centroids)), self.encode(k[:, 0])].reshape(len(k), -1)

    def encode(self, k: np.ndarray) -> np.ndarray:
        """The nearest centroid of each part: [T, D] -> [T, parts]."""
        pieces = k.reshape(len(k), len(self.centroids), -1).astype(np.float32).swapaxes(0, 1)
        codes = np.empty(pieces.shape[1::-1], np.intp)
        for part, (x, means) in enumerate(zip(pieces, self.centroids.astype("f4"), strict=True)):
            closeness = x @ means.T
            closeness -= (means**2).sum(axis=1) / 2
            codes[:, part] = closeness.argmax(axis=1)
        return codes


@dataclass(frozen=True)
class RaBitQCache(Indexed):
    """The fewest tokens that hold mass `p` by the signs of randomly rotated keys, and both ends.

    The ends are the first `sink_tokens`, and the newest that do not yet fill a `page_size`. The
    mass is that of the tokens between. With `queries`, their mean's part of each score is stored.

    Checked against Sakuraaa0/RaBitQCache, whose mean query is each head's over the prompt. Ours is
    the group's. The token that crosses p is kept. It is charged the signs, and one or two numbers
    for each token.
    """

    p: float = 0.95
    sink_tokens: int = 128
    page_size: int = 128
    queries: MeanQueries | None = None
    seed: int = 0

    name = "rabitq"
    shared_scan = True
    _selection = TOP_P
    gqa = "one mean query for the group, and the union of each head's tokens"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("page_size", self.page_size, low=1)
        check_integer("seed", self.seed, low=0)
        check_queries(self.queries)

    def scan(self, head: Head) -> Scan:
        tokens, dim = head.k.shape
        usual = self.queries.of_group(head)[0] if self.queries else (0.0,) * dim
        index = head.summary(from_prompt(head, _Signs, usual, self.seed).estimates, 1)
        scores = np.c_[head.q, np.ones(len(head.q))] @ index.T
        between = np.s_[:, self.sink_tokens : tokens - tokens % self.page_size]
        above = np.zeros(scores.shape)
        count = scores[between].shape[1]
        if count:
            above[between] = mass_above(scores[between])
        numbers = 1 + bool(self.queries)  # for each token, beside its signs; and as many centers
        return Scan(scores, count * (dim / 8 + 2 * numbers) + 2 * dim * numbers, notes=above)

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        return ends(len(head.k), 1, self.sink_tokens, len(head.k) % self.page_size)


class _Signs:
    def __init__(self, k: np.ndarray, usual_query: tuple[float, ...], seed: int) -> None:
        self.center = k.mean(axis=0)
        self.query = np.array(usual_query)
        self.rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=2 * k.shape[1:]))[0]

    def estimates(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Each key as its signs give it, then what that misses of the usual query's score."""
        turned = (k[:, 0] - self.center) @ self.rotation
        # This length, and not the nearest one, makes the score unbiased over rotations.
        length = (turned**2).sum(axis=1) / np.abs(turned).sum(axis=1).clip(min=1e-300)
        keys = self.center + np.copysign(length[:, None], turned) @ self.rotation.T
        return np.c_[keys, (k[:, 0] - keys) @ self.query]


@dataclass(frozen=True)
class VAttention(PQCache):
    """PQCache's tokens, and a uniform sample of the rest that is weighted to stand for them all.

    A first sample of `base_rate` tells how many it takes for softmax's denominator to be within
    `epsilon` of the truth, but for a chance of `risk`.

    Checked against skylight-org/sparse-attention-hub, which takes the spread from all tokens where
    we take it from those not chosen. The first sample is part of the final one, no token is drawn
    twice, and a group shares one sample.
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
        fetch = partial(self._scores_and_values, head, scan)
        counts = np.where(kept, scan.notes.clip(min=1), 0)
        return Attended(*attend_sample(fetch, len(head.k), counts, 1)[0])

    def _own_parts(self) -> Parts:
        return Parts("top-k", 16, "sample")

    def _check_replaceable(self, replaced: Parts) -> None:
        if replaced.select or replaced.rest:
            raise ValueError(
                "vattention is pqcache's scan with a selection and a sample of its own: to change "
                "either, combine pqcache"
            )

    def _sample_size(self, head: Head, chosen: np.ndarray, rest: np.ndarray) -> int:
        """By the central limit theorem. `rest` is shuffled, so the first sample is part of it."""
        base = rest[: max(2, count_of(self.base_rate, len(rest)))]
        if len(base) == len(rest):
            return len(rest)
        scores = np.hstack([self._kept_store.scores(head, np.sort(x)) for x in (chosen, base)])
        known, sampled = np.hsplit(np.exp(scores - scores.max(axis=1)[:, None]), [len(chosen)])
        allowed = self.epsilon * (known.sum(axis=1) + len(rest) * sampled.mean(axis=1))
        spread = NormalDist().inv_cdf(1 - self.risk) * len(rest) * sampled.std(axis=1, ddof=1)
        return min(len(rest), max(len(base), math.ceil((spread / allowed).max() ** 2)))

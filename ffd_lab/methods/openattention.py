"""OpenAttention (arXiv 2610.30951): clusters share the budget, and a mean stands for each rest."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ffd_lab import reference
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods.base import Attended, Parts, Scan
from ffd_lab.methods.blocks import count_of, weights_of
from ffd_lab.methods.head import Head, from_prompt
from ffd_lab.methods.indexed import (
    Codebook,
    Indexed,
    MeanQueries,
    check_queries,
    weights_after_sink,
)
from ffd_lab.methods.parts import TOP_K
from ffd_lab.reference.attention import Part
from ffd_lab.reference.reads import Reads

_BEST_FIRST = 16  # tokens that the scan alone chooses, before the clusters share the rest
_erf = np.vectorize(math.erf, otypes=[float])


class _Clusters(NamedTuple):
    """What a cache keeps up for C clusters. The sink is in none."""

    labels: np.ndarray  # [T], with -1 for the sink
    counts: np.ndarray  # [C]
    keys: np.ndarray  # [C, D]: the sum of its keys, of their squares, and of its values
    squares: np.ndarray
    values: np.ndarray


class _Notes(NamedTuple):
    ranking: np.ndarray | None  # [T]
    clusters: _Clusters | None


@dataclass(frozen=True)
class OpenAttention(Indexed):
    """Each of so many `clusters` gets a share of the budget by its estimated error.

    It spends that on its best tokens, by `bits`-bit codes of the keys along a share of the axes
    (`rank`). Their mean key and value stand for the others. The axes are those that `queries` use
    most, or else those along which the keys vary most.

    Checked against hyunwoo137/OpenAttention, whose reported reads leave out the scan of the codes.
    Here that counts, at 6% of the dense bytes, as do the axes and the clusters. The original has
    clusters for each query head, mixes the question into its axes, and takes about 16 tokens out of
    a cluster before it estimates the error. We take out only the sink, and center the keys.
    """

    budget: float = 0.1
    clusters: int = 64
    rank: float = 0.25
    bits: int = 8
    sink_tokens: int = 4
    recent_tokens: int = 4
    queries: MeanQueries | None = None
    seed: int = 0

    name = "openattention"
    shared_scan = True
    _selection = TOP_K
    gqa = "one set of clusters for the group, whose heads' estimated errors are summed"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("clusters", self.clusters, [2**n for n in range(1, 11)])
        check_number("rank", self.rank, 1e-9, 1)
        check_integer("bits", self.bits, 2, 16)
        check_integer("seed", self.seed, low=0)
        check_queries(self.queries)

    def scan(self, head: Head) -> Scan:
        tokens, dim = head.k.shape
        moment = self.queries and self.queries.moment_of_group(head).tobytes()
        settings = count_of(self.rank, dim), self.bits, self.clusters, self.sink_tokens, self.seed
        index = from_prompt(head, _Index, moment, *settings)
        scores = (head.q @ index.basis) @ head.summary(index.rounded, 1).T
        scores += (head.q @ index.mean)[:, None]
        rank = index.basis.shape[1]
        nbytes = tokens * rank * self.bits / 8 + 2 * (index.basis.size + rank + dim)

        ranking = clusters = None
        if self._has_own_selection or self._has_own_rest:
            clusters = self._clusters(head, index)
            nbytes += tokens * math.log2(self.clusters) / 8 + self.clusters * (4 + 2 * dim)
        if clusters and self._has_own_selection:
            ranking = self._priorities(head, scores, clusters)
            nbytes += 2 * clusters.squares.size
        return Scan(scores, nbytes, notes=_Notes(ranking, clusters))

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        read = super().attend(head, scan, kept)
        if not self._has_own_rest:
            return read
        proxies = [self._proxies(head, scan, np.flatnonzero(row)) for row in kept]
        rest = Part(*map(np.array, zip(*proxies, strict=True)))
        whole = reference.merge([Part(read.output, read.lse), rest])
        return Attended(*whole, np.exp(rest.lse - whole.lse))

    @property
    def _has_own_selection(self) -> bool:
        return not self._replaced_parts.select

    @property
    def _has_own_rest(self) -> bool:
        return not self._replaced_parts.rest

    def _own_parts(self) -> Parts:
        return Parts(None, 16, None)

    def _ranking(self, scan: Scan) -> np.ndarray:
        return scan.notes.ranking

    def _count_reads(self, head: Head, scan: Scan, kept: np.ndarray) -> Reads:
        reads = super()._count_reads(head, scan, kept)
        return reads._replace(scan=reads.scan + self._bytes_of_means(head))

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        return scan.nbytes + self._bytes_of_means(head)

    def _bytes_of_means(self, head: Head) -> int:
        return 2 * self.clusters * head.v.shape[1] if self._has_own_rest else 0

    def _clusters(self, head: Head, index: "_Index") -> _Clusters:
        labels = head.summary(index.labels, 1).copy()
        labels[: self.sink_tokens] = -1
        members = _members(labels, self.clusters)
        sums = (members @ x for x in (head.k, head.k**2, head.v))
        return _Clusters(labels, members.sum(axis=1), *sums)

    def _priorities(self, head: Head, scores: np.ndarray, clusters: _Clusters) -> np.ndarray:
        """The order [T] in which tokens are kept, as the budget grows.

        A cluster's nth best token gets 1 / n of its error. At any budget, each cluster's share is
        then in proportion to its error, until the cluster is used up.
        """
        weights = weights_after_sink(scores, self.sink_tokens)
        labels = clusters.labels
        order = np.lexsort((-weights, labels))
        places = np.empty(len(labels))
        places[order] = 1 + np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
        priorities = _errors(head.q, clusters)[labels] / places
        priorities[np.argsort(-weights)[:_BEST_FIRST]] = np.finfo(float).max
        return priorities

    def _proxies(self, head: Head, scan: Scan, kept: np.ndarray) -> Part:
        """Attention over each cluster's mean of what is left, once the tokens [n] are taken out."""
        clusters = scan.notes.clusters
        scores, values = self._scores_and_values(head, scan, kept)
        members = _members(clusters.labels[kept], self.clusters)
        counts = clusters.counts - members.sum(axis=1)
        mean_scores = (head.q @ clusters.keys.T - scores @ members.T) / counts.clip(min=1)
        mean_values = (clusters.values - members @ values) / counts.clip(min=1)[:, None]
        with np.errstate(divide="ignore"):
            return reference.attend(mean_scores + np.log(counts), mean_values)


def _members(labels: np.ndarray, count: int) -> np.ndarray:
    """1 where a token is in a cluster: [C, tokens]."""
    return (labels == np.arange(count)[:, None]).astype(np.float64)


def _errors(q: np.ndarray, clusters: _Clusters) -> np.ndarray:
    """The weight [C] that each cluster's mean would misplace, if its scores were Gaussian."""
    counts = clusters.counts.clip(min=1)[:, None]
    means = clusters.keys / counts
    variance = q**2 @ (clusters.squares / counts - means**2).clip(min=0).T
    log_weights = q @ means.T + variance / 2 + np.log(counts.T)
    log_weights[:, clusters.counts == 0] = log_weights.min()
    return (weights_of(log_weights) * _erf(np.sqrt(variance / 2))).sum(axis=0)


class _Index:
    """The axes `basis` [D, rank] and the clusters of keys [T, D]. `moment` is of the queries."""

    def __init__(
        self,
        k: np.ndarray,
        moment: bytes | None,
        rank: int,
        bits: int,
        clusters: int,
        sink: int,
        seed: int,
    ) -> None:
        k = k[min(sink, len(k) - 1) :]
        self.mean = k.mean(axis=0)
        k = k - self.mean
        spread = k.T @ k if moment is None else np.frombuffer(moment).reshape(2 * k.shape[1:])
        sizes, axes = (x[..., ::-1][..., :rank] for x in np.linalg.eigh(spread))
        self.basis = axes
        self.largest = 2 ** (bits - 1) - 1
        self.unit = np.abs(k @ axes).max(axis=0).clip(min=1e-300) / self.largest
        # Clusters go by half as many axes, each stretched by the queries' size along it.
        stretch = 1 if moment is None else np.sqrt(sizes.clip(min=0))
        self.projection = (axes * stretch)[:, : -(-rank // 2)]
        self.book = Codebook(k @ self.projection, 1, clusters.bit_length() - 1, seed)

    def rounded(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        """Keys [T, 1, D] along the axes, as their codes give them: [T, rank]."""
        along = (k[:, 0] - self.mean) @ self.basis
        limit = self.largest * self.unit
        return np.rint(along.clip(-limit, limit) / self.unit) * self.unit

    def labels(self, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        return self.book.encode((k[:, 0] - self.mean) @ self.projection)[:, 0]

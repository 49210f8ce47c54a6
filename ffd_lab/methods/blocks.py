"""Operations on blocks of tokens, which rules are written with. The last block may be short."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ffd_lab._checks import check_number
from ffd_lab.reference.attention import Part, attend

# Gives the scores [G, n] and the values [n, D] of rising indices [n], or of slice(None).
Fetch: TypeAlias = Callable[[np.ndarray | slice], tuple[np.ndarray, np.ndarray]]

_FEW = 0.3  # below this share, gathering tokens is quicker than reading them all


def tokens_in(kept: np.ndarray, size: int, tokens: int) -> int:
    """The number of tokens in the blocks of bool [blocks]."""
    missing = -tokens % size if kept[-1] else 0
    return size * int(np.count_nonzero(kept)) - missing


def ends(tokens: int, size: int, first: int, last: int) -> np.ndarray:
    """The blocks that hold any of the `first` and the `last` so many tokens: bool [blocks]."""
    found = np.zeros(-(-tokens // size), bool)
    found[: -(-first // size)] = True
    if last:
        found[max(0, tokens - last) // size :] = True
    return found


def block_max(scores: np.ndarray, size: int) -> np.ndarray:
    """The best of each block: [..., T] -> [..., blocks]."""
    return _reduce(np.maximum, scores, size)


def block_sum(weights: np.ndarray, size: int) -> np.ndarray:
    """The sum of each block: [..., T] -> [..., blocks]."""
    return _reduce(np.add, weights, size)


def top(scores: np.ndarray, share: float, *, first: int = 0, last: int = 0) -> np.ndarray:
    """The best `share` of scores [blocks], rounded up: bool [blocks]. Ties go to the newest.

    The `first` and `last` so many blocks are always among them.
    """
    check_number("a share of the blocks", share, 0, 1)
    if np.ndim(scores) == 2 and np.asarray(scores).strides[0] == 0:  # one row, given to all heads
        scores = scores[0]
    if np.ndim(scores) != 1:
        raise ValueError(
            f"scores must have shape [blocks], got {list(np.shape(scores))}: join the query heads "
            "first, as with scores.max(axis=0)"
        )
    ranked = np.array(scores, np.float64)
    blocks = len(ranked)
    if np.isnan(ranked).any():
        raise ValueError("scores hold NaN")
    ranked[:first] = ranked[max(0, blocks - last) :] = np.inf
    count = min(blocks, max(count_of(share, blocks), first + last))
    cut = np.partition(ranked, -count)[-count]
    kept = ranked > cut
    kept[np.flatnonzero(ranked == cut)[np.count_nonzero(kept) - count :]] = True
    return kept


def union(by_head: np.ndarray) -> np.ndarray:
    """The blocks that any query head wants: bool [G, blocks] or [blocks] -> [blocks]."""
    return by_head if by_head.ndim == 1 else np.logical_or.reduce(by_head)


def count_of(share: float, total: int) -> int:
    """`share` of `total`, rounded up, and at least 1."""
    return max(1, math.ceil(round(share * total, 9)))


def mass_above(scores: np.ndarray) -> np.ndarray:
    """For each token, the softmax weight of those ranked above it: [G, T] -> [G, T].

    So `mass_above(scores) < p` is each head's smallest set with a mass of at least p.
    """
    order = np.argsort(-scores, axis=-1)
    weights = np.exp(np.take_along_axis(scores - scores.max(axis=-1, keepdims=True), order, -1))
    # From the weakest up, so that small weights are not lost against a sum near 1.
    rest = weights[:, ::-1].cumsum(axis=-1)[:, ::-1]
    above = np.empty(scores.shape)
    np.put_along_axis(above, order, 1 - rest / rest[:, :1], -1)
    return np.where(scores > -np.inf, above.clip(max=np.nextafter(1, 0)), np.inf)


def rounded(x: np.ndarray, bits: int, axis: int = -1) -> np.ndarray:
    """To 2^bits even levels, from the least to the greatest along an axis."""
    low, high = x.min(axis=axis, keepdims=True), x.max(axis=axis, keepdims=True)
    step = np.maximum(high - low, 1e-9) / (2**bits - 1)
    return np.rint((x - low) / step) * step + low


def weights_of(scores: np.ndarray) -> np.ndarray:
    """The softmax of scores [G, n]."""
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def attend_kept(fetch: Fetch, tokens: int, kept: np.ndarray, size: int) -> Part:
    """`attend_blocks`, which fetches only the tokens that it needs."""
    used = kept.any(axis=0)
    if used.mean() > _FEW:
        return attend_blocks(*fetch(slice(None)), kept, size)
    return attend_blocks(*fetch(np.flatnonzero(used.repeat(size)[:tokens])), kept[:, used], size)


def attend_blocks(scores: np.ndarray, v: np.ndarray, kept: np.ndarray, size: int) -> Part:
    """Attention of scores [G, T] and v [T, D] over each selection in kept [n, blocks]: [n, G, ...].

    Each block's share is worked out once, so that more selections cost little. Small blocks are
    added up as they come, if each selection holds the one before.
    """
    heads, tokens = scores.shape
    peak = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peak)
    chosen = kept.astype(np.float64)
    total = chosen @ block_sum(weights, size).T
    if size < 8 and len(kept) > 2 and (kept[1:] >= kept[:-1]).all():
        added = np.diff(kept, axis=0, prepend=False).repeat(size, axis=-1)[:, :tokens]
        sums = np.cumsum([weights[:, new] @ v[new] for new in map(np.flatnonzero, added)], axis=0)
    elif size < 8:
        by_token = chosen.repeat(size, axis=-1)[:, None, :tokens] * weights
        sums = by_token.reshape(-1, tokens) @ v
    else:
        full = tokens - tokens % size
        whole = weights[:, :full].reshape(heads, -1, size).swapaxes(0, 1)
        shares = whole @ v[:full].reshape(-1, size, v.shape[1])
        sums = chosen[:, : len(shares)] @ shares.reshape(-1, heads * v.shape[1])
        sums += chosen[:, -1:] * (weights[:, full:] @ v[full:]).ravel()
    lost = (total < 1e-200).any(axis=-1)  # all that was kept lies too far below the peak
    total[lost] = 1
    part = Part(sums.reshape(len(kept), heads, -1) / total[..., None], np.log(total) + peak.T)
    for i in np.flatnonzero(lost):
        masked = np.where(kept[i].repeat(size)[:tokens], scores, -np.inf)
        part.output[i], part.lse[i] = attend(masked, v)
    return part


def _reduce(operation: np.ufunc, x: np.ndarray, size: int) -> np.ndarray:
    return x if size == 1 else operation.reduceat(x, np.arange(0, x.shape[-1], size), axis=-1)

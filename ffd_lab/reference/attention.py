"""Softmax attention in parts that merge, and the dense baselines built from it."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ffd_lab import _arrays
from ffd_lab._arrays import Array
from ffd_lab._checks import check_integer, check_scale


class Part(NamedTuple):
    """Attention over some of the tokens."""

    output: np.ndarray  # [..., G, D]
    lse: np.ndarray  # [..., G]: log of the sum of exp(score); -inf for no tokens


def softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Weights [..., n] and log-sum-exp [...] of scores [..., n]. A score of -inf has no weight."""
    lse = np.logaddexp.reduce(scores, axis=-1, initial=-np.inf)
    return np.exp(scores - np.where(lse > -np.inf, lse, 0)[..., None]), lse


def attend(scores: np.ndarray, v: np.ndarray) -> Part:
    """Average values v [..., n, D] by the softmax of scores [..., G, n]."""
    weights, lse = softmax(scores)
    return Part(weights @ v, lse)


def merge(parts: Sequence[Part]) -> Part:
    """Attention over the tokens of all parts. An empty part contributes nothing."""
    shares, lse = softmax(np.stack([part.lse for part in parts], axis=-1))
    outputs = np.stack([part.output for part in parts], axis=-2)
    return Part((shares[..., None] * outputs).sum(axis=-2), lse)


def with_sink(part: Part, sink_logits: np.ndarray | None) -> Part:
    """Some models give each head a logit [..., G] that takes part in the softmax, with no value."""
    if sink_logits is None:
        return part
    return merge([part, Part(np.zeros_like(part.output), sink_logits + np.zeros_like(part.lse))])


def weights_with_sink(scores: np.ndarray, sink_logits: np.ndarray | None) -> np.ndarray:
    """The tokens' weights [..., G, n]. What they lack of 1 is the sink logit's."""
    weights, lse = softmax(scores)
    if sink_logits is None:
        return weights
    return weights * np.exp(lse - np.logaddexp(lse, sink_logits))[..., None]


def dense_attention(q: Array, k: Array, v: Array, *, scale: float | None = None) -> np.ndarray:
    """Exact attention: q [B, Hq, D], k and v [B, Hkv, T, D] -> float64 [B, Hq, D]."""
    return flash_decode(q, k, v, splits=1, scale=scale)


def flash_decode(
    q: Array, k: Array, v: Array, *, splits: int = 8, scale: float | None = None
) -> np.ndarray:
    """The same as `dense_attention`, from `splits` runs of tokens that need not see each other."""
    groups, k, v = grouped_inputs(q, k, v, scale)
    edges = np.linspace(0, k.shape[-2], check_integer("splits", splits, low=1) + 1).astype(int)
    output = np.empty(groups.shape)
    for head in np.ndindex(k.shape[:2]):  # one KV head at a time bounds the float64 copies
        keys, values = k[head].astype(np.float64), v[head].astype(np.float64)
        parts = [attend(groups[head] @ keys[a:b].mT, values[a:b]) for a, b in pairwise(edges)]
        output[head] = merge(parts).output
    return output.reshape(q.shape)


def grouped_inputs(
    q: Array, k: Array, v: Array, scale: float | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Check a step's inputs. Returns scaled queries, float64 [B, Hkv, G, D], and k, v in NumPy."""
    _arrays.check_keys_and_values(k, v)
    batch, kv_heads, tokens, head_dim = k.shape
    _arrays.check_query(q, batch, kv_heads, head_dim)
    if tokens == 0:
        raise ValueError("k and v are empty: attention needs at least one token")
    q, k, v = map(_arrays.to_numpy, (q, k, v))
    _arrays.check_finite("q", q, _arrays.KEY_LIMIT)
    _arrays.check_finite("k", k, _arrays.KEY_LIMIT)
    _arrays.check_finite("v", v, _arrays.VALUE_LIMIT)
    groups = q.astype(np.float64).reshape(batch, kv_heads, -1, head_dim)
    return groups * check_scale(scale, head_dim), k, v

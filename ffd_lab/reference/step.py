"""Attend the kept blocks."""

import numpy as np

from ffd_lab.config import Config
from ffd_lab.reference.attention import Part, attend, merge, with_sink
from ffd_lab.reference.selection import Scores


def sparse_attention(
    scores: Scores,
    kept: np.ndarray,
    v: np.ndarray,
    config: Config,
    sink_logits: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Attend the blocks in kept [..., blocks] and the tail, with `stored_values` v [..., T, D].

    Returns the output [..., G, D] and, with compensation, the estimated skipped mass [..., G].
    """
    sealed = scores.scan.shape[-1]
    read = kept.repeat(config.block_size, axis=-1)[..., None, :]
    blocks = attend(np.where(read, scores.refined, -np.inf), v[..., :sealed, :])
    tail = with_sink(attend(scores.tail, v[..., sealed:, :]), sink_logits)
    if not config.compensate:
        return merge([blocks, tail]).output, None
    skipped = compensation(np.where(read, -np.inf, scores.scan), v[..., :sealed, :], config)
    whole = merge([blocks, tail, skipped])
    return whole.output, np.exp(skipped.lse - whole.lse)


def compensation(skipped_scores: np.ndarray, v: np.ndarray, config: Config) -> Part:
    """Stand in for unread values v [..., S, D] with the mean value of their page, or of all."""
    *heads, sealed, channels = v.shape
    pages = v.reshape(*heads, sealed // config.page_size, config.page_size, channels)
    means = pages.mean(axis=-2)
    if config.mean_of == "all" and sealed:
        means[:] = means.mean(axis=-2, keepdims=True)
    return attend(skipped_scores, means.repeat(config.page_size, axis=-2))

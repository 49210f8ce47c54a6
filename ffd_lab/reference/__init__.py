"""The method in plain NumPy, one short function per step. Read whole.py first.

The functions of single steps work on one KV head and accept any leading axes. They check nothing.
`explain`, `dense_attention` and `flash_decode` take whole batches and check their input.

The paper's words, and ours:
    thumbnail, K_quant: codes, or the coarse keys that they stand for
    K_res: residual
    symmetric mid-rise quantization with scale s: `quantizer="symmetric"`, with its step
    content-aware scanning, fine-grained refinement: scan, refine
    selector, computer: select, attend
    pseudo-max over S_global and S_local: `pseudo_max="scan"`, of the first and the last page
And as columns of a sweep:
    keep ratio: `kept`, or `own_kept` for one query head. Sparsity is 1 - `kept`.
    recall: `mass` in its Figure 6, and `output_cosine` in its section 5.1
    salient hit rate, which it does not define: `recall` is nearest
    the gap, LSE error, Spearman correlation: `max_gap`, `lse_error`, `rank_correlation_16`
"""

from ffd_lab.reference.attention import attend, dense_attention, flash_decode, merge
from ffd_lab.reference.explain import Explanation, explain
from ffd_lab.reference.quantize import (
    Pages,
    coarse_keys,
    encode,
    encode_residual,
    page_statistics,
    residual_keys,
    seal,
    stored_values,
)
from ffd_lab.reference.reads import Reads, traffic
from ffd_lab.reference.sampling import sample
from ffd_lab.reference.selection import (
    Scores,
    block_counts,
    block_scores,
    pseudo_max,
    scan_noise,
    score,
    select,
)
from ffd_lab.reference.step import sparse_attention
from ffd_lab.reference.walk import Visit, walk
from ffd_lab.reference.whole import whole_step

__all__ = [
    "Explanation",
    "Pages",
    "Reads",
    "Scores",
    "Visit",
    "attend",
    "block_counts",
    "block_scores",
    "coarse_keys",
    "dense_attention",
    "encode",
    "encode_residual",
    "explain",
    "flash_decode",
    "merge",
    "page_statistics",
    "pseudo_max",
    "residual_keys",
    "sample",
    "scan_noise",
    "score",
    "seal",
    "select",
    "sparse_attention",
    "stored_values",
    "traffic",
    "walk",
    "whole_step",
]

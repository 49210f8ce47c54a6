"""The whole method in one function. Read this first."""

import numpy as np
from ml_dtypes import float8_e4m3fn


def whole_step(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, delta: float = 5.0, page: int = 128
) -> np.ndarray:
    """The `paper` preset on one KV head: scaled q [G, D], k and v [T ≥ page, D] -> [G, D]."""
    sealed, dim = len(k) // page * page, k.shape[1]
    pages = k[:sealed].reshape(-1, page, dim).astype(np.float64)
    # Store: four levels for each page and channel, and in 8 bits what they miss.
    step = np.abs(pages).max(axis=1, keepdims=True).clip(min=1e-30) / 1.5
    coarse = step * (np.rint(pages / step + 1.5) - 1.5)
    residual = (pages - coarse).clip(-448, 448).astype(float8_e4m3fn)
    # Scan: a page scores as its best token. The first and the last page set the threshold.
    best = (coarse @ q.T).max(axis=1)  # [pages, G]
    kept = (best >= np.maximum(best[0], best[-1]) - delta).any(axis=1)
    # Refine the kept pages, and attend them with the tail.
    keys = np.vstack([*(coarse[kept] + residual[kept]), k[sealed:]])
    values = np.vstack([*v[:sealed].reshape(-1, page, dim)[kept], v[sealed:]])
    weights = np.exp(q @ keys.T - (q @ keys.T).max(axis=1, keepdims=True))
    return weights @ values / weights.sum(axis=1, keepdims=True)

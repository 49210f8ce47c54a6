"""Synthetic attention with the structure that FFD relies on, at any length.

Each KV head has one direction that its queries share. Moving a key along it lifts that token's
score by as many nats, over background scores of about N(0, 1).
"""

import numpy as np

from ffd_lab._arrays import FLOATS
from ffd_lab._checks import check_choice, check_integer, check_memory, check_number
from ffd_lab.config import Config, check_config
from ffd_lab.reference.selection import always_kept
from ffd_lab.traces.trace import Trace, from_arrays

SINK_LIFT = 14.0
NEEDLE_LIFTS = (12.0, 13.5)  # well above the threshold at δ = 5, as the background is well below
RECENT_LIFT = 11.0  # of the newest token
RECENT_TOKENS = 24  # over which that fades to 1/e
_CHUNK = 4096


def synthetic(
    tokens: int,
    *,
    kept: float = 0.05,
    query_heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    steps: int = 1,
    offset: float = 3.0,
    config: Config | None = None,
    dtype: str = "float16",
    seed: int = 0,
) -> Trace:
    """A one-layer trace with a sink, a recent window, and needles scattered at random.

    Its needles stand far clearer than real ones, so use it for speed and not for accuracy.

    Args:
        kept: The share of blocks to put within reach of `config` (by default `centered`) at
            δ = 5. The blocks that it always keeps count too, and set a floor at short lengths.
        offset: The spread of the constant that each key channel sits on. Its noise has spread 1.
    """
    sizes = {"tokens": tokens, "query_heads": query_heads, "kv_heads": kv_heads}
    for name, size in (sizes | {"head_dim": head_dim, "steps": steps}).items():
        check_integer(name, size, low=1)
    if query_heads % kv_heads:
        raise ValueError(
            f"query_heads must be a multiple of kv_heads={kv_heads}, got {query_heads}"
        )
    check_integer("steps", steps, 1, tokens)
    kept = check_number("kept", kept, 0, 1)
    offset = check_number("offset", offset, 0, 5000)
    config = Config.centered() if config is None else check_config(config)
    stored = FLOATS[check_choice("dtype", dtype, list(FLOATS))]
    check_memory(
        f"a trace of {tokens:,} tokens", 2 * kv_heads * tokens * head_dim * stored.itemsize
    )
    rng = np.random.default_rng(check_integer("seed", seed, low=0))

    q = np.empty((steps, kv_heads, query_heads // kv_heads, head_dim), stored)
    k = np.empty((kv_heads, tokens, head_dim), stored)
    v = np.empty_like(k)
    for h in range(kv_heads):
        direction = rng.choice(np.array([-1, 1], np.float32), head_dim) * head_dim**-0.5
        q[:, h] = direction * head_dim**0.5 + 0.3 * rng.standard_normal(q[:, h].shape)
        offsets = offset * rng.standard_normal(head_dim, np.float32)
        lift, planted = _lifts(tokens, kept, config, rng)
        for start in range(0, tokens, _CHUNK):
            part = slice(start, start + _CHUNK)
            noise = rng.standard_normal(k[h, part].shape, np.float32)
            # A planted token scores what it was given, and not that plus the background's luck.
            along = lift[part] - planted[part] * (noise @ direction)
            k[h, part] = offsets + noise + along[:, None] * direction
            v[h, part] = rng.standard_normal(noise.shape, np.float32)
    settings = {"kept": kept, "offset": offset, "block_size": config.block_size, "seed": int(seed)}
    info = {"source": "synthetic", "settings": settings}
    return from_arrays(q.reshape(steps, query_heads, head_dim), k, v, info=info)


def _lifts(
    tokens: int, kept: float, config: Config, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's lift [T], and whether it is the sink or a needle [T]."""
    lift = RECENT_LIFT * np.exp(-np.arange(tokens, dtype=np.float32)[::-1] / RECENT_TOKENS)
    blocks = tokens // config.page_size * config.page_size // config.block_size
    taken = always_kept(blocks, config) | (np.arange(blocks) == 0)
    count = max(0, round(kept * blocks) - int(taken.sum()))
    needles = rng.choice(np.flatnonzero(~taken), count, replace=False) * config.block_size
    needles += rng.integers(config.block_size, size=count)
    lift[needles] = rng.uniform(*NEEDLE_LIFTS, count)
    lift[0] = SINK_LIFT
    planted = np.zeros(tokens, bool)
    planted[needles] = planted[0] = True
    return lift, planted

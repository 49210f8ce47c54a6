"""Inputs and checks that several test files use."""

import os
import re
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import ffd_lab as ffd
from ffd_lab import _arrays, reference
from ffd_lab.reference.reads import count_reads, total

ROOT = Path(__file__).parent.parent


@dataclass
class Backend:
    """A back end and the place where it runs."""

    where: str

    @property
    def name(self):
        return self.where if self.where in ("reference", "cpu") else "triton"

    def put(self, x):
        if self.where != "gpu":
            return x
        import torch  # noqa: F401

        return _arrays.to_tensor(x).cuda()

    def cache(self, k, v, config, **options):
        return ffd.KVCache.from_arrays(self.put(k), self.put(v), config, self.name, **options)


def wide(x):
    return _arrays.to_numpy(x).astype(np.float64)


def peaked(tokens, *, batch=1, kv_heads=1, group=4, dim=64, dtype="float32", seed=0, offset=2.0):
    """q, k and v with a sink and needles of every height, so that blocks fall on both sides."""
    rng = np.random.default_rng(seed)
    shared = rng.choice([-1.0, 1.0], (batch, kv_heads, 1, dim))
    q = shared + 0.4 * rng.normal(size=(batch, kv_heads, group, dim))
    lift = rng.uniform(0, 14, (batch, kv_heads, tokens, 1)) * (
        rng.random((batch, kv_heads, tokens, 1)) < 0.015
    )
    lift[:, :, 0] = 12
    k = rng.normal(size=(batch, kv_heads, tokens, dim)) + offset * rng.normal(size=shared.shape)
    k += lift * shared * dim**-0.5
    arrays = q.reshape(batch, -1, dim), k, rng.normal(size=k.shape)
    return tuple(x.astype(_arrays.FLOATS[dtype]) for x in arrays)


def dense(q, k, v, scale=None):
    """Attention from its formula, in float64, sharing no code with the package."""
    q, k, v = wide(q), wide(k), wide(v)
    group = q.shape[1] // k.shape[1]
    scores = np.einsum("bhd,bhtd->bht", q, k.repeat(group, 1)) * (scale or q.shape[-1] ** -0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bht,bhtd->bhd", weights / weights.sum(-1, keepdims=True), v.repeat(group, 1))


def check_agreement(backend, q, k, v, config, scale=None, cache=None):
    """The promise of `KVCache`. Returns the back end's result."""
    cache = cache or backend.cache(k, v, config)
    result = ffd.decode(backend.put(q), cache, scale=scale)
    expected = reference.explain(q, k, v, config, scale=scale)
    kept = _arrays.to_numpy(result.kept)
    assert kept.shape == expected.kept.shape

    counted = [count_reads(x, k.shape[2], k.shape[3], config) for x in kept]
    assert result.reads == total(counted)

    largest_keys = np.abs(wide(k)).max(axis=2).repeat(q.shape[1] // k.shape[1], axis=1)
    reach = (np.abs(wide(q)) * largest_keys).sum(-1).max() * (scale or q.shape[-1] ** -0.5)
    margin = 1e-4 + 2e-6 * reach
    above = expected.scan_block_scores - expected.threshold[..., None]
    above = above.reshape(*k.shape[:2], q.shape[1] // k.shape[1], above.shape[-1]).max(axis=2)
    needed = np.log(reference.sampling.uniform(kept.shape[-1], k.shape[2])) if config.sample else 0
    assert np.all(np.abs(above - needed)[kept != expected.kept] <= margin)
    counts = kept.astype(float)
    if config.sample:
        counts[kept] = np.where(expected.counts == 1, 1, np.exp(-above.clip(-99, 0)))[kept]

    values = reference.stored_values(_arrays.to_numpy(v), config)
    truth, mass = reference.sparse_attention(expected._scores, counts, values, config)
    rounding = float(ml_dtypes.finfo(_arrays.to_numpy(q).dtype).eps)
    tolerance = (rounding + margin / 4) * np.abs(wide(v)).max()
    np.testing.assert_allclose(wide(result.output), truth.reshape(q.shape), rtol=0, atol=tolerance)
    if config.compensate or config.sample:
        np.testing.assert_allclose(
            wide(result.skipped_mass), mass.reshape(q.shape[:2]), atol=margin
        )
    else:
        assert result.skipped_mass is None
    return result


def contents(cache):
    """All that a cache holds, as comparable values."""
    stored = [cache._store.read(b) for b in range(len(cache.lengths))]
    arrays = [x for pages, tail, v in stored for x in (*pages, tail, v) if x is not None]
    return cache.lengths, cache.nbytes, [(x.shape, x.tobytes()) for x in arrays]


def python(*arguments, check=True, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def small_trace(tokens=300, layers=2, steps=3, seed=0):
    """Two KV heads with two query heads each, and a history."""
    made = [peaked(tokens, kv_heads=2, group=2, dim=16, seed=seed + n) for n in range(layers)]
    rng = np.random.default_rng(seed)
    q = {n: x[0] + 0.3 * rng.normal(size=(steps, 4, 16)) for n, x in enumerate(made)}
    k, v = ({n: x[i][0] for n, x in enumerate(made)} for i in (1, 2))
    history = {n: rng.random((steps, 2, tokens)) for n in q}
    positions = [tokens - 1 - 37 * step for step in reversed(range(steps))]
    return ffd.traces.from_arrays(q, k, v, positions=positions, history=history)


def shown_by(page):
    """The linked view's counts of blocks and its figures, by their names, as it writes them."""
    keys = page.locator(".ffd-plot .ffd-key").all_text_contents()[:5]
    rows = page.locator(".ffd-numbers tr").evaluate_all(
        "rows => rows.map(row => [...row.cells].slice(0, 2).map(cell => cell.textContent))"
    )
    return dict([key[2:].rsplit(" ", 1) for key in keys] + rows)


def expected_of(trace, rule, layer, head, step):
    """`shown_by` as numbers, with how far each may lie from what is written."""
    found, at = trace.explain(rule, layer, step), (0, head)
    group = found.weights.shape[1] // found.kept.shape[1]
    reads, attended, own = (
        found._decision.reads[head // group],
        found.attended[at],
        found.chosen[at],
    )
    wrong, kept = found.wrongly_skipped[at].sum(), (attended & own).sum()
    sampled = np.count_nonzero(found.counts[0, head // group] > 1)
    blocks = -(-found.weights.shape[-1] // found.block_size)
    return {
        # The reference has no blocks in the tail, whose fate the others give.
        "skipped": (len(attended) - attended.sum() - wrong, 0),
        "wrongly skipped": (wrong, 0),
        "sampled": (sampled, 0),
        "kept": (kept + (blocks - len(attended)) / 2, (blocks - len(attended)) / 2),
        "share of dense": (100 * reads.traffic, 0.051),
        "weight kept": (100 * (1 - found.skipped_mass[at]), 0.06),
        "output error": (found.error[at], 0.00051 + 2e-4 * found.error[at]),
    }


def wait_for_view(page, *place):
    """Until the linked view shows what `trace.explain` gives for a rule, layer, head and step."""
    expected, deadline = expected_of(*place), time.monotonic() + 90
    while True:
        shown = {k: re.sub("[,%]", "", x) for k, x in shown_by(page).items() if x not in ("", "–")}
        if all(
            k in shown and abs(float(shown[k]) - x) <= room for k, (x, room) in expected.items()
        ):
            return
        assert time.monotonic() < deadline, (shown, expected)
        page.wait_for_timeout(50)

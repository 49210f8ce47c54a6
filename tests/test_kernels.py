"""The kernels against the reference and against dense attention, on what breaks decode kernels."""

import math
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from support import Backend, check_agreement, contents, dense, peaked, wide

import ffd_lab as ffd
from ffd_lab import Config
from ffd_lab.reference.explain import relative_error
from ffd_lab.reference.quantize import stored_values

PRESETS = {"paper": Config.paper(3), "released": Config.released(5), "centered": Config.centered(5)}
PRESETS |= {"lean": Config.lean(0.5), "fast": Config.fast(4)}
PRESETS["hard cut"] = Config.fast(6, sample=False)
presets = pytest.mark.parametrize("config", PRESETS.values(), ids=PRESETS)
KINDS = {name: PRESETS[name] for name in ("paper", "centered", "lean", "fast")}
each_kind = pytest.mark.parametrize("config", KINDS.values(), ids=KINDS)


# Each case compiles a kernel. These have every pair of a preset, a number of bits and a dtype.
PRESETS_BITS_AND_DTYPES = [
    (preset, 4 if (i + j) % 3 == 0 else 2, dtype)
    for i, preset in enumerate(PRESETS)
    for j, dtype in enumerate(["float16", "bfloat16", "float32"])
]


@pytest.mark.parametrize(("preset", "bits", "dtype"), PRESETS_BITS_AND_DTYPES)
def test_presets_bits_and_dtypes(kernel, preset, bits, dtype):
    config = replace(PRESETS[preset], bits=bits)
    result = check_agreement(kernel, *peaked(700, dtype=dtype, seed=1, offset=0.3), config)
    assert 0 < result.kept_fraction < 1


@pytest.mark.parametrize(
    "config",
    [
        Config.centered(block_size=1),
        Config.centered(block_size=4, bits=4, sink_tokens=6),
        Config.centered(block_size=64, sink_tokens=130, keep_last_page=False),
        Config.centered(bits=1, residual="fp8"),
        Config.centered(page_size=16, residual="none"),
        Config.centered(page_size=256, pseudo_max="scan", sink_tokens=0),
        Config.centered(compensate=True),
        Config.centered(compensate=True, block_size=64, bits=1),
        Config.lean(0, page_size=16, block_size=2, residual="none"),
        Config.lean(0, page_size=256, bits=4, compensate=False),
        Config.paper(2, compensate=True),
        Config.lean(0, sample=True),
        Config.centered(2, sample=True, block_size=4, bits=4, sink_tokens=6),
        Config.centered(1, sample=True, block_size=64, sink_tokens=130, keep_last_page=False),
        Config.paper(0, sample=True, page_size=32, bits=1),
        Config.paper(2, page_size=32, block_size=8, residual="int8"),
        Config.paper(2, page_size=64, block_size=32, bits=4),
    ],
)
def test_ablations(kernel, config):
    result = check_agreement(kernel, *peaked(600, dim=32, seed=2, offset=0.3), config)
    assert 0 < result.kept_fraction < 1


@pytest.mark.parametrize("group", [1, 2, 3, 5, 7, 32])
def test_group_sizes(kernel, group):
    check_agreement(kernel, *peaked(400, kv_heads=2, group=group, dim=32), Config.centered(3))


# Other tests give every kind a D of 32, 64 and 128. Sizes of 72 and 80 are stored alike.
@pytest.mark.parametrize(
    ("dim", "kind"), [*product([5, 72, 256], KINDS), *product([80, 96], ["centered", "fast"])]
)
def test_head_sizes(kernel, dim, kind):
    check_agreement(kernel, *peaked(390, dim=dim, dtype="float16"), KINDS[kind])


@pytest.mark.parametrize("tokens", [1, 127, 128, 129, 256])
@each_kind
def test_lengths_around_a_page(backend, tokens, config):
    q, k, v = peaked(tokens)
    result = check_agreement(backend, q, k, v, config)
    if tokens < 128:
        v = stored_values(v, config)
        np.testing.assert_allclose(wide(result.output), dense(q, k, v), atol=2e-5)
        assert (result.kept.shape[-1], result.kept_fraction, result.traffic) == (0, 1, 1)


@each_kind
def test_constant_and_zero_channels(backend, config):
    q, k, v = peaked(400)
    k[..., :8], k[..., 8:16], k[..., 128:256, :] = 0, 3.3, 0
    check_agreement(backend, q, k, v, config)


@each_kind
def test_all_zeros(backend, config):
    q, k, v = peaked(300)
    for inputs in ((q * 0, k, v), (q, k * 0, v)):
        output = check_agreement(backend, *inputs, replace(config, delta=6)).output
        np.testing.assert_allclose(
            wide(output), dense(*inputs[:2], stored_values(v, config)), atol=1e-5
        )


@each_kind
@pytest.mark.parametrize("bits", [2, 4])
def test_channel_offsets_near_1000(kernel, config, bits):
    q, k, v = peaked(400, dim=128)
    k[..., ::3] += 1000
    check_agreement(kernel, q, k, v, replace(config, bits=bits))


def test_centered_shrugs_off_offsets(backend):
    q, k, v = peaked(400)
    k[..., ::3] += 1000
    result = ffd.decode(backend.put(q), backend.cache(k, v, Config.centered(math.inf)))
    assert relative_error(wide(result.output), dense(q, k, v)).max() < 0.005


def test_integer_sums_do_not_overflow(kernel):
    # Every digit and every code is at its largest.
    q, k, v = peaked(256, dim=256)
    q[:], k[:] = 1, 1
    k[:, :, ::2] = -1
    for bits in (1, 2, 4):
        check_agreement(kernel, q, k, v, Config.paper(bits=bits))


@each_kind
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_in_the_hundreds(kernel, config, sign):
    q, k, v = peaked(400, group=1)
    k += sign * 4 * q[:, :, None]
    q *= 15
    assert sign * ffd.reference.explain(q, k, v, config).true_max.item() > 100
    check_agreement(kernel, q, k, v, config)


@pytest.mark.parametrize(("preset", "size", "seed"), [("fast", 20, 18), ("lean", 100, 24)])
def test_skipped_tokens_far_below_the_threshold_keep_their_true_weight(kernel, preset, size, seed):
    rng = np.random.default_rng(seed)
    q, k = (size * rng.normal(size=shape) for shape in ((1, 1, 128), (1, 1, 635, 128)))
    q, k, v = (x.astype(np.float32) for x in (q, k, rng.normal(size=k.shape)))
    config = Config.preset(preset, sample=False)
    result = ffd.decode(kernel.put(q), kernel.cache(k, v, config))
    expected = ffd.reference.explain(q, k, v, config).output
    assert relative_error(wide(result.output), expected).max() < 0.01


def test_the_largest_inputs_stay_finite(backend):
    q, k, v = peaked(300)
    q, k, v = np.sign(q) * 32000, np.sign(k) * 32000, v * 1e28
    for config in (Config.paper(bits=1), Config.centered(), Config.lean(), Config.fast()):
        assert np.isfinite(
            wide(ffd.decode(backend.put(q), backend.cache(k, v, config)).output)
        ).all()


def test_splits_that_keep_nothing(kernel):
    q, k, v = peaked(128 * (64 if kernel.where == "cpu" else 10), offset=0)
    k[:, :, 0] += 3 * q[:, :1]
    result = check_agreement(kernel, q, k, v, Config.paper(0))
    assert np.flatnonzero(wide(result.kept)).tolist() == [0]


@each_kind
def test_non_contiguous_inputs(backend, config):
    q, k, v = peaked(300, batch=2, kv_heads=2, dim=32)
    tokens_first = np.ascontiguousarray(k.swapaxes(1, 2)).swapaxes(1, 2)
    spaced = v.repeat(2, axis=3)[..., ::2]
    check_agreement(backend, np.asfortranarray(q), tokens_first, spaced[:, ::-1], config)


@each_kind
def test_each_sequence_of_a_ragged_batch_gives_what_it_gives_alone(backend, config):
    lengths = [400, 1, 256, 130]
    q, k, v = peaked(400, batch=4, kv_heads=2, group=2, dim=32)
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    result = ffd.decode(backend.put(q), backend.cache(k, v, config, lengths=lengths))
    kept = blocks = 0
    for b, n in enumerate(lengths):
        alone = ffd.reference.explain(
            q[b : b + 1], k[b : b + 1, :, :n], v[b : b + 1, :, :n], config
        )
        np.testing.assert_allclose(wide(result.output)[b], alone.output[0], atol=1e-4)
        padded = np.pad(alone.kept[0], ((0, 0), (0, result.kept.shape[-1] - alone.kept.shape[-1])))
        np.testing.assert_array_equal(wide(result.kept)[b], padded)
        kept, blocks = kept + alone.kept.sum(), blocks + alone.kept.size
    assert result.kept_fraction == kept / blocks


def test_scale_and_delta_of_one_call(backend):
    q, k, v = peaked(400)
    check_agreement(backend, q, k, v, Config.centered(), scale=0.3)
    cache = backend.cache(k, v, Config.centered(5))
    for delta in (0.0, 9.0, None):
        expected = ffd.reference.explain(q, k, v, Config.centered(5 if delta is None else delta))
        np.testing.assert_array_equal(
            wide(ffd.decode(backend.put(q), cache, delta=delta).kept), expected.kept
        )


@presets
def test_real_attention(kernel, example, config):
    slow = kernel.where == "interpreter"
    for layer in [18] if slow else example.layers:
        q, k, v = example.inputs(layer, 2)
        q, k, v = (q[:, 6:], k[:, 2:], v[:, 2:]) if slow else (q, k, v)
        assert check_agreement(kernel, q, k, v, config).kept_fraction < 1


def test_keeping_everything_is_within_half_a_percent_of_dense(backend, example):
    slow = backend.where == "interpreter"
    for layer in [10] if slow else example.layers:
        q, k, v = example.inputs(layer)
        q, k, v = (q[:, :3], k[:, :1], v[:, :1]) if slow else (q, k, v)
        result = ffd.decode(backend.put(q), backend.cache(k, v, Config.centered(math.inf)))
        assert result.kept_fraction == 1
        assert relative_error(wide(result.output), dense(q, k, v)).mean() < 0.005


def test_random_cases(kernel):
    rng = np.random.default_rng(7)
    for seed in range(6 if kernel.where != "cpu" else 24):
        page = 2 ** int(rng.integers(4, 9))
        preset = str(rng.choice(["paper", "centered", "lean", "fast"]))
        settings = {"bits": int(rng.choice([1, 2, 4])), "page_size": page}
        if preset == "fast":
            settings |= {"scan_channels": rng.uniform(0.05, 1), "block_size": 2 ** rng.integers(4)}
            settings["sink_tokens"] = int(rng.integers(1, 17))
        else:
            settings["residual"] = str(rng.choice(["fp8", "int8", "whole", "none"]))
            settings["block_size"] = min(page, 2 ** int(rng.integers(9)))
            settings["sink_tokens"] = int(rng.integers(1, 40))
        settings["sample"] = seed % 2 == 0
        config = Config.preset(preset, float(rng.uniform(0, 8)), **settings)
        sizes = dict(
            zip(
                ("batch", "kv_heads", "group", "dim"),
                rng.integers(1, (3, 3, 10, 140)).tolist(),
                strict=True,
            )
        )
        dtype = str(rng.choice(["float16", "bfloat16", "float32"]))
        # Each case compiles a CPU kernel, so that gets several lengths from it.
        for longest in (5 * page,) if kernel.where != "cpu" else (2 * page, 5 * page, 2500):
            tokens = int(rng.integers(1, longest))
            check_agreement(kernel, *peaked(tokens, **sizes, dtype=dtype, seed=seed), config)


def test_offsets_past_2_to_the_31(kernel, monkeypatch):
    """Two real pages, a gap of zeros that is never written, and two more beyond 2³¹ elements."""
    config, gap = Config.centered(), 2**31 // (128 * 128)
    q, k, v = peaked(4 * 128 + 9, dim=128, dtype="float16", offset=0)
    cache = kernel.cache(k[:, :, :256], v[:, :, :256], config)
    cache.reserve((gap + 5) * 128)
    store = cache._store
    store.lengths = [(gap + 2) * 128]
    if kernel.name == "triton":
        store.tensors.lengths.fill_(store.lengths[0])
    if kernel.where == "gpu":
        store.tensors.statistics[2:] = 0
    if kernel.where == "interpreter":
        # It would take hours to scan the gap. Two programs, told that there are more, jump it.
        from triton.runtime.interpreter import interpreter_builder as builder

        monkeypatch.setattr("ffd_lab.kernels.gpu.store.launch_for", lambda *_: (1, 2, None))
        set_grid = builder.set_grid_dim
        monkeypatch.setattr(
            builder,
            "set_grid_dim",
            lambda *n: set_grid(*((1, gap + 2, 1) if n == (1, 2, 1) else n)),
        )
    cache.append(kernel.put(k[:, :, 256:]), kernel.put(v[:, :, 256:]))
    output = ffd.decode(kernel.put(q), cache).output
    np.testing.assert_allclose(
        wide(output), ffd.reference.explain(q, k, v, config).output, atol=2e-3
    )


def test_delta_by_query_head(backend):
    q, k, v = peaked(700, batch=2, kv_heads=2, group=3, dim=32)
    config, deltas = Config.centered(block_size=4), np.array([0, 9, 1, 2, 3, 0.5])
    step = ffd.reference.explain(q, k, v, config)
    reaches = step.scan_block_scores >= (step.pseudo_max - deltas)[..., None]
    expected = reaches.reshape(2, 2, 3, -1).any(axis=2) | step.with_delta(0).kept
    np.testing.assert_array_equal(
        wide(ffd.decode(backend.put(q), backend.cache(k, v, config), delta=deltas).kept), expected
    )


def test_mean_values_follow_appends_crops_and_reorders(kernel):
    config = Config.lean(0, page_size=16)
    q, k, v = peaked(700, batch=2, group=2, dim=16)
    v += np.arange(700)[:, None] // 16 % 5  # so that a stale mean shows
    cache = kernel.cache(k[::-1, :, :21], v[::-1, :, :21], config)
    cache.append(kernel.put(k[:, :, :30]), kernel.put(v[:, :, :30] + 9))
    cache.crop(35)
    cache.reorder([1, 0])
    for start, stop in pairwise([16, 23, 31, 32, 40, 700]):
        cache.append(kernel.put(k[:, :, start:stop]), kernel.put(v[:, :, start:stop]))
    assert wide(check_agreement(kernel, q, k, v, config, cache=cache).skipped_mass).min() > 0


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"scan_channels": 0.6, "bits": 4, "page_size": 16, "mean_of": "page", "block_size": 2},
        {"scan_channels": 0.1, "bits": 1, "page_size": 512, "exact_sink": False},
        {"scan_channels": 1, "pseudo_max": "refined", "value_bits": 16, "sink_tokens": 7},
        {"residual": "fp8", "scan_channels": 1, "compensate": False, "quantizer": "symmetric"},
        {"sample": False},
        {
            "scan_channels": 0.4,
            "bits": 4,
            "page_size": 32,
            "block_size": 2,
            "quantizer": "symmetric",
        },
        {"scan_channels": 0.9, "bits": 1, "page_size": 256, "keep_last_page": True},
        {"pseudo_max": "recent", "page_size": 1024, "block_size": 256, "sink_tokens": 0}
        | {"keep_last_page": True},
    ],
    ids=str,
)
def test_fast_and_its_settings(changes):
    cpu, config = Backend("cpu"), Config.fast(6, **changes)
    for pages in (0.5, 1, 2.3, 3, 4.9, 11 + 2048 / config.page_size):
        q, k, v = peaked(int(pages * config.page_size), kv_heads=2, group=3, dim=72, offset=0.3)
        cache = cpu.cache(k, v + 1, config)
        assert contents(cache) == contents(Backend("reference").cache(k, v + 1, config))
        result = check_agreement(cpu, q, k, v + 1, config, cache=cache)
    assert 0 < result.kept_fraction < 1


def test_fast_on_a_long_real_context():
    trace = ffd.traces.long_example()
    for step, delta in enumerate((7, 9)):
        inputs = trace.inputs(trace.layers[0], step)
        assert check_agreement(Backend("cpu"), *inputs, Config.fast(delta)).kept_fraction < 0.2


def test_the_one_mean_value_follows_crops_and_reorders(kernel):
    config = Config.fast(5, sample=False)
    q, k, v = peaked(1300, batch=2, group=3, dim=16, offset=0.3)
    v += np.arange(2)[:, None, None, None]
    cache = kernel.cache(k[::-1, :, :128], v[::-1, :, :128], config)
    cache.append(kernel.put(k[:, :, :300]), kernel.put(v[:, :, :300] * 1e20))
    cache.crop(300)
    cache.reorder([1, 0])
    for piece in (np.s_[:, :, 128:200], np.s_[:, :, 200:]):
        cache.append(kernel.put(k[piece]), kernel.put(v[piece]))
    assert wide(check_agreement(kernel, q, k, v, config, cache=cache).skipped_mass).max() > 0.01

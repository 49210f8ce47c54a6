import copy
import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Backend, check_agreement, contents, dense, peaked, wide

import ffd_lab as ffd
from ffd_lab import Config, KVCache, reference


@pytest.mark.parametrize("preset", ["paper", "centered", "fast"])
@pytest.mark.parametrize(("bits", "dtype"), [(1, "float32"), (2, "float16"), (4, "bfloat16")])
def test_the_cache_holds_the_references_very_bits(backend, preset, bits, dtype):
    config = Config.preset(preset, bits=bits, page_size=64)
    _, k, v = peaked(200, kv_heads=2, dim=40, dtype=dtype)
    k *= np.geomspace(1e-5, 2000, 40).astype(k.dtype)  # from FP8's subnormals to its saturation
    pages, tail, values = backend.cache(k, v, config)._store.read(0)
    for stored, expected in zip(pages, reference.seal(k[0, :, :192], config), strict=True):
        np.testing.assert_array_equal(wide(stored), wide(expected))
    np.testing.assert_array_equal(wide(tail), wide(k[0, :, 192:]))
    np.testing.assert_array_equal(wide(values), reference.stored_values(v[0], config))


def test_appending_in_pieces_equals_building_at_once(backend):
    config = Config.centered(page_size=16)
    q, k, v = peaked(120, batch=2, dim=16, dtype="float16")
    cache = KVCache(config, backend.name)
    for start, stop in pairwise([0, 0, 1, 15, 16, 17, 17, 31, 70, 96, 97, 120]):
        cache.append(backend.put(k[:, :, start:stop]), backend.put(v[:, :, start:stop]))
    assert contents(cache) == contents(backend.cache(k, v, config))
    check_agreement(backend, q, k, v, config, cache=cache)


def check_ragged_appends(backend, pieces):
    config, lengths = Config.centered(page_size=16), np.sum(pieces, axis=0)
    _, k, v = peaked(40 * len(pieces) + 40, batch=2, dim=16)
    cache, done = KVCache(config, backend.name), np.zeros(2, int)
    for counts in pieces:
        new = (np.stack([x[b, :, n : n + 40] for b, n in enumerate(done)]) for x in (k, v))
        cache.append(*map(backend.put, new), lengths=counts)
        done += counts
    assert contents(cache) == contents(backend.cache(k, v, config, lengths=lengths))


def test_ragged_appends(backend):
    check_ragged_appends(backend, [(3, 0), (13, 40), (0, 8), (20, 1)])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=6))
def test_any_ragged_appends(pieces):
    check_ragged_appends(Backend("reference"), pieces)


def test_the_cache_is_really_packed(backend):
    _, k, v = peaked(128 * 7 + 5, dim=32, dtype="float16")
    cache = backend.cache(k, v, Config.centered())
    per_page = 128 * 32 * (2 + 8 + 16) // 8 + 2 * 32 * 2
    assert cache.nbytes == 7 * per_page + 5 * 32 * 4
    store = cache._store
    arrays = (
        store.tensors[:-2]
        if backend.name == "triton"
        else [store.tail, *(x.array for x in store.paged.values())]
    )
    assert sum(x.nbytes for x in arrays) == cache.allocated_bytes == 8 * per_page + 128 * 32 * 2


def test_a_short_cpu_cache_counts_all_the_room_that_it_has():
    _, k, v = peaked(128 * 2 + 5, dim=32, dtype="float16")
    cache = KVCache.from_arrays(k, v, Config.centered(), "cpu")
    store = cache._store
    assert cache.allocated_bytes == store.tail.nbytes + store.paged["spans"].array.nbytes


def test_growth_is_geometric_and_tight():
    _, k, v = peaked(16, dim=16)
    cache, sizes = KVCache(Config.centered(page_size=16), "reference"), set()
    for _ in range(2000):
        cache.append(k, v)
        sizes.add(cache.allocated_bytes)
    assert sum(sizes) < 12 * cache.nbytes  # all that growing could ever have had to copy
    assert cache.allocated_bytes < 1.15 * cache.nbytes


def test_growing_while_a_view_is_held():
    _, k, v = peaked(1000)
    cache = KVCache.from_arrays(k[:, :, :200], v[:, :, :200], Config.paper(), "reference")
    view = cache._store.paged["v"].array
    cache.append(k[:, :, 200:], v[:, :, 200:])
    np.testing.assert_array_equal(view[0, 0, 0], v[0, 0, :128])
    assert contents(cache) == contents(KVCache.from_arrays(k, v, Config.paper(), "reference"))


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_independent(backend, clone):
    q, k, v = peaked(300, dim=16)
    cache = backend.cache(k[:, :, :200], v[:, :, :200], Config.centered())
    before, twin = contents(cache), clone(cache)
    twin.append(backend.put(k[:, :, 200:]), backend.put(v[:, :, 200:]))
    assert contents(cache) == before
    check_agreement(backend, q, k, v, Config.centered(), cache=twin)


def test_a_result_outlives_changes_to_the_cache(backend):
    q, k, v = peaked(300, dim=16)
    cache = backend.cache(k, v, Config.centered())
    result = ffd.decode(backend.put(q), cache)
    cache.append(backend.put(k), backend.put(v))
    ffd.decode(backend.put(-q), cache)
    np.testing.assert_array_equal(wide(result.kept), reference.explain(q, k, v, cache.config).kept)


def spoiled(x, value):
    x = x.copy()
    x[0, 1, 150, 3] = value
    return x


BAD_APPENDS = {
    r"k must be finite.*nan at index \[0, 1, 150, 3\]": lambda k, v: (spoiled(k, math.nan), v),
    "k must be finite.*inf": lambda k, v: (spoiled(k, -math.inf), v),
    "k must be finite and within": lambda k, v: (spoiled(k, 1e5), v),
    "v must be finite.*nan": lambda k, v: (k, spoiled(v, math.nan)),
    "v must be finite.*inf": lambda k, v: (k, spoiled(v, math.inf)),
    "v must have the shape of k": lambda k, v: (k, v[:, :, 1:]),
    r"shape \[B, Hkv, T, D\]": lambda k, v: (k[0], v[0]),
    "Hkv=2.*like the cache": lambda k, v: (k[:, :1], v[:, :1]),
    "D=16.*like the cache": lambda k, v: (k[..., :8], v[..., :8]),
    "float32, like the cache": lambda k, v: (k.astype("f2"), v.astype("f2")),
    "dtype of k": lambda k, v: (k, v.astype("f2")),
    "one of the dtypes": lambda k, v: (k.astype(int), v.astype(int)),
}


def test_bad_appends_leave_the_cache_as_it_was(backend):
    _, k, v = peaked(200, kv_heads=2, dim=16)
    cache = backend.cache(k, v, Config.centered())
    before = contents(cache)
    for message, spoil in BAD_APPENDS.items():
        with pytest.raises(ValueError, match=message):
            cache.append(*map(backend.put, spoil(k, v)))
    for lengths in ([201], [-1], [1, 1], [1.5], 7):
        with pytest.raises(ValueError, match="lengths"):
            cache.append(backend.put(k), backend.put(v), lengths=lengths)
    with pytest.raises(ValueError, match="NumPy array or a torch tensor"):
        cache.append(k.tolist(), v.tolist())
    assert contents(cache) == before


def test_a_failed_first_append_fixes_nothing():
    _, k, v = peaked(200, kv_heads=2, dim=16)
    cache = KVCache(Config())
    with pytest.raises(ValueError, match="finite"):
        cache.append(spoiled(k, math.nan), v)
    assert (cache.lengths, cache.nbytes, cache.backend) == ((), 0, "auto")


def test_reserving_too_much_leaves_the_cache_usable():
    q, k, v = peaked(200)
    cache = KVCache.from_arrays(k, v, Config.centered())
    with pytest.raises(MemoryError, match="GB"):
        cache.reserve(10**15)
    cache.append(k, v)
    check_agreement(
        Backend("cpu"), q, np.tile(k, (2, 1)), np.tile(v, (2, 1)), cache.config, cache=cache
    )


def test_append_crop_and_reorder_against_plain_lists(backend):
    rng, config = np.random.default_rng(3), Config.centered(math.inf, page_size=16, bits=4)
    cache, rows = KVCache(config, backend.name), [[], []]
    for turn in range(12 if backend.name == "triton" else 120):
        action = rng.integers(3) if turn else 0
        if action == 0:
            new, counts = (
                rng.normal(size=(2, len(rows), 1, 40, 16)).astype("f4"),
                rng.integers(1, 41, len(rows)),
            )
            cache.append(*map(backend.put, new), lengths=counts)
            rows = [
                row + list(new[:, b, 0, : counts[b]].swapaxes(0, 1)) for b, row in enumerate(rows)
            ]
        elif action == 1:
            counts = [int(rng.integers(min(len(row), 25))) for row in rows]
            cache.crop(counts)
            rows = [row[: len(row) - n] for row, n in zip(rows, counts, strict=True)]
        else:
            order = rng.integers(len(rows), size=rng.integers(2, 4))
            cache.reorder(order)
            rows = [rows[b] for b in order]
        assert cache.lengths == tuple(map(len, rows))
        k, v = cache.to_arrays()
        for b, row in enumerate(map(np.array, rows)):
            np.testing.assert_allclose(k[b, 0, : len(row)], row[:, 0], atol=0.005)
            np.testing.assert_array_equal(v[b, 0, : len(row)], row[:, 1])
    q = rng.normal(size=(len(rows), 2, 16)).astype("f4")
    output = wide(ffd.decode(backend.put(q), cache).output)
    for b, row in enumerate(map(np.array, rows)):
        np.testing.assert_allclose(
            output[b], dense(q[b][None], row[None, None, :, 0], row[None, None, :, 1])[0], atol=2e-3
        )
    before = contents(cache)
    for bad in (
        lambda: cache.crop(10**6),
        lambda: cache.crop(-1),
        lambda: cache.reorder([9]),
        lambda: cache.reorder([]),
    ):
        with pytest.raises(ValueError, match=r"tokens|sequences"):
            bad()
    assert contents(cache) == before


def test_results_pickle_in_full(backend):
    q, k, v = peaked(300, dim=16)
    result = ffd.decode(backend.put(q), backend.cache(k, v, Config.fast(5)))
    twin = pickle.loads(pickle.dumps(result))
    assert twin.reads == result.reads
    for name in ("output", "kept", "skipped_mass"):
        np.testing.assert_array_equal(wide(getattr(twin, name)), wide(getattr(result, name)))


@pytest.mark.parametrize("crops", [[20], [2, 18]])
def test_drafts_over_a_pages_end_round_a_key_only_once(backend, crops):
    _, k, v = peaked(50, batch=2, dim=16)
    cache = backend.cache(
        k[:, :, :15], v[:, :, :15], Config.centered(page_size=16, residual="none")
    )

    def keys_after_a_draft(k, v):
        cache.append(backend.put(k[:, :, 15:35]), backend.put(v[:, :, 15:35]))
        for count in crops:
            cache.crop(count)
        return cache.to_arrays()[0]

    first = keys_after_a_draft(k, v)
    cache.reorder([1, 0])
    np.testing.assert_array_equal(keys_after_a_draft(k, v), first[::-1])
    cache.crop(10)  # other keys take the place of some that were restored
    cache.append(backend.put(k[:, :, 40:] + 50), backend.put(v[:, :, 40:]))
    assert keys_after_a_draft(k, v)[:, :, 5:].min() > 25

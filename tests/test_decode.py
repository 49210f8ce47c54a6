import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
from support import peaked, python, wide

import ffd_lab as ffd
from ffd_lab import Config, KVCache


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_output_is_like_q(backend, dtype):
    torch = pytest.importorskip("torch")
    q, k, v = peaked(130, dim=16, dtype=dtype)
    cache = backend.cache(k, v, Config.centered())
    from_numpy = ffd.decode(q, cache)
    assert (type(from_numpy.output), from_numpy.output.dtype) == (np.ndarray, q.dtype)
    assert (type(from_numpy.kept), from_numpy.kept.dtype) == (np.ndarray, bool)
    tensor = backend.put(torch.tensor(wide(q), dtype=getattr(torch, dtype), requires_grad=True))
    result = ffd.decode(tensor, cache)
    assert (result.output.dtype, result.output.device) == (tensor.dtype, tensor.device)
    assert (result.kept.dtype, result.skipped_mass) == (torch.bool, None)
    np.testing.assert_allclose(wide(result.output), wide(from_numpy.output), rtol=2**-7)


def test_bad_calls(backend):
    q, k, v = peaked(20, batch=2, kv_heads=2, dim=16)
    cache = backend.cache(k, v, Config())
    for message, arguments in {
        "delta must be at least 0, got -1": {"delta": -1},
        "delta must be at least 0, got nan": {"delta": math.nan},
        "scale": {"scale": 0},
        "B=2": {"q": q[:1]},
        "multiple of Hkv=2": {"q": q[:, :3]},
        "D=16": {"q": q[..., :8]},
        r"shape \[B, Hq, D\]": {"q": q[:, :, None]},
        "q must be finite": {"q": q * np.nan},
        "must be a KVCache": {"cache": k},
        "the cache is empty": {"cache": KVCache(Config(), backend.name)},
        "is empty for lengths": {"cache": backend.cache(k, v, Config(), lengths=[5, 0])},
    }.items():
        with pytest.raises(ValueError, match=message):
            ffd.decode(**{"q": q, "cache": cache} | arguments)


LACKING = {
    "bits=8": Config(bits=8),
    "pseudo_max='true'": Config(pseudo_max="true"),
    "pseudo_max='refined'": Config(pseudo_max="refined"),
    "page_size=8": Config(page_size=8),
    "pseudo_max='recent'": Config.lean(sink_tokens=0),
}


@pytest.mark.parametrize("setting", LACKING)
def test_a_setting_that_a_kernel_lacks(setting):
    q, k, v = peaked(300)
    for name in ("cpu", "triton"):
        with pytest.raises(ValueError, match=f"{name}.*{setting}"):
            KVCache.from_arrays(k, v, LACKING[setting], name)
    with pytest.warns(UserWarning, match=setting) as caught:
        cache = KVCache.from_arrays(k, v, LACKING[setting])
    assert (cache.backend, caught[0].filename) == ("reference", __file__)
    expected = ffd.reference.explain(q, k, v, LACKING[setting])
    np.testing.assert_allclose(ffd.decode(q, cache).output, expected.output, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "least"), [(Config.lean(), 0.9), (Config.centered(compensate=True), 0.88)]
)
def test_the_estimate_of_skipped_mass_follows_the_truth(example, config, least):
    estimates, truths = [], []
    for layer, step in product(example.layers, range(8)):
        q, k, v = example.inputs(layer, step)
        estimates += [ffd.decode(q, KVCache.from_arrays(k, v, config)).skipped_mass]
        truths += [example.explain(config, layer, step).skipped_mass]
    assert np.corrcoef(np.ravel(estimates), np.ravel(truths))[0, 1] > least


def test_auto_is_the_cpu_kernel_for_host_arrays():
    assert KVCache.from_arrays(*peaked(3)[1:], Config()).backend == "cpu"
    with pytest.raises(ValueError, match="backend must be one of"):
        KVCache(Config(), "cuda")


def test_decoding_from_several_threads():
    q, k, v = ffd.traces.synthetic(8192, kv_heads=2, query_heads=4).inputs(0)
    cache = KVCache.from_arrays(k, v, Config.centered())
    queries = [q * factor for factor in (1, 0.5, -1, 2)] * 10
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: ffd.decode(x, cache).output, queries))
    for query, output in zip(queries, outputs, strict=True):
        np.testing.assert_array_equal(output, ffd.decode(query, cache).output)


def test_importing_loads_nothing_heavy():
    heavy = {"torch", "triton", "numba", "transformers", "matplotlib", "ipywidgets", "pandas"}
    code = "import sys, ffd_lab.cli; ffd_lab.traces.example().layer(2); print(*sys.modules)"
    assert not heavy & set(python("-c", code).stdout.split())


def test_without_torch_and_triton():
    code = """if True:
        import sys
        sys.modules.update(torch=None, triton=None, transformers=None)
        import ffd_lab as ffd
        q, k, v = ffd.traces.example().inputs(18)
        print(ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config.centered())))
        try:
            ffd.KVCache.from_arrays(k, v, ffd.Config(), "triton")
        except ValueError as error:
            print(error)
    """
    worked, refused = python("-c", code).stdout.splitlines()
    assert worked.startswith("Result(kept_fraction=0.0")
    assert "needs torch and triton" in refused
    assert 'pip install "ffd-lab[triton]"' in refused

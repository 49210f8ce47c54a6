"""The CPU kernel on other processors, and in other processes."""

import sys

import joblib
import numpy as np
import pytest
from support import peaked, python

import ffd_lab as ffd
from ffd_lab.kernels.cpu import append, kernel
from ffd_lab.kernels.cpu.lanes import Target, host, path_environments
from ffd_lab.kernels.cpu.spec import Spec
from ffd_lab.kernels.cpu.store import optimized

pytestmark = pytest.mark.slow

# Every case compiles a kernel, so other paths get the tests in which a path could differ.
FOR_EACH_PATH = (
    "(cpu and (random or overflow or far_below or very_bits or largest or real)) "
    "or its_settings or long_real"  # these have no back end in their names
)


@pytest.mark.parametrize("path", ["portable", "avx2", "avx2+vnni", "avx512"])
def test_the_kernel_tests_pass_on_another_path(path):
    if path == host().path:
        pytest.skip("the other tests run on this path")
    if not (target := path_environments().get(path)):
        pytest.skip(f"this processor cannot run {path}")
    code = "from ffd_lab.kernels.cpu.lanes import host; print(host().path)"
    assert python("-c", code, **target).stdout.strip() == path
    files = "tests/test_kernels.py", "tests/test_cache.py"
    python("-m", "pytest", "-xq", "-p", "no:cacheprovider", *files, "-k", FOR_EACH_PATH, **target)


def assembly(emit, spec):
    module, machine = optimized(emit, spec)
    return machine.emit_assembly(module)


@pytest.mark.parametrize("preset", ["paper", "centered", "fast"])
def test_it_compiles_for_apple_silicon_with_sdot(preset):
    apple = Target("arm64-apple-darwin23.0.0", "apple-m1", "")
    spec = Spec(apple, ffd.Config.preset(preset), "float16", 64, 64, group=4)
    assert apple.path == "neon+sdot"
    assert assembly(kernel.step, spec).count("sdot") >= 64
    assert "fdiv" in assembly(append.append, spec)


@pytest.mark.parametrize(
    "older",
    [
        Target("aarch64-unknown-linux-gnu", "cortex-a72", "+neon"),
        Target("arm64-apple-darwin23.0.0", "generic", ""),
    ],
)
def test_an_arm_processor_without_sdot_gets_none(older):
    spec = Spec(older, ffd.Config.fast(), "float16", 64, 64, group=4)
    assert older.path == "portable"
    assert "sdot" not in assembly(kernel.step, spec)


@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_a_forked_worker_decodes_after_its_parent_has():
    code = """if True:
        import multiprocessing, numpy as np, ffd_lab as ffd
        q, k, v = ffd.traces.example().inputs(18)
        def decoded(preset):
            return ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config.preset(preset)))
        here = [decoded("fast")]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            there = pool.map_async(decoded, ["fast", "centered"]).get(timeout=120)
        for a, b in zip([*here, decoded("centered")], there, strict=True):
            assert a.reads == b.reads
            np.testing.assert_allclose(np.float32(a.output), np.float32(b.output), atol=2e-3)
    """
    python("-c", code, NUMBA_NUM_THREADS="2")


def test_a_cache_file_that_was_cut_short_is_made_anew(tmp_path):
    code = """if True:
        import ffd_lab as ffd
        q, k, v = ffd.traces.example().inputs(2)
        ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config()))
    """
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NUM_THREADS": "2"}
    python("-c", code, **environment)
    for pattern, size in (("*.nbi", 0), ("*.nbc", 100)):
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(file.read_bytes()[:size])
        python("-c", code, **environment)
        assert file.stat().st_size > size


def grown(cache, q, k, v):
    cache.append(k, v)
    return cache, ffd.decode(q, cache)


def test_caches_and_results_pass_through_joblibs_workers():
    q, k, v = peaked(3000, kv_heads=2)
    start, rest = (k[:, :, :2000], v[:, :, :2000]), (k[:, :, 2000:], v[:, :, 2000:])
    cache = ffd.KVCache.from_arrays(*start, ffd.Config.fast(7))
    # With max_nbytes=0, every array arrives as a read-only memory map.
    [(back, result)] = joblib.Parallel(2, max_nbytes=0)([joblib.delayed(grown)(cache, q, *rest)])
    expected = grown(cache, q, *rest)[1]
    for found in (result, ffd.decode(q, back)):
        np.testing.assert_array_equal(found.kept, expected.kept)
        np.testing.assert_allclose(found.output, expected.output, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("order", ["ours(); theirs()", "theirs(); ours()"])
def test_numba_and_torch_share_one_pool_of_threads(order):
    code = f"""if True:
        import os, time, numba, ffd_lab as ffd
        counts = []
        def count():
            time.sleep(2)  # a thread that has ended stays in the list for a moment
            counts.append(len(os.listdir("/proc/self/task")))
        def ours():
            q, k, v = ffd.traces.example().inputs(2)
            ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config()))
            count()
        def theirs():
            import torch
            torch.ones(1 << 22).sum()
            count()
        {order}
        print(numba.threading_layer(), counts[1] - counts[0])
    """
    # torch also goes by MKL's count, which a Dask cluster of an earlier test has set to 1.
    threads = {f"{name}_NUM_THREADS": "2" for name in ("OMP", "NUMBA", "MKL")}
    layer, added = python("-c", code, OPENBLAS_NUM_THREADS="1", **threads).stdout.split()
    if layer != "omp":
        pytest.skip(f"Numba uses {layer} here")
    assert added == "0"

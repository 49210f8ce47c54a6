"""The CPU kernel's other vector paths. Numba fixes its target on import, so each gets a process."""

import sys

import pytest
from support import python

from ffd_lab.kernels.cpu.paths import environments
from ffd_lab.kernels.cpu.target import PATH

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", ["portable", "avx2", "avx2+vnni", "avx512"])
def test_the_kernel_tests_pass_on_another_path(path):
    if path == PATH:
        pytest.skip("the other tests run on this path")
    if not (target := environments().get(path)):
        pytest.skip(f"this processor cannot run {path}")
    code = "from ffd_lab.kernels.cpu.target import PATH; print(PATH)"
    assert python("-c", code, **target).stdout.strip() == path
    python(
        "-m",
        "pytest",
        "-xq",
        "-p",
        "no:cacheprovider",
        "tests/test_kernels.py",
        "-k",
        "cpu",
        **target,
    )


def test_compiled_code_is_cached_on_disk():
    code = """if True:
        import ffd_lab as ffd
        from ffd_lab.kernels.cpu.kernel import step
        q, k, v = ffd.traces.example().inputs(2)
        ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config()))
        print(step.stats.cache_misses.total(), step.stats.cache_hits.total())
    """
    python("-c", code)
    assert python("-c", code).stdout.split() == ["0", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("order", ["ours(); theirs()", "theirs(); ours()"])
def test_numba_and_torch_share_one_pool_of_threads(order):
    code = f"""if True:
        import os, numba, ffd_lab as ffd
        counts = []
        def ours():
            q, k, v = ffd.traces.example().inputs(2)
            ffd.decode(q, ffd.KVCache.from_arrays(k, v, ffd.Config()))
            counts.append(len(os.listdir("/proc/self/task")))
        def theirs():
            import torch
            torch.ones(1 << 22).sum()
            counts.append(len(os.listdir("/proc/self/task")))
        {order}
        print(numba.threading_layer(), counts[1] - counts[0])
    """
    layer, added = python(
        "-c", code, OMP_NUM_THREADS="2", NUMBA_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1"
    ).stdout.split()
    if layer != "omp":
        pytest.skip(f"Numba uses {layer} here")
    assert added == "0"

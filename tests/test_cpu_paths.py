"""The CPU kernel's other vector paths. Numba fixes its target on import, so each gets a process."""

import platform

import pytest
from llvmlite.binding import get_host_cpu_features
from support import python

AVX2 = "+avx,+avx2,+fma,+f16c"
PATHS = {
    "portable": "",
    "avx2": AVX2,
    "avx2+vnni": f"{AVX2},+avxvnni",
    "avx512": f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl",
}


@pytest.mark.parametrize("path", PATHS)
def test_the_kernel_tests_pass_on_another_path(path):
    host = get_host_cpu_features()
    if not all(host.get(feature[1:]) for feature in PATHS[path].split(",") if feature):
        pytest.skip(f"this processor cannot run {path}")
    name = "x86-64" if platform.machine() == "x86_64" else "generic"
    target = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": PATHS[path]}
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

"""How to make Numba compile for a lesser processor than this one. It reads this when imported."""

import platform

from llvmlite.binding import get_host_cpu_features

_AVX2 = ["avx", "avx2", "fma", "f16c"]
_AVX512 = [*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
_FEATURES = {
    "avx512+vnni": [*_AVX512, "avx512vnni"],
    "avx512": _AVX512,
    "avx2+vnni": [*_AVX2, "avxvnni"],
    "avx2": _AVX2,
    "portable": [],
}


def environments() -> dict[str, dict[str, str]]:
    """For each vector path that this processor can run, the environment that selects it."""
    host = get_host_cpu_features()
    baseline = "x86-64" if platform.machine().lower() in ("x86_64", "amd64") else "generic"
    return {
        path: {
            "NUMBA_CPU_NAME": "haswell" if features else baseline,
            "NUMBA_CPU_FEATURES": ",".join(f"+{x}" for x in features),
        }
        for path, features in _FEATURES.items()
        if all(host.get(feature) for feature in features)
    }

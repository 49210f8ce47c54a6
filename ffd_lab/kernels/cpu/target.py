"""The vector instructions of the processor that Numba compiles for.

Numba's own NUMBA_CPU_NAME and NUMBA_CPU_FEATURES therefore choose the path too.
"""

import platform

from numba.core.registry import cpu_target

_, _, _features = cpu_target.target_context.codegen().magic_tuple()
_HAS = {feature[1:] for feature in _features.split(",") if feature.startswith("+")}
_X86 = platform.machine().lower() in ("x86_64", "amd64")

# float32 lanes in a register. The portable path assumes 128 bits and leaves the rest to LLVM.
LANES = 16 if "avx512bw" in _HAS else 8 if {"avx2", "fma"} <= _HAS else 4
# Whether one instruction multiplies bytes and sums them into 32 bits.
VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in _HAS
# How many vectors an inner loop works on for each of four query heads, to fill the registers.
UNROLL = 4 if LANES == 16 else 2
CONVERTS_FLOAT16 = "f16c" in _HAS or not _X86

PATH = {16: "avx512", 8: "avx2", 4: "portable"}[LANES] + "+vnni" * VNNI

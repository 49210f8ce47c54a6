"""The processor to compile for, and operations on registers in each processor's instructions."""

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add

import numpy as np
from llvmlite.binding import get_host_cpu_features

from ffd_lab._arrays import FLOATS, limit_bits
from ffd_lab.kernels.cpu import ir
from ffd_lab.kernels.cpu.ir import F16, F32, I8, I16, I32, Array, Index, Value, Variable

_AVX2_FEATURES = ["avx", "avx2", "fma", "f16c"]
_AVX512_FEATURES = [*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
_PATHS = {
    "avx512+vnni": [*_AVX512_FEATURES, "avx512vnni"],
    "avx512": _AVX512_FEATURES,
    "avx2+vnni": [*_AVX2_FEATURES, "avxvnni"],
    "avx2": _AVX2_FEATURES,
    "portable": [],
}
# Adding this to a float32 below 2²² rounds it to an integer, which lands in the sum's low bits.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
FP8_GAIN = 256  # what `floats` leaves out of an FP8 number
LOWEST = -3e38  # stands for minus infinity, whose differences would be NaN
_MANTISSA, _BIAS = 23, 127  # of a float32
_SMALL_FLOATS = {"float16": (5, 10), "bfloat16": (8, 7), "fp8": (4, 3)}  # exponent, mantissa
_AVX512 = "llvm.x86.avx512.mask."
_LEAST_POWER = -80.0  # smaller weights would lead to denormals, which are slow


@dataclass(frozen=True)
class Target:
    """LLVM's names for a system, a processor, and its features as in "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("arm64", "aarch64"))

    @property
    def lanes(self) -> int:
        """float32 in a register. The portable path assumes 128 bits and leaves the rest to LLVM."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") and self.has("fma") else 4

    @property
    def accumulators(self) -> int:
        """How many registers an inner loop fills with sums: half of all."""
        return 16 if self.lanes == 16 or self.is_arm else 8

    @property
    def dots_bytes(self) -> bool:
        """Whether one instruction multiplies bytes and sums them into 32 bits."""
        if self.is_arm:  # LLVM lists no features on macOS, but each of Apple's names implies it
            return self.has("dotprod") or self.cpu.startswith("apple-m")
        return self.has({16: "avx512vnni", 8: "avxvnni"}.get(self.lanes, "none"))

    @property
    def path(self) -> str:
        """The name of the vector instructions in use."""
        if self.is_arm and self.dots_bytes:
            return "neon+sdot"
        name = {16: "avx512", 8: "avx2", 4: "portable"}[self.lanes]
        return f"{name}+vnni" if self.dots_bytes else name


@cache
def host() -> Target:
    """This processor, or the lesser one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name."""
    from numba.core.registry import cpu_target

    return Target(*cpu_target.target_context.codegen().magic_tuple())


def path_environments() -> dict[str, dict[str, str]]:
    """For each vector path that this processor can run, the environment that selects it.

    Numba reads that when it is imported.
    """
    present = get_host_cpu_features()
    baseline = "x86-64" if platform.machine().lower() in ("x86_64", "amd64") else "generic"
    return {
        path: {
            "NUMBA_CPU_NAME": "haswell" if features else baseline,
            "NUMBA_CPU_FEATURES": ",".join(f"+{x}" for x in features),
        }
        for path, features in _PATHS.items()
        if all(present.get(feature) for feature in features)
    }


def floats(target: Target, row: Array, *index: Index, lanes: int = 0) -> Value:
    """A register of float32, or that many lanes."""
    return widened(target, row.load(*index, lanes=lanes or target.lanes), row.kind)


def widened(target: Target, bits: Value, kind: str) -> Value:
    """The bits of numbers of that kind -> float32."""
    if kind in ("float32", "int8"):
        return bits.to(F32)
    if kind == "bfloat16":
        return (bits.to(I32, signed=False) << 16).view(F32)
    if kind == "fp8":  # its sign, exponent and mantissa, moved into a float16's
        bits = (bits.to(I16) << 7) & ~0x4000
    if target.has("f16c") or target.is_arm:
        return bits.view(F16).to(F32)
    return ((bits.to(I32) << 13) & ~0x70000000).view(F32) * 2.0**112


def narrowed(x: Value, kind: str) -> Value:
    """The bits of the nearest number of that kind, with ties to even."""
    if kind == "float32":
        return x
    exponent, mantissa = _SMALL_FLOATS[kind]
    bias = 2 ** (exponent - 1) - 1
    dropped = _MANTISSA - mantissa
    size = x.apply("fabs")
    if kind == "float16":
        size = size.min(2.0**16)  # which comes out as infinity
    bits = size.view(I32)
    rebias = _BIAS - bias << _MANTISSA
    result = (bits + (2 ** (dropped - 1) - 1 - rebias) + (bits >> dropped & 1)) >> dropped
    if rebias:  # adding a number whose last place is a denormal's makes the processor round
        anchor = size.like(2.0 ** (1 - bias + dropped))
        denormal = (size + anchor).view(I32) - anchor.view(I32)
        result = (size < 2.0 ** (1 - bias)).where(denormal, result)
    signed = result | (x.view(I32) >> 31) << exponent + mantissa
    return signed.to(ir.integer(1 + exponent + mantissa))


def beyond(numbers: Array, count: int, limit: float) -> Value:
    """Whether any of `count` numbers is NaN or beyond ±limit, by their bits less the sign."""
    element = ir.integer(8 * ir.size_of(numbers.kind))
    sizes = numbers.load(0, lanes=count, element=element) & 2 ** (element.width - 1) - 1
    return (sizes > limit_bits(FLOATS[numbers.kind], limit)).view(ir.integer(count)).differs(0)


def nearest(x: Value, low: float, high: float) -> Value:
    """The nearest integer within low and high, as int32."""
    return (x.max(low).min(high) + ROUNDER).view(I32) - ROUNDER_BITS


def byte_sums(target: Target) -> Value:
    """Empty running sums for `add_byte_products`."""
    lanes = target.lanes
    return ir.constant(0, I32, lanes) if target.dots_bytes else ir.constant(0, I16, 2 * lanes)


def add_byte_products(target: Target, sums: Value, codes: Value, digits: Value) -> Value:
    """In each 32-bit lane, multiply four codes by four signed bytes, and add them up.

    Without an instruction for it, the sums are two int16 to a lane, and can overflow.
    """
    lanes = target.lanes
    both = (codes.view(I8), digits.view(I8))
    if target.dots_bytes and target.is_arm:
        return ir.instruction("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, lanes, sums, *both)
    if target.dots_bytes:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return ir.instruction(name, I32, lanes, sums, codes, digits)
    if lanes > 4:
        return sums + pair_products(codes, digits)
    codes = codes.view(I16)
    digits = digits.view(I16)
    low, high = (digits << 8).shift_signed(8), digits.shift_signed(8)
    return sums + (codes & 255) * low + (codes >> 8) * high


def pair_products(codes: Value, digits: Value) -> Value:
    """On x86: in each 16-bit lane, multiply two codes by two signed bytes, and add them up."""
    name = "llvm.x86.avx512.pmaddubs.w.512" if codes.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return ir.instruction(name, I16, 2 * codes.lanes, codes.view(I8), digits.view(I8))


def scaled(x: Value, factor: Value) -> Value:
    """On x86: int16 times a factor / 2¹⁵, rounded. The factor is given twice, in an int32."""
    name = "llvm.x86.avx512.pmul.hr.sw.512" if x.lanes == 32 else "llvm.x86.avx2.pmul.hr.sw"
    return ir.instruction(name, I16, x.lanes, x, factor.broadcast(x.lanes // 2).view(I16))


def total_of_bytes(target: Target, sums: Value, times: int) -> Value:
    """Running sums, multiplied: an int32 for each 32-bit lane."""
    if target.dots_bytes:
        return sums * times
    if target.lanes > 4:
        name = "llvm.x86.avx512.pmaddw.d.512" if target.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return ir.instruction(name, I32, target.lanes, sums, sums.like(times))
    pairs = sums.view(I32)
    return ((pairs << 16).shift_signed(16) + pairs.shift_signed(16)) * times


def joined(vectors: Sequence[Value]) -> Value:
    """1, 2, 4 or 8 vectors, end to end."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return first.pick(range(2 * first.lanes), second)


def interleaved(a: Value, b: Value) -> Value:
    return a.pick([i + half for i in range(a.lanes) for half in (0, a.lanes)], b)


def reduce_each(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result combines all lanes of vectors[i]. Pairs share their shuffles."""
    count = len(vectors)
    run = vectors[0].lanes  # how many neighbouring lanes belong to one input
    vectors = vectors + vectors[-1:] * (2 ** (count - 1).bit_length() - count)
    while run > 1:
        if len(vectors) > 1:
            pairs, lanes = list(zip(vectors[::2], vectors[1::2], strict=True)), 2 * vectors[0].lanes
        else:
            pairs, lanes = [(vectors[0], vectors[0])], vectors[0].lanes
        run //= 2
        low = [lane for lane in range(lanes) if not lane & run]
        high = [lane + run for lane in low]
        vectors = [combine(a.pick(low, b), a.pick(high, b)) for a, b in pairs]
    return joined(vectors).pick(range(count))


def zeros(target: Target, count: int) -> list[Variable]:
    return [Variable(ir.constant(0.0, F32, target.lanes)) for _ in range(count)]


def totals(variables: list[Variable], combine: Callable[[Value, Value], Value] = add) -> Value:
    """A lane for each variable, of all its lanes."""
    return reduce_each([x.value for x in variables], combine)


def add_exp2(target: Target, total: Value, x: Value, where: Value, degree: int) -> Value:
    """total + 2ˣ in the lanes `where`. Degree 3 is right to 10⁻⁴, and 5 to float32's precision."""
    if x.lanes == target.lanes == 16:  # AVX-512 can split off a fraction, and scale by the rest
        unmasked = (x, ir.constant(-1, I16), ir.constant(4, I32))
        to_nearest = ir.constant(8, I32)
        fraction = ir.instruction(f"{_AVX512}reduce.ps.512", F32, 16, x, to_nearest, *unmasked)
        series = _polynomial(fraction, degree)
        power = ir.instruction(f"{_AVX512}scalef.ps.512", F32, 16, series, x - fraction, *unmasked)
        return where.where(total + power, total)
    x = x.max(_LEAST_POWER)
    rounded = x + (ROUNDER + _BIAS)
    series = _polynomial(x - (rounded - (ROUNDER + _BIAS)), degree)
    power = (rounded.view(I32) << _MANTISSA).view(F32)
    return ir.multiply_add(where.where(power, 0.0), series, total)


def exp2(target: Target, x: Value) -> Value:
    """2ˣ for x ≤ 0."""
    return add_exp2(target, x.like(0.0), x, x > _LEAST_POWER, 5)


def _polynomial(x: Value, degree: int) -> Value:
    first, *rest = _series(degree)
    return reduce(lambda so_far, term: ir.multiply_add(so_far, x, term), rest, x.like(first))


@cache
def _series(degree: int) -> list[float]:
    """A polynomial with the least relative error from 2ˣ between -½ and ½, highest power first."""
    x = np.cos(np.linspace(0, np.pi, 64)) / 2
    return np.polyfit(x, 2**x, degree, w=2**-x).tolist()

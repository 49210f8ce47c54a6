"""Operations on registers that the inner loops share. All that is processor-specific is here."""

import math
from collections.abc import Callable
from enum import IntEnum

from ffd_lab.kernels.cpu.ir import F16, F32, I8, I16, I32, Array, Value, constant, instruction
from ffd_lab.kernels.cpu.target import CONVERTS_FLOAT16, LANES, VNNI

# Adding this to a float32 rounds it to an integer, which lands in the sum's low bits.
ROUNDER = 1.5 * 2**23
FP8_GAIN = 256  # what `load_floats` leaves out of an FP8 number


class Format(IntEnum):
    """How the numbers in an array of bytes are stored."""

    float16 = 0
    bfloat16 = 1
    float32 = 2
    int8 = 3
    fp8 = 4
    none = 5


def zeros() -> Value:
    return constant(0.0, F32, LANES)


def load_floats(rows: Array, row: Value | int, channel: Value, stored: int) -> Value:
    """A register of float32 from rows [n, bytes]."""
    if stored == Format.float32:
        return rows.load(row, channel * 4, lanes=LANES, element=F32)
    if stored == Format.int8:
        return rows.load(row, channel, lanes=LANES).to(F32)
    if stored == Format.fp8:  # its sign, exponent and mantissa, moved into a float16's
        return _from_float16((rows.load(row, channel, lanes=LANES).to(I16) << 7) & ~0x4000)
    bits = rows.load(row, channel * 2, lanes=LANES, element=I16)
    return (bits.to(I32) << 16).view(F32) if stored == Format.bfloat16 else _from_float16(bits)


def _from_float16(bits: Value) -> Value:
    if CONVERTS_FLOAT16:
        return bits.view(F16).to(F32)
    return ((bits.to(I32) << 13) & ~0x70000000).view(F32) * 2.0**112


def byte_sums() -> Value:
    """Empty running sums for `add_byte_products`."""
    return constant(0, I32, LANES) if VNNI else constant(0, I16, 2 * LANES)


def add_byte_products(sums: Value, codes: Value, digits: Value) -> Value:
    """In each 32-bit lane, multiply four unsigned bytes by four signed ones, and add them up.

    Without VNNI the sums are two int16 to a lane, and must be emptied before they overflow.
    """
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return instruction(name, I32, LANES, sums, codes, digits)
    if LANES > 4:
        name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return sums + instruction(name, I16, 2 * LANES, codes.view(I8), digits.view(I8))
    codes, digits = codes.view(I16), digits.view(I16)
    return (
        sums + (codes & 255) * (digits << 8).shift_signed(8) + (codes >> 8) * digits.shift_signed(8)
    )


def total_of_bytes(sums: Value) -> Value:
    """Running sums -> float32, one for each 32-bit lane."""
    if VNNI:
        return sums.to(F32)
    pairs = sums.view(I32)
    return ((pairs << 16).shift_signed(16) + pairs.shift_signed(16)).to(F32)


def reduce_each(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane i of the result combines all lanes of vectors[i]. Pairs share their shuffles."""
    vectors = vectors + vectors[-1:] * (2 ** (len(vectors) - 1).bit_length() - len(vectors))
    run = LANES  # how many neighbouring lanes belong to one input
    while run > 1:
        if len(vectors) > 1:
            pairs, lanes = list(zip(vectors[::2], vectors[1::2], strict=True)), 2 * LANES
        else:
            pairs, lanes = [(vectors[0], vectors[0])], vectors[0].lanes
        run //= 2
        low = [lane for lane in range(lanes) if not lane & run]
        high = [lane + run for lane in low]
        vectors = [combine(a.pick(low, b), a.pick(high, b)) for a, b in pairs]
    return vectors[0] if len(vectors) == 1 else vectors[0].pick(range(2 * LANES), vectors[1])


def exp(x: Value) -> Value:
    """exp(x) for x ≤ 0, to float32 precision. Below -60 it is 0, as denormals are slow."""
    rounded = x.max(-60.0) * math.log2(math.e) + ROUNDER
    twos = rounded - ROUNDER
    # ln 2 in two parts, so that the first product is exact even without a fused multiply-add.
    rest = x - twos * 0.693359375 - twos * (math.log(2) - 0.693359375)
    series = x.like(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = series * rest + 1 / math.factorial(power)
    return (x > -60.0).where((series.view(I32) + (rounded.view(I32) << 23)).view(F32), 0.0)

"""Number formats in Triton, written with integer operations where a card or the interpreter
lacks the conversion. Where bfloat16 is lacking, its tensors arrive as int16."""

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any stored float -> float32."""
    if x.dtype == tl.int16:
        wide = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def to_stored(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 -> a stored float, rounded to nearest even."""
    if dtype == tl.int16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        stored = tl.where(x == x, rounded, 0x7FC0).to(tl.int16)
    else:
        stored = x.to(dtype)
    return stored


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """For |x| < 2²²: the sum has no bits left for a fraction."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def from_int8(x: tl.tensor) -> tl.tensor:
    """The lowest byte, signed -> float16. Converting is slow, so it goes in 1024's mantissa."""
    biased = x.to(tl.int16) & 0xFF ^ 0x6480
    return biased.to(tl.float16, bitcast=True) - (1024 + 128)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    return round_to_even(tl.minimum(tl.maximum(x, -127.0), 127.0)).to(tl.int8)


@triton.jit
def from_fp8(byte: tl.tensor) -> tl.tensor:
    """int8 holding e4m3 -> its value / 256 in float16, exactly."""
    return ((byte.to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True)


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """float32 -> int8 holding e4m3, saturating and rounded to nearest even."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    code = tl.where(size < 0.015625, round_to_even(size * 512).to(tl.int32), normal)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & -128)).to(tl.int8)


@triton.jit
def unpack(words: tl.tensor, first_bit: tl.constexpr, bits: tl.constexpr) -> tl.tuple:
    """The codes at `first_bit` of int16 words as float16, and the factor that makes them integers.

    Bits in a float16's mantissa are already a subnormal number, so a mask is the whole conversion.
    They are moved to bits 4 to 9, since tensor cores are reported to round relative to exponents.
    Two words share each 32-bit instruction.
    """
    span: tl.constexpr = 6 // bits * bits  # codes this close together share one shift
    shift: tl.constexpr = (first_bit + 2 * span - 4) // span * span - 2 * span
    even, odd = tl.split(
        tl.reshape(words.to(tl.uint16, bitcast=True), (words.shape[0], words.shape[1] // 2, 2))
    )
    both = even.to(tl.uint32) | (odd.to(tl.uint32) << 16)
    both = both >> shift if shift >= 0 else both << -shift
    both &= 0x10001 * ((2**bits - 1) << (first_bit - shift))
    codes = tl.reshape(tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)), words.shape)
    return codes.to(tl.float16, bitcast=True), 2.0 ** (24 - first_bit + shift)


@triton.jit
def halves(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 [n, 2m] with columns in equal pairs -> 16-bit pairs that add up to them.

    A tensor core computes 8 columns even for 4 query heads. The spare ones carry the rounding
    error, which gives float32 precision at no cost.
    """
    is_low = (tl.arange(0, x.shape[1]) % 2).to(tl.float32)[None, :]
    if dtype == tl.float32:
        parts = x - is_low * x
    else:
        parts = (x - is_low * x.to(dtype).to(tl.float32)).to(dtype)
    return parts


@triton.jit
def add_pairs(x: tl.tensor) -> tl.tensor:
    """[n, 2m] -> [n, m]: put together what `halves` took apart."""
    high, low = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return high + low


@triton.jit
def in_pairs(x: tl.tensor) -> tl.tensor:
    """[n, m] -> [n, 2m], each column twice."""
    return tl.reshape(tl.join(x, x), (x.shape[0], 2 * x.shape[1]))


@triton.jit
def lowest_bit(x: tl.tensor) -> tl.tensor:
    """The place of the lowest set bit of int32, read from that bit's exponent as a float."""
    return ((x & -x).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127

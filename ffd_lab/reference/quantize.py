"""Store: split each key into a few-bit code and an 8-bit residual, a page at a time."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from ffd_lab.config import Config

FP8_MAX = 448
INT8_UNITS = 254  # per step, so that ±127 spans the half step on each side of a level
RESIDUAL_DTYPES = {"fp8": np.dtype(ml_dtypes.float8_e4m3fn), "int8": np.dtype(np.int8)}
RESIDUAL_DTYPES["whole"] = np.dtype(np.int8)


class Pages(NamedTuple):
    """Sealed pages of keys, one code to a byte. The cache holds the same numbers packed."""

    codes: np.ndarray  # uint8 [..., pages, page_size, D]
    center: np.ndarray  # float16 [..., pages, 1, D]
    step: np.ndarray  # float16 [..., pages, 1, D]
    residual: np.ndarray | None  # FP8 or int8 [..., pages, page_size, D]

    def of_head(self, head: int) -> "Pages":
        """Index the first of the leading axes."""
        return Pages._make(None if x is None else x[head] for x in self)


def middle_code(bits: int) -> float:
    """The code that would stand for the center: 1.5 for the codes 0, 1, 2 and 3."""
    return (2**bits - 1) / 2


def page_statistics(k: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Center and step of each channel: k [..., page_size, D] -> 2 × float16 [..., 1, D]."""
    low, high = k.min(axis=-2, keepdims=True), k.max(axis=-2, keepdims=True)
    if config.quantizer == "centered":
        center = ((high + low) / 2).astype(np.float16)
        steps = 2**config.bits / 2  # the extremes lie half a step beyond the outer levels
    else:
        center = np.zeros(low.shape, np.float16)
        steps = middle_code(config.bits)  # the extremes lie on the outer levels
    # Measured from the stored center and rounded up, the step covers every key of the page.
    step = np.maximum(high - center, center - low) / steps
    stored = step.astype(np.float16)
    return center, (stored.view(np.uint16) + (stored < step)).view(np.float16)


def encode(k: np.ndarray, center: np.ndarray, step: np.ndarray, bits: int) -> np.ndarray:
    """The nearest level of each key: k [..., page_size, D] -> uint8 [..., page_size, D]."""
    level = (k - center) / _divisor(step) + middle_code(bits)
    return np.rint(level).clip(0, 2**bits - 1).astype(np.uint8)


def encode_residual(error: np.ndarray, step: np.ndarray, config: Config) -> np.ndarray | None:
    """What the codes miss, in 8 bits: error [..., page_size, D] -> FP8, int8 or None.

    For "whole", `error` is all of the key but its center.
    """
    if config.residual == "fp8":
        return error.clip(-FP8_MAX, FP8_MAX).astype(RESIDUAL_DTYPES["fp8"])
    if config.residual == "none":
        return None
    return np.rint(error / _divisor(step) * units_per_step(config)).clip(-127, 127).astype(np.int8)


def units_per_step(config: Config) -> float:
    """Of an int8 residual. One that holds the whole key must span all the steps."""
    return INT8_UNITS / 2**config.bits if config.residual == "whole" else INT8_UNITS


def seal(k: np.ndarray, config: Config) -> Pages:
    """Quantize whole pages of keys, k [..., pages * page_size, D]."""
    *heads, tokens, channels = k.shape
    k = k.astype(np.float32).reshape(*heads, tokens // config.page_size, config.page_size, channels)
    center, step = page_statistics(k, config)
    # Widened once: NumPy is slow in float16.
    stored_center, stored_step = center.astype(np.float32), step.astype(np.float32)
    codes = encode(k, stored_center, stored_step, config.bits)
    error = k - stored_center
    if config.residual != "whole":
        error -= stored_step * (codes - np.float32(middle_code(config.bits)))
    return Pages(codes, center, step, encode_residual(error, stored_step, config))


def coarse_keys(pages: Pages, config: Config) -> np.ndarray:
    """The keys as the scan sees them: float64 [..., pages * page_size, D]."""
    return _join(pages.center + pages.step * (pages.codes - middle_code(config.bits)))


def residual_keys(pages: Pages, config: Config) -> np.ndarray:
    """What refining adds to the coarse keys: float64 [..., pages * page_size, D]."""
    if pages.residual is None:
        return _join(np.zeros(pages.codes.shape))
    if config.residual == "fp8":
        return _join(pages.residual.astype(np.float64))
    rest = pages.residual * (pages.step.astype(np.float64) / units_per_step(config))
    if config.residual == "whole":
        rest -= pages.step * (pages.codes - middle_code(config.bits))
    return _join(rest)


def encode_values(v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """v [..., D] -> int8 [..., D], and the bfloat16 [..., 1] by which to multiply each token."""
    v = v.astype(np.float32)
    # bfloat16 has float32's range. Its rounding moves the largest number by less than half a unit.
    unit = (np.abs(v).max(axis=-1, keepdims=True) / 127).astype(ml_dtypes.bfloat16)
    return np.rint(v / _divisor(unit.astype(np.float32))).clip(-127, 127).astype(np.int8), unit


def stored_values(v: np.ndarray, config: Config) -> np.ndarray:
    """The values as a step reads them: v [..., D] -> float64 [..., D]."""
    if config.value_bits == 16:
        return np.asarray(v, np.float64)
    rounded, unit = encode_values(v)
    return rounded * unit.astype(np.float64)


def _divisor(step: np.ndarray) -> np.ndarray:
    return np.where(step > 0, step, 1)  # a constant channel has step 0 and nothing to encode


def _join(paged: np.ndarray) -> np.ndarray:
    *heads, pages, page_size, channels = paged.shape
    return paged.reshape(*heads, pages * page_size, channels)

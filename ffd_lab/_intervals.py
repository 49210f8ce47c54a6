"""95% intervals by the jackknife: leave out each text or step in turn, and see what moves.

For a mean this is Student's t interval, which stays honest with as few as three texts.
"""

import numpy as np
from scipy.special import stdtrit


def jackknife(whole: float, left_out: np.ndarray, *, log: bool = False) -> tuple[float, float]:
    """Low and high, from a figure and its n values with one unit left out. NaN if any of them is.

    With `log` it works on the logarithm, so that a figure which cannot be negative stays so.
    """
    n = len(left_out)
    if n < 2 or not np.isfinite([whole, *left_out]).all():
        return np.nan, np.nan
    if log and min(whole, left_out.min()) > 0:
        low, high = np.exp(jackknife(np.log(whole), np.log(left_out)))
        return low, high
    reach = stdtrit(n - 1, 0.975) * np.sqrt((n - 1) * left_out.var())
    return max(whole - reach, 0 if log else -np.inf), whole + reach


def within(whole: float, left_out: np.ndarray, least: float) -> tuple[float, float]:
    """For a mean of scores from `least` to 1, which may well all be equal.

    Student's interval would then be a point, which n samples cannot show. So it is how far the
    mean could be moved by a share of samples too small to have been met.
    """
    if len(left_out) and np.ptp(left_out) < 1e-12:
        unseen = 1 - 0.05 ** (1 / len(left_out))
        return whole - unseen * (whole - least), whole + unseen * (1 - whole)
    low, high = np.clip(jackknife(whole, left_out), least, 1)
    return low, high


def means(samples: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean, and the mean without each sample."""
    return samples.mean(), (samples.sum() - samples) / max(1, len(samples) - 1)

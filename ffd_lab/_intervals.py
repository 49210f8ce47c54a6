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


def of_mean(samples: np.ndarray, *, log: bool = False) -> tuple[float, float]:
    others = max(1, len(samples) - 1)
    return jackknife(samples.mean(), (samples.sum() - samples) / others, log=log)

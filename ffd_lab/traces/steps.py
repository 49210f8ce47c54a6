"""Which tokens of a text are its decode steps."""

from collections.abc import Sequence

import numpy as np

from ffd_lab._checks import check_integer, check_integers
from ffd_lab.config import Config


def step_positions(
    length: int, steps: int | Sequence[int], spread: bool, lengths: Sequence[int] | None
) -> list[int]:
    """For the arguments of `hf.capture`, on a text of `length` tokens."""
    if np.ndim(steps):
        if spread or lengths is not None:
            raise ValueError("spread and lengths take a number of steps, and not their positions")
        return sorted(set(check_integers("steps", steps, 0, length - 1)))
    count = check_integer("steps", steps, low=1)
    found: set[int] = set()
    for end in [length] if lengths is None else check_integers("lengths", lengths, 1, length):
        if spread and not count <= Config.page_size <= end:
            raise ValueError(
                f"spread takes at most {Config.page_size} steps and a text of at least "
                f"{Config.page_size} tokens, got {count} steps and {end} tokens"
            )
        found.update(with_even_tails([end] * count) if spread else range(end)[-count:])
    return sorted(found)


def with_even_tails(lengths: Sequence[int]) -> list[int]:
    """For each length a position less than a page before it, such that their tails cover a page."""
    page = Config.page_size
    tails = [(2 * i + 1) * page // (2 * len(lengths)) for i in range(len(lengths))]
    return [
        length - (length - tail) % page - 1 for length, tail in zip(lengths, tails, strict=True)
    ]

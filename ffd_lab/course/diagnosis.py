"""Is a result right, and if not, what is wrong with it?"""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ffd_lab.course.memory import Cache, Mistake, Stored

_SHOWN = 8  # numbers of an array
_LIBRARIES = re.compile(r"[/\\](numpy|triton|ffd_lab)[/\\]")
_ADVICE = {  # by words in an error's message
    "zero-size array": "An empty array has no maximum: skip a page that has no tokens.",
    "broadcast": "Two shapes do not fit: look at the axes, and at where a [:, None] is needed.",
    "mismatch in its core dimension": "Two shapes do not fit: is an axis or a .T wrong?",
    "name 'D'": "D differs from case to case. Take it from the shape of q.",
    "name 'G'": "G is len(q).",
    "'int' object is not iterable": "In Triton, q[i] loads nothing. Use tl.load(q + i).",
    "tensor of rank 0": "An argument is only an address. Load it with tl.load.",
    "truth value of an array": "An `if` needs one value: use .any(), or np.maximum for max.",
}


def agree(found: Any, expected: Any, tolerance: float) -> bool:
    """Whether shapes and numbers match. A tuple has several results, and `...` matches anything."""
    if expected is Ellipsis:
        return True
    if isinstance(expected, tuple):
        pairs = zip(found, expected, strict=True) if _has_parts(found, expected) else None
        return pairs is not None and all(agree(*pair, tolerance) for pair in pairs)
    numbers = _numbers(found)
    if numbers is None or numbers.shape != np.shape(expected):
        return False
    return bool(np.allclose(numbers, expected, tolerance, tolerance))


def error_of(found: Any, expected: Any) -> float | None:
    """The first result's distance from the right one, relative to that one's length."""
    if isinstance(expected, tuple):
        return error_of(found[0], expected[0]) if _has_parts(found, expected) else None
    numbers = _numbers(found)
    if numbers is None or numbers.shape != np.shape(expected):
        return None
    counts = numbers != expected  # which leaves out a -inf that is right
    distance = np.linalg.norm((numbers - expected)[counts])
    length = np.linalg.norm(np.nan_to_num(1.0 * expected, neginf=0))
    return float(distance / (length or 1)) if np.isfinite(distance) else None


def diagnose(
    found: Any,
    expected: Any,
    names: Sequence[str],
    mistakes: Mapping[str, Any],
    hint: str,
    tolerance: float,
) -> str:
    """The words of the likely mistake that gives `found`, or else how it differs, and `hint`."""
    for words, result in mistakes.items():
        if agree(found, result, tolerance):
            return words
    if not isinstance(expected, tuple):
        found, expected = (found,), (expected,)
    if not _has_parts(found, expected):
        return f"It should return {len(expected)} things: {', '.join(names)}."
    first = next(i for i, x in enumerate(expected) if not agree(found[i], x, tolerance))
    name = names[first] if len(names) == len(expected) else "result"
    return f"{_difference(name, found[first], np.asarray(expected[first]), tolerance)} {hint}"


def describe_error(error: BaseException, hint: str = "") -> str:
    """An exception that an answer raised, with the learner's own line."""
    while error.__cause__:  # Triton wraps them
        error = error.__cause__
    if isinstance(error, Mistake):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [x.line for x in frames if x.line and not _LIBRARIES.search(x.filename)]
    place = f" at `{lines[-1]}`" if lines else ""
    message = str(error).partition("\n")[0].rstrip(". ")
    advice = next((words for sign, words in _ADVICE.items() if sign in message), "")
    raised = f"It raised {type(error).__name__}{place}: {message[:200]}."
    return " ".join(filter(None, [raised, advice, hint]))


def brief(x: Any) -> str:
    """A value in a few characters."""
    if isinstance(x, tuple | list):
        return f"({', '.join(map(brief, x))})"
    if isinstance(x, Cache):
        return "cache"
    if isinstance(x, np.ndarray) and x.size > _SHOWN:
        return f"array{list(x.shape)}"
    if isinstance(x, float | np.floating):
        return f"{x:.4g}"
    if isinstance(x, np.ndarray | np.generic):
        return " ".join(np.array2string(np.asarray(x), precision=3, separator=", ").split())
    return repr(x)


def _difference(name: str, found: Any, expected: np.ndarray, tolerance: float) -> str:
    numbers = _numbers(found)
    if isinstance(found, Stored):
        return f"It returns {found.name} itself, which has not been loaded. Load it by indexing."
    if numbers is None:
        return f"Its {name} should be {_shape(expected)}, not {type(found).__name__}."
    if numbers.shape != expected.shape:
        turned = numbers.ndim > 1 and numbers.shape[::-1] == expected.shape
        cause = "The axes are swapped." if turned else "Look at the axis that it works along."
        return f"For its {name} it gives {_shape(numbers)}, not {_shape(expected)}. {cause}"
    wrong = ~np.isclose(numbers, expected, tolerance, tolerance)
    if not np.isfinite(numbers[wrong]).all():
        return f"There is NaN or infinity in its {name}, from an overflow or from 0 / 0."
    yours = np.asarray(found)
    if expected.size <= _SHOWN:
        return f"For its {name} it gives {brief(yours)}, not {brief(expected)}."
    at = tuple(np.argwhere(wrong)[0].tolist())
    return (
        f"{wrong.sum()} of the {wrong.size} numbers in its {name} are wrong. At index "
        f"{', '.join(map(str, at))} it has {brief(yours[at])}, not {brief(expected[at])}."
    )


def _shape(x: np.ndarray) -> str:
    return f"an array {list(x.shape)}" if x.ndim else "a single number"


def _has_parts(found: Any, expected: tuple) -> bool:
    return isinstance(found, tuple | list) and len(found) == len(expected)


def _numbers(x: Any) -> np.ndarray | None:
    try:
        array = np.asarray(x)
    except (ValueError, Mistake):  # ragged, or never loaded
        return None
    return array.astype(np.float64) if array.dtype.kind in "biuf" else None

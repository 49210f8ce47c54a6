"""Checks of settings, packages and memory. One of a setting returns it in plain Python form."""

import math
import platform
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_WORTH_CHECKING = 1 << 24  # bytes. Asking the system takes longer than small work does.


class MissingDependencyError(ImportError, ValueError):
    """What was asked for needs a package that is not installed."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows these lines in place of the traceback."""
        return [str(self)]


def require(purpose: str, extra: str, *packages: str) -> None:
    """Name the missing `packages` and the command that installs them."""
    missing = [name for name in packages if find_spec(name) is None]
    if not missing:
        return
    advice = f'Run: pip install "ffd-lab[{extra}]".'
    elsewhere = (
        "This works on Linux, in Windows' WSL and on Colab. The NumPy puzzles work anywhere."
    )
    if "triton" in missing and sys.platform != "linux":
        advice = f"Triton cannot be installed on this system. {elsewhere}"
    elif "torch" in missing and (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        advice = f"torch cannot be installed on an Intel Mac. {elsewhere}"
    elif "torch" in missing and Path(sys.prefix, "ffd_lab.stamp").exists():  # of lab.py
        advice += " Or run python lab.py, without --light."
    raise MissingDependencyError(f"{purpose} needs {' and '.join(missing)}. {advice}")


def first_line(error: Exception) -> str:
    """Another library's error, short enough to stand in a message of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """A warning that points at the user's own line, however deep in the package it arises."""
    package = str(Path(__file__).parent)
    frame = sys._getframe(1)
    level = 2
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def check_choice(name: str, value: Any, choices: Sequence[T]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices[choices.index(value)]


def check_integer(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be an integer, got {value!r}")
    if not low <= int(value) <= high:
        expected = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return int(value)


def check_integers(
    name: str, values: Any, low: float, high: float = math.inf, count: int | None = None
) -> list[int]:
    """A list, array or tensor of integers: `count` of them, or else at least one."""
    items = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(items, Sequence) or isinstance(items, str | bytes):
        raise ValueError(f"{name} must be a list of integers, got {type(values).__name__}")
    if not items or len(items) != (count or len(items)):
        raise ValueError(f"{name} must hold {count or 'some'} integers, got {len(items)}")
    return [check_integer(f"{name}[{i}]", item, low, high) for i, item in enumerate(items)]


def check_memory(what: str, nbytes: float) -> None:
    """Refuse what cannot fit, rather than have the system kill the process halfway."""
    if nbytes > _WORTH_CHECKING and nbytes > (available := _free_bytes()):
        raise ValueError(
            f"{what} needs {nbytes / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is free"
        )


def memory_is_short() -> bool:
    """Whether to do without what is kept only to save time."""
    return _free_bytes() < 3e9


def _free_bytes() -> float:
    """What the machine has, within the limits of this process and of its container or job."""
    import psutil

    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        used = (process := psutil.Process()).memory_info()
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
            free.append(limit - used.vms)
        with suppress(OSError):
            group = Path(Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip())
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # no file, or "max"
                    free.append(
                        int(Path(f"/sys/fs/cgroup{folder}/memory.max").read_text()) - used.rss
                    )
    return max(0, min(free))


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, Real)):
        raise ValueError(f"{name} must be a number, got {value!r}")
    if not low <= float(value) <= high:  # false for NaN too
        expected = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {expected}, got {value}")
    return float(value)


def check_delta(delta: Any) -> float:
    return check_number("delta", delta, 0)


def check_deltas(delta: Any, heads: int, name: str = "delta") -> float | tuple[float, ...]:
    """One δ for all query heads, or one for each."""
    items = delta.tolist() if hasattr(delta, "tolist") else delta
    if not isinstance(items, list | tuple):
        return check_number(name, items, 0)
    if len(items) != heads:
        raise ValueError(
            f"{name} must be one number, or one for each of Hq={heads}, got {len(items)}"
        )
    return tuple(check_number(name, item, 0) for item in items)


def check_scale(scale: Any, head_dim: int) -> float:
    """The factor on q·k, by default 1 / sqrt(D). The bounds keep scores within float32."""
    return head_dim**-0.5 if scale is None else check_number("scale", scale, 1e-9, 1e6)

"""A NumPy array that grows along its first axis, in place where the system can do that."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

_HUGE_PAGE = 2 << 20


class GrowingArray:
    """`array` lies in mapped memory: aligned, zeroed, and costing nothing until it is written.

    Linux enlarges a mapping without copying it, so a long cache never exists twice.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: Any) -> None:
        self.array = np.empty((0, *row_shape), dtype)
        self._memory = _map(1)

    def grow(self, rows: int) -> None:
        old_shape, dtype = self.array.shape, self.array.dtype
        shape = (max(rows, old_shape[0]), *old_shape[1:])
        size = max(1, math.prod(shape) * dtype.itemsize)
        if size > _HUGE_PAGE:  # Linux aligns a mapping of whole huge pages
            size += -size % _HUGE_PAGE
        del self.array  # a mapping cannot move while an array points into it
        try:
            self._enlarge(size)
        except BaseException:
            shape = old_shape
            raise
        finally:
            self.array = np.frombuffer(self._memory, dtype, math.prod(shape)).reshape(shape)

    def gathered(self, columns: list[int], rows: int) -> "GrowingArray":
        """A new array of as many rows, whose first `rows` are array[:rows, columns]."""
        new = GrowingArray((len(columns), *self.array.shape[2:]), self.array.dtype)
        new.grow(len(self.array))
        for i, column in enumerate(columns):
            new.array[:rows, i] = self.array[:rows, column]
        return new

    def _enlarge(self, size: int) -> None:
        try:
            self._memory.resize(size)
        except (BufferError, OSError, OverflowError, SystemError, AttributeError):
            larger = _map(size)  # someone holds a view, or the system cannot resize
            larger.write(self._memory)
            self._memory = larger
        with suppress(AttributeError, OSError):  # huge pages spare scattered reads TLB misses
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def __getstate__(self) -> np.ndarray:
        return self.array

    def __setstate__(self, array: np.ndarray) -> None:
        GrowingArray.__init__(self, array.shape[1:], array.dtype)
        self.grow(len(array))
        self.array[:] = array


def _map(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            return mmap.mmap(-1, size)
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"the cache needs {size / 1e9:,.1f} GB for one array") from error

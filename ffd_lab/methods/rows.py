"""An array that gains a few rows at every step, without being copied at every step."""

import numpy as np


class Rows:
    def __init__(self, first: np.ndarray) -> None:
        self._room, self.count = np.asarray(first), len(first)
        self._is_own = False  # the first rows may be a view of someone else's array

    def append(self, new: np.ndarray) -> None:
        count = self.count + len(new)
        if count > len(self._room) or not self._is_own:
            shape = (count + count // 64 + 1, *self._room.shape[1:])
            room = np.empty(shape, np.promote_types(self._room.dtype, new.dtype))
            room[: self.count] = self._room[: self.count]
            self._room, self._is_own = room, True
        self._room[self.count : count], self.count = new, count

    def crop(self, count: int) -> None:
        self.count = min(self.count, count)

    def first(self, count: int) -> np.ndarray:
        """A read-only view."""
        view = self._room[:count]
        view.flags.writeable = False
        return view

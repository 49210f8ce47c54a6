"""TidalDecode. docs/methods.md gives its source, and where this departs from it."""

from dataclasses import dataclass

import numpy as np

from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods.base import Head, Method, Scan
from ffd_lab.methods.blocks import top, union, weights_of


@dataclass(frozen=True)
class TidalDecode(Method):
    """Layer `first` attends densely and chooses the best tokens for the layers after it.

    Layer `again` does so once more, and those before `first` are dense. With `shared`, a group has
    one budget in place of one for each head.
    """

    budget: float = 0.1
    first: int = 2
    again: int = 13
    shared: bool = False
    sink_tokens: int = 0
    recent_tokens: int = 0

    name, stateful, _forgets_each_step = "tidal", True, True
    values = (0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
    gqa = "the union of each head's tokens; with shared, attention is summed"

    def __post_init__(self) -> None:
        check_number("budget", self.budget, 0, 1)
        check_choice("shared", self.shared, (False, True))
        for name in ("first", "again", "sink_tokens", "recent_tokens"):
            check_integer(name, getattr(self, name), low=0)

    def scan(self, head: Head) -> Scan:
        """Its notes are the tokens to attend, or None for all."""
        tokens, (layer, chosen) = len(head.k), head.state.get(head.index, (np.inf, ()))
        # If a trace lacks a layer that chooses, the next one that it has takes its place.
        is_due = layer < self.again <= head.layer or layer >= head.layer or len(chosen) != tokens
        if head.layer >= self.first and not is_due:
            return Scan(chosen, 4 * int(chosen.sum()), notes=chosen)  # their positions
        if head.layer >= self.first:
            rows = [weights_of(head.exact).sum(axis=0)] if self.shared else head.exact
            ends = {"first": self.sink_tokens, "last": self.recent_tokens}
            chosen = union(np.array([top(row, self.budget, **ends) for row in rows]))
            head.state[head.index] = head.layer, chosen
        return Scan(head.exact, 2 * head.k.size)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return np.ones(len(head.k), bool) if scan.notes is None else scan.notes

    def keys_read(self, head: Head, scan: Scan) -> bool:
        return scan.notes is None

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        return 4 * head.k.size

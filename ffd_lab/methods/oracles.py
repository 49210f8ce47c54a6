"""Rules that know the exact scores and pay nothing for them. They are yardsticks, not methods."""

from dataclasses import dataclass

import numpy as np

from ffd_lab._checks import check_delta, check_number
from ffd_lab.methods.base import Head, Method, Scan
from ffd_lab.methods.blocks import mass_above, top, union, weights_of


@dataclass(frozen=True)
class OracleTopK(Method):
    """The `budget` of tokens with the most attention."""

    budget: float = 0.1

    name, shared_scan = "oracle-top-k", True
    gqa = "attention is summed over the group"

    def __post_init__(self) -> None:
        check_number("budget", self.budget, 0, 1)

    def scan(self, head: Head) -> Scan:
        return Scan(head.exact, nbytes=0, notes=weights_of(head.exact).sum(axis=0))

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return top(scan.notes, self.budget)


@dataclass(frozen=True)
class OracleTopP(Method):
    """The fewest tokens that hold mass `p`."""

    p: float = 0.95

    name, shared_scan = "oracle-top-p", True
    gqa = "the union of each head's tokens"

    def __post_init__(self) -> None:
        check_number("p", self.p, 1e-9, 1)

    def scan(self, head: Head) -> Scan:
        return Scan(head.exact, nbytes=0, notes=mass_above(head.exact))

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return union(self.select_by_head(head, scan))

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray:
        return scan.notes < self.p


@dataclass(frozen=True)
class OracleTopDelta(Method):
    """The tokens within `delta` nats of the best."""

    delta: float = 5.0

    name, shared_scan = "oracle-top-delta", True
    gqa = "the union of each head's tokens"

    def __post_init__(self) -> None:
        check_delta(self.delta)

    def scan(self, head: Head) -> Scan:
        best = head.exact.max(axis=-1)
        return Scan(head.exact, 0, pseudo_max=best, notes=best[:, None] - head.exact)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return union(self.select_by_head(head, scan))

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray:
        return scan.notes <= self.delta

"""Rules as a user writes them. Tests run this as a script, so that its classes travel by value."""

from dataclasses import dataclass

import numpy as np

from ffd_lab.methods import Method, Scan, register, top, weights_of


@register
@dataclass
class MeanKey(Method):
    budget: float = 0.2
    block_size: int = 8

    gqa = "the best score of any head"

    def scan(self, head):
        means = head.blocks(self.block_size).mean(axis=1)
        return Scan(head.q @ means.T, nbytes=2 * means.size, block_size=self.block_size)

    def select(self, head, scan):
        return top(scan.scores.max(axis=0), self.budget, first=1, last=1)


@dataclass
class Rotating(Method):
    """Each call keeps other tokens, by a count of all calls so far, so the order shows."""

    period: int = 3

    stateful = True
    values = (2, 3)

    def scan(self, head):
        head.state["calls"] = head.state.get("calls", 0) + 1
        return Scan(np.zeros(len(head.k)), nbytes=head.state["calls"])

    def select(self, head, scan):
        return np.arange(len(head.k)) % (self.period + head.state["calls"] % 5) == 0


@dataclass
class Sticky(Method):
    """Keeps the tokens with the highest running mean of their attention, in any layer."""

    budget: float = 0.3

    stateful = True

    def scan(self, head):
        now, before = weights_of(head.exact).sum(axis=0), head.state.get("mean", np.zeros(0))
        head.state["mean"] = 0.2 * now + np.pad(0.8 * before, (0, len(now) - len(before)))
        return Scan(head.state["mean"], nbytes=2 * head.k.size)

    def select(self, head, scan):
        return top(scan.scores[0], self.budget, last=2)

"""Rules as a user writes them. Tests run this as a script, so that its classes travel by value."""

from dataclasses import dataclass

from ffd_lab.methods import Method, Scan, register, top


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

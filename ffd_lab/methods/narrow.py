"""FFD with a scan that reads only some channels. It exists in NumPy only: no kernel has it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ffd_lab import reference
from ffd_lab._checks import check_number
from ffd_lab.config import Config
from ffd_lab.methods.base import Head
from ffd_lab.methods.blocks import count_of
from ffd_lab.methods.ffd import storage, stored_keys
from ffd_lab.methods.presets import Preset
from ffd_lab.reference.reads import Bits

_RANGE_IN_SIGMAS = 5  # of 128 normal numbers


@dataclass(frozen=True)
class Narrow(Preset):
    """`lean`, scanning in each page only the `channels` (a share of D) where q·step is largest.

    The others count at their center. A token is judged by that score plus one standard deviation
    of what was left out. Codes are taken to be stored twice: by channel for the scan, and by token
    for refining.
    """

    preset: str = "lean"
    channels: float = 0.25

    name, shared_scan = "narrow", True
    gqa = "channels by the sum of (q·step)², and a token that any head wants is kept for all"

    def __post_init__(self) -> None:
        check_number("channels", self.channels, 0, 1)
        if self.config.pseudo_max == "scan":
            raise ValueError("narrow needs a pseudo_max from refined scores, got 'scan'")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"channels": self.channels}

    def variant(self) -> dict[str, Any]:
        changed = self.channels != Narrow.channels
        return super().variant() | ({"channels": self.channels} if changed else {})

    def _scores(self, head: Head) -> tuple[reference.Scores, np.ndarray]:
        config, (heads, dim), stored = self.config, head.q.shape, storage(self.config)
        keys = head.summary(stored_keys, config.page_size, stored)
        center, step = head.summary(_statistics, config.page_size, stored).swapaxes(0, 1)
        variance = (head.q * step * 2**config.bits / _RANGE_IN_SIGMAS) ** 2  # [pages, G, D]
        rank = np.argsort(-variance.sum(axis=1, keepdims=True), kind="stable").argsort()
        read = rank < count_of(self.channels, dim)
        partial = (head.q * read) @ keys[:, 0].mT + (head.q * ~read) @ center.mT
        margin = np.sqrt(variance.sum(axis=-1, where=~read, keepdims=True))
        scan, refined, judged_by = (
            x.swapaxes(0, 1).reshape(heads, len(keys) * config.page_size)
            for x in (partial, (head.q @ keys.mT).sum(axis=1), partial + margin)
        )
        return reference.Scores(scan, refined, head.exact[:, scan.shape[1] :]), judged_by

    def _bits(self, head_dim: int) -> Bits:
        (scan, refine), codes = super()._bits(head_dim), self.config.bits
        unread = 1 - count_of(self.channels, head_dim) / head_dim
        return Bits(scan - codes * unread, refine + codes)

    def _replace(self, changes: dict[str, Any]) -> Self:
        others = {name: x for name, x in changes.items() if name != "channels"}
        return replace(super()._replace(others), channels=changes.get("channels", self.channels))


def _statistics(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Center and step: [pages, page_size, D] -> [pages, 2, 1, D]."""
    return np.stack(reference.page_statistics(k.astype(np.float32), config), 1, dtype=np.float64)

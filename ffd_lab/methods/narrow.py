"""FFD with a scan that chooses its channels page by page. `fast` chooses them once for a step."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ffd_lab import reference
from ffd_lab._checks import check_number
from ffd_lab.config import Config
from ffd_lab.methods.base import Head, Scan
from ffd_lab.methods.blocks import count_of
from ffd_lab.methods.presets import Preset
from ffd_lab.methods.stored import split_keys, storage
from ffd_lab.reference.reads import Bits, stored_bytes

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
        if self.config.residual == "whole":
            raise ValueError("narrow takes no residual='whole': use fast, with its scan_channels")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"channels": self.channels}

    def variant(self) -> dict[str, Any]:
        changed = self.channels != Narrow.channels
        return super().variant() | ({"channels": self.channels} if changed else {})

    def _scores(self, head: Head) -> tuple[np.ndarray, np.ndarray]:
        config, (heads, dim), stored = self.config, head.q.shape, storage(self.config)
        keys = head.summary(split_keys, config.page_size, stored)
        center, step = head.summary(_statistics, config.page_size, stored).swapaxes(0, 1)
        variance = (head.q * step * 2**config.bits / _RANGE_IN_SIGMAS) ** 2  # [pages, G, D]
        rank = np.argsort(-variance.sum(axis=1, keepdims=True), kind="stable").argsort()
        read = rank < count_of(self.channels, dim)
        partial = (head.q * read) @ keys[:, 0].mT + (head.q * ~read) @ center.mT
        margin = np.sqrt(variance.sum(axis=-1, where=~read, keepdims=True))
        shape = heads, len(keys) * config.page_size
        return partial.swapaxes(0, 1).reshape(shape), (partial + margin).swapaxes(0, 1).reshape(
            shape
        )

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        (tokens, dim), config = head.k.shape, self.config
        second_copy = (tokens - tokens % config.page_size) * dim * config.bits / 8
        return stored_bytes(tokens, dim, config) + second_copy

    def _bits(self, head_dim: int) -> Bits:
        (scan, refine, value), codes = super()._bits(head_dim), self.config.bits
        unread = 1 - count_of(self.channels, head_dim) / head_dim
        return Bits(scan - codes * unread, refine + codes, value)

    def _replace(self, changes: dict[str, Any]) -> Self:
        others = {name: x for name, x in changes.items() if name != "channels"}
        return replace(super()._replace(others), channels=changes.get("channels", self.channels))


def _statistics(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Center and step: [pages, page_size, D] -> [pages, 2, 1, D]."""
    return np.stack(reference.page_statistics(k.astype(np.float32), config), 1, dtype=np.float64)

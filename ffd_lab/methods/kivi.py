"""KIVI, which skips nothing. docs/methods.md gives its source, and where this departs from it."""

from dataclasses import dataclass

import numpy as np

from ffd_lab._checks import check_integer
from ffd_lab.methods.base import Attended, Head, Method, Scan
from ffd_lab.methods.blocks import attend_blocks, rounded


@dataclass(frozen=True)
class KIVI(Method):
    """Reads every token in `bits` bits: keys rounded by channel, and values by token.

    Each `group_size` numbers share a scale and a zero. The newest `window` values stay in 16 bits,
    as do the keys that do not yet fill a window, and the first `sink_tokens` of both.
    """

    bits: int = 2
    group_size: int = 32
    window: int = 128
    sink_tokens: int = 0

    name, values = "kivi", (2, 3, 4, 5, 6, 8)
    gqa = "all heads read all tokens"

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 1, 16)
        check_integer("sink_tokens", self.sink_tokens, low=0)
        check_integer("group_size", self.group_size, low=1)
        if check_integer("window", self.window, low=1) % self.group_size:
            raise ValueError(f"window must be a multiple of group_size, got {self.window}")

    def scan(self, head: Head) -> Scan:
        (tokens, dim), size = head.k.shape, self.group_size
        stop = tokens - tokens % self.window
        keys = head.summary(_keys, size, self.bits).reshape(-1, dim)[:stop]
        scores, sink = np.hstack([head.q @ keys.T, head.q @ head.k[stop:].T]), self._sink(stop)
        scores[:, :sink] = head.q @ head.k[:sink].T
        nbytes = dim * (stop * (self.bits / 8 + 4 / size) + 2 * (tokens - stop + sink))
        return Scan(scores, nbytes)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return np.ones(len(head.k), bool)

    def nbytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        tokens, dim = head.k.shape
        stop, groups = max(0, tokens - self.window), -(-dim // self.group_size)
        exact = tokens - stop + self._sink(stop)
        return scan.nbytes + stop * (dim * self.bits / 8 + 4 * groups) + 2 * dim * exact

    stored_bytes = nbytes

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        stop = max(0, len(head.k) - self.window)
        values, sink = head.summary(_values, 1, self.bits, self.group_size), self._sink(stop)
        values = np.vstack([head.v[:sink], values[sink:stop], head.v[stop:]])
        return Attended(*attend_blocks(scan.scores, values, kept, 1))

    def _sink(self, quantized: int) -> int:
        return min(self.sink_tokens, quantized)


def _keys(k: np.ndarray, v: np.ndarray, bits: int) -> np.ndarray:
    return rounded(k, bits, axis=1)


def _values(k: np.ndarray, v: np.ndarray, bits: int, size: int) -> np.ndarray:
    return np.hstack([rounded(v[:, 0, at : at + size], bits) for at in range(0, v.shape[2], size)])

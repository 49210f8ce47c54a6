"""Fathom (arXiv 2609.17652): each query chooses how many bits of each key channel to read."""

from dataclasses import dataclass

import numpy as np

from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods.base import Scan
from ffd_lab.methods.blocks import count_of
from ffd_lab.methods.head import Head, from_prompt
from ffd_lab.methods.indexed import Indexed, weights_after_sink
from ffd_lab.methods.parts import TOP_K

PLANES = 4  # the bits of a stored code
_UNFITTED = 16  # the first tokens, whose keys are unlike the others


@dataclass(frozen=True)
class Fathom(Indexed):
    """The best tokens by the leading bits of 4-bit keys: `depth` of them a channel, on average.

    Each `group_size` tokens have one scale for each channel. With `smooth`, each channel's mean is
    first taken from the keys. With `rotate`, they are also turned onto their principal axes.

    Checked against vivekkalyanarangan30/fathom, which takes its statistics from a calibration text
    and can plan a depth for each layer. Ours come from the prompt, and `smooth` is our addition. It
    is charged the bits, their channels' scales, and each channel's mean and variance.
    """

    budget: float = 0.1
    depth: float = 0.375
    group_size: int = 64
    smooth: bool = False
    rotate: bool = False
    sink_tokens: int = 4
    recent_tokens: int = 32

    name = "fathom"
    shared_scan = True
    _selection = TOP_K
    gqa = "one depth of each channel for the group, and tokens by the sum of estimated weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("depth", self.depth, 1e-9, PLANES)
        check_integer("group_size", self.group_size, low=1)
        check_choice("smooth", self.smooth, (False, True))
        check_choice("rotate", self.rotate, (False, True))

    def scan(self, head: Head) -> Scan:
        tokens, dim = head.k.shape
        axes = from_prompt(head, _Axes, self.smooth or self.rotate, self.rotate)
        q = head.q @ axes.basis
        depths = water_fill((q**2).sum(axis=0) * axes.variance, count_of(self.depth, dim))
        read = np.flatnonzero(depths)

        groups = head.summary(axes.encode, self.group_size)
        scores = [_scores(q, groups, depths)]
        if newest := tokens % self.group_size:
            scores.append(_scores(q, axes.encode(head.k[None, -newest:]), depths))
        # A channel that is not read stands at its mean. That moves all of a head's scores alike.
        usual = np.where(depths > 0, axes.offset, axes.mean)
        scores = np.hstack(scores) + (q @ usual)[:, None]
        return Scan(
            scores,
            self._nbytes(head, planes=depths.sum(), channels=len(read)),
            notes=weights_after_sink(scores, self.sink_tokens),
        )

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        dim = head.k.shape[1]
        return self._nbytes(head, planes=PLANES * dim, channels=dim)

    def _nbytes(self, head: Head, planes: int, channels: int) -> float:
        """So many planes, these channels' scales, and all means, variances and axes."""
        tokens, dim = head.k.shape
        scales = channels * -(-tokens // self.group_size)
        return tokens * planes / 8 + 2 * (scales + 2 * dim + (dim * dim if self.rotate else 0))


def water_fill(importance: np.ndarray, bits: int) -> np.ndarray:
    """The depth [D] of each channel, with `bits` in all. Each bit quarters a channel's error."""
    gains = importance[:, None] / 4.0 ** np.arange(PLANES)
    best = np.argsort(-gains, axis=None, kind="stable")[:bits]
    return np.bincount(best // PLANES, minlength=len(importance))


def _scores(q: np.ndarray, groups: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """From the leading bits of each channel's codes: [G, tokens]."""
    read = np.flatnonzero(depths)
    half = 2.0 ** (depths[read] - 1)
    levels = (groups["codes"][..., read] >> np.uint8(PLANES - depths[read])) + (0.5 - half)
    folded = q[:, read] * groups["scale"][..., read] / half
    return (folded @ levels.mT).swapaxes(0, 1).reshape(len(q), -1)


class _Axes:
    """The channels in which keys [T, D] are coded, with the `mean` and `variance` of each."""

    def __init__(self, k: np.ndarray, smooth: bool, rotate: bool) -> None:
        k = k[min(_UNFITTED, len(k) // 2) :]
        centered = k - k.mean(axis=0)
        self.basis = np.linalg.eigh(centered.T @ centered)[1] if rotate else np.eye(k.shape[1])
        self.mean = k.mean(axis=0) @ self.basis
        self.variance = ((centered @ self.basis) ** 2).mean(axis=0)
        self.offset = self.mean if smooth else np.zeros_like(self.mean)

    def encode(self, k: np.ndarray, v: np.ndarray | None = None) -> np.ndarray:
        """A record for each group of k [groups, size, D]: its "codes", and their "scale"."""
        x = k @ self.basis - self.offset
        groups = np.empty(len(k), [("codes", "u1", k.shape[1:]), ("scale", "f8", (1, k.shape[2]))])
        groups["scale"] = np.abs(x).max(axis=1, keepdims=True).clip(min=1e-300)
        half = 2 ** (PLANES - 1)
        groups["codes"] = np.floor(x / groups["scale"] * half).clip(-half, half - 1) + half
        return groups

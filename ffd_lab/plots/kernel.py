"""Pictures of the fused step: the bytes that it reads, and its walk along a split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ffd_lab.plots.attention import head_index
from ffd_lab.plots.style import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    PALE,
    SKY,
    VERMILION,
    label_axes,
    legend_above,
    peaks,
)
from ffd_lab.reference import Explanation, Visit
from ffd_lab.reference.reads import read_for_threshold


def memory_map(ax: Axes, explanation: Explanation, head: int, *, sequence: int = 0) -> None:
    """The cache of one KV head to scale, in bits for each number, with what a step reads."""
    at = head_index(explanation, sequence, head)
    _, heads, tokens = explanation.weights.shape
    kv_heads = explanation.kept.shape[1]
    row = at[0] * kv_heads + at[1] // (heads // kv_heads)
    reads = explanation._decision.reads[row]
    bits = explanation._decision.bits[row]
    config = explanation.config
    size = explanation.block_size
    sealed = tokens - reads.in_tail
    values = refined = explanation.attended[at][: -(-sealed // size)]
    if config is not None:
        refined = values | read_for_threshold(len(values), config)
    bands = [
        ("values", bits.value, BLUE, values),
        ("residuals" if config else "keys", bits.refine, SKY, refined),
    ]
    bottom = 0.0
    ticks = {}
    for name, height, color, read in bands:
        if not height:
            continue
        edges = (np.flatnonzero(np.diff(read, prepend=False, append=False)) * size).clip(max=sealed)
        runs = [(start, stop - start) for start, stop in edges.reshape(-1, 2)]
        ax.broken_barh([(0, sealed)], (bottom, height), color=PALE, linewidth=0)
        ax.broken_barh(runs, (bottom, height), color=color, linewidth=0.3)
        ticks[bottom + height / 2] = f"{name}, {height:.3g} bits"
        bottom += height + 1
    ax.broken_barh([(0, sealed)], (bottom, bits.scan), color=ORANGE, linewidth=0)
    ax.broken_barh([(sealed, tokens - sealed)], (0, bottom + bits.scan), color=BLUE, linewidth=0)
    if reads.in_tail:
        beside: Any = {"xytext": (2, 0), "textcoords": "offset points", "rotation": 90}
        ax.annotate("tail", (tokens, (bottom + bits.scan) / 2), va="center", size="small", **beside)
    ticks[bottom + bits.scan / 2] = f"scan, {bits.scan:.3g} bits"
    ax.set_yticks(list(ticks), list(ticks.values()))
    ax.tick_params(axis="y", length=0)
    ax.set_xlim(-0.01 * tokens, 1.01 * tokens)
    label_axes(ax, "token position", "")
    ax.spines["left"].set_visible(False)
    title = f"In colour, what is read: {reads.traffic:.0%} of a dense step's bytes"
    ax.set_title(title, size="medium")


def split_scores(
    ax: Axes, explanation: Explanation, head: int, visits: Sequence[Visit], now: int = -1
) -> "SplitScores":
    """The scores along `reference.walk`, as far as visits[now]."""
    if not visits:
        raise ValueError("visits is empty: this split has no sealed page")
    picture = SplitScores(ax)
    picture.show(explanation, head, visits, now % len(visits))
    return picture


class SplitScores:
    """The artists of `split_scores`: a split's pages, scanned as far as one of them."""

    def __init__(self, ax: Axes) -> None:
        self.ax = ax
        dots: Any = {"marker": ".", "linestyle": "", "markeredgewidth": 0}
        (self._scanned,) = ax.plot([], [], color=GREY, markersize=3, label="scan", **dots)
        (self._kept,) = ax.plot([], [], color=BLUE, markersize=7, label="refined, if kept", **dots)
        (self._crossed,) = ax.plot(
            [], [], color=VERMILION, markersize=6, label="scan, crossed", **dots | {"marker": "^"}
        )
        (self._peak,) = ax.plot([], [], color=INK, drawstyle="steps-post", label="running peak")
        (self._page,) = ax.fill(
            [0] * 4, [0] * 4, color=GREY, alpha=0.2, transform=ax.get_xaxis_transform()
        )
        self._threshold = ax.axhline(0, color=ORANGE, label="threshold")
        self.moving = [
            self._page,
            self._scanned,
            self._kept,
            self._crossed,
            self._peak,
            self._threshold,
        ]
        ax.locator_params(axis="y", integer=True)
        legend_above(ax, 5)
        label_axes(ax, "page", "score (nats)")

    def show(self, explanation: Explanation, head: int, visits: Sequence[Visit], now: int) -> None:
        at = head_index(explanation, 0, head)
        size = explanation.config.page_size
        pages = np.array([visit.page for visit in visits], int)
        tokens = (pages[:, None] * size + np.arange(size)).ravel()
        x = np.arange(len(tokens)) / size
        scan = explanation.scan_scores[at][tokens]
        refined = explanation.refined_scores[at][tokens]
        visited = x < now + 1
        kept = visited & explanation.attended[at][tokens // explanation.block_size]
        crossed = visited & (scan >= explanation.threshold[at])
        self._scanned.set_data(*peaks(x, np.where(visited, scan, -np.inf)))
        self._kept.set_data(*peaks(x, np.where(kept, refined, -np.inf)))
        self._crossed.set_data(*peaks(x, np.where(crossed, scan, -np.inf)))
        best = [visit.peak if visit.total else np.nan for visit in visits[: now + 1]]
        self._peak.set_data(np.arange(len(best) + 1), [*best, best[-1]])
        self._page.set_xy([(now, 0), (now, 1), (now + 1, 1), (now + 1, 0)])
        self._threshold.set_ydata([explanation.threshold[at]] * 2)
        top = max(scan.max(), refined.max(), explanation.pseudo_max[at])
        every = 1 + len(pages) // 17
        self.ax.set_xticks(np.arange(len(pages))[::every] + 0.5, map(str, pages[::every]))
        self.ax.set_xlim(-len(pages) / 100, len(pages))
        self.ax.set_ylim(min(np.median(scan) - 3, top - 10), top + 1)

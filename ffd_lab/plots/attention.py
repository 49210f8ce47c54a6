"""One query head's view of one step."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ffd_lab._checks import check_integer
from ffd_lab.plots.style import BLUE, GREY, INK, ORANGE, PALE, SKY, VERMILION, label_axes
from ffd_lab.reference import Explanation

_COLUMNS = 800  # about a picture's width in pixels

_MARKS: dict[str, dict[str, Any]] = {
    "skipped": {"color": GREY, "marker": ".", "markersize": 4},
    # For another query head of the group, or as a block that is always kept.
    "kept anyway": {"color": SKY, "marker": "s", "markersize": 3.5},
    "kept": {"color": BLUE, "marker": "o", "markersize": 5},
    "wrongly skipped": {"color": VERMILION, "marker": "X", "markersize": 7},
}


def attention_weights(ax: Axes, explanation: Explanation, head: int, *, sequence: int = 0) -> None:
    """Dense attention's weight on each token."""
    weights = explanation.weights[_index(explanation, sequence, head)]
    position, weights = _peaks(np.arange(len(weights)), weights)
    ax.vlines(position, 0, weights, color=BLUE, linewidth=1.5)
    ax.set_ylim(bottom=0)
    label_axes(ax, "token position", "attention weight")


def block_scores(
    ax: Axes, explanation: Explanation, head: int, *, sequence: int = 0
) -> "BlockScores":
    """Each block's scan score (marks) and exact score (line), against the threshold."""
    picture = BlockScores(ax)
    picture.show(explanation, head, sequence=sequence)
    return picture


class BlockScores:
    """The artists of `block_scores`. `show` points them at another step without making new ones."""

    def __init__(self, ax: Axes) -> None:
        self.ax = ax
        (self._exact,) = ax.plot([], [], color=PALE, drawstyle="steps-mid", label="exact score")
        self._marks = {
            name: ax.plot([], [], linestyle="", markeredgewidth=0, label=f"scan: {name}", **style)[
                0
            ]
            for name, style in _MARKS.items()
        }
        self._true_max = ax.axhline(0, color=INK, linewidth=1, linestyle=":", label="true max")
        self._pseudo_max = ax.axhline(
            0, color=ORANGE, linewidth=1, linestyle="--", label="pseudo-max"
        )
        self._threshold = ax.axhline(0, color=ORANGE, linewidth=1.8, label="threshold")
        label_axes(ax, "token position", "block score (nats)")
        marks = [
            self._marks[name] for name in ("kept", "kept anyway", "skipped", "wrongly skipped")
        ]
        lines = [self._exact, self._true_max, self._pseudo_max, self._threshold]
        rows = [artist for pair in zip(marks, lines, strict=True) for artist in pair]
        ax.legend(
            handles=rows,
            ncols=4,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            frameon=False,
            fontsize="small",
        )

    def show(self, explanation: Explanation, head: int, *, sequence: int = 0) -> None:
        at = _index(explanation, sequence, head)
        scan, exact = explanation.scan_block_scores[at], explanation.exact_block_scores[at]
        position = (np.arange(len(scan)) + 0.5) * explanation.config.block_size
        self._exact.set_data(*_peaks(position, exact))
        outcome = outcomes(explanation, at)
        for name, line in self._marks.items():
            line.set_data(*_peaks(position, np.where(outcome == name, scan, -np.inf)))
        true_max, pseudo_max = explanation.true_max[at], explanation.pseudo_max[at]
        self._true_max.set_ydata([true_max] * 2)
        self._pseudo_max.set_ydata([pseudo_max] * 2)
        self._threshold.set_ydata([explanation.threshold[at]] * 2)
        # The limits leave δ out, so that the picture holds still while δ moves.
        shown = np.concatenate([scan, exact, [true_max, true_max - 8, max(pseudo_max, true_max)]])
        tokens, room = explanation.weights.shape[-1], 0.05 * np.ptp(shown)
        self.ax.set(
            xlim=(-0.01 * tokens, 1.01 * tokens), ylim=(shown.min() - room, shown.max() + room)
        )


def outcomes(explanation: Explanation, at: tuple[int, int]) -> np.ndarray:
    """What became of each block for the query head `at` (sequence, head), in words: [blocks]."""
    attended = explanation.attended[at]
    reaches = explanation.scan_block_scores[at] >= explanation.threshold[at]
    skipped, shared, kept, wrong = _MARKS
    cases = [attended & reaches, attended, explanation.wrongly_skipped[at]]
    return np.select(cases, [kept, shared, wrong], skipped)


def _peaks(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest finite point of each pixel column, so that a needle stays visible."""
    width = max(1, -(-len(y) // _COLUMNS))
    columns = np.pad(y, (0, -len(y) % width), constant_values=-np.inf).reshape(-1, width)
    best = np.arange(len(columns)) * width + columns.argmax(axis=1)
    best = best[np.isfinite(y[best])]
    return x[best], y[best]


def _index(explanation: Explanation, sequence: int, head: int) -> tuple[int, int]:
    if not isinstance(explanation, Explanation):
        raise ValueError(f"explanation must come from explain(), got {type(explanation).__name__}")
    batch, heads = explanation.weights.shape[:2]
    return check_integer("sequence", sequence, 0, batch - 1), check_integer(
        "head", head, 0, heads - 1
    )

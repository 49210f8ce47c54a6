"""What two bits make of keys and of scores."""

import numpy as np
from matplotlib.axes import Axes

from ffd_lab import reference
from ffd_lab._checks import check_integer
from ffd_lab.config import Config, check_config
from ffd_lab.plots.attention import place
from ffd_lab.plots.style import BLUE, GREY, INK, ORANGE, label_axes, legend_above
from ffd_lab.reference import Explanation

_MOST_DOTS = 3000


def channel_levels(
    ax: Axes, k: np.ndarray, config: Config, channel: int, *, page: int = 0, pages: int = 2
) -> None:
    """One channel of keys k [T, D] over some pages, with the levels that its codes stand for."""
    size = check_config(config).page_size
    if np.ndim(k) != 2:
        raise ValueError(f"k must have shape [T, D], got {list(np.shape(k))}")
    if len(k) < size:
        raise ValueError(
            f"nothing is quantized yet: a page takes {size} tokens, and there are {len(k)}"
        )
    channel = check_integer("channel", channel, 0, k.shape[1] - 1)
    page = check_integer("page", page, 0, len(k) // size - 1)
    tokens = np.arange(
        page * size, min(page + check_integer("pages", pages, 1), len(k) // size) * size
    )
    keys = k[tokens, channel, None]
    sealed = reference.seal(keys, config)
    codes = np.arange(2**config.bits) - (2**config.bits - 1) / 2
    for i, start in enumerate(tokens[::size]):
        levels = sealed.center[i, 0, 0] + sealed.step[i, 0, 0] * codes
        ax.hlines(levels, start, start + size, ORANGE, linewidth=1, label="" if i else "levels")
    ax.plot(tokens, keys.astype(float), ".", color=GREY, markersize=4, label="key")
    coarse = reference.coarse_keys(sealed, config)
    ax.plot(tokens, coarse, "|", color=BLUE, markersize=4, label="as scanned")
    legend_above(ax, 3)
    label_axes(ax, "token position", f"channel {channel}")


def scan_error(
    ax: Axes, explanation: Explanation, head: int, noise: np.ndarray, *, sequence: int = 0
) -> None:
    """Scan less exact score, beside what `reference.scan_noise` [pages] predicts."""
    scan, exact = _scores(explanation, sequence, head)
    spread = np.maximum(np.ravel(noise), 1e-9)
    measured, predicted = np.sqrt(np.mean((scan - exact) ** 2)), np.sqrt(np.mean(spread**2))
    edges = np.linspace(-4, 4, 61) * max(measured, predicted)
    share = np.histogram(scan - exact, edges)[0] / len(scan) / (edges[1] - edges[0])
    ax.stairs(share, edges, fill=True, color=BLUE, alpha=0.6, label=f"measured: {measured:.2f}")
    curves = np.exp(-((edges[:, None] / spread) ** 2) / 2) / spread / np.sqrt(2 * np.pi)
    ax.plot(edges, curves.mean(axis=1), color=INK, label=f"predicted: {predicted:.2f}")
    legend_above(ax, 2)
    label_axes(ax, "scan − exact score (nats; RMS above)", "density")


def scan_against_exact(
    ax: Axes, explanation: Explanation, head: int, *, sequence: int = 0, color: str = BLUE
) -> None:
    """Each token's scan score against its exact one. Of a long text: the best, and a sample."""
    scan, exact = _scores(explanation, sequence, head)
    order = np.argsort(-exact)
    shown = np.concatenate([order[:100], order[100 :: 1 + len(order) // _MOST_DOTS]])
    ax.plot(
        exact[shown], scan[shown], ".", color=color, markersize=2, markeredgewidth=0.3, alpha=0.6
    )
    ax.axline((exact.max(), exact.max()), slope=1, color=INK, linewidth=0.8)
    error = np.sqrt(np.mean((scan - exact) ** 2))
    ax.text(0.04, 0.97, f"RMS error {error:.2f}", transform=ax.transAxes, va="top", size="small")
    label_axes(ax, "exact score (nats)", "scan score (nats)")


def _scores(explanation: Explanation, sequence: int, head: int) -> tuple[np.ndarray, np.ndarray]:
    at = place(explanation, sequence, head)
    if not isinstance(explanation, Explanation):
        raise ValueError("this picture needs the scan score of each token, so takes only a preset")
    scan = explanation.scan_scores[at]
    if not len(scan):
        raise ValueError(f"nothing is scanned below {explanation.config.page_size} tokens, a page")
    return scan, explanation.exact_scores[at][: len(scan)]

"""The paper's figures."""

from typing import Any

import numpy as np

from ffd_lab import plots
from ffd_lab.figures.paper import measures
from ffd_lab.figures.styles import StyledFigure, canvas
from ffd_lab.plots.style import legend_above, log_axis


def figure_1(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """Where top-k, top-p and top-δ cut the trace's most focused and its most diffuse head."""
    extremes: list[tuple[float, str, np.ndarray]] = []
    for step, head in measures.heads_of(trace):
        for i, weights in enumerate(head.weights):
            place = f"layer {head.layer}, head {head.index * len(head.q) + i}, step {step}"
            ranked = sorted([*extremes, (weights @ weights, place, weights)], key=lambda x: -x[0])
            extremes = [ranked[0], ranked[-1]]
    with canvas(style, "page", aspect=0.36, columns=2, sharey=True) as (figure, axes):
        for ax, kind, (_, place, weights) in zip(
            axes, ("Focused", "Diffuse"), extremes, strict=True
        ):
            plots.selection_cuts(ax, weights)
            ax.set_title(f"{kind}: {place}", size="medium")
            ax.label_outer()
    return figure


def figure_5(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """How far the pseudo-max lies below the true maximum. Left of zero it overshoots."""
    with canvas(style, aspect=0.65) as (figure, ax):
        plots.pseudo_max_gap(ax, measures.gaps(trace))
    return figure


def figure_6(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """Log-sum-exp error and attention mass at equal shares of tokens: the oracle, Quest and FFD."""
    table = measures.retrieval(trace)
    with canvas(style, "page", aspect=0.36, columns=2) as (figure, axes):
        for ax, name in zip(axes, ("lse_error", "mass"), strict=True):
            plots.curves(ax, table, name, "kept", legend=name == "mass")
            ax.set_xscale("linear")
            ax.set_xlim(0, 1.1 * table.kept.max())
    return figure


def figure_7(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """By layer, how well each scan ranks blocks of 16 tokens."""
    return _by_layer(measures.correlations(trace), "rank_correlation_16", style)


def figure_8(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """By layer, the share that δ = 5 and δ = 7 keep. The paper's sparsity is 1 less this."""
    return _by_layer(measures.swept(trace, "released", delta=[5, 7]), "kept", style)


def theorem_b2(trace: Any = None, *, style: str = "icml") -> StyledFigure:
    """The theorem's bound on the scan's error, against the errors at the trace's last step."""
    table = measures.noise(trace)
    with canvas(style, aspect=0.8) as (figure, ax):
        for name, line in zip(table, ("-", "--", ":"), strict=True):
            ax.plot(table[name].where(table[name] > 0), line, label=name)
        log_axis(ax, "y", (1,))
        ax.set(xlabel="λ (nats)", ylabel="share of scan errors of λ or more", ylim=(1e-5, 1.5))
        legend_above(ax, 2)
    return figure


def _by_layer(table: Any, name: str, style: str) -> StyledFigure:
    with canvas(style, aspect=0.7) as (figure, ax):
        plots.curves(ax, table.assign(variant="default"), name, "layer", legend=False)
        ax.set_yscale("linear")
        ax.set_ylim(min(0, table[name].min()), 1.03)
        legend_above(ax, 3)
    return figure

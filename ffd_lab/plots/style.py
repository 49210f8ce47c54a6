"""What all pictures share. The colours are Okabe and Ito's, for colour-blind readers."""

from matplotlib.axes import Axes

BLUE, SKY, VERMILION, ORANGE, GREEN = "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73"
INK, GREY, PALE = "#222222", "#8C8C8C", "#D9D9D9"


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)

"""What all pictures share. The colours are Okabe and Ito's and Tol's, for colour-blind readers."""

from typing import Any
from zlib import crc32

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

BLUE, SKY, VERMILION, ORANGE, GREEN = "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73"
PINK, INDIGO, WINE, OLIVE, TEAL = "#CC79A7", "#332288", "#882255", "#999933", "#44AA99"
INK, GREY, PALE = "#222222", "#8C8C8C", "#D9D9D9"
COLUMNS = 800  # about a picture's width in pixels

# A rule's better form keeps its colour, and is told apart by its line and a hollow marker.
_METHODS = {
    "dense": (INK, "x", "-"),
    "released": (VERMILION, "^", "-"),
    "paper": (ORANGE, "v", "-"),
    "centered": (BLUE, "o", "-"),
    "centered-calibrated": (BLUE, "o", "--"),
    "lean": (GREEN, "s", "-"),
    "lean-calibrated": (GREEN, "s", "--"),
    "narrow": (INDIGO, "D", "-"),
    "streaming": (OLIVE, "<", "-"),
    "h2o": (TEAL, ">", "-"),
    "quest": (PINK, "P", "-"),
    "quest-ends": (PINK, "P", "--"),
    "sparq": (WINE, "X", "-"),
    "sparq-tuned": (WINE, "X", "--"),
    "twilight": (SKY, "p", "-"),
    "blasst": ("#663300", "h", "-"),
    "oracle-top-k": (GREY, "+", ":"),
    "oracle-top-p": (GREY, "1", ":"),
    "oracle-top-delta": (GREY, "|", ":"),
}
_OTHER_COLOURS = (INK, "#AA4499", "#117733", "#CC6677")
_OTHER_MARKERS = ("*", "d", "H", "8", "$\\clubsuit$", "$\\spadesuit$", "$\\heartsuit$")


def method_style(method: str) -> dict[str, Any]:
    """Keywords for `ax.plot`, the same in every picture. Any other name gets its own by a hash."""
    name, code = (text := str(method).partition(":")[0]), crc32(text.encode())
    other = _OTHER_COLOURS[code % 4], _OTHER_MARKERS[code % 7], "-."
    color, marker, line = _METHODS.get(name, other)
    face = "white" if line == "--" else color
    return {"color": color, "marker": marker, "linestyle": line, "markerfacecolor": face}


def in_order(methods: Any) -> list[str]:
    """Each name once: the built-in ones in their usual order, then others."""
    known = {name: i for i, name in enumerate(_METHODS)}
    return sorted(dict.fromkeys(methods), key=lambda x: known.get(x.partition(":")[0], len(known)))


def plain(text: Any) -> str:
    """Users' text, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)


def log_axis(ax: Axes, which: str, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    """Logarithmic, with ticks written as plain numbers."""
    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=steps, numticks=30))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}"))
    axis.set_minor_formatter(NullFormatter())


def legend_above(ax: Axes, columns: int, **options: Any) -> None:
    place: Any = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0.1}
    spacing: Any = {"columnspacing": 1.0, "handletextpad": 0.4, "handlelength": 1.6}
    ax.legend(ncols=columns, frameon=False, fontsize="small", **place, **spacing, **options)


def peaks(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest finite point of each pixel column, so that a needle stays visible."""
    width = max(1, -(-len(y) // COLUMNS))
    columns = np.pad(y, (0, -len(y) % width), constant_values=-np.inf).reshape(-1, width)
    best = np.arange(len(columns)) * width + columns.argmax(axis=1)
    best = best[np.isfinite(y[best])]
    return x[best], y[best]


def check_columns(table: Any, origin: str, *names: str) -> None:
    missing = [name for name in names if name not in getattr(table, "columns", ())]
    if missing or not len(table):
        cause = f"has no column {missing[0]!r}" if missing else "has no rows"
        raise ValueError(f"table must come from {origin}, but {cause}")

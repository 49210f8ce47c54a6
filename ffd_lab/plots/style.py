"""What all pictures share. Most colours are Okabe and Ito's or Tol's, for colour-blind readers."""

import unicodedata
from collections.abc import Iterable, Mapping
from itertools import product, takewhile
from typing import Any
from zlib import crc32

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ffd_lab._checks import warn

BLUE, SKY, VERMILION, ORANGE, GREEN = "#0072B2", "#56B4E9", "#D55E00", "#E69F00", "#009E73"
PINK, INDIGO, OLIVE, TEAL = "#CC79A7", "#332288", "#999933", "#44AA99"
VIOLET, LIME = "#9467FF", "#5FB000"
INK, GREY, PALE = "#222222", "#8C8C8C", "#D9D9D9"
_PIXELS = 800  # about a picture's width

# No two have the same marker and line, so that they differ without colour too. A rule's better
# form keeps its colour and marker, and has a dashed line and a hollow marker.
_METHODS: dict[str, tuple[str, Any, Any]] = {
    "dense": (INK, "x", "-"),
    "released": (VERMILION, "^", "-"),
    "paper": (ORANGE, "v", "-"),
    "centered": (BLUE, "o", "-"),
    "centered-calibrated": (BLUE, "o", "--"),
    "lean": (GREEN, "s", "-"),
    "lean-calibrated": (GREEN, "s", "--"),
    "narrow": (INDIGO, "D", "-"),
    "fast": ("#CC0044", "*", "-"),
    "streaming": (TEAL, "<", "-"),
    "h2o": (OLIVE, ">", "-"),
    "quest": (VIOLET, "P", "-"),
    "quest-ends": (VIOLET, "P", "--"),
    "sparq": (LIME, "X", "-"),
    "sparq-tuned": (LIME, "X", "--"),
    "twilight": (SKY, "s", ":"),
    "blasst": ("#663300", "^", ":"),
    "kivi": ("#555555", "o", ":"),
    "double-sparsity": ("#997700", "d", "-"),
    "pqcache": ("#AA4499", "D", ":"),
    "vattention": ("#AA4499", "D", "--"),
    "rabitq": ("#117733", "v", ":"),
    "tidal": ("#6699CC", "<", ":"),
    "fathom": ("#885500", ">", ":"),
    "openattention": ("#006677", "X", ":"),
    "oracle-top-k": (GREY, "o", (0, (6, 2))),
    "oracle-top-p": (GREY, "s", (0, (4, 1, 1, 1))),
    "oracle-top-delta": (GREY, "D", (0, (2, 2))),
}
_OTHER_COLOURS = (INK, "#AA4499", "#117733", "#CC6677", "#6699CC", "#997700", "#EE3377")
_SPARE_COLOURS = (*_OTHER_COLOURS, VERMILION, ORANGE, BLUE, SKY, GREEN, PINK, INDIGO, OLIVE)
_APART = 0.17  # the least `distance` between colours that are easy to tell apart
_ALIKE = 0.1  # below this `distance` they are mistaken for each other
_OTHER_MARKERS = ("*", "d", "o", (4, 1, 0), "P")
_VARIANT_LINES = ((0, (1, 1)), (0, (6, 2)), (0, (3, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)))
_MARKERS = "sD^vo<>PX*d"  # shapes that differ even when they are small


def method_style(method: str) -> dict[str, Any]:
    """Keywords for `ax.plot`, the same in every picture. Any other name gets its own by a hash."""
    name = _method_of(str(method))
    if name in _METHODS:
        color, marker, line = _METHODS[name]
    else:
        code = crc32(name.encode())
        colours = list(_OTHER_COLOURS)
        if "+" in name:  # a combined rule must not get the colour of the rule that it starts from
            base = method_style(name.partition("+")[0])["color"]
            colours = [x for x in colours if distance(x, [base]) >= _APART]
        color = colours[code % len(colours)]
        marker = _OTHER_MARKERS[code % len(_OTHER_MARKERS)]
        line = "-."  # which no built-in method has
    face = "white" if line == "--" else color
    return {"color": color, "marker": marker, "linestyle": line, "markerfacecolor": face}


def styles_of(names: list[str], lines: bool = True) -> dict[str, dict[str, Any]]:
    """`method_style` of each, changed only where two in one picture would look alike.

    No two differ by colour alone. Without `lines`, no two differ by their line alone either.
    """
    methods = [_method_of(name) for name in names]
    taken = [_METHODS[method][0] for method in methods if method in _METHODS]
    first: dict[str, dict[str, Any]] = {}  # the style of each method's first curve
    found: dict[str, dict[str, Any]] = {}
    for i, (name, method) in enumerate(zip(names, methods, strict=True)):
        style = method_style(name)
        if earlier := methods[:i].count(method):
            line = _VARIANT_LINES[(earlier - 1) % len(_VARIANT_LINES)]
            marker = _MARKERS[(earlier - 1) % len(_MARKERS)]
            style = first[method] | {"linestyle": line, "marker": marker}
            style["markerfacecolor"] = "white"
            if len(set(methods)) == 1:  # so colour is not needed to tell methods apart
                style["color"] = _farthest_colour(taken)
        elif method not in _METHODS:
            # A combined rule recurs from figure to figure, so keeps its colour if it at all can.
            if distance(style["color"], taken) < (_ALIKE if "+" in method else _APART):
                style["color"] = _farthest_colour(taken)
            style["markerfacecolor"] = style["color"]
        taken.append(style["color"])
        found[name] = _with_own_shape(style, list(found.values()), lines)
        first.setdefault(method, found[name])
    return found


def _farthest_colour(taken: list[str]) -> str:
    return max(_SPARE_COLOURS, key=lambda x: (distance(x, taken), -taken.count(x)))


def _with_own_shape(
    style: dict[str, Any], others: list[dict[str, Any]], lines: bool
) -> dict[str, Any]:
    """The style, with another marker if that is what it takes to differ from the others in grey."""

    def in_grey(x: dict[str, Any]) -> tuple:
        return x["marker"], x["markerfacecolor"] == "white", x["linestyle"] if lines else None

    used = set(map(in_grey, others))
    faces = style["markerfacecolor"], style["color"], "white"
    choices = (
        style | {"marker": marker, "markerfacecolor": face}
        for face, marker in product(faces, (style["marker"], *_MARKERS))
    )
    return next((x for x in choices if in_grey(x) not in used), style)


def distance(colour: str, others: list[str]) -> float:
    """How different a colour looks from the nearest of `others`, in Ottosson's OKLab.

    Lightness counts half, since pale bands and thin lines lose it.
    """
    rgb = to_rgba_array([colour, *others])[:, :3] ** 2.2
    cones = rgb @ [[0.4122, 0.2119, 0.0883], [0.5363, 0.6807, 0.2817], [0.0514, 0.1074, 0.6300]]
    lab = np.cbrt(cones) @ [
        [0.2105, 1.9780, 0.0259],
        [0.7936, -2.4286, 0.7828],
        [-0.0041, 0.4506, -0.8087],
    ]
    return np.linalg.norm((lab[1:] - lab[0]) * [0.5, 1, 1], axis=1).min(initial=1)


def in_order(methods: Iterable[str]) -> list[str]:
    """Each name once: the built-in ones in their usual order, then others."""
    known = {name: i for i, name in enumerate(_METHODS)}
    return sorted(dict.fromkeys(methods), key=lambda x: known.get(_method_of(x), len(known)))


def literal(text: object) -> str:
    """Escape users' text, so that matplotlib neither reads it as mathematics nor hides it."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def text_width(text: str) -> int:
    """About how many Latin letters it is wide. A Chinese character takes two, and a mark none."""
    spacing = [x for x in text if unicodedata.category(x) != "Mn"]
    return sum(2 if unicodedata.east_asian_width(x) in ("W", "F") else 1 for x in spacing)


def leading_marks(text: str) -> str:
    """The accents and vowel signs that a cut has parted from the letter before them."""
    return "".join(takewhile(lambda x: unicodedata.category(x).startswith("M"), text))


def check_labels(labels: Mapping[str, str] | None, names: Iterable[str]) -> Mapping[str, str]:
    """New names for some of `names`. Another key only warns, as figures may share labels."""
    known = list(dict.fromkeys(names))
    if unknown := [repr(name) for name in labels or () if name not in known]:
        warn(
            f"labels renames {', '.join(unknown)}, but the table has {', '.join(map(repr, known))}"
        )
    return labels or {}


def label_axes(ax: Axes, x: str, y: str) -> None:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)


def log_axis(ax: Axes, which: str, steps: tuple[int, ...] = (1, 2, 5)) -> None:
    """Make the axis "x" or "y" logarithmic, with ticks written as plain numbers.

    Set its limits first: matplotlib warns if it has to find them for a single point.
    """
    ax.set(**{f"{which}scale": "log"})
    axis = getattr(ax, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=steps, numticks=30))
    axis.set_major_formatter(FuncFormatter(lambda x, _: _plain(x)))
    axis.set_minor_formatter(NullFormatter())


def _plain(x: float) -> str:
    return f"{x:.6f}".rstrip("0") if 9e-7 < x < 1e-4 else f"{x:g}"


def legend_above(ax: Axes, columns: int, **options: Any) -> None:
    """Put the legend above the axes, in `columns`, or in fewer if the labels would not fit."""
    longest = max(map(text_width, ax.get_legend_handles_labels()[1]), default=1)
    axes_points = 72 * ax.bbox.width / ax.figure.dpi
    points = FontProperties(size=options.setdefault("fontsize", "small")).get_size_in_points()
    entry_points = points * (0.4 * longest + 3.3)
    ax.legend(
        ncols=max(1, min(columns, int(axes_points / entry_points))),
        frameon=False,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        borderaxespad=0.1,
        columnspacing=1.0,
        handletextpad=0.4,
        handlelength=2.6,
        **options,
    )


def legend_beside(ax: Axes) -> None:
    options: Any = {"frameon": False, "fontsize": "small", "handlelength": 2.8}
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), **options)


def note_once(ax: Axes, words: str) -> None:
    """A small note in the corner, unless another panel of the figure has it."""
    if not any(x.get_text() == words for other in ax.figure.axes for x in other.texts):
        options: Any = {"size": "x-small", "color": GREY}
        ax.annotate(words, (0, 0), (3, 3), "axes fraction", "offset points", **options)


def peaks(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The highest finite point of each pixel column, so that a needle stays visible."""
    width = max(1, -(-len(y) // _PIXELS))
    columns = np.pad(y, (0, -len(y) % width), constant_values=-np.inf).reshape(-1, width)
    best = np.arange(len(columns)) * width + columns.argmax(axis=1)
    best = best[np.isfinite(y[best])]
    return x[best], y[best]


def check_columns(table: pd.DataFrame, origin: str, *names: str) -> None:
    missing = [name for name in names if name not in getattr(table, "columns", ())]
    if missing or not len(table):
        cause = f"has no column {missing[0]!r}" if missing else "has no rows"
        raise ValueError(f"table must come from {origin}, but {cause}")


def _method_of(name: str) -> str:
    """A curve's name without its value or variant."""
    return name.partition(":")[0]

"""Figures of a venue's exact width, which carry their own matplotlib settings."""

import os
from base64 import b64encode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import BytesIO
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from ffd_lab._checks import check_choice, check_number
from ffd_lab._files import replacing
from ffd_lab.plots.style import BLUE, GREEN, INDIGO, OLIVE, ORANGE, PALE, PINK, SKY, VERMILION


class Style(NamedTuple):
    column: float  # inches
    page: float
    points: float  # of labels
    font: str  # one that comes with matplotlib. STIX is a Times


STYLES = {
    "icml": Style(3.25, 6.75, 8, "STIXGeneral"),
    "neurips": Style(5.5, 5.5, 9, "STIXGeneral"),
    "iclr": Style(5.5, 5.5, 9, "STIXGeneral"),
    "acl": Style(3.03, 6.3, 8, "STIXGeneral"),
    "slides": Style(6.0, 12.0, 15, "DejaVu Sans"),
    "notebook": Style(4.5, 9.0, 10, "DejaVu Sans"),
}
_NO_DATES: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
_LOCK = RLock()  # matplotlib's settings are global, and explorers draw from several threads


class StyledFigure(Figure):
    """A matplotlib figure whose `savefig` embeds TrueType fonts and gives the same bytes each time.

    Draw on it inside `with figure.styled():`.
    """

    def __init__(self, style: str = "notebook", **options: Any) -> None:
        self.style = check_choice("style", style, list(STYLES))
        with self.styled():
            super().__init__(**options)

    @contextmanager
    def styled(self) -> Iterator[None]:
        with _LOCK, matplotlib.rc_context(_settings(STYLES[self.style])):
            yield

    def draw(self, renderer: Any) -> None:
        with self.styled():
            for text in self.findobj(Text):
                _add_fonts(text)
            super().draw(renderer)

    def savefig(self, fname: Any, **options: Any) -> None:
        is_path = isinstance(fname, str | os.PathLike)
        if is_path and not Path(fname).suffix and not options.get("format"):
            fname = f"{os.fspath(fname)}.png"
        kind = options.get("format") or (Path(fname).suffix[1:].lower() if is_path else "png")
        if kind in _NO_DATES:
            options.setdefault("metadata", _NO_DATES[kind])
        with self.styled():
            if not is_path:
                return super().savefig(fname, **options)
            with replacing(fname) as draft:
                options["format"] = kind
                super().savefig(draft, **options)

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A picture in a notebook, with or without pyplot."""
        inches = self.get_figwidth()
        width = min(900, round(inches * 96 * 10 / STYLES[self.style].points))
        self.savefig(png := BytesIO(), format="png", dpi=1.5 * width / inches)
        data = {"text/plain": repr(self), "image/png": b64encode(png.getvalue()).decode()}
        return data, {"image/png": {"width": width}}


@contextmanager
def canvas(
    style: str = "icml",
    width: str = "column",
    *,
    aspect: float = 0.7,
    rows: int = 1,
    columns: int = 1,
    **options: Any,
) -> Iterator[tuple[StyledFigure, Any]]:
    """`with canvas("icml") as (figure, ax):` gives axes to draw on, in a venue's style.

    `width` is "column" or "page", `aspect` is the height over the width, and other keywords go to
    `Figure.subplots`.
    """
    inches = getattr(style_named(style), check_choice("width", width, ("column", "page")))
    height = round(inches * check_number("aspect", aspect, 0.05, 5), 2)
    figure = StyledFigure(style, figsize=(inches, height), layout="constrained")
    with figure.styled():
        yield figure, figure.subplots(rows, columns, **options)


def style_named(name: str) -> Style:
    return STYLES[check_choice("style", name, list(STYLES))]


def _add_fonts(text: Text) -> None:
    """Add installed fonts for letters that the style's fonts lack, such as Chinese or Thai."""
    families = list(text.get_fontfamily())
    for letter in text.get_text():
        if letter.isascii() or any(_has_letter(family, letter) for family in families):
            continue
        if family := _family_with(letter):
            families.append(family)
            text.set_fontfamily(families)


@cache
def _has_letter(family: str, letter: str) -> bool:
    return bool(get_font(findfont(FontProperties(family=[family]))).get_char_index(ord(letter)))


@cache
def _family_with(letter: str) -> str | None:
    """An installed font that has a letter: a TrueType one if possible, which a PDF embeds best."""
    for font in sorted(fontManager.ttflist, key=lambda x: (not x.fname.endswith(".ttf"), x.name)):
        if "lastresort" in font.name.lower().replace(" ", ""):  # it has a box for every letter
            continue
        with suppress(OSError, RuntimeError):  # matplotlib's list of fonts may be out of date
            if get_font(font.fname).get_char_index(ord(letter)):
                return font.name
    return None


def _settings(style: Style) -> dict[Any, Any]:
    """Every setting of matplotlib, so that none of the user's own has any effect."""
    scale = style.points / 10
    defaults = {
        k: x
        for k, x in dict.items(matplotlib.rcParamsDefault)
        if k not in ("backend", "interactive")
    }
    return defaults | {
        "font.family": [style.font, "DejaVu Sans"],
        "font.size": style.points,
        "mathtext.fontset": "stix" if style.font == "STIXGeneral" else "dejavusans",
        "xtick.labelsize": "small",
        "ytick.labelsize": "small",
        "lines.linewidth": 1.4 * scale,
        "lines.markersize": 4.5 * scale,
        "lines.markeredgewidth": scale,
        "axes.linewidth": 0.8 * scale,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.prop_cycle": cycler(color=[BLUE, VERMILION, GREEN, ORANGE, PINK, SKY, INDIGO, OLIVE]),
        "grid.color": PALE,
        "grid.linewidth": 0.4,
        "legend.frameon": False,
        "legend.fontsize": "small",
        "pdf.fonttype": 42,
        "ps.fonttype": 42,
        "savefig.dpi": 200,
        "svg.hashsalt": "ffd_lab",
    }

"""What explorers are made of: controls, figures and pieces of HTML, for light and dark themes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from io import BytesIO
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from ffd_lab import traces
from ffd_lab._checks import check_choice, check_integer
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.plots.style import leading_marks
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser

PIXELS_PER_INCH = 96  # CSS pixels
_LEAST_IN_LABEL = 6  # characters of the text, for a step
_ROW = {"flex_flow": "row wrap", "align_items": "flex-start"}
_CELL = "padding:0 10px 0 0;line-height:1.6;vertical-align:top"

Controls = Mapping[str, ipywidgets.ValueWidget]


class Knob(anywidget.AnyWidget, ipywidgets.ValueWidget):
    """A slider for real numbers. Those of ipywidgets round a value to their step when shown.

    Its `value` is a number, or a pair (from, to), which is held within `min` and `max`. The slider
    covers `span` in steps of `step`, and the box beside it takes any value. With `percent` the box
    counts in hundredths.
    """

    _esm = browser.script("knob-widget.js")
    _css = browser.style()
    value = traitlets.Any().tag(sync=True)
    min = traitlets.Float().tag(sync=True)
    max = traitlets.Float().tag(sync=True)
    step = traitlets.Float().tag(sync=True)
    span = traitlets.Tuple().tag(sync=True)
    description = traitlets.Unicode().tag(sync=True)
    percent = traitlets.Bool().tag(sync=True)
    unit = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, name: str, value: Any, low: float, high: float, step: float, **options: Any
    ) -> None:
        options = {"span": (low, high)} | options
        super().__init__(description=name, min=low, max=high, step=step, **options)
        self.value = value

    @traitlets.validate("value")
    def _within_limits(self, proposal: Any) -> Any:
        found = np.clip(np.asarray(proposal["value"], float), self.min, self.max)
        is_like = self.value is None or found.shape == np.shape(self.value)
        if np.isnan(found).any() or not is_like:
            like = f"like {self.value}, got {proposal['value']!r}"
            raise traitlets.TraitError(f"{self.description} must be {like}")
        return tuple(sorted(found.tolist())) if found.ndim else found.item()


class Fence(anywidget.AnyWidget):
    """Unseen, it keeps the keys that are pressed in its explorer from the notebook."""

    _esm = browser.script("fence-widget.js")
    _css = browser.style("drawn.css")


class Message(ipywidgets.HTML):
    """The line in which an explorer speaks to its user."""

    def say(self, text: str) -> None:
        self.value = html_text(text)

    def warn(self, text: str) -> None:
        self.value = f"<b style='color:#E8710A'>{html_text(text)}</b>"

    def guard(self, action: Callable[[], None]) -> Callable[..., None]:
        """A callback that shows the action's exception here. Jupyter would only log it."""

        def callback(*_: Any) -> None:
            try:
                self.value = ""
                action()
            except Exception as error:
                self.warn(f"Not updated: {str(error) or type(error).__name__}")

        return callback


class ShownFigure(ipywidgets.HBox):
    """A figure shown as an image in the theme's colours, with the HTML `numbers` beside it.

    `draw` brings the figure up to date. To be quick it may return a key and the artists that move.
    All else is then rendered again only when the key changes.
    """

    def __init__(
        self, figure: StyledFigure, draw: Callable[[], tuple[object, Sequence[Artist]] | None]
    ) -> None:
        width = figure.get_figwidth() * PIXELS_PER_INCH
        layout = {"max_width": f"{width:.0f}px", "min_width": "0"}
        layout |= {"flex": "1 1 480px", "object_fit": "contain"}
        self._image = ipywidgets.Image(format="png", layout=layout).add_class("ffd-drawn")
        self.numbers = ipywidgets.HTML()
        super().__init__([self._image, self.numbers], layout=_ROW)
        self._figure = figure
        self._draw = draw
        self._canvas = FigureCanvasAgg(figure)
        self._background: tuple[object, Any] | None = None  # a key, and its pixels

    def followed(self) -> StyledFigure:
        return self._figure

    def png(self) -> bytes:
        return bytes(self._image.value)

    def refresh(self) -> None:
        background = self._background
        self._background = None  # in case drawing fails half-way
        with self._figure.styled():
            key, moving = self._draw() or (object(), ())
            if background is None or background[0] != key:
                for artist in moving:
                    artist.set_animated(True)  # which leaves it out of a whole drawing
                self._canvas.draw()
                background = key, self._canvas.copy_from_bbox(self._figure.bbox)
            self._canvas.restore_region(background[1])
            for artist in moving:
                artist.set_animated(False)
                self._figure.draw_artist(artist)
        picture = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
        picture.save(png := BytesIO(), "png", compress_level=1)
        self._image.value = png.getvalue()
        self._background = background


class LazyFigure:
    """A figure that is not on the screen, and so is drawn only once someone asks for it.

    `draw` is called again only when what `key` returns has changed, so that a user's own changes
    to the figure last.
    """

    def __init__(
        self, figure: StyledFigure, draw: Callable[[StyledFigure], None], key: Callable[[], object]
    ) -> None:
        self._figure = figure
        self._draw = draw
        self._key = key
        self._drawn: object = None
        self._is_followed = False

    def followed(self) -> StyledFigure:
        """The figure, which from now on `refresh` keeps up to date."""
        self._draw_if_stale()
        self._is_followed = True
        return self._figure

    def png(self) -> bytes:
        self._draw_if_stale()
        self._figure.savefig(png := BytesIO(), format="png", dpi="figure")
        return png.getvalue()

    def refresh(self) -> None:
        if self._is_followed:
            self._draw_if_stale()

    def _draw_if_stale(self) -> None:
        if self._drawn != (key := self._key()):
            with self._figure.styled():
                self._draw(self._figure)
            self._drawn = key


def trace_or_example(trace: Trace | None) -> Trace:
    return traces.example() if trace is None else traces.check_trace(trace)


def source_of(trace: Trace) -> str:
    """Where a trace comes from, for a title."""
    return str(trace.info.get("model") or f"{trace.info.get('source', 'unnamed')} data")


def values_of(controls: Controls) -> dict[str, Any]:
    return {name: control.value for name, control in controls.items()}


def row(*children: ipywidgets.Widget) -> ipywidgets.HBox:
    return ipywidgets.HBox(children, layout=_ROW)


def button(text: str, action: Callable[..., None]) -> ipywidgets.Button:
    made = ipywidgets.Button(description=text, layout={"width": "auto"})
    made.on_click(action)
    return made


def menu(name: str, options: Iterable[Any], value: Any) -> ipywidgets.Dropdown:
    """A drop-down menu. `options` are values, or pairs of a label and a value."""
    options = list(options)
    return ipywidgets.Dropdown(
        options=options,
        value=check_choice(name, value, [x[1] if isinstance(x, tuple) else x for x in options]),
        description=name,
        style={"description_width": "initial"},
        layout={"width": "max-content", "margin": "2px 14px 2px 2px"},
    )


def slider(name: str, value: int, low: int, high: int, width: int = 425) -> ipywidgets.IntSlider:
    value = check_integer(name, value, low, high)
    layout = {"width": f"{width}px", "max_width": "98%"}
    style = {"description_width": "62px"}
    return ipywidgets.IntSlider(value, low, high, description=name, style=style, layout=layout)


def place_menus(
    trace: Trace, layer: int | None, head: int, step: int
) -> dict[str, ipywidgets.Dropdown]:
    """The menus of the layer, by default the middle one, of the query head, and of the step."""
    layer = trace.layers[len(trace.layers) // 2] if layer is None else layer
    layers = menu("layer", trace.layers, check_integer("layer", layer))
    heads = trace.layer(layers.value).q.shape[1]
    head = check_integer("head", head, 0, heads - 1)
    steps = len(trace.positions)
    step = check_integer("step", step, -steps, steps - 1) % steps
    return {
        "layer": layers,
        "head": menu("head", range(heads), head),
        "step": menu("step", zip(step_labels(trace), range(steps), strict=True), step),
    }


def step_labels(trace: Trace) -> list[str]:
    """Each step's number, with its latest words or else its position."""
    labels = []
    for i, position in enumerate(trace.positions):
        for count in range(3, 25):  # in some scripts three tokens are only one character
            before = " ".join(trace.text(max(0, position + 1 - count), position + 1).split())[-24:]
            if len(before) >= _LEAST_IN_LABEL:
                break
        before = before.removeprefix(leading_marks(before))
        # Isolated, a text that runs from the right has its dots at its start and its number apart.
        words = f"…{before}" if before.isascii() else f"\u2068…{before}\u2069"
        labels.append(f"{i}: {words}" if before else f"{i}: token {position:,}")
    return labels


def html_text(text: str) -> str:
    """Users' text for HTML. Dollar signs get an element each, or MathJax would pair them up."""
    safe = escape(text.replace("\n", "↵"))
    return safe.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def html_numbers(sections: Mapping[str, Mapping[str, str]]) -> str:
    """A table of named numbers under headings."""
    rows: list[tuple[str, str]] = []
    for title, numbers in sections.items():
        rows += [(f"<b>{title}</b>", ""), *numbers.items()]
    body = "".join(
        f"<tr><td style='{_CELL};text-align:left'>{name}</td>"
        f"<td style='{_CELL};text-align:right'>{number}</td></tr>"
        for name, number in rows
    )
    return f"<div style='margin-left:8px'><table style='white-space:nowrap'>{body}</table></div>"

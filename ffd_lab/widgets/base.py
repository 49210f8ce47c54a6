"""What all explorers share: one figure outside pyplot, shown through one image."""

from base64 import b64encode
from html import escape
from io import BytesIO
from threading import RLock
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

_PIXELS_PER_INCH = 96  # CSS pixels
_SHARPNESS = 1.5  # image pixels for each of those


class Explorer(ipywidgets.VBox):
    """Subclasses lay out `image` and their controls, and draw in `_draw`.

    Attributes:
        figure: The matplotlib figure as it is shown. `figure.savefig("name.pdf")` keeps it.
    """

    def __init__(self, inches: tuple[float, float]) -> None:
        super().__init__()
        self.figure = Figure(figsize=inches, dpi=_PIXELS_PER_INCH * _SHARPNESS, facecolor="white")
        self._canvas = FigureCanvasAgg(self.figure)
        width = f"{inches[0] * _PIXELS_PER_INCH:.0f}px"
        layout = {"width": width, "max_width": "100%", "object_fit": "contain"}
        self._image = ipywidgets.Image(format="png", layout=layout)
        self._message = ipywidgets.HTML()
        self._lock = RLock()  # some front ends call back from several threads

    def _start(self, controls: list[Any], rows: list[Any]) -> None:
        """Draw for the first time. A fault is raised now, and later shown in the widget."""
        self.children = [*rows, self._message]
        self._redraw()
        for control in controls:
            control.observe(self._on_change, "value")

    def _draw(self) -> None:
        raise NotImplementedError

    def _redraw(self) -> None:
        with self._lock:
            self._draw()
            self._canvas.draw()
            picture, png = (
                Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB"),
                BytesIO(),
            )
            picture.save(png, "png", compress_level=1)
            self._image.value = png.getvalue()

    def _on_change(self, change: Any) -> None:
        try:
            self._redraw()
            self._message.value = ""
        except Exception as error:  # a callback's exception would vanish into a log
            self._message.value = f"<b style='color:#D55E00'>Not updated: {escape(str(error))}</b>"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """With a picture beside the widget, for viewers that run no kernel."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {
            "text/plain": repr(self),
            "image/png": b64encode(self._image.value).decode(),
            "application/vnd.jupyter.widget-view+json": view,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def html_text(text: str) -> str:
    """Users' text for HTML. Dollar signs get an element each, or MathJax would pair them up."""
    return (
        escape(text.replace("\n", "↵"))
        .replace("$", "<span>$</span>")
        .replace("\\", "<span>\\</span>")
    )

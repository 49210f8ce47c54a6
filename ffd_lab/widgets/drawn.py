"""Explorers that matplotlib draws, shown through one image in the theme's colours."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any

import ipywidgets
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, parts
from ffd_lab.widgets.base import PIXELS_PER_INCH, Explorer


class DrawnExplorer(Explorer):
    def __init__(
        self, inches: tuple[float, float], trace: Trace | None, controls: Mapping[str, Any]
    ) -> None:
        super().__init__(inches, trace)
        self._declare(controls)
        self._canvas = FigureCanvasAgg(self._figure)
        layout = {"max_width": f"{inches[0] * PIXELS_PER_INCH:.0f}px", "min_width": "0"}
        layout |= {"flex": "1 1 480px", "object_fit": "contain"}
        self._image = ipywidgets.Image(format="png", layout=layout).add_class("ffd-drawn")
        self._numbers = ipywidgets.HTML()
        self._background: tuple[Any, Any] | None = None

    def _draw(self) -> tuple[Any, Sequence[Any]] | None:
        """Bring the figure and the text up to date.

        To be quick it may return a key and some artists. All but those is then drawn again only
        when the key changes.
        """
        raise NotImplementedError

    def _control_rows(self, *buttons: Any) -> list[Any]:
        """The menus, and below them the sliders."""
        controls = list(self._controls.values())
        menus = [x for x in controls if isinstance(x, ipywidgets.Dropdown)]
        return [parts.row(*menus), parts.row(*(x for x in controls if x not in menus), *buttons)]

    def _picture_row(self) -> Any:
        theme = ipywidgets.HTML(f"<style>{browser.style('drawn.css')}</style>")
        return parts.row(self._image, self._numbers, theme)

    def _png(self) -> bytes:
        return bytes(self._image.value)

    def _redraw(self) -> None:
        with self._lock, self._figure.styled():
            self._links.value, background, self._background = "", self._background, None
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
            self._image.value, self._background = png.getvalue(), background

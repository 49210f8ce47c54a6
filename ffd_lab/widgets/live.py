"""Explorers that the browser draws. Their matplotlib figure is made only when it is asked for."""

from collections.abc import Callable
from html import escape
from io import BytesIO
from pathlib import Path
from typing import Any

from ffd_lab._files import PathLike, check_writable, write_text
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, parts
from ffd_lab.widgets.base import Explorer


class LiveExplorer(Explorer):
    _trace: Trace

    def __init__(self, inches: tuple[float, float], trace: Trace) -> None:
        super().__init__(inches, trace)
        self._figure_is_held = False
        self._painted: Any = None

    @property
    def figure(self) -> StyledFigure:
        """The matplotlib figure of what is shown. From now on it follows the controls."""
        self._paint_if_stale()
        self._figure_is_held = True
        return self._figure

    def save_html(self, path: PathLike, **choices: Any) -> Path:
        """Write one file that stays live in a browser, with no Python and no network."""
        path = check_writable(path)
        write_text(path, self._page(**choices))
        return path

    def _update_browser(self) -> None:
        """Give the browser what it needs for the controls as they are now."""
        raise NotImplementedError

    def _paint(self) -> None:
        raise NotImplementedError

    def _fragment(self, *choices: Any, **named: Any) -> str:
        """What is shown, as HTML that needs nothing else."""
        raise NotImplementedError

    def _title(self) -> str:
        raise NotImplementedError

    def _page(self, **choices: Any) -> str:
        with self._lock:
            self._redraw()
            heading = f"<h1 style='font-size: 18px; margin: 0 0 8px'>{escape(self._title())}</h1>"
            return browser.page(self._title(), heading + self._fragment(**choices))

    def _page_button(self, choices: Callable[[], dict[str, Any]] = dict) -> Any:
        def offer() -> None:
            self._links.value = "Working it out…"
            try:
                page = self._page(**choices()).encode()
            finally:
                self._links.value = ""
            self._offer({f"Download the page ({len(page) / 1e6:.1f} MB)": "html"}, {"html": page})

        return parts.button("Save as a page", self._guarded(offer))

    def _redraw(self) -> None:
        with self._lock:
            self._links.value = ""
            self._update_browser()
            if self._figure_is_held:
                self._paint_if_stale()

    def _state_of_figure(self) -> Any:
        """Equal whenever the figure would be, so that a user's own changes to it last."""
        raise NotImplementedError

    def _paint_if_stale(self) -> None:
        with self._lock, self._figure.styled():
            if self._painted != (state := self._state_of_figure()):
                self._paint()
                self._painted = state

    def _png(self) -> bytes:
        self._paint_if_stale()
        return png_of(self._figure)


def png_of(figure: StyledFigure) -> bytes:
    figure.savefig(png := BytesIO(), format="png", dpi="figure")
    return png.getvalue()

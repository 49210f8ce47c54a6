"""The base of all explorers: it lays one out, shows it in a notebook, and exports it."""

from base64 import b64encode
from collections.abc import Callable, Sequence
from html import escape
from io import BytesIO
from itertools import count
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple, Protocol

import ipywidgets
import pandas as pd

from ffd_lab import traces
from ffd_lab._files import PathLike, check_writable, replacing, write_text
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.tables.csv_file import to_text
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, parts, script
from ffd_lab.widgets.parts import PIXELS_PER_INCH, LazyFigure, ShownFigure

_SHARPNESS = 1.5  # image pixels for each CSS pixel
_WIDGET = "application/vnd.jupyter.widget-view+json"
_STORED = ("ffd.traces.load(", "ffd.traces.example(", "ffd.traces.long_example(")


class View(Protocol):
    """A widget that the browser draws, and that can stay live in a saved page."""

    def refresh(self) -> None:
        """Give the browser what it needs for the present state."""

    def check_edits(self) -> None:
        """If a user's rule has been edited, show it anew or raise a ValueError."""

    def arguments(self) -> dict[str, Any]:
        """The keywords with which the explorer's function shows this again."""

    def title(self) -> str:
        """The heading of a saved page."""

    def fragment(self) -> str:
        """What is shown, as HTML that needs nothing else. It may take keywords of `save_html`."""

    def site_recipe(self, maker: str) -> dict[str, Any] | None:
        """What `ffd-lab site` needs to show this again from a saved notebook, if it can."""


class Owner(NamedTuple):
    """What an explorer shares with a view whose state the browser can change."""

    lock: RLock
    message: parts.Message
    redraw: Callable[[], None]


class Explorer(ipywidgets.VBox):
    """A live picture. Setting `.value` of one of its controls redraws it."""

    # A subclass declares its controls, sets `_picture`, defines `_table`, and calls `_start`.
    # If the browser draws it, it has a `_view`, and its picture is drawn only when asked for.
    _maker: str  # the function in `ffd_lab.widgets` that makes it
    _picture: LazyFigure | ShownFigure
    _view: View | None = None

    def __init__(self, inches: tuple[float, float], trace: Trace | None) -> None:
        super().__init__()
        self._trace = trace
        self._figure = StyledFigure(figsize=inches, dpi=PIXELS_PER_INCH * _SHARPNESS)
        self._controls: dict[str, ipywidgets.ValueWidget] = {}
        self._message = parts.Message()
        self._links = ipywidgets.HTML()
        self._lock = RLock()  # some front ends call back from several threads
        self._owner = Owner(self._lock, self._message, self._redraw)

    @property
    def figure(self) -> StyledFigure:
        """The matplotlib figure of what is shown. From now on it follows the controls."""
        with self._lock:
            return self._picture.followed()

    def table(self) -> pd.DataFrame:
        """The numbers that are shown."""
        with self._lock:
            self._check_edits()
            return self._table()

    def code(self, stem: str = "explorer") -> str:
        """Python that draws what is shown now, and writes it to `stem`.pdf.

        It looks for a trace that has no file in `stem`.safetensors, where `export` puts it.

        A rule of your own is pickled into it, for the same version of Python. A sweep's script
        measures its rules again, and holds as numbers only the points that it cannot measure.
        """
        source = (self._trace._code or script.trace_beside(stem)) if self._trace else None
        with self._lock:
            self._check_edits()
            return script.write(self._maker, source, self._arguments(), stem)

    def export(self, stem: PathLike) -> list[Path]:
        """Write `stem`.pdf, .csv and .py, and a trace that `traces.load` did not give.

        None of them may exist already.
        """
        stem = Path(stem)
        kinds = ["pdf", "csv", "py"]
        source = self._trace._code if self._trace else None
        if self._trace and not (source or "").startswith(_STORED):
            kinds.append("safetensors")
            source = script.trace_beside(stem.name)
        paths = {kind: check_writable(stem.with_name(f"{stem.name}.{kind}")) for kind in kinds}
        if taken := [path for path in paths.values() if path.exists()]:
            raise ValueError(f"{taken[0]} exists already: choose another name")
        for kind, content in self._exports(stem.name, source).items():
            with replacing(paths[kind]) as draft:
                draft.write_bytes(content)
        if self._trace and "safetensors" in paths:
            self._trace.save(paths["safetensors"])
        return list(paths.values())

    def save_html(self, path: PathLike, **choices: Any) -> Path:
        """Write one file that stays live in a browser, with no Python and no network."""
        path = check_writable(path)
        write_text(path, self._page(**choices))
        return path

    def _table(self) -> pd.DataFrame:
        raise NotImplementedError

    def _arguments(self) -> dict[str, Any]:
        """The keywords with which the maker shows this again."""
        return self._view.arguments() if self._view else parts.values_of(self._controls)

    def _check_edits(self) -> None:
        """Keep the numbers of a rule that has since been edited from leaving the explorer."""
        if self._view:
            self._view.check_edits()

    def _declare(self, controls: parts.Controls, *, follow: bool) -> None:
        """Make each control an attribute. With `follow`, a change of its value redraws."""
        self._controls |= controls
        for name, control in controls.items():
            setattr(self, name, control)
            if follow:
                control.observe(self._message.guard(self._redraw), "value")

    def _start(self, rows: Sequence[ipywidgets.Widget], *actions: ipywidgets.Widget) -> None:
        """Lay out and draw for the first time. A fault is raised now, and later shown."""
        export = self._button("Export", self._offer_exports)
        is_placed = any(self._message in getattr(row, "children", ()) for row in rows)
        message = [] if is_placed else [self._message]
        hiding = ipywidgets.HTML(f"<style>.{self._saved_picture} {{display: none}}</style>")
        last = parts.row(export, *actions, self._links, *message, hiding)
        self.children = [*rows, last, parts.Fence()]
        self.add_class("ffd-explorer")
        self._redraw()

    def _redraw(self) -> None:
        with self._lock:
            self._links.value = ""
            if self._view:
                self._view.refresh()
            self._picture.refresh()

    def _button(self, text: str, action: Callable[[], None]) -> ipywidgets.Button:
        return parts.button(text, self._message.guard(action))

    def _page_button(self, choices: Callable[[], dict[str, Any]] = dict) -> ipywidgets.Button:
        def offer() -> None:
            self._links.value = "Working it out…"
            try:
                page = self._page(**choices()).encode()
            finally:
                self._links.value = ""
            label = f"Download the page ({len(page) / 1e6:.1f} MB)"
            self._links.value = self._link(label, "html", page)

        return self._button("Save as a page", offer)

    def _page(self, **choices: Any) -> str:
        if not self._view:
            raise ValueError(
                f"{self._maker} is drawn by Python, so cannot stay live in a page: export gives "
                "its picture. save_html is for explore, explore_heads and explore_sweep"
            )
        with self._lock:
            self._check_edits()
            self._redraw()
            title = self._view.title()
            heading = f"<h1 style='font-size: 18px; margin: 0 0 8px'>{escape(title)}</h1>"
            return browser.page(title, heading + self._view.fragment(**choices))

    def _exports(self, stem: str, source: str | None) -> dict[str, bytes]:
        """The files' contents by suffix. `source` is the Python that gives the trace."""
        with self._lock:
            self._check_edits()
            self._redraw()  # so that a state that cannot be drawn is not exported either
            self.figure.savefig(pdf := BytesIO(), format="pdf")
            table = to_text(self._table())
            code = script.write(self._maker, source, self._arguments(), stem)
        return {"pdf": pdf.getvalue(), "csv": table.encode(), "py": code.encode()}

    def _offer_exports(self) -> None:
        self._links.value = ""  # earlier links must not outlast a refusal
        trace = self._trace
        if trace and trace._code is None:  # the script needs it, and it is too large for a link
            names = (Path(f"trace-{n}.safetensors") for n in count(1))
            trace.save(path := next(name for name in names if not name.exists()))
            trace._code = traces.load(path)._code
            self._message.say(f"The trace is now saved as {path}, for the Python.")
        files = self._exports(self._maker, trace._code if trace else None)
        labels = {"pdf": "PDF", "csv": "CSV", "py": "Python"}
        self._links.value = " · ".join(self._link(labels[x], x, files[x]) for x in files)

    def _link(self, label: str, suffix: str, content: bytes) -> str:
        return (
            f"<a download='{self._maker}.{suffix}' style='text-decoration:underline' href='data:"
            f"application/octet-stream;base64,{b64encode(content).decode()}'>{label}</a>"
        )

    def _png(self) -> bytes:
        with self._lock:
            return self._picture.png()

    @property
    def _saved_picture(self) -> str:
        """The CSS class of the picture in a notebook's output, which the live explorer hides."""
        return f"ffd-still-{self.model_id}"

    def _widget_output(self) -> dict[str, Any]:
        return {_WIDGET: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The widget with a picture beside it, for viewers that run no kernel."""
        data = {"text/plain": repr(self), "image/png": b64encode(self._png()).decode()}
        width = round(self._figure.get_figwidth() * PIXELS_PER_INCH)
        recipe = self._view.site_recipe(self._maker) if self._view else None
        metadata = {"image/png": {"width": width}, "ffd_lab": {"live": recipe}}
        return data | self._widget_output(), metadata

    def _ipython_display_(self, **options: Any) -> None:
        """Two outputs: a reopened notebook shows no picture from one that also has a widget."""
        from IPython.display import publish_display_data

        publish_display_data(self._widget_output() | {"text/plain": ""})
        data, metadata = self._repr_mimebundle_()
        del data[_WIDGET]
        data["text/html"] = (
            f"<div class='{self._saved_picture}'><p>A saved picture. Run the cell to explore it."
            f"</p><img alt='{self._maker}' width='{metadata['image/png']['width']}' "
            f"src='data:image/png;base64,{data['image/png']}'></div>"
        )
        publish_display_data(data, metadata)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

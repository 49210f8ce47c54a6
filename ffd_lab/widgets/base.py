"""What all explorers share: one figure outside pyplot, shown through one image, and its export."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from threading import RLock
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from ffd_lab._files import PathLike, check_writable, replacing
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.tables.csv_file import to_text
from ffd_lab.traces import Trace
from ffd_lab.widgets.parts import button, html_text, row

_PIXELS_PER_INCH = 96  # CSS pixels
_SHARPNESS = 1.5  # image pixels for each of those


class Explorer(ipywidgets.VBox):
    """A live picture. Setting `.value` of one of its controls redraws it.

    Attributes:
        figure: The matplotlib figure as it is shown.
    """

    _maker: str  # the function in `ffd_lab.widgets` that makes it

    def __init__(self, inches: tuple[float, float], trace: Trace | None) -> None:
        super().__init__()
        self._trace = trace
        self.figure = StyledFigure(figsize=inches, dpi=_PIXELS_PER_INCH * _SHARPNESS)
        self._canvas = FigureCanvasAgg(self.figure)
        width = f"{inches[0] * _PIXELS_PER_INCH:.0f}px"
        layout = {
            "width": width,
            "max_width": "100%",
            "object_fit": "contain",
            "align_self": "flex-start",
        }
        self._image = ipywidgets.Image(format="png", layout=layout)
        self._message, self._links = ipywidgets.HTML(), ipywidgets.HTML()
        self._lock = RLock()  # some front ends call back from several threads
        self._background: tuple[Any, Any] | None = None

    def table(self) -> pd.DataFrame:
        """The numbers that are shown."""
        raise NotImplementedError

    def code(self, stem: str = "explorer") -> str:
        """Python that draws what is shown now, and writes it to `stem`.pdf."""
        lines, given = ["import ffd_lab as ffd", ""], []
        if self._trace is not None:
            if self._trace._code is None:
                lines.append("# export() saves the trace there. Or use trace.save(path).")
            stored = f"ffd.traces.load({stem + '.safetensors'!r})"
            lines.append(f"trace = {self._trace._code or stored}")
            given.append("trace")
        given += [f"{name}={value!r}" for name, value in self._arguments().items()]
        lines += [f"explorer = ffd.widgets.{self._maker}(", *(f"    {x}," for x in given), ")"]
        return "\n".join([*lines, f"explorer.figure.savefig({stem + '.pdf'!r})", ""])

    def export(self, stem: PathLike) -> list[Path]:
        """Write `stem`.pdf, .csv and .py, and a trace that has no file. None may exist already."""
        stem = Path(stem)
        unsaved = self._trace if self._trace and self._trace._code is None else None
        kinds = ["pdf", "csv", "py", *(["safetensors"] if unsaved else [])]
        paths = [check_writable(stem.with_name(f"{stem.name}.{kind}")) for kind in kinds]
        if taken := [path for path in paths if path.exists()]:
            raise ValueError(f"{taken[0]} exists already: choose another name")
        for path, content in zip(paths, self._exports(stem.name).values(), strict=False):
            with replacing(path) as draft:
                draft.write_bytes(content)
        if unsaved:
            unsaved.save(paths[-1])
        return paths

    def _arguments(self) -> dict[str, Any]:
        """Those of the maker that lead to what is shown."""
        raise NotImplementedError

    def _draw(self) -> tuple[Any, Sequence[Any]] | None:
        """Bring the figure and the text up to date.

        To be quick it may return a key and some artists. All but those is then drawn again only
        when the key changes.
        """
        raise NotImplementedError

    def _start(self, controls: Sequence[Any], rows: Sequence[Any]) -> None:
        """Draw for the first time. A fault is raised now, and later shown in the widget."""
        export = button("Export", self._guarded(self._offer_exports))
        self.children = [*rows, row(export, self._links, self._message)]
        self._redraw()
        for control in controls:
            control.observe(self._guarded(self._redraw), "value")

    def _redraw(self) -> None:
        with self._lock, self.figure.styled():
            self._links.value, background, self._background = "", self._background, None
            key, moving = self._draw() or (object(), ())
            if background is None or background[0] != key:
                with _hidden(moving):
                    self._canvas.draw()
                background = key, self._canvas.copy_from_bbox(self.figure.bbox)
            self._canvas.restore_region(background[1])
            for artist in moving:
                self.figure.draw_artist(artist)
            picture = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
            picture.save(png := BytesIO(), "png", compress_level=1)
            self._image.value, self._background = png.getvalue(), background

    def _guarded(self, action: Callable[[], None]) -> Callable[..., None]:
        """A callback's exception would vanish into a log."""

        def run(*_: Any) -> None:
            try:
                self._message.value = ""
                action()
            except Exception as error:
                self._complain(f"Not updated: {error or type(error).__name__}")

        return run

    def _complain(self, text: str) -> None:
        self._message.value = f"<b style='color:#E8710A'>{html_text(text)}</b>"

    def _exports(self, stem: str) -> dict[str, bytes]:
        with self._lock:
            self._redraw()  # so that a state that cannot be drawn is not exported either
            self.figure.savefig(pdf := BytesIO(), format="pdf")
            table, code = to_text(self.table()), self.code(stem)
        return {"pdf": pdf.getvalue(), "csv": table.encode(), "py": code.encode()}

    def _offer_exports(self) -> None:
        labels = {"pdf": "PDF", "csv": "CSV", "py": "Python"}
        self._links.value = " · ".join(
            f"<a download='{self._maker}.{kind}' style='text-decoration:underline' href='data:"
            f"application/octet-stream;base64,{b64encode(content).decode()}'>{labels[kind]}</a>"
            for kind, content in self._exports(self._maker).items()
        )

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """With a picture beside the widget, for viewers that run no kernel."""
        data = {
            "text/plain": repr(self),
            "image/png": b64encode(self._image.value).decode(),
            "application/vnd.jupyter.widget-view+json": {
                "version_major": 2,
                "version_minor": 0,
                "model_id": self.model_id,
            },
        }
        return data, {"image/png": {"width": round(self.figure.get_figwidth() * _PIXELS_PER_INCH)}}

    _ipython_display_ = None  # ipywidgets 7 would show itself through this, without the picture

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@contextmanager
def _hidden(artists: Sequence[Any]) -> Iterator[None]:
    for artist in artists:
        artist.set_visible(False)
    try:
        yield
    finally:
        for artist in artists:
            artist.set_visible(True)

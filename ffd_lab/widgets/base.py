"""What all explorers share: controls, a matplotlib figure of what is shown, and its export."""

from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from io import BytesIO
from itertools import count
from pathlib import Path
from threading import RLock
from types import SimpleNamespace
from typing import Any

import ipywidgets
import pandas as pd

from ffd_lab import traces
from ffd_lab._files import PathLike, check_writable, replacing
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.tables.csv_file import to_text
from ffd_lab.traces import Trace
from ffd_lab.widgets import export
from ffd_lab.widgets.parts import button, html_text, row

PIXELS_PER_INCH = 96  # CSS pixels
_SHARPNESS = 1.5  # image pixels for each of those
_WIDGET = "application/vnd.jupyter.widget-view+json"
_STORED = ("ffd.traces.load(", "ffd.traces.example(", "ffd.traces.long_example(")


class Explorer(ipywidgets.VBox):
    """A live picture. Setting `.value` of one of its controls redraws it."""

    _maker: str  # the function in `ffd_lab.widgets` that makes it

    def __init__(self, inches: tuple[float, float], trace: Trace | None) -> None:
        super().__init__()
        self._trace = trace
        self._figure = StyledFigure(figsize=inches, dpi=PIXELS_PER_INCH * _SHARPNESS)
        self._controls: dict[str, Any] = {}
        self._message, self._links = ipywidgets.HTML(), ipywidgets.HTML()
        self._lock = RLock()  # some front ends call back from several threads

    @property
    def figure(self) -> StyledFigure:
        """The matplotlib figure of what is shown."""
        return self._figure

    def table(self) -> pd.DataFrame:
        """The numbers that are shown."""
        raise NotImplementedError

    def code(self, stem: str = "explorer") -> str:
        """Python that draws what is shown now, and writes it to `stem`.pdf.

        It looks for a trace that has no file in `stem`.safetensors, where `export` puts it.
        """
        trace = (self._trace._code or export.trace_beside(stem)) if self._trace else None
        return export.script(self._maker, trace, self._arguments(), stem)

    def export(self, stem: PathLike) -> list[Path]:
        """Write `stem`.pdf, .csv and .py, and a trace that `traces.load` did not give.

        None of them may exist already.
        """
        stem, trace = Path(stem), self._trace
        is_stored = trace is None or (trace._code or "").startswith(_STORED)
        kinds = ["pdf", "csv", "py", *([] if is_stored else ["safetensors"])]
        paths = [check_writable(stem.with_name(f"{stem.name}.{kind}")) for kind in kinds]
        if taken := [path for path in paths if path.exists()]:
            raise ValueError(f"{taken[0]} exists already: choose another name")
        source = export.trace_beside(stem.name) if not is_stored else trace._code if trace else None
        for path, content in zip(paths, self._exports(stem.name, source).values(), strict=False):
            with replacing(path) as draft:
                draft.write_bytes(content)
        if trace and not is_stored:
            trace.save(paths[-1])
        return paths

    def save_html(self, path: PathLike, **choices: Any) -> Path:
        """Write one file that stays live in a browser, with no Python and no network."""
        raise ValueError(
            f"{self._maker} is drawn by Python, so cannot stay live in a page: export gives its "
            "picture. save_html is for explore, explore_heads and explore_sweep"
        )

    @property
    def _now(self) -> Any:
        """The value of each control, by its name."""
        return SimpleNamespace(**{name: x.value for name, x in self._controls.items()})

    def _declare(self, controls: Mapping[str, Any]) -> None:
        """Each becomes an attribute, and by default a keyword of the exported call."""
        self._controls |= controls
        for name, control in controls.items():
            setattr(self, name, control)

    def _arguments(self) -> dict[str, Any]:
        """Those of the maker that lead to what is shown."""
        return vars(self._now)

    def _redraw(self) -> None:
        """Bring what is shown up to date."""
        raise NotImplementedError

    def _png(self) -> bytes:
        raise NotImplementedError

    def _start(self, rows: Sequence[Any], *actions: Any, follow: bool = True) -> None:
        """Draw for the first time. A fault is raised now, and later shown in the widget."""
        offer = button("Export", self._guarded(self._offer_exports))
        hiding = ipywidgets.HTML(f"<style>.{self._still} {{display: none}}</style>")
        # One that waits for a button shows its messages beside that.
        messages = [self._message] if follow else []
        self.children = [*rows, row(offer, *actions, self._links, *messages, hiding)]
        self._redraw()
        for control in self._controls.values() if follow else ():
            control.observe(self._guarded(self._redraw), "value")

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        """A callback's exception would vanish into a log."""

        def run(*_: Any, **keywords: Any) -> None:
            try:
                self._message.value = ""
                action(**keywords)
            except Exception as error:
                self._complain(f"Not updated: {str(error) or type(error).__name__}")

        return run

    def _complain(self, text: str) -> None:
        self._message.value = f"<b style='color:#E8710A'>{html_text(text)}</b>"

    def _exports(self, stem: str, trace: str | None) -> dict[str, bytes]:
        with self._lock:
            self._redraw()  # so that a state that cannot be drawn is not exported either
            self.figure.savefig(pdf := BytesIO(), format="pdf")
            table = to_text(self.table())
            code = export.script(self._maker, trace, self._arguments(), stem)
        return {"pdf": pdf.getvalue(), "csv": table.encode(), "py": code.encode()}

    def _offer_exports(self) -> None:
        trace = self._trace
        if trace and trace._code is None:  # the script needs it, and it is too large for a link
            names = (Path(f"trace-{n}.safetensors") for n in count(1))
            trace.save(path := next(name for name in names if not name.exists()))
            trace._code = traces.load(path)._code
            self._message.value = html_text(f"The trace is now saved as {path}, for the Python.")
        files = self._exports(self._maker, trace._code if trace else None)
        self._offer({"PDF": "pdf", "CSV": "csv", "Python": "py"}, files)

    def _offer(self, kinds: Mapping[str, str], files: Mapping[str, bytes]) -> None:
        self._links.value = " · ".join(
            f"<a download='{self._maker}.{kind}' style='text-decoration:underline' href='data:"
            f"application/octet-stream;base64,{b64encode(files[kind]).decode()}'>{label}</a>"
            for label, kind in kinds.items()
        )

    @property
    def _still(self) -> str:
        """The CSS class of the saved picture, which the live explorer hides."""
        return f"ffd-still-{self.model_id}"

    def _site_recipe(self) -> dict[str, Any] | None:
        """What `ffd-lab site` needs to make this explorer again from a saved notebook."""
        return None

    def _view_of_widget(self) -> dict[str, Any]:
        return {"version_major": 2, "version_minor": 0, "model_id": self.model_id}

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """With a picture beside the widget, for viewers that run no kernel."""
        data = {
            "text/plain": repr(self),
            "image/png": b64encode(self._png()).decode(),
            _WIDGET: self._view_of_widget(),
        }
        width = round(self._figure.get_figwidth() * PIXELS_PER_INCH)
        return data, {"image/png": {"width": width}, "ffd_lab": {"live": self._site_recipe()}}

    def _ipython_display_(self, **options: Any) -> None:
        """Two outputs: a reopened notebook shows no picture from one that also has a widget."""
        from IPython.display import publish_display_data

        publish_display_data({_WIDGET: self._view_of_widget(), "text/plain": ""})
        data, about = self._repr_mimebundle_()
        del data[_WIDGET]
        data["text/html"] = (
            f"<div class='{self._still}'><p>A saved picture. Run the cell to explore it.</p>"
            f"<img alt='{self._maker}' width='{about['image/png']['width']}' "
            f"src='data:image/png;base64,{data['image/png']}'></div>"
        )
        publish_display_data(data, about)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

"""A slider for real numbers. Those of ipywidgets round a value to their step as they are shown."""

from typing import Any

import anywidget
import ipywidgets
import numpy as np
import traitlets

from ffd_lab.widgets import browser


class Knob(anywidget.AnyWidget, ipywidgets.ValueWidget):
    """Its `value` is a number, or a pair (from, to), which is held within `min` and `max`.

    The slider covers `span` in steps of `step`, and the box beside it takes any value. With
    `percent` the box counts in hundredths.
    """

    _esm, _css = browser.script("knob-widget.js"), browser.style()
    value = traitlets.Any().tag(sync=True)
    min, max, step = (traitlets.Float().tag(sync=True) for _ in range(3))
    span = traitlets.Tuple().tag(sync=True)
    description = traitlets.Unicode().tag(sync=True)
    percent = traitlets.Bool().tag(sync=True)

    def __init__(
        self, name: str, value: Any, low: float, high: float, step: float, **options: Any
    ) -> None:
        options = {"span": (low, high)} | options
        super().__init__(description=name, min=low, max=high, step=step, **options)
        self.value = value

    @traitlets.validate("value")
    def _within_limits(self, proposal: Any) -> Any:
        found = np.clip(np.asarray(proposal["value"], float), self.min, self.max)
        if np.isnan(found).any() or (
            self.value is not None and found.shape != np.shape(self.value)
        ):
            like = f"like {self.value}, got {proposal['value']!r}"
            raise traitlets.TraitError(f"{self.description} must be {like}")
        return tuple(sorted(found.tolist())) if found.ndim else found.item()

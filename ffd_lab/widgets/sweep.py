"""The sweep builder."""

import sys
import warnings
from collections.abc import Sequence
from threading import Event, Thread
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd

from ffd_lab import methods as rules
from ffd_lab import plots, sweeps
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods import Method
from ffd_lab.methods.grid import as_list, families
from ffd_lab.methods.identity import digest
from ffd_lab.methods.spelling import spell
from ffd_lab.plots.style import INK, label_axes
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.parts import html_text

_RANGES = {"delta": (0, 20, 0.5), "budget": (0.01, 1, 0.01), "p": (0.3, 0.999, 0.001)}
_SHOWN = ["kept", "traffic", "mass", "error", "error_p95"]


def explore_sweep(
    trace: Trace | None = None,
    methods: Any = ("released", "centered", "quest-ends"),
    *,
    delta: tuple[float, float] = (1, 12),
    budget: tuple[float, float] = (0.02, 0.8),
    p: tuple[float, float] = (0.6, 0.995),
    points: int = 10,
    pinned: Sequence[str] = (),
    results: pd.DataFrame | None = None,
) -> "SweepExplorer":
    """Build sweeps and watch their fronts grow. Every registered rule is on offer.

    Args:
        methods: What to run at once: names, or anything else that `methods.get` takes.
        delta, budget, p: The range of each kind of knob, which `points` values divide.
        pinned: Points to compare, as the list of them has it: "centered delta=5".
        results: A sweep's table to start from.
    """
    ranges = {"delta": delta, "budget": budget, "p": p}
    return SweepExplorer(parts.trace_or_example(trace), methods, ranges, points, pinned, results)


class SweepExplorer(Explorer):
    """Made by `explore_sweep`. Its controls are `methods`, `delta`, `budget`, `p`, `points`, `bits`
    and `block_size`, which take effect at `run`. Runs add up until `clear`."""

    _maker = "explore_sweep"
    _trace: Trace

    def __init__(
        self,
        trace: Trace,
        methods: Any,
        ranges: dict[str, tuple[float, float]],
        points: int,
        pinned: Sequence[str],
        results: pd.DataFrame | None,
    ) -> None:
        super().__init__((8.6, 3.5), trace)
        given = [rules.get(x) for x in as_list("methods", methods)] if methods else []
        registered = [rules.get(name) for name in rules.names()]
        usable = [rule for rule in registered if trace.has_history or not rule.needs_history]
        self._offered = {_label(rule): rule for rule in (*usable, *given)}
        self.methods = ipywidgets.SelectMultiple(
            options=list(self._offered),
            value=[_label(rule) for rule in given],
            rows=7,
            layout={"width": "170px"},
        )
        self.delta, self.budget, self.p = (_range(name, span) for name, span in ranges.items())
        points = check_integer("points", points, 2, 200)
        self.points = parts.slider(
            ipywidgets.IntSlider, "points", points, 480, min=2, max=max(40, points)
        )
        self.bits = parts.choice("bits", [("usual", 0), ("1", 1), ("2", 2), ("4", 4)], 0)
        sizes = [("usual", 0), *((str(n), n) for n in (1, 4, 16, 64, 128))]
        self.block_size = parts.choice("block", sizes, 0)
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "160px"})
        self._point = ipywidgets.Dropdown(layout={"width": "330px"})
        self._status, self._pins = ipywidgets.HTML(), ipywidgets.HTML()
        self._stopping, self._cleared = Event(), False
        self._thread: Thread | None = None
        self._points = None if results is None else _labelled(sweeps.summary(results))
        self._pinned: list[str] = []
        self._repeatable = results is None  # whether names alone can run all of it again
        with self.figure.styled():
            self._ax = self.figure.add_axes((0.08, 0.13, 0.6, 0.85))
        self._start([], self._rows())
        if given:
            self.run()
        for label in pinned:
            self.pin(label)

    def run(self, wait: bool = True) -> None:
        """Sweep the chosen methods. Without `wait` that goes on in the background, until `stop`."""
        if self._is_running():
            raise ValueError("a sweep is running: stop it first")
        plan = self._plan()
        self._stopping.clear()
        self._cleared = False
        if wait:
            self._work(plan)
        else:
            self._thread = Thread(target=self._guarded(lambda: self._work(plan)), daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """End the sweep after the layer at hand. Finished methods stay."""
        self._stopping.set()

    def pin(self, point: str) -> None:
        """Mark a point and list its figures. Pinning it again takes it off."""
        self.table()  # says so if there is nothing to pin
        check_choice("point", point, list(self._point.options))
        self._pinned = [x for x in (*self._pinned, point) if x != point or x not in self._pinned]
        self._redraw()

    def clear(self) -> None:
        """Forget all results, and end a sweep that is running."""
        self.stop()
        with self._lock:
            self._status.value, self._bar.value, self._cleared = "", 0, True
            self._points, self._pinned, self._repeatable = None, [], True
            self._redraw()

    def table(self) -> pd.DataFrame:
        if self._points is None:
            raise ValueError("there are no results yet: run a sweep")
        return self._points.reset_index(drop=True)

    def code(self, stem: str = "explorer") -> str:
        """The sweeps behind the picture, as Python. A rule of your own must be registered first.

        Results that were given, or that no name can run again, are read from `stem`.csv.
        """
        sweeps_of = [
            f"    ffd.sweep(trace, {_spelled(str(name), str(variant))!r}, "
            f"**{{{part.knob.iloc[0]!r}: {part.value.tolist()}}}),"
            for (name, variant), part in self.table().groupby(["method", "variant"], sort=False)
        ]
        lines = super().code(stem).replace("results=None", "results=results").split("\n")
        at = next(i for i, line in enumerate(lines) if line.startswith("explorer = "))
        if not self._repeatable:
            return "\n".join(
                [*lines[:at], f"results = ffd.tables.read({stem + '.csv'!r})", *lines[at:]]
            )
        lines[at:at] = ["results = pd.concat([", *sweeps_of, "], ignore_index=True)"]
        return "\n".join(["import pandas as pd", "", *lines])

    def _arguments(self) -> dict[str, Any]:
        return {"methods": (), "pinned": self._pinned, "results": None}

    def _rows(self) -> list[Any]:
        actions = {"Run": self._press_run, "Stop": self.stop, "Clear": self.clear}
        buttons = [parts.button(text, self._guarded(action)) for text, action in actions.items()]
        pin = parts.button("Pin or unpin", self._guarded(lambda: self.pin(self._point.value)))
        ranges = ipywidgets.VBox([self.delta, self.budget, self.p, self.points])
        running = parts.row(self.bits, self.block_size, *buttons, self._bar, self._status)
        pinning = parts.row(self._point, pin)
        return [parts.row(self.methods, ranges), running, self._image, pinning, self._pins]

    def _is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def _press_run(self) -> None:
        if self._thread and self._stopping.is_set():
            self._thread.join()
        if not self._is_running():  # the second click of a double click
            self.run(wait=False)

    def _follow_edits(self) -> None:
        """Take up each rule whose cell has been run again, and drop what its old code measured."""
        for label, old in self._offered.items():
            if (new := _as_it_is_now(old)) is not old:
                self._offered[label] = new
                if self._points is not None:
                    rest = self._points[self._points.method != old.name]
                    self._points = rest if len(rest) else None
                    self._pinned = [x for x in self._pinned if x in rest.index]
                    self._redraw()

    def _plan(self) -> list[tuple[Method, dict[str, Any]]]:
        if not self.methods.value:
            raise ValueError("choose at least one method")
        self._follow_edits()
        plan, count = [], self.points.value
        delta, budget, p = parts.values(self, *_RANGES).values()
        spread = {
            "delta": np.linspace(delta[0], delta[1], count).round(2),
            "budget": np.geomspace(budget[0], budget[1], count).round(4),
            "p": (1 - np.geomspace(1 - p[0], 1 - p[1], count)).round(4),
        }
        for rule in (self._offered[name] for name in self.methods.value):
            chosen = parts.values(self, "bits", "block_size")
            grid = {name: x for name, x in chosen.items() if x and name in rule.settings()}
            grid[rule.knob] = spread.get(rule.knob, rule.usual_values())
            families(rule, grid)  # refuses what cannot work
            self._repeatable &= _goes_by_name(rule)
            plan.append((rule, grid))
        return plan

    def _work(self, plan: list[tuple[Method, dict[str, Any]]]) -> None:
        self._bar.value = 0
        try:
            for i, (rule, grid) in enumerate(plan):
                self._status.value, tables, layers = html_text(rule.name), [], self._trace.layers
                batches = [layers] if rule.stateful else [[layer] for layer in layers]
                for j, batch in enumerate(batches, start=1):
                    if self._stopping.is_set():
                        return
                    options: Any = {"layers": batch, "jobs": 1, "progress": False} | grid
                    with warnings.catch_warnings(record=True, action="always") as caught:
                        tables.append(sweeps.sweep(self._trace, rule, **options))
                    for warning in caught:
                        self._complain(str(warning.message))
                    self._bar.value = (i + j / len(batches)) / len(plan)
                self._add(_labelled(sweeps.summary(pd.concat(tables, ignore_index=True))))
        finally:
            self._status.value = "Done." if self._bar.value == 1 else "Stopped."
            if self._cleared:
                self._status.value, self._bar.value = "", 0

    def _add(self, new: pd.DataFrame) -> None:
        with self._lock:
            if len(good := new[new.failure.isna()]) and not self._cleared:
                both = pd.concat([self._points, good])
                self._points = both[~both.index.duplicated(keep="last")]
                self._redraw()
        if len(failed := new.failure.dropna()):
            self._complain(f"{len(failed)} points failed. {failed.index[0]}: {failed.iloc[0]}")

    def _draw(self) -> None:
        self._ax.clear()
        labels = () if self._points is None else tuple(self._points.index)
        if labels != tuple(self._point.options):
            self._point.options = labels
            self._point.value = labels[-1] if labels else None
        self._pins.value = ""
        if self._points is None:
            label_axes(self._ax, "traffic (share of dense)", "output error")
            return
        plots.fronts(self._ax, self.table(), variants=True)
        rows = [[f"<b>{name}</b>" for name in ("", "point", *_SHOWN)]]
        for n, label in enumerate(self._pinned, start=1):
            point: Any = self._points.loc[label]
            (low, high), error = self._ax.get_ylim(), max(point.error, 1e-9)
            self._ax.set_ylim(min(low, error / 1.4), max(high, error * 1.4))
            ring: Any = {"markersize": 12, "fillstyle": "none", "color": INK}
            self._ax.plot(point.traffic, point.error, "o", **ring)
            self._ax.annotate(
                str(n), (point.traffic, point.error), (7, 5), textcoords="offset points"
            )
            rows.append([str(n), html_text(label), *(f"{point[name]:.3f}" for name in _SHOWN)])
        if self._pinned:
            self._pins.value = parts.html_table(rows, right=range(2, 7))


def _range(name: str, span: tuple[float, float]) -> Any:
    low, high, step = _RANGES[name]
    if np.shape(span) != (2,):
        raise ValueError(f"{name} must be a pair (from, to), got {span!r}")
    ends = sorted(check_number(name, x, low, high) for x in span)
    limits: Any = {
        "min": low,
        "max": high,
        "step": step,
        "readout_format": f".{len(str(step)) - 2}f",
    }
    return parts.slider(
        ipywidgets.FloatRangeSlider, name.replace("delta", "δ"), ends, 480, **limits
    )


def _labelled(points: pd.DataFrame) -> pd.DataFrame:
    labels = [
        f"{x.method} {x.variant} {x.knob}={x.value:g}".replace(" default ", " ")
        for x in points.itertuples()
    ]
    return points.set_axis(labels)


def _label(rule: Method) -> str:
    return spell(rule.name, settings=rule.variant())


def _as_it_is_now(rule: Method) -> Method:
    """The rule under the latest definition of its class, with the settings that were changed."""
    kind = type(rule)
    latest: Any = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None)
    if latest is None and rule.name in rules.names():
        latest = type(rules.get(rule.name))
    is_same = latest is kind or getattr(latest, "__qualname__", None) != kind.__qualname__
    return rule if is_same else rules.get(latest).replace(**rule.variant())


def _goes_by_name(rule: Method) -> bool:
    try:
        return digest(rules.get(_label(rule)).settings() | {rule.knob: 0}) == digest(
            rule.settings() | {rule.knob: 0}
        )
    except ValueError:
        return False


def _spelled(name: str, variant: str) -> str:
    return name if variant == "default" else ",".join([name, *variant.split()])

"""The sweep builder. js/fronts.js draws its curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets

from ffd_lab import methods as registry
from ffd_lab import plots
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.methods import Method
from ffd_lab.methods.grid import as_list, families
from ffd_lab.plots.lines import LOGARITHMIC, with_variant
from ffd_lab.plots.style import INK, in_order, label_axes, styles_of
from ffd_lab.sweeps.rows import figures_in
from ffd_lab.tables.columns import label as label_of_column
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, parts, rules
from ffd_lab.widgets.blocks import BlockExplorer, explore
from ffd_lab.widgets.export import Code
from ffd_lab.widgets.knob import Knob
from ffd_lab.widgets.live import LiveExplorer
from ffd_lab.widgets.sweep_job import Listener, SweepJob

_AXES = {"x": "traffic", "y": "error"}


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
    x: str = "traffic",
    y: str = "error",
    hidden: Sequence[str] = (),
) -> "SweepExplorer":
    """Build sweeps and watch their fronts grow. Every registered rule is on offer.

    Args:
        methods: What to run at once: names, or anything else that `methods.get` takes.
        delta, budget, p: The range of each kind of knob, which `points` values divide.
        pinned: Points to compare, as their tooltips name them: "centered delta=5".
        results: A sweep's table to start from.
        x, y: The columns on the axes.
        hidden: Curves to leave out, as the legend names them.
    """
    trace, points = parts.trace_or_example(trace), check_integer("points", points, 2, 200)
    given = [registry.get(rule) for rule in as_list("methods", methods)] if methods else []
    offered, chosen = rules.on_offer(trace, given), [rules.label_of(rule) for rule in given]
    sizes = [("usual", 0), *((str(n), n) for n in (1, 4, 16, 64, 128))]
    controls = {
        "methods": ipywidgets.SelectMultiple(
            options=list(dict.fromkeys([*chosen, *offered])),
            value=chosen,
            rows=7,
            layout={"width": "170px"},
        ),
        "delta": _range("delta", delta, 0, 20, 0.5),
        "budget": _range("budget", budget, 0.01, 1, 0.01),
        "p": _range("p", p, 0.3, 0.999, 0.001),
        "points": parts.counter("points", points, 2, max(40, points), 480),
        "bits": parts.choice("bits", [("usual", 0), ("1", 1), ("2", 2), ("4", 4)], 0),
        "block_size": parts.choice("block", sizes, 0),
    }
    explorer = SweepExplorer(trace, offered, controls, results)
    if given:
        explorer.run()
    explorer.show(x=x, y=y, hidden=hidden)
    for point in pinned:
        explorer.pin(point)
    return explorer


class _Fronts(anywidget.AnyWidget):
    _esm, _css = browser.script("fronts-widget.js"), browser.style()
    data, state = (traitlets.Dict().tag(sync=True) for _ in range(2))


class SweepExplorer(LiveExplorer):
    """Made by `explore_sweep`. Its controls are `methods`, `delta`, `budget`, `p`, `points`, `bits`
    and `block_size`, which take effect at `run`. Runs add up until `clear`.

    Attributes:
        worst: What `open_worst` last opened.
    """

    _maker = "explore_sweep"

    def __init__(
        self,
        trace: Trace,
        offered: dict[str, Method],
        controls: Mapping[str, Any],
        results: pd.DataFrame | None,
    ) -> None:
        super().__init__((8.6, 3.5), trace)
        self._declare(controls)
        self.worst: BlockExplorer | None = None
        self._offered, self._below = offered, ipywidgets.VBox()
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "160px"})
        self._status = ipywidgets.HTML()
        self._job = SweepJob(trace, results, Listener(self._redraw, self._progress, self._complain))
        self._view = _Fronts(state=_AXES | {"hidden": [], "pinned": []})
        actions = {"Run": self._press_run, "Stop": self.stop, "Clear": self.clear}
        buttons = [parts.button(text, self._guarded(action)) for text, action in actions.items()]
        menu, *sliders, bits, size = controls.values()
        running = parts.row(bits, size, *buttons, self._bar, self._status, self._message)
        rows = [parts.row(menu, ipywidgets.VBox(sliders)), running, self._view]
        self._start(rows, self._page_button(), follow=False)
        self.children = [*self.children, self._below]
        self._view.observe(lambda _: self._redraw(), "state")
        self._view.on_msg(lambda _, asked, __: self._guarded(self.open_worst)(point=asked["open"]))

    def run(self, wait: bool = True) -> None:
        """Sweep the chosen methods. Without `wait` that goes on in the background, until `stop`."""
        if not self._job.is_running:
            self._job.drop_edited()
        self._job.run(self._plan(), wait)

    def stop(self) -> None:
        """End the sweep after the layer at hand. Finished methods stay."""
        self._job.stop()

    def clear(self) -> None:
        """Forget all results, and end a sweep that is running."""
        self._job.clear()
        self.worst, self._below.children = None, []

    def pin(self, point: str) -> None:
        """Mark a point and list its figures. Pinning it again takes it off."""
        pinned = self._view.state["pinned"]
        check_choice("point", point, list(self._points().index))
        changed = [x for x in (*pinned, point) if x != point or x not in pinned]
        self._view.state = self._view.state | {"pinned": changed}

    def show(
        self, *, x: str | None = None, y: str | None = None, hidden: Sequence[str] | None = None
    ) -> None:
        """Choose the columns on the axes, and the curves to leave out."""
        state, data = dict(self._view.state), self._view.data
        for axis, name in (("x", x), ("y", y)):
            state[axis] = check_choice(axis, name or state[axis], list(data["metrics"]))
        if hidden is not None:
            names = [hidden] if isinstance(hidden, str) else hidden
            state["hidden"] = [check_choice("hidden", n, list(data["curves"])) for n in names]
        self._view.state = state

    def open_worst(self, point: str) -> None:
        """Show the head and step of a point's largest error below, in the linked view."""
        check_choice("point", point, list(self._points().index))
        rule = self._job.rule_of(point)
        if self._job.is_edited(point):
            raise ValueError(f"{rule.name} has been edited since this point: press Run")
        self.worst = explore(self._trace, method=rule, **self._job.worst_head(point))
        self.worst._view.reveal = True
        title = ipywidgets.HTML(f"<b>The worst head of {parts.html_text(point)}</b>")
        self._below.children = [title, self.worst]

    def table(self) -> pd.DataFrame:
        return self._points().reset_index(drop=True)

    def _points(self) -> pd.DataFrame:
        if self._job.points is None:
            raise ValueError("there are no results yet: run a sweep")
        return self._job.points

    def _arguments(self) -> dict[str, Any]:
        """The sweeps behind the picture, or their results if no name can run them again."""
        results: Any = self.table()
        if calls := self._job.calls():
            lines = ["pd.concat([", *(f"    {call}," for call in calls), "], ignore_index=True)"]
            results = Code("\n".join(lines))
        return {"methods": (), "results": results} | self._view.state

    def _site_recipe(self) -> dict[str, Any] | None:
        return {"saved": self._saved()}

    def _saved(self) -> dict[str, Any]:
        return {"data": self._view.data, "state": self._view.state}

    def _title(self) -> str:
        return f"Rules compared on {parts.source_of(self._trace)}"

    def _fragment(self, **choices: Any) -> str:
        self._points()
        if choices:
            raise ValueError(f"a sweep's page holds all its points, and takes no {min(choices)}")
        return browser.fragment("fronts-page.js", self._saved())

    def _press_run(self) -> None:
        if not self._job.is_running:  # the second click of a double click
            self.run(wait=False)

    def _progress(self, words: str, done: float) -> None:
        self._status.value, self._bar.value = parts.html_text(words), done

    def _plan(self) -> list[tuple[Method, dict[str, Any]]]:
        now, plan = self._now, []
        if not now.methods:
            raise ValueError("choose at least one method")
        spread = {
            "delta": np.linspace(now.delta[0], now.delta[1], now.points).round(2),
            "budget": np.geomspace(now.budget[0], now.budget[1], now.points).round(4),
            "p": (1 - np.geomspace(1 - now.p[0], 1 - now.p[1], now.points)).round(4),
        }
        for name in now.methods:
            rule = self._offered[name] = rules.as_it_is_now(self._offered[name])
            chosen = {"bits": now.bits, "block_size": now.block_size}
            grid = {name: x for name, x in chosen.items() if x and name in rule.settings()}
            grid[rule.knob] = spread.get(rule.knob, rule.usual_values())
            families(rule, grid)  # refuses what cannot work
            plan.append((rule, grid))
        return plan

    def _update_browser(self) -> None:
        data, state = _curves(self._job.points), self._view.state
        labels = {point["label"] for point in data["points"]}
        with self._view.hold_sync():
            self._view.data = data
            self._view.state = {
                **{
                    axis: state[axis] if state[axis] in data["metrics"] else _AXES[axis]
                    for axis in _AXES
                },
                "hidden": [name for name in state["hidden"] if name in data["curves"]],
                "pinned": [label for label in state["pinned"] if label in labels],
            }

    def _state_of_figure(self) -> Any:
        return self._view.data, self._view.state

    def _paint(self) -> None:
        self._figure.clear()
        ax, state = self._figure.add_axes((0.08, 0.13, 0.6, 0.85)), self._view.state
        x, y, points = state["x"], state["y"], self._job.points
        if points is not None:
            points = points[~with_variant(points).isin(state["hidden"])]
        if points is None or points.empty:
            label_axes(ax, label_of_column(x), label_of_column(y))
            return
        if {"x": x, "y": y} == _AXES:
            plots.fronts(ax, points.reset_index(drop=True), variants=True)
        else:
            plots.curves(ax, points.reset_index(drop=True), y, x)
        for n, label in enumerate(state["pinned"], start=1):
            if label in points.index:
                at: Any = points[x][label], points[y][label]
                if ax.get_yscale() == "log":
                    (low, high), height = ax.get_ylim(), max(at[1], 1e-9)
                    ax.set_ylim(min(low, height / 1.4), max(high, height * 1.4))
                ax.plot(*at, "o", markersize=12, fillstyle="none", color=INK)
                ax.annotate(str(n), at, (7, 5), textcoords="offset points")


def _curves(points: pd.DataFrame | None) -> dict[str, Any]:
    """What js/fronts.js is given."""
    rows, styles, names = [], {}, list(_AXES.values())
    if points is not None:
        points = points.assign(curve=with_variant(points)).sort_values("value", kind="stable")
        names = [
            name for name in figures_in(points) if np.isfinite(points[name].astype(float)).any()
        ]
        styles = styles_of(in_order(sorted(dict.fromkeys(points.curve), key=len)))
        for label, point in points.iterrows():
            known = {name: float(point[name]) for name in names if pd.notna(point[name])}
            figures = {name: x for name, x in known.items() if np.isfinite(x)}
            rows.append({"label": label, "curve": point.curve, "figures": figures})
    return {
        "points": rows,
        "curves": {
            name: {"color": style["color"], "dashed": style["linestyle"] != "-", "order": i}
            for i, (name, style) in enumerate(styles.items())
        },
        "metrics": {
            name: {"label": label_of_column(name), "log": name in LOGARITHMIC} for name in names
        },
    }


def _range(name: str, span: tuple[float, float], low: float, high: float, step: float) -> Knob:
    if np.shape(span) != (2,):
        raise ValueError(f"{name} must be a pair (from, to), got {span!r}")
    ends = [check_number(name, x, low, high) for x in span]
    return Knob(name.replace("delta", "δ"), ends, low, high, step)

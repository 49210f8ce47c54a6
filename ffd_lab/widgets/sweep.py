"""The sweep explorer: its controls, the sweeps that it runs, and the curves for js/fronts.js."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from threading import Event, Lock, Thread, current_thread
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets

from ffd_lab import methods as registry
from ffd_lab import sweeps
from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.methods import Method
from ffd_lab.methods.grid import as_list, families
from ffd_lab.methods.registry import format_name, settings_of
from ffd_lab.plots.lines import with_variant
from ffd_lab.sweeps.rows import figures_in
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, curves, parts, rules
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.linked import BlockExplorer, explore
from ffd_lab.widgets.script import Code, as_code

_Request = tuple[Method, list[Any]]  # a rule, and the values of its knob to measure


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
    trace = parts.trace_or_example(trace)
    points = check_integer("points", points, 2, 200)
    given = [registry.get(rule) for rule in as_list("methods", methods)] if methods else []
    offered = rules.on_offer(trace, given)
    chosen = [rules.label_of(rule) for rule in given]
    sizes = [("usual", 0), *((str(n), n) for n in (1, 4, 16, 64, 128))]
    controls = {
        "methods": ipywidgets.SelectMultiple(
            options=list(dict.fromkeys([*chosen, *offered])),
            value=chosen,
            rows=7,
            layout={"width": "170px"},
        ),
        "delta": _range_knob("delta", delta, 0, 20, 0.5),
        "budget": _range_knob("budget", budget, 0.01, 1, 0.01),
        "p": _range_knob("p", p, 0.3, 0.999, 0.001),
        "points": parts.slider("points", points, 2, max(40, points), 480),
        "bits": parts.menu("bits", [("usual", 0), ("1", 1), ("2", 2), ("4", 4)], 0),
        "block_size": parts.menu("block", sizes, 0),
    }
    explorer = SweepExplorer(trace, offered, controls, results)
    if given:
        explorer.run()
    explorer.show(x=x, y=y, hidden=hidden)
    for point in pinned:
        explorer.pin(point)
    return explorer


class SweepExplorer(Explorer):
    """Made by `explore_sweep`. Runs add up until `clear`.

    Its controls are `methods`, `delta`, `budget`, `p`, `points`, `bits` and `block_size`, which
    take effect at `run`.

    Attributes:
        worst: What `open_worst` last opened.
    """

    _maker = "explore_sweep"
    _trace: Trace
    _view: "FrontsView"

    def __init__(
        self,
        trace: Trace,
        offered: dict[str, Method],
        controls: parts.Controls,
        results: pd.DataFrame | None,
    ) -> None:
        super().__init__((8.6, 3.5), trace)
        self._declare(controls, follow=False)
        self.worst: BlockExplorer | None = None
        self._offered = offered
        self._below = ipywidgets.VBox()
        self._bar = ipywidgets.FloatProgress(max=1, layout={"width": "160px"})
        self._status = ipywidgets.HTML()
        self._job = SweepJob(trace, results, self._catch_up)
        self._view = view = FrontsView(self._job)
        self._picture = parts.LazyFigure(self._figure, view.draw, view.saved)
        actions = {"Run": self._press_run, "Stop": self.stop, "Clear": self.clear}
        buttons = [self._button(text, action) for text, action in actions.items()]
        menu, *sliders, bits, size = controls.values()
        running = parts.row(bits, size, *buttons, self._bar, self._status, self._message)
        self._start([parts.row(menu, ipywidgets.VBox(sliders)), running, view], self._page_button())
        self.children = [*self.children, self._below]
        view.observe(lambda _: self._redraw(), "state")
        view.on_msg(lambda _, asked, __: self._answer(asked))

    @property
    def figure(self) -> StyledFigure:
        """The matplotlib figure of what is shown. From now on it follows the controls."""
        self._catch_up()
        return super().figure

    def run(self, wait: bool = True) -> None:
        """Sweep the chosen methods. Without `wait` that goes on in the background, until `stop`."""
        self._message.value = ""
        self._job.run(self._requests(), wait)

    def stop(self) -> None:
        """End the sweep after the layer at hand. Finished methods stay."""
        self._job.stop()

    def clear(self) -> None:
        """Forget all results, and end a sweep that is running."""
        self._job.clear()
        self.worst = None
        self._below.children = []

    def pin(self, point: str) -> None:
        """Mark a point and list its figures. Pinning it again takes it off."""
        check_choice("point", point, list(self._job.results().index))
        pinned = self._view.state["pinned"]
        pinned = [x for x in pinned if x != point] if point in pinned else [*pinned, point]
        self._view.state = self._view.state | {"pinned": pinned}

    def show(
        self, *, x: str | None = None, y: str | None = None, hidden: Sequence[str] | None = None
    ) -> None:
        """Choose the columns on the axes, and the curves to leave out."""
        self._catch_up()
        state = dict(self._view.state)
        data = self._view.data
        for axis, name in (("x", x), ("y", y)):
            state[axis] = check_choice(axis, name or state[axis], list(data["metrics"]))
        if hidden is not None:
            names = [hidden] if isinstance(hidden, str) else hidden
            state["hidden"] = [check_choice("hidden", n, list(data["curves"])) for n in names]
        self._view.state = state

    def open_worst(self, point: str) -> None:
        """Show the head and step of a point's largest error below, in the linked view."""
        check_choice("point", point, list(self._job.results().index))
        self._job.check_edits([point])
        rule = self._job.rule_of(point)
        rows = sweeps.sweep(self._trace, rule, by=["head", "step"], jobs=1, progress=False)
        worst = rows.iloc[rows.error.argmax()]
        place: Any = {name: int(worst[name]) for name in ("layer", "head", "step")}
        self.worst = explore(self._trace, method=rule, **place)
        self.worst._view.reveal = True
        title = ipywidgets.HTML(f"<b>The worst head of {parts.html_text(point)}</b>")
        self._below.children = [title, self.worst]

    def _table(self) -> pd.DataFrame:
        return self._job.results().reset_index(drop=True)

    def _press_run(self) -> None:
        if not self._job.is_busy():  # the second click of a double click
            self.run(wait=False)

    def _check_edits(self) -> None:
        self._catch_up()
        super()._check_edits()

    def _answer(self, asked: dict[str, Any]) -> None:
        if "point" in asked:
            self._message.guard(partial(self.open_worst, **asked))()
        elif asked["poll"] == self._view.poll:  # once, however many tabs show the explorer
            self._catch_up()

    def _catch_up(self) -> None:
        """Show what the job has done. While it runs, the browser keeps asking for this.

        Colab shows only changes that answer a request, so the job's own thread makes none.
        """
        job = self._job
        view = self._view
        view.poll = view.poll + 1 if job.is_running else 0  # first, so as to miss no last change
        words, self._bar.value = job.progress
        self._status.value = parts.html_text(words)
        while job.warnings:
            self._message.warn(job.warnings.pop(0))
        if view.points is not job.points:
            self._redraw()

    def _requests(self) -> list[_Request]:
        if not self.methods.value:
            raise ValueError("choose at least one method")
        count = self.points.value
        least_p, most_p = self.p.value
        spread = {
            "delta": np.linspace(self.delta.value[0], self.delta.value[1], count).round(2),
            "budget": np.geomspace(self.budget.value[0], self.budget.value[1], count).round(4),
            "p": (1 - np.geomspace(1 - least_p, 1 - most_p, count)).round(4),
        }
        chosen = {"bits": self.bits.value, "block_size": self.block_size.value}
        requests = []
        for label in self.methods.value:
            rule = self._offered[label] = rules.latest_definition(self._offered[label])
            others = list(rule.settings())[1:]
            fixed = {name: x for name, x in chosen.items() if x and name in others}
            values = as_list(rule.knob, spread.get(rule.knob, rule.usual_values()))
            families(rule, fixed | {rule.knob: values})  # refuses what cannot work
            requests.append((rule.replace(**fixed), values))
        return requests


@dataclass(eq=False)
class _SweptRule:
    """One rule's sweep, with what is needed to tell whether the rule has since been edited."""

    curve: str  # as the legend names it
    rule: Method
    digest: str | None
    values: list[Any]  # of the knob, where it did not fail
    rows: pd.DataFrame


class SweepJob:
    """Runs sweeps, in the background if asked, and adds up their points.

    It calls `changed` when one of these attributes has, but never from the background.

    Attributes:
        points: The summary of all runs, by labels such as "centered delta=5", or None.
        progress: Words, and the share that is done.
        warnings: What the user must be told. Whoever does so takes it off the list.
    """

    def __init__(
        self, trace: Trace, results: pd.DataFrame | None, changed: Callable[[], None]
    ) -> None:
        self.trace = trace
        self.points = None if results is None else _labelled(sweeps.summary(results))
        self.progress = "", 0.0
        self.warnings: list[str] = []
        self._on_change = changed
        self._runs: dict[str, _SweptRule] = {}  # of each point that was measured here
        self._stopping = Event()
        self._cleared = False
        self._lock = Lock()
        self._thread: Thread | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())

    def is_busy(self) -> bool:
        """Whether a sweep goes on in the background. One that was told to stop is waited for."""
        if self._thread and self._stopping.is_set():
            self._thread.join()
        return self.is_running

    def results(self) -> pd.DataFrame:
        if self.points is None:
            raise ValueError("there are no results yet: run a sweep")
        return self.points

    def run(self, requests: Sequence[_Request], wait: bool) -> None:
        if self.is_busy():
            raise ValueError("a sweep is running: stop it first")
        self._stopping.clear()
        self._cleared = False
        if wait:
            self._work(requests)
        else:
            self._thread = Thread(target=self._work_in_background, args=(requests,), daemon=True)
            self._thread.start()
            self._changed()

    def stop(self) -> None:
        self._stopping.set()

    def clear(self) -> None:
        self.stop()
        with self._lock:
            self.points = None
            self._runs = {}
            self._cleared = True
        self._progress("", 0)

    def check_edits(self, labels: Sequence[str] | None = None) -> None:
        """Raise a ValueError if the rule of one of these points, or of any, has been edited."""
        if edited := self._edited_curves(labels):
            raise ValueError(
                f"the rule of {' and '.join(edited)} has been edited, and no longer gives these "
                "points: press Run"
            )

    def rule_of(self, label: str) -> Method:
        """A point's rule. That of given results is found by its name."""
        point: Any = self.results().loc[label]
        if label not in self._runs:
            settings = dict(settings_of(point.variant))
            return registry.get(format_name(point.method, point.value, settings))
        rule = rules.latest_definition(self._runs[label].rule)
        return rule.replace(**{rule.knob: _number(point.value)})

    def as_python(self) -> Code:
        """The sweeps behind the points. What cannot be run again is written out as numbers."""
        lines: list[str] = []
        tables = ""
        for n, (_, part) in enumerate(self.results().groupby(["method", "variant"], sort=False), 1):
            code = self._sweep_code(f"rule_{n}", part) or as_code(f"table_{n}", part)
            lines += code.lines
            tables += f"    {code.expression},\n"
        return Code("results", [*lines, f"results = pd.concat([\n{tables}], ignore_index=True)"])

    def _sweep_code(self, variable: str, curve: pd.DataFrame) -> Code | None:
        if not all(label in self._runs for label in curve.index):
            return None
        rule = self.rule_of(curve.index[0])
        try:
            code = as_code(variable, rules.label_of(rule) if rules.name_of(rule) else rule)
        except ValueError:  # it cannot be pickled
            return None
        values = f"{rule.knob}={[_number(x) for x in curve.value]}"
        call = f"ffd.sweeps.summary(ffd.sweep(trace, {code.expression}, {values}))"
        return Code(call, code.lines)

    def _changed(self) -> None:
        if current_thread() is not self._thread:
            self._on_change()

    def _progress(self, words: str, done: float) -> None:
        self.progress = words, done
        self._changed()

    def _warn(self, words: str) -> None:
        self.warnings.append(words)
        self._changed()

    def _work_in_background(self, requests: Sequence[_Request]) -> None:
        try:
            self._work(requests)
        except Exception as error:
            self._warn(f"The sweep failed: {error}")

    def _work(self, requests: Sequence[_Request]) -> None:
        done = 0.0
        try:
            self._progress("", done)
            notice = self._drop_edited()  # later warnings must not take its place
            for i, (rule, values) in enumerate(requests):
                digest = rules.users_digest(rule)
                batches = self._batches(rule)
                tables = []
                for j, layers in enumerate(batches, start=1):
                    if self._stopping.is_set():
                        return
                    self._progress(rule.name, done)
                    with warnings.catch_warnings(record=True, action="always") as caught:
                        tables.append(self._sweep(rule, values, layers))
                    for warning in caught:
                        self._warn(f"{notice}{warning.message}")
                    done = (i + j / len(batches)) / len(requests)
                failed = self._add(rule, digest, values, pd.concat(tables, ignore_index=True))
                for label, failure in failed.head(1).items():
                    count = "1 point" if len(failed) == 1 else f"{len(failed)} points"
                    self._warn(f"{notice}{count} failed. {label}: {failure}")
        finally:
            if self._cleared:
                self._progress("", 0.0)
            else:
                self._progress("Done." if done == 1 else "Stopped.", done)

    def _batches(self, rule: Method) -> list[list[int]]:
        """The layers, in the smallest parts that can be swept alone at no extra cost."""
        layers = list(self.trace.layers)
        return [layers] if rule.stateful else [[layer] for layer in layers]

    def _sweep(self, rule: Method, values: list[Any], layers: list[int]) -> pd.DataFrame:
        knob: dict[str, Any] = {rule.knob: values}
        return sweeps.sweep(self.trace, rule, layers=layers, jobs=1, progress=False, **knob)

    def _add(
        self, rule: Method, digest: str | None, values: list[Any], rows: pd.DataFrame
    ) -> pd.Series:
        """Add a sweep's points. Gives the failures of those that are left out."""
        new = _labelled(sweeps.summary(rows))
        good = new[new.failure.isna()]
        with self._lock:
            if len(good) and not self._cleared:
                both = pd.concat([self.points, good])
                self.points = both[~both.index.duplicated(keep="last")]
                values = [x for x in values if x in set(good.value)]
                run = _SweptRule(with_variant(good).iloc[0], rule, digest, values, rows)
                self._runs = self._runs | dict.fromkeys(good.index, run)
        self._changed()
        return new.failure.dropna()

    def _drop_edited(self) -> str:
        """Forget the curves of rules that have been edited. Gives what the user was told."""
        if not (edited := self._edited_curves()):
            return ""
        with self._lock:
            stale = [label for label, run in self._runs.items() if run.curve in edited]
            self._runs = {label: run for label, run in self._runs.items() if label not in stale}
            if self.points is not None:
                rest = self.points.drop(stale)
                self.points = rest if len(rest) else None
        notice = f"Removed the old points and pins of {' and '.join(edited)}, after an edit. "
        self._warn(notice)
        return notice

    def _edited_curves(self, labels: Sequence[str] | None = None) -> list[str]:
        runs = [run for label, run in self._runs.items() if labels is None or label in labels]
        edited: list[str] = []
        for run in dict.fromkeys(runs):
            if run.digest and run.curve not in edited and self._is_edited(run):
                edited.append(run.curve)
        return edited

    def _is_edited(self, run: _SweptRule) -> bool:
        """Measure a sample of the run again, or all of it if the rule's digest has changed."""
        try:
            rule = rules.latest_definition(run.rule)
        except ValueError:  # its class no longer takes these settings
            return True
        digest = rules.users_digest(rule)
        new_digest = digest != run.digest
        batches = self._batches(rule)
        values = run.values
        if not new_digest:
            batches = [batches[len(batches) // 2]]
            values = [x for i, x in enumerate(values) if i in (0, len(values) // 2)]
        names = figures_in(run.rows)

        def measure(layers: list[int]) -> np.ndarray:
            with warnings.catch_warnings(action="ignore"):  # they were shown at the run
                try:
                    return self._sweep(rule, values, layers)[names].to_numpy(float)
                except ValueError:  # it refuses a value that it took
                    return np.empty(0)

        for layers in batches:
            for layer in layers:
                self.trace.layer(layer)  # a lost file must raise, and not pass for an edit
            stored = run.rows[run.rows.layer.isin(layers) & run.rows.value.isin(values)]
            if rules.is_edited(stored[names].to_numpy(float), partial(measure, layers), new_digest):
                return True
        run.digest = digest  # a sample will do next time
        return False


class FrontsView(anywidget.AnyWidget):
    """The curves of a job's points. `state` has the axes, the hidden curves and the pins."""

    _esm = browser.script("fronts-widget.js")
    _css = browser.style()
    data = traitlets.Dict().tag(sync=True)
    state = traitlets.Dict().tag(sync=True)
    poll = traitlets.Int().tag(sync=True)  # the browser soon sends it back, unless it is 0

    def __init__(self, job: SweepJob) -> None:
        super().__init__(state=curves.AXES | {"hidden": [], "pinned": []})
        self._job = job
        self.points: pd.DataFrame | None = None  # what `data` was made of

    def refresh(self) -> None:
        self.points = self._job.points
        data = curves.describe(self.points)
        labels = {point["label"] for point in data["points"]}
        state = dict(self.state)
        for axis, usual in curves.AXES.items():
            if state[axis] not in data["metrics"]:
                state[axis] = usual
        state["hidden"] = [name for name in state["hidden"] if name in data["curves"]]
        state["pinned"] = [label for label in state["pinned"] if label in labels]
        with self.hold_sync():
            self.data = data
            self.state = state

    def check_edits(self) -> None:
        self._job.check_edits()

    def arguments(self) -> dict[str, Any]:
        return {"methods": (), "results": self._job.as_python()} | self.state

    def saved(self) -> dict[str, Any]:
        """All that js/fronts-page.js needs."""
        return {"data": self.data, "state": self.state}

    def site_recipe(self, maker: str) -> dict[str, Any]:
        return {"saved": self.saved()}

    def title(self) -> str:
        return f"Rules compared on {parts.source_of(self._job.trace)}"

    def fragment(self, **choices: Any) -> str:
        self._job.results()  # refuses an empty page
        if choices:
            raise ValueError(f"a sweep's page holds all its points, and takes no {min(choices)}")
        return browser.fragment("fronts-page.js", self.saved())

    def draw(self, figure: StyledFigure) -> None:
        figure.clear()
        ax = figure.add_axes((0.08, 0.13, 0.6, 0.85))
        curves.draw(ax, self.data, self.state)


def _range_knob(
    name: str, span: tuple[float, float], low: float, high: float, step: float
) -> parts.Knob:
    if np.shape(span) != (2,):
        raise ValueError(f"{name} must be a pair (from, to), got {span!r}")
    ends = [check_number(name, x, low, high) for x in span]
    return parts.Knob(name.replace("delta", "δ"), ends, low, high, step)


def _labelled(points: pd.DataFrame) -> pd.DataFrame:
    labels = [
        f"{x.method} {x.variant} {x.knob}={x.value:g}".replace(" default ", " ")
        for x in points.itertuples()
    ]
    return points.set_axis(labels)


def _number(value: float) -> float:
    """A whole number as an integer, which a knob that counts needs."""
    return int(value) if float(value).is_integer() else float(value)

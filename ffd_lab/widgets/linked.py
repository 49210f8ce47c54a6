"""The linked view of one head's blocks, text and curve among all heads, and its two explorers."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets
from matplotlib.axes import Axes

from ffd_lab import methods, plots, sweeps
from ffd_lab._checks import check_choice, check_integers, check_number
from ffd_lab._files import PathLike
from ffd_lab.config import DEFAULT_DELTA, PRESETS, DefaultDelta
from ffd_lab.figures.styles import StyledFigure
from ffd_lab.methods import Method
from ffd_lab.methods.grid import as_list
from ffd_lab.methods.registry import format_name
from ffd_lab.plots.attention import block_scores, block_table
from ffd_lab.plots.rules import heat_map, read_by_one
from ffd_lab.plots.style import VERMILION, literal
from ffd_lab.reference import Explanation
from ffd_lab.traces import Trace
from ffd_lab.widgets import browser, marks, parts, rules, scenes
from ffd_lab.widgets.base import Explorer, Owner
from ffd_lab.widgets.scenes import HeadCache, Place, Reading, Scenes

_LARGEST_DELTA = 1000
_UNBOUNDED = 1e300  # JSON has no infinity
_LARGEST_ERROR = 0.3  # the top of the error's colours, fixed so that they compare across δ
_QUICKLY_MAPPED = 3e7  # numbers in all keys of a trace, counted again for each 16 steps
_HEIGHTS = ("", *marks.HEIGHTS)  # "" is the rule's first
_MAPPED = ("error", "kept", "traffic", "mass")
_PAGE_SCOPES = [
    ("all layers and steps", ()),
    ("this layer", ("layer",)),
    ("this step", ("step",)),
    ("this layer and step", ("layer", "step")),
]

Zoom = tuple[int, int] | None  # the tokens (from, to), or all


def explore(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    step: int = -1,
    preset: str = "centered",
    delta: float = DEFAULT_DELTA,
    zoom: Zoom = None,
    method: Any = None,
    against: Any = None,
    height: str = "",
    **settings: Any,
) -> "BlockExplorer":
    """Explore what a rule reads of a trace, by default the bundled one.

    The maps use at most 16 steps, evenly spread. A rule with state is slow to open, since each
    value of its knob is a pass through the trace. `table()` has a row for each mark in view, with
    the knob's value from which it is read in `kept_from`.

    Args:
        zoom: The tokens to show, as (from, to).
        method: Any rule that `sweep` takes, in place of `preset`.
        against: A second rule, which is shown at the first one's bytes.
        height: A choice of that menu, such as "exact score". By default the rule's first.
        **settings: Those of the rule, such as `budget=0.2`.
    """
    trace = parts.trace_or_example(trace)
    choices = {"method": method, "against": against} | settings
    explorer = BlockExplorer(trace, layer, head, step, preset, delta, zoom, **choices)
    explorer.height.value = check_choice("height", height, _HEIGHTS)
    return explorer


def explore_heads(
    trace: Trace | None = None,
    *,
    layer: int | None = None,
    head: int = 0,
    preset: str = "centered",
    delta: float = DEFAULT_DELTA,
    step: int = -1,
    zoom: Zoom = None,
    method: Any = None,
    against: Any = None,
    maps: Sequence[str] = _MAPPED[:2],
    **settings: Any,
) -> "HeadExplorer":
    """As `explore`, with two `maps` of all heads in front: error, kept, traffic or mass."""
    if len(maps) != 2:
        raise ValueError(f"maps must name two figures, got {maps!r}")
    trace = parts.trace_or_example(trace)
    given = _given_rules(preset, delta, method, against, **settings)
    explorer = HeadExplorer(trace, given, parts.place_menus(trace, layer, head, step), zoom)
    explorer.maps.value = [check_choice("maps", name, _MAPPED) for name in maps]
    return explorer


class BlockExplorer(Explorer):
    """Made by `explore`. Its table and its figure are of one head's blocks.

    Its controls are `layer`, `head`, `step`, `zoom`, `height`, `method`, `knob` and `against`.
    `preset` and `delta` are other names of `method` and `knob`.
    """

    _maker = "explore"
    _trace: Trace
    _view: "LinkedView"

    def __init__(
        self,
        trace: Trace,
        layer: int | None,
        head: int,
        step: int,
        preset: str,
        delta: float,
        zoom: Zoom = None,
        **choices: Any,
    ) -> None:
        given = _given_rules(preset, delta, **choices)
        place = parts.place_menus(trace, layer, head, step)
        super().__init__((7.2, 3.0), trace)
        view = self._view = LinkedView(trace, given, place, zoom, "blocks", self._owner)
        self._picture = parts.LazyFigure(self._figure, view.draw_blocks, view.figure_key)
        self._declare(view.controls_and_aliases(), follow=False)
        self._start([view], self._page_button(view.page_choices), view.page_scope)

    @property
    def rule(self) -> Method:
        """The rule that is shown, at the knob's value."""
        return self._view.rule

    @property
    def explanation(self) -> Explanation:
        """The step that is shown, for all heads."""
        self._check_edits()
        rule = self.rule
        return self._trace.explain(rule._as_config or rule, self.layer.value, self.step.value)

    def save_html(  # type: ignore[override]
        self,
        path: PathLike,
        *,
        layers: Sequence[int] | None = None,
        steps: Sequence[int] | None = None,
    ) -> Path:
        """Write one file that stays live in a browser, with no Python and no network.

        It holds the text, and all heads of `layers` at `steps`, by default all. A page of more
        than 25 MB is refused.

        With blocks of under 8 tokens, scores have one decimal, and those far below the line only an
        upper limit. What is read, the bytes and the errors are not rounded.
        """
        return super().save_html(path, layers=layers, steps=steps)

    def _table(self) -> pd.DataFrame:
        step, head = self._view.explain_head()
        blocks = self._view.zoomed_blocks(step, head)
        if pair := self._view.compared():
            for role, x in zip(("method", "against"), pair, strict=True):
                read = pd.Series(x.read).groupby(np.arange(len(x.read)) // step.block_size).mean()
                blocks[role] = x.name
                blocks[f"{role}_read"] = read
                blocks[f"{role}_traffic"] = x.traffic
                blocks[f"{role}_error"] = x.error
        return blocks


class HeadExplorer(Explorer):
    """Made by `explore_heads`. It has the controls of `explore`, and its table is of the maps.

    Attributes:
        blocks: What `open_blocks` made, if it has been called.
    """

    _maker = "explore_heads"
    _trace: Trace
    _view: "LinkedView"
    blocks: BlockExplorer | None = None

    def __init__(
        self, trace: Trace, given: Mapping[str, Method], place: parts.Controls, zoom: Zoom
    ) -> None:
        super().__init__((9, 4.2), trace)
        view = self._view = LinkedView(trace, given, place, zoom, "heads", self._owner)
        self._picture = parts.LazyFigure(self._figure, self._draw, view.figure_key)
        self._maps: tuple[object, pd.DataFrame] | None = None  # a key, and the table for it
        self._declare(view.controls_and_aliases(), follow=False)
        self._start([view], self._page_button(view.page_choices), view.page_scope)

    @property
    def rule(self) -> Method:
        """The rule that is shown, at the knob's value."""
        return self._view.rule

    def save_html(  # type: ignore[override]
        self,
        path: PathLike,
        *,
        layers: Sequence[int] | None = None,
        steps: Sequence[int] | None = None,
    ) -> Path:
        """Write a live page of `layers` at `steps`, as `BlockExplorer.save_html` does."""
        return super().save_html(path, layers=layers, steps=steps)

    def open_blocks(self) -> None:
        """Add a view of the chosen head's blocks below, at the step of its largest error."""
        self._check_edits()
        layer, head = self.layer.value, self.head.value
        rows = sweeps.sweep(
            self._trace, self.rule, layers=[layer], heads=[head], by="step", progress=False
        )
        step = int(rows.step.iloc[rows.error.argmax()])
        if self.blocks is None:
            method = {self.method.value: self.rule}
            self.blocks = explore(self._trace, layer=layer, head=head, step=step, method=method)
            self.children = [*self.children, ipywidgets.VBox([self.blocks])]
        else:
            for name in ("method", "knob", "layer", "head"):
                getattr(self.blocks, name).value = getattr(self, name).value
            self.blocks.step.value = step

    def _table(self) -> pd.DataFrame:
        pair = self._view.compared()
        key = self.knob.value, self._view.version, [x.name for x in pair], self._view.rival
        if self._maps is None or self._maps[0] != key:
            table = self._by_head(self.rule)
            if pair:
                second = self._by_head(pair[1].rule).add_prefix("against_")
                table = table.assign(method=pair[0].name, against=pair[1].name).join(second)
            self._maps = key, table.reset_index()
        return self._maps[1].copy()

    def _by_head(self, rule: Method) -> pd.DataFrame:
        rows = sweeps.sweep(self._trace, rule, by="head", jobs=1, progress=False)
        rows = rows.astype({"layer": int, "head": int}).set_index(["layer", "head"])
        return rows[["kept", "traffic", "mass", "error"]]

    def _png(self) -> bytes:
        """The maps, or the head alone if those of a large trace would keep its cell waiting."""
        keys = self._trace.layer(self.layer.value).k.size * len(self._trace.layers)
        if keys * -(-len(self._trace.positions) // 16) <= _QUICKLY_MAPPED:
            return super()._png()
        figure = StyledFigure(figsize=self._figure.get_size_inches(), dpi=self._figure.dpi)
        with self._lock:
            return parts.LazyFigure(figure, self._view.draw_blocks, self._view.figure_key).png()

    def _draw(self, figure: StyledFigure) -> None:
        table = self._table()
        layer, head = self.layer.value, self.head.value
        figure.clear()
        figure.set_layout_engine("none")
        x, y = self._trace.layers.index(layer) - 0.5, head - 0.5
        square = [x, x + 1, x + 1, x, x], [y, y, y + 1, y + 1, y]
        pair = self._view.compared()
        room = 0.14 if pair else 0  # for the rival's strips
        for name, left in zip(self.maps.value, (0.06, 0.555), strict=True):
            ax = figure.add_axes((left, 0.52 + room, 0.43, 0.46 - room))
            top = _LARGEST_ERROR if name == "error" else None
            heat_map(ax, table.pivot(index="head", columns="layer", values=name), name, top)
            ax.set_xlabel("layer (mean over steps)")
            ax.plot(*square, color=VERMILION, linewidth=2, scalex=False, scaley=False)
        steps = scenes.mapped(range(len(self._trace.positions)))
        ax = figure.add_axes((0.06, 0.29, 0.92, 0.25) if pair else (0.06, 0.11, 0.92, 0.27))
        plots.kept_mask(ax, self._view.kept_mask(steps), max(self._trace.positions) + 1, steps)
        start, stop = self.zoom.value
        ax.set_xlim(start, max(start + 1, stop))
        ax.set_xlabel(f"token position (dark: read for layer {layer}, head {head})")
        if pair:
            ax.set_xlabel(f"dark: read by {literal(pair[0].name)} for layer {layer}, head {head}")
            _draw_difference(figure.add_axes((0.06, 0.01, 0.92, 0.16), sharex=ax), pair)
            figure.axes[-1].xaxis.set_visible(False)


@dataclass
class _ShownRule:
    """The scenes of the first rule or of its rival, and what they were made of."""

    label: str
    offered: Method
    value: float  # the knob's, which is a stop beside the usual ones
    digest: str | None
    scenes: Scenes
    place: Place | None = None  # of the scene that the browser has
    figures: np.ndarray | None = None  # of that scene, if a user could edit the rule


class LinkedView(anywidget.AnyWidget):
    """Keeps js/view.js and the controls in step, and sends it the scenes that it draws.

    `place` has the menus of layer, head and step. `lead` is the picture that gets the most room,
    "blocks" or "heads". The controls only hold the state in Python: the browser draws its own.
    """

    _esm = browser.script("view-widget.js")
    _css = browser.style()
    about = traitlets.Bytes().tag(sync=True)
    scene = traitlets.Bytes().tag(sync=True)
    rival = traitlets.Bytes().tag(sync=True)
    state = traitlets.Dict().tag(sync=True)  # the controls' values; the browser asks for changes
    labels: Any = traitlets.List().tag(sync=True)  # of the rules in the menus
    version = traitlets.Int().tag(sync=True)  # of the stops, so that old overviews are dropped
    reveal = traitlets.Bool().tag(sync=True)  # whether to scroll to it when it appears

    def __init__(
        self,
        trace: Trace,
        given: Mapping[str, Method],
        place: parts.Controls,
        zoom: Zoom,
        lead: str,
        owner: Owner,
    ) -> None:
        offered = rules.on_offer(trace) | dict(given)
        about = scenes.about(trace, trace.layers, range(len(trace.positions)), lead)
        super().__init__(about=browser.pack(about), labels=list(offered))
        first, rival, *_ = *given, ""
        tokens = max(trace.positions) + 1
        span = sorted(check_integers("zoom", (0, tokens) if zoom is None else zoom, 0, tokens, 2))
        self._controls = {
            "method": parts.menu("rule", offered, first),
            "against": parts.menu("against", ["", *offered], rival),
            "knob": parts.Knob("knob", 0, -_UNBOUNDED, _UNBOUNDED, 0.1, span=(0, 15)),
            **place,
            "zoom": ipywidgets.IntRangeSlider(value=span, min=0, max=tokens),
            "height": parts.menu("height", _HEIGHTS, ""),
            "maps": ipywidgets.SelectMultiple(options=_MAPPED, value=_MAPPED[:2]),
        }
        self.page_scope = parts.menu("with", _PAGE_SCOPES, ())
        self._trace = trace
        self._offered = offered
        self._lead = lead
        self._lock, self._message, self._redraw = owner
        self._heads = HeadCache(trace)
        self._sources: dict[str, _ShownRule] = {}  # by role: "scene" or "rival"
        self._knob_name = ""
        self._is_setting = False
        for control in self._controls.values():
            control.observe(self._follow_control, "value")
        self.on_msg(lambda _, asked, __: self._answer(asked))

    @property
    def rule(self) -> Method:
        """The first rule, at the knob's value."""
        rule = self._offered[self._value("method")]
        value = self._value("knob")
        is_whole = isinstance(rule.settings()[rule.knob], int) and value.is_integer()
        return rule.replace(**{rule.knob: int(value) if is_whole else value})

    def controls_and_aliases(self) -> parts.Controls:
        controls = self._controls
        return {**controls, "preset": controls["method"], "delta": controls["knob"]}

    def refresh(self, *, sample: bool = False) -> None:
        """With `sample`, a user's rule is measured again even if its digest is the same."""
        with self._lock, self._setting(), self.hold_sync(), self._showing_warnings():
            self._fit_controls()
            method, against = self._value("method"), self._value("against")
            if method == against:
                raise ValueError(f"both rules are {method}: choose another")
            self._send_scene("scene", method, self.rule, sample)
            if against:
                self._send_scene("rival", against, self._offered[against], sample)
            else:
                self._sources.pop("rival", None)
                self.rival = b""
            self.state = parts.values_of(self._controls)

    def check_edits(self) -> None:
        if any(source.digest for source in self._sources.values()):
            before = self.version, self.rival
            self.refresh(sample=True)
            if before != (self.version, self.rival):
                self._redraw()

    def arguments(self) -> dict[str, Any]:
        chosen = parts.values_of(self._controls)
        method, against, value = (chosen.pop(name) for name in ("method", "against", "knob"))
        for name, lead, usual in (("height", "blocks", ""), ("maps", "heads", _MAPPED[:2])):
            if lead != self._lead or chosen[name] == usual:  # it does not alter the figure
                del chosen[name]
        if against:
            rival = _under(against, self.compared()[1].rule)
            return chosen | {"method": _under(method, self.rule), "against": rival}
        if method in PRESETS and rules.name_of(self.rule) == format_name(method, value):
            return chosen | {"preset": method, "delta": value}
        return chosen | {"method": _under(method, self.rule)}

    def site_recipe(self, maker: str) -> dict[str, Any] | None:
        given = {
            name: rules.name_of(x) if isinstance(x, Method) else x
            for name, x in self.arguments().items()
        }
        is_plain = not any(x is None or isinstance(x, dict) for x in given.values())
        can_be_made = is_plain and self._trace._code == "ffd.traces.example()"
        return {"maker": maker, "arguments": given} if can_be_made else None

    def title(self) -> str:
        method, against = self._value("method"), self._value("against")
        return f"What {method} and {against} read" if against else f"What {method} reads"

    def fragment(
        self, layers: Sequence[int] | None = None, steps: Sequence[int] | None = None
    ) -> str:
        sources = {role: source.scenes for role, source in self._sources.items()}
        state = parts.values_of(self._controls) | {"lead": self._lead}
        return scenes.saved_view(self._trace, sources, state, layers, steps)

    def page_choices(self) -> dict[str, list[int]]:
        """The keywords of `save_html` that the menu `page_scope` stands for."""
        return {f"{name}s": [self._value(name)] for name in self.page_scope.value}

    def figure_key(self) -> object:
        return parts.values_of(self._controls), self.version, self.rival

    def explain_head(self) -> tuple[Explanation, int]:
        """No more of the step than the shown head needs, and that head's number in it."""
        rule = self.rule
        place, within = self._place()
        if rule.stateful:
            return self._trace.explain(rule, place.layer, place.step), self._value("head")
        return self._sources["scene"].scenes.explain(rule, place), within

    def compared(self) -> list[Reading]:
        """The first rule, and its rival at the stop that js/shown.js shows. Empty with no rival."""
        if "rival" not in self._sources:
            return []
        place, within = self._place()
        first, rival = (self._sources[role].scenes for role in ("scene", "rival"))
        stop = list(first.stops).index(self._value("knob"))
        gaps = np.abs(rival.nbytes(place) - first.nbytes(place)[stop])
        nearest = int(np.nan_to_num(gaps, nan=np.inf).argmin())
        return [first.reading(place, within, stop), rival.reading(place, within, nearest)]

    def zoomed_tokens(self, step: Explanation) -> tuple[int, int]:
        """The zoom, as at least one token that this step sees."""
        tokens = step.weights.shape[-1]
        start, stop = self._value("zoom")
        start = min(start, tokens - 1)
        return start, max(start + 1, min(stop, tokens))

    def zoomed_blocks(self, step: Explanation, head: int) -> pd.DataFrame:
        """A row for each mark in view, with the knob's value from which it is kept."""
        start, stop = self.zoomed_tokens(step)
        blocks = block_table(step, head)
        entering = self._sources["scene"].scenes.entering(self._place()[0])
        if entering is not None:
            blocks["kept_from"] = entering[blocks.first_token]
        return blocks[blocks.first_token.between(start - step.block_size + 1, stop - 1)].copy()

    def draw_blocks(self, figure: StyledFigure) -> None:
        step, head = self.explain_head()
        figure.clear()
        figure.set_layout_engine("constrained")
        if pair := self.compared():
            ax, below = figure.subplots(2, sharex=True, height_ratios=[5, 2])
            _draw_difference(below, pair)
        else:
            ax = figure.add_subplot()
        self._draw_marks(ax, step, head)
        if pair:
            ax.set_xlabel("")

    def kept_mask(self, steps: Sequence[int]) -> np.ndarray:
        """Where in the text the shown head reads: bool [steps, columns]."""
        place, _ = self._place()
        source = self._sources["scene"].scenes
        return source.kept_mask(place.layer, place.kv_head, steps, self._value("knob"))

    def _draw_marks(self, ax: Axes, step: Explanation, head: int) -> None:
        blocks = self.zoomed_blocks(step, head)
        height = marks.height_shown(blocks, self._value("height"))
        if height == "scan score":
            block_scores(ax, step, head, tokens=self.zoomed_tokens(step))
            return
        if height == "where it enters":
            marks.draw_knob(ax, self.rule, self._sources["scene"].scenes.rising(self._place()[0]))
        ax.set_xlim(self.zoomed_tokens(step))
        marks.draw(ax, blocks, step.block_size, height)

    def _value(self, name: str) -> Any:
        return self._controls[name].value

    def _place(self) -> tuple[Place, int]:
        """Where the shown head is, and its number in its group."""
        layer = self._value("layer")
        kv_head, within = divmod(self._value("head"), scenes.shape_of(self._trace, layer)["group"])
        return Place(layer, kv_head, self._value("step")), within

    def _fit_controls(self) -> None:
        """Suit the heads to the layer, the rules to their latest classes, and the knob to them."""
        menu, knob = self._controls["head"], self._controls["knob"]
        heads = scenes.shape_of(self._trace, self._value("layer"))["heads"]
        if heads != len(menu.options):  # a model's layers may differ
            head = min(menu.value, heads - 1)
            menu.options = range(heads)
            menu.value = head
        for label in filter(None, (self._value("method"), self._value("against"))):
            self._offered[label] = rules.latest_definition(self._offered[label])
        rule = self._offered[self._value("method")]
        if rule.knob != self._knob_name:
            is_delta = rule.knob == "delta"
            knob.min, knob.max = (0, _LARGEST_DELTA) if is_delta else (-_UNBOUNDED, _UNBOUNDED)
            knob.value = _knob_value(rule)
            knob.description = self._knob_name = rule.knob

    def _send_scene(self, role: str, label: str, rule: Method, sample: bool) -> None:
        offered = self._offered[label]
        digest = rules.users_digest(offered)
        source = self._sources.get(role)
        if (
            source is None
            or source.label != label
            or self._is_outdated(source, digest, sample)
            or (role == "scene" and self._needs_other_stops(source))
        ):
            # Heads keep what rules have summarized of them, which an edit would make stale.
            heads = HeadCache(self._trace) if digest else self._heads
            made = Scenes(self._trace, rule, heads, label)
            source = self._sources[role] = _ShownRule(
                label, offered, _knob_value(rule), digest, made
            )
            if role == "scene":
                self.version += 1
        place, _ = self._place()
        if source.place != place:
            ((_, scene),) = source.scenes.at([place], rival=role == "rival")
            setattr(self, role, browser.pack(scene))
            source.place = place
            source.figures = source.scenes.figures(place) if digest else None

    def _is_outdated(self, source: _ShownRule, digest: str | None, sample: bool) -> bool:
        """Whether the scenes may be of older code. The user is told only if a figure has moved."""
        offered = self._offered[source.label]
        new_digest = digest != source.digest
        is_new = new_digest or offered is not source.offered
        place = source.place
        if place is None or source.figures is None or not (is_new or sample):
            return is_new
        rule = rules.latest_definition(source.scenes.rule)

        def measure() -> np.ndarray:
            return Scenes(self._trace, rule, HeadCache(self._trace), source.label).figures(place)

        if is_edited := rules.is_edited(source.figures, measure, new_digest):
            self._message.warn(f"{source.label} has been edited, and is now shown as it is.")
        return is_edited or is_new

    def _needs_other_stops(self, source: _ShownRule) -> bool:
        """Whether the knob rests between the stops, or has left one far outside the usual ones."""
        now = self._value("knob")
        usual = source.offered.usual_values()
        # Such a stop stretches the slider, so stays only while it is in use.
        is_stray = source.value != now and not min(usual) <= source.value <= max(usual)
        return is_stray or now not in source.scenes.stops

    def _follow_control(self, _: object) -> None:
        if not self._is_setting:
            self._message.guard(self._redraw)()

    def _answer(self, asked: Mapping[str, Any]) -> None:
        if "changes" in asked:
            self._message.guard(lambda: self._follow_browser(asked["changes"]))()
            self.send({"id": asked["id"]})
        else:
            self._send_overview(asked)

    def _follow_browser(self, changes: Mapping[str, Any]) -> None:
        before = parts.values_of(self._controls)
        try:
            self._set_controls(changes)
        except Exception:  # the browser goes back to what it last showed
            self._set_controls(before)
            raise

    def _set_controls(self, values: Mapping[str, Any]) -> None:
        with self._lock, self._setting():
            for name, value in values.items():
                self._controls[name].value = value
                if name in ("layer", "method"):
                    self._fit_controls()
        self._redraw()

    def _send_overview(self, asked: Mapping[str, Any]) -> None:
        """The browser asks for the map a KV head at a time, so that a click waits for only one."""
        try:
            with self._lock, self._showing_warnings():
                source = self._sources["scene"].scenes
                steps = scenes.mapped(range(len(self._trace.positions)))
                found = source.overview(asked["layer"], asked["kv_head"], steps)
        except Exception as error:
            found = {"failure": str(error)}
            self._message.warn(f"The map lacks layer {asked['layer']}: {error}")
        self.send(dict(asked) | {"version": self.version}, [browser.pack(found)])

    @contextmanager
    def _setting(self) -> Iterator[None]:
        """Let several controls change with no redraw in between."""
        before = self._is_setting
        self._is_setting = True
        try:
            yield
        finally:
            self._is_setting = before

    @contextmanager
    def _showing_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
        for warning in caught:
            self._message.warn(str(warning.message))


def _draw_difference(ax: Axes, pair: Sequence[Reading]) -> None:
    names = [f"{x.name} (traffic {x.traffic:.1%}, error {x.error:.3f})" for x in pair]
    read_by_one(ax, names, [x.read for x in pair])


def _under(label: str, rule: Method) -> Method | dict[str, Method]:
    """What `explore` takes to show the rule under this label."""
    return rule if label == rules.label_of(rule) else {label: rule}


def _given_rules(
    preset: str, delta: float, method: Any = None, against: Any = None, **settings: Any
) -> dict[str, Method]:
    """By label: the rule that the keywords of `explore` ask for, and any rival."""
    if check_choice("preset", preset, PRESETS) != "centered" and method is not None:
        raise ValueError("give either preset or method, and not both")
    (name, first), *others = _named(preset if method is None else method) + _named(against)
    if len(others) > 1:
        raise ValueError(f"method and against can hold two rules in all, got {len(others) + 1}")
    if not isinstance(delta, DefaultDelta):
        settings["delta"] = check_number("delta", delta, 0, _LARGEST_DELTA)
    named = [(name, first.replace(**settings)), *others]
    found = {name or rules.label_of(rule): rule for name, rule in named}
    if len(found) < len(named):
        raise ValueError(
            f"both rules are {min(found)}, which at equal bytes reads the same: change a setting "
            "other than its knob"
        )
    return found


def _named(given: Any) -> list[tuple[str, Method]]:
    """Each rule of a dictionary with its name, or of a list with an empty one."""
    if isinstance(given, Mapping) and given:
        return [(str(name), methods.get(rule)) for name, rule in given.items()]
    return [] if given is None else [("", methods.get(x)) for x in as_list("method", given)]


def _knob_value(rule: Method) -> float:
    """The knob as a number that a slider can hold."""
    most = _LARGEST_DELTA if rule.knob == "delta" else _UNBOUNDED
    return check_number(rule.knob, rule.settings()[rule.knob], -most, most)

"""Whole figures. Each takes your own results, or else shows the project's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ffd_lab import _files, methods, plots, sweeps, tables, traces
from ffd_lab._checks import check_choice
from ffd_lab.config import Config
from ffd_lab.figures.styles import STYLES, StyledFigure, canvas, style_named
from ffd_lab.methods.grid import as_list
from ffd_lab.methods.registry import MethodLike
from ffd_lab.plots.equal_error import ablation_labels
from ffd_lab.plots.lines import Lines
from ffd_lab.plots.style import check_columns, in_order, legend_above, legend_beside, log_axis
from ffd_lab.reference import Explanation

Table = pd.DataFrame | None
Step = Explanation | MethodLike | None
_LAYER, HEAD, _STEP = 18, 7, 2  # where the bundled trace's model recalls the password
_MOST_IN_LARGE_PANEL = 7
_MOST_IN_SMALL_PANEL = 5
_SMALL_PANEL_HEIGHT = 0.7  # of the large one's
_MAIN_METHODS = ("released", "centered", "lean", "fast", "quest", "quest-ends", "pqcache", "fathom")


def results(name: str) -> pd.DataFrame:
    """One of the project's own tables, such as "comparison_8k"."""
    folder = _files.bundled_folder("figures") / "data"
    check_choice("name", name, sorted(path.stem for path in folder.glob("*.csv")))
    return tables.read(folder / f"{name}.csv")


def example_step(preset: str = "centered") -> Explanation:
    """The step of the bundled trace that the project's figures show."""
    return traces.example().explain(Config.preset(preset), _LAYER, _STEP)


def error_traffic(
    table: Table = None,
    *,
    style: str = "icml",
    width: str = "page",
    main: Sequence[str] | None = None,
    **options: Any,
) -> StyledFigure:
    """Each method's front. `error`, `labels`, `bands` and so on are those of `plots.fronts`.

    The large panel has the methods in `main`: by default 7, or all of up to 9, your own first. Any
    others are in small panels below it, in front of those in grey.
    """
    table = results("comparison_8k") if table is None else table
    return _fronts(table, style, width, main, **options)


def curves(
    table: pd.DataFrame,
    y: str = "error",
    x: str = "traffic",
    *,
    style: str = "icml",
    width: str = "column",
    **options: Any,
) -> StyledFigure:
    """Any figure against traffic, kept share, length or layer, as `plots.curves` draws it."""
    with canvas(style, width, aspect=_curves_aspect(width)) as (figure, ax):
        plots.curves(ax, table, y, x, legend=False, **options)
        _legend(ax, width)
    return figure


def drift(
    rows: pd.DataFrame, y: str = "kl", *, style: str = "icml", width: str = "column", **options: Any
) -> StyledFigure:
    """KL against position, from an evaluation's rows. `bins`, `bands`, `labels`: `plots.drift`."""
    with canvas(style, width, aspect=_curves_aspect(width)) as (figure, ax):
        plots.drift(ax, rows, y, legend=False, **options)
        _legend(ax, width)
    return figure


def traffic_by(
    table: pd.DataFrame,
    x: str = "layer",
    *,
    style: str = "icml",
    width: str = "column",
    **options: Any,
) -> StyledFigure:
    """Each method's traffic at one `error`, by layer or by another column of a sweep."""
    with canvas(style, width, aspect=_curves_aspect(width)) as (figure, ax):
        plots.traffic_by(ax, table, x, legend=False, **options)
        _legend(ax, width)
    return figure


def traffic_map(
    table: pd.DataFrame, x: str, y: str, *, error: float = 0.05, style: str = "icml"
) -> StyledFigure:
    """One method's traffic at an error, over two settings of a sweep's grid."""
    with canvas(style, aspect=_column_aspect(style, 16)) as (figure, ax):
        plots.traffic_map(ax, table, x, y, error=error)
    return figure


def method(step: Step = None, head: int | None = None, *, style: str = "icml") -> StyledFigure:
    """Attention, the scan's view of it, and the bytes that are then read.

    `step` is what `Trace.explain` gives for any rule, or a rule to show on the bundled trace.
    """
    step, head = _step_and_head(step, head)
    options: Any = {"rows": 3, "sharex": True, "height_ratios": (1, 2.2, 1.5)}
    with canvas(style, "page", aspect=_page_aspect(style, 0.52), **options) as (figure, axes):
        plots.attention_weights(axes[0], step, head)
        plots.block_scores(axes[1], step, head)
        plots.memory_map(axes[2], step, head)
        axes[0].set(xlabel="", ylabel="attention")
        axes[1].set_xlabel("")
    return figure


def block_scores(
    step: Step = None, head: int | None = None, *, style: str = "icml"
) -> StyledFigure:
    """Block scores, with the threshold if the rule has one. `step` is as for `method`."""
    with canvas(style, "page", aspect=_page_aspect(style, 0.33)) as (figure, ax):
        plots.block_scores(ax, *_step_and_head(step, head))
    return figure


def scan_scores(
    steps: dict[str, Explanation] | None = None, head: int | None = None, *, style: str = "icml"
) -> StyledFigure:
    """Scan against exact scores, a panel for each named step."""
    if head is None:
        head = 0 if steps else HEAD
    steps = steps or {name: example_step(name) for name in ("paper", "centered")}
    options: Any = {"columns": len(steps), "sharex": True, "sharey": True, "squeeze": False}
    with canvas(style, aspect=0.58, **options) as (figure, axes):
        for ax, (name, step) in zip(axes[0], steps.items(), strict=True):
            plots.scan_against_exact(ax, step, head, color=plots.method_style(name)["color"])
            ax.set_title(name, size="medium", parse_math=False)
            ax.label_outer()
            ax.set_xlabel("")
        figure.supxlabel("exact score (nats)", size="medium")
    return figure


def kept_by_head(table: Table | MethodLike = None, *, style: str = "icml") -> StyledFigure:
    """Kept share and error by layer and head, for one point of a sweep with by="head".

    In place of a table it takes a rule, to show on the bundled trace.
    """
    table = results("heads_8k").query("method == 'centered'") if table is None else table
    if not isinstance(table, pd.DataFrame):
        table = sweeps.sweep("example", methods.get(table), by="head", progress=False)
    with canvas(style, "page", aspect=_page_aspect(style, 0.26), columns=2) as (figure, axes):
        for ax, name in zip(axes, ("kept", "error"), strict=True):
            plots.head_map(ax, table, name)
    return figure


def pseudo_max_gap(table: Table = None, *, style: str = "icml") -> StyledFigure:
    """The distribution of the pseudo-max's gap over the rows of a sweep."""
    with canvas(style, aspect=0.65) as (figure, ax):
        plots.pseudo_max_gap(ax, results("heads_8k") if table is None else table)
    return figure


def ablations(
    table: Table = None,
    *,
    error: float = 0.05,
    style: str = "icml",
    labels: Mapping[str, str] | None = None,
) -> StyledFigure:
    """The traffic at which each variant of a sweep reaches an error. `labels` renames any."""
    table = results("ablations_8k") if table is None else table
    check_columns(table, "sweep", "method", "variant")
    names = list(dict.fromkeys(zip(table.method, table.variant, strict=True)))
    rows = len(names) * max(label.count("\n") + 1 for label in ablation_labels(names, labels))
    with canvas(style, aspect=_column_aspect(style, rows + 5)) as (figure, ax):
        plots.ablations(ax, table, error=error, labels=labels)
    return figure


def needles(summary: Table = None, *, style: str = "icml") -> StyledFigure:
    """The needle grid of each setting, from `evals.summary`."""
    summary = results("needles") if summary is None else summary
    check_columns(summary, "evals.summary", "setting")
    settings = in_order(summary.setting)
    options: Any = {"columns": len(settings), "sharey": True, "squeeze": False}
    with canvas(style, "page", aspect=_page_aspect(style, 0.25), **options) as (figure, axes):
        for ax, setting in zip(axes[0], settings, strict=True):
            image = plots.needle_grid(ax, summary, setting)
            ax.label_outer()
        figure.colorbar(image, ax=axes, label="share found", pad=0.015)
    return figure


def ruler(summary: Table = None, *, style: str = "icml") -> StyledFigure:
    """Scores by task and setting, from `evals.summary` of RULER or LongBench."""
    summary = results("ruler_4k") if summary is None else summary
    check_columns(summary, "evals.summary", "task")
    lines = 1.8 * summary.task.nunique() + 6
    with canvas(style, aspect=_column_aspect(style, lines)) as (figure, ax):
        plots.task_scores(ax, summary)
    return figure


def speed(table: Table = None, *, call_us: float = 30, style: str = "icml") -> StyledFigure:
    """Speed-up against length and kept share, for a benchmark's first shape and batch size."""
    table = results("bench_cpu") if table is None else table
    check_columns(table, "the benchmark", "target_kept", "shape", "batch")
    if (synthetic := table.dropna(subset="target_kept")).empty:
        raise ValueError("table must hold synthetic rows, which vary the length and the kept share")
    same_shape = table.target_kept.isna() | (table["shape"] == synthetic["shape"].iloc[0])
    rows = table[same_shape & (table.batch == synthetic.batch.iloc[0])]
    with canvas(style, "page", aspect=_page_aspect(style, 0.38), columns=2) as (figure, axes):
        plots.speedup(axes[0], rows, call_us=call_us)
        plots.speedup_by_kept(axes[1], rows)
        _name_the_hardware(figure, rows)
    return figure


def roofline(table: Table = None, *, call_us: float = 30, style: str = "icml") -> StyledFigure:
    """A benchmark's times against the memory limit."""
    table = results("bench_cpu") if table is None else table
    with canvas(style, aspect=0.9) as (figure, ax):
        plots.roofline(ax, table, call_us=call_us)
        _name_the_hardware(figure, table)
    return figure


def _name_the_hardware(figure: StyledFigure, table: pd.DataFrame) -> None:
    first = table.iloc[0]
    threads = f", {first.threads} CPU threads" if first.backend == "cpu" else ""
    figure.suptitle(f"{first.hardware}{threads}", size="small", parse_math=False)


def _step_and_head(step: Step, head: int | None) -> tuple[Explanation, int]:
    if isinstance(step, Explanation):
        return step, 0 if head is None else head
    rule = "centered" if step is None else step
    return traces.example().explain(rule, _LAYER, _STEP), HEAD if head is None else head


def _page_aspect(style: str, aspect: float) -> float:
    """Scale an aspect from ICML's page: larger letters on a narrower page need more height."""
    sizes, icml = style_named(style), STYLES["icml"]
    return aspect * (sizes.points / sizes.page) / (icml.points / icml.page)


def _column_aspect(style: str, lines: float) -> float:
    """The aspect of a column that is this many lines of text high."""
    sizes = style_named(style)
    return min(5, lines * 1.15 * sizes.points / 72 / sizes.column)


def _fronts(
    table: pd.DataFrame,
    style: str,
    width: str,
    main: Sequence[str] | None,
    *,
    error: str = "error",
    floor: float = 0.005,
    variants: bool = False,
    labels: Mapping[str, str] | None = None,
    cost: str = "traffic",
    bands: bool | None = None,
) -> StyledFigure:
    lines = Lines.of_fronts(table, error, cost, variants, bands, labels)
    large, rest = _large_and_rest(list(lines.styles), main)
    rows, across = _grid_of_panels(len(rest), width)
    small = [list(x) for x in np.array_split(np.array(rest, object), rows * across)] if rest else []
    below = _SMALL_PANEL_HEIGHT * rows
    with canvas(style, width, aspect=_curves_aspect(width) * (1 + below)) as (figure, ax):
        panels = []
        if small:
            ax.remove()
            top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(1, below)).flat
            ax = top.subplots()
            panels = list(bottom.subplots(rows, across, squeeze=False).flat)
        lines.draw(ax, large, floor)
        _legend(ax, width)
        lines.bands_over = ""  # bands would drown a small panel
        for panel, names in zip(panels, small, strict=True):
            lines.draw_faintly(panel, large)
            lines.draw(panel, names, floor)
            for line in panel.lines:
                line.set_markersize(0.7 * line.get_markersize())
            log_axis(panel, "x", (1,))
            panel.set(xlabel="", ylabel="")
            legend_above(panel, 2, fontsize="x-small")
    return figure


def _large_and_rest(names: list[str], main: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """The curves of the large panel, and the others kind by kind. A lone one joins the former."""
    if main is None:
        ranked = sorted(names, key=lambda x: (_kind(x) != "yours", x not in _MAIN_METHODS))
        main = ranked[:_MOST_IN_LARGE_PANEL] if len(names) > _MOST_IN_LARGE_PANEL + 2 else names
    chosen = [check_choice("main", name, names) for name in as_list("main", main)]
    rest = [name for name in names if name not in chosen]
    if len(rest) == 1:
        return names, []
    kinds = list(map(_kind, rest))
    return [x for x in names if x in chosen], sorted(rest, key=lambda x: kinds.index(_kind(x)))


def _grid_of_panels(curves: int, width: str) -> tuple[int, int]:
    """The rows and columns of the fewest small panels that hold the curves and leave no gap."""
    needed = -(-curves // _MOST_IN_SMALL_PANEL)
    grids = [(-(-needed // across), across) for across in ((3, 2) if width == "page" else (2,))]
    return min(grids, key=lambda grid: grid[0] * grid[1])


def _kind(curve: str) -> str:
    rule = curve.partition(":")[0].removesuffix("-calibrated")
    if rule not in methods.names(built_in=True):
        return "yours"
    if isinstance(methods.get(rule), methods.FFD):
        return "ours"
    return "oracles" if rule.startswith("oracle") else "peers"


def _curves_aspect(width: str) -> float:
    return 0.46 if width == "page" else 0.85


def _legend(ax: Axes, width: str) -> None:
    if width == "page":
        legend_beside(ax)
    else:
        legend_above(ax, 3)

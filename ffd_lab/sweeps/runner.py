"""Measure rules against dense attention over a grid, and give a tidy table."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

import ffd_lab
from ffd_lab._checks import check_choice, check_memory
from ffd_lab._files import PathLike
from ffd_lab._workers import KILLED, check_workers, completed
from ffd_lab.methods import Calibration
from ffd_lab.methods.identity import identify
from ffd_lab.methods.recorded import Recording
from ffd_lab.sweeps import grid, unit
from ffd_lab.sweeps.grid import Point
from ffd_lab.sweeps.inputs import Source, sources
from ffd_lab.sweeps.progress import Key, Progress

_WORTH_PROCESSES = 3e7  # scores to work out; with fewer, starting processes costs more
_OWN_COLUMNS = {"trace", "tokens", "source", "model", "revision", "layer", "head", "step", "method"}
_OWN_COLUMNS |= {
    "variant",
    "knob",
    "value",
    "samples",
    "failure",
    "ffd_lab",
    "sweep",
    *unit.FIGURES,
}


def sweep(
    traces: Any,
    methods: Any = "centered",
    *,
    layers: Sequence[int] | None = None,
    heads: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
    by: Sequence[str] = (),
    output: PathLike | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
    **settings: Any,
) -> pd.DataFrame:
    """A row for each trace, layer and point of the grid. docs/sweeps.md explains the columns.

    Args:
        traces: A trace or its path, a list of them, or a dictionary of them by name.
        methods: What `methods.get` takes, a list of those, or a dictionary of them by name. A bare
            name or a class is swept over its knob's usual range.
        layers, heads, steps: Use only these. Heads are query heads.
        by: "head", "step" or both, for a row each in place of their mean.
        output: A CSV file. The same call goes on from where an earlier one stopped.
        jobs: Processes on this machine. By default all cores, if the work is worth it.
        client: A Dask client, to run on its cluster.
        **settings: Values to try, such as `delta=[3, 5, 7]` or `bits=[1, 2]`. Each list applies to
            the methods that have that setting.
    """
    check_workers(jobs, client)
    by = sorted(check_choice("by", name, ("head", "step")) for name in _names(by))
    inputs = sources(traces, layers, heads, steps)
    families = grid.families(methods, settings, _rows_for_a_point(inputs, by))
    rows = sum(map(len, families)) * _rows_for_a_point(inputs, by)
    check_memory(f"a table of {rows:,} rows", grid.ROW_BYTES * rows)
    history = _check(inputs, families)
    runnable = [[point.method for point in family if point.method] for family in families]
    parts = {
        "traces, layers, heads or steps": [source.fingerprint(history) for source in inputs],
        "methods or settings": [
            [point.columns(), point.method and identify(point.method)]
            for family in families
            for point in family
        ],
        "rows (by)": by,
    }
    done = Progress(output, parts)
    if done.finished is not None and done.finished.failure.isna().all():
        if len(done.finished) != rows:
            raise ValueError(
                f"{output} has lost or gained rows since it was written: use another file"
            )
        return _typed(done.finished)

    keys = [
        (i, layer, j)
        for i, source in enumerate(inputs)
        for layer, j in product(source.layers, range(len(families)))
        if runnable[j]
    ]
    waiting = [key for key in keys if key not in done.units]

    def tasks() -> Iterator[tuple[Key, tuple]]:
        for key in waiting:
            source, rules = inputs[key[0]], runnable[key[2]]
            if key[0]:
                inputs[key[0] - 1].trace.release()
            recording = Recording.of(source.trace, key[1], source.steps, rules[0].needs_history)
            yield key, (recording, rules, source.heads, by)

    def if_killed(key: Key) -> dict[str, Any]:
        return {"figures": None, "failures": [KILLED] * len(runnable[key[2]])}

    work = sum(_scores_in(inputs[i]) for i, _, _ in waiting)
    jobs = jobs or (-1 if work > _WORTH_PROCESSES else 1)
    results = completed(unit.run, tasks(), jobs=jobs, client=client, if_killed=if_killed)
    bar = {"initial": len(keys) - len(waiting), "delay": 2, "disable": not progress}
    for key, result in tqdm(results, "sweep", len(keys), unit="unit", **bar):  # type: ignore[call-overload]
        done.add(key, result)
    table = _table(inputs, families, by, done)
    done.finish(table)
    if len(
        failed := table.dropna(subset="failure").drop_duplicates(["method", "variant", "value"])
    ):
        first = failed.iloc[0]
        warnings.warn(
            f"{len(failed)} of the sweep's points failed; see the column 'failure'. The first is "
            f"{first.method} at {first.knob}={first.value}: {first.failure}",
            stacklevel=2,
        )
    return table


def quietly(*arguments: Any, **options: Any) -> pd.DataFrame:
    """`sweep`, for a caller that reports failures itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* points failed")
        return sweep(*arguments, **options)


def _names(by: Any) -> set[str]:
    return ({by} if isinstance(by, str) else set(by or ())) - {"layer", "trace"}  # always there


def _scores_in(source: Source) -> int:
    return len(source.heads) * len(source.steps) * (max(source.trace.positions) + 1)


def _check(inputs: list[Source], families: list[list[Point]]) -> bool:
    """Refuse what cannot work. Returns whether any rule needs history."""
    for point in (family[0] for family in families):
        if taken := sorted(set(point.settings) & _OWN_COLUMNS):
            raise ValueError(f"{point.name} has a setting {taken[0]!r}, a column's name: rename it")
    rules = [point.method for family in families for point in family if point.method]
    wanting = [rule.name for rule in rules if rule.needs_history]
    for source in inputs:
        if wanting and not source.trace.has_history:
            raise ValueError(
                f"{wanting[0]} needs attention history, and the trace {source.name!r} has none: "
                "capture it with history=True (--history)"
            )
        for rule in {rule.name: rule for rule in rules if isinstance(rule, Calibration)}.values():
            rule.warn_if_other(source.trace.info.get("model"))
    return bool(wanting)


def _rows_for_a_point(inputs: list[Source], by: list[str]) -> int:
    return sum(len(source.layers) * len(_places(source, by)) for source in inputs)


def _places(source: Source, by: list[str]) -> pd.DataFrame:
    """A row for each head and step that is told apart, with the count of those behind it."""
    axes = {"head": source.heads, "step": source.steps}
    places = pd.DataFrame(list(product(*(axes[name] for name in by))), columns=by)
    return places.assign(samples=len(source.heads) * len(source.steps) // len(places))


def _table(
    inputs: list[Source], families: list[list[Point]], by: list[str], done: Progress
) -> pd.DataFrame:
    points = pd.DataFrame([point.columns() for family in families for point in family])
    pieces = []
    for i, source in enumerate(inputs):
        places, figures, failures = _places(source, by), [], []
        missing = np.full((len(places), len(unit.FIGURES)), np.nan)
        for layer, (j, family) in product(source.layers, enumerate(families)):
            result, nth = done.units.get((i, layer, j), {}), 0
            for point in family:
                failures.append(point.failure or result["failures"][nth])
                figures.append(
                    missing if failures[-1] else np.reshape(result["figures"][nth], missing.shape)
                )
                nth += point.method is not None
        rows = pd.DataFrame({"trace": source.name, "layer": source.layers})
        rows = rows.merge(points, "cross").merge(places, "cross")
        rows[list(unit.FIGURES)] = np.vstack(figures)
        rows["failure"] = np.repeat(np.array(failures, object), len(places))
        pieces.append(rows.assign(**source.columns(), ffd_lab=ffd_lab.__version__, sweep=done.id))
    return _typed(pd.concat(pieces, ignore_index=True))


def _typed(table: pd.DataFrame) -> pd.DataFrame:
    """The same types whether a table was just made or read back."""
    for name in ("trace", "method", "variant", "failure", "source", "model", "revision"):
        table[name] = table[name].astype("string")
    return table

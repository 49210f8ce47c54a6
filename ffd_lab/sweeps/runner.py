"""Measure rules against dense attention over a grid, and give a tidy table."""

import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from ffd_lab._files import PathLike
from ffd_lab._workers import KILLED, check_workers, completed
from ffd_lab.sweeps import table, unit
from ffd_lab.sweeps.inputs import sources
from ffd_lab.sweeps.plan import Key, Plan
from ffd_lab.sweeps.progress import Progress

_SCORES_FOR_PROCESSES = 3e7  # with fewer to work out, starting processes costs more than it saves


class FailedPoints(UserWarning):
    """Callers that report the column "failure" themselves turn this off."""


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
    plan = Plan.of(sources(traces, layers, heads, steps), methods, settings, by)
    done = Progress(output, plan)
    if done.finished is not None:
        return table.typed(done.finished)
    _run(plan, done, jobs, client, progress)
    done.finish(found := table.build(plan, done.units, done.id))
    failed = found.dropna(subset="failure").drop_duplicates(["method", "variant", "value"])
    for first in failed.head(1).itertuples():
        warnings.warn(
            f"{len(failed)} of the sweep's points failed; see the column 'failure'. The first is "
            f"{first.method} at {first.knob}={first.value}: {first.failure}",
            FailedPoints,
            stacklevel=2,
        )
    return found


def _run(plan: Plan, done: Progress, jobs: int | None, client: Any, progress: bool) -> None:
    def if_killed(key: Key) -> dict[str, Any]:
        return {"figures": None, "failures": [KILLED] * len(plan.rules(key[2]))}

    keys = plan.keys()
    waiting = [key for key in keys if key not in done.units]
    used = [plan.inputs[i] for i, _, _ in waiting]
    scores = sum(len(x.heads) * len(x.steps) * max(x.trace.positions) for x in used)
    jobs = jobs or (-1 if scores > _SCORES_FOR_PROCESSES else 1)
    tasks = ((key, plan.arguments(key)) for key in waiting)
    results = completed(unit.run, tasks, jobs=jobs, client=client, if_killed=if_killed)
    bar: Any = {"initial": len(keys) - len(waiting), "delay": 2, "disable": not progress}
    for key, result in tqdm(results, "sweep", len(keys), unit="unit", **bar):
        done.add(key, result)

"""`sweep`: measure rules against dense attention over a grid, and give a tidy table.

plan.py checks what is asked and cuts it into units, measure.py measures one, and progress.py keeps
the finished ones on disk.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from ffd_lab import _legacy
from ffd_lab._checks import warn
from ffd_lab._files import PathLike
from ffd_lab._workers import KILLED, check_workers, completed
from ffd_lab.sweeps import measure
from ffd_lab.sweeps.plan import Batch, Plan, Units, sources, with_text_columns
from ffd_lab.sweeps.progress import OtherSweep, Progress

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
    """A row for each trace, layer and point of the grid.

    It holds one layer at a time, and about 1.5 KB a row. When it resumes, a rule of yours is
    measured again: on one stored layer if its code looks the same, and else on all. A rule with
    unseeded randomness is judged by its code alone.

    Args:
        traces: A trace or its path, a list of them, or a dictionary of them by name.
        methods: What `methods.get` takes, a list of those, or a dictionary of them by name. A bare
            name or a class is swept over its knob's usual range.
        layers, heads, steps: Report only these. Heads are query heads. A rule with state is still
            led through all layers, heads and earlier steps.
        by: "head", "step" or both, for a row each in place of their mean.
        output: A CSV file. The same call goes on from where an earlier one stopped.
        jobs: Processes on this machine. By default all cores, if the work is worth it.
        client: A Dask client, to run on its cluster.
        **settings: Values to try, such as `delta=[3, 5, 7]` or `bits=[1, 2]`. Each list applies to
            the methods that have that setting.

    Columns, beside one for each setting and those that say where a row came from:
        kept, traffic: The shares of all tokens attended and of all bytes read.
        error, error_p95, error_max: The mean, 95th percentile and worst of the row's `samples`.
        line_traffic: For a preset, the traffic if memory is read in whole lines of 64 bytes.
        cache_share: What the rule stores, with any index, as a share of a dense 16-bit cache.
        own_kept: What a query head chose for itself, before the union over its group.
        tail_traffic, usual_tail_traffic: What FFD's tail took, and would take at half a page.
        mass, mass_estimate: Dense attention's weight on the kept tokens, and the rule's estimate.
        recall: Of the blocks of 16 whose best token is within 5 nats of the true maximum, the share
            where that token was kept.
        output_cosine, lse_error: The output's angle to dense attention's, and the distance of their
            log-sum-exps in nats.
        rank_correlation, rank_correlation_16: Spearman's, of the scan's block scores with exact
            ones. Compare rules by the second, which takes blocks of 16.
        max_gap: The true maximum less the pseudo-max.
        context_length: With by="step", the tokens that it saw, the same for steps within a page.
        failure: Why this point has no figures. The others go on.
    """
    check_workers(jobs, client)
    inputs = sources(traces, layers, heads, steps)
    plan = Plan.of(inputs, methods, settings, by)
    run = partial(_measure, jobs=jobs, client=client)
    try:
        done = Progress(output, plan, run)
    except OtherSweep as refusal:
        old_plan = Plan.of(inputs, _legacy.as_version_1_named(methods), settings, by)
        if old_plan.description() == plan.description():
            raise
        plan = old_plan
        try:
            done = Progress(output, plan, run)
        except OtherSweep:
            raise refusal from None
    if done.finished is not None:
        return with_text_columns(done.finished)

    batches = plan.batches()
    waiting = [keys for keys in batches if not all(key in done.units for key in keys)]
    bar: Any = {"initial": len(batches) - len(waiting), "delay": 2, "disable": not progress}
    for units in tqdm(run(plan, waiting), "sweep", len(batches), unit="unit", **bar):
        for key, result in units.items():
            done.add(key, result)
    found = plan.table(done.units, done.id)
    done.finish(found)

    for message in dict.fromkeys(x["warning"] for x in done.units.values() if "warning" in x):
        warn(message)
    failed = found.dropna(subset="failure").drop_duplicates(["method", "variant", "value"])
    for first in failed.head(1).itertuples():
        warn(
            f"{len(failed)} of the sweep's points failed; see the column 'failure'. The first is "
            f"{first.method} at {first.knob}={first.value}: {first.failure}",
            FailedPoints,
        )
    return found


def _measure(plan: Plan, batches: list[Batch], jobs: int | None, client: Any) -> Iterator[Units]:
    """The results of each batch, in the order in which they end."""

    def if_killed(keys: Batch) -> list[dict[str, Any]]:
        return [{"figures": None, "failures": [KILLED] * len(plan.rules(j))} for _, _, j in keys]

    used = [plan.inputs[i] for keys in batches for i, _, _ in keys]
    scores = sum(len(x.heads) * len(x.steps) * max(x.trace.positions) for x in used)
    jobs = jobs or (-1 if scores > _SCORES_FOR_PROCESSES else 1)
    tasks = ((keys, (plan.task(keys),)) for keys in batches)
    results = completed(measure.run, tasks, jobs=jobs, client=client, if_killed=if_killed)
    return (dict(zip(keys, layers, strict=True)) for keys, layers in results)

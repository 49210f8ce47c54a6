"""Run tasks here, on joblib's processes or on a Dask cluster, with only a few in memory at once."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from ffd_lab._checks import check_integer

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")


def check_workers(jobs: Any, client: Any) -> None:
    if client is not None and not all(hasattr(client, name) for name in ("submit", "nthreads")):
        raise ValueError(f"client must be a Dask client, got {type(client).__name__}")
    if jobs is not None and client is not None:
        raise ValueError("give jobs for this machine or client for a cluster, not both")
    if jobs is not None and check_integer("jobs", jobs, low=-1) == 0:
        raise ValueError("jobs must be a number of processes, or -1 for all cores, got 0")


def completed(
    function: Callable[..., R],
    tasks: Iterable[tuple[K, tuple]],
    *,
    jobs: int = 1,
    client: Any = None,
    if_killed: Callable[[K, Exception], R] | None = None,
) -> Iterator[tuple[K, R]]:
    """Each task's key and `function(*arguments)`, in the order in which they end.

    Dask moves a dead worker's task to another. One that kills several goes to `if_killed`.
    """
    if client is not None:
        return _on_cluster(function, iter(tasks), client, if_killed)
    from joblib import Parallel, delayed

    # Arrays go by pipe: memory-mapped copies would pile up on disk until the end.
    parallel = Parallel(jobs, return_as="generator_unordered", batch_size=1, max_nbytes=None)
    return parallel(delayed(_keyed)(function, key, arguments) for key, arguments in tasks)


def _keyed(function: Callable[..., R], key: K, arguments: tuple) -> tuple[K, R]:
    return key, function(*arguments)


def _on_cluster(
    function: Callable[..., R],
    tasks: Iterator[tuple[K, tuple]],
    client: Any,
    if_killed: Callable[[K, Exception], R] | None,
) -> Iterator[tuple[K, R]]:
    from distributed import KilledWorker, wait

    running: dict[Any, K] = {}
    try:
        while True:
            room = 2 * max(1, sum(client.nthreads().values())) - len(running)
            for key, arguments in islice(tasks, max(0, room)):
                with warnings.catch_warnings():
                    # Data that is scattered instead would be lost with its worker.
                    warnings.filterwarnings("ignore", "Sending large graph")
                    running[client.submit(function, *arguments, pure=False)] = key
            if not running:
                return
            for future in wait(list(running), return_when="FIRST_COMPLETED").done:
                key = running.pop(future)
                try:
                    result = future.result()
                except KilledWorker as error:
                    if if_killed is None:
                        raise
                    result = if_killed(key, error)
                yield key, result
    finally:
        client.cancel(list(running))

"""Run tasks here, on joblib's processes or on a Dask cluster, with only a few in memory at once."""

import os
import pickle
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from threading import Thread
from typing import Any, TypeVar

import psutil

from ffd_lab._checks import check_integer

K = TypeVar("K", bound=Hashable)
R = TypeVar("R")
KILLED = "the worker that ran it died, perhaps for want of memory"


def check_workers(jobs: Any, client: Any) -> None:
    if client is not None and not all(hasattr(client, name) for name in ("submit", "nthreads")):
        raise ValueError(f"client must be a Dask client, got {type(client).__name__}")
    if jobs is not None and client is not None:
        raise ValueError("give jobs for this machine or client for a cluster, not both")
    if jobs is not None and check_integer("jobs", jobs, low=-1) == 0:
        raise ValueError("jobs must be a number of processes, or -1 for all cores, got 0")


def _give_up(key: Hashable) -> Any:
    raise MemoryError(f"a task failed more than once: {KILLED}")


def completed(
    function: Callable[..., R],
    tasks: Iterable[tuple[K, tuple]],
    *,
    jobs: int = 1,
    client: Any = None,
    if_killed: Callable[[K], R] = _give_up,
) -> Iterator[tuple[K, R]]:
    """Each task's key and `function(*arguments)`, in the order in which they end.

    A dead worker's task runs again. If it goes on killing workers, `if_killed` gives its result.
    """
    if client is not None:
        return _on_cluster(function, iter(tasks), client, if_killed)
    if jobs == 1:
        return ((key, function(*arguments)) for key, arguments in tasks)
    return _on_processes(function, iter(tasks), jobs, if_killed)


def _on_processes(
    function: Callable[..., R],
    tasks: Iterator[tuple[K, tuple]],
    jobs: int,
    if_killed: Callable[[K], R],
) -> Iterator[tuple[K, R]]:
    from joblib import Parallel, delayed
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    sent: dict[K, tuple] = {}

    def run(some: Iterable[tuple[K, tuple]]) -> Iterator[tuple[K, R]]:
        # Arrays go by pipe: memory-mapped copies would pile up on disk until the end.
        options = {"return_as": "generator_unordered", "batch_size": 1, "max_nbytes": None}
        parallel = Parallel(jobs, **options, initializer=_end_with, initargs=(os.getpid(),))
        calls = (delayed(_keyed)(function, key, sent.setdefault(key, given)) for key, given in some)
        for key, result in parallel(calls):
            del sent[key]
            yield key, result

    while True:
        try:
            yield from run(tasks)
            return
        except TerminatedWorkerError:
            for key in list(sent):  # alone, to tell which one it was
                try:
                    yield from run([(key, sent[key])])
                except TerminatedWorkerError:
                    del sent[key]
                    yield key, if_killed(key)


def _end_with(parent: int) -> None:
    """A killed parent cannot end its workers, so each watches it."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    Thread(target=watch, daemon=True).start()


def _keyed(function: Callable[..., R], key: K, arguments: tuple) -> tuple[K, R]:
    return key, function(*arguments)


def _on_cluster(
    function: Callable[..., R],
    tasks: Iterator[tuple[K, tuple]],
    client: Any,
    if_killed: Callable[[K], R],
) -> Iterator[tuple[K, R]]:
    import cloudpickle
    from distributed import Future, KilledWorker, as_completed

    running: dict[Any, K] = {}
    finishing = as_completed(loop=client.loop)
    try:
        while True:
            room = 2 * max(1, sum(client.nthreads().values())) - len(running)
            for key, arguments in islice(tasks, max(0, room)):
                # Dask waits for ever on a task that a worker cannot unpickle. This way it raises.
                packed = [x if isinstance(x, Future) else cloudpickle.dumps(x) for x in arguments]
                with warnings.catch_warnings():
                    # Data that is scattered instead would be lost with its worker.
                    warnings.filterwarnings("ignore", "Sending large graph")
                    future = client.submit(_unpacked, function, *packed, pure=False)
                running[future] = key
                finishing.add(future)
            if not running:
                return
            key = running.pop(future := next(finishing))
            try:
                result = future.result()
            except KilledWorker:
                result = if_killed(key)
            yield key, result
    finally:
        client.cancel(list(running))


def _unpacked(function: Callable[..., R], *packed: Any) -> R:
    try:
        arguments = [pickle.loads(x) if isinstance(x, bytes) else x for x in packed]
    except ImportError as error:
        raise ValueError(
            f"a worker cannot import {error.name}: install it there, or use client.upload_file"
        ) from None
    return function(*arguments)

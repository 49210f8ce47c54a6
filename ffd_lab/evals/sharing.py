"""Getting one model to every task, here or on a cluster's workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import RLock
from typing import Any
from uuid import uuid4

import torch

from ffd_lab.hf import models

_LOCK = RLock()  # a worker's threads share its model, which takes one setting at a time
_latest: dict[str, Any] = {}


@dataclass(frozen=True)
class _Loader:
    key: str
    load: Callable[[], Any]


class _Copy:
    """A model inside this is pickled. Dask's own way with torch modules fails on transformers'."""

    def __init__(self, model: Any) -> None:
        self.model = model


@contextmanager
def sharing(model: Any, client: Any) -> Iterator[Any]:
    """What to pass to tasks for a model, or for a function that loads one."""
    loads = callable(model) and not isinstance(model, torch.nn.Module)
    if loads and client is not None:
        yield _Loader(uuid4().hex, model)
        return
    model = models.runnable(model() if loads else model)
    if client is None:
        yield model
        return
    copies = client.scatter([_Copy(model)], broadcast=True, hash=False)
    try:
        yield copies[0]
    finally:
        client.cancel(copies)


@contextmanager
def borrowed(shared: Any) -> Iterator[Any]:
    """The model, for this task alone. A worker loads it once."""
    with _LOCK:
        if isinstance(shared, _Loader):
            if shared.key not in _latest:
                _latest.clear()
                _latest[shared.key] = shared.load()
            shared = _latest[shared.key]
        elif isinstance(shared, _Copy):
            shared = shared.model
        yield models.runnable(shared)

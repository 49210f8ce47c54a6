"""What a results file notes about a rule, so that it is never resumed with another."""

import dataclasses
from abc import ABC
from collections.abc import Iterator, Mapping
from hashlib import sha256
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ffd_lab.methods.base import Method


def identify(method: Method) -> dict[str, Any]:
    """Its name and settings, and a digest of its data and of any code that is not the package's."""
    own_classes = [kind for kind in type(method).__mro__ if _is_users(kind)]
    parts = [_content(method, set()), *(_content(_members(kind), set()) for kind in own_classes)]
    digest = sha256(repr([list(part) for part in parts]).encode()).hexdigest()[:16]
    settings = {name: plain(x) for name, x in method.settings().items()}
    return {"method": method.name, "settings": settings, "digest": digest}


def plain(setting: Any) -> Any:
    """A setting as a table can hold it."""
    if isinstance(setting, np.generic):
        return setting.item()
    if setting is None or isinstance(setting, str | int | float):
        return setting
    return getattr(setting, "__name__", None) or " ".join(repr(setting).split())


def is_built_in(method: Method) -> bool:
    return not _is_users(type(method))


def _is_users(thing: Any) -> bool:
    package = (thing.__module__ or "").partition(".")[0]
    return thing not in (ABC, object) and package not in ("ffd_lab", "numpy")


def _members(kind: type) -> dict[str, Any]:
    return {name: x for name, x in vars(kind).items() if not name.startswith(("__", "_abc"))}


def _content(x: Any, seen: set[int]) -> Iterator[Any]:
    """Values that are the same in every process. Comments and line numbers do not count."""
    if isinstance(x, np.ndarray):
        yield x.shape, sha256(x.tobytes()).hexdigest()
    elif x is None or isinstance(x, str | bytes | int | float | np.generic):
        yield plain(x)
    elif isinstance(x, CodeType):
        yield x.co_code, x.co_names
        yield from _content(x.co_consts, seen)
    elif isinstance(x, list | tuple | set | frozenset | Mapping):
        items = x.items() if isinstance(x, Mapping) else x
        for item in sorted(x, key=repr) if isinstance(x, set | frozenset) else items:
            yield from _content(item, seen)
    elif isinstance(x, FunctionType) and _is_users(x) and id(x) not in seen:
        seen.add(id(x))
        # Lists and dictionaries among its globals are left out: they may be logs or caches.
        used = [x.__globals__.get(name) for name in _names(x.__code__)]
        used += [cell.cell_contents for cell in x.__closure__ or ()]
        steady = [item for item in used if not isinstance(item, list | dict | set)]
        yield from _content([x.__code__, x.__defaults__, *steady], seen)
    elif dataclasses.is_dataclass(x) and not isinstance(x, type):
        yield from _content([getattr(x, item.name) for item in dataclasses.fields(x)], seen)
    elif isinstance(x, property | staticmethod | classmethod):
        yield from _content(x.fget if isinstance(x, property) else x.__func__, seen)


def _names(code: CodeType) -> list[str]:
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x)]
    return [*code.co_names, *inner]

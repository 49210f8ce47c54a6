"""What a results file notes about a rule, so that it is never resumed with another."""

import dataclasses
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from hashlib import sha256
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ffd_lab.config import Config, settings_of, without_later_defaults

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SPECIAL = ("__post_init__", "__call__", "__getitem__")


def identify(method: Any) -> dict[str, Any]:
    """Its name and settings, and a digest of its data and of any code that is not the package's."""
    settings = {name: as_cell(x) for name, x in method._stored_settings().items()}
    return {"method": method.name, "settings": settings, "digest": digest(method)}


def digest(x: Any) -> str:
    return sha256(repr([list(_content(x, {}))]).encode()).hexdigest()[:16]


def as_cell(setting: Any) -> Any:
    """A setting as a table can hold it. Different settings stay different."""
    if isinstance(setting, np.generic):
        return setting.item()
    if setting is None or isinstance(setting, str | int | float):
        return setting
    if isinstance(setting, tuple | list):
        return f"({' '.join(str(as_cell(x)) for x in setting)})"
    name = getattr(setting, "__name__", "<unnamed>")
    return f"{type(setting).__name__}-{digest(setting)[:6]}" if "<" in name else name


def later(default: Any) -> Any:
    """A setting that a released rule has gained. At its default it leaves files as they were."""
    return dataclasses.field(default=default, metadata={"later": True})


def stored_fields(x: Any) -> list[str]:
    fields = dataclasses.fields(x)
    return [
        f.name for f in fields if not (f.metadata.get("later") and getattr(x, f.name) == f.default)
    ]


def is_built_in(kind: type) -> bool:
    return kind.__module__.partition(".")[0] == "ffd_lab"


def is_users(x: Any) -> bool:
    """Whether a class, function or module is neither the package's nor an installed library's."""
    name = (x.__name__ if isinstance(x, ModuleType) else x.__module__) or ""
    module = sys.modules.get(name)
    if name == "abc" and x is not module:  # where a class that type() made seems to come from
        return not hasattr(module, x.__name__)
    if name.partition(".")[0] == "ffd_lab" or name in sys.builtin_module_names:
        return False
    installed = (getattr(module, "__file__", None) or "").startswith(_LIBRARIES)
    return name == "__main__" or not installed


def _content(x: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Values that are the same in every process. Comments and line numbers do not count."""
    if isinstance(x, np.ndarray):
        yield x.shape, sha256(x.tobytes()).hexdigest()
    elif x is None or isinstance(x, str | bytes | int | float | np.generic):
        yield x.item() if isinstance(x, np.generic) else x
    elif isinstance(x, tuple):
        for item in x:
            yield from _content(item, seen)
    elif id(x) not in seen:
        seen[id(x)] = x  # held, so that its id is not used again
        yield from _content(_parts(x), seen)


def _parts(x: Any) -> tuple:
    """What an object's behaviour depends on."""
    if isinstance(x, CodeType):
        return x.co_code, x.co_names, x.co_consts
    if isinstance(x, Mapping | list | set | frozenset):
        items = x.items() if isinstance(x, Mapping) else x
        return tuple(sorted(items, key=repr) if isinstance(x, set | frozenset) else items)
    if isinstance(x, property):
        return (x.fget,)
    if isinstance(x, partial):
        return x.func, x.args, x.keywords
    if isinstance(x, cached_property):
        return (x.func,)
    if isinstance(x, staticmethod | classmethod | MethodType):
        return (x.__func__,)
    if isinstance(x, FunctionType) and is_users(x):
        names = _names(x.__code__)
        used = [x.__globals__.get(name) for name in names]
        modules = [m for m in used if isinstance(m, ModuleType) and is_users(m)]
        used += [vars(module).get(name) for module in modules for name in names]
        return x.__code__, x.__defaults__, *used, *(c.cell_contents for c in x.__closure__ or ())
    if isinstance(x, type):
        members = (item for kind in x.__mro__ if is_users(kind) for item in vars(kind).items())
        return tuple(m for m in members if m[0] in _SPECIAL or not m[0].startswith(("__", "_abc")))
    if isinstance(x, ModuleType):
        return ()
    if isinstance(x, Config):
        return Config, *without_later_defaults(settings_of(x)).values()
    if dataclasses.is_dataclass(x):
        return type(x), *(getattr(x, name) for name in stored_fields(x))
    if is_users(type(x)):
        return type(x), getattr(x, "__dict__", None)
    wrapped = getattr(x, "__wrapped__", None)
    return wrapped, getattr(x, "__name__", None), x.tolist() if hasattr(x, "numpy") else None


def _names(code: CodeType) -> list[str]:
    inner = [name for x in code.co_consts if isinstance(x, CodeType) for name in _names(x)]
    return [*code.co_names, *inner]

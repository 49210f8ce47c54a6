"""The public surface as plain data. `python tests/surface.py` prints it, to pin a release."""

import argparse
import dataclasses
import inspect
import json
from unittest.mock import patch

import ffd_lab as ffd
from ffd_lab import cli

MODULES = ["", "bench", "course", "evals", "figures", "hf", "methods", "plots", "reference"]
MODULES += ["roofline", "sweeps", "tables", "traces", "widgets"]
REQUIRED = "<required>"


def arguments(function):
    """Each argument as "name kind default"."""
    return [
        f"{x.name} {x.kind.name} {REQUIRED if x.default is x.empty else repr(x.default)}"
        for x in inspect.signature(function).parameters.values()
    ]


def names(module_name):
    """Public names and their public members, with the arguments of those that are called."""
    module, found = getattr(ffd, module_name) if module_name else ffd, {}
    for name in module.__all__:
        x = getattr(module, name)
        found[name] = arguments(x) if callable(x) else None
        own = [kind for kind in getattr(x, "__mro__", ()) if kind.__module__.startswith("ffd_lab")]
        fields = (
            [item.name for item in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else []
        )
        for member in sorted({*fields, *(key for kind in own for key in vars(kind))}):
            if not member.startswith("_"):
                value = getattr(x, member, None)
                found[f"{name}.{member}"] = arguments(value) if callable(value) else None
        if hasattr(x, "_fields"):  # a tuple that gains a field can no longer be unpacked
            found[f"{name}: {len(x._fields)} fields"] = None
    return found


def flags(parser=None, prefix="ffd-lab"):
    """Each command's flags and positional arguments."""
    if parser is None:
        with patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
            cli.main([])
        parser = parse.call_args.args[0]
    found, positional = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                found |= flags(command, f"{prefix} {name}")
            continue
        positional += not action.option_strings
        for flag in action.option_strings or [f"argument {positional}"]:
            choices = action.choices and list(action.choices)
            found[f"{prefix} {flag}"] = [action.nargs, action.required, choices]
    return found


if __name__ == "__main__":
    parts = {"ffd-lab": flags(), **{f"ffd.{name}".rstrip("."): names(name) for name in MODULES}}
    parts["rules"] = {name: ffd.methods.get(name).settings() for name in ffd.methods.names()}
    lines = {
        part: ",\n".join(f"  {json.dumps(key)}: {json.dumps(x)}" for key, x in found.items())
        for part, found in parts.items()
    }
    print("{\n" + ",\n".join(f' "{part}": {{\n{text}\n }}' for part, text in lines.items()) + "\n}")

"""The arguments and the checks that several subcommands share."""

import argparse
import json
import re
import runpy
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ffd_lab._checks import require, warn
from ffd_lab._files import check_writable, has_content, read_text
from ffd_lab.config import DEFAULT_DELTA, PRESETS, Config

# A subcommand's function, whose docstring is its help, and the function that adds its arguments.
Command = tuple[
    Callable[[argparse.Namespace], None], Callable[[argparse.ArgumentParser], None] | None
]
DTYPES = ("float32", "bfloat16", "float16")
_GRID_FLAGS = ("delta", "budget", "p", "bits", "block_size", "page_size", "residual")


def length(text: str) -> int:
    """A number of tokens: 4096, 4K or 1M."""
    unit = {"k": 1 << 10, "m": 1 << 20}.get(text[-1:].lower())
    return int(text) if unit is None else int(text[:-1]) * unit


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that were typed. The others keep the defaults of the function that is called."""
    return {name: x for name in names if (x := getattr(options, name)) is not None}


def add_grid(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name in _GRID_FLAGS:
        add(f"--{name.replace('_', '-')}", nargs="+", metavar="X", help="values to try")
    add("--set", nargs="+", action="extend", metavar="NAME=X,Y", help="any other setting")


def grid(options: argparse.Namespace, rules: list[str]) -> dict[str, Any]:
    """The values to try for each setting, from the arguments of `add_grid`."""
    from ffd_lab.methods import get
    from ffd_lab.methods.combined import CHOICES
    from ffd_lab.methods.registry import parse_value

    typed = given(options, *_GRID_FLAGS)
    usual = {key: x for rule in rules for key, x in get(rule).settings().items()}
    usual = dict.fromkeys(CHOICES) | usual  # any rule's parts can be replaced
    for text in options.set or ():
        name, equals, values = text.partition("=")
        if not equals or name not in usual:
            raise ValueError(f"--set takes NAME=X,Y with a name from {list(usual)}, got {text!r}")
        if name in typed:
            raise ValueError(f"{name} is given twice: list its values in one place")
        typed[name] = values.split(",")
    return {name: [parse_value(x, usual.get(name)) for x in each] for name, each in typed.items()}


def add_rules(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rules", type=Path, metavar="FILE", help="run this Python file, which registers rules")
    add("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")


def load_rules(path: Path | None) -> None:
    """Run a user's file, which registers rules."""
    if path is None:
        return
    try:
        # Under a name that cannot be imported, so that its rules travel to workers by value.
        runpy.run_path(str(path), run_name="ffd_rules")
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise ValueError(f"{path}{line}: {type(error).__name__}: {error}") from None


def cluster(address: str | None) -> AbstractContextManager[Any]:
    """A Dask client, or None."""
    if address is None:
        return nullcontext()
    require("--scheduler", "dask", "distributed")
    from distributed import Client

    return Client(address, set_as_default=False)


def add_model(parser: argparse.ArgumentParser, dtype: bool = True) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("--revision", help="the model's branch or commit")
    if dtype:
        add("--dtype", choices=DTYPES, help="default: float32, or on a GPU the model's")


def add_text_options(parser: argparse.ArgumentParser, turns: bool = True) -> None:
    add = parser.add_argument
    add("--encoding", help="of text files; default: UTF-8, or what a file is marked as")
    if turns:
        words = 'each text is a conversation: a JSON list of {"role": ..., "content": ...}'
        add("--turns", action="store_true", help=words)


def text(options: argparse.Namespace, path: Path) -> Any:
    """A file's text, or with --turns its conversation, which may also lie under "messages"."""
    content = read_text(path, options.encoding)
    if not content.strip():
        raise ValueError(f"{path} is empty")
    if not vars(options).get("turns"):
        if "turns" in options and re.match(r'\s*[\[{].{0,200}"role"\s*:', content, re.DOTALL):
            warn(f"{path} looks like a conversation, and is read as plain text: add --turns")
        return content
    try:
        turns = json.loads(content)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not one conversation in JSON: {error}") from None
    from ffd_lab.hf.text import check_text

    return check_text(str(path), turns)


def add_prefill(parser: argparse.ArgumentParser) -> None:
    words = "a file for the text's keys and values, so that the model reads it only once"
    parser.add_argument("--prefill", type=Path, help=words)


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="centered", help="default: centered")
    parser.add_argument("--delta", type=float, default=DEFAULT_DELTA, help="in the preset's unit")


def config(options: argparse.Namespace) -> Config:
    return Config.preset(options.preset, options.delta)


def check_table_output(path: Path | None) -> None:
    """A table may replace an earlier table, and nothing else."""
    if path and has_content(check_writable(path)):
        with path.open("rb") as file:
            if b"format_version" not in file.readline(1 << 16):
                raise ValueError(
                    f"{path} exists and is not a table of ffd_lab: choose another name"
                )


def check_trace_output(path: Path) -> None:
    """A trace may replace an earlier trace, and nothing else."""
    if has_content(check_writable(path)):
        from ffd_lab import traces

        try:
            traces.load(path)
        except ValueError:
            raise ValueError(f"{path} exists and is not a trace: choose another name") from None

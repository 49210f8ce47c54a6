"""What several subcommands share."""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ffd_lab._files import check_writable
from ffd_lab.config import PRESETS, Config


def length(text: str) -> int:
    """A number of tokens: 4096, 4K or 1M."""
    unit = {"k": 1 << 10, "m": 1 << 20}.get(text[-1:].lower())
    return int(text) if unit is None else int(text[:-1]) * unit


def setting(text: str) -> Config:
    """A preset and its δ, such as centered:5."""
    name, _, delta = text.partition(":")
    try:
        number = float(delta)
    except ValueError:
        raise ValueError(
            f"a setting must be PRESET:DELTA, such as centered:5, got {text!r}"
        ) from None
    return Config.preset(name, number)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--revision", help="the model's branch or commit")
    dtypes = ("float32", "bfloat16", "float16")
    parser.add_argument("--dtype", choices=dtypes, help="default: float32, or on a GPU the model's")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="centered", help="default: centered")
    parser.add_argument("--delta", type=float, default=5.0, help="in the preset's unit; default: 5")


def config(options: argparse.Namespace) -> Config:
    return Config.preset(options.preset, options.delta)


def check_table_output(path: Path | None) -> None:
    """A table may replace an earlier table, and nothing else."""
    if path and check_writable(path).exists() and path.stat().st_size:
        with path.open("rb") as file:
            if b"format_version" not in file.readline(1 << 16):
                raise ValueError(
                    f"{path} exists and is not a table of ffd_lab: choose another name"
                )


def saving(rows: Iterable[dict[str, Any]], output: Path | None) -> Iterator[dict[str, Any]]:
    """Pass rows on, and write the table after each, so that an interruption loses none."""
    import pandas as pd

    from ffd_lab import tables

    done = []
    for row in rows:
        done.append(row)
        if output:
            tables.write(pd.DataFrame(done), output)
        yield row

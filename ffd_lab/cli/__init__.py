"""The `ffd-lab` command. Each subcommand imports what it needs only when it runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

import ffd_lab

_COMMANDS = (
    "doctor",
    "notebooks",
    "site",
    "capture",
    "convert",
    "sweep",
    "calibrate",
    "eval",
    "figures",
    "bench",
    "bench-trace",
    "bench-generate",
    "cpu-check",
    "gpu-report",
    "gpu-check",
)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ffd-lab",
        description="Sparse attention for long-context decoding.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=ffd_lab.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in _COMMANDS:
        module = import_module(f"{__name__}.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            options.run(options)
    except (ValueError, OSError, MemoryError) as error:
        print(f"ffd-lab: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ffd-lab: interrupted", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: object, *_: object, **__: object) -> None:
    print(f"ffd-lab: warning: {message}", file=sys.stderr)

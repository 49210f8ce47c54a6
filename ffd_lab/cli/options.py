"""Options that several subcommands share."""

import argparse

from ffd_lab.config import PRESETS, Config


def length(text: str) -> int:
    """A number of tokens: 4096, 4K or 1M."""
    unit = {"k": 1 << 10, "m": 1 << 20}.get(text[-1:].lower())
    return int(text) if unit is None else int(text[:-1]) * unit


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", choices=PRESETS, default="centered", help="default: centered")
    parser.add_argument("--delta", type=float, default=5.0, help="in the preset's unit; default: 5")


def config(options: argparse.Namespace) -> Config:
    return Config.preset(options.preset, options.delta)

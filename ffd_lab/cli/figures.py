"""Draw the project's figures and tables from its data."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path("figures"), help="default: figures")
    add("--style", default="icml", help="icml (default), neurips, iclr, acl, slides or notebook")
    add("--svg", action="store_true", help="write SVG beside PDF and PNG")


def run(options: argparse.Namespace) -> None:
    from ffd_lab.figures.build import build

    formats = ("pdf", "png", "svg") if options.svg else ("pdf", "png")
    for path in build(options.folder, style=options.style, formats=formats):
        print(path)

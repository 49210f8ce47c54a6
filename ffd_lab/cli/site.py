"""Build the course as static pages, which need no Python and no network."""

import argparse
from pathlib import Path

from ffd_lab._checks import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)


def run(options: argparse.Namespace) -> None:
    require("building the site", "lab", "nbconvert")
    from ffd_lab.course.site import build

    for path in build(options.folder):
        print(path)

"""Compile the Triton kernel for each architecture and report on its code. Needs no GPU."""

import argparse
from pathlib import Path

from ffd_lab._checks import require
from ffd_lab.cli.options import check_table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--architectures",
        type=int,
        nargs="+",
        default=[75, 80, 89, 90],
        help="default: 75 80 89 90",
    )
    add("-o", "--output", type=Path, help="write the table as CSV")


def run(options: argparse.Namespace) -> None:
    require("gpu-report", "triton", "torch", "triton")
    check_table_output(options.output)
    from ffd_lab import tables
    from ffd_lab.bench.gpu_report import report

    table = report(options.architectures)
    if options.output:
        tables.write(table, options.output)
    for _, rows in table.groupby(["shape", "preset"], sort=False):
        print(rows.set_index("architecture").T.to_string(), end="\n\n")

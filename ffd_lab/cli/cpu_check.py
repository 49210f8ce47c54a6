"""Measure the CPU kernel's fixed costs, scaling, memory and vector paths. Takes some minutes."""

import argparse
from pathlib import Path

from ffd_lab._checks import check_integer
from ffd_lab.cli.options import check_table_output, length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=length, default=131072, help="the usual length; default: 128K")
    add("--rounds", type=int, default=21, help="timed calls of each kind; default: 21")
    add("-o", "--output", type=Path, help="write the table as CSV")


def run(options: argparse.Namespace) -> None:
    tokens = check_integer("tokens", options.tokens, low=4096)
    check_table_output(options.output)
    from ffd_lab.bench import cpu_check
    from ffd_lab.tables.csv_file import saving

    rows = cpu_check.run(tokens, check_integer("rounds", options.rounds, low=1))
    for row in saving(rows, options.output):
        print(f"{row['value']:8.3g} {row['unit']:2} {row['measure']}", flush=True)

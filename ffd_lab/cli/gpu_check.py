"""On a GPU: check the Triton kernel, tune it and benchmark it, in under 8 minutes."""

import argparse
from pathlib import Path

from ffd_lab._checks import check_number, require
from ffd_lab.cli.bench import report
from ffd_lab.cli.options import check_table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, help="the table to write, as CSV")
    add("--minutes", type=float, default=7, help="begin no case that would end later; default: 7")
    add("--rehearse", action="store_true", help="with no GPU: run tiny cases in the interpreter")


def run(options: argparse.Namespace) -> None:
    require("gpu-check", "triton", "torch", "triton")
    check_table_output(options.output)
    seconds = 60 * check_number("minutes", options.minutes, 0)
    import pandas as pd
    import torch

    from ffd_lab.bench import gpu_check
    from ffd_lab.tables.csv_file import saving

    if torch.cuda.is_available() == options.rehearse:
        raise ValueError(
            "--rehearse is for a machine with no GPU"
            if options.rehearse
            else "torch finds no GPU. --rehearse runs the same steps in the interpreter, untimed"
        )
    rows = gpu_check.run(seconds, lambda line: print(line, flush=True))
    report(pd.DataFrame(list(saving(rows, options.output))))

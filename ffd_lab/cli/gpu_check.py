"""On a GPU: check the Triton kernel, tune it and time it, alone and in a model."""

import argparse
from functools import partial
from pathlib import Path

from ffd_lab._checks import MissingDependencyError, check_number, require
from ffd_lab.cli.bench import report
from ffd_lab.cli.options import check_table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o", "--output", type=Path, required=True, help="a CSV file; the model's table goes beside"
    )
    add("--minutes", type=float, default=7, help="for the kernel's cases; default: 7")
    add("--rehearse", action="store_true", help="with no GPU: run tiny cases in the interpreter")


def run(options: argparse.Namespace) -> None:
    require("gpu-check", "triton", "torch", "triton")
    check_table_output(options.output)
    of_model = options.output.with_stem(f"{options.output.stem}-model")
    check_table_output(of_model)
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
    log = partial(print, flush=True)
    report(pd.DataFrame(list(saving(gpu_check.run(seconds, log), options.output))))
    try:
        require("timing a whole model", "hf", "transformers")
    except MissingDependencyError as error:
        return log(error)
    from ffd_lab.bench import gpu_model

    if rows := list(saving(gpu_model.rows(log), of_model)):
        log(
            pd.DataFrame(rows)
            .loc[:, :"tokens"]
            .to_string(index=False, float_format="{:.3g}".format)
        )

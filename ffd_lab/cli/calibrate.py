"""Find δ for each layer and head of a model, for a mean error or a traffic budget."""

import argparse
from pathlib import Path

from ffd_lab._files import check_writable, read_text
from ffd_lab.cli.options import given, length
from ffd_lab.config import PRESETS, Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("text", type=Path, help="a text file to fit on")
    add("-o", "--output", type=Path, required=True, help="the .json file to write")
    target = parser.add_mutually_exclusive_group(required=True).add_argument
    target("--error", type=float, help="the mean output error to reach, such as 0.05")
    target("--traffic", type=float, help="the share of dense bytes to stay within, such as 0.2")
    add("--held-out", type=Path, help="a text file to check on; default: the text's second half")
    add("--preset", choices=PRESETS, default="centered", help="default: centered")
    add("--max-tokens", type=length, help="of each text; default: the model's window, up to 8K")
    add("--steps", type=int, help="decode steps to look at; default: 32")
    add("--jobs", type=int, help="processes; default: all cores")
    add("--revision", help="the model's branch or commit")
    add("--encoding", help="the text files'; default: UTF-8, or what a file is marked as")


def run(options: argparse.Namespace) -> None:
    import ffd_lab

    output = check_writable(options.output)
    if output.suffix != ".json":
        raise ValueError(f"--output must end in .json, got {output}")
    if output.exists():
        ffd_lab.methods.Calibration.load(output)  # a calibration may replace only another
    held_out = options.held_out and read_text(options.held_out, options.encoding)
    same = ("error", "traffic", "max_tokens", "steps", "jobs", "revision")
    found = ffd_lab.calibrate(
        options.model,
        read_text(options.text, options.encoding),
        config=Config.preset(options.preset),
        held_out=held_out,
        **given(options, *same),
    )
    found.save(output)
    print(found.report())

"""Time a model's generate() with FFD, beside the stock and a preallocated dense cache."""

import argparse
from pathlib import Path
from typing import Any

from ffd_lab._files import read_text
from ffd_lab.cli import options as shared
from ffd_lab.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    add = parser.add_argument
    add("text", type=Path, help="a text file, of at least --tokens")
    add("--tokens", type=shared.length, help="of prompt and new tokens; default: 8K")
    add("--new-tokens", type=int, help="default: 128")
    shared.add_config(parser)
    add("--calibration", type=Path, help="a calibration's file, in place of the preset and δ")
    add("--rounds", type=int, help="runs of each contender, in turns; default: 3")
    shared.add_prefill(parser)
    add("--cast", choices=shared.DTYPES, help="prefill in --dtype, and then time in this")
    add("--compile", action="store_true", help="also time the compiled step, with FFD and dense")
    add("--gguf", type=Path, help="the same model as a GGUF file, to time llama.cpp too")
    add("--encoding", help="the text file's; default: UTF-8, or what the file is marked as")
    add("-o", "--output", type=Path, help="write the table as CSV")


def run(options: argparse.Namespace) -> None:
    config: Any = shared.config(options)
    text = read_text(options.text, options.encoding)
    shared.check_table_output(options.output)
    from ffd_lab import bench, methods, tables
    from ffd_lab.hf import models

    if options.tokens is None:
        options.tokens = min(8192, models.window_of(options.model, options.revision))
    if options.calibration:
        if config != Config.centered():
            raise ValueError("a calibration has its own settings: leave out --preset and --delta")
        config = methods.Calibration.load(options.calibration)
    model, tokenizer = models.load(options.model, options.revision, options.dtype)
    sizes = shared.given(options, "tokens", "new_tokens", "rounds", "prefill", "cast", "gguf")
    table = bench.generation(
        model, tokenizer, text, config=config, compile=options.compile, **sizes
    )
    if options.output:
        tables.write(table, options.output)
    print(table.loc[:, :"form"].to_string(index=False, float_format="{:.3g}".format))

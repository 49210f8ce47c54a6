"""Time FFD beside the fastest dense attention."""

import argparse
from pathlib import Path
from typing import Any

from ffd_lab.cli import options as shared
from ffd_lab.cli.options import check_table_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=shared.length, nargs="+", help="such as 4K 1M; default: 128K")
    add("--kept", type=float, nargs="+", help="shares of blocks; default: 0.05")
    add("--batch", type=int, nargs="+", help="default: 1")
    add("--shapes", nargs="+", help="llama-8b (default), smollm2, one-kv-head")
    add("--trace", help="time a trace file, or 'example'; synthetic data too if --tokens is given")
    shared.add_config(parser)
    add("--backend", choices=("auto", "cpu", "triton"))
    add("--rounds", type=int, help="timed calls of each contender; default: 15")
    add("-o", "--output", type=Path, help="write the full table as CSV")


def run(options: argparse.Namespace) -> None:
    config = shared.config(options)
    check_table_output(options.output)
    from ffd_lab import bench, traces

    chosen = shared.given(options, "tokens", "kept", "batch", "shapes", "backend", "rounds")
    if options.trace:
        trace = traces.example() if options.trace == "example" else traces.load(options.trace)
        chosen = {"tokens": (), "trace": trace} | chosen
    report(bench.run(config=config, output=options.output, **chosen))


def report(table: Any) -> None:
    """Print a benchmark's main columns."""
    first = table.iloc[0]
    print(f"{first['hardware']}, {first['threads']} threads; {first['versions']}")
    shown = ["data", "shape", "layer", "tokens", "batch", "kept", "error", "ffd_ms", "dense_ms"]
    shown += ["speedup", "dense_form", "gb_per_s", "ceiling_gb_per_s"]
    print(
        table[shown]
        .dropna(axis=1, how="all")
        .to_string(index=False, na_rep="", float_format="{:.3g}".format)
    )

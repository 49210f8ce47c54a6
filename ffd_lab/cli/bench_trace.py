"""Time all layers of a trace at a stated error, beside reading the dense cache once."""

import argparse
from pathlib import Path

from ffd_lab.cli import options as shared
from ffd_lab.config import PRESETS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("traces", nargs="+", metavar="trace", help="a trace file, or 'example'")
    add("--presets", nargs="+", choices=PRESETS, help="default: fast lean centered")
    add("--error", type=float, help="the mean output error; default: 0.05")
    add("--rounds", type=int, help="timed steps of each contender; default: 25")
    add("-o", "--output", type=Path, help="write the full table as CSV")


def run(options: argparse.Namespace) -> None:
    shared.check_table_output(options.output)
    import pandas as pd

    from ffd_lab import bench, tables, traces

    loaded = [traces.example() if x == "example" else traces.load(x) for x in options.traces]
    chosen, found = shared.given(options, "presets", "error", "rounds"), []
    for name, trace in zip(options.traces, loaded, strict=True):
        found.append(bench.on_trace(trace, **chosen).assign(trace=Path(name).stem))
        trace.release()
        table = pd.concat(found, ignore_index=True)
        if options.output:
            tables.write(table, options.output)
    first = table.iloc[0]
    print(f"{first['hardware']}, {first['vector_path']}, {first['threads']} threads")
    shown = ["trace", "tokens", "preset", "delta", "error", "traffic", "ffd_ms", "read_ms"]
    shown += ["dense_ms", "over_read", "over_dense"]
    print(table[shown].to_string(index=False, float_format="{:.3g}".format))

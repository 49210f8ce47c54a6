"""Make a trace from q, k and v in a .npz, .safetensors or .pt file."""

import argparse
from pathlib import Path

from ffd_lab.cli.options import check_trace_output, given


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, layouts = parser.add_argument, ("heads_first", "tokens_first")
    add("arrays", type=Path, help="a file with arrays named q, k and v, after RoPE")
    add("-o", "--output", type=Path, required=True, help="the trace file to write")
    add("--layout", choices=layouts, help="needed unless only one can be right")
    add("--query-layout", choices=layouts, help="if that of q differs")
    add("--sequence", type=int, help="which one to take from a batch")
    add("--scale", type=float, help="the factor on q·k; default: 1 / sqrt(D)")
    add("--steps", type=int, help="keep only this many last queries; default: all")


def run(options: argparse.Namespace) -> None:
    from ffd_lab import traces

    check_trace_output(options.output)
    names = ("layout", "query_layout", "sequence", "scale", "steps")
    trace = traces.from_file(options.arrays, **given(options, *names))
    trace.save(options.output)
    q, k, _, _ = trace.layer(trace.layers[0])
    print(f"{options.output}: {trace}, Hq={q.shape[1]}, Hkv={len(k)}, D={k.shape[2]}")

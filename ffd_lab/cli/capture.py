"""Record a trace of a Hugging Face model reading a text."""

import argparse
from pathlib import Path

from ffd_lab._files import check_writable, read_text
from ffd_lab.cli.options import add_prefill, check_trace_output, given, length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("text", type=Path, help="a text file")
    add("-o", "--output", type=Path, required=True, help="the trace file to write")
    add("--layers", type=int, nargs="+", help="default: all that attend to the whole text")
    steps = parser.add_mutually_exclusive_group().add_argument
    steps("--steps", type=int, help="record this many last tokens' queries; default: 8")
    steps("--positions", type=int, nargs="+", help="record the queries of these tokens instead")
    add("--spread", action="store_true", help="spread the steps over a page, to compare rules")
    add("--lengths", type=length, nargs="+", help="take the steps at each of these lengths")
    add("--chat", action="store_true", help="make the text a user's turn in the chat template")
    add("--generate", type=int, help="add this many tokens by greedy decoding")
    add("--max-tokens", type=length, help="cut the text to this length first")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16")
    add("--history", action="store_true", help="also record accumulated attention, for H2O")
    add("--sensitivity", action="store_true", help="also how much each head matters, to calibrate")
    add_prefill(parser)
    add("--revision", help="the model's branch or commit")
    add("--encoding", help="the text file's; default: UTF-8, or what the file is marked as")


def run(options: argparse.Namespace) -> None:
    text = read_text(options.text, options.encoding)
    if not text.strip():
        raise ValueError(f"{options.text} is empty")
    if check_writable(options.output).exists() and options.output.samefile(options.text):
        raise ValueError(f"the output would overwrite the text, {options.text}")
    check_trace_output(options.output)
    if options.prefill and options.prefill.resolve() == options.output.resolve():
        raise ValueError("--output and --prefill must be different files")
    from ffd_lab import hf

    options.steps = options.positions or options.steps
    names = ("revision", "layers", "steps", "generate", "max_tokens", "dtype", "history")
    chosen = given(options, *names, "spread", "lengths", "chat", "sensitivity", "prefill")
    trace = hf.capture(options.model, text, **chosen)
    trace.save(options.output)
    print(f"{options.output}: {trace}, {options.output.stat().st_size / 1e6:.1f} MB")

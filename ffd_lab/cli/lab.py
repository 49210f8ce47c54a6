"""The subcommands for traces, sweeps, calibrations, evaluations and figures."""

import argparse
import math
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ffd_lab
from ffd_lab._checks import check_number, warn
from ffd_lab._files import check_writable
from ffd_lab.cli import shared
from ffd_lab.config import PRESETS, Config

_NOT_PRINTED = ["method", "variant", "knob", "value", "replicates", "resampled", "counting"]
_NOT_PRINTED += ["score_low", "score_high", "tail_traffic", "usual_tail_traffic"]


def _capture_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_model(parser, dtype=False)
    add("text", type=Path, help="a text file")
    add("-o", "--output", type=Path, required=True, help="the trace file to write")
    add("--layers", type=int, nargs="+", help="default: all that attend to the whole text")
    steps = parser.add_mutually_exclusive_group().add_argument
    steps("--steps", type=int, help="record this many last tokens' queries; default: 8")
    steps("--positions", type=int, nargs="+", help="record the queries of these tokens instead")
    add("--spread", action="store_true", help="spread the steps over a page, to compare rules")
    add("--lengths", type=shared.length, nargs="+", help="take the steps at each of these lengths")
    add("--chat", action="store_true", help="make the text a user's turn in the chat template")
    add("--generate", type=int, help="add this many tokens by greedy decoding")
    add("--max-tokens", type=shared.length, help="cut the text to this length first")
    add("--dtype", choices=("float16", "bfloat16", "float32"), help="default: float16")
    add("--history", action="store_true", help="also record accumulated attention, for H2O")
    add("--sensitivity", action="store_true", help="also how much each head matters, to calibrate")
    shared.add_prefill(parser)
    shared.add_text_options(parser)


def _run_capture(options: argparse.Namespace) -> None:
    """Record a trace of a Hugging Face model reading a text."""
    text = shared.text(options, options.text)
    if check_writable(options.output).exists() and options.output.samefile(options.text):
        raise ValueError(f"the output would overwrite the text, {options.text}")
    shared.check_trace_output(options.output)
    if options.prefill and options.prefill.resolve() == options.output.resolve():
        raise ValueError("--output and --prefill must be different files")
    from ffd_lab import hf

    options.steps = options.positions or options.steps
    names = ("revision", "layers", "steps", "generate", "max_tokens", "dtype", "history")
    chosen = shared.given(options, *names, "spread", "lengths", "chat", "sensitivity", "prefill")
    trace = hf.capture(options.model, text, **chosen)
    trace.save(options.output)
    print(f"{options.output}: {trace}, {options.output.stat().st_size / 1e6:.1f} MB")


def _convert_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    layouts = ("heads_first", "tokens_first")
    add("arrays", type=Path, help="a file with arrays named q, k and v, after RoPE")
    add("-o", "--output", type=Path, required=True, help="the trace file to write")
    add("--layout", choices=layouts, help="needed unless only one can be right")
    add("--query-layout", choices=layouts, help="if that of q differs")
    add("--sequence", type=int, help="which one to take from a batch")
    add("--scale", type=float, help="the factor on q·k; default: 1 / sqrt(D)")
    add("--steps", type=int, help="keep only this many last queries; default: all")


def _run_convert(options: argparse.Namespace) -> None:
    """Make a trace from q, k and v in a .npz, .safetensors or .pt file."""
    from ffd_lab import traces

    shared.check_trace_output(options.output)
    names = ("layout", "query_layout", "sequence", "scale", "steps")
    trace = traces.from_file(options.arrays, **shared.given(options, *names))
    trace.save(options.output)
    q, k, _, _ = trace.layer(trace.layers[0])
    print(f"{options.output}: {trace}, Hq={q.shape[1]}, Hkv={len(k)}, D={k.shape[2]}")


def _sweep_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("traces", nargs="+", help="trace files, or 'example'")
    add(
        "--methods",
        nargs="+",
        default=["centered"],
        help="names, points such as quest:0.1,block_size=32, calibration files, or 'all'; "
        "default: centered",
    )
    shared.add_grid(parser)
    for name in ("layers", "heads", "steps"):
        add(f"--{name}", type=int, nargs="+", help="default: all")
    add(
        "--by", nargs="+", default=[], choices=("head", "step"), help="a row for each, not the mean"
    )
    add("--errors", type=float, nargs="+", default=[0.02, 0.05, 0.1], help="to print traffic at")
    add("--jobs", type=int, help="processes; default: all cores, if the work is worth it")
    shared.add_rules(parser)
    add("-o", "--output", type=Path, help="write the table as CSV; resumes")


def _run_sweep(options: argparse.Namespace) -> None:
    """Compare selection rules on traces, over a grid of settings."""
    shared.load_rules(options.rules)
    from ffd_lab import sweeps, tables
    from ffd_lab.sweeps.run import FailedPoints

    errors = [check_number("--errors", level, 1e-12) for level in options.errors]
    methods = _swept_methods(options)
    names = ("layers", "heads", "steps", "by", "output", "jobs")
    arguments: Any = shared.given(options, *names) | shared.grid(options, methods)
    with (
        shared.cluster(options.scheduler) as client,
        warnings.catch_warnings(action="ignore", category=FailedPoints),
    ):
        table = sweeps.sweep(options.traces, methods, client=client, **arguments)
    points = sweeps.summary(table)
    good, failed = points[points.failure.isna()], points[points.failure.notna()]
    style: Any = {"float_format": "{:.3f}".format, "na_rep": "-"}
    if len(good):
        shown = ["method", "variant", "knob", "value", "kept", "traffic", "mass", "error"]
        print(good[[*shown, "error_p95"]].to_string(index=False, max_rows=40, **style))
        print("\nTraffic at equal error")
        found = sweeps.traffic_at(table, errors, by=["method", "variant"])
        print(tables.to_markdown(found), end="")
    if len(failed):
        lines = [
            f"  {row.method} ({row.variant}) at {row.knob}={row.value}: {row.failure}"
            for row in failed.head(10).itertuples()
        ]
        raise ValueError("\n".join([f"{len(failed)} of {len(points)} points failed", *lines]))


def _swept_methods(options: argparse.Namespace) -> list[str]:
    """--methods, with "all" spelt out."""
    from ffd_lab import methods
    from ffd_lab.sweeps.plan import sources

    if "all" not in options.methods:
        return options.methods
    history = all(source.trace.has_history for source in sources(options.traces))
    usable = [name for name in methods.names() if history or not methods.get(name).needs_history]
    if left_out := [name for name in methods.names() if name not in usable]:
        print(f"Left out, since a trace has no attention history: {', '.join(left_out)}")
    return usable + [name for name in options.methods if name != "all"]


def _calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_model(parser, dtype=False)
    add("text", type=Path, help="a text file to fit on")
    add("-o", "--output", type=Path, required=True, help="the .json file to write")
    target = parser.add_mutually_exclusive_group(required=True).add_argument
    target("--error", type=float, help="the mean output error to reach, such as 0.05")
    target("--traffic", type=float, help="the share of dense bytes to stay within, such as 0.2")
    add("--held-out", type=Path, help="a text file to check on; default: the text's second half")
    add("--preset", choices=PRESETS, default="centered", help="default: centered")
    add(
        "--max-tokens",
        type=shared.length,
        help="of each text; default: the model's window, up to 8K",
    )
    add("--steps", type=int, help="decode steps to look at; default: 32")
    add("--jobs", type=int, help="processes; default: all cores")
    shared.add_text_options(parser)


def _run_calibrate(options: argparse.Namespace) -> None:
    """Find δ for each layer and head of a model, for a mean error or a traffic budget."""
    output = check_writable(options.output)
    if output.suffix != ".json":
        raise ValueError(f"--output must end in .json, got {output}")
    if output.exists():
        ffd_lab.methods.Calibration.load(output)  # a calibration may replace only another
    held_out = options.held_out and shared.text(options, options.held_out)
    same = ("error", "traffic", "max_tokens", "steps", "jobs", "revision")
    found = ffd_lab.calibrate(
        options.model,
        shared.text(options, options.text),
        config=Config.preset(options.preset),
        held_out=held_out,
        **shared.given(options, *same),
    )
    found.save(output)
    print(found.report())


def _eval_arguments(parser: argparse.ArgumentParser) -> None:
    suites = parser.add_subparsers(required=True, metavar="SUITE", dest="suite")

    def suite(name: str, description: str) -> Callable[..., Any]:
        command = suites.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )
        shared.add_model(command)
        shared.add_rules(command)
        shared.add_grid(command)
        add = command.add_argument
        add(
            "--settings",
            nargs="+",
            default=["centered:5"],
            metavar="RULE:VALUE",
            help="such as quest:0.1, a calibration's file, or a name with --delta or the like; "
            "default: centered:5",
        )
        add("-o", "--output", type=Path, help="a JSON Lines file for each sample's result; resumes")
        add("--summary", type=Path, help="write the summary as CSV")
        if name in ("fidelity", "haystack"):
            shared.add_prefill(command)
            shared.add_text_options(command, turns=name == "fidelity")
        if name != "fidelity":
            add("--no-chat", action="store_true", help="do not use the model's chat template")
        return add

    add = suite("fidelity", "perplexity, KL and top-1 agreement on any text")
    add("texts", type=Path, nargs="+", help="text files")
    add("--tokens", type=shared.length, help="of context before the first step; default: 6K")
    add("--steps", type=int, default=256, help="decode steps; default: 256")

    add = suite("haystack", "many questions about one long text, which is read only once")
    add("text", type=Path, help="a text file, long enough to fill --tokens")
    add("--tasks", nargs="+", help="default: all 5")
    add("--tokens", type=shared.length, help="of prompt and answer; default: 16K")
    add("--samples", type=int, help="for each task; default: 20")
    add("--seed", type=int, help="default: 0")

    add = suite("ruler", "RULER's tasks")
    add("--tasks", nargs="+", help="default: the 11 that need no download")
    add("--tokens", type=shared.length, help="of prompt and answer; default: 4K")
    add("--samples", type=int, help="for each task; default: 10, or all of --folder")
    add("--seed", type=int, help="default: 0")
    add("--essays", help="a text file, RULER's JSON of essays, or 'hub'; default: bundled prose")
    add("--squad", help="for qa_1: dev-v2.0.json; default: the hub")
    add("--hotpotqa", help="for qa_2: hotpot_dev_distractor_v1.json; default: the hub")
    add("--folder", type=Path, help="read samples that RULER's own generator wrote instead")

    add = suite("needles", "one needle, at each depth and length")
    add("--tokens", type=shared.length, nargs="+", help="default: 1K 2K 4K")
    add("--depths", type=float, nargs="+", help="from 0 to 1")
    add("--samples", type=int, help="for each cell; default: 1")
    add("--seed", type=int, help="default: 0")
    add("--essays", help="as for ruler")

    add = suite("longbench", "LongBench's English and code tasks")
    add("--tasks", nargs="+", help="default: all 16")
    add(
        "--tokens",
        type=shared.length,
        help="cut prompts to this, with the answer; default: the window",
    )
    add("--samples", type=int, help="the first so many of each task; default: all")
    add("--folder", help="a folder of TASK.jsonl; default: the hub")
    add("--prompts", type=Path, help="LongBench's dataset2prompt.json; default: this project's own")


def _run_eval(options: argparse.Namespace) -> None:
    """Measure a model's accuracy with FFD beside dense attention."""
    shared.load_rules(options.rules)
    grid = shared.grid(options, options.settings)
    settings = {text: ffd_lab.methods.get(text) for text in options.settings}
    for text, rule in settings.items():
        if ":" not in text and not text.endswith(".json") and rule.knob not in grid:
            raise ValueError(
                f"a setting must be PRESET:DELTA or RULE:VALUE, such as centered:5, or have values "
                f"for its knob {rule.knob}, got {text!r}"
            )
    shared.check_table_output(options.summary)
    output = options.output and check_writable(options.output).resolve()
    if options.summary and options.summary.resolve() == output:
        raise ValueError("--output and --summary must be different files")
    from ffd_lab import evals, tables
    from ffd_lab.hf import models

    # Samples come first: a mistake in them should not wait for the model's weights.
    tokenizer = models.load_tokenizer(options.model, options.revision)
    samples = _eval_samples(options, tokenizer)
    load = partial(_load_model, options.model, options.revision, options.dtype)
    with shared.cluster(options.scheduler) as client:
        files = {"output": options.output, "prefill": vars(options).get("prefill")}
        table = evals.run(load, tokenizer, samples, settings, client=client, **files, **grid)
    summary = evals.summary(table)
    if options.summary:
        tables.write(summary.assign(**table.attrs["model"]), options.summary)
    if options.suite == "needles":
        cells = table.pivot_table("score", ["setting", "length"], "depth", sort=False)
        print(cells.to_string(float_format="{:.2f}".format))
    else:
        shown = summary.drop(columns=_NOT_PRINTED, errors="ignore")
        print(shown.to_string(index=False, float_format="{:.4g}".format))


def _load_model(name: str, revision: str | None, dtype: str | None) -> Any:
    from ffd_lab.hf import models

    return models.load(name, revision, dtype)[0]


def _eval_samples(options: argparse.Namespace, tokenizer: Any) -> list[Any]:
    from ffd_lab import evals
    from ffd_lab.hf import models

    def fitting(tokens: int) -> int:
        return int(min(tokens, models.window_of(options.model, options.revision)))

    if options.suite == "fidelity":
        if options.tokens is None:
            options.tokens = fitting(6144 + options.steps) - options.steps
        sizes = shared.given(options, "tokens", "steps")
        return [
            sample
            for path in options.texts
            for sample in evals.fidelity(
                tokenizer, shared.text(options, path), name=path.name, **sizes
            )
        ]
    chat = not options.no_chat
    if options.suite == "haystack":
        options.tokens = fitting(16384) if options.tokens is None else options.tokens
        chosen = shared.given(options, "tasks", "tokens", "samples", "seed")
        text = shared.text(options, options.text)
        return evals.haystack(tokenizer, text, chat=chat, **chosen)
    if options.suite == "needles":
        options.tokens = options.tokens or sorted({fitting(n) for n in (1024, 2048, 4096)})
        chosen = shared.given(options, "tokens", "depths", "samples", "seed", "essays")
        return evals.needle_grid(tokenizer, chat=chat, **chosen)
    if options.suite == "longbench":
        if options.tokens is None:
            options.tokens = models.window_of(options.model, options.revision)
        if options.tokens == math.inf:
            raise ValueError(f"{options.model} does not state its window: give --tokens")
        chosen = shared.given(options, "tasks", "tokens", "samples", "folder", "prompts")
        return evals.longbench(tokenizer, chat=chat, **chosen)
    if options.folder:
        if options.tokens or options.essays:
            raise ValueError(
                "--tokens and --essays do not apply to the finished samples of --folder"
            )
        if options.seed is not None:
            warn("--seed does nothing to the finished samples of --folder")
        chosen = shared.given(options, "folder", "tasks", "samples")
        return evals.ruler_files(tokenizer, chat=chat, **chosen)
    options.tokens = fitting(4096) if options.tokens is None else options.tokens
    names = ("tasks", "tokens", "samples", "seed", "essays", "squad", "hotpotqa")
    return evals.ruler(tokenizer, chat=chat, **shared.given(options, *names))


def _figures_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, nargs="?", default=Path("figures"), help="default: figures")
    add("--style", default="icml", help="icml (default), neurips, iclr, acl, slides or notebook")
    add("--svg", action="store_true", help="write SVG beside PDF and PNG")


def _run_figures(options: argparse.Namespace) -> None:
    """Draw the project's figures and tables from its data."""
    from ffd_lab.figures.build import build

    formats = ("pdf", "png", "svg") if options.svg else ("pdf", "png")
    for path in build(options.folder, style=options.style, formats=formats):
        print(path)


COMMANDS: dict[str, shared.Command] = {
    "capture": (_run_capture, _capture_arguments),
    "convert": (_run_convert, _convert_arguments),
    "sweep": (_run_sweep, _sweep_arguments),
    "calibrate": (_run_calibrate, _calibrate_arguments),
    "eval": (_run_eval, _eval_arguments),
    "figures": (_run_figures, _figures_arguments),
}

"""Measure a model's accuracy with FFD beside dense attention."""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ffd_lab
from ffd_lab._checks import warn
from ffd_lab._files import check_writable, read_text
from ffd_lab.cli import options as shared
from ffd_lab.cli.options import given, length

_NOT_PRINTED = ["method", "variant", "knob", "value", "replicates", "resampled", "counting"]
_NOT_PRINTED += ["score_low", "score_high", "tail_traffic", "usual_tail_traffic"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
            add("--encoding", help="of text; default: UTF-8, or what a file is marked as")
        if name != "fidelity":
            add("--no-chat", action="store_true", help="do not use the model's chat template")
        return add

    add = suite("fidelity", "perplexity, KL and top-1 agreement on any text")
    add("texts", type=Path, nargs="+", help="text files")
    add("--tokens", type=length, help="of context before the first step; default: 6K")
    add("--steps", type=int, default=256, help="decode steps; default: 256")

    add = suite("haystack", "many questions about one long text, which is read only once")
    add("text", type=Path, help="a text file, long enough to fill --tokens")
    add("--tasks", nargs="+", help="default: all 5")
    add("--tokens", type=length, help="of prompt and answer; default: 16K")
    add("--samples", type=int, help="for each task; default: 20")
    add("--seed", type=int, help="default: 0")

    add = suite("ruler", "RULER's tasks")
    add("--tasks", nargs="+", help="default: the 11 that need no download")
    add("--tokens", type=length, help="of prompt and answer; default: 4K")
    add("--samples", type=int, help="for each task; default: 10, or all of --folder")
    add("--seed", type=int, help="default: 0")
    add("--essays", help="a text file, RULER's JSON of essays, or 'hub'; default: bundled prose")
    add("--squad", help="for qa_1: dev-v2.0.json; default: the hub")
    add("--hotpotqa", help="for qa_2: hotpot_dev_distractor_v1.json; default: the hub")
    add("--folder", type=Path, help="read samples that RULER's own generator wrote instead")

    add = suite("needles", "one needle, at each depth and length")
    add("--tokens", type=length, nargs="+", help="default: 1K 2K 4K")
    add("--depths", type=float, nargs="+", help="from 0 to 1")
    add("--samples", type=int, help="for each cell; default: 1")
    add("--seed", type=int, help="default: 0")
    add("--essays", help="as for ruler")

    add = suite("longbench", "LongBench's English and code tasks")
    add("--tasks", nargs="+", help="default: all 16")
    add("--tokens", type=length, help="cut prompts to this, with the answer; default: the window")
    add("--samples", type=int, help="the first so many of each task; default: all")
    add("--folder", help="a folder of TASK.jsonl; default: the hub")
    add("--prompts", type=Path, help="LongBench's dataset2prompt.json; default: this project's own")


def run(options: argparse.Namespace) -> None:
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
    if options.output and check_writable(options.output).resolve() == (
        options.summary and options.summary.resolve()
    ):
        raise ValueError("--output and --summary must be different files")
    from ffd_lab import evals, tables
    from ffd_lab.hf import models

    # Samples come first: a mistake in them should not wait for the model's weights.
    tokenizer = models.load_tokenizer(options.model, options.revision)
    samples = _samples(options, tokenizer)
    load = partial(_load, options.model, options.revision, options.dtype)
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


def _load(*arguments: Any) -> Any:
    from ffd_lab.hf import models

    return models.load(*arguments)[0]


def _samples(options: argparse.Namespace, tokenizer: Any) -> list[Any]:
    from ffd_lab import evals
    from ffd_lab.hf import models

    def fitting(tokens: int) -> int:
        return int(min(tokens, models.window_of(options.model, options.revision)))

    if options.suite == "fidelity":
        if options.tokens is None:
            options.tokens = fitting(6144 + options.steps) - options.steps
        texts = [(path.name, read_text(path, options.encoding)) for path in options.texts]
        return [
            evals.fidelity(tokenizer, text, name=name, **given(options, "tokens", "steps"))[0]
            for name, text in texts
        ]
    chat = not options.no_chat
    if options.suite == "haystack":
        options.tokens = fitting(16384) if options.tokens is None else options.tokens
        chosen = given(options, "tasks", "tokens", "samples", "seed")
        return evals.haystack(
            tokenizer, read_text(options.text, options.encoding), chat=chat, **chosen
        )
    if options.suite == "needles":
        options.tokens = options.tokens or sorted({fitting(n) for n in (1024, 2048, 4096)})
        return evals.needle_grid(
            tokenizer, chat=chat, **given(options, "tokens", "depths", "samples", "seed", "essays")
        )
    if options.suite == "longbench":
        if options.tokens is None:
            options.tokens = models.window_of(options.model, options.revision)
        if options.tokens == math.inf:
            raise ValueError(f"{options.model} does not state its window: give --tokens")
        return evals.longbench(
            tokenizer,
            chat=chat,
            **given(options, "tasks", "tokens", "samples", "folder", "prompts"),
        )
    if options.folder:
        if options.tokens or options.essays:
            raise ValueError(
                "--tokens and --essays do not apply to the finished samples of --folder"
            )
        if options.seed is not None:
            warn("--seed does nothing to the finished samples of --folder")
        return evals.ruler_files(
            tokenizer, chat=chat, **given(options, "folder", "tasks", "samples")
        )
    options.tokens = fitting(4096) if options.tokens is None else options.tokens
    return evals.ruler(
        tokenizer,
        chat=chat,
        **given(options, "tasks", "tokens", "samples", "seed", "essays", "squad", "hotpotqa"),
    )

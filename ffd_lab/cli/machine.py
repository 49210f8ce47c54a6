"""The subcommands that examine this machine: what works on it, and how fast."""

import argparse
import math
import platform
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ffd_lab
from ffd_lab._checks import MissingDependencyError, check_integer, check_number, require
from ffd_lab.cli import shared
from ffd_lab.config import PRESETS, Config

if TYPE_CHECKING:
    import pandas as pd

    from ffd_lab.traces import Trace


def _run_doctor(options: argparse.Namespace) -> None:
    """Say which back ends and extras work here, and why others do not."""
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    print(f"ffd_lab {ffd_lab.__version__}, {system}")
    print("Each back end decodes a small case.\n")
    checks: dict[str, Callable[[], str]] = {
        "reference": _check_reference,
        "cpu": _check_cpu,
        "triton": _check_triton,
        "explorers": _check_explorers,
        "JupyterLab": _check_jupyter,
        "models": lambda: _versions("ffd_lab.evals", "torch", "transformers"),
        "Dask": _check_dask,
    }
    broken = []
    for name, check in checks.items():
        try:
            verdict = f"yes     {check()}"
        except MissingDependencyError as error:
            verdict = f"no      {error}"
        except Exception as error:  # whatever it is, that is the diagnosis
            verdict = f"BROKEN  {type(error).__name__}: {' '.join(str(error).split())}"
            broken.append(name)
        print(f"{name:11} {verdict}", flush=True)
    if broken:
        raise ValueError(f"installed, but not working: {', '.join(broken)}")


def _try_decoding(backend: str, tokens: int = 400) -> None:
    q, k, v = ffd_lab.traces.synthetic(tokens, query_heads=2, kv_heads=1, head_dim=32).inputs(0)
    cache = ffd_lab.KVCache.from_arrays(k, v, ffd_lab.Config.centered(math.inf), backend)
    miss = abs(ffd_lab.decode(q, cache).output - ffd_lab.reference.dense_attention(q, k, v)).max()
    if not miss < 0.05:
        raise ArithmeticError(f"its output is {miss:.3g} from dense attention's")


def _check_reference() -> str:
    _try_decoding("reference")
    return _versions("ffd_lab.traces", "numpy")


def _check_cpu() -> str:
    _try_decoding("cpu", 8192)  # enough for it to use threads
    import numba

    from ffd_lab.kernels.cpu.lanes import host

    threads = f"{numba.get_num_threads()} threads of {numba.threading_layer()}"
    return f"numba {numba.__version__}, the {host().path} path, {threads}"


def _check_triton() -> str:
    _try_decoding("triton")
    import torch

    if torch.cuda.is_available():
        return f"triton {version('triton')} on {torch.cuda.get_device_name()}"
    cause = "torch finds no GPU" if torch.version.cuda else "this torch was built without CUDA"
    return f"triton {version('triton')}, but only in its slow interpreter: {cause}"


def _check_explorers() -> str:
    ffd_lab.widgets.explore()
    return _versions("ffd_lab.widgets", "ipywidgets", "matplotlib")


def _check_jupyter() -> str:
    require("running the notebooks here", "lab", "jupyterlab", "ipykernel")
    if int(version("ipykernel").partition(".")[0]) >= 7:
        return 'but ipykernel 7 can corrupt live figures. Run: pip install "ipykernel<7"'
    return _versions("jupyterlab", "jupyterlab", "ipykernel")


def _check_dask() -> str:
    require("a cluster", "dask", "distributed")
    return _versions("distributed", "distributed")


def _versions(module: str, *packages: str) -> str:
    """The versions of some packages, once the module has been imported."""
    import_module(module)
    try:
        return ", ".join(f"{name} {version(name)}" for name in packages)
    except PackageNotFoundError:
        return ""


def _bench_arguments(parser: argparse.ArgumentParser) -> None:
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


def _run_bench(options: argparse.Namespace) -> None:
    """Time FFD beside the fastest dense attention."""
    config = shared.config(options)
    shared.check_table_output(options.output)
    from ffd_lab import bench

    chosen = shared.given(options, "tokens", "kept", "batch", "shapes", "backend", "rounds")
    if options.trace:
        chosen = {"tokens": (), "trace": _trace(options.trace)} | chosen
    _print_bench(bench.run(config=config, output=options.output, **chosen))


def _print_bench(table: "pd.DataFrame") -> None:
    """Print a benchmark's main columns."""
    first = table.iloc[0]
    print(f"{first['hardware']}, {first['threads']} threads; {first['versions']}")
    shown = ["data", "shape", "layer", "tokens", "batch", "kept", "error", "ffd_ms", "dense_ms"]
    shown += ["speedup", "dense_form", "gb_per_s", "ceiling_gb_per_s"]
    _print_table(table[shown].dropna(axis=1, how="all"), missing="")


def _print_table(table: "pd.DataFrame", missing: str = "NaN") -> None:
    print(table.to_string(index=False, na_rep=missing, float_format="{:.3g}".format), flush=True)


def _trace(name: str) -> "Trace":
    from ffd_lab import traces

    return traces.example() if name == "example" else traces.load(name)


def _bench_trace_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("traces", nargs="+", metavar="trace", help="a trace file, or 'example'")
    add("--presets", nargs="+", choices=PRESETS, help="default: fast lean centered")
    add("--error", type=float, help="the mean output error; default: 0.05")
    add("--rounds", type=int, help="timed steps of each contender; default: 25")
    add("-o", "--output", type=Path, help="write the full table as CSV")


def _run_bench_trace(options: argparse.Namespace) -> None:
    """Time all layers of a trace at a stated error, beside reading the dense cache once."""
    shared.check_table_output(options.output)
    import pandas as pd

    from ffd_lab import bench, tables

    loaded = [_trace(name) for name in options.traces]
    chosen = shared.given(options, "presets", "error", "rounds")
    found = []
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
    _print_table(table[shown])


def _bench_generate_arguments(parser: argparse.ArgumentParser) -> None:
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
    shared.add_text_options(parser)
    add("-o", "--output", type=Path, help="write the table as CSV")


def _run_bench_generate(options: argparse.Namespace) -> None:
    """Time a model's generate() with FFD, beside the stock and a preallocated dense cache."""
    config: Any = shared.config(options)
    text = shared.text(options, options.text)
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
    _print_table(table.loc[:, :"form"])


def _cpu_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tokens", type=shared.length, default=131072, help="the usual length; default: 128K")
    add("--rounds", type=int, default=21, help="timed calls of each kind; default: 21")
    add("-o", "--output", type=Path, help="write the table as CSV")


def _run_cpu_check(options: argparse.Namespace) -> None:
    """Measure the CPU kernel's fixed costs, scaling, memory and vector paths. Takes minutes."""
    tokens = check_integer("tokens", options.tokens, low=4096)
    shared.check_table_output(options.output)
    from ffd_lab.bench import cpu_check
    from ffd_lab.tables.csv_file import saving

    rows = cpu_check.run(tokens, check_integer("rounds", options.rounds, low=1))
    for row in saving(rows, options.output):
        print(f"{row['value']:8.3g} {row['unit']:2} {row['measure']}", flush=True)


def _gpu_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    every = [75, 80, 89, 90]
    add("--architectures", type=int, nargs="+", default=every, help="default: 75 80 89 90")
    add("-o", "--output", type=Path, help="write the table as CSV")


def _run_gpu_report(options: argparse.Namespace) -> None:
    """Compile the Triton kernel for each architecture and report on its code. Needs no GPU."""
    require("gpu-report", "triton", "torch", "triton")
    shared.check_table_output(options.output)
    from ffd_lab import tables
    from ffd_lab.bench.gpu_report import report

    table = report(options.architectures)
    if options.output:
        tables.write(table, options.output)
    for _, rows in table.groupby(["shape", "preset"], sort=False):
        print(rows.set_index("architecture").T.to_string(), end="\n\n")


def _gpu_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    words = "a CSV file; the model's table goes beside"
    add("-o", "--output", type=Path, required=True, help=words)
    add("--minutes", type=float, default=7, help="for the kernel's cases; default: 7")
    add("--rehearse", action="store_true", help="with no GPU: run tiny cases in the interpreter")


def _run_gpu_check(options: argparse.Namespace) -> None:
    """On a GPU: check the Triton kernel, tune it and time it, alone and in a model."""
    require("gpu-check", "triton", "torch", "triton")
    shared.check_table_output(options.output)
    of_model = options.output.with_stem(f"{options.output.stem}-model")
    shared.check_table_output(of_model)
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
    _print_bench(pd.DataFrame(list(saving(gpu_check.run(seconds, log), options.output))))
    try:
        require("timing a whole model", "hf", "transformers")
    except MissingDependencyError as error:
        log(error)
        return
    from ffd_lab.bench import tokens

    if rows := list(saving(tokens.gpu_rows(log), of_model)):
        _print_table(pd.DataFrame(rows).loc[:, :"tokens"])


COMMANDS: dict[str, shared.Command] = {
    "doctor": (_run_doctor, None),
    "bench": (_run_bench, _bench_arguments),
    "bench-trace": (_run_bench_trace, _bench_trace_arguments),
    "bench-generate": (_run_bench_generate, _bench_generate_arguments),
    "cpu-check": (_run_cpu_check, _cpu_check_arguments),
    "gpu-report": (_run_gpu_report, _gpu_report_arguments),
    "gpu-check": (_run_gpu_check, _gpu_check_arguments),
}

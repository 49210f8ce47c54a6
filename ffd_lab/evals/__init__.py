"""Accuracy with FFD beside dense attention: make samples, `run` them, and read the `summary`."""

from ffd_lab._checks import require

require("ffd_lab.evals", "hf", "torch", "transformers", "wonderwords", "rouge")

from ffd_lab.evals.haystacks import HAYSTACK_TASKS, haystack  # noqa: E402
from ffd_lab.evals.long_bench import LONGBENCH_TASKS, longbench  # noqa: E402
from ffd_lab.evals.results import load  # noqa: E402
from ffd_lab.evals.ruler_suite import RULER_TASKS, needle_grid, ruler, ruler_files  # noqa: E402
from ffd_lab.evals.runner import run  # noqa: E402
from ffd_lab.evals.samples import Sample, fidelity  # noqa: E402
from ffd_lab.evals.summaries import summary  # noqa: E402

__all__ = [
    "HAYSTACK_TASKS",
    "LONGBENCH_TASKS",
    "RULER_TASKS",
    "Sample",
    "fidelity",
    "haystack",
    "load",
    "longbench",
    "needle_grid",
    "ruler",
    "ruler_files",
    "run",
    "summary",
]

"""Time FFD beside the fastest dense attention: one step, all layers of a trace, or a model."""

from ffd_lab._checks import require

require("the benchmark's dense baselines", "torch", "torch")

from ffd_lab.bench.speed import SHAPES, on_trace, run  # noqa: E402
from ffd_lab.bench.tokens import generation  # noqa: E402

__all__ = ["SHAPES", "generation", "on_trace", "run"]

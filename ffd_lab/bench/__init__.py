"""Time FFD beside the fastest dense attention. docs/performance.md explains the method."""

from ffd_lab._checks import require

require("the benchmark's dense baselines", "torch", "torch")

from ffd_lab.bench.layers import on_trace  # noqa: E402
from ffd_lab.bench.speed import SHAPES, run  # noqa: E402
from ffd_lab.bench.tokens import generation  # noqa: E402

__all__ = ["SHAPES", "generation", "on_trace", "run"]

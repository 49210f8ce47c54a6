"""Live explorers for Jupyter. Make one the last line of a cell. See docs/traces.md."""

from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.generation import explore_generation
from ffd_lab.widgets.lessons import explore_kernel, explore_quantization, explore_roofline
from ffd_lab.widgets.linked import BlockExplorer, explore, explore_heads
from ffd_lab.widgets.sweep import explore_sweep

__all__ = [
    "BlockExplorer",
    "Explorer",
    "explore",
    "explore_generation",
    "explore_heads",
    "explore_kernel",
    "explore_quantization",
    "explore_roofline",
    "explore_sweep",
]

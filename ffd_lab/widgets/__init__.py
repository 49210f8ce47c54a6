"""Live explorers for Jupyter. Make one the last line of a cell."""

from ffd_lab.widgets.blocks import BlockExplorer, explore

__all__ = ["BlockExplorer", "explore"]

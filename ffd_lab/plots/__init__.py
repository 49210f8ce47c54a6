"""Pictures. Each function draws on the `Axes` that it is given, and changes no global setting."""

from ffd_lab.plots.attention import attention_weights, block_scores
from ffd_lab.plots.speed import roofline, speedup

__all__ = ["attention_weights", "block_scores", "roofline", "speedup"]

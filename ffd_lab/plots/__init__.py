"""Pictures. Each function draws on the `Axes` that it is given, and changes no global setting."""

from ffd_lab.plots.attention import attention_weights, block_scores

__all__ = ["attention_weights", "block_scores"]

"""Pictures. Each function draws on the `Axes` that it is given, and changes no global setting."""

from ffd_lab.plots.accuracy import needle_grid, task_scores, token_probabilities
from ffd_lab.plots.attention import attention_weights, block_scores, selection_cuts
from ffd_lab.plots.kernel import memory_map, split_scores
from ffd_lab.plots.lines import curves, fronts
from ffd_lab.plots.quantization import channel_levels, scan_against_exact, scan_error
from ffd_lab.plots.rules import ablations, head_map, kept_mask, pseudo_max_gap
from ffd_lab.plots.speed import predicted_speedup, roofline, speedup, speedup_by_kept
from ffd_lab.plots.style import method_style

__all__ = [
    "ablations",
    "attention_weights",
    "block_scores",
    "channel_levels",
    "curves",
    "fronts",
    "head_map",
    "kept_mask",
    "memory_map",
    "method_style",
    "needle_grid",
    "predicted_speedup",
    "pseudo_max_gap",
    "roofline",
    "scan_against_exact",
    "scan_error",
    "selection_cuts",
    "speedup",
    "speedup_by_kept",
    "split_scores",
    "task_scores",
    "token_probabilities",
]

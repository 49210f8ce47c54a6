"""Each analysis of the FFD paper (arXiv 2609.00097) as one call. See docs/paper.md.

All take any trace, by default the bundled one. The authors' setting here is `released`, which is
what their evaluation scripts run.
"""

from ffd_lab.figures.paper.findings import findings
from ffd_lab.figures.paper.pictures import (
    figure_1,
    figure_5,
    figure_6,
    figure_7,
    figure_8,
    theorem_b2,
)
from ffd_lab.figures.paper.tables import ablation, table_3, table_4, table_5, table_6

__all__ = [
    "ablation",
    "figure_1",
    "figure_5",
    "figure_6",
    "figure_7",
    "figure_8",
    "findings",
    "table_3",
    "table_4",
    "table_5",
    "table_6",
    "theorem_b2",
]

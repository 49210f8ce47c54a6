"""Compare rules on traces, and find δ for a model. See docs/measuring.md.

run.py leads through a sweep. To read its table, rows.py brings that into one form, points.py gives
means and intervals, and fronts.py compares rules.
"""

from ffd_lab.methods import grid as grid  # released programs may import it from here
from ffd_lab.sweeps.calibration import calibrate, fit
from ffd_lab.sweeps.fronts import best, error_at, pareto, traffic_at
from ffd_lab.sweeps.points import summary
from ffd_lab.sweeps.run import sweep

__all__ = ["best", "calibrate", "error_at", "fit", "pareto", "summary", "sweep", "traffic_at"]

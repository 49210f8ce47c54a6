"""Selection rules behind one interface: FFD, its peers, oracles, and yours. See docs/rules.md.

Read base.py, and then peers.py for examples. Hooks that begin with `_` are how the package asks a
rule about itself: outside this folder, nothing tests what class a rule has.
"""

from ffd_lab import _legacy
from ffd_lab.methods.base import Attended, Method, Scan
from ffd_lab.methods.blocks import block_max, mass_above, top, weights_of
from ffd_lab.methods.calibrated import Calibration
from ffd_lab.methods.ffd import FFD
from ffd_lab.methods.head import Head
from ffd_lab.methods.indexed import MeanQueries
from ffd_lab.methods.recorded import head_of
from ffd_lab.methods.registry import combine, get, names, register
from ffd_lab.methods.running import Outcome, apply

_legacy.alias_moved_modules()

__all__ = [
    "FFD",
    "Attended",
    "Calibration",
    "Head",
    "MeanQueries",
    "Method",
    "Outcome",
    "Scan",
    "apply",
    "block_max",
    "combine",
    "get",
    "head_of",
    "mass_above",
    "names",
    "register",
    "top",
    "weights_of",
]

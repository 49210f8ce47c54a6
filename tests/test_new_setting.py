"""A copy of the package in which `Config` has gained a field, as a later release's may."""

import shutil

import pytest
from support import ROOT, python

import ffd_lab as ffd

SCRIPT = """
import shutil, sys, warnings
from pathlib import Path
import pytest
import ffd_lab as ffd
from ffd_lab.kernels.backends import missing_setting
from ffd_lab.methods import Calibration

data, folder = map(Path, sys.argv[1:])
warnings.simplefilter("error")
found = Calibration.load(data / "calibration_v1.json")
assert found.info["held_out"] == {"error": 0.06}  # so its checksum still fits
found.save(folder / "same.json")
assert (folder / "same.json").read_text() == (data / "calibration_v1.json").read_text()
Calibration(config=ffd.Config.lean(spare_bits=8), delta={0: [1]}).save(folder / "new.json")
assert Calibration.load(folder / "new.json").config.spare_bits == 8

trace = data / "trace_v1_history.safetensors"
shutil.copy(data / "sweep_v2.csv.partial", folder / "a.csv.partial")
with pytest.raises(ValueError, match="other methods or settings"):
    ffd.sweep(trace, ["h2o:0.5", "lean:1,spare_bits=8"], output=folder / "a.csv")
ffd.sweep(trace, ["h2o:0.5", "lean:1"], output=folder / "a.csv")

for backend in ("cpu", "triton"):
    assert missing_setting(backend, ffd.Config.lean()) is None
    with pytest.raises(ValueError, match="does not support spare_bits=8"):
        ffd.KVCache(ffd.Config.lean(spare_bits=8), backend)
"""


def test_it_spoils_no_stored_file_and_no_kernel_ignores_it(tmp_path):
    ignore = shutil.ignore_patterns("data", "__pycache__", "_*s")
    package = shutil.copytree(ffd.__path__[0], tmp_path / "ffd_lab", ignore=ignore)
    config, field = package / "config.py", "    residual: Literal["
    changed = config.read_text("utf-8").replace(field, "    spare_bits: int = 16\n" + field)
    config.write_text(changed, "utf-8")
    (tmp_path / "script.py").write_text(SCRIPT)
    python(tmp_path / "script.py", ROOT / "tests/data", tmp_path)
    with pytest.raises(ValueError, match="unknown entry 'spare_bits'"):
        ffd.methods.Calibration.load(tmp_path / "new.json")

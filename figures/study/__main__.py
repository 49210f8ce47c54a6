"""Remake the tables of real models: `python figures/study FOLDER`.

Prefills, traces and unfinished work go into FOLDER, and the same command goes on from them.
"""

import argparse
from importlib import import_module
from pathlib import Path

from cases import MODELS

STAGES = ("forms", "errors", "fidelity", "tasks", "calibration", "paper")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
for model in options.models:
    for stage in options.stages:
        import_module(stage).run(model, options.folder.resolve())

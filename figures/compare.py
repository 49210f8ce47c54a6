"""Compare rules on the traces of record.py: `python figures/compare.py FOLDER`.

It writes its tables into data/, and its unfinished work in FOLDER, so that it can resume.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

import ffd_lab as ffd
from ffd_lab.methods import FFD, mass_above, top, weights_of

HERE = Path(__file__).parent / "data"
ENDS = "sink_tokens=16,recent_tokens=128"
# Each peer as published, then the forms that might serve it better.
PEERS = [
    "streaming",
    *("h2o", "h2o,recent=0.25", "h2o,recent=0.75", "h2o,recent=0.9"),
    *("quest", "quest-ends", "quest-ends,block_size=8", "quest-ends,block_size=32"),
    *("sparq", "sparq-tuned", "sparq-tuned,channels=0.25", "sparq-tuned,channels=0.0625"),
    *("sparq-tuned,mean_value=false", "sparq-tuned,recent=0.1", "sparq-tuned,channels=0.03125"),
    *("twilight", *(f"twilight,candidates={share},{ENDS}" for share in (0.06, 0.12, 0.2, 0.35, 1))),
    *("blasst", "blasst,block_size=1"),
    *("oracle-top-k", "oracle-top-p", "oracle-top-delta"),
]
CHANGES = {
    "paper": ["bits=1", "bits=4", "residual=none", "block_size=16", "pseudo_max=true"],
    "centered": [
        *("bits=1", "bits=4", "residual=none", "residual=fp8", "compensate=true"),
        *("block_size=1", "block_size=4", "block_size=128"),
        *("pseudo_max=scan", "pseudo_max=recent", "pseudo_max=true"),
    ],
    "lean": ["bits=1", "compensate=false", "pseudo_max=refined"],
}


@dataclass
class ScanTopK(FFD):
    budget: float = 0.1
    name, shared_scan = "centered-top-k", True

    def choose(self, head, scan):
        return top(weights_of(scan.scores).sum(axis=0), self.budget)


@dataclass
class ScanTopP(FFD):
    p: float = 0.95
    name, shared_scan = "centered-top-p", True

    def choose(self, head, scan):
        return mass_above(scan.scores) < self.p


def compare(folder):
    tune, test = (
        {kind: folder / f"{use}-{kind}.safetensors" for kind in ("prose", "code", "needle")}
        for use in ("tune", "test")
    )

    def swept(name, methods, traces=test, **options):
        return ffd.sweep(traces, methods, output=folder / f"{name}.csv", **options)

    def keep(name, table):
        figures = list(table.loc[:, "kept":"error_max"])
        ffd.tables.write(table.round(dict.fromkeys(figures, 5)), HERE / f"{name}.csv")

    calibrated = []
    for preset in ("centered", "lean"):
        if not (path := folder / f"smollm2_{preset}.json").exists():
            config = ffd.Config.preset(preset)
            ffd.sweeps.fit(tune, config=config, error=0.05, held_out=test).save(path)
        shutil.copy(path, HERE)
        calibrated.append(path)
    ours = ["released", "paper", "centered", "lean", "lean,bits=1", "narrow", *calibrated]
    table = swept("comparison", ours + PEERS, shift=[-4, -3, -2, -1, 0, 1, 2, 3])
    keep("comparison_8k", ffd.sweeps.summary(table, by="trace"))

    changed = [f"{preset},{change}" for preset, each in CHANGES.items() for change in each]
    table = swept("ablations", [*CHANGES, *changed, ScanTopK, ScanTopP])
    keep("ablations_8k", ffd.sweeps.summary(table))

    compensated = ["centered:5,compensate=true", "lean:5"]
    table = swept("heads", ["released:5", "centered:5", *compensated], by=["head", "step"])
    plain = table.query("method != 'lean' and variant == 'default'")
    keep("heads_8k", ffd.sweeps.summary(plain, by=["layer", "head"]))
    rows = [
        (*names, len(part), part.mass.corr(part.mass_estimate), 1 - part.mass.mean())
        for names, part in table.dropna(subset="mass_estimate").groupby(["method", "trace"])
    ]
    columns = ["method", "trace", "samples", "correlation", "mean_skipped_mass"]
    ffd.tables.write(pd.DataFrame(rows, columns=columns).round(4), HERE / "skipped_mass_8k.csv")


if __name__ == "__main__":
    compare(Path(sys.argv[1]))

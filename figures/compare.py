"""Compare rules on the traces of record.py: `python figures/compare.py FOLDER`.

It writes its tables into data/, and its unfinished work in FOLDER, so that it can resume.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import ffd_lab as ffd
from ffd_lab.methods import Method, mass_above, top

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
CENTERED = ffd.methods.get("centered")


class OnTheScan(Method):
    """`centered` with another rule in the place of top-δ."""

    gqa = "as for the oracles"

    def scan(self, head):
        return CENTERED.scan(head)

    def select(self, head, scan):
        return self.choose(scan.scores) | CENTERED.replace(delta=0).select(head, scan)

    def nbytes(self, head, scan, kept):
        return CENTERED.nbytes(head, scan, kept)

    def attend(self, head, scan, kept):
        return CENTERED.attend(head, scan, kept)


@dataclass
class ScanTopK(OnTheScan):
    budget: float = 0.1
    name = "centered-top-k"

    def choose(self, scores):
        weights = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        return top(weights.sum(axis=0), self.budget)


@dataclass
class ScanTopP(OnTheScan):
    p: float = 0.95
    name = "centered-top-p"

    def choose(self, scores):
        return (mass_above(scores) < self.p).any(axis=0)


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
        if not (path := HERE / f"smollm2_{preset}.json").exists():
            ffd.sweeps.fit(tune, config=ffd.Config.preset(preset), error=0.05, held_out=test).save(
                path
            )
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

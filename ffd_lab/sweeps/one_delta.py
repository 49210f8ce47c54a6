"""A calibration against one δ for all heads, which is what it has to beat."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ffd_lab.methods import Calibration
from ffd_lab.sweeps.points import summary
from ffd_lab.sweeps.runner import sweep
from ffd_lab.traces import Trace

_STEPS = 128  # a page, so that the tail takes every length


def compare(model: Any, tokenizer: Any, ids: list[int], found: Calibration) -> dict[str, float]:
    """The "kl" from dense decoding over a text's end, and the "kl_of_one_delta" at that traffic."""
    from ffd_lab import evals

    usual = float(np.median(np.concatenate(list(found.delta.values()))))
    deltas = sorted({max(0.0, usual + x) for x in (-1.5, -0.5, 0.5, 1.5)})
    rules = {"calibrated": found} | {str(x): replace(found.config, delta=x) for x in deltas}
    sample = evals.Sample("held-out", 0, ids[:-_STEPS], continuation=ids[-_STEPS:])
    rows = evals.run(model, tokenizer, [sample], rules, progress=False)
    traffic, kl = np.log(rows[["traffic", "kl"]].to_numpy(float)[1:].clip(min=1e-12)).T
    at_equal_traffic = np.interp(traffic[0], traffic[1:], kl[1:])
    return {"kl": math.exp(kl[0]), "kl_of_one_delta": math.exp(at_equal_traffic)}


def in_place_of(found: Calibration, trace: Trace, **options: Any) -> Calibration:
    """The one δ that just meets the calibration's target on a trace, to a twentieth of a nat."""
    ((name, goal),) = found.info["target"].items()
    delta = 15.0
    for step, count in ((1, 15), (0.05, 19)):
        values = np.unique((delta + step * np.arange(-count, count + 1)).clip(min=0).round(2))
        rows = summary(sweep(trace, found.config, delta=values, **options))
        if len(good := rows.value[rows[name] <= goal]):
            delta = good.min() if name == "error" else good.max()
    same = {layer: [float(delta)] * len(each) for layer, each in found.delta.items()}
    return replace(
        found, delta=same, info={**found.info, "heads": "one δ for all, which did better"}
    )

"""Time what a user waits for, in explorers and sweeps: `python figures/latency.py`."""

import gc
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import ffd_lab as ffd
from ffd_lab.bench.machine import processor_name

STOPS = [*range(0, 30), *range(30, 0, -1)]  # a drag to δ = 15 and back, by halves


def seconds(action, *arguments, **options):
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def resident_mb():
    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def drag(explorer, updates):
    """From a new value of δ to the new picture and text, without the browser's share."""
    times = [seconds(setattr, explorer.delta, "value", STOPS[i % 60] / 2) for i in range(updates)]
    assert not explorer._message.value
    return 1e3 * np.array(times)


def rows():
    example = ffd.traces.example()
    for preset in ("centered", "lean"):
        runs = [
            [
                seconds(ffd.sweep, example, preset, delta=x, progress=False)
                for x in ([5], np.linspace(0, 12, 50))
            ]
            for _ in range(5)
        ]
        one, fifty = np.median(runs, axis=0)
        yield f"sweep of 50 δ, {preset}", "bundled", "seconds", fifty
        yield f"sweep of 50 δ, {preset}", "bundled", "over a sweep of one", fifty / one
    for name, trace in {
        "bundled": example,
        "128K synthetic": ffd.traces.synthetic(1 << 17),
    }.items():
        for maker in (ffd.widgets.explore, ffd.widgets.explore_heads, ffd.widgets.explore_kernel):
            for preset in ("centered", "lean"):
                start, what = time.perf_counter(), f"{maker.__name__}, {preset}"
                explorer = maker(trace, preset=preset)
                yield what, name, "seconds to open", time.perf_counter() - start
                yield what, name, "ms a δ, 95th percentile", np.percentile(drag(explorer, 120), 95)
                explorer.close()
    drag(explorer := ffd.widgets.explore(example), 100)
    before = resident_mb()
    drag(explorer, 1000)
    yield "explore, centered", "bundled", "MB more after 1,000 updates", resident_mb() - before


if __name__ == "__main__":
    table = pd.DataFrame(rows(), columns=["what", "trace", "measure", "figure"]).round(2)
    print(table.to_string(index=False))
    ffd.tables.write(
        table.assign(hardware=processor_name()), Path(__file__).parent / "data/latency.csv"
    )

"""Draw the manual's pictures from the tables in this folder: `python figures/draw.py`."""

from pathlib import Path

from matplotlib.figure import Figure

import ffd_lab as ffd

FOLDER = Path(__file__).parent

table = ffd.tables.read(FOLDER / "bench_cpu.csv")
figure = Figure(figsize=(10, 4), layout="constrained")
left, right = figure.subplots(1, 2)
ffd.plots.speedup(left, table.query("shape == 'llama-8b' and batch == 1"), call_us=30)
ffd.plots.roofline(right, table, call_us=30)
figure.savefig(FOLDER / "roofline.png", dpi=120)

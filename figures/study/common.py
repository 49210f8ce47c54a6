"""The study's tables in figures/data. Each holds all models, and a stage replaces its rows."""

from pathlib import Path

import pandas as pd

import ffd_lab as ffd

DATA = Path(__file__).parent.parent / "data"


def keep(name, model, table):
    table = table.assign(model=model).round(6)
    # The digest of the mean queries differs from machine to machine.
    table = table.replace(r"MeanQueries-\w+", "tune", regex=True)
    path = DATA / f"{name}.csv"
    if path.exists():
        old, keys = ffd.tables.read(path), [x for x in ("model", "length") if x in table]
        redone = old[keys].isin({key: table[key].unique() for key in keys}).all(axis=1)
        table = pd.concat([old[~redone], table], ignore_index=True)
    ffd.tables.write(table, path)


def kept(name, model):
    return ffd.tables.read(DATA / f"{name}.csv").query("model == @model")

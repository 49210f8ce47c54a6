"""The study's tables in figures/data. Each holds all models, and a stage replaces those of one."""

from pathlib import Path

import pandas as pd

import ffd_lab as ffd

DATA = Path(__file__).parent.parent / "data"


def keep(name, model, table):
    table = table.assign(model=model).round(6)
    # The digest of the mean queries differs from machine to machine.
    table = table.replace(r"MeanQueries-\w+", "tune", regex=True)
    path = DATA / f"{name}.csv"
    others = [ffd.tables.read(path).query("model != @model")] if path.exists() else []
    ffd.tables.write(pd.concat([*others, table], ignore_index=True), path)


def kept(name, model):
    return ffd.tables.read(DATA / f"{name}.csv").query("model == @model")

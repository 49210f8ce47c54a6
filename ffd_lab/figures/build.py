"""Draw all of the project's figures and tables from its data."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ffd_lab import sweeps, tables
from ffd_lab._checks import check_choice
from ffd_lab._files import PathLike, write_text
from ffd_lab.figures import comparisons, gallery, study
from ffd_lab.figures.styles import STYLES
from ffd_lab.plots.attention import block_table
from ffd_lab.plots.style import in_order

FIGURES: tuple[Callable[..., Any], ...] = (
    gallery.method,
    gallery.block_scores,
    gallery.scan_scores,
    gallery.kept_by_head,
    gallery.pseudo_max_gap,
    comparisons.error_traffic,
    study.long_error,
    study.long_kl,
    study.long_tasks,
    gallery.ablations,
    gallery.needles,
    gallery.ruler,
    gallery.speed,
    gallery.roofline,
)


def build(
    folder: PathLike, *, style: str = "icml", formats: Sequence[str] = ("pdf", "png")
) -> Iterator[Path]:
    """Write each file into `folder`, and give its path. A second run writes the same bytes."""
    check_choice("style", style, list(STYLES))
    formats = [check_choice("format", kind, ("pdf", "png", "svg")) for kind in formats]
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for draw in FIGURES:
        for kind in formats:  # each from scratch: a layout settles a little further at each save
            draw(style=style).savefig(path := folder / f"{draw.__name__}.{kind}")
            yield path
    for name, table in _from_the_trace().items():
        tables.write(table.round(4), path := folder / f"{name}.csv")
        yield path
    found = {"comparison": _comparison(), "ruler": (_ruler(), {}), **study.tables()}
    for name, (table, options) in found.items():
        for kind, export in (("md", tables.to_markdown), ("tex", tables.to_latex)):
            write_text(path := folder / f"{name}.{kind}", export(table, **options))
            yield path


def _comparison() -> tuple[pd.DataFrame, dict[str, Any]]:
    """Traffic at three errors for each rule, and the table's options."""
    found = sweeps.traffic_at(gallery.results("comparison_8k"), interval=True)
    found = found.loc[in_order(found.index)]
    caption = (
        "Traffic at equal output error, for each rule in its best form. SmolLM2-135M at 8K "
        f"tokens, with 95% intervals over {found.pop('resampled').iloc[0]}."
    )
    return found, {"plus_minus": True, "headers": True, "caption": caption}


def _ruler() -> pd.DataFrame:
    summary = gallery.results("ruler_4k")
    scores = summary.pivot_table("score", "task", "setting", sort=False)
    return scores.rename_axis(columns=None).reset_index()


def _from_the_trace() -> dict[str, pd.DataFrame]:
    """The numbers in the figures that are drawn from the bundled trace."""
    paper, centered, head = gallery.example_step("paper"), gallery.example_step(), gallery.HEAD
    sealed = np.arange(paper.scan_scores.shape[-1])
    scores = {"token": sealed, "exact": paper.exact_scores[0, head, sealed]}
    scores |= {"paper": paper.scan_scores[0, head], "centered": centered.scan_scores[0, head]}
    return {"block_scores": block_table(centered, head), "scan_scores": pd.DataFrame(scores)}

"""Tables and figures as they go into a paper with two columns."""

import math
import re
import shutil
import subprocess

import pandas as pd
import pytest
from support import ROOT

import ffd_lab as ffd
from ffd_lab.tables import to_latex, to_markdown

PLAIN = pd.DataFrame({"rule": ["$a_1$"], "kl": [0.5]})
ICML = r"""\documentclass[twocolumn]{article}
\usepackage[textwidth=6.75in,textheight=9in,columnsep=0.25in]{geometry}
\usepackage{booktabs,graphicx}
\begin{document}
%s
\end{document}
"""


def traffics(**options):
    return ffd.sweeps.traffic_at(ffd.figures.results("comparison_8k"), [0.1, 0.2], **options)


def test_mathematics_only_where_it_is_asked_for():
    options = {"caption": r"At $\delta_1 = 5$, 10% of \$2", "headers": {"kl": "$D_{KL}$ & co"}}
    text = to_latex(PLAIN, math=True, **options)
    assert r"\caption{At $\delta_1 = 5$, 10\% of \$2}" in text
    assert r"$D_{KL}$ \& co" in text
    assert r"\$a\_1\$" in text
    assert not re.search(r"(?<!\\)\$", to_latex(PLAIN, **options))
    assert r"At $\delta_1 = 5$, 10% of \$2" in to_markdown(PLAIN, math=True, **options)
    with pytest.raises(ValueError, match="not closed"):
        to_latex(PLAIN, caption="$5", math=True)


def test_a_wide_table_with_its_caption_below():
    lines = to_latex(PLAIN, caption="C", label="t", width="page", caption_below=True).splitlines()
    assert lines[0] == r"\begin{table*}"
    assert lines[-3:] == [r"\caption{C}", r"\label{t}", r"\end{table*}"]


@pytest.mark.filterwarnings("ignore:the grid")
def test_a_table_of_levels_says_what_its_cells_are():
    assert "{2}{c}{Traffic (share of dense) at output error}" in to_latex(traffics())
    assert "Traffic less that of lean" in to_markdown(traffics(against="lean"), headers=True)
    assert "multicolumn" not in to_latex(traffics().assign(note="x"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the grid")
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_our_tables_and_figures_fit_a_paper(tmp_path):
    folder = ROOT / "figures"
    parts = [path.read_text("utf-8") for path in sorted(folder.glob("*.tex"))]
    options = {"caption": r"$\delta$ ≤ 5%", "math": True, "width": "page"}
    parts.append(to_latex(traffics(interval=True), **options))
    for path in sorted(folder.glob("*.pdf")):
        shutil.copy(path, tmp_path)
        points = float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", path.read_bytes())[1])
        kind = {234: "figure", 486: "figure*"}[points]
        parts.append(rf"\begin{{{kind}}}[p]\includegraphics{{{path.name}}}\end{{{kind}}}")
    assert len(parts) > 12
    (tmp_path / "paper.tex").write_text(ICML % "\n".join(["Text.", *parts]), "utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="latin-1").stdout
    assert "Output written" in log, log[-2000:]
    assert not re.findall("Overfull.*|Float too large.*", log)


def test_signs_as_they_are_typed_work_in_mathematics_too():
    text = to_latex(PLAIN, caption=r"$δ≤5%$ or $7\%$", math=True)
    assert r"\caption{$\delta \le 5\%$ or $7\%$}" in text


def test_negative_numbers_get_a_minus_sign_and_text_keeps_its_hyphen():
    columns = {"top-1": [-0.5, -math.inf], -2: [-3, 4], "mixed": [-1.5, "-x"], "zero": [-1e-9, 0.5]}
    table = pd.DataFrame(columns)
    lines = to_latex(table, digits=1).splitlines()
    assert lines[2] == r"top-1 & $-$2 & mixed & zero \\"
    assert lines[4:6] == [r"$-$0.5 & $-$3 & $-$1.5 & 0.0 \\", r"$-$$\infty$ & 4 & -x & 0.5 \\"]
    assert "| -0.5 | -3 | -1.5 | 0.0 |" in to_markdown(table, digits=1)


def test_the_worst_of_a_figure_is_never_bold():
    def bold(table, best):
        return re.findall(r"\*\*(.*?)\*\*", to_markdown(table, digits=2, best=best))

    names = ["kl", "traffic", "top1", "score_difference", "speedup", "mine"]
    table = pd.DataFrame([[0.1, 0.2, 0.3, 0.4, 0.5, 0.6], [1.1, 1.2, 1.3, 1.4, 1.5, 1.6]])
    table.columns = names
    assert bold(table, "min") == ["0.10", "0.20", "0.60"]
    assert bold(table, "max") == ["1.30", "1.40", "1.50", "1.60"]
    assert bold(table, {"kl": "min", "top1": "max"}) == ["0.10", "1.30"]
    rows = pd.DataFrame({"method": ["a", "b"], "traffic": 0.1, "score": [0.7, 0.9], "kept": 1})
    rows = rows.assign(variant="default", value=1, samples=1, failure=None)
    scores = ffd.sweeps.error_at(rows, 0.1, error="score")
    assert (bold(scores, "min"), bold(scores, "max")) == ([], ["0.90"])

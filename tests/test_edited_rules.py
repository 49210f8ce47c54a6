"""An edited rule never gets an old table, and an unedited one is never refused."""

import re
import shutil

import numpy as np
import pytest
from released_rules import DATA, OwnChoice, every_rule
from released_rules import TRACE as RELEASED_TRACE
from support import small_trace
from test_sweeps import assert_same

import ffd_lab as ffd
from ffd_lab.sweeps import measure

TRACE = small_trace(layers=3)
RULE = """
import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
import numpy as np, pandas as pd
from ffd_lab.methods import Method, Scan, top
@dataclass
class Mine(Method):
    budget: float = 0.1
    def scan(self, head):
        channels = channels_of(head)
        return Scan(head.q[:, channels] @ head.k[:, channels].T, nbytes=head.k.size)
    def select(self, head, scan):
        return top(scan.scores.max(axis=0), self.budget)
"""
# Each changes the channels when N goes from 2 to 8.
EDITS = {
    "keyword-only default": "def channels_of(head, *, n=N): return slice(n)",
    "namespace": "C = SimpleNamespace(n=N)\ndef channels_of(head): return slice(C.n)",
    "arguments": "C = Namespace(n=N)\ndef channels_of(head): return slice(C.n)",
    "range": "C = range(N)\ndef channels_of(head): return list(C)",
    "series": "C = pd.Series(range(N))\ndef channels_of(head): return C.values",
    "dtype": "C = np.dtype('iN')\ndef channels_of(head): return slice(C.itemsize)",
    "first layer only": "def channels_of(head): return slice(N if head.layer == 0 else 4)",
    "middle layer only": "C = range(N)\nchannels_of = lambda h: list(C) if h.layer == 1 else [0]",
    "a file that it reads": "def channels_of(head): return slice(int(Path('n').read_text()))",
}


def rule(source):
    exec(RULE + source, scope := {"__name__": "__main__"})
    return scope["Mine"]()


def interrupt(monkeypatch, rules, path, units):
    """Leave a journal with so many units."""
    run, calls = measure.run, iter(range(units))
    with monkeypatch.context() as patch:
        patch.setattr(measure, "run", lambda task: run(task) if next(calls, -1) >= 0 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ffd.sweep(TRACE, rules, output=path)


@pytest.fixture
def measured(monkeypatch):
    """The names and layers of the units that are measured."""
    found, run = [], measure.run

    def noting(task):
        found.append((task.methods[0].name, *task.layers))
        return run(task)

    monkeypatch.setattr(measure, "run", noting)
    return found


@pytest.mark.parametrize("state", ["finished", "unfinished"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_refused_and_the_file_stays(tmp_path, monkeypatch, edit, state):
    # Each edit meets both a plain and a combined rule, and so does each state.
    is_combined = (state == "finished") == (list(EDITS).index(edit) % 2 == 0)

    def version(n):
        (tmp_path / "n").write_text(n)
        mine = rule(re.sub("(?<=[=(i])N", n, EDITS[edit]))
        return ffd.methods.combine(mine, kv_bits=8) if is_combined else mine

    monkeypatch.chdir(tmp_path)
    if state == "finished":
        ffd.sweep(TRACE, version("2"), output="a.csv")
    else:
        interrupt(monkeypatch, version("2"), "a.csv", units=2)
    before = {path: path.read_bytes() for path in tmp_path.glob("a.*")}
    with pytest.raises(ValueError, match=r"Mine\S* now gives other figures"):
        ffd.sweep(TRACE, version("8"), output="a.csv")
    assert {path: path.read_bytes() for path in tmp_path.glob("a.*")} == before
    assert_same(ffd.sweep(TRACE, version("2"), output="a.csv"), ffd.sweep(TRACE, version("2")))


def test_a_figure_that_an_edit_adds_is_not_left_empty(tmp_path):
    source = "def channels_of(head): return slice(4)\n"
    ffd.sweep(TRACE, rule(source), output=tmp_path / "a.csv")
    with pytest.raises(ValueError, match="other figures"):
        ffd.sweep(
            TRACE, rule(source + "Mine.stored_bytes = lambda *_: 1"), output=tmp_path / "a.csv"
        )


def test_unrelated_variables_cost_one_unit_and_built_in_rules_none(tmp_path, measured):
    source = "def channels_of(head): return slice(4 + head.layer)\n"
    first = ffd.sweep(TRACE, [rule(source), "quest:0.1"], output=tmp_path / "a.csv")
    measured.clear()
    again = rule("# A comment\n" + source + "k, layer, q = np.ones(3), 18, 0")
    assert_same(ffd.sweep(TRACE, [again, "quest:0.1"], output=tmp_path / "a.csv"), first)
    assert measured == [("Mine", 2)]


def test_a_change_that_alters_nothing_is_checked_once_and_goes_on(tmp_path, monkeypatch, measured):
    path = tmp_path / "a.csv"
    tidied = rule("def channels_of(h):\n    count = 4\n    return slice(0, count)")
    interrupt(monkeypatch, rule("def channels_of(head): return slice(4)"), path, units=2)
    measured.clear()
    interrupt(monkeypatch, tidied, path, units=2)
    table = ffd.sweep(TRACE, tidied, output=path)
    assert [layer for _, layer in measured] == [0, 1, 1, 2]
    assert_same(table, ffd.sweep(TRACE, tidied))


def test_a_rule_that_draws_at_random_goes_by_its_code(tmp_path):
    source = "def channels_of(head): return np.random.default_rng().permutation(16)[:%d]"
    first = ffd.sweep(TRACE, rule(source % 4), output=tmp_path / "a.csv")
    assert_same(ffd.sweep(TRACE, rule(source % 4), output=tmp_path / "a.csv"), first)
    with pytest.raises(ValueError, match="other figures"):
        ffd.sweep(TRACE, rule(source % 5), output=tmp_path / "a.csv")


def test_a_table_that_was_sorted_anew_is_still_its_rules(tmp_path):
    path, mine = tmp_path / "a.csv", rule("def channels_of(head): return slice(4)")
    options = {"budget": [0.3, 0.1], "by": ["head", "step"], "output": path}
    table = ffd.sweep(TRACE, mine, **options)
    ffd.tables.write(table.sort_values("error", ignore_index=True), path)
    np.testing.assert_allclose(ffd.sweep(TRACE, mine, **options).error, sorted(table.error))


def test_a_released_table_of_users_rules_is_still_theirs(tmp_path, monkeypatch):
    path = shutil.copy(DATA / "sweep_c6fef62.csv", tmp_path)
    assert set(ffd.sweep(RELEASED_TRACE, every_rule(), output=path).ffd_lab) == {"0.1.0"}
    monkeypatch.setattr(OwnChoice, "config", ffd.Config.lean())
    with pytest.raises(ValueError, match="OwnChoice now gives other figures"):
        ffd.sweep(RELEASED_TRACE, every_rule(), output=path)

"""Scores on 100 questions about one haystack, against traffic, at 16K tokens and more."""

import pandas as pd
from cases import cases
from common import keep
from fidelity import evaluated
from forms import best, rule_of

OURS = ("released:5", "released:7", "lean:4", "lean:6", "fast:6", "fast:7.5", "fast:9")
PEERS = {"pqcache": (0.02, 0.08), "quest": (0.04, 0.16)}  # the strongest, and the paper's rival


def run(model, folder):
    tables = []
    for case in (x for x in cases(model) if x.is_haystack and x.tokens >= 16384):
        rules = [
            rule_of(best(model)[peer], model, folder).replace(budget=budget)
            for peer, budgets in PEERS.items()
            for budget in budgets
        ]
        rows = evaluated(case, case.questions(), [*OURS, *rules], "tasks", folder)
        tables.append(rows.assign(length=case.tokens)[COLUMNS])
    if tables:
        keep("study_tasks", model, pd.concat(tables))


COLUMNS = ["length", "task", "sample", "setting", "method", "variant", "knob", "value", "score"]
COLUMNS += ["kept", "traffic", "tail_traffic", "usual_tail_traffic", "counting"]

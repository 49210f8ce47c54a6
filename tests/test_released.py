"""Every released name, argument and flag is still there, and can be used as it was."""

import json
import pickle
import re
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import surface
from released_rules import DATA, TRACE, as_released, every_rule, fitted

import ffd_lab as ffd

every_release = pytest.mark.parametrize("commit", ["13b21ca", "c6fef62"])
NEEDS = {"bench": "torch", "evals": "transformers", "hf": "transformers"}
FORMAT_VERSIONS = {
    "trace_v{}.safetensors": 2,
    "prefill_v{}.safetensors": 1,
    "table_v{}.csv": 2,
    "sweep_v{}.csv.partial": 3,
    "calibration_v{}.json": 1,
    "results_v{}_text.jsonl": 2,
    "tuning_v{}.json": 2,
}


def released(commit, part):
    return json.loads((DATA / f"surface_{commit}.json").read_text("utf-8")).get(part, {})


def breaks(old, new):
    """The released arguments that are lost, changed or moved, and new ones that are required."""
    lost = [x for x in old if x not in new]
    moved = [x for i, x in enumerate(old) if " POSITIONAL" in x and new[i : i + 1] != [x]]
    demanded = [x for x in new if x not in old and x.endswith(surface.REQUIRED) and "VAR_" not in x]
    return lost + moved + demanded


def check_kept(old, new):
    for name, arguments in old.items():
        assert name in new
        assert arguments is None or not breaks(arguments, new[name]), name


@every_release
@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_arguments(commit, module):
    if module in NEEDS and not find_spec(NEEDS[module]):
        pytest.skip(f"needs {NEEDS[module]}")
    check_kept(released(commit, f"ffd.{module}".rstrip(".")), surface.names(module))


def test_what_traces_explanations_and_explorers_offer():
    check_kept(released("c6fef62", "returned"), surface.returned())


@every_release
def test_flags(commit):
    now, old = surface.flags(), released(commit, "ffd-lab")
    for flag, (count, required, choices) in old.items():
        assert now[flag][:2] == [count, required], flag
        assert now[flag][2] is None or set(choices) <= set(now[flag][2]), flag
    commands = {flag.removesuffix("--help") for flag in old if flag.endswith("--help")}
    added = [flag for flag in now if flag not in old and now[flag][1]]
    assert not [flag for flag in added if re.split(r"(?<= )(-|argument)", flag)[0] in commands]


@every_release
def test_rules_and_their_settings(commit):
    for name, settings in released(commit, "rules").items():
        now = ffd.methods.get(name)
        assert now.knob == next(iter(settings))
        assert settings.items() <= now.settings().items()


def test_built_in_rules_and_users_rules_give_the_released_figures():
    old, new = ffd.tables.read(DATA / "sweep_c6fef62.csv"), ffd.sweep(TRACE, every_rule())
    new["variant"] = new.variant.replace("sample=False", "default")
    assert new[["method", "variant"]].values.tolist() == old[["method", "variant"]].values.tolist()
    for name in old.loc[:, "kept":"error_max"]:
        np.testing.assert_allclose(new[name], old[name], rtol=1e-7, atol=1e-12, err_msg=name)


def test_pickled_rules_still_load():
    rules, functions = pickle.loads((DATA / "rules_c6fef62.pickle").read_bytes())
    assert functions[0] is ffd.methods.apply
    head = ffd.methods.head_of(TRACE, 0)
    for old, new in zip(rules, [as_released(x.name) for x in rules[:-3]] + fitted(), strict=True):
        assert ffd.methods.apply(old, head).nbytes == ffd.methods.apply(new, head).nbytes


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="it was pickled for Python 3.11")
def test_an_exported_script_still_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec((DATA / "export_c6fef62.txt").read_text("utf-8"), scope := {})
    assert scope["explorer"].rule.budget == 0.2
    assert list(tmp_path.glob("*.pdf"))


@pytest.mark.filterwarnings("ignore:no line there holds")
@pytest.mark.parametrize("release", ["13b21ca", "c6fef62"])
def test_copied_notebooks_still_show_their_source(release):
    for call in (DATA / f"show_{release}.txt").read_text("utf-8").splitlines():
        assert len(eval(call, {"show": ffd.course.show}).splitlines()) > 1


def test_a_line_that_is_gone_shows_the_whole_function():
    with pytest.warns(UserWarning, match="no line there holds"):
        shown = ffd.course.show("reference/attention.py", "merge", "gone", "gone too")
    assert shown == ffd.course.show("reference/attention.py", "merge")


def test_a_file_of_each_format_version_is_kept():
    """The tests of each format read them."""
    for name, newest in FORMAT_VERSIONS.items():
        for version in range(1, newest + 1):
            assert (DATA / name.format(version)).stat().st_size


@pytest.mark.parametrize(
    "changed",
    [
        lambda a: 0,
        lambda a, b=2: 0,
        lambda a, *, b=1: 0,
        lambda c, a, b=1: 0,
        lambda a, b=1, *, c: 0,
    ],
)
def test_a_break_would_be_noticed(changed):
    old = surface.arguments(lambda a, b=1: 0)
    assert breaks(old, surface.arguments(changed))
    assert not breaks(old, surface.arguments(lambda a, b=1, c=2, *, d=3, **more: 0))

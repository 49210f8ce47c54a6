import os
import signal
import subprocess
import sys
import time
import tracemalloc
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cosine
from support import ROOT, python, small_trace

import ffd_lab as ffd
from ffd_lab import Config, sweep
from ffd_lab._legacy import METRICS_ADDED
from ffd_lab.cli import main
from ffd_lab.methods import Scan, top
from ffd_lab.methods.identity import identify
from ffd_lab.sweeps import measure, summary, traffic_at
from ffd_lab.sweeps.measure import FIGURES

TRACE, DATA = small_trace(), ROOT / "tests/data"


def assert_same(a, b):
    pd.testing.assert_frame_equal(*(x.astype(object).fillna(-1) for x in (a, b)), rtol=1e-9)


def test_each_figure_against_its_definition(example):
    config = Config.centered(4)
    rows = sweep(example, config, layers=[10], steps=[3], by=["head", "step"])
    step = example.explain(config, 10, 3)
    exact, tokens = step.exact_scores[0], step.weights.shape[-1]
    sealed = step.scan_scores.shape[-1]
    read = np.pad(step.attended[0].repeat(16, 1), ((0, 0), (0, tokens - sealed)), constant_values=1)
    used = np.hstack([step.refined_scores[0], exact[:, sealed:]])
    seen = np.hstack([step.scan_scores[0], exact[:, sealed:]])
    own = step.scan_block_scores[0] >= step.pseudo_max[0, :, None] - 4
    ends_of_text = np.isin(range(sealed // 16), [0, *range(sealed // 16 - 8, sealed // 16)])
    for h, row in rows.iterrows():
        blocks = pd.DataFrame({"exact": exact[h], "seen": seen[h]}).groupby(np.arange(tokens) // 16)
        best, strong = blocks.exact.idxmax(), blocks.exact.max() >= exact[h].max() - 5
        ends = 2 * 128 - read[h, :128].sum() - read[h, sealed - 128 : sealed].sum()
        traffic = sealed * ffd.reference.traffic(read[h, :sealed].mean(), config) + tokens - sealed
        expected = {
            "kept": read[h].mean(),
            "traffic": (traffic + ends / 4) / tokens,
            "mass": step.weights[0, h, read[h]].sum(),
            "recall": read[h, best[strong]].mean(),
            "error": step.error[0, h],
            "lse_error": abs(np.logaddexp.reduce(used[h, read[h]]) - np.logaddexp.reduce(exact[h])),
            "rank_correlation": blocks.max().corr("spearman").iloc[0, 1],
            "rank_correlation_16": blocks.max().corr("spearman").iloc[0, 1],
            "own_kept": (tokens - sealed + 16 * (own[h] | ends_of_text).sum()) / tokens,
            "output_cosine": 1 - cosine(step.output[0, h], step.dense_output[0, h]),
            "tail_traffic": (tokens - sealed) / tokens,
            "usual_tail_traffic": np.mean(range(128)) / tokens,
            "max_gap": step.true_max[0, h] - step.pseudo_max[0, h],
        }
        assert row[list(expected)].to_dict() == pytest.approx(expected)
        assert (row["head"], row.step, row.samples, row.model) == (h, 3, 1, example.info["model"])


def test_means_and_tails_agree_with_single_rows():
    single = sweep(TRACE, "quest:0.3", by=["head", "step"])
    by_layer, whole = sweep(TRACE, "quest:0.3"), summary(single).iloc[0]
    assert (len(single), by_layer.samples.tolist(), whole.samples) == (24, [12, 12], 24)
    errors = single.groupby("layer").error
    np.testing.assert_allclose(by_layer.error, errors.mean())
    np.testing.assert_allclose(by_layer.error_p95, errors.quantile(0.95, "higher"))
    assert (whole.error, whole.error_max) == pytest.approx(
        (single.error.mean(), single.error.max())
    )
    part = sweep(TRACE, "quest:0.3", layers=1, heads=[3], steps=[-1])
    assert part.error.item() == pytest.approx(single.error.iloc[-1])


def test_the_grid(mean_key):
    table = sweep(
        TRACE, ["released", "quest", mean_key(0.5)], layers=[0], delta=[3, 5], bits=[2, 4]
    )
    points = table.groupby(["method", "variant"], sort=False).value.agg(list).to_dict()
    assert points == {
        ("released", "default"): [3, 5],
        ("released", "bits=4"): [3, 5],
        ("quest", "default"): list(ffd.methods.get("quest").usual_values()),
        ("MeanKey", "default"): [0.5],
    }
    direct = sweep(TRACE, Config.released(5, bits=4), layers=[0])
    assert table.query("bits == 4 and delta == 5").error.item() == pytest.approx(
        direct.error.item()
    )
    assert set(sweep({"a": TRACE, "b": TRACE}, {"x": "lean:1"}).trace) == {"a", "b"}


def test_scores_are_computed_once_only_for_a_rule_that_allows_it(mean_key):
    calls = []

    @dataclass
    class Counting(mean_key):
        shared_scan = True

        def scan(self, head):
            calls.append(1)
            return super().scan(head)

    @dataclass
    class AllInScan(Counting):
        def scan(self, head):
            scan = super().scan(head)
            return scan._replace(notes=super().select(head, scan))

        def select(self, head, scan):
            return scan.notes

    @dataclass
    class Derived(mean_key):
        def __post_init__(self):
            self.share = self.budget

        def scan(self, head):
            scan = super().scan(head)
            return scan._replace(notes=top(scan.scores.max(axis=0), self.share, first=1, last=1))

        select = AllInScan.select

    @dataclass
    class Stateful(mean_key):
        def scan(self, head):
            self.latest = super().scan(head)
            return self.latest

        def select(self, head, scan):
            return super().select(head, self.latest)

    expected = sweep(TRACE, Counting)
    assert len(calls) == 2 * (2 * 3 + 2)  # in each layer, two more check the declaration
    for rule in (AllInScan, Derived):
        assert_same(sweep(TRACE, rule)[list(FIGURES)], expected[list(FIGURES)])
    with pytest.warns(UserWarning, match="its own attribute 'latest'"):
        assert_same(sweep(TRACE, Stateful)[list(FIGURES)], expected[list(FIGURES)])
    with pytest.warns(UserWarning, match="declares shared_scan, but its scan or attend changes"):
        assert sweep(TRACE, type("False", (AllInScan,), {"shared_scan": True})).error.isna().all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": [2, 3]}, "bits must be one of"),
        ({"budget": [0.1]}, "no method here has the setting 'budget'"),
        ({"delta": []}, "delta is empty"),
        ({"delta": range(10**12)}, "GB of memory"),
        ({"delta": range(10**4), "sink_tokens": range(10**6)}, "GB of memory"),
        (
            {
                "traces": "example",
                "delta": range(999),
                "sink_tokens": range(999),
                "by": ["head", "step"],
            },
            "rows",
        ),
        ({"layers": [5]}, "layers must be one of 0, 1"),
        ({"heads": [4]}, "heads must be from 0 to 3"),
        ({"by": "token"}, "by must be one of"),
        ({"traces": 3}, "must be a Trace"),
        ({"traces": "example", "methods": "h2o"}, "history=True"),
        ({"jobs": 0}, "jobs must be"),
        ({"client": "tcp://127.0.0.1:1"}, "must be a Dask client"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ValueError, match=message):
        sweep(**{"traces": TRACE} | arguments)


def test_a_failing_point_is_reported_and_tried_again(mean_key, tmp_path):
    broken = str(tmp_path / "broken")
    open(broken, "w").close()

    @dataclass
    class Flaky(mean_key):
        def select(self, head, scan):
            if os.path.exists(broken) and self.budget == 0.5 and head.layer == 1:
                raise KeyError("no luck")
            return super().select(head, scan)

    options = {"budget": [0.2, 0.5], "output": tmp_path / "a.csv"}
    with pytest.warns(UserWarning, match="1 of the sweep's points failed.*no luck.*in select"):
        table = sweep(TRACE, [Flaky, "quest"], **options)
    assert table.failure.notna().sum() == table.error.isna().sum() == 1
    assert summary(table).error.isna().tolist() == [False, True, False, False]
    os.remove(broken)
    assert sweep(TRACE, [Flaky, "quest"], **options).error.notna().all()
    assert [path.name for path in tmp_path.iterdir()] == ["a.csv"]
    with pytest.warns(UserWarning, match="block_size must be at most page_size"):
        table = sweep(TRACE, "centered:5", page_size=[16, 64], block_size=[8, 32], layers=0)
    assert table.error.isna().tolist() == [False, True, False, False]


def test_resuming(mean_key, tmp_path, monkeypatch):
    path, ran, run = tmp_path / "a.csv", [], measure.run

    def interrupted(*arguments):
        ran.append(1)
        if len(ran) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    expected = sweep(TRACE, [mean_key, "lean"])
    monkeypatch.setattr(measure, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sweep(TRACE, [mean_key, "lean"], output=path)
    assert not path.exists()
    with (tmp_path / "a.csv.partial").open("a") as file:
        file.write('{"unit": [0, 1, 0], "figu')
    edited = type("MeanKey", (mean_key,), {"scan": lambda _, head: Scan(head.exact, 0)})
    for _ in ("unfinished", "finished"):
        for other, message in [
            ({"methods": [edited, "lean"]}, "methods"),
            ({"delta": [1]}, "methods or settings"),
            ({"traces": small_trace(seed=1)}, "traces"),
            ({"by": "head"}, "rows"),
        ]:
            with pytest.raises(ValueError, match=f"sweep with other {message}"):
                sweep(**{"traces": TRACE, "methods": [mean_key, "lean"]} | other, output=path)
        assert_same(sweep(TRACE, [mean_key, "lean"], output=path), expected)
    assert len(ran) == 5 + 4  # each of the two rules of that name is tried on each file
    path.write_text("my,notes\n1,2\n")
    with pytest.raises(ValueError, match="not a table of ffd_lab"):
        sweep(TRACE, output=path)


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(mean_key, tmp_path, capsys):
    small_trace(400, steps=1).save(trace := tmp_path / "t.safetensors")
    arguments = [
        "sweep",
        str(trace),
        "--methods",
        "all",
        "--rules",
        str(ROOT / "tests/user_rules.py"),
    ]
    arguments += ["--delta", "2", "5", "--set", "recent=0.3", "-o", str(path := tmp_path / "a.csv")]
    with subprocess.Popen([sys.executable, "-m", "ffd_lab", *arguments]) as process:
        while process.poll() is None and not (tmp_path / "a.csv.partial").exists():
            time.sleep(0.01)
        process.kill()
    assert not path.exists()
    assert main([*arguments, "--jobs", "2"]) == 0
    assert "Traffic at equal error" in capsys.readouterr().out
    expected = sweep(trace, ffd.methods.names(), delta=[2, 5], recent=0.3, progress=False)
    assert_same(ffd.tables.read(path), expected)


def test_a_cluster_that_loses_a_worker_gives_the_same_table(mean_key, cluster, tmp_path):
    parent, mark = os.getpid(), str(tmp_path / "killed")

    @dataclass
    class Fatal(mean_key):
        def scan(self, head):
            if head.layer == 3 and os.getpid() != parent and not os.path.exists(mark):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().scan(head)

    trace, rules = small_trace(layers=8), [Fatal, "centered", "h2o"]
    assert_same(sweep(trace, rules, client=cluster, progress=False), sweep(trace, rules))
    assert os.path.exists(mark)


def test_memory_is_flat_in_layers_and_traces(tmp_path):
    def peak(layers, copies):
        small_trace(8000, layers, steps=1).save(path := tmp_path / f"{layers}.safetensors")
        tracemalloc.start()
        sweep(dict.fromkeys("abcd"[:copies], path), "centered:5", jobs=1, progress=False)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(6, 4) < 1.1 * peak(2, 1)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_unfinished_sweep_of_each_version_resumes(tmp_path, monkeypatch, recwarn, version):
    (tmp_path / "a.csv.partial").write_bytes((DATA / f"sweep_v{version}.csv.partial").read_bytes())
    trace, ran, run = DATA / "trace_v1_history.safetensors", [], measure.run
    monkeypatch.setattr(measure, "run", lambda *arguments: ran.append(1) or run(*arguments))
    table = sweep(trace, ["h2o:0.5", "lean:1"], output=tmp_path / "a.csv")
    assert len(ran) == 1
    assert any("an earlier ffd_lab" in str(x.message) for x in recwarn) == (version == 1)
    expected = sweep(trace, ["h2o:0.5", "lean:1"])
    if version == 1:
        expected.loc[0, list(METRICS_ADDED[2])] = np.nan
    if version < 3:
        expected.loc[0, list(METRICS_ADDED[3])] = np.nan
    assert_same(table, expected)


def test_version_1_goes_on_under_its_own_names_and_drops_keys_charged_twice(tmp_path, monkeypatch):
    (tmp_path / "a.csv.partial").write_bytes((DATA / "sweep_v1_config.csv.partial").read_bytes())
    rules, ran, run = [Config.released(5), "sparq:0.5,channels=1", "quest:0.5"], [], measure.run
    monkeypatch.setattr(measure, "run", lambda task: ran.append(task.methods[0].name) or run(task))
    for _ in ("unfinished", "finished"):
        with warnings.catch_warnings(action="ignore"):
            table = sweep(DATA / "trace_v1_history.safetensors", rules, output=tmp_path / "a.csv")
        assert table.method.tolist() == ["paper", "sparq", "quest"]
        assert table.traffic[1] == pytest.approx(0.5 + table.kept[1] / 2)
    assert ran == ["sparq", "quest"]


def test_a_scan_cannot_be_changed_under_other_points(mean_key):
    @dataclass
    class InPlace(mean_key):
        def scan(self, head):
            return super().scan(head)._replace(notes={"cut": np.zeros(1)})

        def select(self, head, scan):
            scan.notes["cut"][0] -= self.budget

    with pytest.warns(UserWarning, match="read-only"):
        sweep(TRACE, InPlace)
    with pytest.warns(UserWarning, match="must be from 0 to 1, got 64"):
        sweep(TRACE, mean_key, budget=[0.5, 64])


def test_settings_of_any_kind_and_names_like_numbers_stay_apart(mean_key, tmp_path):
    @dataclass
    class Joined(mean_key):
        join: object = None

    joins = [lambda x: x.max(0), lambda x: x.min(0), np.zeros(3), np.ones(3)]
    for _ in ("made", "read back"):
        options = {"layers": 0, "budget": 0.5, "join": joins, "output": tmp_path / "a.csv"}
        table = sweep({"01": TRACE, "1": TRACE}, {"None": Joined}, **options)
        assert table.groupby(["trace", "method"]).variant.nunique().to_dict() == {
            ("01", "None"): 4,
            ("1", "None"): 4,
        }


RULE = """
import functools
SIZES = {"last": 1}
class Helper:
    def first(self): return 2
@functools.cache
def shift(): return 3
class Mine(Base):
    def __post_init__(self): self.extra = 4
    def select(self, head, scan): return [SIZES, Helper().first(), shift(), lambda: 5]
"""


def test_a_rules_digest_follows_all_that_it_uses(mean_key):
    def digest(source):
        exec(source, scope := {"__name__": "__main__", "Base": mean_key})
        return identify(scope["Mine"]())["digest"]

    assert digest(RULE) == digest("# A comment\n" + RULE)
    assert len({digest(RULE.replace(digit, "9")) for digit in "012345"}) == 6


@pytest.mark.slow
def test_a_point_that_kills_its_process_fails_alone(mean_key):
    @dataclass
    class Fatal(mean_key):
        def scan(self, head):
            return os._exit(3) if head.layer == 1 else super().scan(head)

    with pytest.warns(UserWarning, match="worker that ran it died"):
        table = sweep(small_trace(layers=3), [Fatal(), "quest:0.1"], jobs=2, progress=False)
    assert table[table.error.isna()][["method", "layer"]].values.tolist() == [["Fatal", 1]]


def test_the_command_on_a_cluster_and_a_rule_that_workers_lack(cluster, tmp_path, monkeypatch):
    TRACE.save(path := tmp_path / "t")
    arguments = ["sweep", path, "--methods", "MeanKey:0.5", "--rules", "tests/user_rules.py"]
    assert (
        "MeanKey"
        in python("-m", "ffd_lab", *arguments, "--scheduler", cluster.scheduler.address).stdout
    )
    (tmp_path / "only_here.py").write_text(
        "from ffd_lab.methods.peers import Quest\nclass Mine(Quest): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="a worker cannot import only_here"):
        sweep(TRACE, __import__("only_here").Mine, client=cluster)


@pytest.mark.filterwarnings("ignore:the grid is too narrow")
def test_points_that_cover_different_layers_are_not_compared_silently():
    table = sweep(TRACE, ["quest:0.1", "lean:5"])
    blanked = table.assign(error=table.error.mask(table.index == 3))
    others = pd.concat([sweep(TRACE, "quest:0.1", layers=0), sweep(TRACE, "lean:5", layers=1)])
    for uneven in (table[:-1], blanked, others):
        with pytest.warns(UserWarning, match="do not compare: lean"):
            traffic_at(uneven)

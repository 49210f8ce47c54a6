"""Users' files as they really come: saved again, laid out otherwise, damaged, or too large."""

import csv
import errno
import io
import json
import os
import re
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import ROOT, python, small_trace

import ffd_lab as ffd
from ffd_lab import _arrays, tables, traces
from ffd_lab._files import read_json_lines, replacing
from ffd_lab.cli import main
from ffd_lab.methods import Calibration
from ffd_lab.sweeps import measure

TABLE = pd.DataFrame(
    {
        "method": ["007", "a;b, «ж»", "NA"],
        "tokens": [4293, 8, 1234567],
        "error": [0.125, np.nan, 1.5e-07],
        "ms": [1.234, -2.5, 1234.5],
        "fails": [True, False, True],
    }
)


def same(a, b):
    pd.testing.assert_frame_equal(a, b, check_dtype=False, check_column_type=False)


def saved_again(path, sep=",", numbers=str, header=str, above="", below="", encoding="utf-8"):
    """TABLE as a spreadsheet would write it."""
    out = io.StringIO()
    writer = csv.writer(out, delimiter=sep)
    writer.writerow([*map(header, [*TABLE, "format_version"])])
    for name, *figures, fails in TABLE.itertuples(index=False):
        writer.writerow(
            [name, *("" if x != x else numbers(x) for x in figures), str(fails).upper(), 1]
        )
    path.write_bytes((above + out.getvalue() + below).encode(encoding))
    return path


def german(x):
    return f"{x:,}".translate(str.maketrans(",.e", ".,E"))


@pytest.mark.parametrize(
    "how",
    [
        {"sep": ";", "numbers": lambda x: str(x).replace(".", ",")},
        {"sep": ";", "numbers": german, "encoding": "utf-8-sig", "above": "sep=;\r\n"},
        {"numbers": german},
        {"numbers": "{:,}".format},
        {"sep": "\t", "encoding": "utf-16"},
        {"above": "My results, 2026,,,,\r\n,,,,,\r\n", "below": ",,,,,\r\n\r\n"},
        {"header": str.upper},
        {"header": lambda name: f" {name.title()} "},
    ],
)
def test_a_table_that_a_spreadsheet_saved_again(tmp_path, how):
    same(tables.read(saved_again(tmp_path / "a.csv", **how)), TABLE)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,234;1\n", "'1,234' in x, where the comma may mark decimals or thousands"),
        ("1,234%;1\n", "may mark decimals or thousands"),
        ("0,5;1\n0.5;1\n", "mixes decimal points and commas"),
        ("1;1\n2", "row 2 is cut short"),
        ("1;3\n", "format version 3"),
        ("1;1;1\n", "not a CSV table"),
    ],
)
def test_a_table_that_cannot_be_read_rightly(tmp_path, rows, message):
    (path := tmp_path / "a.csv").write_text("x;format_version\n" + rows)
    with pytest.raises(ValueError, match=message):
        tables.read(path)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["4.20%", "100%", "0.5"], [0.042, 1, 0.5]),
        (["4,20\u00a0%", "−1.234,5 %"], [0.042, -12.345]),
        (["−3", "4"], [-3, 4]),
        (["−2.5", "1.5E−07", "−inf", "1’234.5"], [-2.5, 1.5e-7, -np.inf, 1234.5]),
    ],
)
def test_percentages_and_minus_signs_are_numbers_unless_written_as_text(tmp_path, cells, numbers):
    path = tmp_path / "a.csv"
    path.write_text("x;format_version\n" + "".join(f"{x};1\n" for x in cells), "utf-8")
    assert tables.read(path).x.tolist() == numbers
    tables.write(pd.DataFrame({"x": cells}), path)
    assert tables.read(path).x.tolist() == cells


@pytest.mark.parametrize("text", ["a,b\n1,2\n", ""])
def test_other_tables_are_refused(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    with pytest.raises(ValueError, match="no column format_version"):
        tables.read(path)


def test_text_never_becomes_a_formula(tmp_path):
    table = pd.DataFrame({"=a": ["=1+1", "@x", "'tis", "-", "plain"], "n": [-1, 2, 3, 4, 5]})
    tables.write(table, path := tmp_path / "a.csv")
    assert path.read_bytes() == (ROOT / "tests/data/table_v2.csv").read_bytes()
    assert not any(line[0] in "=+-@" for line in path.read_text().splitlines())
    same(tables.read(path), table)


def test_a_named_index_is_written(tmp_path):
    tables.write(TABLE.set_index("method"), tmp_path / "a.csv")
    same(tables.read(tmp_path / "a.csv"), TABLE)


def test_a_sweep_whose_table_was_filtered_is_not_taken_as_finished(tmp_path):
    options = {"traces": small_trace(), "delta": [1, 2], "output": tmp_path / "a.csv"}
    tables.write(ffd.sweep(**options).query("delta == 1"), options["output"])
    with pytest.raises(ValueError, match="lost or gained rows"):
        ffd.sweep(**options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_from_windows(tmp_path, encoding):
    clean, path = ROOT / "tests/data/calibration_v1.json", tmp_path / "a.json"
    path.write_text(clean.read_text(), encoding, newline="\r\n")
    assert Calibration.load(path) == Calibration.load(clean)
    path.write_text('\n{"a": "日本\u2028語"}\n \n{"a": 2}', encoding, newline="\r\n")
    assert [x["a"] for _, x in read_json_lines(path)] == ["日本\u2028語", 2]
    for edit, message in [
        ('"bits": 2, "bits": 4,', "'bits' is given twice"),
        ('"bits": 2,,', "line 13"),
    ]:
        path.write_text(clean.read_text().replace('"bits": 2,', edit))
        with pytest.raises(ValueError, match=message):
            Calibration.load(path)


def write_arrays(path, arrays):
    arrays = {name: np.ascontiguousarray(x) for name, x in arrays.items()}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".safetensors":
        save_file(arrays, path)
    else:
        pytest.importorskip("torch").save(
            {name: _arrays.to_tensor(x) for name, x in arrays.items()}, path
        )
    return path


def arrays(dtype="float32", steps=3):
    """Heads first."""
    rng = np.random.default_rng(0)
    shapes = {"q": (4, steps, 8), "k": (2, 50, 8), "v": (2, 50, 8)}
    return {name: rng.normal(size=x).astype(_arrays.FLOATS[dtype]) for name, x in shapes.items()}


@pytest.mark.parametrize("kind", ["npz", "safetensors", "pt"])
@pytest.mark.parametrize("dtype", _arrays.FLOATS)
@pytest.mark.parametrize("layout", ["heads_first", "tokens_first"])
@pytest.mark.parametrize("batch", [False, True])
def test_arrays_in_every_form(tmp_path, kind, dtype, layout, batch):
    clean = arrays(dtype)
    stored = {name: x if layout == "heads_first" else x.swapaxes(0, 1) for name, x in clean.items()}
    stored = {name: np.stack([-x, x]) if batch else x for name, x in stored.items()}
    path = write_arrays(tmp_path / f"a.{kind}", stored)
    trace = traces.from_file(path, layout=layout, sequence=1 if batch else None)
    q, k, v, _ = trace.layer(0)
    assert trace.positions == (47, 48, 49)
    assert [x.tobytes() for x in (q.swapaxes(0, 1), k, v)] == [x.tobytes() for x in clean.values()]


def test_a_layout_is_taken_only_if_no_other_fits(tmp_path):
    path = write_arrays(tmp_path / "a.npz", arrays(steps=3))
    assert traces.from_file(path).layer(0).q.shape == (3, 4, 8)
    with pytest.raises(ValueError, match="do not fit the layout"):
        traces.from_file(path, layout="tokens_first")
    write_arrays(path, arrays(steps=2))
    with pytest.raises(ValueError, match="more than one way: state the layout"):
        traces.from_file(path)
    with pytest.raises(ValueError, match="state the query_layout"):
        traces.from_file(path, layout="heads_first")
    mixed = traces.from_file(path, layout="heads_first", query_layout="tokens_first", steps=3)
    assert mixed.layer(0).q.shape == (3, 2, 8)
    write_arrays(path, {name: np.stack([x, x]) for name, x in arrays().items()})
    with pytest.raises(ValueError, match="choose a sequence"):
        traces.from_file(path)


def test_the_command_takes_layers_and_single_queries(tmp_path, capsys):
    q, k, v = arrays().values()
    named = {
        "model.layers.3.attn.Query": q[None, :, 0],
        "key_states_3": k[None],
        "v.3": v[None].astype(">f4"),
    }
    named |= {
        "q10": q[None, :, 1],
        "k10": k[None],
        "v10": v[None],
        "mask": np.ones(3, int),
        "positions": np.array([40]),
        "scale": np.array(0.5),
    }
    path, output = write_arrays(tmp_path / "a.npz", named), tmp_path / "t"
    assert main(["convert", str(path), "-o", str(output)]) == 0
    trace = traces.load(output)
    assert (trace.layers, trace.positions, trace.layer(3).scale) == ((3, 10), (40,), 0.5)
    np.testing.assert_array_equal(trace.layer(3).v, v)
    assert main(["convert", str(path), "-o", str(path)]) == 1
    assert "is not a trace" in capsys.readouterr().err


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("kind", ["npz", "pt"])
def test_no_file_runs_code(tmp_path, kind):
    path, payload = tmp_path / f"a.{kind}", Payload(tmp_path / "ran")
    if kind == "pt":
        pytest.importorskip("torch").save({"q": payload}, path)
    else:
        np.savez(path, **arrays() | {"q": np.array([payload])})
    with pytest.raises(ValueError, match=r"(?i)object"):
        traces.from_file(path)
    assert not (tmp_path / "ran").exists()


def test_headers_that_claim_terabytes(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (8, 10**10, 128)}
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("k.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=r"needs 40,960\.0 GB"):
        traces.from_file(tmp_path / "a.npz")
    text = json.dumps({"k": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}})
    (path := tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text.encode())
    for read in (traces.from_file, traces.load):
        with pytest.raises(ValueError, match="cut short"):
            read(path)


def whole_trace(path):
    trace = traces.load(path)
    return [trace.layer(n)[1].tobytes() + trace.history(n).tobytes() for n in trace.layers]


def read_results(path):
    pytest.importorskip("transformers")
    return ffd.evals.load(path)


def resume(path):
    trace = ROOT / "tests/data/trace_v1_history.safetensors"
    path.with_suffix("").unlink(missing_ok=True)
    return ffd.sweep(trace, ["h2o:0.5", "lean:1"], output=path.with_suffix(""))


READERS = {
    "trace_v1_history.safetensors": whole_trace,
    "table_v2.csv": tables.read,
    "calibration_v1.json": Calibration.load,
    "results_v1.jsonl": read_results,
    "sweep_v1.csv.partial": resume,
    **dict.fromkeys(["a.npz", "a.safetensors", "a.pt"], traces.from_file),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    path, rng, refused = tmp_path / name, np.random.default_rng(0), 0
    source = ROOT / "tests/data" / name
    whole = (source if source.exists() else write_arrays(path, arrays("float16"))).read_bytes()
    for _ in range(150):
        at, kind = int(rng.integers(min(len(whole), rng.choice([400, 10**6])))), rng.integers(4)
        patch = [b"", bytes([rng.integers(256)]), bytes([rng.choice(list(b'09"[]{},-'))]), b""][
            kind
        ]
        path.write_bytes(whole[:at] + patch + (whole[at + 1 :] if kind else b""))
        try:
            found = READERS[name](path)
        except ValueError as error:
            assert name in str(error)
            refused += 1
        else:
            assert name != "trace_v1_history.safetensors" or found == whole_trace(source)
    assert refused > 10


@pytest.mark.skipif(os.name == "nt", reason="uses a limit on the size of files")
@pytest.mark.slow
def test_a_full_disk_leaves_no_half_file_and_loses_no_work(tmp_path):
    small_trace(layers=6).save(trace := tmp_path / "t")
    arguments = ["sweep", str(trace), "--methods", "quest", "-o", str(tmp_path / "a.csv")]
    for limit in (5000, 23000):  # in the journal, and then in the table
        code = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({limit}, {limit}))\n"
        done = python(
            "-Bc", code + f"from ffd_lab.cli import main; exit(main({arguments}))", check=False
        )
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert os.strerror(errno.EFBIG) in done.stderr
        assert sorted(x.name for x in tmp_path.iterdir()) == ["a.csv.partial", "t"]
    assert len((tmp_path / "a.csv.partial").read_text().splitlines()) == 7
    assert main(arguments) == 0
    np.testing.assert_allclose(
        tables.read(tmp_path / "a.csv").error, ffd.sweep(trace, "quest").error
    )


def test_a_table_from_a_german_windows(tmp_path):
    text = "Résultats\nx;fails;format_version\n0,5;WAHR;1\n"
    (path := tmp_path / "a.csv").write_text(text, "cp1252")
    with pytest.raises(ValueError, match="name its encoding"):
        tables.read(path)
    assert tables.read(path, "cp1252").values.tolist() == [[0.5, True]]


@pytest.mark.skipif(sys.platform != "linux", reason="uses a limit on the address space")
def test_a_limit_on_the_process_counts_as_memory():
    code = "import resource as r, ffd_lab; r.setrlimit(r.RLIMIT_AS, (3 << 30, 3 << 30))\n"
    done = python(
        "-c", code + "ffd_lab.traces.synthetic(1 << 20)", check=False, OPENBLAS_NUM_THREADS="1"
    )
    assert "needs 4.3 GB of memory" in done.stderr


def test_a_file_of_one_head_keeps_its_tokens_and_load_points_to_from_file(tmp_path):
    q, k, v = np.random.default_rng(0).normal(size=(3, 5, 4))
    np.savez(
        path := tmp_path / "a.npz", q=q[-2:], k=k, v=v, tokens=list("héllo"), token_ids=range(5)
    )
    trace = ffd.traces.from_file(path)
    assert (trace.text(), trace.token_ids, trace.positions) == ("héllo", (0, 1, 2, 3, 4), (3, 4))
    np.testing.assert_array_equal(trace.inputs(0)[0], q[None, -1:])
    np.testing.assert_array_equal(trace.inputs(0)[1], k[None, None])
    for use in (ffd.traces.load, ffd.widgets.explore):
        with pytest.raises(ValueError, match="from_file"):
            use(path)


AWKWARD = st.sampled_from(
    ["007", "1,5", "True", "wahr", "nan", "#N/A", "1e3", "5%", "%", "−1", "", " ", "\r", "a\r\nb"]
)
TEXT = AWKWARD | st.text(" \t\r\n\",;|'=-#.01aé", max_size=6)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(TEXT | st.just("trace"), min_size=2, max_size=2),
    st.lists(TEXT, min_size=1, max_size=3),
)
def test_a_table_comes_back_the_same_or_is_refused(tmp_path_factory, names, cells):
    table = pd.DataFrame({"a": cells, "b": 1.5}).set_axis(names, axis=1)
    path = tmp_path_factory.mktemp("tables") / "t.csv"
    if names[0] == names[1] or any(x != x.strip() or not x for x in names):
        with pytest.raises(ValueError, match="a column cannot be called"):
            tables.write(table, path)
        assert not path.exists()
    elif names[1] != "trace":
        tables.write(table, path)
        assert tables.read(path).to_dict("list") == table.to_dict("list")


def test_headers_of_two_rows_and_an_index_of_words(tmp_path):
    with pytest.raises(ValueError, match="grouped"):
        tables.write(TABLE.groupby("method").agg({"ms": ["mean", "max"]}), tmp_path / "a.csv")
    tables.write(TABLE[["ms"]].agg(["min", "max"]).add_prefix("in\n"), path := tmp_path / "a.csv")
    expected = {"index": ["min", "max"], "in\nms": [-2.5, 1234.5]}
    assert tables.read(path).to_dict("list") == expected
    path.write_bytes(b"A title\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert tables.read(path).to_dict("list") == expected


@pytest.mark.parametrize("value", ["#DIV/0!", "#N/A", "#WERT!", "#NV", "#NAME?", "Err:502", "####"])
def test_a_spreadsheets_error_value_is_named(tmp_path, value):
    (path := tmp_path / "a.csv").write_text(f"error,format_version\n0.5,1\n{value},1\n")
    with pytest.raises(ValueError, match=f"{re.escape(value)}' in row 2 of the column error"):
        tables.read(path)


def test_tex_joins_none_of_the_users_signs():
    written = tables.to_latex(pd.DataFrame({"a": ["--bits --- -– ``x'' !` ?` ,, \"y\""]}))
    row = written.split("\\midrule\n")[1].replace("{}--", "{}dash")
    assert not re.search("--|`|''|,,|\"", row)
    assert row.startswith("-{}-bits -{}-{}- -{}dash ")


def test_a_table_that_another_sweep_finishes_meanwhile_stays(tmp_path, monkeypatch):
    path, run = tmp_path / "out.csv", measure.run

    def overtaken(*arguments):
        monkeypatch.undo()
        ffd.sweep(small_trace(), "quest:0.1", output=path)
        return run(*arguments)

    monkeypatch.setattr(measure, "run", overtaken)
    with pytest.raises(ValueError, match="from a sweep with other"):
        ffd.sweep(small_trace(), "centered:5", output=path, jobs=1)
    assert set(tables.read(path).method) == {"quest"}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), OSError("encoder error")])
def test_a_failed_write_names_its_file(tmp_path, monkeypatch, error):
    def fail(*_):
        raise error

    with pytest.raises(OSError, match=r"mine\.png"), replacing(tmp_path / "mine.png"):
        fail()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"out\.csv\.partial"):
        ffd.sweep(small_trace(), "centered:5", output=tmp_path / "out.csv")


@pytest.mark.slow
def test_workers_end_with_a_killed_parent():
    code = """if True:
        import time
        from ffd_lab._workers import completed
        for _ in completed(time.sleep, enumerate([(0,), (60,), (60,)]), jobs=2):
            print(flush=True)
    """
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        parent.stdout.readline()
        workers = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=20)
    alive = [x for x in alive if x.status() != psutil.STATUS_ZOMBIE]
    for worker in alive:
        worker.kill()
    assert len(workers) >= 2
    assert not alive


def test_a_point_between_semicolons_may_mark_thousands(tmp_path):
    (path := tmp_path / "a.csv").write_text("tokens;format_version\n32.768;1\n")
    with pytest.raises(ValueError, match="decimals or thousands"):
        tables.read(path)
    path.write_text("tokens;format_version\n32.768;1,00\n")
    assert tables.read(path).tokens.tolist() == [32768]


def test_an_index_with_the_name_of_a_column(tmp_path):
    table = TABLE.set_index("method", drop=False)
    assert tables.to_latex(table) == tables.to_latex(TABLE)
    with pytest.raises(ValueError, match="both called 'method'"):
        tables.write(table.assign(method="other"), tmp_path / "a.csv")

import json
import pickle

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import ROOT, dense, peaked

import ffd_lab as ffd
from ffd_lab import Config, traces

DATA = ROOT / "ffd_lab/traces/data"
VERSION_1 = ROOT / "tests/data/trace_v1.safetensors"


def small(dtype="float32", **options):
    q, k, v = peaked(6, kv_heads=2, group=2, dim=8, dtype=dtype)
    return traces.from_arrays(np.concatenate([q, -q]), k[0], v[0], **options)


def test_the_bundled_trace(example):
    assert (DATA / "example.safetensors").stat().st_size <= 16e6
    assert example.info["model"] == "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert len(example.info["revision"]) == 40
    assert min(example.positions) >= 4096
    assert example.text() == (DATA / "example.txt").read_text() + " purple walrus seventeen."
    weights = example.explain(Config(), 18, 2).weights[0, 7]
    assert example.tokens[weights.argmax()] == " purple"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_saving_and_loading(tmp_path, dtype):
    tokens = ["a", " é", "\n", "<b>", "", "語"]
    trace = small(
        dtype, positions=[1, 4], scale=0.5, tokens=tokens, token_ids=range(6), info={"x": [1]}
    )
    trace.save(path := tmp_path / "träce 1.safetensors")
    loaded = pickle.loads(pickle.dumps(traces.load(path)))
    traces.load(path).save(path)  # over the very file that both read from
    for name in ("layers", "positions", "tokens", "token_ids", "info"):
        assert getattr(loaded, name) == getattr(trace, name)
    for ours, theirs in zip(loaded.layer(0)[:3], trace.layer(0)[:3], strict=True):
        assert (ours.dtype, ours.tobytes()) == (theirs.dtype, theirs.tobytes())
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_of_version_1_opens_whole():
    trace = traces.load(VERSION_1)
    assert (trace.layers, trace.positions, trace.text()) == ((3, 12), (1, 2), "one two three")
    assert (trace.token_ids, trace.info) == ((7, 8, 9), {"source": "arrays", "note": "version 1"})
    q, k, v, scale = trace.layer(12)
    assert (q.shape, k.shape, scale) == ((2, 2, 4), (1, 3, 4), 0.25)
    assert [x.ravel().tolist() for x in (q, k, -v)] == [list(range(n)) for n in (16, 12, 12)]


def test_inputs_stop_at_the_step_and_carry_the_scale():
    trace = small(positions=[1, 4], scale=0.9)
    q, k, v, _ = trace.layer(0)
    truth = dense(q[:1], k[None, :, :2], v[None, :, :2], scale=0.9)
    np.testing.assert_allclose(dense(*trace.inputs(0, 0)), truth, atol=1e-5)


def test_one_layer_is_read_at_a_time(tmp_path):
    tensors = load_file(VERSION_1)
    tensors["layers.3.k"][0, 1, 2] = 0
    with safe_open(VERSION_1, "numpy") as original:
        save_file(tensors, path := tmp_path / "t", original.metadata())
    trace = traces.load(path)
    assert trace.layer(12).scale == 0.25
    with pytest.raises(ValueError, match=r"cannot read the trace.*layers.3.k is damaged"):
        trace.layer(3)


def test_damaged_files_are_refused_by_name(tmp_path):
    path, data = tmp_path / "damaged", VERSION_1.read_bytes()
    for size in (0, 5, 100, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"damaged.*cut short"):
            traces.load(path)
    with safe_open(VERSION_1, "numpy") as original:
        header = json.loads(original.metadata()["ffd_lab.trace"])
    for message, change in {
        "format version 3": {"version": 3},
        "positions": {"positions": [1, 3]},
        "tokens must be": {"tokens": ["one"]},
        "damaged": {"scales": {"4": 1.0}},
        "no layers": {"scales": {}},
    }.items():
        save_file(load_file(VERSION_1), path, {"ffd_lab.trace": json.dumps(header | change)})
        with pytest.raises(ValueError, match=message):
            traces.load(path)
    save_file(load_file(VERSION_1), path)
    with pytest.raises(ValueError, match="from_arrays"):
        traces.load(path)
    with pytest.raises(ValueError, match="no trace file"):
        traces.load(tmp_path / "absent")


def test_a_file_that_changes_under_a_trace(tmp_path):
    small().save(path := tmp_path / "t")
    trace = traces.load(path)
    small("float16").save(path)
    with pytest.raises(ValueError, match="has changed"):
        trace.layer(0)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "t").write_text("old")

    def half_written(tensors, draft, metadata):
        draft.write_text("half")
        raise OSError("disk full")

    monkeypatch.setattr("ffd_lab.traces.file.save_file", half_written)
    with pytest.raises(OSError, match="disk full"):
        small().save(path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]


def test_bad_arrays():
    q, k, v = peaked(6, kv_heads=2)
    for message, arguments in {
        r"k must have shape \[Hkv, T, D\]": (q, k, v),
        "multiple of Hkv": (q[:, :3], k[0], v[0]),
        "same layers": ({1: q}, {2: k[0]}, {1: v[0]}),
        "7 steps": (q.repeat(7, 0), k[0], v[0]),
    }.items():
        with pytest.raises(ValueError, match=message):
            traces.from_arrays(*arguments)
    with pytest.raises(ValueError, match="layer must be one of 0, got 1"):
        small().inputs(1)
    with pytest.raises(ValueError, match="step must be from -2 to 1"):
        small().inputs(0, 2)


@pytest.mark.parametrize("kept", [0.01, 0.05, 0.2, 1.0])
@pytest.mark.parametrize("dim", [64, 128])
def test_synthetic_traces_keep_the_share_asked_for(kept, dim):
    q, k, v = traces.synthetic(32768, kept=kept, query_heads=4, kv_heads=1, head_dim=dim).inputs(0)
    result = ffd.decode(q, ffd.KVCache.from_arrays(k, v, Config.centered(5)))
    assert result.kept_fraction == pytest.approx(kept, rel=0.05)
    np.testing.assert_allclose(result.output, dense(q, k, v), atol=0.03)


def test_synthetic_structure_and_seed():
    sizes = {"query_heads": 2, "kv_heads": 1, "kept": 0, "offset": 50}
    trace = traces.synthetic(2048, seed=3, **sizes)
    scores = trace.explain(Config(), 0).exact_scores[0, 0]
    assert scores.argmax() == 0
    assert scores[-8:].mean() > scores[500:1500].max() + 3
    assert trace.layer(0).k[0].astype(float).mean(axis=0).std() > 30
    assert np.array_equal(trace.layer(0).k, traces.synthetic(2048, seed=3, **sizes).layer(0).k)
    assert not np.array_equal(trace.layer(0).k, traces.synthetic(2048, seed=4, **sizes).layer(0).k)
    with pytest.raises(ValueError, match="GB of memory"):
        traces.synthetic(10**12)


def test_finding_a_phrase_and_the_heads_that_attend_to_it(example):
    planted, answered = example.find("Purple\n walrus")
    assert example.text(planted.start, planted.stop) == " purple walrus"
    assert answered.start > 4280
    found = example.heads_attending("purple walrus")
    assert len(found) == 4 * 9
    assert [x.weight for x in found] == sorted((x.weight for x in found), reverse=True)
    for layer, head, step, weight in found[:3]:
        weights = example.explain(ffd.Config(), layer, step).weights[0, head]
        assert weight == pytest.approx(weights[planted].sum())
    assert found[0][:2] == (18, 7)
    assert example.find("walrus.*") == []
    with pytest.raises(ValueError, match="does not hold 'zebra'"):
        example.heads_attending("zebra")
    x = np.ones((1, 5, 2))
    split = traces.from_arrays(x[:, :1], x, x, tokens=["a ", "", "", "🦭", "!"])
    assert split.find("🦭") == [range(1, 4)]


@pytest.mark.parametrize(
    ("tokens", "phrase", "places"),
    [
        ("灯塔的|密|\n|码是|，|", "密码", [(1, 4)]),
        ("灯塔的|||密|码||是", "密\n码", [(1, 5)]),
        ("码是|１２|３", "是 123", [(0, 3)]),
        ("รหัส|\u200b|ผ่าน|คือ", "รหัสผ่าน", [(0, 3)]),
        ("ไป|ท|ี||่||ไหน", "ที", [(1, 5)]),
        ("قال| كَلِ|مَة|ُ| السر", "\u200fكلمة", [(1, 4)]),
        ("ﻻ| שָׁ|לוֹם", "لا שלום", [(0, 3)]),
        ("می|\u200c|خواهم", "میخواهم", [(0, 3)]),
        ("cafe|\u0301| café| cafe", "CAFÉ", [(0, 2), (2, 3)]),
        ("cafe|\u0301| café| cafe", "cafe", [(3, 4)]),
        ("한| 하|が|か", "하", [(1, 2)]),
        ("Straße| İz|mir", "STRASSE izmir", [(0, 3)]),
        ("pass| word", "password", []),
        ("pass|word", "pass word", []),
    ],
)
def test_finding_a_phrase_in_any_script(tokens, phrase, places):
    tokens = tokens.split("|")
    x = np.ones((1, len(tokens), 2))
    trace = traces.from_arrays(x[:, :1], x, x, tokens=tokens)
    assert trace.find(phrase) == [range(*place) for place in places]
    with pytest.raises(ValueError, match="some words"):
        trace.find(" \u200f")

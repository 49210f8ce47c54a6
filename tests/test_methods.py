"""Every registered rule against dense attention, and each on a case worked out by hand."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support import dense, small_trace

import ffd_lab as ffd
from ffd_lab import Config, methods
from ffd_lab.methods import Head, Method, Scan, apply, head_of, top
from ffd_lab.methods.blocks import attend_blocks

every_rule = pytest.mark.parametrize("name", methods.names())
EVERYTHING = {"budget": 1, "delta": math.inf, "p": 1, "bits": 16}


def head(q, k, v=None, **more):
    k = np.array(k, float).reshape(len(k), -1)
    v = np.arange(k.size).reshape(k.shape) if v is None else v
    return Head(np.array(q, float).reshape(-1, k.shape[1]), k, np.array(v, float), **more)


def read(method, on):
    """The kept blocks and the bytes."""
    outcome = apply(method, on)
    return np.flatnonzero(outcome.kept[0]).tolist(), outcome.nbytes[0]


@every_rule
@pytest.mark.parametrize("tokens", [1, 5, 128, 300])
def test_keeping_everything_is_dense_attention(name, tokens):
    trace, rule = small_trace(tokens, steps=1), methods.get(name)
    whole = {rule.knob: EVERYTHING[rule.knob]} | ({"candidates": 1} if name == "twilight" else {})
    outcome = apply(rule.replace(**whole), head_of(trace, 1, index=1))
    assert outcome.kept.all()
    quantized = "residual" in rule.settings()
    close = 1e-3 if name == "kivi" else 1e-9
    truth = dense(*trace.inputs(1))[0, 2:]
    np.testing.assert_allclose(outcome.attended.output[0], truth, atol=0.15 if quantized else close)


@every_rule
def test_a_higher_knob_keeps_more_and_reads_more(name):
    # vAttention samples less as it chooses more, and TidalDecode's first layers are dense.
    other = {"vattention": ",epsilon=1,risk=0.5", "tidal": ",first=0"}.get(name, "")
    on, rule = head_of(small_trace(1000), 1), methods.get(name + other)
    outcomes = []
    for x in rule.usual_values():
        apply(rule := rule.replace(**{rule.knob: x}), replace(on, layer=0))
        outcomes.append(apply(rule, on))
    kept, nbytes = [x.kept.sum() for x in outcomes], [x.nbytes[0] for x in outcomes]
    assert (kept, nbytes) == (sorted(kept), sorted(nbytes))
    assert nbytes[0] < nbytes[-1]
    assert rule.gqa


@every_rule
def test_a_rule_sees_nothing_of_later_tokens(name):
    """A sweep shares summaries between steps, which must not leak the future."""
    trace, figures = small_trace(), ["kept", "traffic", "error", "rank_correlation"]
    together = ffd.sweep(trace, methods.get(name), by="step").query("step == 0")
    alone = ffd.sweep(trace, methods.get(name), steps=[0])
    np.testing.assert_allclose(together[figures], alone[figures], rtol=1e-9)


@pytest.mark.parametrize(
    "config",
    [
        Config.released(),
        Config.paper(2, page_size=32, block_size=8, compensate=True),
        Config.centered(3, residual="none", pseudo_max="true"),
        Config.centered(compensate=True),
        Config.lean(2),
        Config.lean(value_bits=8, exact_sink=True, mean_of="all"),
        Config.fast(6),
    ],
)
def test_ffd_is_the_reference(example, config):
    step, rule = example.explain(config, 18, 2), methods.get(config)
    outcome = apply(rule, head_of(example, 18, 2, 2))
    assert rule.config == config
    np.testing.assert_array_equal(outcome.kept[0, : step.kept.shape[-1]], step.kept[0, 2])
    np.testing.assert_allclose(outcome.attended.output[0], step.output[0, 6:], atol=1e-9)


def test_ffd_counts_codes_statistics_residuals_values_and_the_tail():
    k = np.zeros((70, 8))
    k[40] = 2  # four pages of 16, and a tail of 6
    on, tail, codes = head(np.ones(8), k), 6 * 8 * 4, 64 * 8 // 4
    # Token 40 is kept with both ends, which tie with the pseudo-max of 0. So are all the rest.
    assert read("paper:0,page_size=16", on) == ([0, 1, 2, 3, 4], tail + codes + 4 * 16 + 64 * 24)
    kept, nbytes = read("lean:0,page_size=16", on)
    assert kept == [0, 1, 2, 3, 40, *range(64, 70)]
    vectors, last_page = 4 * 3 * 16, 16 * 8  # its residuals are read for the pseudo-max
    assert nbytes == tail + codes + vectors + last_page + 5 * 24


def test_narrow_scans_the_channels_that_vary_most_and_pays_for_the_rest():
    k = np.zeros((48, 4))
    k[20, 0], k[25, 1], k[32:, 2] = 8, 4, 1
    outcome = apply("narrow:0,page_size=16,sink_tokens=1", head([1, 1, 1, 1], k))
    # In the second page channel 0 has the levels 1 to 7. Channel 1 counts as its center, 2, plus
    # a fifth of its range. The threshold is ln(16 e) = 3.77.
    np.testing.assert_allclose(outcome.scan.scores[0, [20, 25]], [7 + 2.8, 1 + 2.8])
    kept, scan = 1 + 16, 48 * 2 / 8 + 3 * 3 * 8
    assert outcome.nbytes[0] == scan + (kept + 16) * 4 * 1.25 + kept * 8


def test_streaming():
    on = head([1], np.arange(20)[::-1])
    assert read("streaming:0.35", on) == ([0, 1, 2, 3, 17, 18, 19], 7 * 4)


def test_h2o():
    history = [5, 0.1, 3, -np.inf, 4, 0.3, 0, 0, 0, 0]
    on = head([1], np.zeros(10), history=history)
    assert read("h2o:0.4", on) == ([0, 4, 8, 9], 4 * (4 + 2))
    assert 3 not in read("h2o:1", on)[0]
    with pytest.raises(ValueError, match="history=True"):
        apply("h2o", head([1], np.zeros(10)))


def test_quest():
    k = [[3, 0], [0, -3], [4, 0], [4, 1], [-9, 9], [-9, 8], [0, 0]]
    on = head([[1, -1], [0, 1]], k)
    outcome = apply("quest:0.5,block_size=2", on)
    # The first block's bound, 6, joins the best channels of two keys that score only 3.
    np.testing.assert_array_equal(outcome.scan.scores, [[6, 4, -17, 0], [0, 1, 9, 0]])
    assert read("quest:0.5,block_size=2", on) == ([0, 2, 3], 3 * 2 * 2 * 2 + 5 * 8)
    assert read("quest:0.5,block_size=2,shared=true", on)[0] == [2, 3]
    assert read("quest:0,block_size=2,sink_tokens=1,recent_tokens=2", on)[0] == [0, 2, 3]


def test_sparq():
    k, v = [[1, -9], [0, 9], [-1, 0], [0, 0]], np.array([[4, 0], [0, 4], [0, 0], [0, 8.0]])
    on, setting = head([3, 1], k, v), "sparq:0.5,channels=0.5"
    assert read(setting, on) == ([0, 3], 4 * 2 + 2 * 2 + 2 * 8)
    estimate = np.exp(np.array([3, 0, -3, 0]) / math.sqrt(3 / 4))  # three quarters of |q| is seen
    share = estimate[[0, 3]].sum() / estimate.sum()
    exact = (math.exp(-6) * v[0] + v[3]) / (math.exp(-6) + 1)
    expected = share * exact + (1 - share) * v.mean(axis=0)
    np.testing.assert_allclose(apply(setting, on).attended.output[0, 0], expected)
    grouped = head([[3, 1], [3, 1]], k, v)
    np.testing.assert_allclose(apply(setting, grouped).attended.output[0, 0], exact)


def test_twilight():
    k = np.zeros((48, 3))
    k[3], k[20], k[21] = [7.4, 0, 15], [6.4, 0, 15], [5.6, 0, 15]  # 4 bits round to whole numbers
    on = head([1, 0, 0], k)
    np.testing.assert_allclose(
        apply("twilight,candidates=1", on).scan.scores[0, [3, 20, 21]], [7, 6, 6]
    )
    # Of e⁷ + 2e⁶ + 45, the first holds 0.563 and all three 0.977.
    rounded = 3 * 4 / 8 + 4
    assert read("twilight:0.56,candidates=1", on) == ([3], 48 * rounded + 12)
    assert read("twilight:0.97,candidates=1", on)[0] == [3, 20, 21]
    # Quest offers the first block and the newest, so the second is never seen.
    assert read("twilight:0.97,candidates=0.6", on) == ([3], 2 * 12 + 32 * rounded + 12)


def test_blasst_compares_with_the_best_so_far():
    on = head([1], [0, 1, 9, 0, 1, 2, 7, 0, 3])
    assert read("blasst:3,block_size=2", on) == ([0, 1, 3], 9 * 2 + 6 * 2)
    assert read("blasst:3,block_size=2", head([[1], [-1]], on.k))[0] == [0, 1, 2, 3, 4]


def test_oracles():
    on = head(np.eye(2), np.log([[0.6, 0.05], [0.3, 0.05], [0.07, 0.1], [0.03, 0.8]]))
    assert read("oracle-top-k:0.5", on) == ([0, 3], 16)
    assert read("oracle-top-p:0.75", on) == ([0, 1, 3], 24)
    assert read(f"oracle-top-delta:{math.log(1.9)}", on)[0] == [0, 3]
    assert read(f"oracle-top-delta:{math.log(2.1)}", on)[0] == [0, 1, 3]


@pytest.mark.parametrize("size", [1, 3, 8, 16, 64])
def test_attending_many_selections_at_once(size):
    rng = np.random.default_rng(size)
    q, k, v = rng.normal(size=(1, 2, 4)), *rng.normal(size=(2, 1, 1, 50, 4))
    k[0, 0, 0] = 2000 * q[0, 0]  # without this token, all other weights underflow
    kept = rng.random((6, -(-50 // size))) < 0.5
    kept[:, -1] = True
    outputs, _ = attend_blocks(q[0] @ k[0, 0].T, v[0, 0], kept, size)
    for output, mask in zip(outputs, kept.repeat(size, axis=1)[:, :50], strict=True):
        np.testing.assert_allclose(output, dense(q, k[:, :, mask], v[:, :, mask], 1)[0], atol=1e-9)


def test_top():
    assert np.flatnonzero(top(np.zeros(10), 0.3)).tolist() == [7, 8, 9]
    assert np.flatnonzero(top(np.arange(10), 0.3, first=1)).tolist() == [0, 8, 9]
    assert top(np.arange(3), 0, first=2, last=2).all()
    with pytest.raises(ValueError, match="join the query heads"):
        top(np.zeros((2, 10)), 0.3)


def test_naming_a_rule(mean_key):
    assert methods.get("MeanKey:0.5,block_size=4") == mean_key(0.5, 4)
    assert methods.get("released:5,pseudo_max=true").config == Config.released(pseudo_max="true")
    assert methods.get("centered:inf").config.delta == math.inf
    assert "MeanKey" in set(methods.names()) - set(methods.names(built_in=True))
    assert type("Mine", (type(methods.get("quest")),), {})().name == "Mine"
    for text, message in {
        "qest": "no method 'qest': choose from",
        "quest:2": "budget must be from 0 to 1",
        "quest:many": "budget must be a number",
        "quest,bits=2": "quest has no setting 'bits'",
        "quest,2": "NAME:VALUE",
    }.items():
        with pytest.raises(ValueError, match=message):
            methods.get(text)
    with pytest.raises(ValueError, match="built-in"):
        methods.register(type("Mine", (mean_key,), {"name": "quest"}))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"budget": 0.5}, "write `budget: float = 0.5`"),
        ({"evicts": True}, "needs_history"),
        ({"__annotations__": {"rate": float}, "rate": 1.0}, "@dataclass"),
        ({"scan": lambda _, h: h.exact}, "must return a Scan"),
        ({"scan": lambda _, h: Scan(np.zeros(37), 0, 8)}, r"\[2, 38\].*may be short"),
        ({"scan": lambda _, h: Scan(h.exact, -1)}, "nbytes"),
        ({"scan": lambda _, h: Scan(h.exact * np.nan, 0)}, "NaN"),
        ({"scan": lambda _, h: h.k.sort()}, "read-only"),
        ({"select": lambda _, h, s: s.scores > 0}, "one choice for the whole group"),
        ({"select": lambda _, h, s: np.arange(38)}, "must return bool"),
        ({"select": lambda _, h, s: np.zeros(38, bool)}, "kept nothing"),
    ],
)
def test_mistakes_in_a_rule_are_named(mean_key, members, message):
    with pytest.raises(ValueError, match=message):
        apply(type("Broken", (mean_key,), members), head_of(small_trace(), 0))


def test_an_unfinished_rule_is_named():
    @dataclass
    class Half(Method):
        budget: float = 0.1

    with pytest.raises(ValueError, match="Half needs scan, select"):
        methods.get(Half)

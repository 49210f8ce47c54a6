import math
import re
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import dense, peaked

from ffd_lab import Config, _checks, methods, reference, traces
from ffd_lab.methods.explained import explain_head


def column(*keys):
    return np.array(keys, np.float32)[:, None]


def test_symmetric_codes_by_hand():
    config = Config.paper(page_size=4)
    pages = reference.seal(column(-3, -0.75, 1.25, 2.5), config)
    assert (pages.center.item(), pages.step.item()) == (0, 2)
    assert pages.codes.ravel().tolist() == [0, 1, 2, 3]
    assert reference.coarse_keys(pages, config).ravel().tolist() == [-3, -1, 1, 3]
    assert reference.residual_keys(pages, config).ravel().tolist() == [0, 0.25, 0.25, -0.5]


def test_centered_codes_by_hand():
    config = Config.centered(page_size=4)
    pages = reference.seal(column(10, 13.25, 14.5, 18), config)
    assert (pages.center.item(), pages.step.item()) == (14, 2)
    assert reference.coarse_keys(pages, config).ravel().tolist() == [11, 13, 15, 17]
    assert pages.residual.ravel().tolist() == [-127, 32, -64, 127]  # error / step · 254


def test_fp8_saturates():
    config = Config.paper(page_size=2)
    pages = reference.seal(column(30000, 0), config)
    assert np.abs(reference.residual_keys(pages, config)).max() == 448


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.sampled_from([1, 2, 4, 8]), st.floats(-2000, 2000), st.floats(-6, 3), st.integers(0, 999))
def test_centered_errors_are_bounded(bits, offset, log_spread, seed):
    config = Config.centered(bits=bits, page_size=16)
    k = (offset + 10**log_spread * np.random.default_rng(seed).normal(size=(16, 8))).astype("f4")
    pages = reference.seal(k, config)
    step, coarse = pages.step[0].astype(float), reference.coarse_keys(pages, config)
    assert np.all(np.abs(k - coarse) <= step * 0.5001)
    assert np.all(np.abs(k - coarse - reference.residual_keys(pages, config)) <= step / 500)


def test_dense_and_flash_decoding_match_torch():
    torch = pytest.importorskip("torch")
    q, k, v = peaked(37, batch=2, kv_heads=2, group=3, dtype="float64")
    tq, tk, tv = map(torch.from_numpy, (q[:, :, None], k, v))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    truth = sdpa(tq, tk, tv, enable_gqa=True, scale=0.2)[:, :, 0].numpy()
    np.testing.assert_allclose(reference.dense_attention(q, k, v, scale=0.2), truth, atol=1e-12)
    for splits in (2, 5, 100):  # most of the hundred are empty
        output = reference.flash_decode(q, k, v, splits=splits, scale=0.2)
        np.testing.assert_allclose(output, truth, atol=1e-12)


def worked_example(scores, config, second_head=None):
    """With pages of two equal keys, every code is exact and the scores are these."""
    k = np.repeat(np.array([scores, second_head or [0] * len(scores)], "f8").T, 2, axis=0)
    q = np.eye(2)[: 2 if second_head else 1]
    v = np.arange(len(k))[:, None] // 2 * np.ones(2)
    return reference.explain(q[None], k[None, None], v[None, None], config, scale=1.0)


def test_a_step_by_hand():
    step = worked_example([6, 0, 9, 3, 1.5], Config.paper(3, page_size=2))
    assert (step.pseudo_max.item(), step.true_max.item(), step.threshold.item()) == (6, 9, 3)
    assert step.kept.ravel().tolist() == [True, False, True, True, False]
    e = np.exp([6, 0, 9, 3, 1.5])
    assert step.output[0, 0, 0] == pytest.approx((2 * e[2] + 3 * e[3]) / e[[0, 2, 3]].sum())
    assert step.skipped_mass.item() == pytest.approx((e[1] + e[4]) / e.sum())
    assert step.traffic == pytest.approx((2 + 16 / 2 + 24 * 0.6) / 32)


def test_the_unit_of_delta():
    scores = [6, 1.5, 3, 0]  # 3 below the best is within 5 bits, and 4.5 below only within 5 nats
    assert worked_example(scores, Config.paper(5, page_size=2)).kept.sum() == 3
    assert worked_example(scores, Config.released(5, page_size=2)).kept.sum() == 2


def test_the_true_maximum_raises_the_threshold():
    step = worked_example([6, 0, 9, 3, 1.5], Config.paper(1, page_size=2, pseudo_max="true"))
    assert step.kept.ravel().tolist() == [False, False, True, False, False]


def test_a_group_keeps_the_union():
    step = worked_example([6, 6, 0, 0, 0], Config.paper(1, page_size=2), [0, -6, 0, -6, -6])
    assert step.kept.ravel().tolist() == [True, True, True, False, False]
    assert step.attended.shape == (1, 2, 5)


def test_centered_keeps_both_ends():
    q, k, v = peaked(128 * 4 + 3)
    k[:, :, -1] += 20 * q[0, 0]  # the tail outscores everything
    kept = reference.explain(q, k, v, Config.centered(0)).kept.ravel()
    assert np.flatnonzero(kept).tolist() == [0, *range(24, 32)]


def test_something_is_attended_even_if_nothing_reaches_the_threshold():
    config = Config.centered(0, page_size=4, sink_tokens=0, keep_last_page=False)
    k = np.array([0.0, 0, 0, 8, 0, 0, 0, 1]).reshape(1, 1, 8, 1)  # the best key scans as 7
    step = reference.explain(np.ones((1, 1, 1)), k, k, config)
    assert step.kept.ravel().tolist() == [True, False]
    assert np.isfinite(step.output).all()


def test_compensation_by_hand():
    # Keys and values are constant within a page, so the estimate must be exact.
    step = worked_example([6, 0, 9, 3, 1.5], Config.paper(3, page_size=2, compensate=True))
    assert not step.kept.all()
    np.testing.assert_allclose(step.output, step.dense_output)


def test_wrongly_skipped_blocks_matter_and_were_not_read(example):
    step = example.explain(Config.released(5), 18, 2)
    password = example.tokens.index(" purple") // 128
    assert step.wrongly_skipped[0, 7, password]
    assert not (step.wrongly_skipped & step.attended).any()
    assert example.explain(Config.centered(5), 18, 2).error[0, 7] < 0.05


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("residual", ["fp8", "int8", "none"])
def test_every_ablation_nears_dense_as_it_should(example, bits, residual):
    q, k, v = example.inputs(10)
    q, k, v = q[:, :3], k[:, :1, :1000], v[:, :1, :1000]
    step = reference.explain(q, k, v, Config.centered(math.inf, bits=bits, residual=residual))
    np.testing.assert_allclose(step.dense_output, dense(q, k, v), atol=1e-10)
    noise = (step.refined_scores - step.exact_scores[..., :896]).std()
    assert 0 < noise < 6 / 2**bits / {"none": 1, "fp8": 25, "int8": 200}[residual]


def test_more_delta_keeps_a_superset(example):
    step = example.explain(Config.centered(), 10)
    masks = [step.with_delta(delta).kept for delta in (0, 2, 5, 9, math.inf)]
    assert all((a <= b).all() and a.sum() < b.sum() for a, b in pairwise(masks))
    assert masks[-1].all()


def test_traffic_formula():
    assert reference.traffic(0, Config.paper()) == (2 + 16 / 128) / 32
    assert reference.traffic(0.5, Config.centered()) == (2 + 32 / 128 + 12) / 32
    assert reference.traffic(1, Config.paper(bits=4, residual="none")) == (4 + 16 / 128 + 16) / 32


def test_walking_every_split_and_the_tail_gives_the_step(example):
    step = example.explain(Config.centered(), 18, 2)
    walks = [reference.walk(step, 7, split, 5) for split in range(5)]
    sealed, v = step.scan_scores.shape[-1], example.inputs(18, 2)[2][0, 2]
    tail = reference.attend(step.exact_scores[0, 7, sealed:], v[sealed:].astype(float))
    whole = reference.merge([*(visits[-1].part() for visits in walks), tail])
    np.testing.assert_allclose(whole.output, step.output[0, 7])
    kept = step.attended[0, 7].sum() * 16
    assert sum(x.nbytes for visits in walks for x in visits) == 33 * (2048 + 256) + kept * 64 * 3


def test_the_scan_predicts_its_own_noise():
    rng, config = np.random.default_rng(0), Config.centered()
    q, k = rng.normal(size=(2, 32)), rng.uniform(0, 1, (4096, 32)) * np.arange(32)
    pages = reference.seal(k, config)
    errors = q @ (reference.coarse_keys(pages, config) - k).T
    np.testing.assert_allclose(
        errors.std(axis=1), reference.scan_noise(q, pages).mean(axis=1), rtol=0.05
    )


def test_a_step_that_no_machine_could_explain_is_refused_before_it_is_read():
    k = np.broadcast_to(np.float16(1), (1, 8, 10**10, 128))
    with pytest.raises(ValueError, match=r"explaining a step on 10,000,000,000 tokens needs .* GB"):
        reference.explain(np.ones((1, 8, 128)), k, k, Config.fast())


WAYS_TO_EXPLAIN = {
    "arrays": lambda trace: reference.explain(*trace.inputs(0), Config.paper()),
    "config": lambda trace: trace.explain(Config.fast(), 0),
    "preset": lambda trace: trace.explain("lean", 0),
    "peer": lambda trace: trace.explain("quest", 0),
    "index": lambda trace: trace.explain("lean+kv8", 0),
    "state": lambda trace: trace.explain("tidal", 0),
    "head": lambda trace: explain_head(methods.get("kivi"), methods.head_of(trace, 0)),
}


@pytest.mark.parametrize("way", WAYS_TO_EXPLAIN)
def test_explaining_stays_within_the_free_memory_or_is_refused(way, monkeypatch):
    def run(limit):
        """What is explained or refused, in words, and the peak of what was allocated."""
        traced = tracemalloc.get_traced_memory
        monkeypatch.setattr(_checks, "_free_bytes", lambda: limit - traced()[0])
        tracemalloc.start()
        try:
            return repr(WAYS_TO_EXPLAIN[way](trace)), traced()[1]
        except ValueError as error:
            return str(error), traced()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(_checks, "_WORTH_CHECKING", 0)
    trace = traces.synthetic(4100, query_heads=16, kv_heads=4, head_dim=64)
    _, needed = run(math.inf)
    assert run(1.6 * needed)[0].startswith("Explanation")
    for share in (0.1, 0.5, 0.9):
        message, peak = run(share * needed)
        assert re.search("tokens.* needs .* GB of memory", message)
        assert peak < share * needed

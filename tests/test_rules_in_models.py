"""Any rule under generate() and in evaluations, and the history that H2O needs."""

import os
import signal

import numpy as np
import pytest
from support import ROOT
from test_drop_in import assert_same, generate, left_padded
from tiny_models import prompt, tiny, torch

import ffd_lab as ffd
from ffd_lab import Config, evals, methods
from ffd_lab.hf import capture, enable, models
from ffd_lab.methods import Calibration

CALIBRATION = ROOT / "tests/data/calibration_v1.json"


def attention_of(model, ids):
    """Stock weights by layer, summed over each group: [Hkv, queries, T]."""
    with torch.no_grad():
        found = model(ids, output_attentions=True).attentions
    return [x[0].unflatten(0, (2, 2)).sum(dim=1).numpy() for x in found]


def test_captured_history_is_the_stock_models_attention(tmp_path):
    model, ids = tiny("llama"), prompt(600)
    trace = capture(model, ids[0], steps=[0, 7, 512, 599], history=True, progress=False)
    trace.save(tmp_path / "t")
    for layer, weights in enumerate(attention_of(model, ids)):
        expected = [weights[:, :position].sum(axis=1) for position in trace.positions]
        np.testing.assert_allclose(
            ffd.traces.load(tmp_path / "t").history(layer), expected, atol=2e-3
        )


@pytest.mark.parametrize("name", methods.names())
def test_every_rule_generates_and_each_row_of_a_batch_is_on_its_own(name):
    model, rows = tiny("llama"), [prompt(n, seed=n)[0] for n in (200, 150)]
    rule = methods.get(name)
    rule = rule.replace(**{rule.knob: {"budget": 0.2, "p": 0.7, "delta": 0}[rule.knob]})
    sizes = {"page_size": 16, "block_size": 2, "recent_tokens": 4}
    rule = rule.replace(**{key: x for key, x in sizes.items() if key in rule.settings()})
    with enable(model, rule) as run:
        together, alone = generate(model, left_padded(*rows), 5), generate(model, rows[1][None], 5)
    assert 0 < run.kept_fraction < 1
    np.testing.assert_allclose(together.logits[:, 1], alone.logits[:, 0], atol=2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 16}], ids=str)
def test_rules_that_keep_all_match_stock(mean_key, family, options):
    model, ids = tiny(family), left_padded(prompt(44)[0], prompt(29, seed=1)[0])
    stock = generate(model, ids, 8, **options)
    for rule in (mean_key(1), "h2o:1"):
        with enable(model, rule):
            assert_same(generate(model, ids, 8, **options), stock, atol=1e-3)


def test_streaming_matches_the_stock_model_under_a_mask():
    model, ids = tiny("llama"), prompt(40)
    mask = torch.ones(1, 40, dtype=torch.long)
    mask[:, 4:34] = 0
    with torch.no_grad():
        _, cache = models.feed(model, ids[:, :-1], None)
        expected, _ = models.feed(model, ids[:, -1:], cache, attention_mask=mask)
        cache.crop(-1)
        with enable(model, "streaming:0.25") as run:
            logits, _ = models.feed(model, ids[:, -1:], cache)
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (run.kept_fraction, run.traffic) == (0.25, 0.25)


def test_h2o_evicts_for_good_and_its_history_follows_the_beams():
    model, ids = tiny("llama"), prompt(60)
    with enable(model, "h2o:1"):
        output = generate(model, ids, 6)
    expected = attention_of(model, output.sequences[:, :-1])[1].sum(axis=1)
    np.testing.assert_allclose(output.kv.layers[1].received[0], expected, atol=1e-3)
    with enable(model, "h2o:0.2"):
        gone = [generate(model, ids, n).kv.layers[0].received[..., :60] < 0 for n in (2, 30)]
        assert gone[0].sum() == 2 * (61 - 13)
        assert gone[1][gone[0]].all()
        beams = generate(model, ids, 6, num_beams=3, length_penalty=0.0, output_scores=True)
        with torch.no_grad():
            logits, cache, score = *models.feed(model, ids, None), 0
            for token in beams.sequences[0, 60:]:
                score += logits[0].log_softmax(-1)[token].item()
                logits, cache = models.feed(model, token[None, None], cache)
            assert beams.sequences_scores[0].item() == pytest.approx(score, abs=1e-3)
            cache.crop(-2)
            with pytest.raises(ValueError, match="do not crop"):
                models.feed(model, ids[:, :1], cache)


def test_a_calibration_gives_each_head_its_delta():
    model, ids, found = tiny("llama"), prompt(90), Calibration.load(CALIBRATION)
    with enable(model, found.config, delta=found.delta):
        expected = generate(model, ids)
    with enable(model, CALIBRATION):
        assert_same(generate(model, ids), expected, atol=0)
    with enable(model, found.replace(shift=-9)):
        assert (generate(model, ids).logits - expected.logits).abs().max() > 0.01
    for other, message in [
        ({"num_attention_heads": 8}, "another model"),
        ({"num_hidden_layers": 1}, "another model"),
        ({"num_hidden_layers": 3}, r"no δ for layers \[2\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            enable(tiny("llama", **other), found)
    with pytest.raises(ValueError, match="not to quest"):
        enable(model, "quest", delta=3)


@pytest.mark.parametrize("loads", [False, True])
def test_evaluation_on_a_cluster_that_loses_a_worker(mean_key, cluster, tmp_path, loads):
    model, parent, mark = tiny("llama"), os.getpid(), str(tmp_path / "killed")

    class Fatal(mean_key):
        def scan(self, head):
            if len(head.k) == 63 and os.getpid() != parent and not os.path.exists(mark):
                open(mark, "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().scan(head)

    texts = [prompt(n + 2, seed=n)[0].tolist() for n in range(60, 65)]
    samples = [evals.Sample("text", i, ids[:-2], ids[-2:]) for i, ids in enumerate(texts)]
    settings = {"mine": Fatal, "h2o": "h2o:0.3", "ffd": Config.lean(1, page_size=16)}
    expected = evals.run(model, None, samples, settings, progress=False)
    given = (lambda: model) if loads else model
    table = evals.run(given, None, samples, settings, client=cluster, progress=False)
    assert os.path.exists(mark)
    assert (expected.kl[expected.setting != "dense"] > 0).all()
    assert table.setting.tolist() == expected.setting.tolist()
    np.testing.assert_allclose(table[["kl", "traffic"]], expected[["kl", "traffic"]], atol=1e-4)

"""Any rule under generate() and in evaluations, and the history that H2O needs."""

import copy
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


@pytest.mark.filterwarnings("ignore:the cpu kernel does not support")
@pytest.mark.parametrize("name", methods.names())
def test_every_rule_generates_and_each_row_of_a_batch_is_on_its_own(name):
    model, rows = tiny("llama"), [prompt(n, seed=n)[0] for n in (200, 150)]
    rule = methods.get(name)
    rule = rule.replace(**{rule.knob: {"budget": 0.2, "p": 0.7, "delta": 0, "bits": 8}[rule.knob]})
    sizes = {"page_size": 16, "block_size": 2, "recent_tokens": 4, "first": 0, "risk": 0.5}
    rule = rule.replace(**{key: x for key, x in sizes.items() if key in rule.settings()})
    with enable(model, rule) as run:
        together, alone = generate(model, left_padded(*rows), 5), generate(model, rows[1][None], 5)
    assert 0 < run.kept_fraction < 1 or run.traffic < 0.9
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


@pytest.mark.parametrize("config", [Config.lean(0), Config.centered(1), Config.released(2)])
def test_a_run_and_an_evaluation_count_as_a_sweep_does(config):
    model, ids = tiny("llama", num_hidden_layers=1), prompt(384)[0].tolist()
    trace = capture(model, ids[:-1], steps=4, dtype="float32", progress=False)
    row = ffd.sweeps.summary(ffd.sweep(trace, config)).iloc[0]
    table = evals.run(
        model, None, [evals.Sample("t", 0, ids[:-4], ids[-4:])], [config], progress=False
    )
    shares = ["kept", "traffic", "tail_traffic", "usual_tail_traffic"]
    for found in (table, evals.summary(table), ffd.sweeps.summary(table)):
        assert found.iloc[1][shares].tolist() == pytest.approx(row[shares].tolist(), rel=2e-3)
    assert row.kept > row.tail_traffic == pytest.approx(125.5 / 381.5, rel=1e-3)


@pytest.mark.parametrize(("name", "layers"), [("Rotating", 3), ("Sticky", 1)])
def test_a_rule_with_state_gives_the_same_figures_in_a_model_and_a_sweep(user_rules, name, layers):
    """Beyond the first layer a model's queries depend on the rule, which only Rotating ignores."""
    model, rule = tiny("llama", num_hidden_layers=layers), user_rules[name]()
    with enable(model, rule) as run:
        generate(model, prompt(9, seed=3), 3)  # its state must not reach the next text
        output = generate(model, prompt(70), 7)
    trace = capture(model, output.sequences[0, :-1], steps=6, dtype="float32", progress=False)
    swept = ffd.sweep(trace, rule, by="step").sort_values(["step", "layer"])
    figures = ["kept", "traffic"]
    np.testing.assert_allclose(run.table()[figures][2 * layers :], swept[figures])
    if layers == 1:
        seen, attention = [], model.model.layers[0].self_attn
        attention.o_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        with enable(model, rule):
            generate(model, prompt(70), 7)
        np.testing.assert_allclose(
            seen[-1].ravel(), trace.explain(rule, 0).output.ravel(), atol=1e-4
        )


def test_rows_beams_and_copies_each_keep_their_own_state(user_rules):
    model, rows = tiny("llama"), [prompt(n, seed=n)[0] for n in (60, 45)]
    with enable(model, user_rules["Sticky"]()), torch.no_grad():
        together = generate(model, left_padded(*rows), 6)
        for b, row in enumerate(rows):
            alone = generate(model, row[None], 6)
            np.testing.assert_allclose(together.logits[:, b], alone.logits[:, 0], atol=2e-3)
        options = {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0}
        beams = generate(model, rows[0][None], 7, output_scores=True, **options)
        for sequence, expected in zip(beams.sequences, beams.sequences_scores, strict=True):
            logits, cache, score = *models.feed(model, rows[0][None], None), 0
            for token in sequence[60:]:
                score += logits[0].log_softmax(-1)[token].item()
                models.feed(model, token[None, None], copy.deepcopy(cache))
                logits, cache = models.feed(model, token[None, None], cache)
            assert score == pytest.approx(expected.item(), abs=1e-3)


@torch.no_grad()
def test_state_never_outlives_its_tokens(user_rules):
    model, ids = tiny("llama"), prompt(40)
    with enable(model, user_rules["Rotating"]()):
        first, cache = models.feed(model, ids[:, -1:], models.feed(model, ids[:, :-1], None)[1])
        cache.crop(-1)  # back to the prompt, where there was no state
        assert torch.equal(models.feed(model, ids[:, -1:], cache)[0], first)
        models.feed(model, ids[:, -1:], cache)
        cache.crop(-1)
        with pytest.raises(ValueError, match="state from tokens that are gone"):
            models.feed(model, ids[:, -1:], cache)
        with pytest.raises(ValueError, match="drafts"):
            generate(model, prompt(20).repeat(1, 3), 9, prompt_lookup_num_tokens=3)


def test_a_rule_that_changes_itself_is_told_in_a_model_too(mean_key):
    class Sly(mean_key):
        def scan(self, head):
            self.latest = len(head.k)
            return super().scan(head)

    model, sample = tiny("llama"), evals.Sample("t", 0, [5] * 30, [6])
    with pytest.warns(UserWarning, match="'latest'.*stateful = True"), enable(model, Sly()):
        generate(model, prompt(30), 2)
    with pytest.warns(UserWarning, match="'latest'.*stateful = True"):
        evals.run(model, None, [sample], [Sly()], progress=False)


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
def test_evaluation_on_a_cluster_that_loses_a_worker(
    user_rules, mean_key, cluster, tmp_path, loads
):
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
    settings["sticky"] = user_rules["Sticky"]
    expected = evals.run(model, None, samples, settings, progress=False)
    given = (lambda: model) if loads else model
    table = evals.run(given, None, samples, settings, client=cluster, progress=False)
    assert os.path.exists(mark)
    assert (expected.kl[expected.setting != "dense"] > 0).all()
    assert table.setting.tolist() == expected.setting.tolist()
    np.testing.assert_allclose(table[["kl", "traffic"]], expected[["kl", "traffic"]], atol=1e-4)

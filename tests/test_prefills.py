"""A text that is read once: stored prefills, and haystacks that many questions share."""

import re
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT
from test_evals import Digits
from tiny_models import prompt, tiny, torch

from ffd_lab import Config, evals
from ffd_lab.evals import Sample
from ffd_lab.hf import capture, prefills

IDS = prompt(300)[0].tolist()
RULES = {
    "kernel": Config.lean(1, page_size=16),
    "same cache": Config.lean(3, page_size=16),
    "fast": Config.fast(3, page_size=16),
    "quest": "quest:0.2,block_size=4",
    "pqcache": "pqcache:0.2,sink_tokens=2,bits=3",
    "tidal": "tidal:0.1,first=0",
}


def counted(model):
    """The number of tokens in each forward pass from now on."""
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, y: counts.append(y.shape[1]))
    return counts


def test_a_capture_from_a_prefill_is_the_same_and_reads_only_its_steps(tmp_path):
    model, path = tiny("llama"), tmp_path / "text.prefill"
    options = {"steps": 3, "dtype": "float32", "progress": False}
    capture(model, IDS, prefill=path, **options)
    for ids in (IDS, IDS[:120], [*IDS, 5, 6, 7, 8, 9]):
        expected, counts = capture(model, ids, **options), counted(model)
        trace = capture(model, ids, prefill=path, **options)
        assert sum(counts) <= 128 + 13 + 5  # the beginning and the probe, and then the steps
        for ours, theirs in zip(trace.layer(1), expected.layer(1), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_another_model_or_text_is_refused_and_the_file_stays(tmp_path):
    model, path = tiny("llama"), tmp_path / "text.prefill"
    prefills.cache_of(model, IDS, path, progress=False)
    stored, retrained = path.read_bytes(), tiny("llama")
    with torch.no_grad():
        retrained.lm_head.weight.mul_(2)
    stretched, edited, hooked = (tiny("llama") for _ in range(3))
    stretched.model.rotary_emb.inv_freq /= 4
    edited.model.layers[1].self_attn.k_proj.weight.data[-8:] = 0
    hooked.model.layers[0].mlp.register_forward_hook(lambda *x: -9 * x[2])
    for other, ids, message in (
        (stretched, IDS, "another model: this one gives other keys in layer 0"),
        (edited, IDS, "another model: this one gives other keys in layer 1"),
        (hooked, IDS, "another model: this one gives other keys in layer 1"),
        (retrained, IDS, "another model: its weights"),
        (tiny("llama").bfloat16(), IDS, "its model_dtype .*float32 against bfloat16"),
        (tiny("qwen2"), IDS, "another model"),
        (model, [*IDS[:200], 1, *IDS[201:]], "another text, which differs at token 200"),
        (tiny("gemma2"), IDS, "do not attend to the whole text"),
    ):
        with pytest.raises(ValueError, match=message):
            capture(other, ids, prefill=path, progress=False)
    with pytest.raises(ValueError, match="which a prefill lacks"):
        capture(model, IDS, prefill=path, history=True)
    with pytest.warns(UserWarning, match="holds only 300 of"):
        capture(model, IDS * 3, prefill=path, progress=False)
    assert path.read_bytes() == stored
    for content in (stored[:-9], stored[:-1] + bytes([stored[-1] ^ 1]), b"", b"my notes"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a prefill of ffd_lab, or is damaged"):
            capture(model, IDS, prefill=path, progress=False)
        assert path.read_bytes() == content


def test_a_hook_that_changes_no_key_is_noticed_and_a_harmless_one_is_not_refused(tmp_path):
    model, path = tiny("llama"), tmp_path / "text.prefill"
    prefills.cache_of(model, IDS, path, progress=False)
    counted(model)
    prefills.cache_of(model, IDS, path, progress=False)
    for module, hook in (
        (model.model.layers[-1].mlp, lambda *x: 2 * x[2]),
        (model.model.layers[0].mlp, lambda *x: 2 * x[2] if x[2].shape[1] == 1 else None),
    ):
        with module.register_forward_hook(hook), pytest.raises(ValueError, match="or hooks"):
            prefills.cache_of(model, IDS, path, progress=False)


def test_a_file_of_version_1_opens(monkeypatch):
    path, model = ROOT / "tests/data/prefill_v1.safetensors", tiny("llama")
    with prefills._opened(path) as (_, header):  # random weights may differ between releases
        monkeypatch.setattr(prefills.models, "identify", lambda _: header["model"])
    cache = prefills.cache_of(model, [5, 6, 7, 8], path, 3)
    assert [layer.keys.shape for layer in cache.layers] == [(1, 2, 3, 16)] * 2
    assert cache.layers[1].values.abs().sum().item() == pytest.approx(115.7308, rel=1e-5)


@pytest.mark.parametrize("stored", [False, True])
def test_samples_that_share_a_text_get_their_own_results_from_one_reading(tmp_path, stored):
    model, asked = tiny("llama"), {"references": ["never"], "max_new_tokens": 12}
    alone = [Sample("q", n, IDS[:250] + prompt(n, seed=n)[0].tolist(), **asked) for n in (9, 1, 20)]
    alone.append(Sample("text", 0, IDS[:250] + IDS[:3], continuation=IDS[10:30]))
    expected, counts = evals.run(model, Digits(), alone, RULES, progress=False), counted(model)
    options = {"prefill": tmp_path / "text.prefill" if stored else None, "progress": False}
    table = evals.run(model, Digits(), [replace(x, shared=250) for x in alone], RULES, **options)
    assert [n for n in counts if n > 20] == [250]
    assert table.prediction.dropna().tolist() == expected.prediction.dropna().tolist()
    np.testing.assert_allclose(table[["traffic", "kl"]], expected[["traffic", "kl"]], 2e-2, 1e-5)
    assert table.prediction.nunique() > 6


def test_steps_in_one_pass_are_the_steps_one_by_one(monkeypatch):
    model, samples = tiny("llama"), [Sample("text", 0, IDS[:200], continuation=IDS[200:270])]
    rules = {name: rule for name, rule in RULES.items() if name != "tidal"}
    together = evals.run(model, None, samples, rules, progress=False)
    monkeypatch.setattr(evals.runner, "_STEPS_AT_ONCE", 1)
    single = evals.run(model, None, samples, rules, progress=False)
    figures = ["traffic", "kl", "perplexity"]
    np.testing.assert_allclose(together[figures], single[figures], rtol=2e-2)


def test_a_prefill_takes_one_text_and_no_history(tmp_path):
    samples = [Sample("text", n, IDS[n:200], continuation=IDS[:3]) for n in range(2)]
    for some, rule, message in (
        (samples, "lean:5", "have several"),
        (samples[:1], "h2o:0.5", "lacks"),
    ):
        with pytest.raises(ValueError, match=message):
            evals.run(tiny("llama"), None, some, rule, prefill=tmp_path / "text.prefill")
    assert not list(tmp_path.iterdir())


def test_a_haystack_holds_each_answer_and_repeats_nothing(real_model):
    tokenizer, text = real_model[1], " ".join(f"This is sentence {n}." for n in range(600))
    samples = evals.haystack(tokenizer, text, tokens=2048, samples=3)
    assert [x.task for x in samples] == [*evals.HAYSTACK_TASKS] * 3
    shared = samples[0].prompt[: samples[0].shared]
    haystack = tokenizer.decode(shared)
    numbers = re.findall(r"sentence (\d+)", haystack)
    assert numbers == [str(n) for n in range(len(numbers))]
    for sample in samples:
        assert 1900 < sample.shared < len(sample.prompt) <= 2048 - sample.max_new_tokens
        assert sample.prompt[: sample.shared] == shared
        question = tokenizer.decode(sample.prompt[sample.shared :]).partition("?")[0]
        if sample.task == "majority":
            subject = re.search(r"on the (\w+) chose", question)[1]
            votes = re.findall(rf"on the {subject} chose (\w+)", haystack)
            assert (len(votes), votes.count(sample.references[0])) == (10, 6)
        else:
            keys = re.findall(r"\w+-\w+|\w+ of the old \w+", question)
            found = [x for key in keys for x in re.findall(rf"\b{key} is (\d+)", haystack)]
            assert sorted(found) == sorted(sample.references)
    with pytest.raises(ValueError, match="give a longer one"):
        evals.haystack(tokenizer, text, tokens=8192, samples=3)

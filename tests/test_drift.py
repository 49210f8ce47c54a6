"""Whether errors pile up: long texts, conversations and free answers, and their figure."""

import numpy as np
import pytest
from scipy import stats
from tiny_models import prompt, tiny, torch
from transformers import ByT5Tokenizer

import ffd_lab as ffd
from ffd_lab import evals

RULE = "lean:1,page_size=16"
TURNS = [
    {"role": role, "content": words * 9}
    for role, words in zip(["user", "assistant"] * 2, ["Why? ", "a ", "So? ", "No. "], strict=True)
]


@pytest.fixture(scope="module")
def tokenizer():
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}|{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    return ByT5Tokenizer(chat_template=template)


@pytest.fixture(scope="module")
def model():
    return tiny("llama", vocab_size=384)


@pytest.fixture(scope="module")
def rows(model):
    made = [prompt(124, seed=i)[0].tolist() for i in range(3)]
    texts = [evals.Sample(f"text {i}", 0, ids[:100], ids[100:]) for i, ids in enumerate(made)]
    return evals.run(model, None, texts, [RULE], progress=False)


@pytest.mark.parametrize("texts", [1, 3])
def test_each_bin_has_its_mean_and_its_band(rows, texts):
    rows = rows[: 2 * texts]
    ax = ffd.figures.drift(rows, bins=3).axes[0]
    kl = np.reshape([x["kl"] for x in rows.by_step[1::2]], (texts, 3, 8))
    means = kl.mean(axis=(0, 2))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.c_[[4, 12, 20], means], rtol=1e-3)
    units = kl.mean(axis=2)[:, 0] if texts > 1 else kl[0, 0]
    without = np.log((units.sum() - units) / (len(units) - 1))
    spread = stats.t.ppf(0.975, len(units) - 1) * without.std() * (len(units) - 1) ** 0.5
    x, y = ax.collections[0].get_paths()[0].vertices.T
    assert y[x == 4].max() == pytest.approx(means[0] * np.exp(spread), rel=0.01)
    assert ax.texts[0].get_text() == f"95% bands over {'3 texts' if texts > 1 else '8 steps'}"
    with pytest.raises(ValueError, match=r"evals\.run"):
        ffd.figures.drift(evals.summary(rows))


def test_a_row_for_each_step_has_that_steps_tail(rows):
    steps = ffd.sweeps.summary(rows, by="step").query("method == 'lean'")
    tokens = 100 + np.arange(24)
    np.testing.assert_allclose(steps.tail_traffic, tokens % 16 / tokens, atol=1e-4)
    assert set(steps.samples) == {3}
    older = rows.assign(by_step=[{"kl": x["kl"]} for x in rows.by_step])
    assert ffd.sweeps.summary(older, by="step").tail_traffic.isna().all()


def test_a_conversation_is_followed_from_its_first_answer(model, tokenizer):
    (sample,) = samples = evals.conversation(tokenizer, TURNS)
    assert tokenizer.decode(sample.prompt) == f"<user>{'Why? ' * 9}|<assistant>"
    second = int(sample.columns["answers_at"].split()[1])
    assert tokenizer.decode(sample.continuation[second:]) == "No. " * 9 + "|"
    ax = ffd.figures.drift(evals.run(model, tokenizer, samples, [RULE], progress=False)).axes[0]
    assert ax.lines[-1].get_xdata()[0] == second
    for turns, words in ((TURNS[:1], "assistant"), ("Hello", "a list of"), ([{}], "turn 1")):
        with pytest.raises(ValueError, match=words):
            evals.conversation(tokenizer, turns)


def test_a_free_answer_is_scored_by_the_stock_model(model, tokenizer, tmp_path, monkeypatch):
    samples = evals.free_answers(tokenizer, "Tell me more. " * 6, steps=20, samples=2)
    monkeypatch.setattr(tokenizer, "decode", lambda ids: " ".join(map(str, ids)))
    options = {"output": tmp_path / "free.jsonl", "progress": False}
    rows = evals.run(model, tokenizer, samples, [RULE], **options)
    assert rows.prediction[0] != rows.prediction[2]
    for _, row in rows.iterrows():
        answer = [int(x) for x in row.prediction.split()]
        ids = torch.tensor([[*samples[0].prompt, *answer[:-1]]])
        with torch.no_grad():
            dense = model(ids).logits[0, -20:].log_softmax(-1)
        np.testing.assert_allclose(row.losses, -dense[range(20), answer], atol=1e-3)
        assert (row.kl > 1e-6) == (row.setting != "dense")
    assert evals.run(model, tokenizer, samples, [RULE], **options).kl.equals(rows.kl)
    assert evals.summary(rows).steps.tolist() == [40, 40]


def test_a_template_that_prints_the_date_gives_the_same_prompt_on_any_day():
    template = "{{ strftime_now('%d %B %Y, %H:%M') }} {{ messages[0].content }}"
    tokenizer = ByT5Tokenizer(chat_template=template)
    (sample,) = ffd.evals.free_answers(tokenizer, "Hello")
    assert tokenizer.decode(sample.prompt) == "01 January 2026, 00:00 Hello"

import numpy as np
import pytest
from support import dense
from tiny_models import FAMILIES, prompt, tiny, torch

import ffd_lab as ffd
from ffd_lab.hf import capture


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trace_gives_the_stock_models_attention_weights(family):
    model, ids = tiny(family), prompt(600)  # more than one chunk
    trace = capture(model, ids[0], steps=[0, 511, 512, 599], dtype="float32", progress=False)
    assert model.config._attn_implementation == "eager"
    assert trace.layers == ((1,) if "gemma" in family else (0, 1))
    with torch.no_grad():
        stock = model(ids, output_attentions=True).attentions
    for layer in trace.layers:
        for step, position in enumerate(trace.positions):
            weights = trace.explain(ffd.Config(), layer, step).weights[0]
            np.testing.assert_allclose(
                weights, stock[layer][0, :, position, : position + 1], atol=1e-4
            )


def test_values_and_generated_tokens_are_the_models():
    model, ids, outputs = tiny("llama"), prompt(20), []
    trace = capture(model, ids[0], layers=[1], steps=1, generate=5, dtype="float32", progress=False)
    expected = model.generate(ids, max_new_tokens=5, do_sample=False)
    assert list(trace.token_ids) == expected[0].tolist()
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(
        lambda _, x: outputs.append(x[0])
    )
    with torch.no_grad():
        model(expected)
    np.testing.assert_allclose(dense(*trace.inputs(1)).ravel(), outputs[0][0, -1], atol=1e-4)


@pytest.mark.parametrize(
    ("message", "family", "changes", "options"),
    [
        ("soft-capped", "gemma2", {"attn_logit_softcapping": 5.0}, {}),
        ("layer 0 has a sliding window", "gemma3_text", {}, {"layers": [0]}),
        ("no layer attends", "mistral", {"sliding_window": 8}, {}),
        ("attention interface", "bloom", {}, {}),
        ("past the model's window of 1,024", "llama", {}, {"generate": 1000}),
        ("layers.0. must be from 0 to 1", "llama", {}, {"layers": [2]}),
        ("steps.0. must be from 0 to 29", "llama", {}, {"steps": [30]}),
        ("lengths.0. must be from 1 to 30", "llama", {}, {"lengths": [31]}),
        ("spread takes at most", "llama", {}, {"spread": True}),
        ("not their positions", "llama", {}, {"steps": [3], "spread": True}),
        ("chat applies to a string", "llama", {}, {"chat": True}),
        ("tokenizer", "llama", {}, {"text": "words"}),
        ("text.1. must be from 0 to 99", "llama", {}, {"text": [1, 100]}),
    ],
)
def test_refusals_name_the_cause_and_restore_the_model(message, family, changes, options):
    model = tiny(family, **changes)
    with pytest.raises(ValueError, match=message):
        capture(model, **{"text": prompt(30)[0], "progress": False} | options)
    assert model.config._attn_implementation == "eager"


def test_the_bundled_trace_is_what_the_model_gives(example, real_model):
    model, tokenizer = real_model
    trace = capture(
        model, example.text(0, 200), tokenizer=tokenizer, layers=example.layers, progress=False
    )
    assert trace.tokens == example.tokens[:200]
    for layer in example.layers:
        np.testing.assert_allclose(trace.layer(layer).k, example.layer(layer).k[:, :200], atol=0.02)


def test_token_texts_join_to_the_text(real_model):
    model, tokenizer = real_model
    text = "Ünï 日本語 🦭 , don't\n\n  end"
    assert capture(model, text, tokenizer=tokenizer, layers=[0], progress=False).text() == text


def test_rope_that_depends_on_the_length():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 520}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model, ids = (
        tiny("phi3", rope_parameters=rope, original_max_position_embeddings=520),
        prompt(600),
    )
    trace = capture(model, ids[0], dtype="float32", progress=False)
    with torch.no_grad():
        stock = model(ids, output_attentions=True).attentions[1][0, :, -1]
    np.testing.assert_allclose(trace.explain(ffd.Config(), 1).weights[0], stock, atol=1e-4)
    with pytest.raises(ValueError, match="LongRoPE"):
        capture(model, ids[0, :519], generate=3, progress=False)


@pytest.mark.parametrize("steps", [1, 4, 16, 128])
def test_spread_steps_have_the_usual_tail_at_each_length(steps):
    options = {"steps": steps, "spread": True, "lengths": [300, 512], "progress": False}
    trace = capture(tiny("llama", num_hidden_layers=1), prompt(600)[0], **options)
    rows = ffd.sweep(trace, "lean:1", by="step", heads=0)
    for end, (length, part) in zip([300, 512], rows.groupby("context_length"), strict=True):
        tokens = np.array(trace.positions)[part.step] + 1
        assert end - 128 < tokens.min() <= length == tokens.max() <= end
        assert len(set(tokens % 128)) == steps
        assert np.mean(tokens % 128) == pytest.approx(63.5, abs=0.5)


def test_the_chat_template_goes_round_a_text_that_is_cut_to_fit(real_model):
    model, tokenizer = real_model
    text, options = "Count: " + "one, " * 40, {"tokenizer": tokenizer, "layers": [0], "chat": True}
    turns = [{"role": "user", "content": text}]
    whole = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    assert capture(model, text, progress=False, **options).text() == whole
    cut = capture(model, text, max_tokens=50, progress=False, **options)
    assert len(cut.tokens) == 50
    assert cut.text().endswith("<|im_end|>\n<|im_start|>assistant\n")
    with pytest.raises(ValueError, match="no room for the text"):
        capture(model, text, max_tokens=5, **options)

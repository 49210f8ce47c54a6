"""Today's kinds of model, each against itself with its own eager attention."""

import math
import warnings

import numpy as np
import pytest
from tiny_models import prompt, tiny, torch, transformers

import ffd_lab as ffd
from ffd_lab.hf import capture, enable, layout, models, text

import census  # isort: skip
from census import ALL, IDS, TOKENS, build, check_capture, check_enable, distance, generated  # isort: skip

SPREAD = (
    "qwen3_5_text lfm2 falcon_h1 bamba zamba2 minimax gemma4_text llama4_text gpt_oss bart mllama"
)
EVERYTHING = "quest:1.0"  # a rule that runs in NumPy


def letters(words, **_):
    return {"input_ids": [3 + ord(x) % 97 for x in words]}


@pytest.mark.parametrize("family", SPREAD.split())
def test_a_family_is_right_at_every_door(family):
    stock = generated(model := build(family))
    check_enable(model, stock)
    check_enable(model, stock, EVERYTHING)
    trace = check_capture(model)
    assert set(trace.layers) == layout.sparse_layers(model)

    census.check_evaluation(model)
    options = {"tokens": 60, "new_tokens": 3, "config": ALL, "rounds": 1, "progress": False}
    assert (ffd.bench.generation(model, letters, "abcdefg" * 9, **options).kl < 1e-3).all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "falcon_h1", "gemma4_text", "gpt_oss"])
def test_a_family_can_be_calibrated(family):
    model, words = build(family), "".join(map(chr, np.random.default_rng(0).integers(97, size=400)))
    tokenizer = type("Letters", (), {"__call__": staticmethod(letters)})()
    config, options = ffd.Config.centered(page_size=16), {"steps": 2, "progress": False}
    found = ffd.calibrate(model, words, tokenizer=tokenizer, config=config, error=0.1, **options)
    assert set(found.delta) == layout.sparse_layers(model)
    with enable(model, found.replace(shift=30)):
        ours = generated(model)
    assert distance(ours, generated(model)) < 0.02


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("mamba", "no softmax attention"),
        ("bloom", "attention interface"),
        ("git", "attention"),
        ("bigbird_pegasus", "later tokens|predicts otherwise"),
        ("doge", "adds a bias"),
        ("recurrent_gemma", "not in a cache"),
    ],
)
def test_a_family_is_refused_for_its_reason(family, reason):
    model = build(family)
    for door in (lambda: enable(model, ALL), lambda: capture(model, IDS[0], progress=False)):
        with pytest.raises(ValueError, match=reason):
            door()
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("family", ["falcon_h1", "gpt_oss"])
@pytest.mark.parametrize("rule", [ALL, EVERYTHING])
def test_padding_and_beams(family, rule):
    from test_drop_in import assert_same, generate, left_padded

    model, ids = build(family), left_padded(prompt(44)[0], prompt(29, seed=1)[0])
    stock = generate(model, ids, 6, num_beams=2)
    with enable(model, rule):
        assert_same(generate(model, ids, 6, num_beams=2), stock)


def test_layers_that_share_their_keys_stay_dense():
    kinds = ["sliding_attention", "full_attention"] * 3
    sizes = {"num_hidden_layers": 6, "layer_types": kinds, "num_kv_shared_layers": 2}
    stock = generated(model := build("gemma4_text", **sizes))
    with pytest.warns(UserWarning, match=r"layers \[3, 5\] stay dense: layer 3 shares keys"):
        check_enable(model, stock)
    assert check_capture(model).layers[:2] == (1, 3)


def test_the_probe_leaves_no_trace():
    model, state = tiny("gpt2").train(), torch.get_rng_state()
    layout.of(model)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_lora_and_a_compiled_module():
    peft = pytest.importorskip("peft")
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False}
    plain = generated(model := build("llama"))
    model = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    stock = generated(model)
    assert distance(stock, plain) > 0.05
    for wrapped in (model, torch.compile(model, backend="eager")):
        check_enable(wrapped, stock)
    check_capture(model)


def test_an_adapter_that_adds_tokens_runs_only_through_its_wrapper():
    peft = pytest.importorskip("peft")
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5)
    model = peft.get_peft_model(build("llama"), settings).eval()
    with warnings.catch_warnings(action="ignore"):
        check_enable(model, generated(model))
    with pytest.raises(ValueError, match="acts outside the model's layers"):
        capture(model, IDS[0], progress=False)


@pytest.mark.slow
def test_layers_that_are_compiled_one_by_one():
    stock = generated(model := build("llama", num_hidden_layers=2))
    for layer in model.model.layers:
        layer.compile(backend="eager")
    check_enable(model, stock)
    torch.compiler.reset()


@pytest.mark.parametrize("rest", ["cpu", "disk"])
def test_offloaded_weights(tmp_path, rest):
    pytest.importorskip("accelerate")
    stock = generated(model := build("llama"))
    model.save_pretrained(tmp_path / "model")
    places = {"model.embed_tokens": "disk", "model.layers": "disk", "model.rotary_emb": "cpu"}
    places |= {"model.norm": rest, "lm_head": rest}
    options = {"device_map": places, "offload_folder": tmp_path, "attn_implementation": "eager"}
    spread = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    check_enable(spread, stock)
    ours, theirs = (
        capture(x, IDS[0], progress=False, prefill=tmp_path / name)
        for x, name in ((spread, "a"), (model, "b"))
    )
    np.testing.assert_allclose(ours.layer(3).q, theirs.layer(3).q, atol=0.01)


def test_the_text_side_of_a_model_that_sees_pictures(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(
        **sizes, num_attention_heads=2, image_size=8, patch_size=4
    )
    parts = {"vision_config": vision, "text_config": build("llama").config, "image_token_id": 127}
    auto, config = transformers.AutoModelForImageTextToText, transformers.LlavaConfig(**parts)
    model = auto.from_config(config, attn_implementation="eager").eval()
    ids = torch.cat([torch.full((1, 4), 127), IDS], dim=1)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 8, 8), "max_new_tokens": 4}
    inputs |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    stock = torch.cat(model.generate(**inputs).logits)
    with enable(model, ALL) as run:
        assert distance(torch.cat(model.generate(**inputs).logits), stock) < 0.01
    assert len(run.table()) == 3 * census.LAYERS
    check_capture(model)


@pytest.mark.parametrize("kind", ["yarn", "dynamic", "linear"])
def test_scaled_rope_reaches_past_the_stated_window(kind):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    model = build("llama", max_position_embeddings=32, rope_parameters=rope)
    check_capture(model)
    if kind != "dynamic":
        with pytest.raises(ValueError, match="window of 128"):
            capture(model, prompt(129)[0], progress=False)


def test_dynamic_rope_does_not_carry_over_from_one_setting_to_the_next():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, ids = build("llama", max_position_embeddings=32, rope_parameters=rope), IDS[0].tolist()
    sample = ffd.evals.Sample("a", 0, ids[:40], continuation=ids[40:])
    assert ffd.evals.run(model, None, [sample], [EVERYTHING], progress=False).kl.max() < 1e-5


@pytest.mark.parametrize(("start", "crosses"), [(40, True), (49, True), (50, False)])
def test_an_evaluation_across_longropes_switch_is_refused(start, crosses):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 48}
    rope |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny("phi3", original_max_position_embeddings=48, rope_parameters=rope)
    ids = IDS[0].tolist()
    arguments = (
        model,
        None,
        [ffd.evals.Sample("a", 0, ids[:start], continuation=ids[start:])],
        [ALL],
    )
    if crosses:
        with pytest.raises(ValueError, match="LongRoPE"):
            ffd.evals.run(*arguments, progress=False)
    else:
        loss = torch.nn.functional.cross_entropy(
            model(IDS).logits[0, start - 1 : -1], IDS[0, start:]
        )
        rows = ffd.evals.run(*arguments, progress=False)
        assert math.log(rows.perplexity[0]) == pytest.approx(loss.item(), abs=1e-3)


@pytest.mark.parametrize(
    "ending", ["<think>{% if enable_thinking is false %}</think>{% endif %}", "<think>\n"]
)
def test_an_evaluations_answer_does_not_begin_inside_a_thought(real_model, monkeypatch, ending):
    tokenizer = real_model[1]
    monkeypatch.setattr(tokenizer, "chat_template", "{{ messages[0].content }} Answer: " + ending)
    (sample,) = ffd.evals.ruler(tokenizer, ["niah_single_1"], tokens=512, samples=1)
    assert [tokenizer.decode(sample.prompt).count(x) for x in ("<think>", "</think>")] == [1, 1]
    ids = text.token_ids(real_model[0], "a capture may think", tokenizer, chat=True)
    assert [tokenizer.decode(ids).count(x) for x in ("<think>", "</think>")] == [1, 0]


@torch.no_grad()
def test_scoring_a_text_warns_even_beside_generate():
    model = build("llama")
    with pytest.warns(UserWarning, match="1 of this run's forward passes"), enable(model, ALL):
        model(IDS[:, :TOKENS])
        generated(model)
    with pytest.warns(UserWarning, match="1 of this run's forward passes"), enable(model, ALL):
        generated(model)
        model(IDS, logits_to_keep=10)
        with pytest.raises(ValueError, match="already enabled"):
            capture(model, IDS[0], progress=False)
    with warnings.catch_warnings(action="error"), enable(model, ALL):  # a loop of the user's own
        caches = [getattr(model(IDS), models.cache_argument(model)) for _ in range(2)]
        for cache in caches:
            models.feed(model, IDS[:, :1], cache)


def test_results_are_not_resumed_under_another_adapter_or_rope(tmp_path):
    peft = pytest.importorskip("peft")

    def run(model, name):
        sample = ffd.evals.Sample("a", 0, IDS[0, :40].tolist(), continuation=[5, 6])
        ffd.evals.run(model, None, [sample], [ALL], output=tmp_path / name, progress=False)

    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build("llama"), settings).eval()
    model.add_adapter("b", settings)
    run(model, "a.jsonl")
    model.set_adapter("b")
    with pytest.raises(ValueError, match="setup"):
        run(model, "a.jsonl")
    run(build("llama"), "b.jsonl")
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="setup"):
        run(build("llama", rope_parameters=rope), "b.jsonl")


def test_the_positions_of_an_earlier_picture_do_not_linger():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    sizes = census.settings(transformers.Qwen2VLTextConfig()) | {"rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2}
    config = transformers.Qwen2VLConfig(text_config=sizes, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    sample = ffd.evals.Sample("a", 0, IDS[0, :40].tolist(), continuation=IDS[0, 40:].tolist())
    with torch.no_grad():
        loss = torch.nn.functional.cross_entropy(model(IDS).logits[0, 39:-1], IDS[0, 40:])
    model.model.rope_deltas = torch.tensor([[-9], [-7]])  # as a batch with pictures leaves it
    rows = ffd.evals.run(model, None, [sample], [ALL], progress=False)
    assert math.log(rows.perplexity[0]) == pytest.approx(loss.item(), abs=1e-3)

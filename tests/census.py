"""Build every causal architecture of transformers tiny, and hold `enable` and `capture` to it.

    python tests/census.py docs/supported-models.md     all of them, in about two minutes
    python tests/census.py - llama gpt_oss              some, printed

The truth is the stock model with its own eager attention.
"""

import math
import sys
import warnings
from pathlib import Path

import pandas as pd
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import ffd_lab as ffd

ALL = ffd.Config.centered(math.inf, page_size=16, bits=4)
TOKENS, STEPS, WINDOW, LAYERS = 70, 4, 32, 4
IDS = torch.randint(3, 100, (1, TOKENS + STEPS), generator=torch.Generator().manual_seed(0))
MOST_WEIGHTS = 60e6
NOT_BUILT = "not built"

# Each value goes to those of its settings that an architecture has.
_SMALL = {
    1: """n_group topk_group n_groups mamba_n_groups mamba_ngroups bos_token_id n_shared_experts
        first_k_dense_replace num_dense_layers decoder_start_token_id""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts
        linear_num_key_heads linear_num_value_heads num_global_key_value_heads
        swa_num_key_value_heads depth""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        swa_num_attention_heads""",
    8: "mamba_n_heads mamba_num_heads n_mamba_heads rotary_dim",
    16: """head_dim d_head kv_channels swa_head_dim linear_key_head_dim linear_value_head_dim
        mamba_d_head mamba_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size hidden_size_per_layer_input""",
    32: "global_head_dim",
    64: """hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim
        intermediate_size n_inner ffn_dim d_inner dff decoder_ffn_dim encoder_ffn_dim lru_width
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp dense_intermediate_size
        moe_shared_expert_intermediate_size""",
    128: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
    512: "max_position_embeddings n_positions max_seq_len max_target_positions",
    0: "pad_token_id",
    0.15: "initializer_range init_std",
}
SMALL = {name: value for value, names in _SMALL.items() for name in names.split()}
SMALL |= {"is_decoder": True, "eos_token_id": None, "use_cache": True}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")
WINDOWS = ("sliding_window", "attention_chunk_size", "sliding_window_size")
_MIXED = ["linear_attention", "full_attention"] * 2
OWN = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granitemoehybrid": {"layer_types": _MIXED},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def settings(config, depth=LAYERS):
    """Those that make a default config tiny, with one layer at least of each kind."""
    given = config.to_dict()
    found = {name: x for name, x in SMALL.items() if name in given}
    found |= {name: depth for name in (*DEPTHS, "encoder_layers") if name in given}
    layers = next((given[name] for name in DEPTHS if name in given), None)
    kinds = given.get("layer_types") or given.get("layers_block_type") or [0] * (layers or 0)
    found |= {name: WINDOW for name in WINDOWS if given.get(name) and len(set(kinds)) > 1}
    if given.get("kv_lora_rank"):
        found = {name: x for name, x in found.items() if name != "head_dim"}
        found["num_key_value_heads"] = 4
    firsts = {kinds.index(kind) for kind in kinds}
    chosen = sorted([*firsts, *(i for i in range(len(kinds)) if i not in firsts)][:depth])
    for name, x in given.items():
        if isinstance(x, list) and len(x) == len(kinds) >= depth:
            found[name] = [found.get(name, x[i]) for i in chosen]
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            needs = {key: x for key, x in part.to_dict().items() if key == "model_type"}
            found[name] = needs | settings(part) | OWN.get(part.model_type, {})
    return found


def build(family, auto=transformers.AutoModelForCausalLM, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    config = kind(**settings(kind()) | OWN.get(family, {}) | changes)
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_WEIGHTS:
            raise MemoryError("it stays large")
    torch.manual_seed(0)
    return auto.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def generated(model, **options):
    """The logits [STEPS, vocabulary] of `generate()`, steered along IDS."""
    output = model.generate(
        input_ids=IDS[:, :TOKENS],
        attention_mask=torch.ones(1, TOKENS, dtype=torch.long),
        max_new_tokens=STEPS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        forced_eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [int(IDS[0, len(so_far)])],
        **options,
    )
    return torch.cat(output.logits)


def distance(ours, theirs):
    return float((torch.as_tensor(ours) - theirs).norm() / theirs.norm())


def check_enable(model, stock, rule=ALL):
    with ffd.hf.enable(model, rule) as run:
        ours = generated(model)
    assert (gap := distance(ours, stock)) < 0.01, f"its logits are off by {gap:.2g}"
    assert len(run.table()), "no sparse step ran"


def check_evaluation(model):
    with torch.no_grad():
        stock = model(input_ids=IDS).logits[0, TOKENS - 1 : -1]
    ids = IDS[0].tolist()
    sample = ffd.evals.Sample("text", 0, ids[:TOKENS], continuation=ids[TOKENS:])
    rows = ffd.evals.run(model, None, [sample], [ALL], progress=False)
    expected = torch.nn.functional.cross_entropy(stock, IDS[0, TOKENS:], reduction="none")
    for losses in rows.losses:
        assert (gap := distance(losses, expected)) < 0.01, f"its losses are off by {gap:.2g}"


def check_capture(model):
    """The last token's weights in each layer must be those of one of the model's own softmaxes."""
    trace = ffd.hf.capture(model, IDS[0].tolist(), dtype="float32", progress=False)
    for layer, expected in stock_weights(model, trace).items():
        found = trace.explain(ffd.Config.centered(math.inf), layer).weights[0]
        assert (gap := min(distance(found, x) for x in expected)) < 1e-3, f"off by {gap:.2g}"
    return trace


def stock_weights(model, trace):
    """For each layer, the weights [Hq, T] of the last token in each softmax of that shape."""
    seen = []

    class Softmaxes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if function.__name__ == "softmax" and result.ndim == 4:
                seen.append(result[0, :, -1, : IDS.shape[1]].clone())
            return result

    with torch.no_grad(), Softmaxes():
        model(input_ids=IDS)
    shapes = {n: (trace.layer(n).q.shape[1], IDS.shape[1]) for n in trace.layers}
    return {n: [x for x in seen if x.shape == shape] for n, shape in shapes.items()}


def verdict(check, *arguments):
    try:
        with warnings.catch_warnings(action="ignore"):
            check(*arguments)
    except AssertionError as error:
        return f"WRONG: {error}"
    except Exception as error:
        frame = error.__traceback__
        while frame.tb_next:
            frame = frame.tb_next
        is_ours = frame.tb_frame.f_globals["__name__"].startswith("ffd_lab")
        return str(error) if is_ours and isinstance(error, ValueError) else f"CRASH: {error!r}"
    return "right"


def outcome(family):
    """The table's words for one architecture. A fault of ours is in capitals."""
    try:
        stock = generated(model := build(family))
        if not stock.isfinite().all():
            raise ArithmeticError("its logits are not finite")
    except Exception:
        return NOT_BUILT
    found = {
        "enable": verdict(check_enable, model, stock),
        "evaluations": verdict(check_evaluation, model),
        "capture": verdict(check_capture, model),
    }
    if len(set(found.values())) == 1:
        return found["enable"]
    return "; ".join(f"{door}: {words}" for door, words in found.items())


def page(outcomes):
    right, untried = (
        [f"`{x}`" for x in outcomes if outcomes[x] == words] for words in ("right", NOT_BUILT)
    )
    rest = {x: words for x, words in outcomes.items() if words not in ("right", NOT_BUILT)}
    table = pd.DataFrame(rest.items(), columns=["Architecture", "Why"])
    return f"""# Supported models

`python tests/census.py docs/supported-models.md` writes this page. It builds each causal \
architecture of transformers {transformers.__version__} with tiny random weights.
It then compares `enable`, an evaluation and `capture` with the model's own attention. \
[Which models work](models.md#which-models-work) explains the rules.

## Supported ({len(right)})

{", ".join(right)}

## Refused ({len(rest)})

{ffd.tables.to_markdown(table)}
## Not tried ({len(untried)})

The script could not build these small, or run them on text alone: {", ".join(untried)}
"""


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    outcomes = {}
    for family in sys.argv[2:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        outcomes[family] = outcome(family)
        print(family, outcomes[family], sep=": ", flush=True)
    if sys.argv[1] != "-":
        Path(sys.argv[1]).write_text(page(outcomes), "utf-8")
    sys.exit(any("WRONG" in x or "CRASH" in x for x in outcomes.values()))

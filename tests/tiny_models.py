"""Tiny random models of real families."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 1024, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
GQA = {"num_key_value_heads": 2, "intermediate_size": 64, "head_dim": 16}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
FAMILIES = {
    "llama": GQA,
    "mistral": GQA | {"sliding_window": None},
    "qwen2": GQA,
    "qwen3": GQA,
    "phi3": GQA,
    "gemma2": GQA | MIXED | {"attn_logit_softcapping": None, "query_pre_attn_scalar": 9},
    "gemma3_text": GQA | MIXED | {"query_pre_attn_scalar": 4},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 64},
}


def tiny(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def prompt(tokens, batch=1, seed=0):
    return torch.randint(2, 100, (batch, tokens), generator=torch.Generator().manual_seed(seed))

"""A whole model's step on a GPU, in `generate()` and as one CUDA graph.

The weights and the cache are random, so δ is chosen to keep a stated share of the tokens.
"""

import math
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

from ffd_lab.bench import baselines, decoders, machine
from ffd_lab.bench.decoders import Timed
from ffd_lab.bench.tokens import fastest, summary
from ffd_lab.bench.workloads import least_delta
from ffd_lab.config import Config
from ffd_lab.hf import enable, graph, hooks, models

_LLAMA_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
}
_LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_TINY: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY |= {"vocab_size": 64}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 1, "initializer_range": 0.2}
_WEIGHT_BYTES, _TOKEN_BYTES = 16e9, 32 * 8 * 128 * 4  # of Llama-8B, and of its dense cache
_LONGEST, _SHORTEST = 1 << 18, 1 << 12
_KEPT = 0.05


def rows(log: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """With no GPU, a tiny model goes through `generate()` in the interpreter, untimed."""
    on_gpu = torch.cuda.is_available()
    sizes, tokens, steps, halvings = (
        (_LLAMA_8B, _fitting(), 32, 10) if on_gpu else (_TINY, 140, 2, 1)
    )
    if on_gpu and tokens < _SHORTEST:
        log("A model of Llama-8B's shape does not fit on this card, and was left out.")
        return
    model, prefilled = _random(sizes, tokens - steps - 1, "cuda" if on_gpu else "cpu")
    ids = np.random.default_rng(0).integers(sizes["vocab_size"], size=tokens).tolist()
    trial, sparse = ids[: tokens - steps + 2], partial(decoders.sparse, model, prefilled)
    delta = least_delta(
        lambda x: sparse(Config.fast(x), trial, backend="triton").kept >= _KEPT, halvings
    )
    config, truth = Config.fast(delta), decoders.stock(model, prefilled, trial).logits
    form, dense = fastest("dense attention", decoders.dense(model, prefilled, False), trial, truth)
    contenders = {
        ("generate", "stock"): partial(decoders.stock, model, prefilled, ids),
        ("generate", f"dense, {form}"): partial(dense, ids),
        ("generate", "ffd"): partial(sparse, config, ids, backend="triton"),
    }
    if on_gpu:
        contenders["graph", f"dense, {form}"] = partial(dense_graph, model, prefilled, form, steps)
        contenders["graph", "ffd"] = partial(sparse_graph, model, prefilled, config, steps)
    shared = {"data": "synthetic", "tokens": tokens, "config": repr(config)}
    for (how, attention), contender in contenders.items():
        try:
            found = summary([contender()])
        except Exception as error:
            if attention == "ffd":
                raise
            log(f"The rival {how} with {attention} was left out: {error}")
            continue
        found = found if on_gpu else dict.fromkeys(found, math.nan) | {"kept": found["kept"]}
        yield {"step": how, "attention": attention} | found | shared | machine.describe("triton")


@torch.no_grad()
def sparse_graph(model: Any, prefilled: Any, config: Config, steps: int) -> Timed:
    token, cache = torch.zeros((1, 1), dtype=torch.long, device=model.device), deepcopy(prefilled)
    with enable(model, config, backend="triton") as run:
        models.feed(model, token, cache)
        timed = _replayed(partial(run.cuda_graph(cache, steps), token), steps)
    return timed._replace(kept=run.reads.sealed_kept_fraction)


@torch.no_grad()
def dense_graph(model: Any, prefilled: Any, form: str, steps: int) -> Timed:
    """Every replay is the same step again, which takes as long as the next would."""
    token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    cache, logits = decoders.with_room(prefilled), []
    position = token + cache.get_seq_length()

    def step() -> None:
        logits.append(models.feed(model, token, cache, position_ids=position)[0])

    def replay() -> torch.Tensor:
        captured()
        return logits[-1]

    detach = hooks.attach(model, decoders.attention_by(baselines.forms("triton")[form]))
    try:
        step()  # compiles
        cache.crop(-1)
        captured = graph.capture(step, model.device)
    finally:
        detach()
    return _replayed(replay, steps)


def _replayed(step: Callable[[], torch.Tensor], steps: int) -> Timed:
    logits, stamps = [], [time.perf_counter()]
    for _ in range(steps):
        logits.append(step()[0].to("cpu", copy=True))  # which waits, as sampling would
        stamps.append(time.perf_counter())
    return Timed(np.diff(stamps), torch.stack(logits))


def _fitting() -> int:
    """The longest power of two whose dense cache fits beside the weights."""
    torch.cuda.empty_cache()
    room = (torch.cuda.mem_get_info()[0] - _WEIGHT_BYTES) / (1.4 * _TOKEN_BYTES)
    return min(_LONGEST, 1 << int(math.log2(max(1, room))))


def _random(sizes: dict[str, Any], tokens: int, device: str) -> tuple[Any, Any]:
    """A model and a cache whose layers share one pair of tensors, until a contender copies it."""
    torch.manual_seed(0)
    config = LlamaConfig(**sizes, max_position_embeddings=2 * _LONGEST)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        shape = 1, config.num_key_value_heads, tokens, config.head_dim
        k, v = (torch.randn(shape, dtype=model.dtype) for _ in range(2))
    cache = DynamicCache(config=config)
    for layer in cache.layers:
        layer.lazy_initialization(k, v)
        layer.keys, layer.values = k, v
    return model, cache

"""Tokens a second from a model's own `generate()`."""

import time
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from ffd_lab._checks import check_integer
from ffd_lab._files import PathLike
from ffd_lab.bench import machine
from ffd_lab.config import Config
from ffd_lab.methods.registry import MethodLike, get

_CONTENDERS = ("stock", "preallocated", "ffd")


def generation(
    model: Any,
    tokenizer: Any,
    text: str,
    *,
    tokens: int = 8192,
    new_tokens: int = 128,
    config: MethodLike | None = None,
    rounds: int = 3,
    prefill: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Time `new_tokens` after a shared prefill: stock, with a preallocated cache, and with FFD.

    All three are steered to go on with the text itself, so they do the same work on real text.
    `tokens_per_s` covers the whole call, in which FFD also packs the cache; `later_step_ms` is
    the median step after the first. `prefill` is a file, as for `hf.capture`.
    """
    from ffd_lab.hf import enable, models, prefills

    config = get(Config.centered() if config is None else config)
    if config.kernel_config is None:
        raise ValueError(f"{config.name} has no kernel, so its speed says nothing")
    models.check_model(model)
    models.check_window(model, check_integer("tokens", tokens, low=4))
    start = tokens - check_integer("new_tokens", new_tokens, 2, tokens - 2)
    ids = tokenizer(text, verbose=False)["input_ids"][:tokens]
    if len(ids) < tokens:
        raise ValueError(f"text has {len(ids):,} tokens, and tokens is {tokens:,}")
    turns = _CONTENDERS * check_integer("rounds", rounds, low=1)
    prefilled: Any = (
        prefills.cache_of(model, ids, prefill, start - 1, progress) if prefill else None
    )
    if rest := ids[prefilled.get_seq_length() if prefill else 0 : start - 1]:
        with torch.no_grad():
            _, prefilled = models.feed(model, torch.tensor([rest]), prefilled)
    with enable(model, config):  # compiles the kernel
        _step_seconds(model, ids[: start + 2], start, deepcopy(prefilled))
    steps: dict[str, list[np.ndarray]] = {name: [] for name in _CONTENDERS}
    for name in tqdm(turns, desc="generate", disable=not progress):
        cache = (
            _preallocated(model, prefilled, tokens)
            if name == "preallocated"
            else deepcopy(prefilled)
        )
        with enable(model, config) if name == "ffd" else nullcontext() as handle:
            steps[name].append(_step_seconds(model, ids, start, cache))
        kept = handle.reads.sealed_kept_fraction if handle else 1.0  # the last turn is FFD's
    rates = {name: new_tokens / np.sum(times, axis=1) for name, times in steps.items()}
    where = machine.describe("triton" if model.device.type == "cuda" else "cpu")
    return pd.DataFrame(
        {
            "cache": name,
            "tokens_per_s": np.median(rates[name]),
            "slowest": rates[name].min(),
            "fastest": rates[name].max(),
            "over_stock": np.median(rates[name]) / np.median(rates["stock"]),
            "first_step_ms": np.median(np.array(times)[:, 0]) * 1e3,
            "later_step_ms": np.median(np.array(times)[:, 1:]) * 1e3,
            "kept": kept if name == "ffd" else 1.0,
            **{"tokens": tokens, "new_tokens": new_tokens, "config": config._spelled()},
            **models.describe(model),
            **where,
        }
        for name, times in steps.items()
    )


def _step_seconds(model: Any, ids: list[int], start: int, cache: Any) -> np.ndarray:
    from ffd_lab.hf import models

    def steer(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, ids[so_far.shape[1]]] = torch.inf
        if scores.is_cuda:
            torch.cuda.synchronize()
        stamps.append(time.perf_counter())
        return scores

    prompt = torch.tensor([ids[:start]], device=model.device)
    options = {"do_sample": False, "max_new_tokens": len(ids) - start, "eos_token_id": None}
    options |= {"disable_compile": True, models.cache_argument(model): cache}
    stamps = [time.perf_counter()]
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), logits_processor=[steer], **options
    )
    return np.diff(stamps)


def _preallocated(model: Any, prefilled: Any, tokens: int) -> Any:
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=tokens)
    for index, layer in enumerate(prefilled.layers):
        if layer.is_sliding:
            raise ValueError("this benchmark cannot preallocate a model with sliding-window layers")
        cache.update(layer.keys, layer.values, index)
    return cache

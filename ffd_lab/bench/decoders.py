"""Ways to go on with a text from a prefilled cache, each timed step by step.

A decoder takes the ids of the whole text. Its steps read those that the cache lacks, but for the
last, so all decoders do the same work.
"""

import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import StaticCache

from ffd_lab.bench import baselines
from ffd_lab.hf import compiled, enable, hooks, layout, models
from ffd_lab.hf.memory import MemoryLayer


class Timed(NamedTuple):
    seconds: np.ndarray  # [steps]
    logits: torch.Tensor  # [steps, vocabulary]
    kept: float = 1.0


Decoder = Callable[[list[int]], Timed]


def stock(model: Any, prefilled: Any, ids: list[int]) -> Timed:
    return _generate(model, deepcopy(prefilled), ids)


def preallocated(model: Any, prefilled: Any, ids: list[int]) -> Timed:
    cache = StaticCache(config=model.config, max_cache_len=len(ids))
    for index, layer in enumerate(prefilled.layers):
        cache.update(layer.keys, layer.values, index)
    return _generate(model, cache, ids)


def sparse(model: Any, prefilled: Any, config: Any, ids: list[int], **options: Any) -> Timed:
    with enable(model, config, **options) as run:
        timed = _generate(model, deepcopy(prefilled), ids)
    return timed._replace(kept=run.reads.sealed_kept_fraction)


def dense(model: Any, prefilled: Any, compiles: bool) -> dict[str, Decoder]:
    """FFD's own way through the model, with each form of dense attention in place of its kernel."""

    def decode(form: baselines.Form, ids: list[int]) -> Timed:
        detach = hooks.attach(model, attention_by(form), steps=compiled.Steps(model, compiles))
        try:
            return _generate(model, with_room(prefilled), ids)
        finally:
            detach()

    forms = baselines.forms("triton" if model.device.type == "cuda" else "cpu")
    return {x: partial(decode, forms[x]) for x in forms if x not in baselines.COPYING}


def attention_by(form: baselines.Form) -> Callable[[hooks.Call], torch.Tensor]:
    def attend(call: hooks.Call) -> torch.Tensor:
        if call.mask is not None or call.sink_logits is not None:
            return call.dense()
        q = call.q[:, :, 0] * (call.scale * call.q.shape[3] ** 0.5)
        return form(q.contiguous(), call.k, call.v)().reshape(q.shape).to(q.dtype)[:, None]

    return attend


def with_room(prefilled: Any) -> Any:
    """A copy of the cache that a step does not copy again."""
    cache = deepcopy(prefilled)
    for index, layer in enumerate(cache.layers):
        if not layer.is_sliding:
            MemoryLayer.of(cache, index)
    return cache


def _generate(model: Any, cache: Any, ids: list[int]) -> Timed:
    def steer(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores[0].to("cpu", copy=True))  # which waits for a GPU
        scores[:, ids[so_far.shape[1]]] = torch.inf
        stamps.append(time.perf_counter())
        return scores

    models.reset_rope(model)
    start, logits = (
        int(cache.get_seq_length(min(layout.of(model).attention))) + 1,
        list[torch.Tensor](),
    )
    prompt = torch.tensor([ids[:start]], device=models.device(model))
    options: dict[str, Any] = {"do_sample": False}
    options |= {"max_new_tokens": len(ids) - start, "eos_token_id": None}
    options |= {"repetition_penalty": 1.0, "forced_eos_token_id": None, "disable_compile": True}
    options |= {models.cache_argument(model): cache, "attention_mask": torch.ones_like(prompt)}
    stamps = [time.perf_counter()]
    model.generate(prompt, logits_processor=[steer], **options)
    return Timed(np.diff(stamps), torch.stack(logits))

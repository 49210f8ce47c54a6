"""Ways to go on with a text from a prefilled cache, each timed step by step.

A decoder takes the ids of the whole text. Its steps read those that the cache lacks, but for the
last, so all decoders do the same work.
"""

import ctypes
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from transformers import Cache, PreTrainedModel, StaticCache

from ffd_lab import _arrays
from ffd_lab.bench import baselines
from ffd_lab.config import Config
from ffd_lab.hf import compiled, enable, hooks, layout, models
from ffd_lab.hf.caches import MemoryLayer
from ffd_lab.methods.registry import MethodLike

_F16, _Q8_0 = 1, 8  # ggml's numbers for these types, which GGUF files fix
_FLOAT_FILES = 0, 1, 32  # and llama.cpp's for files in float32, float16 and bfloat16
# Whether llama.cpp uses flash attention, and the types of its keys and values.
_LLAMA_CPP = {
    "16-bit cache": (False, _F16, _F16),
    "8-bit keys": (False, _Q8_0, _F16),
    "flash attention, 16-bit cache": (True, _F16, _F16),
    "flash attention, 8-bit cache": (True, _Q8_0, _Q8_0),
}
_PREFIX = 12  # bytes of a saved sequence before its number of tokens
_CELL = 12  # bytes for a token: its position, and the one sequence that it is in


class Timed(NamedTuple):
    seconds: np.ndarray  # [steps]
    logits: torch.Tensor  # [steps, vocabulary]
    kept: float = 1.0


Decoder = Callable[[list[int]], Timed]


def stock(model: PreTrainedModel, prefilled: Cache, ids: list[int]) -> Timed:
    return _generate(model, deepcopy(prefilled), ids)


def preallocated(model: PreTrainedModel, prefilled: Cache, ids: list[int]) -> Timed:
    cache = StaticCache(config=model.config, max_cache_len=len(ids))
    for index, layer in enumerate(prefilled.layers):
        cache.update(layer.keys, layer.values, index)
    return _generate(model, cache, ids)


def sparse(
    model: PreTrainedModel, prefilled: Cache, config: MethodLike, ids: list[int], **options: Any
) -> Timed:
    with enable(model, config, **options) as run:
        timed = _generate(model, deepcopy(prefilled), ids)
    return timed._replace(kept=run.reads.sealed_kept_fraction)


def dense(model: PreTrainedModel, prefilled: Cache, compiles: bool) -> dict[str, Decoder]:
    """FFD's own way through the model, with each form of dense attention in place of its kernel."""

    def decode(form: baselines.Form, ids: list[int]) -> Timed:
        with compiled.CompilableAttachment(model, _attention_by(form), compiles):
            return _generate(model, _growable_copy(prefilled), ids)

    forms = baselines.forms("triton" if model.device.type == "cuda" else "cpu")
    return {x: partial(decode, forms[x]) for x in forms if x not in baselines.COPYING}


@torch.no_grad()
def sparse_graph(model: PreTrainedModel, prefilled: Cache, config: Config, steps: int) -> Timed:
    """FFD's step as one CUDA graph."""
    token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    cache = deepcopy(prefilled)
    with enable(model, config, backend="triton") as run:
        models.feed(model, token, cache)
        timed = _replayed(partial(run.cuda_graph(cache, steps), token), steps)
    return timed._replace(kept=run.reads.sealed_kept_fraction)


@torch.no_grad()
def dense_graph(model: PreTrainedModel, prefilled: Cache, form: str, steps: int) -> Timed:
    """A dense step as one CUDA graph. Each replay is that step again, which takes just as long."""
    token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
    cache = _growable_copy(prefilled)
    logits = []
    position = token + cache.get_seq_length()

    def step() -> None:
        logits.append(models.feed(model, token, cache, position_ids=position)[0])

    def replay() -> torch.Tensor:
        captured()
        return logits[-1]

    with hooks.Attachment(model, _attention_by(baselines.forms("triton")[form])):
        step()  # compiles
        cache.crop(-1)
        captured = compiled.capture_graph(step, model.device)
    return _replayed(replay, steps)


def gguf(path: Path, prefilled: Cache) -> dict[str, Decoder]:
    """llama.cpp on a GGUF file of the model, by the name of its settings.

    It does not read the text itself, which would take it as long again. It is handed the same keys
    and values as the other decoders, in the format in which it saves a sequence.
    """
    return {name: partial(_in_llama_cpp, path, prefilled, *x) for name, x in _LLAMA_CPP.items()}


def with_8_bit_weights(path: Path, folder: Path) -> Path | None:
    """A copy of a GGUF file in Q8_0, in `folder`. None if its weights are quantized already."""
    import llama_cpp

    copy = folder / path.name
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
    with closing(llama_cpp.Llama(str(path), n_ctx=8, verbose=False)) as llama:
        kind = int(llama.metadata.get("general.file_type", 0))
    if kind not in _FLOAT_FILES:
        return None
    if llama_cpp.llama_model_quantize(bytes(path), bytes(copy), ctypes.byref(options)):
        raise ValueError(f"llama.cpp could not quantize {path}")
    return copy


def _attention_by(form: baselines.Form) -> hooks.Attend:
    def attend(call: hooks.AttentionCall) -> torch.Tensor:
        # Some versions of transformers build a mask during every capture. These texts need none.
        is_masked = call.mask is not None and not _arrays.in_graph_capture(call.q)
        if is_masked or call.sink_logits is not None:
            return call.dense()
        q = call.q[:, :, 0] * (call.scale * call.q.shape[3] ** 0.5)
        return form(q.contiguous(), call.k, call.v)().reshape(q.shape).to(q.dtype)[:, None]

    return attend


def _growable_copy(prefilled: Cache) -> Cache:
    """A copy of the cache that a step does not copy again."""
    cache = deepcopy(prefilled)
    for index, layer in enumerate(cache.layers):
        if not layer.is_sliding:
            MemoryLayer.of(cache, index)
    return cache


def _generate(model: PreTrainedModel, cache: Cache, ids: list[int]) -> Timed:
    def steer(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores[0].to("cpu", copy=True))  # which waits for a GPU
        scores[:, ids[so_far.shape[1]]] = torch.inf
        stamps.append(time.perf_counter())
        return scores

    models.reset_rope(model)
    start = int(cache.get_seq_length(min(layout.of(model).attention))) + 1
    logits: list[torch.Tensor] = []
    prompt = torch.tensor([ids[:start]], device=models.device(model))
    options = {
        models.cache_argument(model): cache,
        "attention_mask": torch.ones_like(prompt),
        "max_new_tokens": len(ids) - start,
        "use_cache": True,  # training leaves it off in a model's own settings
        "num_beams": 1,
        "do_sample": False,
        "eos_token_id": None,
        "forced_eos_token_id": None,
        "repetition_penalty": 1.0,
        "disable_compile": True,
    }
    stamps = [time.perf_counter()]
    model.generate(prompt, logits_processor=[steer], **options)
    return Timed(np.diff(stamps), torch.stack(logits))


def _replayed(step: Callable[[], torch.Tensor], steps: int) -> Timed:
    logits = []
    stamps = [time.perf_counter()]
    for _ in range(steps):
        logits.append(step()[0].to("cpu", copy=True))  # which waits, as sampling would
        stamps.append(time.perf_counter())
    return Timed(np.diff(stamps), torch.stack(logits))


def _in_llama_cpp(
    path: Path, prefilled: Cache, flash: bool, type_k: int, type_v: int, ids: list[int]
) -> Timed:
    import llama_cpp

    options = {"flash_attn": flash, "type_k": type_k, "type_v": type_v, "verbose": False}
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    with patch.dict(os.environ, LLAMA_ATTN_ROT_DISABLE="1"):  # it would expect rotated keys
        llama = llama_cpp.Llama(str(path), n_ctx=len(ids), **options, **threads)
    with closing(llama):
        if max(ids) >= llama.n_vocab():
            raise ValueError(f"{path} is another model, with a smaller vocabulary")
        llama.eval(ids[:1])
        _load_sequence(llama, prefilled, flash, type_k, type_v)
        llama.n_tokens = prefilled.get_seq_length()
        logits = []
        stamps = [time.perf_counter()]
        for token in ids[llama.n_tokens : -1]:
            llama.eval([token])
            latest = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
            logits.append(np.ctypeslib.as_array(latest, (llama.n_vocab(),)).copy())
            stamps.append(time.perf_counter())
    return Timed(np.diff(stamps), torch.from_numpy(np.stack(logits)))


def _load_sequence(llama: Any, prefilled: Cache, flash: bool, type_k: int, type_v: int) -> None:
    """Give llama.cpp the cache. The headers, which vary by version, come from its own one token."""
    import llama_cpp

    own = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llama.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(llama.ctx, own, len(own), 0)
    in_pairs = llama_cpp.llama_model_rope_type(llama.model) == llama_cpp.LLAMA_ROPE_TYPE_NORM

    def layers(tokens: int) -> Iterator[bytes]:
        for layer in prefilled.layers:
            k = layer.keys[0, :, :tokens]
            yield _ggml_rows(k.unflatten(2, (2, -1)).mT.flatten(2) if in_pairs else k, type_k)
        for layer in prefilled.layers:
            v = layer.values[0, :, :tokens]
            yield _ggml_rows(v, type_v) if flash else _ggml_columns(v)

    tokens = prefilled.get_seq_length()
    cells = np.stack([np.arange(tokens), np.ones(tokens), np.zeros(tokens)], axis=1).astype("<i4")
    header = bytes(own)[_PREFIX + 4 + _CELL : len(own) - sum(map(len, layers(1)))]
    start = bytes(own)[:_PREFIX] + struct.pack("<I", tokens) + cells.tobytes() + header
    state = bytearray().join([start, *layers(tokens)])
    given = (ctypes.c_uint8 * len(state)).from_buffer(state)
    if llama_cpp.llama_state_seq_set_data(llama.ctx, given, len(state), 0) != len(state):
        raise ValueError("llama.cpp did not take the model's keys and values: is it another model?")


def _ggml_rows(x: torch.Tensor, kind: int) -> bytes:
    """x [Hkv, T, D] as a row for each token."""
    rows = x.transpose(0, 1).flatten(1).float()
    if kind == _F16:
        data = rows.half().view(torch.uint8)
    else:  # a float16 scale and 32 bytes
        blocks = rows.unflatten(1, (-1, 32))
        scales = blocks.abs().amax(dim=2, keepdim=True) / 127
        parts = scales.half(), (blocks / scales).nan_to_num().round().to(torch.int8)
        data = torch.cat([part.view(torch.uint8) for part in parts], dim=2).flatten(1)
    return struct.pack("<iQ", kind, data.shape[1]) + data.numpy().tobytes()


def _ggml_columns(x: torch.Tensor) -> bytes:
    columns = x.mT.flatten(0, 1).half()
    return struct.pack("<iII", _F16, 2, len(columns)) + columns.numpy().tobytes()

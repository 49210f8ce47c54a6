"""llama.cpp as a rival for a whole model. It needs the package llama-cpp-python.

It does not read the text itself, which would take it as long again. It is handed the same keys
and values as the other contenders, in the format in which it saves a sequence.
"""

import ctypes
import os
import struct
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import llama_cpp
import numpy as np
import torch

from ffd_lab.bench.decoders import Decoder, Timed

_F16, _Q8_0 = llama_cpp.GGML_TYPE_F16, llama_cpp.GGML_TYPE_Q8_0
_SETTINGS = {
    "16-bit cache": (False, _F16, _F16),
    "8-bit keys": (False, _Q8_0, _F16),
    "flash attention, 16-bit cache": (True, _F16, _F16),
    "flash attention, 8-bit cache": (True, _Q8_0, _Q8_0),
}
_PREFIX = 12  # bytes of a saved sequence before its number of tokens
_CELL = 12  # bytes for a token: its position, and the one sequence that it is in


def decoders(path: Path, prefilled: Any) -> dict[str, Decoder]:
    """For a GGUF file of the model whose cache is `prefilled`, by the name of their settings."""
    return {name: partial(_decode, path, prefilled, *x) for name, x in _SETTINGS.items()}


def _decode(
    path: Path, prefilled: Any, flash: bool, type_k: int, type_v: int, ids: list[int]
) -> Timed:
    options = {"flash_attn": flash, "type_k": type_k, "type_v": type_v, "verbose": False}
    threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
    with patch.dict(os.environ, LLAMA_ATTN_ROT_DISABLE="1"):  # it would expect rotated keys
        llama = llama_cpp.Llama(str(path), n_ctx=len(ids), **options, **threads)
    with closing(llama):
        if max(ids) >= llama.n_vocab():
            raise ValueError(f"{path} is another model, with a smaller vocabulary")
        llama.eval(ids[:1])
        _restore(llama, prefilled, flash, type_k, type_v)
        llama.n_tokens, logits, stamps = prefilled.get_seq_length(), [], [time.perf_counter()]
        for token in ids[llama.n_tokens : -1]:
            llama.eval([token])
            latest = llama_cpp.llama_get_logits_ith(llama.ctx, -1)
            logits.append(np.ctypeslib.as_array(latest, (llama.n_vocab(),)).copy())
            stamps.append(time.perf_counter())
    return Timed(np.diff(stamps), torch.from_numpy(np.stack(logits)))


def _restore(llama: Any, prefilled: Any, flash: bool, type_k: int, type_v: int) -> None:
    """The headers are those of the one token that it holds, so they suit its version."""
    own = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(llama.ctx, 0))()
    llama_cpp.llama_state_seq_get_data(llama.ctx, own, len(own), 0)
    in_pairs = llama_cpp.llama_model_rope_type(llama.model) == llama_cpp.LLAMA_ROPE_TYPE_NORM

    def layers(tokens: int) -> Iterator[bytes]:
        for layer in prefilled.layers:
            k = layer.keys[0, :, :tokens]
            yield _rows(k.unflatten(2, (2, -1)).mT.flatten(2) if in_pairs else k, type_k)
        for layer in prefilled.layers:
            v = layer.values[0, :, :tokens]
            yield _rows(v, type_v) if flash else _columns(v)

    tokens = prefilled.get_seq_length()
    cells = np.stack([np.arange(tokens), np.ones(tokens), np.zeros(tokens)], axis=1).astype("<i4")
    header = bytes(own)[_PREFIX + 4 + _CELL : len(own) - sum(map(len, layers(1)))]
    start = bytes(own)[:_PREFIX] + struct.pack("<I", tokens) + cells.tobytes() + header
    state = bytearray().join([start, *layers(tokens)])
    given = (ctypes.c_uint8 * len(state)).from_buffer(state)
    if llama_cpp.llama_state_seq_set_data(llama.ctx, given, len(state), 0) != len(state):
        raise ValueError("llama.cpp did not take the model's keys and values: is it another model?")


def _rows(x: torch.Tensor, kind: int) -> bytes:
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


def _columns(x: torch.Tensor) -> bytes:
    columns = x.mT.flatten(0, 1).half()
    return struct.pack("<iII", _F16, 2, len(columns)) + columns.numpy().tobytes()

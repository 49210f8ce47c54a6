"""llama.cpp's two kinds of attention, as dense forms. They need the package llama-cpp-python."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}  # enum ggml_type
_SPARE_BYTES = 16 << 20  # for the graph and the threads' working memory


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


_ARGUMENTS: dict[str, list] = {
    "init": [_Memory],
    "free": [c_void_p],
    "new_tensor_3d": [c_void_p, c_int, c_int64, c_int64, c_int64],
    "get_data": [c_void_p],
    "mul_mat": [c_void_p] * 3,
    "soft_max_ext": [c_void_p] * 3 + [c_float] * 2,
    "flash_attn_ext": [c_void_p] * 5 + [c_float] * 3,
    "new_graph": [c_void_p],
    "build_forward_expand": [c_void_p] * 2,
    "graph_compute_with_ctx": [c_void_p, c_void_p, c_int],
}


def _call(name: str, *arguments: Any) -> Any:
    return _function(name)(*arguments)


@cache
def _function(name: str) -> Any:
    from llama_cpp._ggml import libggml

    libggml.ggml_cpu_init()
    return ctypes.CFUNCTYPE(c_void_p, *_ARGUMENTS[name])((f"ggml_{name}", libggml))


class _Graph:
    """Tensors and operations in one piece of memory. Calling it gives the result [heads, D]."""

    def __init__(self, size: int) -> None:
        self._context = _call("init", _Memory(size + _SPARE_BYTES, None, False))
        weakref.finalize(self, _call, "free", self._context)

    def node(self, operation: str, *arguments: Any) -> int:
        return _call(operation, self._context, *arguments)

    def copy(self, x: Tensor) -> int:
        """Of x [heads, rows, columns]."""
        tensor = self.node("new_tensor_3d", _TYPES[x.dtype], *x.shape[::-1])
        _view(tensor, x).copy_(x)
        return tensor

    def giving(self, output: int, like: Tensor) -> Callable[[], Tensor]:
        _call("build_forward_expand", graph := self.node("new_graph"), output)
        result = _view(output, like)

        def call(alive: _Graph = self) -> Tensor:
            work = _call("init", _Memory(len(room), room.data_ptr(), False))
            _call("graph_compute_with_ctx", work, graph, torch.get_num_threads())
            _call("free", work)
            return result.clone()

        room = torch.empty(_SPARE_BYTES, dtype=torch.uint8)
        return call


def _view(tensor: int, like: Tensor) -> Tensor:
    memory = (ctypes.c_byte * like.nbytes).from_address(_call("get_data", tensor))
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def llama_cpp_products(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """Its default: two products, with the values stored transposed."""
    q, k, v = q.float().flatten(0, 1)[:, None], k.flatten(0, 1), v.flatten(0, 1)
    graph = _Graph(k.nbytes + v.nbytes + 8 * len(q) * k.shape[1])
    scores = graph.node("mul_mat", graph.copy(k), graph.copy(q))
    weights = graph.node("soft_max_ext", scores, None, q.shape[2] ** -0.5, 0)
    return graph.giving(graph.node("mul_mat", graph.copy(v.mT), weights), q)


def llama_cpp_flash(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    q, k, v = q.float().flatten(0, 1)[:, None], k.flatten(0, 1), v.flatten(0, 1)
    graph = _Graph(k.nbytes + v.nbytes)
    inputs = [graph.copy(x) for x in (q, k, v)]
    return graph.giving(graph.node("flash_attn_ext", *inputs, None, q.shape[2] ** -0.5, 0, 0), q)

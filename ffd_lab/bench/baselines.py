"""Dense decode attention in every form worth racing. Each takes q [B, Hq, D], k, v [B, Hkv, T, D]
and returns the step as a call, with any change of layout already done."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ffd_lab.bench import ggml

Form = Callable[[Tensor, Tensor, Tensor], Callable[[], Tensor]]
COPYING = ("flash_attn", "llama_cpp_products", "llama_cpp_flash")  # k and v, to their own layout


def _as_rows(q: Tensor, k: Tensor) -> Tensor:
    return q.view(*k.shape[:2], -1, q.shape[-1])


def sdpa_gqa(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """The usual call. It reads each KV head once for each of its query heads."""
    return partial(sdpa, q[:, :, None], k, v, enable_gqa=True)


def sdpa_rows(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """A group's query heads passed as G query rows, so that each KV head is read once."""
    return partial(sdpa, _as_rows(q, k), k, v)


def sdpa_split(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """`sdpa_rows` on a piece of the tokens for each thread, for when there are few KV heads."""
    pieces, dim = torch.get_num_threads(), k.shape[-1]
    while k.shape[2] % pieces:
        pieces -= 1
    rows = _as_rows(q, k).flatten(0, 1)[:, None].expand(-1, pieces, -1, -1).contiguous()
    k, v = (x.view(len(rows), pieces, -1, dim) for x in (k, v))

    def call() -> Tensor:
        parts, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(rows, k, v)
        return (parts * lse.softmax(dim=1)[..., None]).sum(dim=1)

    return call


def matmul(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    rows = _as_rows(q, k) * q.shape[-1] ** -0.5
    return lambda: (rows @ k.mT).softmax(dim=-1) @ v


def _with_backend(backend: SDPBackend, form: Form) -> Form:
    def prepare(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
        step = form(q, k, v)

        def call() -> Tensor:
            with sdpa_kernel(backend):
                return step()

        return call

    return prepare


def triton_split(programs: int, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    from ffd_lab.kernels.gpu.dense import dense_decode

    return partial(dense_decode, q, k, v, programs)


def flash_attn(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    from flash_attn import flash_attn_with_kvcache

    k, v = (x.transpose(1, 2).contiguous() for x in (k, v))
    return partial(flash_attn_with_kvcache, q[:, None], k, v)


def flashinfer(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    from flashinfer import single_decode_with_kv_cache

    # Sequences of one length are to attention just more heads.
    heads = (x.flatten(0, 1) for x in (q, k, v))
    return partial(single_decode_with_kv_cache, *heads, kv_layout="HND", use_tensor_cores=True)


def forms(backend: str) -> dict[str, Form]:
    """The forms to race against a back end, by name."""
    everywhere: dict[str, Form] = {"sdpa_rows": sdpa_rows, "sdpa_gqa": sdpa_gqa, "matmul": matmul}
    if backend != "triton":
        theirs = (ggml.llama_cpp_products, ggml.llama_cpp_flash) if find_spec("llama_cpp") else ()
        return everywhere | {form.__name__: form for form in (sdpa_split, *theirs)}
    found = everywhere | {f"triton_split_{n}": partial(triton_split, n) for n in (2, 4, 8)}
    for name in ("CUDNN", "FLASH", "EFFICIENT"):
        for form in (sdpa_rows, sdpa_gqa):
            chosen = getattr(SDPBackend, f"{name}_ATTENTION")
            found[f"{form.__name__}_{name.lower()}"] = _with_backend(chosen, form)
    return found | {f.__name__: f for f in (flash_attn, flashinfer) if find_spec(f.__name__)}

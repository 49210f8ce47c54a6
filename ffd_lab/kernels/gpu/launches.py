"""The launches of an append and of a step. Each is prepared once, and then costs little Python."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ffd_lab.kernels.gpu import append, kernel, softmax, threshold
from ffd_lab.kernels.gpu.tuning import Launch

if TYPE_CHECKING:
    from ffd_lab.kernels.gpu.store import TritonStore

_MOST_REGISTERS = 255
# What a step gives: the output, the marks, the tallies, and the skipped mass if it compensates.
Outcome = tuple[Tensor, Tensor, Tensor, Tensor | None]


def of_append(
    store: "TritonStore", k: Tensor, v: Tensor, counts: list[int]
) -> Callable[[Tensor, Tensor], None]:
    """For these counts, and for keys and values that lie as k and v [B, Hkv, T, D] do."""
    cache, bind, size = store.arguments(), store.device.bind, store.config.page_size
    tokens, rows, ragged = max(counts), store.batch * store.kv_heads, None
    if min(counts) != tokens:
        ragged = torch.tensor(counts, dtype=torch.int32, device=store.device.torch_device)
    pages = (tokens + size - 2) // size + 1
    fill = bind(
        append.append_kernel,
        (pages * rows, store.channels // append.CHANNELS.value),
        *(k.stride(), v.stride(), cache, ragged, tokens, store.capacity, rows),
        store.shape().constants,
        enable_fp_fusion=False,
    )
    advance = bind(
        append.advance_kernel, (store.batch,), cache, ragged, tokens, store.alarm, num_warps=1
    )

    def launch(k: Tensor, v: Tensor) -> None:
        fill(k, v)
        advance()

    return launch


def of_step(
    store: "TritonStore", query_heads: int, tuned: Launch
) -> Callable[[Tensor, float, tuple[float, ...], Tensor | None], Outcome]:
    """The function takes q, the scale, δ and any sink logits. Its calls share working memory."""
    cache, bind, empty = store.arguments(), store.device.bind, store._empty
    batch, pages, shape = store.batch, store.capacity, store.shape(query_heads // store.kv_heads)
    rows, heads, S = batch * store.kv_heads, batch * query_heads, shape.constants
    warps, resident, registers = tuned
    # From the capacity and not the length, so that a graph stays right as the sequence grows.
    splits = max(1, min(pages - 1, resident * store.device.processors // (warps * rows)))
    rest = shape.compensate * min(pages // shape.tile // 2 + 1, softmax.MOST_SKIPPED_PARTS.value)
    count = shape.end_parts + splits + rest
    parts = tuple(empty((heads, count, n)) for n in (1, 1, shape.padded_channels)), count
    maxima = empty((rows, shape.pieces, shape.padded_group))
    skipped = empty((pages, rows, shape.padded_group)) if shape.compensate else None
    chosen = empty((rows, shape.padded_channels), torch.int32) if shape.by_channel else None

    choose = bind(threshold.choose_kernel, (rows,), cache, chosen, S)
    known = cache, chosen, maxima
    roomy = {"num_warps": warps, "maxnreg": _MOST_REGISTERS}  # else it may spill to stay at 128
    ends = bind(threshold.ends_kernel, (rows, shape.pieces), *known, *parts, S, **roomy)
    limits = {"num_warps": warps, "maxnreg": registers}
    split = bind(kernel.split_kernel, (rows, splits), *known, skipped, *parts, S, **limits)
    compensate = bind(
        kernel.compensate_kernel, (rows, rest), cache, skipped, *parts, S, num_warps=warps
    )
    merge = bind(softmax.merge_kernel, (heads, store.channels // 16), cache, *parts, rest, S)

    def launch(q: Tensor, scale: float, deltas: tuple[float, ...], sinks: Tensor | None) -> Outcome:
        output, tallies = torch.empty_like(q), empty((batch, 3), torch.int32)
        marks = empty((pages, rows, shape.blocks_in_tile), torch.int32)
        mass = empty((batch, query_heads)) if shape.compensate else None
        if shape.by_channel:
            choose(q)
        ends(q, scale, tallies)
        split(q, scale, deltas, marks)
        if shape.compensate:
            compensate()
        merge(output, mass, sinks, marks, tallies)
        return output, marks, tallies, mass

    return launch

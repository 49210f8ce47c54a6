"""One decode step in Triton. `split_kernel` is the fused loop, and `pages` has its parts.

Before it come the kernels of `threshold`, and after it `compensate_kernel` and `softmax`'s merge.
"""

import triton
import triton.language as tl

from ffd_lab.kernels.gpu.numbers import lowest_bit, to_stored
from ffd_lab.kernels.gpu.pages import (
    load_query,
    load_residual,
    load_rows,
    load_statistics,
    load_values,
    prefetch_codes,
    refine,
    scan,
    select,
    skipped_score,
    token_marks,
)
from ffd_lab.kernels.gpu.softmax import attend, new_softmax, store_part
from ffd_lab.kernels.gpu.threshold import load_threshold


@triton.jit(do_not_specialize=["part_count"])
def split_kernel(
    q: tl.tensor,
    scale: tl.tensor,
    deltas: tl.tuple,
    kept: tl.tensor,
    cache: tl.tuple,
    chosen: tl.tensor,
    maxima: tl.tensor,
    skipped: tl.tensor,
    parts: tl.tuple,
    part_count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """The fused loop. Each program takes every n-th page of a row, which deals out kept blocks
    evenly. It writes their marks to kept [pages, rows, blocks_in_tile], and with compensation the
    score of the rest to skipped [pages, rows, H]."""
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    pages = tl.load(cache.lengths + row // S.kv_heads) // S.page
    query = load_query(q, chosen, row, scale, S)
    threshold = load_threshold(maxima, row, deltas, S)
    softmax = new_softmax(S)
    page, splits, place = tl.program_id(1), tl.num_programs(1), tl.arange(0, S.tile)
    slot = page.to(tl.int64) * rows + row
    step, center = load_statistics(cache, slot, query, page < pages, S)
    while page < pages:
        # The next page is on its way while this one is scanned.
        goes_on, next_slot = page + splits < pages, slot + splits * rows
        next_step, next_center = load_statistics(cache, next_slot, query, goes_on, S)
        prefetch_codes(cache, tl.where(goes_on, next_slot, slot), query, S)
        scanned = scan(cache, slot, step, center, query, S)
        forced = S.sink_tokens - page * S.page
        if S.keep_last_page:
            forced = tl.where(page == pages - 1, S.page, forced)
        marks = select(scanned[0], threshold, forced, S)
        tl.store(kept + slot * S.blocks_in_tile + tl.arange(0, S.blocks_in_tile), marks)
        if S.compensate:
            note = skipped + slot * S.padded_group + tl.arange(0, S.padded_group)[None, :]
            tl.store(note, skipped_score(scanned[0], marks, threshold, S))

        # In each turn, every place in a tile takes its token from the first tile that has one.
        pending = token_marks(marks, S) if S.blocks_in_tile > 1 else tl.reduce_or(marks, 0)
        if S.exact_keys:  # the ends have attended those
            pending &= tl.where(page * S.page + place < S.exact_keys, ~1, ~0)
        while (tl.reduce_or(pending, 0) if S.blocks_in_tile > 1 else pending) != 0:
            tile = lowest_bit(pending)
            token, wanted = tile * S.tile + place, place < tl.where(pending != 0, S.tile, 0)
            residual = load_residual(cache, slot, token, wanted, S)
            values, units = load_values(cache, slot, token, wanted, S)
            source = tile[:, None] if S.blocks_in_tile > 1 else tile
            scores = refine(cache, slot, scanned, source, residual, query, S)
            scores = tl.where(wanted[:, None], scores, float("-inf"))
            softmax = attend(softmax, scores, values, units, S.int8_values)
            pending &= pending - 1
        page, slot, step, center = page + splits, next_slot, next_step, next_center
    store_part(softmax, parts, row, S.end_parts + tl.program_id(1), part_count, S.int8_values, S)


@triton.jit(do_not_specialize=["part_count"])
def compensate_kernel(
    cache: tl.tuple, skipped: tl.tensor, parts: tl.tuple, part_count: tl.tensor, S: tl.constexpr
) -> None:
    """Attend each page's skipped tokens as one token with its mean value. These are the last parts.

    It is a kernel of its own since the fused loop has no registers to spare.
    """
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    pages = tl.load(cache.lengths + row // S.kv_heads) // S.page
    softmax = new_softmax(S)
    first = tl.program_id(1) * S.tile
    while first < pages:
        page = first + tl.arange(0, S.tile)
        slot = page.to(tl.int64) * rows + row
        place = skipped + slot[:, None] * S.padded_group + tl.arange(0, S.padded_group)[None, :]
        scores = tl.load(place, mask=page[:, None] < pages, other=float("-inf"))
        if S.one_mean:
            sums = load_rows(cache.value_sum, row + 0 * page, page < pages, S)
            means = to_stored(sums / (pages * S.page), cache.tail.dtype.element_ty)
        else:
            means = load_rows(cache.means, slot, page < pages, S)
        softmax = attend(softmax, scores, means, None, False)
        first += tl.num_programs(1) * S.tile
    store_part(softmax, parts, row, part_count - 1 - tl.program_id(1), part_count, False, S)

"""What comes before the fused loop in Triton: the channels, the ends of the text, the threshold."""

import triton
import triton.language as tl

from ffd_lab.kernels.gpu.numbers import add_pairs, halves, widen
from ffd_lab.kernels.gpu.pages import (
    load_query,
    load_residual,
    load_rows,
    load_statistic,
    load_statistics,
    load_values,
    pick,
    refine,
    scan,
)
from ffd_lab.kernels.gpu.softmax import attend, new_softmax, store_part
from ffd_lab.kernels.gpu.tally import begin_tally
from ffd_lab.reference.selection import SINK_DISCOUNT

_SINK_DISCOUNT = tl.constexpr(SINK_DISCOUNT)
_RANKED = tl.constexpr(16)  # channels for each program


@triton.jit
def spread_of(
    cache: tl.tuple, q: tl.tensor, row: tl.tensor, channel: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """How far some channels [n] move a row's scores, by its last page. Padding has least."""
    pages = tl.load(cache.lengths + row // S.kv_heads) // S.page
    slot, head = (pages - 1).to(tl.int64) * tl.num_programs(0) + row, tl.arange(0, S.padded_group)
    step = load_statistic(cache, slot, 0, channel, pages > 0, S).to(tl.float32)
    real = (head < S.group)[:, None] & (channel < S.head_dim)[None, :]
    place = q + (row * S.group + head[:, None]) * S.head_dim + channel[None, :]
    # In float64, near ties fall as in the reference, and alike however the sum is ordered.
    moved = widen(tl.load(place, mask=real, other=0)).to(tl.float64) * step.to(tl.float64)[None, :]
    spread = tl.sum(moved * moved, axis=0).to(tl.float32)
    return tl.where(channel < S.head_dim, spread, -1.0)


@triton.jit
def choose_kernel(q: tl.tensor, cache: tl.tuple, chosen: tl.tensor, S: tl.constexpr) -> None:
    """Sort a row's channels into chosen [rows, C], as `reference.scanned_channels` does."""
    row, every = tl.program_id(0).to(tl.int64), tl.arange(0, S.padded_channels)
    spread = spread_of(cache, q, row, every, S)
    rank = tl.zeros(every.shape, tl.int32)
    for first in tl.static_range(0, S.padded_channels, _RANKED):
        other = (first + tl.arange(0, _RANKED))[:, None]
        theirs = tl.sum(tl.where(other == every[None, :], spread[None, :], 0.0), axis=1)[:, None]
        is_ahead = (theirs > spread[None, :]) | (theirs == spread[None, :]) & (
            other < every[None, :]
        )
        rank += tl.sum(is_ahead.to(tl.int32), axis=0)
    tl.store(chosen + row * S.padded_channels + rank, every)


@triton.jit
def summarize(scores: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Scores [n, H] -> [1, H]: the best, or the log-sum-exp, as the pseudo-max asks."""
    best = tl.max(scores, axis=0, keep_dims=True)
    if S.pseudo_max == "recent" or S.pseudo_max == "sampled":
        weights = tl.exp(scores - tl.maximum(best, -1e30))
        best += tl.log(tl.sum(weights, axis=0, keep_dims=True))
    return best


@triton.jit
def summarize_page(scores: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The log-sum-exp over the tiles, for each place in a tile: [tile, H]."""
    best, total = scores[0], tl.zeros(scores[0].shape, tl.float32)
    for tile in tl.static_range(1, S.tiles):
        best = tl.maximum(best, scores[tile])
    for tile in tl.static_range(S.tiles):
        total += tl.exp(scores[tile] - best)
    return best + tl.log(total)


@triton.jit(do_not_specialize=["part_count"])
def ends_kernel(
    q: tl.tensor,
    scale: tl.tensor,
    tallies: tl.tensor,
    cache: tl.tuple,
    chosen: tl.tensor,
    maxima: tl.tensor,
    parts: tl.tuple,
    part_count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program writes the summary of one piece of a row to maxima [rows, pieces, H].

    The first pieces have unquantized keys, and are attended: the tail's tiles, and any exact sink.
    Then come the tiles of the first and the last page, or else the sampled pages.
    """
    row, rows, piece = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.program_id(1)
    length = tl.load(cache.lengths + row // S.kv_heads)
    if piece == 0:
        begin_tally(cache, tallies, row // S.kv_heads)
    pages, tile = length // S.page, piece % S.tiles
    token = tile * S.tile + tl.arange(0, S.tile)
    query = load_query(q, chosen, row, scale, S)
    scores = tl.full((S.tile, S.padded_group), float("-inf"), tl.float32)
    if piece < S.end_parts:
        in_tail = piece < S.tiles
        present = token < tl.where(in_tail, length % S.page, tl.where(pages > 0, S.exact_keys, 0))
        if in_tail:
            keys = widen(load_rows(cache.tail + row * (S.page * S.channels), token, present, S))
        else:
            keys = widen(
                load_rows(cache.sink + row * (S.exact_keys * S.channels), token, present, S)
            )
        slot = tl.where(in_tail, pages, 0).to(tl.int64) * rows + row
        values, units = load_values(cache, slot, token, present, S)
        columns, high = halves(query[0], tl.float16), keys.to(tl.float16)
        products = tl.dot(
            (keys - high.to(tl.float32)).to(tl.float16), columns, tl.dot(high, columns)
        )
        exact = tl.where(present[:, None], add_pairs(products) * query[1], scores)
        softmax = attend(new_softmax(S), exact, values, units, S.int8_values)
        store_part(softmax, parts, row, piece, part_count, S.int8_values, S)
        if S.pseudo_max != "scan":
            scores = exact - tl.where(in_tail, 0.0, _SINK_DISCOUNT)
    else:
        if S.pseudo_max == "sampled":  # the last page, and three for all between it and the first
            nth = piece - S.end_parts
            page = tl.where(nth == 0, pages - 1, 1 + (pages - 2) * (2 * nth - 1) // 6)
            is_seen = pages > tl.where(nth == 0, 1, 2)
        else:
            page = tl.where(piece < 2 * S.tiles, 0, pages - 1)
            is_seen = (pages > 0) & (piece >= (2 if S.pseudo_max == "recent" else 1) * S.tiles)
        if is_seen:
            slot = page.to(tl.int64) * rows + row
            step, center = load_statistics(cache, slot, query, is_seen, S)
            scanned = scan(cache, slot, step, center, query, S)
            if S.pseudo_max == "sampled":
                scores = summarize_page(scanned[0], S)
                scores += tl.log(tl.where(nth == 0, 1, pages - 2).to(tl.float32))
            elif S.pseudo_max == "scan":
                scores = pick(scanned[0], tile, S)
            else:
                residual = load_residual(cache, slot, token, token >= 0, S)
                scores = refine(cache, slot, scanned, tile, residual, query, S)
    head = tl.arange(0, S.padded_group)[None, :]
    tl.store(maxima + (row * S.pieces + piece) * S.padded_group + head, summarize(scores, S))


@triton.jit
def load_threshold(
    maxima: tl.tensor, row: tl.tensor, deltas: tl.tuple, S: tl.constexpr
) -> tl.tensor:
    """The pseudo-max less δ, [1, H]. Padding heads keep nothing.

    `deltas` has one δ, or one for each query head. As arguments they need no copy to the device.
    """
    piece, head = tl.arange(0, S.padded_pieces)[:, None], tl.arange(0, S.padded_group)[None, :]
    maxima += row * (S.pieces * S.padded_group) + head
    found = tl.load(maxima + piece * S.padded_group, mask=piece < S.pieces, other=float("-inf"))
    if S.pseudo_max == "sampled":  # of the last three pieces, only the median counts
        first: tl.constexpr = S.pieces - 3
        a = tl.load(maxima + first * S.padded_group)
        b = tl.load(maxima + (first + 1) * S.padded_group)
        c = tl.load(maxima + (first + 2) * S.padded_group)
        median = tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))
        found = tl.where(piece < first, found, tl.where(piece == first, median, float("-inf")))
    best = summarize(found, S)
    delta = tl.zeros(head.shape, tl.float32) + deltas[0]
    for i in tl.static_range(1, len(deltas)):
        delta = tl.where(row % S.kv_heads * S.group + head == i, deltas[i], delta)
    # At δ = 0, rounding must not lose the very block that gave the pseudo-max.
    return tl.where(head < S.group, best - tl.maximum(delta, 1e-6 * tl.abs(best)), float("inf"))

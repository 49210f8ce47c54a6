"""One decode step in Triton: `ends_kernel`, then the fused `split_kernel`, then `merge_kernel`.
With compensation, `compensate_kernel` runs before the merge.

A *row* is one KV head of one sequence, and a *slot* is one page of one row. `S` is a `Shape`.
In the shapes below, H is the padded G and C the padded D. Scores are in nats.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ffd_lab.kernels.gpu.numbers import (
    add_pairs,
    from_fp8,
    halves,
    in_pairs,
    to_stored,
    unpack,
    widen,
)

MOST_SKIPPED_PARTS = tl.constexpr(64)


class Cache(NamedTuple):
    """The store's tensors."""

    codes: Any
    statistics: Any
    residual: Any
    v: Any  # Triton's tuples keep the name `values` for themselves
    means: Any
    tail: Any
    lengths: Any  # int32 [B]
    faults: Any  # int32 [B]: not 0 once an append that the host could not check has failed


@triton.jit
def load_query(q: tl.tensor, row: tl.tensor, scale: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """A row's queries as columns in pairs [C, 2H], within ±1, and the gain [1, H] to undo that.

    Then q·step cannot overflow float16.
    """
    channel = tl.arange(0, S.padded_channels)[:, None]
    head = tl.arange(0, 2 * S.padded_group)[None, :] // 2
    real = (head < S.group) & (channel < S.head_dim)
    x = widen(tl.load(q + (row * S.group + head) * S.head_dim + channel, mask=real, other=0))
    size = tl.maximum(tl.max(tl.abs(x), axis=0, keep_dims=True), 1e-20)
    return x / size, add_pairs(size) * (0.5 * scale)


@triton.jit
def load_rows(table: tl.tensor, rows: tl.tensor, wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """table[rows] as [n, C]. Rows that are not `wanted` are 0, and cost no memory traffic."""
    channel = tl.arange(0, S.padded_channels)[None, :]
    mask = wanted[:, None] & (channel < S.channels)
    return tl.load(table + rows[:, None] * S.channels + channel, mask=mask, other=0)


@triton.jit
def load_statistics(
    cache: tl.tuple, slot: tl.tensor, exists: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """A page's step and center, [C] each. Symmetric codes have no center, and ignore it."""
    channel = tl.arange(0, S.padded_channels)
    place = cache.statistics + slot * ((1 + S.centered) * S.channels) + channel
    mask = channel < tl.where(exists, S.channels, 0)
    step = tl.load(place, mask=mask, other=0)
    return step, tl.load(place + S.channels, mask=mask, other=0) if S.centered else step


@triton.jit
def scan(
    cache: tl.tuple,
    slot: tl.tensor,
    step: tl.tensor,
    center: tl.tensor,
    q: tl.tensor,
    gain: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Scan a page. Returns a tuple of scores [tile, H], one for each tile, and q·step [C, 2H]."""
    token = tl.arange(0, S.tile)
    words = load_rows(
        cache.codes + slot * (S.word_rows * S.channels), token % S.word_rows, token >= 0, S
    )
    if S.word_rows < S.tile:
        words = words >> (token // S.word_rows * S.bits).to(tl.int16)[:, None]
    folded = halves(q * step.to(tl.float32)[:, None], tl.float16)

    # The score of a key whose codes are all 0.
    base = tl.dot(tl.full(words.shape, (1 - 2**S.bits) / 2, tl.float16), folded)
    if S.centered:
        base = tl.dot(tl.broadcast_to(center[None, :], words.shape), halves(q, tl.float16), base)
    base = add_pairs(base) * gain

    scores = ()  # type: Any
    for tile in tl.static_range(S.tiles):
        codes, code_scale = unpack(words, tile * (16 // S.tiles), S.bits)
        scores += (tl.fma(add_pairs(tl.dot(codes, folded)), gain * code_scale, base),)
    return scores, folded


@triton.jit
def pick(scores: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """scores[tile]. Registers cannot be indexed at run time."""
    chosen = scores[0]
    for other in tl.static_range(1, S.tiles):
        chosen = tl.where(tile == other, scores[other], chosen)
    return chosen


@triton.jit
def select(scores: tl.tuple, threshold: tl.tensor, forced: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Marks [blocks_in_tile]: bit j of mark i says that block i of tile j is kept.

    Blocks that begin before the page's token `forced` are kept whatever they score.
    """
    hits = tl.zeros(scores[0].shape, tl.int32)
    for tile in tl.static_range(S.tiles):
        hits |= tl.where(scores[tile] >= threshold, 1 << tile, 0)
    by_block = tl.reshape(tl.reduce_or(hits, 1), (S.blocks_in_tile, S.tile // S.blocks_in_tile))
    start = tl.arange(0, S.blocks_in_tile) * S.block
    forced_tiles = tl.cdiv(tl.minimum(tl.maximum(forced - start, 0), S.page), S.tile)
    marks = tl.reduce_or(by_block, 1) | ((1 << forced_tiles) - 1)
    span: tl.constexpr = S.block // S.tile
    if span > 1:  # a block of several tiles takes them all
        for first in tl.static_range(0, S.tiles, span):
            marks |= tl.where(marks & ((2**span - 1) << first) != 0, (2**span - 1) << first, 0)
    return marks


@triton.jit
def token_marks(marks: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The mark of each token's block: [tile]."""
    shape: tl.constexpr = (S.blocks_in_tile, S.tile // S.blocks_in_tile)
    return tl.reshape(tl.broadcast_to(marks[:, None], shape), (S.tile,))


@triton.jit
def skipped_score(
    scores: tl.tuple, marks: tl.tensor, threshold: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The log-sum-exp of a page's skipped tokens, [1, H]. All lie below the threshold."""
    peak, by_token = tl.clamp(threshold, -1e30, 1e30), token_marks(marks, S)[:, None]
    total = tl.zeros(scores[0].shape, tl.float32)
    for tile in tl.static_range(S.tiles):
        total += tl.where(by_token & (1 << tile) == 0, tl.exp(scores[tile] - peak), 0.0)
    return peak + tl.log(tl.sum(total, axis=0, keep_dims=True))


@triton.jit
def summarize(scores: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Scores [n, H] -> [1, H]: the best, or the log-sum-exp, as the pseudo-max asks."""
    best = tl.max(scores, axis=0, keep_dims=True)
    if S.pseudo_max == "recent":
        weights = tl.exp(scores - tl.maximum(best, -1e30))
        best += tl.log(tl.sum(weights, axis=0, keep_dims=True))
    return best


@triton.jit
def refine(
    scores: tl.tensor,
    residual: tl.tensor,
    q: tl.tensor,
    folded: tl.tensor,
    gain: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Add the part of residual [tile, C] to scan scores [tile, H]."""
    if S.residual == "int8":
        scores += add_pairs(tl.dot(residual.to(tl.float16), folded)) * (gain / 254)
    else:
        scores += add_pairs(tl.dot(from_fp8(residual), halves(q, tl.float16))) * (gain * 256)
    return scores


@triton.jit
def new_softmax(S: tl.constexpr) -> tl.tuple:
    """The largest score [1, H], and relative to it the sums of weights [tile, H] and of weighted
    values [C, 2H]. The peak starts finite, so that an empty softmax gives no NaN."""
    peak = tl.full((1, S.padded_group), -1e30, tl.float32)
    total = tl.zeros((S.tile, S.padded_group), tl.float32)
    return peak, total, tl.zeros((S.padded_channels, 2 * S.padded_group), tl.float32)


@triton.jit
def attend(softmax: tl.tuple, scores: tl.tensor, values: tl.tensor) -> tl.tuple:
    """Take scores [tile, H] and values [tile, C] into a running softmax."""
    old_peak, total, output = softmax
    peak = tl.maximum(old_peak, tl.max(scores, axis=0, keep_dims=True))
    shrink, weights = tl.exp(old_peak - peak), tl.exp(scores - peak)
    if values.dtype == tl.int16:
        values = widen(values)
    # The factor keeps small weights, which add up over a long context, within float16's range.
    columns = halves(in_pairs(weights * 32768), values.dtype)
    output = tl.dot(tl.trans(values), columns, output * in_pairs(shrink), input_precision="ieee")
    return peak, total * shrink + weights * 32768, output


@triton.jit
def store_part(
    softmax: tl.tuple,
    parts: tl.tuple,
    row: tl.tensor,
    part: tl.tensor,
    part_count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write a softmax to parts: peak and total [B, Hq, parts] and output [B, Hq, parts, C]."""
    peak, total, output = softmax
    head, channel = tl.arange(0, S.padded_group)[None, :], tl.arange(0, S.padded_channels)[:, None]
    index, real = (row * S.group + head) * part_count + part, head < S.group
    total = tl.sum(total, axis=0, keep_dims=True)
    tl.store(parts[0] + index, peak, mask=real)
    tl.store(parts[1] + index, total, mask=real)
    tl.store(
        parts[2] + index * S.padded_channels + channel, add_pairs(output), mask=real & (total != 0)
    )


@triton.jit(do_not_specialize=["part_count"])
def ends_kernel(
    cache: tl.tuple,
    q: tl.tensor,
    scale: tl.tensor,
    maxima: tl.tensor,
    parts: tl.tuple,
    part_count: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program takes one tile of a row's tail, first page or last page.

    It writes the tile's summary to maxima [rows, 3 · tiles, H], and attends the tail's tiles.
    """
    row, rows, piece = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.program_id(1)
    length = tl.load(cache.lengths + row // S.kv_heads)
    pages, tile = length // S.page, piece % S.tiles
    token = tile * S.tile + tl.arange(0, S.tile)
    query, gain = load_query(q, row, scale, S)
    scores = tl.full((S.tile, S.padded_group), float("-inf"), tl.float32)
    if piece < S.tiles:
        present = token < length % S.page
        keys = widen(load_rows(cache.tail + row * (S.page * S.channels), token, present, S))
        slot = pages.to(tl.int64) * rows + row
        values = load_rows(cache.v + slot * (S.page * S.channels), token, present, S)
        columns, high = halves(query, tl.float16), keys.to(tl.float16)
        products = tl.dot(
            (keys - high.to(tl.float32)).to(tl.float16), columns, tl.dot(high, columns)
        )
        exact = tl.where(present[:, None], add_pairs(products) * gain, scores)
        store_part(attend(new_softmax(S), exact, values), parts, row, tile, part_count, S)
        if S.pseudo_max != "scan":
            scores = exact
    elif pages > 0 and piece >= (2 if S.pseudo_max == "recent" else 1) * S.tiles:
        slot = tl.where(piece < 2 * S.tiles, 0, pages - 1).to(tl.int64) * rows + row
        step, center = load_statistics(cache, slot, pages > 0, S)
        scanned, folded = scan(cache, slot, step, center, query, gain, S)
        scores = pick(scanned, tile, S)
        if S.pseudo_max != "scan" and S.residual != "none":
            residual = load_rows(
                cache.residual + slot * (S.page * S.channels), token, token >= 0, S
            )
            scores = refine(scores, residual, query, folded, gain, S)
    head = tl.arange(0, S.padded_group)[None, :]
    tl.store(maxima + (row * 3 * S.tiles + piece) * S.padded_group + head, summarize(scores, S))


@triton.jit
def load_threshold(
    maxima: tl.tensor, row: tl.tensor, delta: tl.tensor, deltas: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The pseudo-max less δ, [1, H]. Padding heads keep nothing."""
    piece, head = tl.arange(0, 4 * S.tiles)[:, None], tl.arange(0, S.padded_group)[None, :]
    place = maxima + (row * 3 * S.tiles + piece) * S.padded_group + head
    best = summarize(tl.load(place, mask=piece < 3 * S.tiles, other=float("-inf")), S)
    if deltas is not None:  # one for each query head
        delta = tl.load(deltas + row % S.kv_heads * S.group + head, mask=head < S.group, other=0)
    # At δ = 0, rounding must not lose the very block that gave the pseudo-max.
    return tl.where(head < S.group, best - tl.maximum(delta, 1e-6 * tl.abs(best)), float("inf"))


@triton.jit(do_not_specialize=["part_count"])
def split_kernel(
    cache: tl.tuple,
    q: tl.tensor,
    scale: tl.tensor,
    delta: tl.tensor,
    deltas: tl.tensor,
    maxima: tl.tensor,
    kept: tl.tensor,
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
    query, gain = load_query(q, row, scale, S)
    threshold = load_threshold(maxima, row, delta, deltas, S)
    peak, total, output = new_softmax(S)
    page, splits = tl.program_id(1), tl.num_programs(1)
    slot = page.to(tl.int64) * rows + row
    step, center = load_statistics(cache, slot, page < pages, S)
    while page < pages:
        # Statistics come a page ahead, so that folding them overlaps the wait for the codes.
        next_step, next_center = load_statistics(
            cache, slot + splits * rows, page + splits < pages, S
        )
        scanned, folded = scan(cache, slot, step, center, query, gain, S)
        forced = S.sink_tokens - page * S.page
        if S.keep_last_page:
            forced = tl.where(page == pages - 1, S.page, forced)
        marks = select(scanned, threshold, forced, S)
        tl.store(kept + slot * S.blocks_in_tile + tl.arange(0, S.blocks_in_tile), marks)
        if S.compensate:
            place = skipped + slot * S.padded_group + tl.arange(0, S.padded_group)[None, :]
            tl.store(place, skipped_score(scanned, marks, threshold, S))

        pending, tile = tl.reduce_or(marks, 0), 0
        while pending != 0:
            if pending & 1 != 0:
                token = tile * S.tile + tl.arange(0, S.tile)
                wanted = ((token_marks(marks, S) >> tile) & 1 != 0) | (S.blocks_in_tile == 1)
                start = slot * (S.page * S.channels)
                if S.residual != "none":  # in this order the compiler overlaps the two loads
                    residual = load_rows(cache.residual + start, token, wanted, S)
                values = load_rows(cache.v + start, token, wanted, S)
                scores = pick(scanned, tile, S)
                if S.residual != "none":
                    scores = refine(scores, residual, query, folded, gain, S)
                scores = tl.where(wanted[:, None], scores, float("-inf"))
                peak, total, output = attend((peak, total, output), scores, values)
            pending, tile = pending >> 1, tile + 1
        page, slot, step, center = page + splits, slot + splits * rows, next_step, next_center
    store_part((peak, total, output), parts, row, S.tiles + tl.program_id(1), part_count, S)


@triton.jit(do_not_specialize=["part_count"])
def compensate_kernel(
    cache: tl.tuple, skipped: tl.tensor, parts: tl.tuple, part_count: tl.tensor, S: tl.constexpr
) -> None:
    """Attend each page's skipped tokens as one token with its mean value. These are the last parts.

    It is a kernel of its own since the fused loop has no registers to spare.
    """
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    pages = tl.load(cache.lengths + row // S.kv_heads) // S.page
    peak, total, output = new_softmax(S)
    first = tl.program_id(1) * S.tile
    while first < pages:
        page = first + tl.arange(0, S.tile)
        slot = page.to(tl.int64) * rows + row
        place = skipped + slot[:, None] * S.padded_group + tl.arange(0, S.padded_group)[None, :]
        scores = tl.load(place, mask=page[:, None] < pages, other=float("-inf"))
        means = load_rows(cache.means, slot, page < pages, S)
        peak, total, output = attend((peak, total, output), scores, means)
        first += tl.num_programs(1) * S.tile
    store_part((peak, total, output), parts, row, part_count - 1 - tl.program_id(1), part_count, S)


@triton.jit
def merge_parts(
    parts: tl.tuple, part_count: tl.tensor, head: tl.tensor, channel: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """16 channels of one query head's output, and its peak and total, from `store_part`'s parts."""
    peak, total, merged = tl.full((), -1e30, tl.float32), 0.0, tl.zeros((16,), tl.float32)
    first = 0
    while first < part_count:
        part = first + tl.arange(0, 256)
        index = head * part_count + part
        peaks = tl.load(parts[0] + index, mask=part < part_count, other=-1e30)
        totals = tl.load(parts[1] + index, mask=part < part_count, other=0)
        place = parts[2] + index[:, None] * width + channel[None, :]
        outputs = tl.load(place, mask=totals[:, None] != 0, other=0)
        new_peak = tl.maximum(peak, tl.max(peaks, axis=0))
        shrink, shares = tl.exp(peak - new_peak), tl.exp(peaks - new_peak)
        total = total * shrink + tl.sum(totals * shares, axis=0)
        merged = merged * shrink + tl.sum(outputs * shares[:, None], axis=0)
        peak, first = new_peak, first + 256
    return merged / total, peak, total


@triton.jit(do_not_specialize=["part_count", "skipped_parts"])
def merge_kernel(
    cache: tl.tuple,
    parts: tl.tuple,
    part_count: tl.tensor,
    output: tl.tensor,
    lengths: tl.tensor,
    skipped_mass: tl.tensor,
    skipped_parts: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program merges 16 channels of one query head into output [B, Hq, D].

    The lengths are copied out too, for whoever reads the marks after the cache has grown.
    """
    head = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * 16 + tl.arange(0, 16)
    merged, peak, total = merge_parts(parts, part_count, head, channel, S.padded_channels)
    sequence = head // (S.kv_heads * S.group)
    merged = tl.where(tl.load(cache.faults + sequence) == 0, merged, float("nan"))
    place = output + head * S.head_dim + channel
    tl.store(place, to_stored(merged, output.dtype.element_ty), mask=channel < S.head_dim)
    tl.store(lengths + sequence, tl.load(cache.lengths + sequence))
    if S.compensate:
        part = tl.arange(0, MOST_SKIPPED_PARTS)
        index, real = (head + 1) * part_count - 1 - part, part < skipped_parts
        shares = tl.exp(tl.load(parts[0] + index, mask=real, other=-1e30) - peak)
        rest = tl.sum(shares * tl.load(parts[1] + index, mask=real, other=0), axis=0)
        tl.store(skipped_mass + head, rest / total)

"""Counting what a step read on the device, so that the host need not fetch the marks.

tallies [B, 3] holds a `reference.reads.Tally` for each sequence.
"""

import triton
import triton.language as tl

_FIELDS = tl.constexpr(3)
_PAGES = tl.constexpr(64)  # counted at a time


@triton.jit
def begin_tally(cache: tl.tuple, tallies: tl.tensor, sequence: tl.tensor) -> None:
    fault, length = tl.load(cache.faults + sequence), tl.load(cache.lengths + sequence)
    tl.store(tallies + sequence * _FIELDS, tl.where(fault == 0, length, -fault))
    tl.store(tallies + sequence * _FIELDS + 1 + tl.arange(0, 2), 0)


@triton.jit
def add_to_tally(
    cache: tl.tuple,
    kept: tl.tensor,
    tallies: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Count one of `shares` of a row's marks, kept [pages, rows, blocks_in_tile]."""
    pages = tl.load(cache.lengths + row // S.kv_heads) // S.page
    tallies += row // S.kv_heads * _FIELDS
    first = share * _PAGES
    while first < pages:
        page = first + tl.arange(0, _PAGES)
        place = kept + (page * rows + row)[:, None] * S.blocks_in_tile
        marks = tl.load(place + tl.arange(0, S.blocks_in_tile)[None, :], page[:, None] < pages, 0)
        bits = marks & 1
        for tile in tl.static_range(1, S.tiles):
            bits += (marks >> tile) & 1
        tokens = tl.sum(bits, axis=1) * (S.tile // S.blocks_in_tile)
        tl.atomic_add(tallies + 1, tl.sum(tokens, axis=0), sem="relaxed")
        if S.refines_last:
            is_refined = (page == pages - 1) | (page < S.refines_first)
            refined = tl.sum(tl.where(is_refined, S.page - tokens, 0), axis=0)
            tl.atomic_add(tallies + 2, refined, sem="relaxed")
        first += shares * _PAGES

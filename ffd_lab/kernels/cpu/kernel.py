"""The fused step on the CPU: threshold, then scan, select and refine page by page, then merge.

The scan multiplies codes by q·step in integers. One int8 digit of q·step gives an estimate with a
known margin, which rules out most blocks. Two more digits make the rest exact, so the kernel keeps
the blocks that the reference keeps. Compensation uses every score, so gives all of them two digits.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numba import njit, prange

from ffd_lab.kernels.cpu import prefetch, vector
from ffd_lab.kernels.cpu.lanes import FP8_GAIN, Format
from ffd_lab.kernels.cpu.vector import BASE, TILE
from ffd_lab.reference.quantize import INT8_UNITS

_INT8, _FP8 = int(Format.int8), int(Format.fp8)
PSEUDO_MAXIMA = ("scan", "refined", "recent")
_SCAN, _REFINED, _RECENT = range(3)

allocating = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
# Without reference counts, which threads would contend for at every slice of an array.
inner = njit(
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    error_model="numpy",
    _nrt=False,
    forceinline=True,
)


class Cache(NamedTuple):
    """A store's arrays, all but the codes as bytes, and its config as integers."""

    codes: np.ndarray
    statistics: np.ndarray
    residual: np.ndarray
    values: np.ndarray
    means: np.ndarray
    tail: np.ndarray
    lengths: np.ndarray
    bits: int
    residual_format: int
    value_format: int
    block_size: int
    pseudo_max: int
    sink_tokens: int
    keep_last_page: int


class Work(NamedTuple):
    """A thread's notes on the page at hand. `vector.fold` explains the first five."""

    folded: np.ndarray  # [G, C]
    digits: np.ndarray  # [3, G, C]
    unit: np.ndarray  # [G]
    margin: np.ndarray  # [G]
    scores: np.ndarray  # [G, page_size]
    marks: np.ndarray  # [page_size / TILE], a bit for each token
    tokens: np.ndarray  # [page_size], those to attend
    queue: np.ndarray  # the thread's addresses to prefetch
    skipped: np.ndarray  # [G, page_size], a copy of the scan scores, for compensation
    gained: np.ndarray  # [G, 1], the weight of the latest tokens
    zero: np.ndarray  # [1]: the list of a page's one mean value
    recent_total: np.ndarray  # [G], the softmax total of the recent tokens
    no_output: np.ndarray  # [G, C], for a softmax of which only the total is used


class Softmax(NamedTuple):
    """A running softmax for every query head."""

    peak: np.ndarray  # [B, Hkv, G]: the largest score
    total: np.ndarray  # [B, Hkv, G]: the sum of exp(score - peak)
    output: np.ndarray  # [B, Hkv, G, C]: the sum of exp(score - peak) · value


@inner
def estimate(cache: Cache, at: tuple, upcoming: tuple, q: np.ndarray, work: Work) -> None:
    """Scan the page `at` (page, b, h) with one digit."""
    folded, digits, unit, margin, scores, _, _, queue = work[:8]
    top_code = float(2**cache.bits - 1)
    vector.fold(
        q,
        cache.statistics[at],
        cache.statistics[upcoming],
        top_code,
        folded,
        digits[0],
        unit,
        margin,
        scores,
    )
    codes, ahead = cache.codes[at], cache.codes[upcoming]
    vector.scan(codes, ahead, cache.bits, 0, codes.shape[1], digits[0], unit, 1.0, scores, queue)


@inner
def compensates(cache: Cache) -> bool:
    return cache.means.shape[-1] > 0


@inner
def sharpen(
    cache: Cache, at: tuple, start: int, stop: int, first: int, last: int, work: Work
) -> None:
    """Add the digits from `first` to `last` to estimates, after `vector.more_digits`."""
    codes = cache.codes[at]
    for place in range(first, last + 1):
        digits, gain = work.digits[place], 1 / BASE if place == 1 else 1 / BASE**2
        vector.scan(
            codes, codes, cache.bits, start, stop, digits, work.unit, gain, work.scores, work.queue
        )


@inner
def is_marked(marks: np.ndarray, start: int, size: int) -> bool:
    if size < TILE:
        return (marks[start // TILE] >> start % TILE) & ((1 << size) - 1) != 0
    found = 0
    for tile in range(start // TILE, (start + size) // TILE):
        found |= marks[tile]
    return found != 0


@inner
def select(
    cache: Cache, at: tuple, threshold: np.ndarray, forced: int, work: Work, kept: np.ndarray
) -> int:
    """List the tokens of kept blocks, with their scan scores first in `work.scores`; count them.

    Blocks that begin before token `forced` are kept whatever they score.
    """
    scores, marks, block = work.scores, work.marks, cache.block_size
    page_size, span, run, next_digit = scores.shape[1], max(block, TILE), 0, 1
    if compensates(cache):
        vector.more_digits(work.folded, work.unit, work.digits)
        sharpen(cache, at, 0, page_size, 1, 1, work)
        vector.copy(scores, work.skipped)
        next_digit = 2
    if not vector.mark(scores, threshold, work.margin, marks) and forced <= 0:
        return 0
    if next_digit == 1:
        vector.more_digits(work.folded, work.unit, work.digits)
    for start in range(0, page_size + 1, span):  # neighbouring candidates are sharpened together
        if start == page_size or not (start < forced or is_marked(marks, start, span)):
            if run < start:
                sharpen(cache, at, run, start, next_digit, 2, work)
            run = start + span
    for g in range(len(threshold)):
        work.margin[g] = 0
    vector.mark(scores, threshold, work.margin, marks)
    count = 0
    blocks = span // block
    for run in range(page_size // span):  # small blocks are passed over a tile at a time
        if run * span < forced or is_marked(marks, run * span, span):
            for index in range(run * blocks, (run + 1) * blocks):
                if index * block < forced or is_marked(marks, index * block, block):
                    kept[index] = True
                    vector.gather(index * block, block, count, work.tokens, scores)
                    count += block
    return count


@inner
def compensate(cache: Cache, at: tuple, count: int, work: Work, rest: Softmax) -> None:
    """Take the tokens that are not listed into `rest`, with their page's mean value."""
    skipped, head = work.skipped, at[1:]
    if count == skipped.shape[1]:
        return
    for g in range(len(skipped)):
        for i in range(count):
            skipped[g, work.tokens[i]] = -np.inf
    output, gained = rest.output[head], work.gained
    vector.softmax_update(
        skipped, skipped.shape[1], rest.peak[head], rest.total[head], output, gained
    )
    vector.add_values(cache.means[at], cache.value_format, work.zero, 1, gained, output, work.queue)


@inner
def refine(cache: Cache, at: tuple, q: np.ndarray, count: int, work: Work) -> None:
    """Add the residuals' part to the scores of the listed tokens."""
    stored = cache.residual_format
    weights, gain = (work.folded, 1 / INT8_UNITS) if stored == _INT8 else (q, float(FP8_GAIN))
    vector.add_scores(
        cache.residual[at], stored, work.tokens, count, weights, gain, work.scores, work.queue
    )


@inner
def attend(cache: Cache, at: tuple, count: int, work: Work, softmax: Softmax) -> None:
    """Take the listed tokens into the running softmax."""
    head = at[1:]
    output = softmax.output[head]
    vector.softmax_update(
        work.scores, count, softmax.peak[head], softmax.total[head], output, work.gained
    )
    vector.add_values(
        cache.values[at], cache.value_format, work.tokens, count, work.scores, output, work.queue
    )


@inner
def refine_and_attend(
    cache: Cache, at: tuple, q: np.ndarray, count: int, work: Work, softmax: Softmax
) -> None:
    if count:
        refine(cache, at, q[at[1:]], count, work)
        attend(cache, at, count, work, softmax)


@inner
def attend_ends(
    cache: Cache,
    b: int,
    h: int,
    q: np.ndarray,
    work: Work,
    softmax: Softmax,
    pseudo_max: np.ndarray,
) -> None:
    """Attend the tail of one KV head, and find its pseudo-max [G]."""
    heads, page_size = work.scores.shape
    pages, in_tail = divmod(cache.lengths[b], page_size)
    for t in range(page_size):
        work.tokens[t] = t
        for g in range(heads):
            work.scores[g, t] = 0
    if in_tail:
        keys = cache.tail[b, h]
        vector.add_scores(
            keys, cache.value_format, work.tokens, in_tail, q, 1.0, work.scores, work.queue
        )
        attend(cache, (pages, b, h), in_tail, work, softmax)
    for g in range(heads):
        pseudo_max[g] = softmax.peak[b, h, g] if cache.pseudo_max != _SCAN else -np.inf
    first = max(0, pages - 1) if cache.pseudo_max == _RECENT else 0
    for page in range(first, pages, max(1, pages - 1)):  # the first and the last
        at = (page, b, h)
        estimate(cache, at, (pages - 1, b, h), q, work)
        vector.more_digits(work.folded, work.unit, work.digits)
        sharpen(cache, at, 0, page_size, 1, 2, work)
        if cache.pseudo_max != _SCAN:
            refine(cache, at, q, page_size, work)
        if cache.pseudo_max == _RECENT:
            total, no_output = work.recent_total, work.no_output
            for g in range(heads):
                total[g] = softmax.total[b, h, g]
            vector.softmax_update(work.scores, page_size, pseudo_max, total, no_output, work.gained)
            for g in range(heads):
                pseudo_max[g] += np.log(total[g])
        else:
            vector.raise_to_max(work.scores, pseudo_max)


@inner
def attend_pages(
    cache: Cache,
    split: int,
    splits: int,
    q: np.ndarray,
    threshold: np.ndarray,
    work: Work,
    spare: Work,
    softmax: Softmax,
    rest: Softmax,
    kept: np.ndarray,
) -> None:
    """The fused loop, over every `splits`-th page: kept blocks cluster, and this deals them out.

    A page's kept tokens wait in `spare` until the next page has some, while their rows arrive.
    """
    batch, kv_heads, page_size, _ = cache.tail.shape
    waiting, waiting_at = 0, (0, 0, 0)
    for b in range(batch):
        pages = cache.lengths[b] // page_size
        for page in range(split, pages, splits):
            is_forced = cache.keep_last_page and page == pages - 1
            forced = page_size if is_forced else cache.sink_tokens - page * page_size
            for h in range(kv_heads):
                at, next_page = (page, b, h), min(page + splits, pages - 1)
                estimate(
                    cache,
                    at,
                    (page, b, h + 1) if h + 1 < kv_heads else (next_page, b, 0),
                    q[b, h],
                    work,
                )
                count = select(cache, at, threshold[b, h], forced, work, kept[at])
                if compensates(cache):
                    compensate(cache, at, count, work, rest)
                if count:
                    prefetch.queue_rows(
                        cache.residual[at], cache.values[at], work.tokens, count, work.queue
                    )
                    refine_and_attend(cache, waiting_at, q, waiting, spare, softmax)
                    work, spare, waiting, waiting_at = spare, work, count, at
    refine_and_attend(cache, waiting_at, q, waiting, spare, softmax)


@inner
def merge(parts: Softmax, splits: int, output: np.ndarray, skipped_mass: np.ndarray) -> None:
    """Combine parts [n, B, Hkv, G, ...] into output [B, Hkv, G, D].

    Any after the first `splits` are of skipped tokens.
    """
    peak, total, partial = parts
    for b, h, g in np.ndindex(output.shape[:3]):
        best, mass, row = -np.inf, 0.0, output[b, h, g]
        for split in range(len(peak)):
            best = max(best, peak[split, b, h, g])
        for split in range(len(peak)):
            mass += total[split, b, h, g] * np.exp(peak[split, b, h, g] - best)
        for split in range(len(peak)):
            share = np.float32(np.exp(peak[split, b, h, g] - best) / mass)
            part = partial[split, b, h, g]
            if split >= splits:
                skipped_mass[b, h, g] += share * total[split, b, h, g]
            for d in range(len(row)):
                row[d] += share * part[d]


@allocating
def aligned_zeros(size: int) -> np.ndarray:
    """float32 [size] on cache lines of its own."""
    room = np.zeros(size + 32, np.float32)
    skip = -np.int64(room.ctypes.data) % 64 // 4
    return room[skip : skip + size]


@allocating
def new_work(heads: int, channels: int, page_size: int, queue: np.ndarray) -> Work:
    return Work(
        aligned_zeros(heads * channels).reshape(heads, channels),
        aligned_zeros(3 * heads * channels // 4).view(np.int8).reshape(3, heads, channels),
        aligned_zeros(heads),
        aligned_zeros(heads),
        aligned_zeros(heads * page_size).reshape(heads, page_size),
        aligned_zeros(page_size).view(np.uint16)[: page_size // TILE],
        aligned_zeros(2 * page_size).view(np.int64),
        queue,
        aligned_zeros(heads * page_size).reshape(heads, page_size),
        aligned_zeros(heads).reshape(heads, 1),
        aligned_zeros(2).view(np.int64),
        aligned_zeros(heads),
        aligned_zeros(heads * channels).reshape(heads, channels),
    )


@allocating
def run_split(
    cache: Cache,
    ends: bool,
    split: int,
    q: np.ndarray,
    delta: np.ndarray,
    threshold: np.ndarray,
    peak: np.ndarray,
    total: np.ndarray,
    partial: np.ndarray,
    kept: np.ndarray,
) -> None:
    """One thread's share of the ends, or of the pages."""
    batch, kv_heads, heads, channels = q.shape
    page_size, splits = cache.tail.shape[2], len(peak) // (1 + compensates(cache))
    lines = page_size * ((cache.residual.shape[-1] + cache.values.shape[-1]) // prefetch.LINE + 2)
    queue = np.empty(prefetch.HEADER + lines + prefetch.SLACK, np.int64)
    queue[prefetch.NEXT] = queue[prefetch.END] = prefetch.HEADER
    work = new_work(heads, channels, page_size, queue)
    softmax = Softmax(peak[split], total[split], partial[split])
    if not ends:
        spare = new_work(heads, channels, page_size, queue)
        other = len(peak) - splits + split
        rest = Softmax(peak[other], total[other], partial[other])
        attend_pages(cache, split, splits, q, threshold, work, spare, softmax, rest, kept)
        return
    for row in range(split, batch * kv_heads, splits):
        b, h = divmod(row, kv_heads)
        attend_ends(cache, b, h, q[b, h], work, softmax, threshold[b, h])
        for g in range(heads):
            threshold[b, h, g] -= delta[h * heads + g]


def _compile(fingerprint: int) -> Callable[..., Any]:
    def step(
        fields: tuple,
        q: np.ndarray,
        scale: float,
        delta: np.ndarray,
        splits: int,
        output: np.ndarray,
        skipped_mass: np.ndarray,
        kept: np.ndarray,
    ) -> int:
        """q [B, Hkv, G, D] -> output like q, skipped_mass [B, Hkv, G] and kept [pages, B, Hkv,
        blocks], all zeroed."""
        batch, kv_heads, heads, head_dim = q.shape
        rows, channels = batch * kv_heads * heads, fields[1].shape[-1] // 2
        scaled = aligned_zeros(rows * channels).reshape(batch, kv_heads, heads, channels)
        for b, h, g in np.ndindex(batch, kv_heads, heads):
            for d in range(head_dim):
                scaled[b, h, g, d] = q[b, h, g, d] * scale
        parts = splits * (1 + compensates(Cache(*fields)))
        shape = (parts, batch, kv_heads, heads)
        threshold = np.empty(shape[1:], np.float32)
        peak, total = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.float32)
        partial = aligned_zeros(parts * rows * channels).reshape((*shape, channels))
        for phase in range(2):  # the ends, then the pages
            if splits == 1:  # prange would wake every thread
                run_split(
                    Cache(*fields),
                    phase == 0,
                    0,
                    scaled,
                    delta,
                    threshold,
                    peak,
                    total,
                    partial,
                    kept,
                )
            else:
                for split in prange(splits):
                    run_split(
                        Cache(*fields),
                        phase == 0,
                        np.int64(split),
                        scaled,
                        delta,
                        threshold,
                        peak,
                        total,
                        partial,
                        kept,
                    )
        merge(Softmax(peak, total, partial), splits, output, skipped_mass)
        return fingerprint  # only so that the closure holds it

    only_prange = dict.fromkeys(
        ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"),
        False,
    )
    options = {"nogil": True, "parallel": only_prange | {"prange": True}}
    try:
        return njit(cache=True, **options)(step)
    except RuntimeError:  # no folder to write the cache to
        return njit(**options)(step)


# Numba's disk cache notices changes to this file and to a closure's variables, but not to imports.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
step = _compile(crc32(_sources))

"""The kernel's inner loops. Each works on one page of one KV head, for its G query heads.

Sizes and formats are run-time arguments, so one compilation serves every model.
"""

import math
from collections.abc import Iterator
from operator import add

from ffd_lab.kernels.cpu import lanes
from ffd_lab.kernels.cpu.ir import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Array,
    Value,
    Variable,
    cases,
    constant,
    loop,
    multiply_add,
    prefetch,
    vectorized,
    when,
)
from ffd_lab.kernels.cpu.lanes import ROUNDER, Format, load_floats, reduce_each, zeros
from ffd_lab.kernels.cpu.prefetch import LINE, prefetching
from ffd_lab.kernels.cpu.target import LANES, UNROLL, VNNI

TILE = 16  # tokens that are marked together
BASE = 254  # of the digits: one of ±127 spans the half unit that the digit before it leaves


def _head_groups(heads: Value) -> Iterator[list[Value]]:
    """The query heads, up to four at a time, so that they share each load."""
    for first in loop(0, heads, 4):
        for count in cases((heads - first).min(4), (1, 2, 3, 4)):
            yield [first + i for i in range(count)]


def _register_groups(start: Value | int, stop: Value) -> Iterator[list[Value]]:
    """The offsets of registers from start to stop: UNROLL at a time, then one at a time."""
    middle = stop - ((stop - start) & (UNROLL * LANES - 1))
    for offset in loop(start, middle, UNROLL * LANES):
        yield [offset + i * LANES for i in range(UNROLL)]
    for offset in loop(middle, stop, LANES):
        yield [offset]


def _take_digit(x: Value, factor: Value | float, digits: Array, *index: Value | int) -> Value:
    """Store the nearest integers to x·factor, which is within ±127. Returns what is left."""
    rounded = multiply_add(x, factor, ROUNDER)
    digits.store(rounded.view(I32).to(I8), *index)
    return multiply_add(x, factor, rounded.like(ROUNDER) - rounded)


@vectorized
def fold(
    q: Array,
    statistics: Array,
    upcoming: Array,
    top_code: Value,
    folded: Array,
    digits: Array,
    unit: Array,
    margin: Array,
    scores: Array,
) -> None:
    """Fold a page's step into q [G, C], and round the result to one int8 digit.

    Writes folded [G, C] = q·step, digits [G, C] ≈ folded / unit [G], and in scores [G, page] the
    score of a key whose codes are all 0. No token's scan score exceeds its one-digit estimate by
    more than margin [G].
    """
    for byte in loop(0, upcoming.shape[0] * upcoming.shape[1], LINE):
        prefetch(upcoming.address(0, byte))
    has_center = (statistics.shape[0] - 1).to(F32)
    for heads in _head_groups(q.shape[0]):
        largest, base, rounded_off = ([Variable(zeros()) for _ in heads] for _ in range(3))
        for c in loop(0, q.shape[1], LANES):
            step = load_floats(statistics, 0, c, Format.float16)
            center = load_floats(statistics, statistics.shape[0] - 1, c, Format.float16)
            lowest_level = center * has_center - step * (top_code * 0.5)
            for i, g in enumerate(heads):
                query = q.load(g, c, lanes=LANES)
                folded.store(weight := query * step, g, c)
                largest[i].value = weight.abs().max(largest[i].value)
                base[i].value += query * lowest_level
        units = reduce_each([x.value for x in largest], Value.max).max(1e-20) * (1 / 127)
        inverse = units.like(1.0) / units
        for c in loop(0, q.shape[1], LANES):
            for i, g in enumerate(heads):
                left = _take_digit(folded.load(g, c, lanes=LANES), inverse.lane(i), digits, g, c)
                rounded_off[i].value += left.max(0.0)
        bases = reduce_each([x.value for x in base], add)
        # The worst key has the top code wherever a weight was rounded down. The other two terms
        # cover float32 rounding.
        worst = reduce_each([x.value for x in rounded_off], add) * top_code
        margins = (worst + 1.0) * units + bases.abs() * 1e-6
        for i, g in enumerate(heads):
            unit.store(units.lane(i), g)
            margin.store(margins.lane(i), g)
        for t in loop(0, scores.shape[1], LANES):
            for i, g in enumerate(heads):
                scores.store(bases.lane(i).broadcast(LANES), g, t)


@vectorized
def more_digits(folded: Array, unit: Array, digits: Array) -> None:
    """Write the second and third of digits [3, G, C]. The three hold a float32's precision."""
    for g in loop(0, folded.shape[0]):
        inverse = constant(1.0, F32) / unit.load(g)
        for c in loop(0, folded.shape[1], LANES):
            left = folded.load(g, c, lanes=LANES) * inverse - digits.load(0, g, c, lanes=LANES).to(
                F32
            )
            for place in (1, 2):
                left = _take_digit(left, BASE, digits, place, g, c)


def _add_plane(
    sums: list[list[Variable]], plane: list[Value], digits: Array, heads: list[Value], quad: Value
) -> None:
    """Multiply four channels' codes, a register for each run of tokens, by each head's digits."""
    for g, row in zip(heads, sums, strict=True):
        four = digits.load(g, quad * 4, element=I32).broadcast(LANES)
        for total, codes in zip(row, plane, strict=True):
            total.value = lanes.add_byte_products(total.value, codes, four)


@vectorized
def scan(
    codes: Array,
    upcoming: Array,
    bits: Value,
    start: Value,
    stop: Value,
    digits: Array,
    unit: Array,
    gain: Value,
    scores: Array,
    queue: Array,
) -> None:
    """scores[g, start:stop] += gain · unit[g] · (digits[g] · codes), for codes [words, page].

    Meanwhile the codes of an `upcoming` page are fetched from memory.
    """
    words, top_code = codes.shape[0], (bits.like(1) << bits) - 1
    planes, mask = bits.like(8) / bits, (top_code * 0x01010101).to(I32)
    safe_words = words if VNNI else bits.like(2**15 - 1) / (planes * top_code * 2 * 127)
    with prefetching(queue) as prefetch_next:
        for heads in _head_groups(digits.shape[0]):
            for tokens in _register_groups(start, stop):
                for first_word in loop(0, words, safe_words):
                    sums = [[Variable(lanes.byte_sums()) for _ in tokens] for _ in heads]
                    for word in loop(first_word, words.min(first_word + safe_words)):
                        packed = [Variable(codes.load(word, t, lanes=LANES)) for t in tokens]
                        for t in tokens[:: TILE // LANES]:
                            prefetch(upcoming.address(word, t))
                        for _ in range(max(1, len(tokens) * LANES // TILE)):
                            prefetch_next()
                        for pair in loop(word * planes, (word + 1) * planes, 2):
                            for quad in (pair, pair + 1):
                                _add_plane(
                                    sums, [x.value & mask for x in packed], digits, heads, quad
                                )
                                for x in packed:
                                    x.value >>= bits.to(I32)
                    for g, row in zip(heads, sums, strict=True):
                        factor = unit.load(g) * gain
                        for t, total in zip(tokens, row, strict=True):
                            scores.add(lanes.total_of_bytes(total.value) * factor, g, t)


@vectorized
def mark(scores: Array, threshold: Array, margin: Array, marks: Array) -> Value:
    """Set a bit of marks [tiles] for each token whose score + margin reaches a head's threshold.

    Returns 0 if there is none.
    """
    found = Variable(constant(0, I16))
    for tile in loop(0, marks.shape[0]):
        marks.store(constant(0, I16), tile)
    for heads in _head_groups(scores.shape[0]):
        floors = [threshold.load(g) - margin.load(g) for g in heads]
        for tile in loop(0, marks.shape[0]):
            hits = constant(0, I16)
            for g, floor in zip(heads, floors, strict=True):
                hits |= (scores.load(g, tile * TILE, lanes=TILE) >= floor).view(I16)
            marks.store(marks.load(tile) | hits, tile)
            found.value |= hits
    return found.value.to(I64)


@vectorized
def raise_to_max(scores: Array, largest: Array) -> None:
    """largest[g] = max(largest[g], scores[g].max())."""
    for g in loop(0, scores.shape[0]):
        best = Variable(largest.load(g).broadcast(LANES))
        for t in loop(0, scores.shape[1], LANES):
            best.value = scores.load(g, t, lanes=LANES).max(best.value)
        largest.store(reduce_each([best.value], Value.max).lane(0), g)


@vectorized
def copy(scores: Array, into: Array) -> None:
    for g in loop(0, scores.shape[0]):
        for t in loop(0, scores.shape[1], LANES):
            into.store(scores.load(g, t, lanes=LANES), g, t)


@vectorized
def gather(start: Value, size: Value, count: Value, tokens: Array, scores: Array) -> None:
    """Append `size` tokens from `start` to tokens[:count], and move their scores likewise."""
    for width in cases((size >= TILE).where(size.like(TILE), 1), (1, TILE)):
        for i in loop(0, size, width):
            tokens.store(constant(list(range(width)), I64) + (start + i), count + i)
            for g in loop(0, scores.shape[0]):
                scores.store(scores.load(g, start + i, lanes=width), g, count + i)


@vectorized
def add_scores(
    rows: Array,
    stored: Value,
    tokens: Array,
    count: Value,
    weights: Array,
    gain: Value,
    scores: Array,
    queue: Array,
) -> None:
    """scores[g, i] += gain · weights[g] · rows[tokens[i]] for i < count, and a little beyond."""
    with prefetching(queue) as prefetch_next:
        for kind in cases(stored, range(Format.none)):
            for heads in _head_groups(weights.shape[0]):
                for i in loop(0, count, UNROLL):
                    chosen = [tokens.load((i + j).min(count - 1)) for j in range(UNROLL)]
                    sums = [[Variable(zeros()) for _ in chosen] for _ in heads]
                    for c in loop(0, weights.shape[1], LANES):
                        prefetch_next()
                        keys = [load_floats(rows, token, c, kind) for token in chosen]
                        for g, row in zip(heads, sums, strict=True):
                            weight = weights.load(g, c, lanes=LANES)
                            for total, key in zip(row, keys, strict=True):
                                total.value += key * weight
                    dots = reduce_each([total.value for row in sums for total in row], add) * gain
                    for n, g in enumerate(heads):
                        scores.add(dots.pick(range(n * UNROLL, (n + 1) * UNROLL)), g, i)


@vectorized
def softmax_update(
    scores: Array, count: Value, peak: Array, total: Array, output: Array, gained: Array
) -> None:
    """Online softmax: turn scores[:, :count] into weights relative to the new peak [G].

    The earlier total [G] and unnormalized output [G, C] are rescaled, and total gains the weights,
    whose sum is also left in gained [G, 1].
    """
    lane = constant(list(range(LANES)), I32)
    for g in loop(0, scores.shape[0]):

        def load(t: Value, g: Value = g) -> Value:
            return (lane < (count - t).to(I32)).where(scores.load(g, t, lanes=LANES), -math.inf)

        old, largest = peak.load(g), Variable(constant(-math.inf, F32, LANES))
        for t in loop(0, count, LANES):
            largest.value = load(t).max(largest.value)
        new = reduce_each([largest.value], Value.max).lane(0).max(old)
        with when(new > old):
            shrink = lanes.exp((old - new).broadcast(LANES))
            peak.store(new, g)
            total.store(total.load(g) * shrink.lane(0), g)
            for c in loop(0, output.shape[1], LANES):
                output.store(output.load(g, c, lanes=LANES) * shrink, g, c)
        mass = Variable(zeros())
        for t in loop(0, count, LANES):
            scores.store(weight := lanes.exp(load(t) - new), g, t)
            mass.value += weight
        gained.store(reduce_each([mass.value], add).lane(0), g, 0)
        total.add(gained.load(g, 0), g)


@vectorized
def add_values(
    rows: Array,
    stored: Value,
    tokens: Array,
    count: Value,
    weights: Array,
    output: Array,
    queue: Array,
) -> None:
    """output[g] += weights[g, :count] · rows[tokens[:count]]."""
    with prefetching(queue) as prefetch_next:
        for kind in cases(stored, (Format.float16, Format.bfloat16, Format.float32)):
            for heads in _head_groups(output.shape[0]):
                for channels in _register_groups(0, output.shape[1]):
                    sums = [[Variable(zeros()) for _ in channels] for _ in heads]
                    for i in loop(0, count):
                        prefetch_next()
                        values = [load_floats(rows, tokens.load(i), c, kind) for c in channels]
                        for g, row in zip(heads, sums, strict=True):
                            weight = weights.load(g, i)
                            for total, value in zip(row, values, strict=True):
                                total.value += value * weight
                    for g, row in zip(heads, sums, strict=True):
                        for c, total in zip(channels, row, strict=True):
                            output.add(total.value, g, c)

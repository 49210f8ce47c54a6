"""The scan of `fast` on x86: an upper bound on each token's gap, in 16-bit integers.

A sample needs exact scores only of its candidates, so this scan has just to miss none. It rounds
q·step up to bytes that share one unit, and takes two channels at a time. A register then holds
twice as many tokens as in the usual scan, and they never become floats.
"""

from functools import reduce

from ffd_lab.kernels.cpu import ir, lanes, sampling, selection
from ffd_lab.kernels.cpu.ir import F32, I8, I16, I32, I64, Array, Value, Variable
from ffd_lab.kernels.cpu.lanes import floats, nearest
from ffd_lab.kernels.cpu.spec import SPAN, Query, Span, Spec, Work
from ffd_lab.reference.quantize import middle_code

_HALF = 16000  # of an int16's range, for a page's base, and the other half for its products
_SLACK = 3.0  # units, for the rounding of the base and of the gap that a token needs


@ir.subroutine
def mark(
    spec: Spec, span: Span, after: Span, query: Query, work: Work, pages: Value, least_gaps: Array
) -> None:
    """As `kernel.estimate`: mark in `work.maybe` the tokens of a span that may be read."""
    size = spec.config.page_size
    count = 2 * spec.lanes * _registers(spec)  # tokens in a turn
    for marks in (work.sure, work.maybe):
        marks.store(ir.constant(0, I64, SPAN // 64), 0)
    # Each loop asks for the next span, since a busy processor drops some requests.
    for page in ir.loop(0, pages):
        selection.prefetch_statistics(spec, after, page)
        _fold(spec, span, query, work, page)
        selection.prefetch_channels(spec, after, query, page, spec.span_pages)
        _pair_up(spec, span, query, work, page)
    for page in ir.loop(0, pages):
        selection.prefetch_statistics(spec, after, page)
        for first in ir.loop(0, size, count):
            turn = (page * size + first) // count
            selection.prefetch_channels(spec, after, query, turn, SPAN // count)
            tokens = [first + i for i in range(0, count, 2 * spec.lanes)]
            flags = []
            for t, bound in zip(tokens, _bounds(spec, work, page, tokens), strict=True):
                needed = least_gaps.load(page * size + t, lanes=2 * spec.lanes)
                flags.append(bound > lanes.scaled(needed, work.to_units.load(page)))
            work.maybe.store(selection.as_bits(lanes.joined(flags)), turn * count // 8)


def _registers(spec: Spec) -> int:
    """Of tokens, that are summed at once."""
    fitting = max(1, spec.target.accumulators // spec.width)
    return min(2 ** (fitting.bit_length() - 1), 4, spec.config.page_size // (2 * spec.lanes))


def _fold(spec: Spec, span: Span, query: Query, work: Work, page: Value) -> None:
    """Multiply q by a page's step. A token's gap is then offset + folded · codes."""
    target = spec.target
    statistics = span.statistics[page]
    most_code = 2**spec.config.bits - 1
    most_digit = min(127, _HALF // (spec.scanned * most_code))
    largest = Variable(ir.constant(0.0, F32, spec.lanes))
    for c in ir.unrolled(spec.scanned, spec.lanes):
        step = selection.scanned_steps(spec, statistics[0], query, c)
        for g in ir.unrolled(spec.heads, 1):
            work.folded.store(weight := floats(target, query.chosen_q, g, c) * step, page, g, c)
            largest.value = weight.apply("fabs").max(largest.value)
    unit = lanes.totals([largest], Value.max).lane(0) * (1 / (most_digit - 1))
    inverse = unit.like(1.0) / unit.max(1 / sampling.UNITS_IN_A_BIT)
    to_units = nearest(inverse * (2**15 / sampling.UNITS_IN_A_BIT) + 0.5, 1.0, 2.0**15 - 1)
    work.to_units.store(to_units * 0x10001, page)
    for heads in spec.head_groups():
        offsets = lanes.zeros(target, len(heads))
        for c in spec.registers() if spec.config.quantizer == "centered" else ():
            center = floats(target, statistics, 1, c)
            for total, g in zip(offsets, heads, strict=True):
                total.value = ir.multiply_add(floats(target, query.q, g, c), center, total.value)
        for c in ir.unrolled(spec.scanned, spec.lanes):
            for total, g in zip(offsets, heads, strict=True):
                weight = floats(target, work.folded, page, g, c)
                total.value = ir.multiply_add(weight, -middle_code(spec.config.bits), total.value)
                rounded_up = ir.multiply_add(weight, inverse, 0.5) + lanes.ROUNDER
                pairs = [i // 4 * 8 + i % 2 * 4 for i in range(2 * spec.lanes)]
                work.pair_digits.store(rounded_up.view(I8).pick(pairs), page, g, c // 2)
        offset = lanes.totals(offsets) - query.threshold.load(heads[0], lanes=spec.width)
        work.offset.store(offset, page, heads[0])
        base = nearest(ir.multiply_add(offset, inverse, _SLACK), -float(_HALF), float(_HALF))
        work.pair_base.store((base & 0xFFFF) * 0x10001, page, heads[0])


def _pair_up(spec: Spec, span: Span, query: Query, work: Work, page: Value) -> None:
    """Put the bytes of two chosen channels side by side, as a 16-bit lane multiplies them."""
    codes = span.codes[:, page]
    for pair in ir.unrolled(spec.scanned // 2, 1, most=8):
        channels = [codes[selection.listed(query.chosen, 2 * pair + i)] for i in range(2)]
        for i in ir.unrolled(spec.run, 16, most=2):
            a, b = (channel.load(i, lanes=16) for channel in channels)
            for half in (0, 8):  # whole registers would have to be shuffled across their halves
                order = [half + j // 2 + j % 2 * 16 for j in range(16)]
                work.pairs.store(a.pick(order, b), page, pair, i + half)


def _bounds(spec: Spec, work: Work, page: Value, tokens: list[Value]) -> list[Value]:
    """For a register from each of `tokens`, no less than their gaps in the page's units: int16."""
    bits = spec.config.bits
    best = [Variable(ir.constant(-(2**15), I16, 2 * spec.lanes)) for _ in tokens]
    for heads in spec.head_groups():
        bases = [work.pair_base.load(page, g).broadcast(spec.lanes).view(I16) for g in heads]
        sums = [[Variable(base) for base in bases] for _ in tokens]
        for first in ir.loop(0, spec.scanned // 2, 2):
            for pair in (first, first + 1):
                for t, of_tokens in zip(tokens, sums, strict=True):
                    packed = work.pairs.load(page, pair, t % spec.run, lanes=2 * spec.lanes)
                    codes = packed.view(I32) >> (t // spec.run * bits).to(I32)
                    codes &= (2**bits - 1) * 0x01010101
                    for g, total in zip(heads, of_tokens, strict=True):
                        digits = work.pair_digits.load(page, g, pair).broadcast(spec.lanes)
                        total.value += lanes.pair_products(codes, digits)
        for largest, of_tokens in zip(best, sums, strict=True):
            largest.value = reduce(Value.max, (x.value for x in of_tokens), largest.value)
    return [x.value for x in best]

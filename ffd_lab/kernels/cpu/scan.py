"""The scan's inner loops: codes times q·step, in bytes.

q·step is rounded to 1, 2 or 3 signed bytes, its digits. One gives an estimate with a known margin,
two are enough for the weight of skipped tokens, and three are as exact as a float32.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

from ffd_lab.kernels.cpu import channels, lanes
from ffd_lab.kernels.cpu.ir import (
    F32,
    I8,
    I32,
    Array,
    Value,
    Variable,
    constant,
    loop,
    multiply_add,
    subroutine,
    unrolled,
)
from ffd_lab.kernels.cpu.lanes import ROUNDER, ROUNDER_BITS, floats
from ffd_lab.kernels.cpu.plan import QUAD, TILE, Plan, Span
from ffd_lab.kernels.cpu.work import Query, Work
from ffd_lab.reference.quantize import middle_code
from ffd_lab.reference.reads import LINE

EXACT = 3
_LARGEST = {1: 127, 2: 127 * 256, EXACT: 63 * 256**2}  # integer that the digits are scaled up to
_ROUNDING = 2e-6  # a bound on float32's relative error in a score
_TINY = 1e-20  # keeps a page of constant keys from dividing by 0


def digits_of(plan: Plan) -> int:
    return 1 + plan.config.compensate


def fold(
    plan: Plan, span: Span, query: Query, work: Work, page: Value, at: Any, digits: int
) -> None:
    """Fold a page's step into q, and note at `at` what a scan of it needs.

    A token's score is then base + unit · (digits · codes), to within the margin. Unless the digits
    are EXACT, the threshold is taken off it.
    """
    target, statistics, middle = plan.target, span.statistics[page], middle_code(plan.config.bits)
    q = query.chosen_q if plan.by_channel else query.q
    margin = Variable(constant(0.0, F32))
    for heads in plan.head_groups():
        largest, bases, errors = (lanes.zeros(plan.target, len(heads)) for _ in range(3))
        for c in unrolled(plan.scanned, plan.lanes):
            step = channels.scanned_steps(plan, statistics[0], query, c)
            for i, g in enumerate(heads):
                work.folded.store(weight := floats(target, q, g, c) * step, i, c)
                largest[i].value = weight.apply("fabs").max(largest[i].value)
        for c in plan.registers() if plan.config.quantizer == "centered" else ():
            center = floats(target, statistics, 1, c)
            for total, g in zip(bases, heads, strict=True):
                total.value = multiply_add(floats(target, query.q, g, c), center, total.value)
        unit = lanes.totals(largest, Value.max).max(_TINY) * (1 / _LARGEST[digits])
        inverse, to_middle = unit.like(1.0) / unit, unit * -middle
        for c in unrolled(plan.scanned, plan.lanes):
            for i, g in enumerate(heads):
                weight = floats(target, work.folded, i, c)
                whole = (rounded := multiply_add(weight, inverse.lane(i), ROUNDER)) - ROUNDER
                work.digits.store(_as_digits(rounded, digits), at, g, c // QUAD)
                bases[i].value = multiply_add(whole, to_middle.lane(i), bases[i].value)
                errors[i].value += (weight * inverse.lane(i) - whole).apply("fabs")
        base = lanes.totals(bases, add)
        if digits != EXACT:
            threshold = query.threshold.load(heads[0], lanes=plan.width)
            # The worst key has an outer code wherever a weight was rounded.
            error = lanes.totals(errors, add) if digits == 1 else unit.like(plan.scanned / 2)
            rounding = (base.apply("fabs") + threshold.apply("fabs")) * _ROUNDING
            margins, base = multiply_add(error + 1.0, unit * middle, rounding), base - threshold
            margin.value = reduce(Value.max, map(margins.lane, range(plan.width)), margin.value)
        work.unit.store(unit, at, heads[0])
        work.base.store(base, at, heads[0])
    work.margin.store(margin.value, at)
    if plan.by_channel:
        channels.interleave(plan, span, query, page, work.quads[at])


def scan(
    plan: Plan,
    span: Span,
    work: Work,
    page: Value,
    at: Any,
    tokens: list[Any],
    digits: int,
    meanwhile: Callable[[Any, int], None] = lambda *_: None,
) -> Any:
    """Yields each query head with its scores, a register for each of `tokens` in a folded page.

    `meanwhile` is called with the first and the number of channels that are about to be scanned.
    """
    target, bits = plan.target, plan.config.bits
    at_once = TILE if plan.by_channel else max(TILE, 32 // bits)  # channels in one turn of the loop
    safe = plan.scanned  # channels after which the running sums must be emptied
    if not target.dots_bytes:
        safe = (2**15 - 1) // (2 * 128 * (2**bits - 1)) * QUAD // at_once * at_once
    for heads in plan.head_groups():
        scores = [[work.base.load(at, g).broadcast(plan.lanes) for _ in tokens] for g in heads]
        for start in range(0, plan.scanned, safe):
            sums = [
                [[Variable(lanes.byte_sums(target)) for _ in range(digits)] for _ in tokens]
                for _ in heads
            ]
            for c in unrolled(min(safe, plan.scanned - start), at_once, most=1):
                c += start
                if not plan.by_channel:
                    meanwhile(c, at_once)
                for quad in range(at_once // QUAD):
                    codes = [_codes(plan, span, work, page, at, c, quad, t) for t in tokens]
                    for g, of_head in zip(heads, sums, strict=True):
                        for place in range(digits):
                            four = work.digits.load(at, g, c // QUAD + quad, place)
                            _add_products(plan, [x[place] for x in of_head], codes, four)
            for g, row, of_head in zip(heads, scores, sums, strict=True):
                for i, places in enumerate(of_head):
                    row[i] = _add_total(plan, places, work.unit.load(at, g), row[i])
        yield from zip(heads, scores, strict=True)


def registers(plan: Plan, tokens: int, digits: int) -> Any:
    """Yields the first tokens of as many registers as a scan can sum at once."""
    fitting = max(1, plan.target.accumulators // (plan.width * digits))
    count = min(4, 2 ** (fitting.bit_length() - 1), tokens // plan.lanes)
    count = max(count, 8 // plan.lanes)  # their marks fill a byte
    for first in loop(0, tokens, count * plan.lanes):
        yield [first + i * plan.lanes for i in range(count)]


@subroutine
def exact_scores(
    plan: Plan, span: Span, query: Query, work: Work, first: Value, count: Value, into: Array
) -> None:
    """The scan scores of `count` tokens of one page of a span, in whole tiles: into [G, count]."""
    size, spare = plan.config.page_size, plan.span_pages
    fold(plan, span, query, work, page := first // size, spare, EXACT)
    for tile in loop(0, count, TILE):
        for tokens in registers(plan, TILE, EXACT):
            slots = [first % size + tile + t for t in tokens]
            for g, row in scan(plan, span, work, page, spare, slots, EXACT):
                into.store(lanes.joined(row), g, tile + tokens[0])


def prefetch_statistics(plan: Plan, span: Span, page: Any) -> None:
    for c in range(0, span.statistics.strides[0] // 2, LINE // 2):
        span.statistics.prefetch(page, 0, c)


def prefetch_codes(plan: Plan, codes: Array, tokens: list[Any], c: Any, count: int) -> None:
    """Ask for a page's codes that lie by token, of these tokens and `count` channels from c."""
    for word in range(count * plan.config.bits // 32):
        for t in tokens[:: TILE // plan.lanes]:
            codes.prefetch(c * plan.config.bits // 32 + word, t)


def _as_digits(rounded: Value, digits: int) -> Value:
    """Integers plus ROUNDER -> for each four of them, a word of each digit, the lowest first."""
    carries = int.from_bytes(b"\x80" * (digits - 1))  # so that the lower bytes are signed too
    signed = (rounded.view(I32) + (carries - ROUNDER_BITS)) ^ carries
    order = range(rounded.lanes * QUAD)
    return signed.view(I8).pick([i - i % 16 + i % QUAD * QUAD + i % 16 // QUAD for i in order])


def _codes(
    plan: Plan, span: Span, work: Work, page: Value, at: Any, c: Any, quad: int, t: Any
) -> Value:
    """For the tokens from t, the codes of the channels from c + 4 · quad, a byte each."""
    bits, planes = plan.config.bits, 8 // plan.config.bits
    if plan.by_channel:
        packed = work.quads.load(at, c // QUAD + quad, t % plan.run, lanes=plan.lanes)
        packed >>= (t // plan.run * bits).to(I32)
    else:
        word = c // (QUAD * planes) + quad // planes
        packed = span.codes.load(page, word, t, lanes=plan.lanes) >> quad % planes * bits
    return packed & (2**bits - 1) * 0x01010101


def _add_products(plan: Plan, sums: list[Variable], codes: list[Value], four: Value) -> None:
    digits = four.broadcast(plan.lanes)
    for total, x in zip(sums, codes, strict=True):
        total.value = lanes.add_byte_products(plan.target, total.value, x, digits)


def _add_total(plan: Plan, places: list[Variable], unit: Value, score: Value) -> Value:
    """score + unit · the sums of all digits. A third digit would overflow an int32."""
    low = [lanes.total_of_bytes(plan.target, x.value, 256**i) for i, x in enumerate(places[:2])]
    score = multiply_add(reduce(add, low).to(F32), unit, score)
    for top in places[2:]:
        total = lanes.total_of_bytes(plan.target, top.value, 1).to(F32)
        score = multiply_add(total, unit * 256.0**2, score)
    return score

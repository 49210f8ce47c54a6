"""The inner loops that find the kept tokens: the scan, its channels, and the marks that it leaves.

The scan multiplies codes by q·step, rounded to 1, 2 or 3 signed bytes, its *digits*. One gives an
estimate with a known margin, two are enough for the weight of skipped tokens, and three are as
exact as a float32.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add
from typing import Any

from llvmlite.ir import IntType

from ffd_lab.kernels.cpu import ir, lanes
from ffd_lab.kernels.cpu.ir import F32, F64, I1, I8, I32, I64, Array, Index, Value, Variable
from ffd_lab.kernels.cpu.lanes import ROUNDER, ROUNDER_BITS, floats, reduce_each
from ffd_lab.kernels.cpu.spec import BATCH, QUAD, TILE, Query, Span, Spec, Work
from ffd_lab.reference.quantize import middle_code
from ffd_lab.reference.reads import LINE, refined_ends
from ffd_lab.reference.selection import channel_count

_EXACT = 3  # digits
_LARGEST = {1: 127, 2: 127 * 256, _EXACT: 63 * 256**2}  # integer that the digits are scaled up to
_ROUNDING = 2e-6  # a bound on float32's relative error in a score
_TINY = 1e-20  # keeps a page of constant keys from dividing by 0
# For each byte, the places of its set bits.
_PLACES = b"".join(bytes(i for i in range(8) if n >> i & 1).ljust(8, b"\0") for n in range(256))


def digits_of(spec: Spec) -> int:
    """The digits of the usual scan."""
    return 2 if spec.config.adds_mean else 1


def fold(
    spec: Spec, span: Span, query: Query, work: Work, page: Value, at: Index, digits: int
) -> None:
    """Multiply q by a page's step, and store what a scan needs at index `at` of `work`.

    A token's score is then base + unit · (digits · codes), to within the margin. Unless the digits
    are _EXACT, the threshold is taken off it.
    """
    target = spec.target
    statistics = span.statistics[page]
    middle = middle_code(spec.config.bits)
    q = query.chosen_q if spec.by_channel else query.q
    margin = Variable(ir.constant(0.0, F32))
    for heads in spec.head_groups():
        largest, bases, errors = (lanes.zeros(spec.target, len(heads)) for _ in range(3))
        for c in ir.unrolled(spec.scanned, spec.lanes):
            step = scanned_steps(spec, statistics[0], query, c)
            for i, g in enumerate(heads):
                work.folded.store(weight := floats(target, q, g, c) * step, at, g, c)
                largest[i].value = weight.apply("fabs").max(largest[i].value)
        for c in spec.registers() if spec.config.quantizer == "centered" else ():
            center = floats(target, statistics, 1, c)
            for total, g in zip(bases, heads, strict=True):
                total.value = ir.multiply_add(floats(target, query.q, g, c), center, total.value)
        if spec.config.sample:
            lowest = [Variable(x.value) for x in bases]
            for c in ir.unrolled(spec.scanned, spec.lanes):
                for total, g in zip(lowest, heads, strict=True):
                    weight = floats(target, work.folded, at, g, c)
                    total.value = ir.multiply_add(weight, -middle, total.value)
            offset = lanes.totals(lowest) - query.threshold.load(heads[0], lanes=spec.width)
            work.offset.store(offset, at, heads[0])
        unit = lanes.totals(largest, Value.max).max(_TINY) * (1 / _LARGEST[digits])
        inverse = unit.like(1.0) / unit
        to_middle = unit * -middle
        for c in ir.unrolled(spec.scanned, spec.lanes):
            for i, g in enumerate(heads):
                weight = floats(target, work.folded, at, g, c)
                whole = (rounded := ir.multiply_add(weight, inverse.lane(i), ROUNDER)) - ROUNDER
                work.digits.store(_as_digits(rounded, digits), at, g, c // QUAD)
                bases[i].value = ir.multiply_add(whole, to_middle.lane(i), bases[i].value)
                errors[i].value += (weight * inverse.lane(i) - whole).apply("fabs")
        base = lanes.totals(bases, add)
        if digits != _EXACT:
            threshold = query.threshold.load(heads[0], lanes=spec.width)
            # The worst key has an outer code wherever a weight was rounded.
            error = lanes.totals(errors, add) if digits == 1 else unit.like(spec.scanned / 2)
            rounding = (base.apply("fabs") + threshold.apply("fabs")) * _ROUNDING
            margins = ir.multiply_add(error + 1.0, unit * middle, rounding)
            base = base - threshold
            margin.value = reduce(Value.max, map(margins.lane, range(spec.width)), margin.value)
        work.unit.store(unit, at, heads[0])
        work.base.store(base, at, heads[0])
    work.margin.store(margin.value, at)
    if spec.by_channel:
        _interleave(spec, span, query, page, work.quads[at])


def scan(
    spec: Spec,
    span: Span,
    work: Work,
    page: Value,
    at: Index,
    tokens: list[Value],
    digits: int,
    prefetch: Callable[[Any, int], None] = lambda *_: None,
) -> Iterator[tuple[Index, list[Value]]]:
    """Yields each query head with its scores, a register for each of `tokens` in a folded page.

    `prefetch` is called with the first and the number of channels that are about to be scanned.
    """
    target = spec.target
    bits = spec.config.bits
    at_once = TILE if spec.by_channel else max(TILE, 32 // bits)  # channels in one turn of the loop
    safe = spec.scanned  # channels after which the running sums must be emptied
    if not target.dots_bytes:
        safe = (2**15 - 1) // (2 * 128 * (2**bits - 1)) * QUAD // at_once * at_once
    for heads in spec.head_groups():
        scores = [[work.base.load(at, g).broadcast(spec.lanes) for _ in tokens] for g in heads]
        for start in range(0, spec.scanned, safe):
            sums = [
                [[Variable(lanes.byte_sums(target)) for _ in range(digits)] for _ in tokens]
                for _ in heads
            ]
            for c in ir.unrolled(min(safe, spec.scanned - start), at_once, most=1):
                c += start
                if not spec.by_channel:
                    prefetch(c, at_once)
                for quad in range(at_once // QUAD):
                    codes = [_codes(spec, span, work, page, at, c, quad, t) for t in tokens]
                    for g, of_head in zip(heads, sums, strict=True):
                        for place in range(digits):
                            four = work.digits.load(at, g, c // QUAD + quad, place)
                            _add_products(spec, [x[place] for x in of_head], codes, four)
            for g, row, of_head in zip(heads, scores, sums, strict=True):
                for i, places in enumerate(of_head):
                    row[i] = _add_total(spec, places, work.unit.load(at, g), row[i])
        yield from zip(heads, scores, strict=True)


def registers(spec: Spec, tokens: int, digits: int) -> Iterator[list[Value]]:
    """Yields the first tokens of as many registers as a scan can sum at once."""
    fitting = max(1, spec.target.accumulators // (spec.width * digits))
    count = min(4, 2 ** (fitting.bit_length() - 1), tokens // spec.lanes)
    count = max(count, 8 // spec.lanes)  # their marks fill a byte
    for first in ir.loop(0, tokens, count * spec.lanes):
        yield [first + i * spec.lanes for i in range(count)]


@ir.subroutine
def exact_scores(
    spec: Spec, span: Span, query: Query, work: Work, first: Value, count: Value, into: Array
) -> None:
    """The scan scores of `count` tokens of one page of a span, in whole tiles: into [G, count]."""
    size = spec.config.page_size
    spare = spec.span_pages
    fold(spec, span, query, work, page := first // size, spare, _EXACT)
    for tile in ir.loop(0, count, TILE):
        for tokens in registers(spec, TILE, _EXACT):
            slots = [first % size + tile + t for t in tokens]
            for g, row in scan(spec, span, work, page, spare, slots, _EXACT):
                into.store(lanes.joined(row), g, tile + tokens[0])


def prefetch_statistics(spec: Spec, span: Span, page: Index) -> None:
    for c in range(0, span.statistics.strides[0] // 2, LINE // 2):
        span.statistics.prefetch(page, 0, c)


def prefetch_codes(spec: Spec, codes: Array, tokens: list[Value], c: Index, count: int) -> None:
    """Ask for a page's codes that lie by token, of these tokens and `count` channels from c."""
    for word in range(count * spec.config.bits // 32):
        for t in tokens[:: TILE // spec.lanes]:
            codes.prefetch(c * spec.config.bits // 32 + word, t)


def _as_digits(rounded: Value, digits: int) -> Value:
    """Integers plus ROUNDER -> for each four of them, a word of each digit, the lowest first."""
    carries = int.from_bytes(b"\x80" * (digits - 1))  # so that the lower bytes are signed too
    signed = (rounded.view(I32) + (carries - ROUNDER_BITS)) ^ carries
    order = range(rounded.lanes * QUAD)
    return signed.view(I8).pick([i - i % 16 + i % QUAD * QUAD + i % 16 // QUAD for i in order])


def _codes(
    spec: Spec, span: Span, work: Work, page: Value, at: Index, c: Index, quad: int, t: Value
) -> Value:
    """For the tokens from t, the codes of the channels from c + 4 · quad, a byte each."""
    bits = spec.config.bits
    planes = 8 // spec.config.bits
    if spec.by_channel:
        packed = work.quads.load(at, c // QUAD + quad, t % spec.run, lanes=spec.lanes)
        packed >>= (t // spec.run * bits).to(I32)
    else:
        word = c // (QUAD * planes) + quad // planes
        packed = span.codes.load(page, word, t, lanes=spec.lanes) >> quad % planes * bits
    return packed & (2**bits - 1) * 0x01010101


def token_codes(spec: Spec, words: Array, c: Index) -> Value:
    """The codes of one token's channels from c, as floats."""
    bits = spec.config.bits
    in_word = 32 // spec.config.bits
    count = min(in_word, spec.lanes)
    shifts = ir.constant([i % QUAD * 8 + i // QUAD * bits for i in range(count)], I32)
    if count < in_word:
        shifts += (ir.constant(0).like(c) % in_word // QUAD * bits).to(I32)
    loaded = [words.load(c // in_word + i) for i in range(spec.lanes // count)]
    return (lanes.joined([x.broadcast(count) >> shifts for x in loaded]) & 2**bits - 1).to(F32)


def _add_products(spec: Spec, sums: list[Variable], codes: list[Value], four: Value) -> None:
    digits = four.broadcast(spec.lanes)
    for total, x in zip(sums, codes, strict=True):
        total.value = lanes.add_byte_products(spec.target, total.value, x, digits)


def _add_total(spec: Spec, places: list[Variable], unit: Value, score: Value) -> Value:
    """score + unit · the sums of all digits. A third digit would overflow an int32."""
    low = [lanes.total_of_bytes(spec.target, x.value, 256**i) for i, x in enumerate(places[:2])]
    score = ir.multiply_add(reduce(add, low).to(F32), unit, score)
    for top in places[2:]:
        total = lanes.total_of_bytes(spec.target, top.value, 1).to(F32)
        score = ir.multiply_add(total, unit * 256.0**2, score)
    return score


# For a scan that leaves channels out.


def choose_channels(spec: Spec, q: Array, steps: Array, query: Query) -> None:
    """`reference.scanned_channels` of q [G, C], in float64 so that near ties fall alike."""
    spread = Array.on_stack("int64", spec.channels)
    low_bits = 2 ** spec.channels.bit_length() - 1
    count = channel_count(spec.head_dim, spec.config)
    ranked = Array.on_stack("int32", spec.channels)
    width = spec.lanes // 2
    for c in ir.loop(0, spec.channels, width):
        squares = Variable(ir.constant(0.0, F64, width))
        for g in ir.loop(0, spec.group):
            squares.value += (x := floats(spec.target, q, g, c, lanes=width).to(F64)) * x
        step = floats(spec.target, steps, c, lanes=width).to(F64)
        # The bits of positive floats order as they do. The lowest give a tie to the earlier one.
        bits = (squares.value * step * step).view(I64) | low_bits
        spread.store(bits - (ir.constant([*range(width)]) + c), c)
    for c in ir.loop(0, spec.head_dim):
        mine = spread.load(c)
        ahead = Variable(ir.constant(0, I64, width))
        for first in ir.unrolled(spec.channels, width, most=8):
            ahead.value -= (spread.load(first, lanes=width) > mine).to(I64)
        ranked.store(c.to(I32), reduce_each([ahead.value], add).lane(0))
    for i in ir.loop(0, spec.scanned):  # those that fill the last tile have no weight
        query.chosen.store(c := ranked.load(i.min(count - 1)), i)
        for g in ir.loop(0, spec.heads):
            query.chosen_q.store((i < count).where(query.q.load(g, c.to(I64)), 0.0), g, i)


def prefetch_channels(spec: Spec, span: Span, query: Query, share: Index, shares: int) -> None:
    """Ask for one of some equal shares of a span's codes that lie by channel."""
    in_channel = spec.span_pages * spec.run // LINE
    lines = -(-spec.scanned * in_channel // shares)
    for line in (share * lines + i for i in range(lines)):
        channel = query.chosen.load(line // in_channel % spec.scanned).to(I64)
        span.codes.prefetch(channel, 0, line % in_channel * LINE)


def scanned_steps(spec: Spec, steps: Array, query: Query, c: Index) -> Value:
    if not spec.by_channel:
        return floats(spec.target, steps, c)
    chosen = [steps.load(query.chosen.load(c + i).to(I64)) for i in range(spec.lanes)]
    return lanes.widened(spec.target, ir.vector(chosen), "float16")


def _interleave(spec: Spec, span: Span, query: Query, page: Value, quads: Array) -> None:
    """Put the bytes of four chosen channels side by side, as a lane multiplies them."""
    codes = span.codes[:, page]
    count = min(32, spec.run)
    for quad in ir.unrolled(spec.scanned // QUAD, 1):
        channels = [codes[query.chosen.load(quad * QUAD + i).to(I64)] for i in range(QUAD)]
        for i in ir.unrolled(spec.run, count, most=1):
            a, b, c, d = (channel.load(i, lanes=count) for channel in channels)
            pairs = [lanes.interleaved(*pair).view(ir.integer(16)) for pair in ((a, b), (c, d))]
            quads.store(lanes.interleaved(*pairs), quad, i)


# Marks, a bit for each token, and lists of the marked tokens.


def as_bits(flags: Value) -> Value:
    """A vector of flags -> an integer with a bit for each."""
    return flags.view(ir.integer(flags.lanes))


def below(count: Value, word: IntType) -> Value:
    """A word whose first `count` bits are set. The count may be negative or beyond its end."""
    one = ir.constant(1, word)
    shift = count.max(0).min(word.width - 1).to(word)
    return (count < word.width).where((one << shift) - 1, -1)


def whole_blocks(marks: Value, block_size: int) -> Value:
    """Set all bits of each block that has one."""
    if block_size == marks.element.width:
        return marks.differs(0).to(marks.element)
    for doubling in range(block_size.bit_length() - 1):
        marks |= marks >> 2**doubling
    firsts = marks & sum(1 << i for i in range(0, marks.element.width, block_size))
    return firsts * (2**block_size - 1)


def first_tile(marks: Value) -> Value:
    """Where the first tile with a set bit begins."""
    return marks.apply("cttz", ir.constant(1, I1)).to(I64) & -TILE


def list_marked(marks: Array, count: Value, least: Value, into: Array) -> Value:
    """List those of `count` tokens that are marked, but none below `least`.

    Returns how many. A table turns each byte into a list, since branches would be mispredicted.
    """
    places = ir.table("places", _PLACES)
    found = Variable(ir.constant(0))
    for start in ir.loop(0, count, 64):
        word = marks.load(start // 8, element=I64) & ~below(least - start, I64)
        with ir.when(word.differs(0)):
            for offset in range(0, 64, 8):
                byte = word >> offset & 255
                tokens = places.load(byte * 8, lanes=8, element=I8).to(I32, signed=False)
                into.store(tokens + start.to(I32) + offset, found.value)
                found.value += byte.apply("ctpop")
    pad(into, found.value)
    return found.value


def list_range(first: Value, count: Value, into: Array) -> None:
    """List `count` tokens in a row."""
    for i in ir.loop(0, count, TILE):
        into.store(ir.constant([*range(TILE)], I32) + (first + i).to(I32), i)
    pad(into, count)


def listed(tokens: Array, i: Index) -> Value:
    """tokens[i], as an index."""
    return tokens.load(i).to(I64, signed=False)


def add_to_tally(spec: Spec, kept: Array, length: Value, tally: Array) -> None:
    """Count the marks of one KV head into its sequence's `Tally`."""
    size = spec.config.page_size
    sealed = length - length % size

    def count(start: Index, stop: Value) -> Value:
        total = Variable(ir.constant(0))
        word = ir.integer(min(64, size))
        for t in ir.loop(start, stop, word.width):
            total.value += kept.load(t // 8, element=word).to(I64, signed=False).apply("ctpop")
        return total.value

    tally.store(length, 0)
    tally.add(count(0, sealed), 1)
    first, last = refined_ends(spec.config)
    with ir.when(sealed > (size if last else 0)):
        tally.add((count(0, ir.constant(size)) - size) * -int(first), 2)
    with ir.when(sealed > 0):
        tally.add((count(sealed - size, sealed) - size) * -int(last), 2)


def pad(tokens: Array, count: Value) -> None:
    """Repeat the last token, for loops that go on to the end of a register, or prefetch."""
    last = tokens.load((count - 1).max(0)).broadcast(TILE)
    for i in range(0, BATCH + TILE, TILE):
        tokens.store(last, count + i)

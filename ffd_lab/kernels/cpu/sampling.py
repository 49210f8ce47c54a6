"""`reference.sample` on the CPU, with no exponential for a token that is not read.

The scan's estimate rules out nearly all tokens. Only the others get their exact scan score, which
decides whether they are read and with what weight. Scores and gaps are in bits.
"""

from ffd_lab.kernels.cpu import attention, ir, lanes, selection
from ffd_lab.kernels.cpu.ir import F32, I8, I16, I32, Array, Value, Variable
from ffd_lab.kernels.cpu.lanes import LOWEST, floats
from ffd_lab.kernels.cpu.selection import listed
from ffd_lab.kernels.cpu.spec import QUAD, SPAN, Span, Spec, Work
from ffd_lab.reference.sampling import BY_LENGTH, BY_PLACE, DRAW_BITS, MIXER

UNITS_IN_A_BIT = 2**10  # of a gap in 16 bits


def seed_of(spec: Spec, length: Value, first: Value) -> Value:
    """Where the hash stands at the token `first`, in a text of this length: int32."""
    return (first // spec.config.block_size * BY_PLACE + length * BY_LENGTH).to(I32)


@ir.subroutine
def note_least_gaps(spec: Spec, seed: Value, into: Array) -> None:
    """A little less than the gap that each token of a span needs: int16, in UNITS_IN_A_BIT.

    A float's bits are its logarithm to within a tenth, and never more than it.
    """
    size = spec.config.block_size
    count = 2 * spec.lanes
    steps = ir.constant([_int32(i // size * BY_PLACE) for i in range(count)], I32)
    for first in ir.loop(0, SPAN, count):
        draws = _draws(steps + (seed + (first // size * BY_PLACE).to(I32)))
        logs = (draws.to(F32).view(I32) >> 23 - 10) - (127 + DRAW_BITS) * UNITS_IN_A_BIT
        into.store(logs.max(-(2**15)).min(2**15 - 1).to(I16), first)


@ir.subroutine
def draw(spec: Spec, span: Span, work: Work, seed: Value, sink: Value, last: Value) -> None:
    """Cut the listed candidates of a span down to those that are read, and note their gaps.

    The others lose their mark. Tokens before `sink`, and those from `last` on, are read for sure.
    """
    count = work.waiting.load(0)
    size = spec.config.block_size
    _exact_gaps(spec, span, work, count)
    if size > 1:
        _best_of_each_block(spec, work, count)
    for i in ir.loop(0, count, spec.lanes):
        tokens = work.listed.load(i, lanes=spec.lanes)
        is_sure = (tokens < sink.to(I32)) | (tokens >= last.to(I32))
        gaps = (~is_sure).where(floats(spec.target, work.gaps, i).min(0.0), 0.0)
        draws = _draws(tokens // size * _int32(BY_PLACE) + seed)
        is_read = lanes.exp2(spec.target, gaps) >= (draws.to(F32) + 0.5) * 2.0**-DRAW_BITS
        work.gaps.store(is_read.where(gaps, LOWEST), i)
    read = Variable(ir.constant(0))
    for i in ir.loop(0, count):
        token, gap = listed(work.listed, i), work.gaps.load(i)
        work.listed.store(token.to(I32), read.value)
        work.gaps.store(gap, read.value)
        is_read = gap > LOWEST
        read.value += is_read.to(read.value.element, signed=False)
        lost = (~is_read).to(I8, signed=False) << (token % 8).to(I8)
        work.sure.store(work.sure.load(token // 8) ^ lost, token // 8)
    selection.pad(work.listed, read.value)
    work.waiting.store(read.value, 0)


def _exact_gaps(spec: Spec, span: Span, work: Work, count: Value) -> None:
    """Each listed token's scan score less the threshold, at the best of the query heads."""
    together = spec.keys_at_once
    for i in ir.loop(0, count, together):
        tokens = [listed(work.listed, i + j) for j in range(together)]
        for token in tokens:  # nearly all candidates are read
            attention.prefetch(spec, span, token, ["residual"])
        pages = [token // spec.config.page_size for token in tokens]
        best = Variable(ir.constant(LOWEST, F32, together))
        for heads in spec.head_groups():
            sums = [lanes.zeros(spec.target, len(heads)) for _ in tokens]
            for c in ir.unrolled(spec.scanned, spec.lanes):
                for token, page, of_token in zip(tokens, pages, sums, strict=True):
                    codes = _codes(spec, span, work, token, c)
                    for g, total in zip(heads, of_token, strict=True):
                        folded = floats(spec.target, work.folded, page, g, c)
                        total.value = ir.multiply_add(codes, folded, total.value)
            offsets = [work.offset.load(page, heads[0], lanes=spec.width) for page in pages]
            gaps = lanes.totals([x for of_token in sums for x in of_token]) + lanes.joined(offsets)
            for n in range(spec.width):
                best.value = gaps.pick(range(n, gaps.lanes, spec.width)).max(best.value)
        work.gaps.store(best.value, i)


def _codes(spec: Spec, span: Span, work: Work, token: Value, c: Value) -> Value:
    """A register of one token's codes as floats, from the scan's channel c on."""
    page, place = token // spec.config.page_size, token % spec.config.page_size
    if not spec.by_channel:
        return selection.token_codes(spec, span.codes[page, :, place], c)
    bits = spec.config.bits
    table, in_word = (work.pairs, 2) if spec.in_pairs else (work.quads, QUAD)
    words = [
        table.load(page, c // in_word + i, place % spec.run, lanes=1)
        for i in range(spec.lanes // in_word)
    ]
    packed = lanes.joined(words).view(I8).to(I32, signed=False)
    return (packed >> (place // spec.run * bits).to(I32) & 2**bits - 1).to(F32)


def _best_of_each_block(spec: Spec, work: Work, count: Value) -> None:
    """Give each listed token the best gap of its block. A block's tokens are listed in a row."""
    size = spec.config.block_size
    for backwards in (False, True):
        for i in ir.loop(1, count):
            here, before = (count - 1 - i, count - i) if backwards else (i, i - 1)
            is_same = (listed(work.listed, here) // size).equals(
                listed(work.listed, before) // size
            )
            earlier = is_same.where(work.gaps.load(before), LOWEST)
            work.gaps.store(work.gaps.load(here).max(earlier), here)


def _draws(x: Value) -> Value:
    """The end of `reference.sampling.uniform`'s hash: whole numbers of DRAW_BITS bits."""
    return (x ^ x >> 15) * MIXER >> 32 - DRAW_BITS


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31

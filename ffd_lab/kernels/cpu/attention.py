"""The inner loops that take tokens into a running softmax.

Kept tokens come as a list. With compensation, skipped ones count by their scan scores and a mean
value.
"""

from collections.abc import Iterator, Sequence

from ffd_lab.kernels.cpu import ir, lanes
from ffd_lab.kernels.cpu.ir import F32, I1, I32, Array, Index, Value, Variable
from ffd_lab.kernels.cpu.lanes import FP8_GAIN, LOWEST, floats
from ffd_lab.kernels.cpu.selection import as_bits, listed, token_codes
from ffd_lab.kernels.cpu.spec import BATCH, QUAD, TILE, KVHead, Query, Softmax, Span, Spec, Work
from ffd_lab.reference.quantize import middle_code, units_per_step
from ffd_lab.reference.reads import LINE

_KEYS_AHEAD = 12  # tokens. A processor drops requests that come in a burst, so they come singly.
_NEAR = 30.0  # bits
_NO_SCORE = -1e30  # and yet finite when any score is taken off it


@ir.subroutine
def attend(
    spec: Spec,
    span: Span,
    keys: Array | None,
    query: Query,
    work: Work,
    count: Value,
    into: Softmax,
) -> None:
    """Take the first `count` listed tokens into a softmax. `keys` is as for `score`."""
    is_sample = spec.config.sample and keys is None
    for first in ir.loop(0, count, BATCH):
        tokens = work.listed[first:]
        size = (count - first).min(BATCH)
        score(spec, span, keys, query.q, tokens, size, work.weights)
        weigh(spec, work.weights, size, into, work.gaps[first:] if is_sample else None)
        add_values(spec, span, tokens, size, work.weights, into.output)


@ir.subroutine
def score(
    spec: Spec, span: Span, keys: Array | None, q: Array, tokens: Array, count: Value, scores: Array
) -> None:
    """scores[g, i] = q[g] · the key of tokens[i], for i < count and a little beyond.

    The keys are unquantized `keys` [page_size, C], or else refined from the span's pages.
    """
    together = spec.keys_at_once
    in_one_page = spec.config.block_size >= together and not spec.config.exact_sink
    size = spec.config.page_size
    for i in ir.loop(0, count, together):
        places = [listed(tokens, i + j) for j in range(together)]
        for j, token in enumerate(places):
            prefetch(spec, span, token, ["v", "units"])  # which `add_values` reads next
            ahead = listed(tokens, i + j + _KEYS_AHEAD)
            if keys is None:
                prefetch(spec, span, ahead, ["residual"])
            else:
                prefetch_row(spec, keys[ahead % size])
        for heads in spec.head_groups():
            sums = [lanes.zeros(spec.target, together) for _ in heads]
            for c in ir.unrolled(spec.channels, spec.lanes, most=1):
                queries = [floats(spec.target, q, g, c) for g in heads]
                for j, token in enumerate(places):
                    if keys is None:  # tokens of one page share the loads of its statistics
                        page = places[0 if in_one_page else j] // size
                        key = _refined(spec, span, page, token, c)
                    else:
                        key = floats(spec.target, keys, token % size, c)
                    for row, query in zip(sums, queries, strict=True):
                        row[j].value = ir.multiply_add(key, query, row[j].value)
            dots = lanes.totals([total for row in sums for total in row])
            for n, g in enumerate(heads):
                scores.store(dots.pick(range(n * together, (n + 1) * together)), g, i)


@ir.subroutine
def weigh(
    spec: Spec, scores: Array, count: Value, softmax: Softmax, gaps: Array | None = None
) -> None:
    """Online softmax: turn scores[:, :count] into weights, and rescale what came before.

    The tokens of a sample were read with the probabilities p = 2 ** gaps, and count 1 / p times.
    """
    lane = ir.constant([*range(spec.lanes)], I32)

    def load(g: Index, t: Value) -> Value:
        score = floats(spec.target, scores, g, t)
        if gaps is not None:
            score -= floats(spec.target, gaps, t)
        return (lane < (count - t).to(I32)).where(score, LOWEST)

    for heads in spec.head_groups():
        largest = [Variable(ir.constant(LOWEST, F32, spec.lanes)) for _ in heads]
        for t in ir.loop(0, count, spec.lanes):
            for best, g in zip(largest, heads, strict=True):
                best.value = load(g, t).max(best.value)
        new = _raise_peak(spec, softmax, heads, lanes.totals(largest, Value.max))
        sums, unread = (lanes.zeros(spec.target, len(heads)) for _ in range(2))
        for t in ir.loop(0, count, spec.lanes):
            if gaps is not None:
                gap = (lane < (count - t).to(I32)).where(floats(spec.target, gaps, t), 0.0)
                for_others = (gap < 0.0).where(gap.like(1.0) - lanes.exp2(spec.target, gap), 0.0)
            for i, g in enumerate(heads):
                scores.store(weight := lanes.exp2(spec.target, load(g, t) - new.lane(i)), g, t)
                sums[i].value += weight
                if gaps is not None:
                    unread[i].value = ir.multiply_add(weight, for_others, unread[i].value)
        softmax.total.add(lanes.totals(sums), heads[0])
        if gaps is not None:
            softmax.unread.add(lanes.totals(unread), heads[0])


def _raise_peak(spec: Spec, softmax: Softmax, heads: list[Index], least: Value) -> Value:
    """Make the peaks of these heads at least so high, and rescale their sums. Returns them."""
    old = softmax.peak.load(heads[0], lanes=spec.width)
    new = least.max(old)
    with ir.when(as_bits(new > old).differs(0)):
        shrink = lanes.exp2(spec.target, old - new)
        softmax.peak.store(new, heads[0])
        for sums in (softmax.total, softmax.unread):
            sums.store(sums.load(heads[0], lanes=spec.width) * shrink, heads[0])
        for c in ir.unrolled(spec.channels, spec.lanes, most=1):
            for i, g in enumerate(heads):
                output = floats(spec.target, softmax.output, g, c)
                softmax.output.store(output * shrink.lane(i), g, c)
    return new


@ir.subroutine
def add_values(
    spec: Spec, span: Span, tokens: Array, count: Value, weights: Array, output: Array
) -> None:
    """output[g] += weights[g, :count] · the values of tokens[:count]."""
    if spec.config.value_bits == 8:
        for i in ir.loop(0, count, QUAD):
            units = ir.vector([span.units.load(listed(tokens, i + j)) for j in range(QUAD)])
            for g in ir.unrolled(spec.heads, 1):
                unit = lanes.widened(spec.target, units, "bfloat16")
                weights.store(weights.load(g, i, lanes=QUAD) * unit, g, i)
    registers = spec.channels // spec.lanes
    fitting = spec.target.accumulators // spec.width
    together = max(n for n in range(1, min(8, fitting) + 1) if registers % n == 0)
    for heads in spec.head_groups():
        for first in ir.loop(0, spec.channels, together * spec.lanes):
            channels = [first + n * spec.lanes for n in range(together)]
            sums = [[Variable(floats(spec.target, output, g, c)) for c in channels] for g in heads]
            for i in ir.loop(0, count):
                row = span.v[listed(tokens, i)]
                values = [floats(spec.target, row, c) for c in channels]
                for g, of_head in zip(heads, sums, strict=True):
                    weight = weights.load(g, i).broadcast(spec.lanes)
                    for total, value in zip(of_head, values, strict=True):
                        total.value = ir.multiply_add(value, weight, total.value)
            for g, of_head in zip(heads, sums, strict=True):
                for c, total in zip(channels, of_head, strict=True):
                    output.store(total.value, g, c)


@ir.subroutine
def add_skipped(spec: Spec, span: Span, work: Work, pages: Value, rest: Softmax) -> None:
    """Take the tokens of a span that are not marked into `rest`, with scores less the threshold.

    Where each page has its own mean value, that is added to the output.
    """

    def skipped(heads: list[Index], start: Index, stop: Value) -> Iterator[tuple[Value, list]]:
        """For each register of tokens: which were skipped, and each head's scores."""
        for tile in ir.loop(start, stop, TILE):
            flags = (~work.sure.load(tile // 8, element=ir.integer(TILE))).view(I1)
            for t in range(0, TILE, spec.lanes):
                scores = [floats(spec.target, work.scores, g, tile + t) for g in heads]
                yield flags.pick(range(t, t + spec.lanes)), scores

    size = spec.config.page_size
    by_page = spec.config.mean_of == "page"
    run = size if by_page else pages * size
    for heads in spec.head_groups():
        # Skipped tokens lie below the threshold. So a peak near that is high enough for them all.
        with ir.when(as_bits(rest.peak.load(heads[0], lanes=spec.width) < -_NEAR).differs(0)):
            largest = [Variable(ir.constant(_NO_SCORE, F32, spec.lanes)) for _ in heads]
            for where, scores in skipped(heads, 0, pages * size):
                for best, score in zip(largest, scores, strict=True):
                    best.value = where.where(score, _NO_SCORE).max(best.value)
            _raise_peak(spec, rest, heads, lanes.totals(largest, Value.max))
        peaks = [rest.peak.load(g) for g in heads]
        for start in ir.loop(0, pages * size, run):
            sums = lanes.zeros(spec.target, len(heads))
            for where, scores in skipped(heads, start, start + run):
                for total, score, peak in zip(sums, scores, peaks, strict=True):
                    total.value = lanes.add_exp2(spec.target, total.value, score - peak, where, 3)
            rest.total.add(weights := lanes.totals(sums), heads[0])
            rest.unread.add(weights, heads[0])
            for c in spec.registers() if by_page else ():
                mean = floats(spec.target, span.means, start // size, c)
                for i, g in enumerate(heads):
                    so_far = floats(spec.target, rest.output, g, c)
                    rest.output.store(ir.multiply_add(mean, weights.lane(i), so_far), g, c)


def add_one_mean(spec: Spec, head: KVHead, rest: Softmax) -> None:
    """Give all skipped tokens the mean of the sealed values."""
    sealed = head.length - head.length % spec.config.page_size
    with ir.when(sealed > 0):
        for g in ir.loop(0, spec.heads):
            share = rest.total.load(g) / sealed.to(F32)
            for c in ir.loop(0, spec.channels, spec.lanes):
                rest.output.store(floats(spec.target, head.value_sum, c) * share, g, c)


def clear(spec: Spec, softmax: Softmax) -> None:
    """Make a softmax empty."""
    for g in ir.loop(0, spec.heads):
        softmax.peak.store(ir.constant(LOWEST, F32), g)
        softmax.total.store(ir.constant(0.0, F32), g)
        softmax.unread.store(ir.constant(0.0, F32), g)
        for c in spec.registers():
            softmax.output.store(ir.constant(0.0, F32, spec.lanes), g, c)


def prefetch(
    spec: Spec, span: Span, token: Value, names: Sequence[str] = ("residual", "v", "units")
) -> None:
    """Ask for a token's rows in some of the span's arrays."""
    for name in names:
        if all(span.struct.arrays[name][2]):  # the config may leave it empty
            prefetch_row(spec, getattr(span, name)[token])


def prefetch_row(spec: Spec, row: Array) -> None:
    for c in range(0, spec.channels if row.strides else 1, LINE // ir.size_of(row.kind)):
        row.prefetch(c)


def _refined(spec: Spec, span: Span, page: Value, token: Value, c: Index) -> Value:
    """A register of one key's channels, from its codes and its residual."""
    config, target = spec.config, spec.target
    step = floats(target, span.statistics, page, 0, c)
    key = ir.constant(0.0, F32, spec.lanes)
    if config.quantizer == "centered":
        key = floats(target, span.statistics, page, 1, c)
    if config.residual != "whole":
        key = ir.multiply_add(step, -middle_code(config.bits), key)
        codes = token_codes(spec, span.codes[page, :, token % config.page_size], c)
        key = ir.multiply_add(codes, step, key)
    if config.residual != "none":
        gain = FP8_GAIN if config.residual == "fp8" else step * (1 / units_per_step(config))
        key = ir.multiply_add(floats(target, span.residual, token, c), gain, key)
    return key

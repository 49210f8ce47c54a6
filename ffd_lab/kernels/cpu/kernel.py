"""The fused step on the CPU: the thresholds, then the pages in splits, then a merge.

A split goes through its pages a span at a time. It scans the span, attends what the span before it
kept, whose rows have arrived from memory meanwhile, and selects from the new span.

The scan gives estimates. Only where one is too near the threshold to tell is a tile scanned again,
exactly, so the kernel keeps the blocks that the reference keeps.
"""

from functools import partial
from typing import Any, NamedTuple

from ffd_lab._arrays import KEY_LIMIT
from ffd_lab.kernels.cpu import channels, lanes, marks, rows, scan, skipped
from ffd_lab.kernels.cpu.ir import (
    F32,
    I64,
    Array,
    Value,
    Variable,
    as_long_as,
    constant,
    integer,
    loop,
    multiply_add,
    subroutine,
    when,
)
from ffd_lab.kernels.cpu.lanes import LOWEST, floats
from ffd_lab.kernels.cpu.plan import BATCH, SPAN, TILE, Cache, Head, Plan, Span
from ffd_lab.kernels.cpu.threads import FIRST, LAST, SECOND, Thread
from ffd_lab.kernels.cpu.threshold import BITS_PER_NAT, attend, begin
from ffd_lab.kernels.cpu.work import ENDS, Query, Softmax, Work, memory_of
from ffd_lab.reference.reads import Tally
from ffd_lab.reference.selection import exact_keys

_PAGES_AHEAD = 2  # from which codes that lie by token are prefetched


class Call(NamedTuple):
    """A step's arguments after the cache's. Those in capitals are addresses."""

    Q: Any  # [B · Hkv, G, D]
    OUTPUT: Any  # like q
    NUMBERS: Any  # float64: the scale, δ for each query head, and then a sink logit for each
    SKIPPED_MASS: Any  # float32 [B · Hkv, G]
    KEPT: Any  # [B · Hkv, spans, SPAN / 8], zeroed: a bit for each token
    TALLIES: Any  # int64 [B, 3], zeroed
    ROWS: Any  # `Memory` for each KV head
    THREADS: Any  # and for each thread
    spans: Any  # of the longest sequence
    splits: Any  # of each KV head


def parts_of(plan: Plan, splits: Any) -> Any:
    """The softmaxes of a KV head: its ends, each split's kept tokens, and then the skipped ones."""
    return splits * (1 + plan.config.compensate) + ENDS


def step(plan: Plan, arguments: Value, number: Value, phases: Value) -> None:
    thread, memory = Thread(arguments, phases), memory_of(plan)
    cache, call = thread.take(Cache), thread.take(Call)
    work, spare = memory.of_thread(call.THREADS + number * memory.thread_size())

    def query_of(row: Value) -> Query:
        return Query(memory.query, call.ROWS + row * memory.row_size(parts_of(plan, call.splits)))

    for row in thread.tasks(FIRST, cache.rows):
        head, query = cache.head(plan, row), query_of(row)
        q = Array.at(call.Q, plan.query_dtype, plan.group, plan.head_dim)[row]
        for g in loop(0, plan.heads):
            thread.refuse(lanes.beyond(given := q[g.min(plan.group - 1)], plan.head_dim, KEY_LIMIT))
            query.q.store(constant(0.0, F32, plan.channels), g)
            query.q.store(floats(plan.target, given, 0, lanes=plan.head_dim), g)
        numbers = Array.at(call.NUMBERS, "float64")
        deltas = numbers[1 + row % cache.kv_heads * plan.group :]
        tail, sink = (memory.part(query, i) for i in range(ENDS))
        with when(~thread.has_refused()):
            begin(plan, head, query, work, numbers.load(0), deltas, tail, sink, spare)

    for task in thread.tasks(SECOND, cache.rows * call.splits):
        row, split = task % cache.rows, call.splits - 1 - task // cache.rows
        # Later splits are longer and go first, so that the threads end together.
        spans = [x * x * call.spans // (call.splits * call.splits) for x in (split, split + 1)]
        parts = [memory.part(query_of(row), split + call.splits * i + ENDS) for i in (0, 1)]
        kept = Array.at(call.KEPT, "int8", call.spans, SPAN // 8)[row]
        attend_spans(plan, cache.head(plan, row), query_of(row), work, *spans, *parts, kept)

    for row in thread.tasks(LAST, cache.rows):
        head_number = (cache.kv_heads + row % cache.kv_heads) * plan.group
        merge(plan, call, row, query_of(row), Array.at(call.NUMBERS, "float64")[1 + head_number :])
        kept = Array.at(call.KEPT, "int8", call.spans * (SPAN // 8))[row]
        tally = Array.at(call.TALLIES, "int64", len(Tally._fields))[row // cache.kv_heads]
        marks.add_to_tally(plan, kept, cache.head(plan, row).length, tally)


@subroutine
def attend_spans(
    plan: Plan,
    head: Head,
    query: Query,
    work: Work,
    start: Value,
    stop: Value,
    softmax: Softmax,
    rest: Softmax,
    kept: Array,
) -> None:
    """The fused loop. Kept tokens go into `softmax`, and compensated ones into `rest`."""
    config, sealed = plan.config, head.length // plan.config.page_size
    stop = stop.min((sealed + (plan.span_pages - 1)) // plan.span_pages)
    rows.clear(plan, softmax)
    if config.compensate:
        rows.clear(plan, rest)
    marks.list_range(constant(0), constant(1), work.listed)  # something harmless to prefetch
    waiting = Variable(constant(0))
    for page in loop(0, plan.span_pages):
        scan.prefetch_statistics(plan, head.span(start), page)
        if plan.by_channel:
            channels.prefetch(plan, head.span(start), query, page, plan.span_pages)
    for index in loop(start, stop):
        span, before = head.span(index), head.span((index - 1).max(start))
        pages = (sealed - index * plan.span_pages).min(plan.span_pages)
        estimate(plan, span, before, head.span((index + 1).min(stop - 1)), query, work, pages)
        attend(plan, before, None, query, work, waiting.value, softmax)
        select(plan, head, index, query, work, tokens := pages * config.page_size)
        kept.store(work.sure.load(0, lanes=SPAN // 8), index)
        attended = constant(exact_keys(config)) - index * SPAN
        waiting.value = marks.list_marked(work.sure, tokens, attended, work.listed)
        for i in loop(0, (index + 1).equals(stop).where(waiting.value.min(BATCH), 0)):
            rows.prefetch(plan, span, rows.listed(work.listed, i))  # as no scan follows
        if config.compensate:
            skipped.add_span(plan, span, work, pages, rest)
    attend(plan, head.span(stop - 1), None, query, work, waiting.value, softmax)
    if config.compensate:
        with when(start < stop):
            rest.peak.store(query.threshold.load(0, lanes=plan.heads), 0)
        if config.mean_of == "all":
            skipped.add_one_mean(plan, head, rest)


@subroutine
def estimate(
    plan: Plan, span: Span, before: Span, after: Span, query: Query, work: Work, pages: Value
) -> None:
    """Scan the pages of a span, and mark the tokens that surely or maybe reach a threshold.

    A burst of prefetches would stall the processor. So they are spread over the scan: of the rows
    that the span `before` kept, and of what the scan of the span `after` will read.
    """
    size, digits = plan.config.page_size, scan.digits_of(plan)
    for bits in (work.sure, work.maybe):
        bits.store(constant(0, I64, SPAN // 64), 0)
    for page in loop(0, pages):
        scan.fold(plan, span, query, work, page, page, digits)
    for page in loop(0, pages):
        margin, soon = work.margin.load(page), page + min(_PAGES_AHEAD, plan.span_pages)
        holder = span._replace(address=(soon < plan.span_pages).where(span.address, after.address))
        scan.prefetch_statistics(plan, after, page)
        for tokens in scan.registers(plan, size, digits):
            place, count = page * size + tokens[0], len(tokens) * plan.lanes
            if plan.by_channel:
                channels.prefetch(plan, after, query, place // count, SPAN // count)
            for i in range(max(1, count * BATCH // SPAN)):
                rows.prefetch(plan, before, rows.listed(work.listed, place * BATCH // SPAN + i))
            meanwhile = partial(
                scan.prefetch_codes, plan, holder.codes[soon % plan.span_pages], tokens
            )
            best = [Variable(constant(LOWEST, F32, plan.lanes)) for _ in tokens]
            for g, scores in scan.scan(plan, span, work, page, page, tokens, digits, meanwhile):
                for largest, score in zip(best, scores, strict=True):
                    largest.value = largest.value.max(score)
                if plan.config.compensate:
                    work.scores.store(lanes.joined(scores), g, place)
            above = lanes.joined([x.value for x in best])
            work.sure.store(marks.as_bits(above >= margin), place // 8)
            work.maybe.store(marks.as_bits(above >= margin * -1.0), place // 8)


@subroutine
def select(plan: Plan, head: Head, index: Value, query: Query, work: Work, count: Value) -> None:
    """Leave all tokens of the kept blocks marked as sure, of the first `count` of a span."""
    span, first = head.span(index), index * SPAN
    config, word = plan.config, integer(max(64, plan.config.block_size))
    last_page = head.length - head.length % config.page_size - config.page_size
    for start in loop(0, count, word.width):
        forced = marks.below(constant(min(config.sink_tokens, 2**62)) - first - start, word)
        if config.keep_last_page:
            forced |= ~marks.below(last_page - first - start, word)
        sure = work.sure.load(start // 8, element=word) | forced & marks.below(count - start, word)
        kept = Variable(marks.whole_blocks(sure, config.block_size))
        doubtful = Variable(work.maybe.load(start // 8, element=word) & ~kept.value)
        for _ in as_long_as(lambda doubtful=doubtful: doubtful.value.differs(0)):  # type: ignore[misc]
            tile = marks.first_tile(doubtful.value)
            reached = settle(plan, span, query, work, start + tile).to(word, signed=False)
            kept.value |= marks.whole_blocks(reached << tile.to(word), config.block_size)
            doubtful.value &= ~(kept.value | marks.below(tile + TILE, word))
        work.sure.store(kept.value, start // 8)


def settle(plan: Plan, span: Span, query: Query, work: Work, tile: Value) -> Value:
    """Scan one tile of a span exactly. Returns a bit for each token that reaches a threshold."""
    scores, best = work.scores[:, tile:], Variable(constant(LOWEST, F32, TILE))
    scan.exact_scores(plan, span, query, work, tile, constant(TILE), scores)
    for g in loop(0, plan.heads):
        scores.store(above := scores.load(g, 0, lanes=TILE) - query.threshold.load(g), g, 0)
        best.value = best.value.max(above)
    return marks.as_bits(best.value >= 0.0)


def merge(plan: Plan, call: Call, row: Value, query: Query, sink_logits: Array) -> None:
    """Combine the softmaxes of one KV head into its output and its skipped mass."""
    output = Array.at(call.OUTPUT, plan.query_dtype, plan.group, plan.head_dim)[row]
    masses = Array.at(call.SKIPPED_MASS, "float32", plan.group)[row]
    padded = Array.on_stack(plan.query_dtype, plan.channels)

    def parts() -> Any:
        for i in loop(0, parts_of(plan, call.splits)):
            yield i, memory_of(plan).part(query, i)

    for g in loop(0, plan.group):
        best, total, unread = (Variable(constant(x, F32)) for x in (LOWEST, 0.0, 0.0))
        for _, part in parts():  # a part with no token may still have a peak
            best.value = (part.total.load(g) > 0.0).where(part.peak.load(g), LOWEST).max(best.value)
        for i, part in parts():
            below = (part.peak.load(g, lanes=1) - best.value).min(0.0)
            share = lanes.exp2(plan.target, below).lane(0)
            part.peak.store(share, g)
            total.value += (weight := share * part.total.load(g))
            unread.value += (i >= call.splits + ENDS).where(weight, 0.0)
        total.value += ((sink_logits.load(g) * BITS_PER_NAT).to(F32) - best.value).apply("exp2")
        masses.store(unread.value / total.value, g)
        for c in loop(0, plan.channels, plan.lanes):
            summed = Variable(constant(0.0, F32, plan.lanes))
            for _, part in parts():
                values = floats(plan.target, part.output, g, c)
                summed.value = multiply_add(values, part.peak.load(g), summed.value)
            padded.store(lanes.narrowed(summed.value / total.value, plan.query_dtype), c)
        output.store(padded.load(0, lanes=plan.head_dim), g)

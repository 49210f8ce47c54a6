"""The fused step on the CPU: the thresholds, then the pages in splits, then a merge.

A split goes through its pages a span at a time. It scans the span, attends what the span before it
kept, whose rows have arrived from memory meanwhile, and selects from the new span.

The scan gives estimates. Only where one is too near the threshold to tell is a tile scanned again,
exactly, so the kernel keeps the blocks that the reference keeps. With sampling, the scan marks
candidates, and sampling.py draws from those.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from operator import add
from typing import NamedTuple

from ffd_lab._arrays import KEY_LIMIT
from ffd_lab.kernels.cpu import attention, candidates, ir, lanes, sampling, selection
from ffd_lab.kernels.cpu.ir import F32, I64, Array, Value, Variable
from ffd_lab.kernels.cpu.lanes import LOWEST, floats
from ffd_lab.kernels.cpu.spec import (
    BATCH,
    ENDS,
    FIRST,
    LAST,
    SECOND,
    SPAN,
    TILE,
    CacheArguments,
    KVHead,
    Query,
    Softmax,
    Span,
    Spec,
    Work,
    Worker,
    workspace_of,
)
from ffd_lab.reference.reads import Tally
from ffd_lab.reference.selection import SINK_DISCOUNT, exact_keys

_PAGES_AHEAD = 2  # from which codes that lie by token are prefetched
_BITS_PER_NAT = math.log2(math.e)
_LARGEST_DELTA = 1e30  # keeps everything, as infinity does, and makes no NaN


class StepArguments(NamedTuple):
    """A step's arguments after the cache's. Those in capitals are addresses."""

    VECTORS: Value  # [B · Hkv, G, D]: q, and in the end the output
    NUMBERS: Value  # float64: the scale, δ for each query head, and then a sink logit for each
    SKIPPED_MASS: Value  # float32 [B · Hkv, G]
    KEPT: Value  # [B · Hkv, spans, SPAN / 8], zeroed: a bit for each token
    TALLIES: Value  # int64 [B, 3], zeroed
    LEAST_GAPS: Value  # with sampling, int16 [B, spans, SPAN]: what a token needs to be read
    SCRATCH: Value  # `Workspace` for each KV head, and then for each thread
    spans: Value  # of the longest sequence
    splits: Value  # of each KV head


def step(spec: Spec, arguments: Value, number: Value, phases: Value) -> None:
    """Emit a decode step's code, once. `CpuStore` compiles it, and each thread runs it."""
    worker = Worker(arguments, phases)
    workspace = workspace_of(spec)
    cache = worker.take(CacheArguments)
    call = worker.take(StepArguments)

    def query_of(row: Value) -> Query:
        size = workspace.row_size(spec.parts(call.splits))
        return Query(workspace.query, call.SCRATCH + row * size)

    def least_gaps_of(row: Value) -> Array:
        return Array.at(call.LEAST_GAPS, "int16", call.spans, SPAN)[row // cache.kv_heads]

    threads = query_of(cache.rows).address
    work, spare = workspace.of_thread(threads + number * workspace.thread_size())

    for row in worker.tasks(FIRST, cache.rows):
        head, query = cache.head(spec, row), query_of(row)
        q = Array.at(call.VECTORS, spec.query_dtype, spec.group, spec.head_dim)[row]
        for g in ir.loop(0, spec.heads):
            given = q[g.min(spec.group - 1)]
            worker.refuse(lanes.beyond(given, spec.head_dim, KEY_LIMIT))
            query.q.store(ir.constant(0.0, F32, spec.channels), g)
            query.q.store(floats(spec.target, given, 0, lanes=spec.head_dim), g)
        numbers = Array.at(call.NUMBERS, "float64")
        deltas = numbers[1 + row % cache.kv_heads * spec.group :]
        tail, sink = (workspace.part(query, i) for i in range(ENDS))
        with ir.when(~worker.has_refused()):
            set_threshold(spec, head, query, work, numbers.load(0), deltas, tail, sink, spare)
        if spec.config.sample:  # a sequence's KV heads have the same draws, and share the work
            for span in ir.loop(row % cache.kv_heads, call.spans, cache.kv_heads):
                seed = sampling.seed_of(spec, head.length, span * SPAN)
                sampling.note_least_gaps(spec, seed, least_gaps_of(row)[span])

    for task in worker.tasks(SECOND, cache.rows * call.splits):
        row = task % cache.rows
        split = call.splits - 1 - task // cache.rows
        # Later splits are longer and go first, so that the threads end together.
        spans = [x * x * call.spans // (call.splits * call.splits) for x in (split, split + 1)]
        parts = [workspace.part(query_of(row), split + call.splits * i + ENDS) for i in (0, 1)]
        kept = Array.at(call.KEPT, "int8", call.spans, SPAN // 8)[row]
        head = cache.head(spec, row)
        attend_spans(spec, head, query_of(row), work, *spans, *parts, kept, least_gaps_of(row))

    for row in worker.tasks(LAST, cache.rows):
        head_number = (cache.kv_heads + row % cache.kv_heads) * spec.group
        merge(spec, call, row, query_of(row), Array.at(call.NUMBERS, "float64")[1 + head_number :])
        kept = Array.at(call.KEPT, "int8", call.spans * (SPAN // 8))[row]
        tally = Array.at(call.TALLIES, "int64", len(Tally._fields))[row // cache.kv_heads]
        selection.add_to_tally(spec, kept, cache.head(spec, row).length, tally)


def set_threshold(
    spec: Spec,
    head: KVHead,
    query: Query,
    work: Work,
    scale: Value,
    deltas: Array,
    tail: Softmax,
    sink: Softmax,
    spare: Softmax,
) -> None:
    """The first phase, for one KV head: scale q, attend the ends, and set the threshold."""
    pages = head.length // spec.config.page_size
    # All of this is cold, so each part is asked for while the part before it is worked on.
    for page in _pages_seen(spec, pages):
        selection.prefetch_statistics(spec, *_span_and_place(spec, head, page))
    for t in ir.loop(0, (head.length % spec.config.page_size).min(BATCH)):
        _prefetch_unquantized(spec, head, head.length // spec.config.page_size, head.tail, t)
    for t in ir.loop(0, exact_keys(spec.config)):
        _prefetch_unquantized(spec, head, ir.constant(0), head.sink, t)
    if spec.by_channel:
        with ir.when(pages > 0):
            span, last = _span_and_place(spec, head, pages - 1)
            selection.choose_channels(spec, query.q, span.statistics[last, 0], query)
            for page in _pages_seen(spec, pages):
                span, place = _span_and_place(spec, head, page)
                for i in ir.loop(0, spec.scanned):
                    span.codes.prefetch(selection.listed(query.chosen, i), place)
    factor = (scale * _BITS_PER_NAT).to(F32)
    for g in ir.loop(0, spec.heads):
        query.q.store(query.q.load(g, lanes=spec.channels) * factor, g)
        if spec.by_channel:
            query.chosen_q.store(query.chosen_q.load(g, lanes=spec.scanned) * factor, g)
    attend_ends(spec, head, query, work, tail, sink)
    with ir.when(pages > 0):
        find_pseudo_max(spec, head, query, work, tail, sink, spare)
        for g in ir.loop(0, spec.heads):
            delta = deltas.load(g.min(spec.group - 1)).min(_LARGEST_DELTA)
            query.threshold.add((delta * -_BITS_PER_NAT).to(F32), g)


def attend_ends(
    spec: Spec, head: KVHead, query: Query, work: Work, tail: Softmax, sink: Softmax
) -> None:
    """Attend the tokens whose keys are not quantized."""
    in_tail = head.length % spec.config.page_size
    attention.clear(spec, tail)
    attention.clear(spec, sink)
    selection.list_range(head.length % SPAN - in_tail, in_tail, work.listed)
    attention.attend(spec, head.span(head.length // SPAN), head.tail, query, work, in_tail, tail)
    if exact := exact_keys(spec.config):
        count = (head.length - in_tail).min(exact)
        selection.list_range(ir.constant(0), count, work.listed)
        attention.attend(spec, head.first_span, head.sink, query, work, count, sink)


def find_pseudo_max(
    spec: Spec, head: KVHead, query: Query, work: Work, tail: Softmax, sink: Softmax, spare: Softmax
) -> None:
    """`reference.pseudo_max`, into the query's threshold. There must be a sealed page."""
    kind = spec.config.pseudo_max
    size = spec.config.page_size
    last = head.length // size - 1

    def weigh(page: Value, refined: bool, count: int = size) -> None:
        """Take the first tokens of a page into the spare softmax."""
        span = head.span(page * size // SPAN)
        first = page * size % SPAN
        tokens = ir.constant(count)
        if refined:
            selection.list_range(first, tokens, work.listed)
            attention.score(spec, span, None, query.q, work.listed, tokens, work.scores)
        else:
            selection.exact_scores(spec, span, query, work, first, tokens, work.scores)
        if refined and (exact := exact_keys(spec.config)):
            with ir.when(page.equals(0)):
                _use_exact_keys(spec, head, query, work, exact)
        attention.weigh(spec, work.scores, tokens, spare)

    attention.clear(spec, spare)
    if kind != "sampled":
        for page in ir.loop(last if kind == "recent" else 0, last + 1, last.max(1)):
            weigh(page, refined=kind != "scan")
        for g in ir.loop(0, spec.heads):
            if kind == "recent":
                found = _log_sum([_log_total(spare, g), _log_total(tail, g)])
            else:
                found = spare.peak.load(g).max(LOWEST if kind == "scan" else tail.peak.load(g))
            query.threshold.store(found, g)
        return

    # As `reference.pseudo_max` estimates the log-sum-exp of all scores.
    sampled = Array.on_stack("float32", 4 * spec.heads)
    between = (last - 1).max(0)
    for i in ir.loop(0, 4):
        with ir.when((i < 3).where(between, last) > 0):
            weigh(_sampled_page(last, i), refined=False)
        for g in ir.loop(0, spec.heads):
            sampled.store(_log_total(spare, g), g * 4 + i)
        attention.clear(spec, spare)
    if not spec.config.exact_sink and spec.config.sink_tokens:
        weigh(ir.constant(0), refined=True, count=spec.config.sink_tokens)
        sink = spare
    for g in ir.loop(0, spec.heads):
        a, b, c, of_last = (sampled.load(g * 4 + i) for i in range(4))
        usual = a.min(b).max(a.max(b).min(c)) + between.to(F32).apply("log2")
        ends = [_log_total(sink, g) - SINK_DISCOUNT * _BITS_PER_NAT, _log_total(tail, g), of_last]
        query.threshold.store(_log_sum([*ends, usual]), g)


@ir.subroutine
def attend_spans(
    spec: Spec,
    head: KVHead,
    query: Query,
    work: Work,
    start: Value,
    stop: Value,
    softmax: Softmax,
    rest: Softmax,
    kept: Array,
    least_gaps: Array,
) -> None:
    """The fused loop. Kept tokens go into `softmax`, and compensated ones into `rest`."""
    config = spec.config
    sealed = head.length // config.page_size
    stop = stop.min((sealed + (spec.span_pages - 1)) // spec.span_pages)
    attention.clear(spec, softmax)
    if config.adds_mean:
        attention.clear(spec, rest)
    selection.list_range(ir.constant(0), ir.constant(1), work.listed)  # harmless to prefetch
    work.waiting.store(ir.constant(0), 0)
    for page in ir.loop(0, spec.span_pages):
        selection.prefetch_statistics(spec, head.span(start), page)
        if spec.by_channel:
            selection.prefetch_channels(spec, head.span(start), query, page, spec.span_pages)
    for index in ir.loop(start, stop):
        span = head.span(index)
        before, after = head.span((index - 1).max(start)), head.span((index + 1).min(stop - 1))
        pages = (sealed - index * spec.span_pages).min(spec.span_pages)
        if spec.in_pairs:
            candidates.mark(spec, span, after, query, work, pages, least_gaps[index])
        else:
            estimate(spec, span, before, after, query, work, pages, least_gaps[index])
        attention.attend(spec, before, None, query, work, work.waiting.load(0), softmax)
        select(spec, head, index, query, work, pages * config.page_size)
        kept.store(work.sure.load(0, lanes=SPAN // 8), index)
        for i in ir.loop(0, (index + 1).equals(stop).where(work.waiting.load(0).min(BATCH), 0)):
            attention.prefetch(spec, span, selection.listed(work.listed, i))  # as no scan follows
        if config.adds_mean:
            attention.add_skipped(spec, span, work, pages, rest)
    attention.attend(spec, head.span(stop - 1), None, query, work, work.waiting.load(0), softmax)
    if config.adds_mean:
        with ir.when(start < stop):
            rest.peak.add(query.threshold.load(0, lanes=spec.heads), 0)
        if config.mean_of == "all":
            attention.add_one_mean(spec, head, rest)


@ir.subroutine
def estimate(
    spec: Spec,
    span: Span,
    before: Span,
    after: Span,
    query: Query,
    work: Work,
    pages: Value,
    least_gaps: Array,
) -> None:
    """Scan the pages of a span, and mark the tokens that surely or maybe reach a threshold.

    A burst of prefetches would stall the processor. So they are spread over the scan: of the rows
    that the span `before` kept, and of what the scan of the span `after` will read.
    """
    size = spec.config.page_size
    digits = selection.digits_of(spec)
    for bits in (work.sure, work.maybe):
        bits.store(ir.constant(0, I64, SPAN // 64), 0)
    for page in ir.loop(0, pages):
        selection.fold(spec, span, query, work, page, page, digits)
    for page in ir.loop(0, pages):
        margin = work.margin.load(page)
        soon = page + min(_PAGES_AHEAD, spec.span_pages)
        holder = span._replace(address=(soon < spec.span_pages).where(span.address, after.address))
        selection.prefetch_statistics(spec, after, page)
        for tokens in selection.registers(spec, size, digits):
            place = page * size + tokens[0]
            count = len(tokens) * spec.lanes
            if spec.by_channel:
                selection.prefetch_channels(spec, after, query, place // count, SPAN // count)
            for i in range(max(1, count * BATCH // SPAN)):
                token = selection.listed(work.listed, place * BATCH // SPAN + i)
                attention.prefetch(spec, before, token)
            codes = holder.codes[soon % spec.span_pages]
            prefetch = partial(selection.prefetch_codes, spec, codes, tokens)
            best = [Variable(ir.constant(LOWEST, F32, spec.lanes)) for _ in tokens]
            for g, scores in selection.scan(spec, span, work, page, page, tokens, digits, prefetch):
                for largest, score in zip(best, scores, strict=True):
                    largest.value = largest.value.max(score)
                if spec.config.adds_mean:
                    work.scores.store(lanes.joined(scores), g, place)
            above = lanes.joined([x.value for x in best])
            if spec.config.sample:
                above -= least_gaps.load(place, lanes=count).to(F32) * (1 / sampling.UNITS_IN_A_BIT)
            else:
                work.sure.store(selection.as_bits(above >= margin), place // 8)
            work.maybe.store(selection.as_bits(above >= margin * -1.0), place // 8)


@ir.subroutine
def select(spec: Spec, head: KVHead, index: Value, query: Query, work: Work, count: Value) -> None:
    """Select among the first `count` tokens of a span. Mark the kept blocks in `work.sure`, and
    list their tokens, but for those that the ends have attended."""
    span = head.span(index)
    first = index * SPAN
    config = spec.config
    word = ir.integer(max(64, config.block_size))
    # Tokens before `sink` and from `last` on are always kept.
    sink = ir.constant(-(-min(config.sink_tokens, 2**61) // config.block_size) * config.block_size)
    sink = (sink - first).max(0).min(SPAN)
    last = ir.constant(SPAN)
    if config.keep_last_page:
        last = (head.length - head.length % config.page_size - config.page_size - first).min(SPAN)
    for start in ir.loop(0, count, word.width):
        forced = selection.below(sink - start, word) | ~selection.below(last - start, word)
        # A sample starts from all its candidates, so that no token is in doubt.
        marks = (work.maybe if config.sample else work.sure).load(start // 8, element=word)
        marks |= forced & selection.below(count - start, word)
        kept = Variable(selection.whole_blocks(marks, config.block_size))
        doubtful = Variable(work.maybe.load(start // 8, element=word) & ~kept.value)
        for _ in ir.as_long_as(lambda doubtful=doubtful: doubtful.value.differs(0)):  # type: ignore[misc]
            tile = selection.first_tile(doubtful.value)
            reached = _rescan(spec, span, query, work, start + tile).to(word, signed=False)
            kept.value |= selection.whole_blocks(reached << tile.to(word), config.block_size)
            doubtful.value &= ~(kept.value | selection.below(tile + TILE, word))
        work.sure.store(kept.value, start // 8)
    attended = ir.constant(exact_keys(config)) - first
    work.waiting.store(selection.list_marked(work.sure, count, attended, work.listed), 0)
    if config.sample:
        sampling.draw(spec, span, work, sampling.seed_of(spec, head.length, first), sink, last)


def merge(spec: Spec, call: StepArguments, row: Value, query: Query, sink_logits: Array) -> None:
    """Combine the softmaxes of one KV head into its output and its skipped mass."""
    output = Array.at(call.VECTORS, spec.query_dtype, spec.group, spec.head_dim)[row]
    masses = Array.at(call.SKIPPED_MASS, "float32", spec.group)[row]
    padded = Array.on_stack(spec.query_dtype, spec.channels)

    def parts() -> Iterator[Softmax]:
        for i in ir.loop(0, spec.parts(call.splits)):
            yield workspace_of(spec).part(query, i)

    for g in ir.loop(0, spec.group):
        best, total, unread = (Variable(ir.constant(x, F32)) for x in (LOWEST, 0.0, 0.0))
        for part in parts():  # a part with no token may still have a peak
            best.value = (part.total.load(g) > 0.0).where(part.peak.load(g), LOWEST).max(best.value)
        for part in parts():
            below = (part.peak.load(g, lanes=1) - best.value).min(0.0)
            share = lanes.exp2(spec.target, below).lane(0)
            part.peak.store(share, g)
            total.value += share * part.total.load(g)
            unread.value += share * part.unread.load(g)
        total.value += ((sink_logits.load(g) * _BITS_PER_NAT).to(F32) - best.value).apply("exp2")
        masses.store(unread.value / total.value, g)
        for c in ir.loop(0, spec.channels, spec.lanes):
            summed = Variable(ir.constant(0.0, F32, spec.lanes))
            for part in parts():
                values = floats(spec.target, part.output, g, c)
                summed.value = ir.multiply_add(values, part.peak.load(g), summed.value)
            padded.store(lanes.narrowed(summed.value / total.value, spec.query_dtype), c)
        output.store(padded.load(0, lanes=spec.head_dim), g)


def _rescan(spec: Spec, span: Span, query: Query, work: Work, tile: Value) -> Value:
    """Scan one tile of a span exactly. Returns a bit for each token that reaches a threshold."""
    scores = work.scores[:, tile:]
    best = Variable(ir.constant(LOWEST, F32, TILE))
    selection.exact_scores(spec, span, query, work, tile, ir.constant(TILE), scores)
    for g in ir.loop(0, spec.heads):
        scores.store(above := scores.load(g, 0, lanes=TILE) - query.threshold.load(g), g, 0)
        best.value = best.value.max(above)
    return selection.as_bits(best.value >= 0.0)


def _sampled_page(last: Value, i: Value) -> Value:
    """Three pages that stand for all between the ends, and as the fourth the last."""
    return (i < 3).where(1 + (last - 1).max(0) * (2 * i + 1) // 6, last)


def _pages_seen(spec: Spec, pages: Value) -> Iterator[Value]:
    if spec.config.pseudo_max == "sampled":
        yield from (_sampled_page((pages - 1).max(0), i) for i in ir.loop(0, 4))
    else:
        yield from (i * (pages - 1).max(0) for i in ir.loop(0, 2))


def _span_and_place(spec: Spec, head: KVHead, page: Value) -> tuple[Span, Value]:
    return head.span(page // spec.span_pages), page % spec.span_pages


def _prefetch_unquantized(spec: Spec, head: KVHead, page: Value, keys: Array, slot: Value) -> None:
    span, place = _span_and_place(spec, head, page)
    attention.prefetch(spec, span, place * spec.config.page_size + slot, ["v", "units"])
    attention.prefetch_row(spec, keys[slot])


def _use_exact_keys(spec: Spec, head: KVHead, query: Query, work: Work, count: int) -> None:
    """Score the first tokens again, from their unquantized keys."""
    one = ir.constant(1)
    for t in ir.loop(0, count):
        selection.list_range(t, one, work.listed)
        attention.score(spec, head.first_span, head.sink, query.q, work.listed, one, work.weights)
        for g in ir.loop(0, spec.heads):
            work.scores.store(work.weights.load(g, 0), g, t)


def _log_total(softmax: Softmax, g: Value) -> Value:
    return softmax.peak.load(g) + softmax.total.load(g).apply("log2")


def _log_sum(logs: list[Value]) -> Value:
    best = reduce(Value.max, logs).max(LOWEST)
    return best + reduce(add, [(x - best).apply("exp2") for x in logs]).apply("log2")

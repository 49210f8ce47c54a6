"""A step's first phase, for one KV head: attend the ends of the text, and set the threshold."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import add

from ffd_lab.kernels.cpu import channels, marks, rows, scan
from ffd_lab.kernels.cpu.ir import F32, Array, Value, constant, loop, subroutine, when
from ffd_lab.kernels.cpu.lanes import LOWEST
from ffd_lab.kernels.cpu.plan import BATCH, SPAN, Head, Plan, Span
from ffd_lab.kernels.cpu.work import Query, Softmax, Work
from ffd_lab.reference.selection import SINK_DISCOUNT, exact_keys

BITS_PER_NAT = math.log2(math.e)
_LARGEST_DELTA = 1e30  # keeps everything, as infinity does, and makes no NaN


@subroutine
def attend(
    plan: Plan,
    span: Span,
    keys: Array | None,
    query: Query,
    work: Work,
    count: Value,
    into: Softmax,
) -> None:
    """Take the first `count` listed tokens into a softmax. `keys` is as for `rows.score`."""
    for first in loop(0, count, BATCH):
        tokens, size = work.listed[first:], (count - first).min(BATCH)
        rows.score(plan, span, keys, query.q, tokens, size, work.weights)
        rows.weigh(plan, work.weights, size, into)
        rows.add_values(plan, span, tokens, size, work.weights, into.output)


def begin(
    plan: Plan,
    head: Head,
    query: Query,
    work: Work,
    scale: Value,
    deltas: Array,
    tail: Softmax,
    sink: Softmax,
    spare: Softmax,
) -> None:
    """From the queries as they were given, fill in the rest of `query`, and the ends' softmaxes."""
    pages = head.length // plan.config.page_size
    # All of this is cold, so each part is asked for while the part before it is worked on.
    for page in _pages_seen(plan, pages):
        scan.prefetch_statistics(plan, *_located(plan, head, page))
    for t in loop(0, (head.length % plan.config.page_size).min(BATCH)):
        _prefetch_plain(plan, head, head.length // plan.config.page_size, head.tail, t)
    for t in loop(0, exact_keys(plan.config)):
        _prefetch_plain(plan, head, constant(0), head.sink, t)
    if plan.by_channel:
        with when(pages > 0):
            span, last = _located(plan, head, pages - 1)
            channels.choose(plan, query.q, span.statistics[last, 0], query)
            for page in _pages_seen(plan, pages):
                span, place = _located(plan, head, page)
                for i in loop(0, plan.scanned):
                    span.codes.prefetch(rows.listed(query.chosen, i), place)
    factor = (scale * BITS_PER_NAT).to(F32)
    for g in loop(0, plan.heads):
        query.q.store(query.q.load(g, lanes=plan.channels) * factor, g)
        if plan.by_channel:
            query.chosen_q.store(query.chosen_q.load(g, lanes=plan.scanned) * factor, g)
    attend_ends(plan, head, query, work, tail, sink)
    with when(pages > 0):
        find_pseudo_max(plan, head, query, work, tail, sink, spare)
        for g in loop(0, plan.heads):
            delta = deltas.load(g.min(plan.group - 1)).min(_LARGEST_DELTA)
            query.threshold.add((delta * -BITS_PER_NAT).to(F32), g)


def attend_ends(
    plan: Plan, head: Head, query: Query, work: Work, tail: Softmax, sink: Softmax
) -> None:
    """Attend the tokens whose keys are not quantized."""
    in_tail = head.length % plan.config.page_size
    rows.clear(plan, tail)
    rows.clear(plan, sink)
    marks.list_range(head.length % SPAN - in_tail, in_tail, work.listed)
    attend(plan, head.span(head.length // SPAN), head.tail, query, work, in_tail, tail)
    if exact := exact_keys(plan.config):
        marks.list_range(constant(0), count := (head.length - in_tail).min(exact), work.listed)
        attend(plan, head.first_span, head.sink, query, work, count, sink)


def find_pseudo_max(
    plan: Plan, head: Head, query: Query, work: Work, tail: Softmax, sink: Softmax, spare: Softmax
) -> None:
    """`reference.pseudo_max`, into the query's threshold. There must be a sealed page."""
    kind, size = plan.config.pseudo_max, plan.config.page_size
    last = head.length // size - 1

    def weigh(page: Value, refined: bool, count: int = size) -> None:
        """Take the first tokens of a page into the spare softmax."""
        span, first, tokens = head.span(page * size // SPAN), page * size % SPAN, constant(count)
        if refined:
            marks.list_range(first, tokens, work.listed)
            rows.score(plan, span, None, query.q, work.listed, tokens, work.scores)
        else:
            scan.exact_scores(plan, span, query, work, first, tokens, work.scores)
        if refined and (exact := exact_keys(plan.config)):
            with when(page.equals(0)):
                _use_exact_keys(plan, head, query, work, exact)
        rows.weigh(plan, work.scores, tokens, spare)

    rows.clear(plan, spare)
    if kind != "sampled":
        for page in loop(last if kind == "recent" else 0, last + 1, last.max(1)):
            weigh(page, refined=kind != "scan")
        for g in loop(0, plan.heads):
            if kind == "recent":
                found = _log_sum([_log_total(spare, g), _log_total(tail, g)])
            else:
                found = spare.peak.load(g).max(LOWEST if kind == "scan" else tail.peak.load(g))
            query.threshold.store(found, g)
        return

    # As `reference.pseudo_max` estimates the log-sum-exp of all scores.
    sampled, between = Array.on_stack("float32", 4 * plan.heads), (last - 1).max(0)
    for i in loop(0, 4):
        with when((i < 3).where(between, last) > 0):
            weigh(_sampled_page(last, i), refined=False)
        for g in loop(0, plan.heads):
            sampled.store(_log_total(spare, g), g * 4 + i)
        rows.clear(plan, spare)
    if not plan.config.exact_sink and plan.config.sink_tokens:
        weigh(constant(0), refined=True, count=plan.config.sink_tokens)
        sink = spare
    for g in loop(0, plan.heads):
        a, b, c, of_last = (sampled.load(g * 4 + i) for i in range(4))
        usual = a.min(b).max(a.max(b).min(c)) + between.to(F32).apply("log2")
        ends = [_log_total(sink, g) - SINK_DISCOUNT * BITS_PER_NAT, _log_total(tail, g), of_last]
        query.threshold.store(_log_sum([*ends, usual]), g)


def _sampled_page(last: Value, i: Value) -> Value:
    """Three pages that stand for all between the ends, and as the fourth the last."""
    return (i < 3).where(1 + (last - 1).max(0) * (2 * i + 1) // 6, last)


def _pages_seen(plan: Plan, pages: Value) -> Iterator[Value]:
    if plan.config.pseudo_max == "sampled":
        yield from (_sampled_page((pages - 1).max(0), i) for i in loop(0, 4))
    else:
        yield from (i * (pages - 1).max(0) for i in loop(0, 2))


def _located(plan: Plan, head: Head, page: Value) -> tuple[Span, Value]:
    return head.span(page // plan.span_pages), page % plan.span_pages


def _prefetch_plain(plan: Plan, head: Head, page: Value, keys: Array, slot: Value) -> None:
    span, place = _located(plan, head, page)
    rows.prefetch(plan, span, place * plan.config.page_size + slot, ["v", "units"])
    rows.prefetch_row(plan, keys[slot])


def _use_exact_keys(plan: Plan, head: Head, query: Query, work: Work, count: int) -> None:
    for t in loop(0, count):
        marks.list_range(t, constant(1), work.listed)
        rows.score(
            plan, head.first_span, head.sink, query.q, work.listed, constant(1), work.weights
        )
        for g in loop(0, plan.heads):
            work.scores.store(work.weights.load(g, 0), g, t)


def _log_total(softmax: Softmax, g: Value) -> Value:
    return softmax.peak.load(g) + softmax.total.load(g).apply("log2")


def _log_sum(logs: list[Value]) -> Value:
    best = reduce(Value.max, logs).max(LOWEST)
    return best + reduce(add, [(x - best).apply("exp2") for x in logs]).apply("log2")

"""For a scan that leaves channels out: choosing them, and fetching their steps and codes."""

from operator import add
from typing import Any

from ffd_lab.kernels.cpu import lanes
from ffd_lab.kernels.cpu.ir import (
    F64,
    I32,
    I64,
    Array,
    Value,
    Variable,
    constant,
    integer,
    loop,
    unrolled,
    vector,
)
from ffd_lab.kernels.cpu.lanes import floats, reduce_each
from ffd_lab.kernels.cpu.plan import QUAD, Plan, Span
from ffd_lab.kernels.cpu.work import Query
from ffd_lab.reference.reads import LINE
from ffd_lab.reference.selection import channel_count


def choose(plan: Plan, q: Array, steps: Array, query: Query) -> None:
    """`reference.scanned_channels` of q [G, C], in float64 so that near ties fall alike."""
    spread, count = (
        Array.on_stack("float64", plan.channels),
        channel_count(plan.head_dim, plan.config),
    )
    ranked, width = Array.on_stack("int32", plan.channels), plan.lanes // 2
    for c in loop(0, plan.channels, width):
        squares = Variable(constant(0.0, F64, width))
        for g in loop(0, plan.group):
            squares.value += (x := floats(plan.target, q, g, c, lanes=width).to(F64)) * x
        step = floats(plan.target, steps, c, lanes=width).to(F64)
        spread.store(squares.value * step * step, c)
    for c in loop(0, plan.head_dim):
        mine, ahead = spread.load(c), Variable(constant(0, I64, width))
        for first in unrolled(plan.channels, width, most=8):
            others, earlier = spread.load(first, lanes=width), constant([*range(width)]) + first < c
            ahead.value -= ((others > mine) | (others >= mine) & earlier).to(I64)
        ranked.store(c.to(I32), reduce_each([ahead.value], add).lane(0))
    for i in loop(0, plan.scanned):  # those that fill the last tile have no weight
        query.chosen.store(c := ranked.load(i.min(count - 1)), i)
        for g in loop(0, plan.heads):
            query.chosen_q.store((i < count).where(query.q.load(g, c.to(I64)), 0.0), g, i)


def scanned_steps(plan: Plan, steps: Array, query: Query, c: Any) -> Value:
    if not plan.by_channel:
        return floats(plan.target, steps, c)
    chosen = [steps.load(query.chosen.load(c + i).to(I64)) for i in range(plan.lanes)]
    return lanes.widened(plan.target, vector(chosen), "float16")


def interleave(plan: Plan, span: Span, query: Query, page: Value, quads: Array) -> None:
    """Put the bytes of four chosen channels side by side, as a lane multiplies them."""
    codes, count = span.codes[:, page], min(32, plan.run)
    for quad in unrolled(plan.scanned // QUAD, 1):
        channels = [codes[query.chosen.load(quad * QUAD + i).to(I64)] for i in range(QUAD)]
        for i in unrolled(plan.run, count, most=1):
            a, b, c, d = (channel.load(i, lanes=count) for channel in channels)
            pairs = [lanes.interleaved(*pair).view(integer(16)) for pair in ((a, b), (c, d))]
            quads.store(lanes.interleaved(*pairs), quad, i)


def prefetch(plan: Plan, span: Span, query: Query, share: Any, shares: int) -> None:
    """Ask for one of some equal shares of a span's codes that lie by channel."""
    in_channel = plan.span_pages * plan.run // LINE
    lines = -(-plan.scanned * in_channel // shares)
    for line in (share * lines + i for i in range(lines)):
        channel = query.chosen.load(line // in_channel % plan.scanned).to(I64)
        span.codes.prefetch(channel, 0, line % in_channel * LINE)

"""Compensation: the skipped tokens count with their scan scores and a mean value."""

from operator import add

from ffd_lab.kernels.cpu import lanes
from ffd_lab.kernels.cpu.ir import F32, I1, Value, integer, loop, multiply_add, subroutine, when
from ffd_lab.kernels.cpu.lanes import floats
from ffd_lab.kernels.cpu.plan import TILE, Head, Plan, Span
from ffd_lab.kernels.cpu.work import Softmax, Work


@subroutine
def add_span(plan: Plan, span: Span, work: Work, pages: Value, rest: Softmax) -> None:
    """Take the tokens of a span that are not marked into `rest`, whose peak is the threshold.

    Where each page has its own mean value, that is added to the output.
    """
    size, by_page = plan.config.page_size, plan.config.mean_of == "page"
    run = size if by_page else pages * size
    for start in loop(0, pages * size, run):
        for heads in plan.head_groups():
            sums = lanes.zeros(plan.target, len(heads))
            for tile in loop(start, start + run, TILE):
                skipped = (~work.sure.load(tile // 8, element=integer(TILE))).view(I1)
                for t in range(0, TILE, plan.lanes):
                    where = skipped.pick(range(t, t + plan.lanes))
                    for total, g in zip(sums, heads, strict=True):
                        score = floats(plan.target, work.scores, g, tile + t)
                        total.value = lanes.add_exp2(plan.target, total.value, score, where, 3)
            rest.total.add(weights := lanes.totals(sums, add), heads[0])
            for c in plan.registers() if by_page else ():
                mean = floats(plan.target, span.means, start // size, c)
                for i, g in enumerate(heads):
                    so_far = floats(plan.target, rest.output, g, c)
                    rest.output.store(multiply_add(mean, weights.lane(i), so_far), g, c)


def add_one_mean(plan: Plan, head: Head, rest: Softmax) -> None:
    """Give all skipped tokens the mean of the sealed values."""
    sealed = head.length - head.length % plan.config.page_size
    with when(sealed > 0):
        for g in loop(0, plan.heads):
            share = rest.total.load(g) / sealed.to(F32)
            for c in loop(0, plan.channels, plan.lanes):
                rest.output.store(floats(plan.target, head.value_sum, c) * share, g, c)

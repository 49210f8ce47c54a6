"""A step's working memory. Scores in it are in bits."""

from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ffd_lab.kernels.cpu.plan import BATCH, QUAD, SPAN, TILE, Layout, Plan, Record

# Records with the layouts of these names in `Memory`.
Work: TypeAlias = Record
Query: TypeAlias = Record
Softmax: TypeAlias = Record
ENDS = 2  # parts of a softmax that the ends make: the tail's and the exact sink's


class Memory(NamedTuple):
    """Each thread has a `Work` and a spare softmax. Each KV head has a `Query` and some parts."""

    work: Layout
    query: Layout
    softmax: Layout

    def thread_size(self) -> int:
        return self.work.size + self.softmax.size

    def row_size(self, parts: Any) -> Any:
        return parts * self.softmax.size + self.query.size

    def of_thread(self, address: Any) -> tuple[Work, Softmax]:
        return Work(self.work, address), Softmax(self.softmax, address + self.work.size)

    def part(self, query: Query, index: Any) -> Softmax:
        return Softmax(self.softmax, query.address + self.row_size(index))


@lru_cache(256)
def memory_of(plan: Plan) -> Memory:
    heads, scanned, pages = plan.heads, plan.scanned, plan.span_pages + 1
    # A thread's notes on the span at hand. The last of the pages is for exact scans.
    work = Layout(
        digits=("int32", pages, heads, scanned // QUAD, QUAD),  # each word: a digit of 4 channels
        unit=("float32", pages, heads),
        base=("float32", pages, heads),
        margin=("float32", pages),
        folded=("float32", plan.width, scanned),  # q·step
        quads=("int32", pages * plan.by_channel, scanned // QUAD, plan.run),  # codes, 4 to a lane
        scores=("float32", heads, SPAN + TILE),  # rows 4 kB apart would share cache sets
        sure=("int8", SPAN // 8),  # a bit for each token
        maybe=("int8", SPAN // 8),
        listed=("int32", SPAN + 2 * BATCH),  # the tokens to attend
        weights=("float32", heads, BATCH),
    )
    # What all threads know of one KV head's queries.
    query = Layout(
        q=("float32", heads, plan.channels),  # scaled
        threshold=("float32", heads),
        chosen=("int32", scanned),  # the channels that the scan reads, if not all
        chosen_q=("float32", heads, scanned),
    )
    # A running softmax over some of the tokens.
    softmax = Layout(
        peak=("float32", heads),  # what the weights are relative to
        total=("float32", heads),  # the sum of 2 ** (score - peak)
        output=("float32", heads, plan.channels),  # the sum of 2 ** (score - peak) · value
    )
    return Memory(work, query, softmax)

"""Fetching kept rows from memory while the processor computes something else.

A burst of prefetches overflows the processor's queue of misses, and the rest are dropped. So the
addresses go in a queue, and the inner loops issue them one or two at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ffd_lab.kernels.cpu.ir import I64, Array, Value, Variable, constant, loop, prefetch, vectorized

LINE = 64  # bytes that are fetched together
NEXT, END = 0, 1  # where a queue holds the index of its next address, and of its end
HEADER, SLACK = 2, 4  # entries before the addresses, and beyond them


@contextmanager
def prefetching(queue: Array) -> Iterator[Callable[[], None]]:
    """Gives a function that prefetches the next address in the queue. The last one repeats."""
    cursor, last = Variable(queue.load(NEXT)), queue.load(END) - 1

    def prefetch_next() -> None:
        prefetch(queue.load(cursor.value.min(last)))
        cursor.value += 1

    yield prefetch_next
    queue.store(cursor.value, NEXT)


@vectorized
def queue_rows(residual: Array, values: Array, tokens: Array, count: Value, queue: Array) -> None:
    """Issue the rest of the queue, and fill it with the rows tokens[:count] of both tables."""
    for i in loop(queue.load(NEXT), queue.load(END)):
        prefetch(queue.load(i))
    end, steps = Variable(constant(HEADER, I64)), constant([LINE * i for i in range(SLACK)], I64)
    for rows in (residual, values):
        lines = (rows.shape[1] + (LINE - 1)) / LINE
        for i in loop(0, count):
            start = rows.address(tokens.load(i), 0)
            for line in loop(0, lines, SLACK):
                queue.store(steps + (start + line * LINE), end.value + line)
            end.value += lines
    queue.store(constant(HEADER, I64), NEXT)
    queue.store(end.value, END)

"""Fetching kept rows from memory while the processor computes something else.

A burst of prefetches overflows the processor's queue of misses, and the rest are dropped. So the
addresses go on a list, and the inner loops issue them one or two at a time.

A list is int64: the index of the next address, the index of its end, then the addresses.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ffd_lab.kernels.cpu.ir import I64, Array, Value, Variable, constant, loop, prefetch, vectorized

LINE = 64  # bytes that are fetched together
HEADER, SLACK = 2, 4  # entries before the addresses, and beyond them


@contextmanager
def dripping(wanted: Array) -> Iterator[Callable[[], None]]:
    """Gives a function that prefetches the next address on the list. The last one repeats."""
    cursor, last = Variable(wanted.load(0)), wanted.load(1) - 1

    def drip() -> None:
        prefetch(wanted.load(cursor.value.min(last)))
        cursor.value += 1

    yield drip
    wanted.store(cursor.value, 0)


@vectorized
def want_rows(residual: Array, values: Array, tokens: Array, count: Value, wanted: Array) -> None:
    """Issue what is left of the list, and begin one with the rows tokens[:count] of both tables."""
    for i in loop(wanted.load(0), wanted.load(1)):
        prefetch(wanted.load(i))
    end, steps = Variable(constant(HEADER, I64)), constant([LINE * i for i in range(SLACK)], I64)
    for rows in (residual, values):
        lines = (rows.shape[1] + (LINE - 1)) / LINE
        for i in loop(0, count):
            start = rows.address(tokens.load(i), 0)
            for line in loop(0, lines, SLACK):
                wanted.store(steps + (start + line * LINE), end.value + line)
            end.value += lines
    wanted.store(constant(HEADER, I64), 0)
    wanted.store(end.value, 1)

"""Tokens as bits, and from bits to a list."""

from typing import Any

from ffd_lab.kernels.cpu.ir import (
    I1,
    I8,
    I32,
    I64,
    Array,
    Value,
    Variable,
    constant,
    integer,
    loop,
    table,
    when,
)
from ffd_lab.kernels.cpu.plan import BATCH, TILE, Plan
from ffd_lab.reference.reads import refined_ends

# For each byte, the places of its set bits.
_PLACES = b"".join(bytes(i for i in range(8) if n >> i & 1).ljust(8, b"\0") for n in range(256))


def as_bits(flags: Value) -> Value:
    return flags.view(integer(flags.lanes))


def below(count: Value, word: Any) -> Value:
    """A word whose first `count` bits are set. The count may be negative or beyond its end."""
    one, shift = constant(1, word), count.max(0).min(word.width - 1).to(word)
    return (count < word.width).where((one << shift) - 1, -1)


def whole_blocks(marks: Value, block_size: int) -> Value:
    """Set all bits of each block that has one."""
    if block_size == marks.element.width:
        return marks.differs(0).to(marks.element)
    for doubling in range(block_size.bit_length() - 1):
        marks |= marks >> 2**doubling
    firsts = marks & sum(1 << i for i in range(0, marks.element.width, block_size))
    return firsts * (2**block_size - 1)


def first_tile(marks: Value) -> Value:
    """Where the first tile with a set bit begins."""
    return marks.apply("cttz", constant(1, I1)).to(I64) & -TILE


def list_marked(marks: Array, count: Value, least: Value, listed: Array) -> Value:
    """List those of `count` tokens that are marked, but none below `least`.

    Returns how many. A table turns each byte into a list, since branches would be mispredicted.
    """
    places, found = table("places", _PLACES), Variable(constant(0))
    for start in loop(0, count, 64):
        word = marks.load(start // 8, element=I64) & ~below(least - start, I64)
        with when(word.differs(0)):
            for offset in range(0, 64, 8):
                byte = word >> offset & 255
                tokens = places.load(byte * 8, lanes=8, element=I8).to(I32, signed=False)
                listed.store(tokens + start.to(I32) + offset, found.value)
                found.value += byte.apply("ctpop")
    _pad(listed, found.value)
    return found.value


def list_range(first: Value, count: Value, listed: Array) -> None:
    for i in loop(0, count, TILE):
        listed.store(constant([*range(TILE)], I32) + (first + i).to(I32), i)
    _pad(listed, count)


def add_to_tally(plan: Plan, kept: Array, length: Value, tally: Array) -> None:
    """Count the marks of one KV head into its sequence's `Tally`."""
    size = plan.config.page_size
    sealed = length - length % size

    def count(start: Any, stop: Value) -> Value:
        total, word = Variable(constant(0)), integer(min(64, size))
        for t in loop(start, stop, word.width):
            total.value += kept.load(t // 8, element=word).to(I64, signed=False).apply("ctpop")
        return total.value

    tally.store(length, 0)
    tally.add(count(0, sealed), 1)
    first, last = refined_ends(plan.config)
    with when(sealed > size * last):
        tally.add((count(0, constant(size)) - size) * -int(first), 2)
    with when(sealed > 0):
        tally.add((count(sealed - size, sealed) - size) * -int(last), 2)


def _pad(listed: Array, count: Value) -> None:
    """Repeat the last token, for loops that go on to the end of a register, or prefetch."""
    last = listed.load((count - 1).max(0)).broadcast(TILE)
    for i in range(0, BATCH + TILE, TILE):
        listed.store(last, count + i)

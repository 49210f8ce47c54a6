"""Appending on the CPU. It stores the same bits as `reference.seal` and `encode_values`."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from ffd_lab._arrays import KEY_LIMIT, VALUE_LIMIT
from ffd_lab.kernels.cpu import lanes
from ffd_lab.kernels.cpu.ir import (
    F32,
    I8,
    I16,
    I32,
    Array,
    Value,
    Variable,
    constant,
    loop,
    size_of,
    subroutine,
    when,
)
from ffd_lab.kernels.cpu.lanes import floats, narrowed, nearest, widened
from ffd_lab.kernels.cpu.plan import QUAD, SPAN, TILE, Cache, Head, Plan, Span
from ffd_lab.kernels.cpu.threads import FIRST, LAST, SECOND, Thread
from ffd_lab.reference.quantize import FP8_MAX, middle_code, units_per_step
from ffd_lab.reference.selection import exact_keys

_INT8_MAX = 127


class Tokens(NamedTuple):
    """Keys or values [B, Hkv, T, D] with contiguous channels: their address, and strides."""

    address: Any
    by_sequence: Any
    by_head: Any
    by_token: Any

    def of(self, plan: Plan, b: Value, h: Value) -> Array:
        first = Array.at(self.address + b * self.by_sequence + h * self.by_head, plan.dtype)
        return Array(first.data, plan.dtype, (self.by_token, size_of(plan.dtype)))


class Counts(NamedTuple):
    ADDRESS: Any  # of int64 [B]: how many tokens each sequence takes


def append(plan: Plan, arguments: Value, number: Value, phases: Value) -> None:
    thread, size = Thread(arguments, phases), plan.config.page_size
    cache, k, v, given = map(thread.take, (Cache, Tokens, Tokens, Counts))
    counts = Array.at(given.ADDRESS, "int64")

    def tokens_of(row: Value) -> Iterator[tuple[Value, Array, Array]]:
        b, h = row // cache.kv_heads, row % cache.kv_heads
        keys, values = k.of(plan, b, h), v.of(plan, b, h)
        for t in loop(0, counts.load(b)):
            yield t, keys[t], values[t]

    for row in thread.tasks(FIRST, cache.rows):
        for _, key, value in tokens_of(row):
            thread.refuse(lanes.beyond(key, plan.head_dim, KEY_LIMIT))
            thread.refuse(lanes.beyond(value, plan.head_dim, VALUE_LIMIT))
    for row in thread.tasks(SECOND, cache.rows):
        head = cache.head(plan, row)
        for t, key, value in tokens_of(row):
            span, place = head.span((head.length + t) // SPAN), (head.length + t) % SPAN
            _copy(plan, key, head.tail[place % size])
            _store_value(plan, span, value, place)
            with when((place % size).equals(size - 1)):
                seal(plan, head, span, place // size)
                for i in loop(
                    0, (head.length + t < size).where(constant(exact_keys(plan.config)), 0)
                ):
                    _copy(plan, head.tail[i], head.sink[i])
    for b in thread.tasks(LAST, cache.rows // cache.kv_heads):
        Array.at(cache.LENGTHS, "int64").add(counts.load(b), b)


def sum_values(plan: Plan, arguments: Value, number: Value, phases: Value) -> None:
    """Add up the sealed values anew, as after a crop."""
    cache = (thread := Thread(arguments, phases)).take(Cache)
    for row in thread.tasks(LAST, cache.rows):
        head = cache.head(plan, row)
        head.value_sum.store(constant(0.0, F32, plan.channels), 0)
        for page in loop(0, head.length // plan.config.page_size):
            _note_mean(plan, head, head.span(page // plan.span_pages), page % plan.span_pages)


@subroutine
def seal(plan: Plan, head: Head, span: Span, page: Value) -> None:
    """Quantize the full tail into a page."""
    config, target, size = plan.config, plan.target, plan.config.page_size
    width, middle = max(TILE, 32 // config.bits), middle_code(config.bits)
    codes = Array.on_stack("int8", size * width)
    for c in loop(0, plan.channels, width):
        center, step = _statistics(plan, head, span, page, c, width)
        divisor = (step > 0.0).where(step, 1.0)
        for t in loop(0, size):
            error = floats(target, head.tail, t, c, lanes=width) - center
            code = nearest(error / divisor + middle, 0.0, 2.0**config.bits - 1)
            codes.store(code.to(I8), t * width)
            if config.residual != "whole":
                error -= step * (code.to(F32) - middle)
            if config.residual == "fp8":
                span.residual.store(
                    narrowed(error.max(-FP8_MAX).min(FP8_MAX), "fp8"), page * size + t, c
                )
            elif config.residual != "none":
                rest = nearest(error / divisor * units_per_step(config), -_INT8_MAX, _INT8_MAX)
                span.residual.store(rest.to(I8), page * size + t, c)
        (_pack_by_channel if plan.by_channel else _pack_by_token)(plan, span, page, c, codes, width)
    if config.compensate:
        _note_mean(plan, head, span, page)


def _statistics(
    plan: Plan, head: Head, span: Span, page: Value, c: Value, width: int
) -> tuple[Value, Value]:
    """Store the center and the step of `width` channels, and return them as stored."""
    config, target = plan.config, plan.target
    low, high = (Variable(floats(target, head.tail, 0, c, lanes=width)) for _ in range(2))
    for t in loop(1, config.page_size):
        key = floats(target, head.tail, t, c, lanes=width)
        low.value, high.value = key.min(low.value), key.max(high.value)
    center, steps = key.like(0.0), middle_code(config.bits)
    if config.quantizer == "centered":
        span.statistics.store(
            bits := narrowed((high.value + low.value) * 0.5, "float16"), page, 1, c
        )
        center, steps = widened(target, bits, "float16"), 2**config.bits / 2
    step = (high.value - center).max(center - low.value) / steps
    bits = narrowed(step, "float16")
    bits -= (widened(target, bits, "float16") < step).to(I16)  # true is -1, so this rounds up
    span.statistics.store(bits, page, 0, c)
    return center, widened(target, bits, "float16")


def _pack_by_token(plan: Plan, span: Span, page: Value, c: Value, codes: Array, width: int) -> None:
    bits, in_word = plan.config.bits, 32 // plan.config.bits
    for t in loop(0, plan.config.page_size):
        for first in range(0, width, in_word):
            quads = [
                codes.load(t * width + first + i, element=I32) for i in range(0, in_word, QUAD)
            ]
            word = reduce(or_, [quad << plane * bits for plane, quad in enumerate(quads)])
            span.codes.store(word, page, (c + first) // in_word, t)


def _pack_by_channel(
    plan: Plan, span: Span, page: Value, c: Value, codes: Array, width: int
) -> None:
    channels = span.codes[c:, page]
    for i in loop(0, plan.run):
        firsts = range(0, plan.config.page_size, plan.run)
        planes = [codes.load((i + first) * width, lanes=width) for first in firsts]
        packed = reduce(or_, [x << plane * plan.config.bits for plane, x in enumerate(planes)])
        for channel in range(width):
            channels.store(packed.lane(channel), channel, i)


def _store_value(plan: Plan, span: Span, value: Array, place: Value) -> None:
    if plan.config.value_bits == 16:
        _copy(plan, value, span.v[place])
        return
    padded, target = Array.on_stack(plan.dtype, plan.channels), plan.target
    padded.store(padded.load(0, lanes=plan.channels).like(0), 0)
    _copy(plan, value, padded)
    largest = Variable(constant(0.0, F32, plan.lanes))
    for c in plan.registers():
        largest.value = floats(target, padded, c).apply("fabs").max(largest.value)
    bits = narrowed(lanes.reduce_each([largest.value], Value.max) / _INT8_MAX, "bfloat16")
    span.units.store(bits, place)
    unit = widened(target, bits, "bfloat16").lane(0)
    for c in plan.registers():
        scaled = floats(target, padded, c) / (unit > 0.0).where(unit, 1.0)
        span.v.store(nearest(scaled, -_INT8_MAX, _INT8_MAX).to(I8), place, c)


def _note_mean(plan: Plan, head: Head, span: Span, page: Value) -> None:
    """Store a page's mean value, or add its values to the sum of all."""
    for c in loop(0, plan.channels, plan.lanes):
        total = Variable(constant(0.0, F32, plan.lanes))
        for t in loop(page * plan.config.page_size, (page + 1) * plan.config.page_size):
            value = floats(plan.target, span.v, t, c)
            if plan.config.value_bits == 8:
                value *= floats(plan.target, span.units, t, lanes=1).lane(0)
            total.value += value
        if plan.config.mean_of == "all":
            head.value_sum.add(total.value, c)
        else:
            span.means.store(narrowed(total.value / plan.config.page_size, plan.dtype), page, c)


def _copy(plan: Plan, source: Array, row: Array) -> None:
    row.store(source.load(0, lanes=plan.head_dim * size_of(plan.dtype), element=I8), 0)

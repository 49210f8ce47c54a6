"""Appending on the CPU. It stores the same bits as `reference.seal` and `encode_values`."""

from collections.abc import Iterator
from functools import reduce
from operator import or_
from typing import NamedTuple

from ffd_lab._arrays import KEY_LIMIT, VALUE_LIMIT
from ffd_lab.kernels.cpu import ir, lanes
from ffd_lab.kernels.cpu.ir import F32, I8, I16, I32, Array, Value, Variable
from ffd_lab.kernels.cpu.lanes import floats, narrowed, nearest, widened
from ffd_lab.kernels.cpu.spec import (
    FIRST,
    LAST,
    QUAD,
    SECOND,
    SPAN,
    TILE,
    CacheArguments,
    KVHead,
    Span,
    Spec,
    Worker,
)
from ffd_lab.reference.quantize import FP8_MAX, middle_code, units_per_step
from ffd_lab.reference.selection import exact_keys

_INT8_MAX = 127


class StridedTokens(NamedTuple):
    """Keys or values [B, Hkv, T, D] with contiguous channels: their address, and strides."""

    address: Value
    by_sequence: Value
    by_head: Value
    by_token: Value

    def of(self, spec: Spec, b: Value, h: Value) -> Array:
        first = Array.at(self.address + b * self.by_sequence + h * self.by_head, spec.dtype)
        return Array(first.data, spec.dtype, (self.by_token, ir.size_of(spec.dtype)))


class Counts(NamedTuple):
    ADDRESS: Value  # of int64 [B]: how many tokens each sequence takes


def append(spec: Spec, arguments: Value, number: Value, phases: Value) -> None:
    """The program of an append: check all tokens, store them, and then advance the lengths."""
    worker = Worker(arguments, phases)
    size = spec.config.page_size
    cache, k, v, given = map(worker.take, (CacheArguments, StridedTokens, StridedTokens, Counts))
    counts = Array.at(given.ADDRESS, "int64")

    def tokens_of(row: Value) -> Iterator[tuple[Value, Array, Array]]:
        b, h = row // cache.kv_heads, row % cache.kv_heads
        keys, values = k.of(spec, b, h), v.of(spec, b, h)
        for t in ir.loop(0, counts.load(b)):
            yield t, keys[t], values[t]

    for row in worker.tasks(FIRST, cache.rows):
        for _, key, value in tokens_of(row):
            worker.refuse(lanes.beyond(key, spec.head_dim, KEY_LIMIT))
            worker.refuse(lanes.beyond(value, spec.head_dim, VALUE_LIMIT))
    for row in worker.tasks(SECOND, cache.rows):
        head = cache.head(spec, row)
        for t, key, value in tokens_of(row):
            span, place = head.span((head.length + t) // SPAN), (head.length + t) % SPAN
            _copy(spec, key, head.tail[place % size])
            _store_value(spec, span, value, place)
            with ir.when((place % size).equals(size - 1)):
                seal(spec, head, span, place // size)
                exact = (head.length + t < size).where(ir.constant(exact_keys(spec.config)), 0)
                for i in ir.loop(0, exact):
                    _copy(spec, head.tail[i], head.sink[i])
    for b in worker.tasks(LAST, cache.rows // cache.kv_heads):
        Array.at(cache.LENGTHS, "int64").add(counts.load(b), b)


def sum_values(spec: Spec, arguments: Value, number: Value, phases: Value) -> None:
    """Add up the sealed values anew, as after a crop."""
    worker = Worker(arguments, phases)
    cache = worker.take(CacheArguments)
    for row in worker.tasks(LAST, cache.rows):
        head = cache.head(spec, row)
        head.value_sum.store(ir.constant(0.0, F32, spec.channels), 0)
        for page in ir.loop(0, head.length // spec.config.page_size):
            _store_mean(spec, head, head.span(page // spec.span_pages), page % spec.span_pages)


@ir.subroutine
def seal(spec: Spec, head: KVHead, span: Span, page: Value) -> None:
    """Quantize the full tail into a page."""
    config, target = spec.config, spec.target
    size = spec.config.page_size
    width = max(TILE, 32 // config.bits)
    middle = middle_code(config.bits)
    codes = Array.on_stack("int8", size * width)
    for c in ir.loop(0, spec.channels, width):
        center, step = _statistics(spec, head, span, page, c, width)
        divisor = (step > 0.0).where(step, 1.0)
        for t in ir.loop(0, size):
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
        pack = _pack_by_channel if spec.by_channel else _pack_by_token
        pack(spec, span, page, c, codes, width)
    if config.adds_mean:
        _store_mean(spec, head, span, page)


def _statistics(
    spec: Spec, head: KVHead, span: Span, page: Value, c: Value, width: int
) -> tuple[Value, Value]:
    """Store the center and the step of `width` channels, and return them as stored."""
    config, target = spec.config, spec.target
    low, high = (Variable(floats(target, head.tail, 0, c, lanes=width)) for _ in range(2))
    for t in ir.loop(1, config.page_size):
        key = floats(target, head.tail, t, c, lanes=width)
        low.value, high.value = key.min(low.value), key.max(high.value)
    center = key.like(0.0)
    steps = middle_code(config.bits)
    if config.quantizer == "centered":
        statistics = span.statistics
        bits = narrowed((high.value + low.value) * 0.5, "float16")
        statistics.store(bits, page, 1, c)
        center = widened(target, bits, "float16")
        steps = 2**config.bits / 2
    step = (high.value - center).max(center - low.value) / steps
    bits = narrowed(step, "float16")
    bits -= (widened(target, bits, "float16") < step).to(I16)  # true is -1, so this rounds up
    span.statistics.store(bits, page, 0, c)
    return center, widened(target, bits, "float16")


def _pack_by_token(spec: Spec, span: Span, page: Value, c: Value, codes: Array, width: int) -> None:
    bits = spec.config.bits
    in_word = 32 // spec.config.bits
    for t in ir.loop(0, spec.config.page_size):
        for first in range(0, width, in_word):
            places = range(0, in_word, QUAD)
            quads = [codes.load(t * width + first + i, element=I32) for i in places]
            word = reduce(or_, [quad << plane * bits for plane, quad in enumerate(quads)])
            span.codes.store(word, page, (c + first) // in_word, t)


def _pack_by_channel(
    spec: Spec, span: Span, page: Value, c: Value, codes: Array, width: int
) -> None:
    channels = span.codes[c:, page]
    for i in ir.loop(0, spec.run):
        firsts = range(0, spec.config.page_size, spec.run)
        planes = [codes.load((i + first) * width, lanes=width) for first in firsts]
        packed = reduce(or_, [x << plane * spec.config.bits for plane, x in enumerate(planes)])
        for channel in range(width):
            channels.store(packed.lane(channel), channel, i)


def _store_value(spec: Spec, span: Span, value: Array, place: Value) -> None:
    if spec.config.value_bits == 16:
        _copy(spec, value, span.v[place])
        return
    padded = Array.on_stack(spec.dtype, spec.channels)
    target = spec.target
    padded.store(padded.load(0, lanes=spec.channels).like(0), 0)
    _copy(spec, value, padded)
    largest = Variable(ir.constant(0.0, F32, spec.lanes))
    for c in spec.registers():
        largest.value = floats(target, padded, c).apply("fabs").max(largest.value)
    bits = narrowed(lanes.reduce_each([largest.value], Value.max) / _INT8_MAX, "bfloat16")
    span.units.store(bits, place)
    unit = widened(target, bits, "bfloat16").lane(0)
    for c in spec.registers():
        scaled = floats(target, padded, c) / (unit > 0.0).where(unit, 1.0)
        span.v.store(nearest(scaled, -_INT8_MAX, _INT8_MAX).to(I8), place, c)


def _store_mean(spec: Spec, head: KVHead, span: Span, page: Value) -> None:
    """Store a page's mean value, or add its values to the sum of all."""
    for c in ir.loop(0, spec.channels, spec.lanes):
        total = Variable(ir.constant(0.0, F32, spec.lanes))
        for t in ir.loop(page * spec.config.page_size, (page + 1) * spec.config.page_size):
            value = floats(spec.target, span.v, t, c)
            if spec.config.value_bits == 8:
                value *= floats(spec.target, span.units, t, lanes=1).lane(0)
            total.value += value
        if spec.config.mean_of == "all":
            head.value_sum.add(total.value, c)
        else:
            span.means.store(narrowed(total.value / spec.config.page_size, spec.dtype), page, c)


def _copy(spec: Spec, source: Array, row: Array) -> None:
    row.store(source.load(0, lanes=spec.head_dim * ir.size_of(spec.dtype), element=I8), 0)

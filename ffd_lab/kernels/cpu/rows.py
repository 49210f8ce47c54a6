"""The inner loops over listed tokens: their keys, their weights and their values."""

from typing import Any

from ffd_lab.kernels.cpu import lanes
from ffd_lab.kernels.cpu.ir import (
    F32,
    I32,
    I64,
    Array,
    Value,
    Variable,
    constant,
    loop,
    multiply_add,
    size_of,
    subroutine,
    unrolled,
    vector,
)
from ffd_lab.kernels.cpu.lanes import FP8_GAIN, LOWEST, floats
from ffd_lab.kernels.cpu.plan import BATCH, QUAD, Plan, Span
from ffd_lab.kernels.cpu.work import Softmax
from ffd_lab.reference.quantize import middle_code, units_per_step
from ffd_lab.reference.reads import LINE


def clear(plan: Plan, softmax: Softmax) -> None:
    for g in loop(0, plan.heads):
        softmax.peak.store(constant(LOWEST, F32), g)
        softmax.total.store(constant(0.0, F32), g)
        for c in plan.registers():
            softmax.output.store(constant(0.0, F32, plan.lanes), g, c)


def prefetch(plan: Plan, span: Span, token: Value, names: Any = ("residual", "v", "units")) -> None:
    """Ask for a token's rows in some of the span's arrays."""
    for name in names:
        if all(span.layout.arrays[name][2]):  # the config may leave it empty
            prefetch_row(plan, getattr(span, name)[token])


def prefetch_row(plan: Plan, row: Array) -> None:
    for c in range(0, plan.channels if row.strides else 1, LINE // size_of(row.kind)):
        row.prefetch(c)


def listed(tokens: Array, i: Any) -> Value:
    return tokens.load(i).to(I64, signed=False)


@subroutine
def score(
    plan: Plan, span: Span, keys: Array | None, q: Array, tokens: Array, count: Value, scores: Array
) -> None:
    """scores[g, i] = q[g] · the key of tokens[i], for i < count and a little beyond.

    The keys are unquantized `keys` [page_size, C], or else refined from the span's pages.
    """
    together = min(4, plan.target.accumulators // plan.width) // 2 * 2
    in_one_page = plan.config.block_size >= together and not plan.config.exact_sink
    size = plan.config.page_size
    for i in loop(0, count, together):
        places = [listed(tokens, i + j) for j in range(together)]
        for ahead in (listed(tokens, i + j + BATCH) for j in range(together)):
            if keys is None:
                prefetch(plan, span, ahead, ["residual", "units"])
            else:
                prefetch_row(plan, keys[ahead % size])
        for heads in plan.head_groups():
            sums = [lanes.zeros(plan.target, together) for _ in heads]
            for c in unrolled(plan.channels, plan.lanes, most=1):
                queries = [floats(plan.target, q, g, c) for g in heads]
                for j, token in enumerate(places):
                    if keys is None:  # tokens of one page share the loads of its statistics
                        key = _refined(
                            plan, span, places[0 if in_one_page else j] // size, token, c
                        )
                    else:
                        key = floats(plan.target, keys, token % size, c)
                    for row, query in zip(sums, queries, strict=True):
                        row[j].value = multiply_add(key, query, row[j].value)
            dots = lanes.totals([total for row in sums for total in row])
            for n, g in enumerate(heads):
                scores.store(dots.pick(range(n * together, (n + 1) * together)), g, i)


@subroutine
def weigh(plan: Plan, scores: Array, count: Value, softmax: Softmax) -> None:
    """Online softmax: turn scores[:, :count] into weights, and rescale what came before."""
    lane = constant([*range(plan.lanes)], I32)

    def load(g: Any, t: Value) -> Value:
        return (lane < (count - t).to(I32)).where(floats(plan.target, scores, g, t), LOWEST)

    for heads in plan.head_groups():
        largest = [Variable(constant(LOWEST, F32, plan.lanes)) for _ in heads]
        for t in loop(0, count, plan.lanes):
            for best, g in zip(largest, heads, strict=True):
                best.value = load(g, t).max(best.value)
        old = softmax.peak.load(heads[0], lanes=plan.width)
        new = lanes.totals(largest, Value.max).max(old)
        shrink, sums = lanes.exp2(plan.target, old - new), lanes.zeros(plan.target, len(heads))
        for t in loop(0, count, plan.lanes):
            for i, g in enumerate(heads):
                scores.store(weight := lanes.exp2(plan.target, load(g, t) - new.lane(i)), g, t)
                sums[i].value += weight
        total = softmax.total.load(heads[0], lanes=plan.width) * shrink
        softmax.total.store(total + lanes.totals(sums), heads[0])
        softmax.peak.store(new, heads[0])
        for c in unrolled(plan.channels, plan.lanes, most=1):
            for i, g in enumerate(heads):
                softmax.output.store(
                    floats(plan.target, softmax.output, g, c) * shrink.lane(i), g, c
                )


@subroutine
def add_values(
    plan: Plan, span: Span, tokens: Array, count: Value, weights: Array, output: Array
) -> None:
    """output[g] += weights[g, :count] · the values of tokens[:count]."""
    if plan.config.value_bits == 8:
        for i in loop(0, count, QUAD):
            units = vector([span.units.load(listed(tokens, i + j)) for j in range(QUAD)])
            for g in unrolled(plan.heads, 1):
                unit = lanes.widened(plan.target, units, "bfloat16")
                weights.store(weights.load(g, i, lanes=QUAD) * unit, g, i)
    registers, fitting = plan.channels // plan.lanes, plan.target.accumulators // plan.width
    together = max(n for n in range(1, min(8, fitting) + 1) if registers % n == 0)
    for heads in plan.head_groups():
        for first in loop(0, plan.channels, together * plan.lanes):
            channels = [first + n * plan.lanes for n in range(together)]
            sums = [[Variable(floats(plan.target, output, g, c)) for c in channels] for g in heads]
            for i in loop(0, count):
                ahead = span.v[listed(tokens, i + BATCH)]
                for c in channels[:: LINE // (plan.lanes * size_of(span.v.kind))]:
                    ahead.prefetch(c)
                row = span.v[listed(tokens, i)]
                values = [floats(plan.target, row, c) for c in channels]
                for g, of_head in zip(heads, sums, strict=True):
                    weight = weights.load(g, i).broadcast(plan.lanes)
                    for total, value in zip(of_head, values, strict=True):
                        total.value = multiply_add(value, weight, total.value)
            for g, of_head in zip(heads, sums, strict=True):
                for c, total in zip(channels, of_head, strict=True):
                    output.store(total.value, g, c)


def _refined(plan: Plan, span: Span, page: Value, token: Value, c: Any) -> Value:
    """A register of one key's channels, from its codes and its residual."""
    config, target = plan.config, plan.target
    step, key = floats(target, span.statistics, page, 0, c), constant(0.0, F32, plan.lanes)
    if config.quantizer == "centered":
        key = floats(target, span.statistics, page, 1, c)
    if config.residual != "whole":
        key = multiply_add(step, -middle_code(config.bits), key)
        key = multiply_add(
            _codes(plan, span.codes[page, :, token % config.page_size], c), step, key
        )
    if config.residual != "none":
        gain = FP8_GAIN if config.residual == "fp8" else step * (1 / units_per_step(config))
        key = multiply_add(floats(target, span.residual, token, c), gain, key)
    return key


def _codes(plan: Plan, words: Array, c: Any) -> Value:
    """The codes of one token's channels from c, as floats."""
    bits, in_word = plan.config.bits, 32 // plan.config.bits
    count = min(in_word, plan.lanes)
    shifts = constant([i % QUAD * 8 + i // QUAD * bits for i in range(count)], I32)
    if count < in_word:
        shifts += (constant(0).like(c) % in_word // QUAD * bits).to(I32)
    loaded = [words.load(c // in_word + i) for i in range(plan.lanes // count)]
    return (lanes.joined([x.broadcast(count) >> shifts for x in loaded]) & 2**bits - 1).to(F32)

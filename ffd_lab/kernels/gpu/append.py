"""Appending in Triton, with the lengths on the device so that a CUDA graph can replay it.

It stores the very bits of `reference.seal`, provided that multiplies and adds are not fused.
"""

import triton
import triton.language as tl

from ffd_lab._arrays import KEY_LIMIT, VALUE_LIMIT
from ffd_lab.kernels import store
from ffd_lab.kernels.gpu.numbers import round_to_even, to_fp8, to_int8, to_stored, widen
from ffd_lab.reference.quantize import INT8_UNITS

CHANNELS = tl.constexpr(16)  # for each program
NO_ROOM, NOT_FINITE = tl.constexpr(store.NO_ROOM), tl.constexpr(store.NOT_FINITE)
_INT8_UNITS = tl.constexpr(INT8_UNITS)
_KEY_LIMIT, _VALUE_LIMIT = tl.constexpr(KEY_LIMIT), tl.constexpr(VALUE_LIMIT)


@triton.jit(do_not_specialize=["tokens", "capacity", "rows"])
def append_kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    cache: tl.tuple,
    counts: tl.tensor,
    tokens: tl.tensor,
    capacity: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program fills 16 channels of one page of one row.

    A sequence gains counts[b] tokens, or `tokens` if counts is None.
    """
    # Rows and pages share the one axis of the grid that may pass 65,535.
    row, nth_page = (tl.program_id(0) % rows).to(tl.int64), tl.program_id(0) // rows
    sequence = row // S.kv_heads
    length = tl.load(cache.lengths + sequence)
    count = tokens if counts is None else tl.load(counts + sequence)
    page = length // S.page + nth_page
    end = length + count
    token = tl.arange(0, S.page)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    if end // S.page >= capacity:
        tl.store(cache.faults + sequence, NO_ROOM)
    elif page * S.page < end:
        slot = page.to(tl.int64) * rows + row
        new = page * S.page + token - length
        stored: tl.constexpr = cache.tail.dtype.element_ty
        keys = load_tokens(k, k_strides, row, new, count, channel, S)
        values = load_tokens(v, v_strides, row, new, count, channel, S)
        fine = (tl.abs(keys) <= _KEY_LIMIT) & (tl.abs(values) <= _VALUE_LIMIT)
        if tl.min(fine.to(tl.int32)) == 0:
            tl.store(cache.faults + sequence, NOT_FINITE)
        place = cache.v + (slot * S.page + token) * S.channels + channel
        is_new = (new >= 0) & (new < count)
        unit_place = cache.units + slot * S.page + token
        if S.int8_values:
            units = find_units(cache, v, v_strides, row, new, count, S)
            is_ours = token < tl.where(tl.program_id(1) == 0, S.page, 0)  # one program stores them
            tl.store(unit_place, units, mask=is_new & is_ours)
            divisor = tl.broadcast_to(tl.where(widen(units) > 0, widen(units), 1.0), values.shape)
            rounded = to_int8(tl.div_rn(values, divisor))
            tl.store(place, rounded, mask=is_new)
            values = widen(rounded) * widen(units)
        else:
            tl.store(place, to_stored(values, stored), mask=is_new)

        tail = cache.tail + (row * S.page + token) * S.channels + channel
        if (page + 1) * S.page <= end:
            keys = tl.where(new < 0, widen(tl.load(tail, mask=new < 0, other=0)), keys)
            seal(cache, slot, keys, channel, S)
            if S.exact_keys:
                sink = cache.sink + (row * S.exact_keys + token) * S.channels + channel
                tl.store(sink, to_stored(keys, stored), mask=page * S.page + token < S.exact_keys)
            if S.compensate:
                old = widen(tl.load(place, mask=new < 0, other=0))
                if S.int8_values:
                    old *= widen(tl.load(unit_place, mask=new < 0, other=0))
                total = tl.sum(tl.where(new < 0, old, values), axis=0, keep_dims=True)
                if S.one_mean:
                    tl.atomic_add(cache.value_sum + row * S.channels + channel, total)
                else:
                    mean = cache.means + slot * S.channels + channel
                    tl.store(mean, to_stored(total / S.page, stored))
        if nth_page == 0:  # only this program reads the old tail, so it writes the new one
            tl.debug_barrier()
            last = end // S.page * S.page + token - length
            newest = load_tokens(k, k_strides, row, last, count, channel, S)
            tl.store(tail, to_stored(newest, stored), mask=(last >= 0) & (last < count))


@triton.jit(do_not_specialize=["tokens"])
def advance_kernel(cache: tl.tuple, counts: tl.tensor, tokens: tl.tensor, alarm: tl.tensor) -> None:
    """Add the new tokens to one sequence's length. If its append failed, tell the host instead."""
    sequence = tl.program_id(0)
    count = tokens if counts is None else tl.load(counts + sequence)
    if tl.load(cache.faults + sequence) == 0:
        tl.store(cache.lengths + sequence, tl.load(cache.lengths + sequence) + count)
    else:
        tl.store(alarm, 1)


@triton.jit
def seal(
    cache: tl.tuple, slot: tl.tensor, keys: tl.tensor, channel: tl.tensor, S: tl.constexpr
) -> None:
    """Quantize some channels of a page, keys [page, n] in float32."""
    middle: tl.constexpr = (2**S.bits - 1) / 2
    low, high = tl.min(keys, axis=0, keep_dims=True), tl.max(keys, axis=0, keep_dims=True)
    statistics = cache.statistics + slot * ((1 + S.centered) * S.channels) + channel
    if S.centered:
        center = ((high + low) * 0.5).to(tl.float16)
        tl.store(statistics + S.channels, center)
    else:
        center = tl.zeros(low.shape, tl.float16)
    center = center.to(tl.float32)
    steps = tl.full(low.shape, middle + 0.5 * S.centered, tl.float32)
    needed = tl.div_rn(tl.maximum(high - center, center - low), steps)
    nearest = needed.to(tl.float16)
    rounded_up = nearest.to(tl.int16, bitcast=True) + (nearest.to(tl.float32) < needed).to(tl.int16)
    tl.store(statistics, rounded_up.to(tl.float16, bitcast=True))
    step = rounded_up.to(tl.float16, bitcast=True).to(tl.float32)

    divisor = tl.broadcast_to(tl.where(step > 0, step, 1.0), keys.shape)
    level = round_to_even(tl.div_rn(keys - center, divisor) + middle)
    codes = tl.minimum(tl.maximum(level, 0.0), 2 * middle)
    token = tl.arange(0, S.page)[:, None]
    shifted = codes.to(tl.int32) << (token // S.word_rows * S.bits)
    words = tl.sum(tl.reshape(shifted, (16 // S.bits, S.word_rows, CHANNELS)), axis=0)
    word_row = tl.arange(0, S.word_rows)[:, None]
    word = channel * S.word_rows + word_row if S.by_channel else word_row * S.channels + channel
    tl.store(cache.codes + slot * (S.word_rows * S.channels) + word, words.to(tl.int16))

    error = keys - center if S.residual == "whole" else (keys - center) - step * (codes - middle)
    place = cache.residual + (slot * S.page + token) * S.channels + channel
    if S.residual == "fp8":
        tl.store(place, to_fp8(error))
    elif S.residual != "none":
        in_step: tl.constexpr = _INT8_UNITS / 2**S.bits if S.residual == "whole" else _INT8_UNITS
        tl.store(place, to_int8(tl.div_rn(error, divisor) * in_step))


@triton.jit
def load_tokens(
    x: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    channel: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """x[b, h, token, channel] in float32, and 0 for tokens outside 0 to count."""
    x += row // S.kv_heads * strides[0] + row % S.kv_heads * strides[1]
    place = x + token.to(tl.int64) * strides[2] + channel.to(tl.int64) * strides[3]
    real = (token >= 0) & (token < count) & (channel < S.head_dim)
    return widen(tl.load(place, mask=real, other=0))


@triton.jit
def find_units(
    cache: tl.tuple,
    v: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    token: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """The units [page, 1] of `reference.encode_values`, as stored. They depend on all channels."""
    largest = tl.zeros((S.page, CHANNELS), tl.float32)
    for first in tl.static_range(0, S.channels, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        values = load_tokens(v, strides, row, token, count, channel, S)
        largest = tl.maximum(largest, tl.abs(values))
    size = tl.max(largest, axis=1, keep_dims=True)
    units = tl.div_rn(size, tl.full(size.shape, 127, tl.float32))
    return to_stored(units, cache.units.dtype.element_ty)

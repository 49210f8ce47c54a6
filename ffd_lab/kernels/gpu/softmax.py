"""A running softmax in Triton, the parts that programs make of it, and their merge."""

import triton
import triton.language as tl

from ffd_lab.kernels.gpu.numbers import add_pairs, from_int8, halves, in_pairs, to_stored, widen
from ffd_lab.kernels.gpu.tally import add_to_tally

MOST_SKIPPED_PARTS = tl.constexpr(64)
# Keeps small weights, which add up over a long context, within float16's range.
_WEIGHT_GAIN = tl.constexpr(32768)


@triton.jit
def new_softmax(S: tl.constexpr) -> tl.tuple:
    """The largest score [1, H], and relative to it the sums of weights [tile, H] and of weighted
    values [C, 2H]. Those are in a unit, which comes last. The peak starts finite, so that an empty
    softmax gives no NaN."""
    peak = tl.full((1, S.padded_group), -1e30, tl.float32)
    total = tl.zeros((S.tile, S.padded_group), tl.float32)
    output = tl.zeros((S.padded_channels, 2 * S.padded_group), tl.float32)
    return peak, total, output, tl.full((), 1e-30, tl.float32)


@triton.jit
def attend(
    softmax: tl.tuple, scores: tl.tensor, values: tl.tensor, units: tl.tensor, paired: tl.constexpr
) -> tl.tuple:
    """Take scores [tile, H] into a running softmax, with what `load_values` gave.

    If the values are `paired`, the output has the even channels first.
    """
    old_peak, total, output, unit = softmax
    peak = tl.maximum(old_peak, tl.max(scores, axis=0, keep_dims=True))
    shrink, weights = tl.exp(old_peak - peak), tl.exp(scores - peak) * _WEIGHT_GAIN
    total = total * shrink + weights
    values = tl.trans(values)
    if paired:  # relative to the largest so far, their units fit in float16
        old_unit, unit = unit, tl.maximum(unit, tl.max(widen(units)))
        shrink, weights = shrink * (old_unit / unit), weights * (widen(units) / unit)
        both = tl.join(from_int8(values), from_int8(values >> 8))
        values = tl.reshape(tl.permute(both, (2, 0, 1)), (output.shape[0], values.shape[1]))
    else:
        unit = tl.full((), 1.0, tl.float32)
    if values.dtype == tl.int16:
        values = widen(values)
    columns = halves(in_pairs(weights), values.dtype)
    output = tl.dot(values, columns, output * in_pairs(shrink), input_precision="ieee")
    return peak, total, output, unit


@triton.jit
def store_part(
    softmax: tl.tuple,
    parts: tl.tuple,
    row: tl.tensor,
    part: tl.tensor,
    part_count: tl.tensor,
    paired: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """Write a softmax to parts: peak and total [B, Hq, parts] and output [B, Hq, parts, C]."""
    peak, total, output, unit = softmax
    head, channel = tl.arange(0, S.padded_group)[None, :], tl.arange(0, S.padded_channels)[:, None]
    if paired:
        channel = 2 * channel % S.padded_channels + 2 * channel // S.padded_channels
    index, real = (row * S.group + head) * part_count + part, head < S.group
    total = tl.sum(total, axis=0, keep_dims=True)
    tl.store(parts[0] + index, peak, mask=real)
    tl.store(parts[1] + index, total, mask=real)
    tl.store(
        parts[2] + index * S.padded_channels + channel,
        add_pairs(output) * unit,
        mask=real & (total != 0),
    )


@triton.jit
def merge_parts(
    parts: tl.tuple, part_count: tl.tensor, head: tl.tensor, channel: tl.tensor, width: tl.constexpr
) -> tl.tuple:
    """16 channels of one query head's output, and its peak and total, from `store_part`'s parts."""
    peak, total, merged = tl.full((), -1e30, tl.float32), 0.0, tl.zeros((16,), tl.float32)
    first = 0
    while first < part_count:
        part = first + tl.arange(0, 256)
        index = head * part_count + part
        peaks = tl.load(parts[0] + index, mask=part < part_count, other=-1e30)
        totals = tl.load(parts[1] + index, mask=part < part_count, other=0)
        place = parts[2] + index[:, None] * width + channel[None, :]
        outputs = tl.load(place, mask=totals[:, None] != 0, other=0)
        new_peak = tl.maximum(peak, tl.max(peaks, axis=0))
        shrink, shares = tl.exp(peak - new_peak), tl.exp(peaks - new_peak)
        total = total * shrink + tl.sum(totals * shares, axis=0)
        merged = merged * shrink + tl.sum(outputs * shares[:, None], axis=0)
        peak, first = new_peak, first + 256
    return merged / total, peak, total


@triton.jit(do_not_specialize=["part_count", "skipped_parts"])
def merge_kernel(
    output: tl.tensor,
    skipped_mass: tl.tensor,
    sink_logits: tl.tensor,
    kept: tl.tensor,
    tallies: tl.tensor,
    cache: tl.tuple,
    parts: tl.tuple,
    part_count: tl.tensor,
    skipped_parts: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each program merges 16 channels of one query head into output [B, Hq, D], and counts a share
    of the marks."""
    head = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * 16 + tl.arange(0, 16)
    merged, peak, total = merge_parts(parts, part_count, head, channel, S.padded_channels)
    if sink_logits is not None:
        whole = total + _WEIGHT_GAIN * tl.exp(
            tl.minimum(tl.load(sink_logits + head % (S.kv_heads * S.group)) - peak, 60)
        )
        merged, total = merged * (total / whole), whole
    sequence = head // (S.kv_heads * S.group)
    merged = tl.where(tl.load(cache.faults + sequence) == 0, merged, float("nan"))
    place = output + head * S.head_dim + channel
    tl.store(place, to_stored(merged, output.dtype.element_ty), mask=channel < S.head_dim)
    share, shares = head % S.group * tl.num_programs(1), S.group * tl.num_programs(1)
    rows = tl.num_programs(0) // S.group
    add_to_tally(cache, kept, tallies, head // S.group, rows, share + tl.program_id(1), shares, S)
    if S.compensate:
        part = tl.arange(0, MOST_SKIPPED_PARTS)
        index, real = (head + 1) * part_count - 1 - part, part < skipped_parts
        shares = tl.exp(tl.load(parts[0] + index, mask=real, other=-1e30) - peak)
        rest = tl.sum(shares * tl.load(parts[1] + index, mask=real, other=0), axis=0)
        tl.store(skipped_mass + head, rest / total)

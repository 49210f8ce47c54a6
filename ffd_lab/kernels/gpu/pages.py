"""How a page lies on the device, and how Triton kernels load it, scan it, select and refine.

A *row* is one KV head of one sequence, and a *slot* is one page of one row. `S` is a `Shape`.
In the shapes below, H is the padded G and C the padded D. Scores are in nats.
"""

from copy import copy
from functools import cache, cached_property
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ffd_lab.config import Config
from ffd_lab.kernels.gpu.numbers import add_pairs, from_fp8, from_int8, halves, unpack, widen
from ffd_lab.reference.quantize import INT8_UNITS
from ffd_lab.reference.reads import refined_ends
from ffd_lab.reference.sampling import BY_LENGTH, BY_PLACE, DRAW_BITS, MIXER
from ffd_lab.reference.selection import channel_count, exact_keys

_SAMPLED_PAGES = 4
_HEADS_IN_A_CORE = 4  # at two columns each, they fill a tensor core
_BY_PLACE, _BY_LENGTH, _MIXER = map(tl.constexpr, (BY_PLACE, BY_LENGTH, MIXER))
_DRAW_BITS = tl.constexpr(DRAW_BITS)
_INT8_UNITS = tl.constexpr(INT8_UNITS)
_FP8_GAIN = tl.constexpr(256)  # what `from_fp8` leaves out
_WORDS_IN_LINE = tl.constexpr(64)


class Tensors(NamedTuple):
    """The arrays that `PackedStore` describes, and three more. Kernels take them as `cache`."""

    codes: Tensor
    statistics: Tensor
    residual: Tensor
    v: Tensor  # Triton's tuples keep the name `values` for themselves
    units: Tensor
    means: Tensor
    tail: Tensor
    sink: Tensor
    value_sum: Tensor  # float32 [B, Hkv, C], over the sealed pages
    lengths: Tensor  # int32 [B]
    faults: Tensor  # int32 [B]: not 0 once an append that the host could not check has failed


class Shape:
    """What the kernels are compiled for. Lengths, δ and the scale are not part of it.

    Triton's tensors have power-of-two sizes, hence the padded ones.

    A page's codes are a table of 16-bit words [word_rows, channels]. The code of token t lies in
    row t % word_rows, at bit t // word_rows * bits. So masking all words alike gives the codes of
    a *tile* of neighbouring tokens, already arranged for a matrix product. If the scan
    leaves channels out, the table is stored transposed, so that each channel lies together.
    """

    def __init__(
        self,
        config: Config,
        kv_heads: int,
        group: int,
        head_dim: int,
        channels: int,
        prefetches: bool = True,
        tensor_cores: bool = True,
    ) -> None:
        self.kv_heads = kv_heads
        self.group = group  # G
        self.padded_group = max(_HEADS_IN_A_CORE, triton.next_power_of_2(group))
        self.head_dim = head_dim  # D
        self.channels = channels  # D as stored
        self.padded_channels = triton.next_power_of_2(channels)
        self.page = config.page_size
        self.block = config.block_size
        self.word_rows = self.page * config.bits // 16
        self.tile = max(16, self.word_rows)  # tokens in one matrix product
        self.tiles = self.page // self.tile
        self.blocks_in_tile = max(1, self.tile // self.block)
        self.bits = config.bits
        self.centered = config.quantizer == "centered"
        self.residual = config.residual
        self.pseudo_max = config.pseudo_max
        # Whether the pseudo-max reads the residuals of the first page (1 or 0), and of the last.
        self.refines_first = int(refined_ends(config)[0])
        self.refines_last = refined_ends(config)[1]
        self.sink_tokens = min(config.sink_tokens, 2**30)
        self.keep_last_page = config.keep_last_page
        self.compensate = config.adds_mean  # by a mean value
        self.sample = config.sample
        self.one_mean = config.mean_of == "all"  # and not one for each page
        self.by_channel = config.scan_channels < 1  # whether the scan leaves channels out
        self.scanned = channel_count(head_dim, config)
        self.padded_scanned = max(16, triton.next_power_of_2(self.scanned))
        self.int8_values = config.value_bits == 8
        self.exact_keys = exact_keys(config)
        self.end_parts = self.tiles + config.exact_sink  # of the softmax: the tail's and the sink's
        self.pieces = 3 * self.tiles  # from which the pseudo-max is made
        if config.pseudo_max == "sampled":
            self.pieces = self.tiles + 1 + _SAMPLED_PAGES
        self.padded_pieces = triton.next_power_of_2(self.pieces)
        self.prefetches = prefetches
        self.tensor_cores = tensor_cores

    @cached_property
    def constants(self) -> "Shape":
        """The same, with every field marked as a constant for Triton."""
        marked = copy(self)
        vars(marked).update({name: tl.constexpr(value) for name, value in vars(self).items()})
        return marked

    def __repr__(self) -> str:
        """Triton tells compiled kernels apart by this text, so it has every field."""
        return f"Shape({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


shape_for = cache(Shape)  # a launch finds its kernel by the shape's identity


@triton.jit
def product(a: tl.tensor, b: tl.tensor, start: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """a [m, k] @ b [k, n] in float32, plus `start` unless that is None.

    With no tensor cores, `tl.dot` gives each thread a whole row and a whole column, which spill.
    A plain sum shares them out.
    """
    if S.tensor_cores:
        found = tl.dot(a, b, start, input_precision="ieee")
    else:
        found = tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], axis=1)
        if start is not None:
            found += start
    return found


@triton.jit
def load_query(
    q: tl.tensor, chosen: tl.tensor, row: tl.tensor, scale: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """A row's queries as columns in pairs [C, 2H], the gain [1, H] that scores then need, the
    channels that the scan reads [n], and the columns of those [n, 2H].

    The columns lie within ±1, so q·step cannot overflow float16.
    """
    channel = tl.arange(0, S.padded_channels)
    head = tl.arange(0, 2 * S.padded_group)[None, :] // 2
    q += (row * S.group + head) * S.head_dim
    real = (head < S.group) & (channel < S.head_dim)[:, None]
    x = widen(tl.load(q + channel[:, None], mask=real, other=0))
    size = tl.maximum(tl.max(tl.abs(x), axis=0, keep_dims=True), 1e-20)
    scanned = x
    if S.by_channel:
        rank = tl.arange(0, S.padded_scanned)
        channel = tl.load(chosen + row * S.padded_channels + tl.minimum(rank, S.scanned - 1))
        real = (head < S.group) & (rank < S.scanned)[:, None]
        scanned = widen(tl.load(q + channel[:, None], mask=real, other=0))
    return x / size, add_pairs(size) * (0.5 * scale), channel, scanned / size


@triton.jit
def load_rows(table: tl.tensor, rows: tl.tensor, wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """table[rows] as [n, C]. Rows that are not `wanted` are 0, and cost no memory traffic."""
    channel = tl.arange(0, S.padded_channels)[None, :]
    mask = wanted[:, None] & (channel < S.channels)
    return tl.load(table + rows[:, None] * S.channels + channel, mask=mask, other=0)


@triton.jit
def load_statistic(
    cache: tl.tuple,
    slot: tl.tensor,
    which: tl.constexpr,
    channel: tl.tensor,
    exists: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """A page's step (0) or center (1) in some channels [n]."""
    place = cache.statistics + (slot * (1 + S.centered) + which) * S.channels + channel
    return tl.load(place, mask=channel < tl.where(exists, S.channels, 0), other=0)


@triton.jit
def load_statistics(
    cache: tl.tuple, slot: tl.tensor, query: tl.tuple, exists: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The step of the scanned channels, and the center of all. Symmetric codes ignore that."""
    step = load_statistic(cache, slot, 0, query[2], exists, S)
    every = tl.arange(0, S.padded_channels)
    return step, load_statistic(cache, slot, 1, every, exists, S) if S.centered else step


@triton.jit
def prefetch_codes(cache: tl.tuple, slot: tl.tensor, query: tl.tuple, S: tl.constexpr) -> None:
    """Bring the codes that a page's scan will read into the L2 cache. That takes no registers."""
    if S.prefetches:
        if S.by_channel:
            word = query[2] * S.word_rows
        else:
            lines: tl.constexpr = (S.word_rows * S.padded_channels - 1) // _WORDS_IN_LINE + 1
            word = tl.minimum(tl.arange(0, lines) * _WORDS_IN_LINE, S.word_rows * S.channels - 1)
        place = cache.codes + slot * (S.word_rows * S.channels) + word
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [place], tl.int32, False, 1
        )


@triton.jit
def scan(
    cache: tl.tuple,
    slot: tl.tensor,
    step: tl.tensor,
    center: tl.tensor,
    query: tl.tuple,
    S: tl.constexpr,
) -> tl.tuple:
    """Scan a page. Returns a tuple of scores [tile, H], one for each tile, q·step [n, 2H], and
    q·center [tile, H] without the gain."""
    q, gain, channel, scanned = query
    token = tl.arange(0, S.tile)
    codes = cache.codes + slot * (S.word_rows * S.channels)
    if S.by_channel:
        words = tl.load(codes + channel[None, :] * S.word_rows + token[:, None] % S.word_rows)
    else:
        words = load_rows(codes, token % S.word_rows, token >= 0, S)
    if S.word_rows < S.tile:
        words = words >> (token // S.word_rows * S.bits).to(tl.int16)[:, None]
    folded = halves(scanned * step.to(tl.float32)[:, None], tl.float16)

    offset = tl.zeros((S.tile, 2 * S.padded_group), tl.float32)
    if S.centered:
        centers = tl.broadcast_to(center[None, :], (S.tile, S.padded_channels))
        offset = product(centers, halves(q, tl.float16), None, S)
    # The score of a key whose codes are all 0.
    base = product(tl.full(words.shape, (1 - 2**S.bits) / 2, tl.float16), folded, offset, S)
    base = add_pairs(base) * gain

    scores = ()  # type: tuple
    for tile in tl.static_range(S.tiles):
        unpacked, code_scale = unpack(words, tile * (16 // S.tiles), S.bits)
        summed = add_pairs(product(unpacked, folded, None, S))
        scores += (tl.fma(summed, gain * code_scale, base),)
    return scores, folded, add_pairs(offset)


@triton.jit
def select(
    scores: tl.tuple,
    threshold: tl.tensor,
    forced: tl.tensor,
    page: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Marks [blocks_in_tile]: bit j of mark i says that block i of tile j is kept.

    Blocks that begin before the page's token `forced` are kept whatever they score.
    """
    hits = tl.zeros(scores[0].shape, tl.int32)
    for tile in tl.static_range(S.tiles):
        if S.sample:  # on a GPU, an exponential is far cheaper than a logarithm
            token = page * S.page + tile * S.tile + tl.arange(0, S.tile)
            is_hit = tl.exp(scores[tile] - threshold) >= uniform(token // S.block, length)[:, None]
        else:
            is_hit = scores[tile] >= threshold
        hits |= tl.where(is_hit, 1 << tile, 0)
    by_block = tl.reshape(tl.reduce_or(hits, 1), (S.blocks_in_tile, S.tile // S.blocks_in_tile))
    start = tl.arange(0, S.blocks_in_tile) * S.block
    forced_tiles = tl.cdiv(tl.minimum(tl.maximum(forced - start, 0), S.page), S.tile)
    marks = tl.reduce_or(by_block, 1) | ((1 << forced_tiles) - 1)
    span: tl.constexpr = S.block // S.tile
    if span > 1:  # a block of several tiles takes them all
        for first in tl.static_range(0, S.tiles, span):
            marks |= tl.where(marks & ((2**span - 1) << first) != 0, (2**span - 1) << first, 0)
    return marks


@triton.jit
def uniform(block: tl.tensor, length: tl.tensor) -> tl.tensor:
    """`reference.sampling.uniform` of some blocks [n]."""
    x = block.to(tl.uint32) * _BY_PLACE + length.to(tl.uint32) * _BY_LENGTH
    x = (x ^ (x >> 15)) * _MIXER
    return ((x >> (32 - _DRAW_BITS)).to(tl.float32) + 0.5) * 2.0**-_DRAW_BITS


@triton.jit
def log_probabilities(
    scores: tl.tuple, threshold: tl.tensor, forced: tl.tensor, tile: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """With which the tokens of a turn were sampled: [tile, 1]. `tile` is as for `refine`."""
    span: tl.constexpr = S.block // S.tile
    if span > 1:  # a block of several tiles scores as the best of them
        best = tl.full(scores[0].shape, float("-inf"), tl.float32)
        for other in tl.static_range(S.tiles):
            best = tl.where(tile // span == other // span, tl.maximum(best, scores[other]), best)
    else:
        best = pick(scores, tile, S)
    gaps = tl.max(best - threshold, axis=1)
    if S.block > 1:
        by_block = tl.reshape(gaps, (S.blocks_in_tile, S.tile // S.blocks_in_tile))
        gaps = token_marks(tl.max(by_block, axis=1), S)
    token = tile * S.tile + tl.arange(0, S.tile)[:, None]
    return tl.where(token // S.block * S.block < forced, 0.0, tl.minimum(gaps[:, None], 0.0))


@triton.jit
def token_marks(marks: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The mark of each token's block: [tile]."""
    shape: tl.constexpr = (S.blocks_in_tile, S.tile // S.blocks_in_tile)
    return tl.reshape(tl.broadcast_to(marks[:, None], shape), (S.tile,))


@triton.jit
def skipped_score(scores: tl.tuple, marks: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The log-sum-exp of a page's skipped tokens: [1, H]."""
    by_token = token_marks(marks, S)[:, None]
    best = tl.full(scores[0].shape, -1e30, tl.float32)
    for tile in tl.static_range(S.tiles):
        best = tl.where(by_token & (1 << tile) == 0, tl.maximum(best, scores[tile]), best)
    peak = tl.max(best, axis=0, keep_dims=True)
    total = tl.zeros(scores[0].shape, tl.float32)
    for tile in tl.static_range(S.tiles):
        total += tl.where(by_token & (1 << tile) == 0, tl.exp(scores[tile] - peak), 0.0)
    return peak + tl.log(tl.sum(total, axis=0, keep_dims=True))


@triton.jit
def load_residual(
    cache: tl.tuple, slot: tl.tensor, token: tl.tensor, wanted: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """The residuals [n, C] of some of a page's tokens. With none stored, a value to ignore."""
    residual = token
    if S.residual != "none":
        residual = load_rows(cache.residual + slot * (S.page * S.channels), token, wanted, S)
    return residual


@triton.jit
def load_values(
    cache: tl.tuple, slot: tl.tensor, token: tl.tensor, wanted: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """Some of a page's values [n, C]. If they are int8, pairs [n, C / 2] and their units [n, 1]."""
    start = cache.v + slot * (S.page * S.channels)
    if S.int8_values:  # two channels to a word, since the cards can transpose only 16 bits
        pair = tl.arange(0, S.padded_channels // 2)[None, :]
        place = start.to(tl.pointer_type(tl.int16)) + token[:, None] * (S.channels // 2) + pair
        values = tl.load(place, mask=wanted[:, None] & (pair < S.channels // 2), other=0)
        units = tl.load(cache.units + slot * S.page + token, mask=wanted, other=0)[:, None]
    else:
        values = load_rows(start, token, wanted, S)
        units = wanted
    return values, units


@triton.jit
def refine(
    cache: tl.tuple,
    slot: tl.tensor,
    scanned: tl.tuple,
    tile: tl.tensor,
    residual: tl.tensor,
    query: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """The refined scores [tile, H] of residual [tile, C], from what `scan` gave.

    `tile` says which tile the tokens are from: one for all, or [tile, 1].
    """
    scores, folded, offset = scanned
    q, gain = query[0], query[1]
    if S.residual == "whole":
        if S.by_channel:
            step = load_statistic(cache, slot, 0, tl.arange(0, S.padded_channels), slot >= 0, S)
            folded = halves(q * step.to(tl.float32)[:, None], tl.float16)
        rest = add_pairs(product(from_int8(residual), folded, None, S))
        refined = tl.fma(rest, 2**S.bits / _INT8_UNITS, offset) * gain
    else:
        refined = pick(scores, tile, S)
        if S.residual == "int8":
            rest = add_pairs(product(from_int8(residual), folded, None, S))
            refined += rest * (gain / _INT8_UNITS)
        elif S.residual == "fp8":
            rest = add_pairs(product(from_fp8(residual), halves(q, tl.float16), None, S))
            refined += rest * (gain * _FP8_GAIN)
    return refined


@triton.jit
def pick(scores: tl.tuple, tile: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """scores[tile]. Registers cannot be indexed at run time."""
    chosen = scores[0]
    for other in tl.static_range(1, S.tiles):
        chosen = tl.where(tile == other, scores[other], chosen)
    return chosen

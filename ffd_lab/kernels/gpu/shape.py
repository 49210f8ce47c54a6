"""What the Triton kernels are compiled for. Lengths, δ and the scale are not part of it."""

from dataclasses import asdict, dataclass
from functools import cache, cached_property

from triton import next_power_of_2
from triton.language import constexpr

from ffd_lab.config import Config
from ffd_lab.reference.reads import refined_ends
from ffd_lab.reference.selection import channel_count, exact_keys

SAMPLED_PAGES = 4


@dataclass(frozen=True, eq=False)  # hashed by identity at every launch: `shape_for` caches them
class Shape:
    """Compile-time constants. Triton's tensors have power-of-two sizes, hence the padded ones.

    A page's codes are a table of 16-bit words [word_rows, channels]. The code of token t lies in
    row t % word_rows, at bit t // word_rows * bits. So masking all words alike gives the codes of
    a *tile* of neighbouring tokens, already arranged for a matrix product. If the scan
    leaves channels out, the table is stored transposed, so that each channel lies together.
    """

    kv_heads: int
    group: int  # G
    padded_group: int
    head_dim: int  # D
    channels: int  # D as stored
    padded_channels: int
    page: int
    block: int
    tile: int  # tokens scored, and later attended, by one matrix product
    tiles: int  # in a page
    word_rows: int
    blocks_in_tile: int  # at least 1
    bits: int
    centered: bool
    residual: str
    pseudo_max: str
    refines_first: int  # 1 if the pseudo-max reads the first page's residuals
    refines_last: bool
    sink_tokens: int
    keep_last_page: bool
    compensate: bool
    one_mean: bool  # of all values, and not one for each page
    by_channel: bool  # whether the scan leaves channels out
    scanned: int  # channels
    padded_scanned: int
    int8_values: bool
    exact_keys: int
    end_parts: int  # of the softmax: the tail's tiles, and the exact keys
    pieces: int  # from which the pseudo-max is made
    padded_pieces: int
    prefetches: bool

    @cached_property
    def constants(self) -> "Shape":
        """The same, with every field marked as a constant for Triton."""
        return Shape(**{name: constexpr(value) for name, value in asdict(self).items()})


@cache
def shape_for(
    config: Config, kv_heads: int, group: int, head_dim: int, channels: int, prefetches: bool = True
) -> Shape:
    word_rows = config.page_size * config.bits // 16
    tile = max(16, word_rows)
    tiles, scanned = config.page_size // tile, channel_count(head_dim, config)
    pieces = tiles + 1 + SAMPLED_PAGES if config.pseudo_max == "sampled" else 3 * tiles
    return Shape(
        kv_heads=kv_heads,
        group=group,
        padded_group=max(4, next_power_of_2(group)),  # at two columns each, 4 fill a tensor core
        head_dim=head_dim,
        channels=channels,
        padded_channels=next_power_of_2(channels),
        page=config.page_size,
        block=config.block_size,
        tile=tile,
        tiles=tiles,
        word_rows=word_rows,
        blocks_in_tile=max(1, tile // config.block_size),
        bits=config.bits,
        centered=config.quantizer == "centered",
        residual=config.residual,
        pseudo_max=config.pseudo_max,
        refines_first=int(refined_ends(config)[0]),
        refines_last=refined_ends(config)[1],
        sink_tokens=min(config.sink_tokens, 2**30),
        keep_last_page=config.keep_last_page,
        compensate=config.compensate,
        one_mean=config.mean_of == "all",
        by_channel=config.scan_channels < 1,
        scanned=scanned,
        padded_scanned=max(16, next_power_of_2(scanned)),
        int8_values=config.value_bits == 8,
        exact_keys=exact_keys(config),
        end_parts=tiles + config.exact_sink,
        pieces=pieces,
        padded_pieces=next_power_of_2(pieces),
        prefetches=prefetches,
    )

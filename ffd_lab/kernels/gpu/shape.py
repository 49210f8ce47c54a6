"""What the Triton kernels are compiled for. Lengths, δ and the scale are not part of it."""

from dataclasses import asdict, dataclass
from functools import cache, cached_property

from triton import next_power_of_2
from triton.language import constexpr

from ffd_lab.config import Config


@dataclass(frozen=True, eq=False)  # hashed by identity at every launch: `shape_for` caches them
class Shape:
    """Compile-time constants. Triton's tensors have power-of-two sizes, hence the padded ones.

    A page's codes are a table of 16-bit words [word_rows, channels]. The code of token t lies in
    row t % word_rows, at bit t // word_rows * bits. So masking all words alike gives the codes of
    a *tile* of neighbouring tokens, already arranged for a matrix product.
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
    sink_tokens: int
    keep_last_page: bool
    compensate: bool

    @cached_property
    def constants(self) -> "Shape":
        """The same, with every field marked as a constant for Triton."""
        return Shape(**{name: constexpr(value) for name, value in asdict(self).items()})


@cache
def shape_for(config: Config, kv_heads: int, group: int, head_dim: int, channels: int) -> Shape:
    word_rows = config.page_size * config.bits // 16
    tile = max(16, word_rows)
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
        tiles=config.page_size // tile,
        word_rows=word_rows,
        blocks_in_tile=max(1, tile // config.block_size),
        bits=config.bits,
        centered=config.quantizer == "centered",
        residual=config.residual,
        pseudo_max=config.pseudo_max,
        sink_tokens=min(config.sink_tokens, 2**30),
        keep_last_page=config.keep_last_page,
        compensate=config.compensate,
    )

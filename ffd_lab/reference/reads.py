"""The one count of what a step reads. Keys and values count 16 bits, whatever the arrays hold."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ffd_lab.config import Config

VALUE_BITS, DENSE_BITS = 16, 32  # for each channel of a token


class Reads(NamedTuple):
    """Bytes by what they were read for, and tokens, summed over KV heads."""

    scan: float = 0.0  # to score the blocks
    threshold: float = 0.0  # for the pseudo-max alone
    kept: float = 0.0  # for the chosen blocks
    tail: float = 0.0  # the unquantized tokens, which FFD always attends
    usual_tail: float = 0.0  # what the tail costs on average, as the text grows through a page
    dense: float = 0.0  # what dense attention reads
    attended: int = 0  # tokens, the tail included
    tokens: int = 0

    @property
    def nbytes(self) -> float:
        return self.scan + self.threshold + self.kept + self.tail

    @property
    def traffic(self) -> float:
        """All bytes, as a share of dense attention's."""
        return self.nbytes / self.dense if self.tokens else math.nan

    @property
    def kept_fraction(self) -> float:
        """The share of all tokens that were attended."""
        return self.attended / self.tokens if self.tokens else math.nan

    @property
    def sealed_traffic(self) -> float:
        """The scan and the kept blocks, as a share of the sealed pages' dense bytes; 1 if none."""
        sealed = self.dense - self.tail
        return (self.scan + self.kept) / sealed if sealed else 1.0

    @property
    def sealed_kept_fraction(self) -> float:
        """The share of the sealed blocks that were read; 1 if there are none."""
        tail = round(self.tokens * self.tail / self.dense)
        return (self.attended - tail) / (self.tokens - tail) if self.tokens > tail else 1.0

    def shares(self) -> dict[str, float]:
        """As the columns of a result table."""
        dense = self.dense or math.nan
        tails = {"tail_traffic": self.tail / dense, "usual_tail_traffic": self.usual_tail / dense}
        return {"kept": self.kept_fraction, "traffic": self.traffic, **tails}


class Bits(NamedTuple):
    """What FFD pays for each number of a sealed key."""

    scan: float  # its code, and its share of the page's vectors
    refine: float

    @classmethod
    def of(cls, config: Config) -> "Bits":
        vectors = 1 + (config.quantizer == "centered") + config.compensate  # step, center, mean
        return cls(config.bits + 16 * vectors / config.page_size, 8 * (config.residual != "none"))


def traffic(kept_fraction: float, config: Config) -> float:
    """Bytes read from sealed pages, as a share of what a dense 16-bit step reads from them."""
    bits = Bits.of(config)
    return (bits.scan + (bits.refine + VALUE_BITS) * kept_fraction) / DENSE_BITS


def read_for_threshold(blocks: int, config: Config) -> np.ndarray:
    """The sealed blocks whose residuals the pseudo-max reads: bool [blocks]."""
    refined, in_page = np.zeros(blocks, bool), config.page_size // config.block_size
    # The true maximum is an ablation, and pays only what the refined one does.
    refined[:in_page] = config.pseudo_max in ("refined", "true")
    refined[-in_page:] = config.pseudo_max != "scan"
    return refined


def count_reads(
    kept: np.ndarray, tokens: int, head_dim: int, config: Config, bits: Bits | None = None
) -> Reads:
    """An FFD step on one sequence of `tokens`, which kept the blocks in bool [..., blocks]."""
    bits, page, size = bits or Bits.of(config), config.page_size, config.block_size
    heads, tail, per_bit = math.prod(kept.shape[:-1]), tokens % page, head_dim / 8
    kept = kept[..., : (tokens - tail) // size]
    refined = read_for_threshold(kept.shape[-1], config)
    chosen = size * int(np.count_nonzero(kept))
    return Reads(
        scan=heads * (tokens - tail) * bits.scan * per_bit,
        threshold=size * int(np.count_nonzero(refined & ~kept)) * bits.refine * per_bit,
        kept=chosen * (bits.refine + VALUE_BITS) * per_bit,
        tail=heads * tail * DENSE_BITS * per_bit,
        usual_tail=heads * (page - 1) / 2 * DENSE_BITS * per_bit,
        dense=heads * tokens * DENSE_BITS * per_bit,
        attended=chosen + heads * tail,
        tokens=heads * tokens,
    )


def total(reads: Iterable[Reads]) -> Reads:
    return Reads(*map(sum, zip(*reads, strict=True)))


def may_charge_keys_twice(traffic: Any, kept: Any) -> Any:
    """Of stored shares of version 1: whether the scan cost as much as all keys."""
    return traffic - kept >= 0.5 - 1e-4

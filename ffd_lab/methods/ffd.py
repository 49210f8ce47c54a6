"""FFD as one rule among others. It gives what the reference gives, for many δ at once."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.methods.base import Attended, Head, Method, Scan
from ffd_lab.methods.blocks import attend_blocks, block_max, block_sum
from ffd_lab.reference.attention import Part
from ffd_lab.reference.selection import always_kept


class Notes(NamedTuple):
    scores: reference.Scores
    shortfall: np.ndarray  # [G, blocks]: the δ at which a head keeps a block; -inf if it must
    refined: np.ndarray  # bool [sealed blocks]: those whose residuals the pseudo-max has read


@dataclass(frozen=True)
class FFD(Method):
    """A preset, with `delta` in the preset's own unit and `changes` to its `Config`."""

    delta: float = 5.0
    preset: str = "centered"
    changes: dict[str, Any] = field(default_factory=dict)

    gqa = "a block that reaches the threshold of any head is kept for all"

    def __post_init__(self) -> None:
        self.config  # noqa: B018  # checks the settings

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """As the nearest preset whose δ is in nats."""
        changes = {name: _changes(name, config) for name in ("paper", "centered", "lean")}
        preset = min(changes, key=lambda name: len(changes[name]))
        return cls(config.delta, preset, changes[preset])

    @cached_property
    def config(self) -> Config:
        return Config.preset(self.preset, self.delta, **self.changes)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.preset

    def settings(self) -> dict[str, Any]:
        return vars(self.config) | {"delta": float(self.delta)}

    def variant(self) -> dict[str, Any]:
        return _changes(self.preset, self.config)

    def scan(self, head: Head) -> Scan:
        config = self.config
        sealed = len(head.k) - len(head.k) % config.page_size
        keys = head.summary(stored_keys, config.page_size, storage(config))
        products = (head.q @ keys.mT).transpose(1, 2, 0, 3)
        coarse, residual = products.reshape(2, len(head.q), sealed)
        scores = reference.Scores(coarse, coarse + residual, head.exact[:, sealed:])
        return self._scan_of(head, scores, scores.scan, reference.traffic(0, config))

    def _scan_of(
        self, head: Head, scores: reference.Scores, judged_by: np.ndarray, traffic: float
    ) -> Scan:
        """Sealed tokens are `judged_by` [G, S], which took this share of their dense bytes."""
        config, (tokens, dim), sealed = self.config, head.k.shape, judged_by.shape[1]
        size, page, blocks = config.block_size, config.page_size, sealed // config.block_size
        pseudo_max = reference.pseudo_max(scores, config) if sealed else head.exact.max(axis=-1)
        by_block = block_max(np.hstack([judged_by, scores.tail]), size)
        shortfall = pseudo_max[:, None] - by_block
        shortfall[:, :blocks][:, always_kept(blocks, config)] = shortfall[:, blocks:] = -np.inf
        refined = np.zeros(blocks, bool)
        # The true maximum is an ablation, and pays only what the refined one does.
        refined[: page // size] = config.pseudo_max in ("refined", "true")
        refined[-(page // size) :] = config.pseudo_max != "scan"
        nbytes = 4 * dim * (sealed * traffic + tokens - sealed)
        return Scan(by_block, nbytes, size, pseudo_max, Notes(scores, shortfall, refined))

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return within(scan.notes.shortfall, self.config.delta)

    def nbytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        sealed = kept[: len(scan.notes.refined)]
        refined = np.count_nonzero(sealed | scan.notes.refined) * self._refining_bytes()
        numbers = scan.block_size * head.k.shape[1]
        return scan.nbytes + numbers * (2 * np.count_nonzero(sealed) + refined)

    def _refining_bytes(self) -> float:
        """For each number of a key."""
        return float(self.config.residual != "none")

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        scores, config = scan.notes.scores, self.config
        read = attend_blocks(
            np.hstack([scores.refined, scores.tail]), head.v, kept, scan.block_size
        )
        if not config.compensate:
            return Attended(*read)
        means = head.summary(_mean_values, config.page_size)
        skipped = _compensation(scores.scan, means, kept, scan.block_size)
        whole = reference.merge([read, skipped])
        return Attended(*whole, np.exp(skipped.lse - whole.lse))

    def _replace(self, changes: dict[str, Any]) -> Self:
        others = {name: x for name, x in changes.items() if name != "delta"}
        return replace(self, delta=changes.get("delta", self.delta), changes=self.changes | others)


def within(shortfall: np.ndarray, delta: float | np.ndarray) -> np.ndarray:
    """The blocks that some head keeps, or else the nearest: [G, blocks], δ [G, 1] -> [blocks]."""
    excess = (shortfall - delta).min(axis=0)
    return excess <= max(0, excess.min())


def _changes(preset: str, config: Config) -> dict[str, Any]:
    usual = vars(Config.preset(preset, page_size=config.page_size)) | {
        "page_size": Config.page_size
    }
    return {name: x for name, x in vars(config).items() if name != "delta" and x != usual[name]}


def storage(config: Config) -> Config:
    """Only the settings that decide what is stored."""
    names = ("bits", "quantizer", "residual", "page_size")
    return Config(**{name: getattr(config, name) for name in names})


def stored_keys(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Coarse keys and residuals: [pages, page_size, D] -> [pages, 2, page_size, D]."""
    pages = reference.seal(k, config)
    return np.stack(
        [reference.coarse_keys(pages, config), reference.residual_keys(pages, config)], 1
    )


def _mean_values(k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return v.mean(axis=1)


def _compensation(scan: np.ndarray, means: np.ndarray, kept: np.ndarray, size: int) -> Part:
    """`reference.compensation` of scan [G, S] and means [pages, D] for each of kept [n, blocks]."""
    (heads, sealed), count, pages = scan.shape, len(kept), len(means)
    if not pages:
        return Part(np.zeros((count, heads, means.shape[1])), np.full((count, heads), -np.inf))
    peak = scan.max(axis=-1, keepdims=True)
    weights = block_sum(np.exp(scan - peak), size).reshape(heads, pages, -1)
    skipped = (~kept[:, : sealed // size]).astype(np.float64).reshape(count, pages, -1)
    by_page = (skipped.swapaxes(0, 1) @ weights.transpose(1, 2, 0)).transpose(1, 2, 0)
    total = by_page.sum(axis=-1)
    with np.errstate(divide="ignore"):
        return Part(
            by_page @ means / np.where(total > 0, total, 1)[..., None], np.log(total) + peak.T
        )

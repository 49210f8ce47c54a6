"""FFD's stored keys and values of one head, in the forms from which NumPy scores them quickest."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.methods.base import Head
from ffd_lab.reference.quantize import encode_values, middle_code, units_per_step
from ffd_lab.reference.selection import scanned_channels

_PAGES_AT_ONCE = 8  # so that what lies between the keys and their codes stays in the cache


class Keys(Protocol):
    def scan(self, q: np.ndarray) -> np.ndarray:
        """The scan's scores of q [G, D]: [G, S]."""

    def refined(self, q: np.ndarray, tokens: np.ndarray | None) -> np.ndarray:
        """The refined scores of some sealed tokens [n], or of all: [G, n]."""


class SplitKeys(NamedTuple):
    """Coarse keys and their residuals."""

    both: np.ndarray  # [pages, 2, page_size, D]

    def scan(self, q: np.ndarray) -> np.ndarray:
        return _by_token(q @ self.both[:, 0].mT)

    def refined(self, q: np.ndarray, tokens: np.ndarray | None) -> np.ndarray:
        if tokens is None:
            return _by_token((q @ self.both.mT).sum(axis=1))
        page, slot = np.divmod(tokens, self.both.shape[2])
        return q @ self.both[page, :, slot].sum(axis=1).T


class WholeKeys(NamedTuple):
    """For residual="whole". They stay in bytes, since a step reads only a small part of them."""

    pages: np.ndarray  # [pages] records of codes [D, page_size], keys [page_size, D], center, step
    config: Config

    def scan(self, q: np.ndarray) -> np.ndarray:
        if not len(self.pages):
            return np.empty((len(q), 0))
        center, step = self.pages["center"], self.pages["step"]
        read = scanned_channels(q, step, self.config)[0]
        folded, codes = q[:, read] * step[..., read], self.pages["codes"][:, read]
        scores = np.empty((*folded.shape[:2], self.config.page_size))
        for start in range(0, len(codes), 4 * _PAGES_AT_ONCE):
            part = slice(start, start + 4 * _PAGES_AT_ONCE)
            np.matmul(folded[part], codes[part].astype(np.float64), out=scores[part])
        scores += q @ center.mT - middle_code(self.config.bits) * folded.sum(-1, keepdims=True)
        return _by_token(scores)

    def refined(self, q: np.ndarray, tokens: np.ndarray | None) -> np.ndarray:
        keys, center = self.pages["keys"], self.pages["center"]
        unit = self.pages["step"] / units_per_step(self.config)
        if tokens is None:
            return _by_token((q * unit) @ keys.astype(np.float64).mT + q @ center.mT)
        page, slot = np.divmod(tokens, self.config.page_size)
        chosen = unit[:, 0].take(page, axis=0)
        chosen *= keys[page, slot]
        return q @ chosen.T + (q @ center[:, 0].T).take(page, axis=1)


def keys_of(head: Head, config: Config) -> Keys:
    if config.residual == "whole":
        return WholeKeys(head.summary(_whole_keys, config.page_size, storage(config)), config)
    return SplitKeys(head.summary(split_keys, config.page_size, storage(config)))


def values_of(head: Head, config: Config, tokens: Any) -> np.ndarray:
    """`reference.stored_values` of a slice or of indices: [n, D]."""
    if config.value_bits == 16:
        return head.v[tokens]
    stored = head.summary(_rounded_values, 1)
    values = stored["values"][tokens].astype(np.float64)
    values *= stored["unit"][tokens]
    return values


def mean_values(head: Head, config: Config) -> np.ndarray:
    """What stands in for a skipped value: [pages, D], or one row for all pages."""
    means = head.summary(_page_means, config.page_size, storage(config))
    if config.mean_of == "all" and len(means):
        return means.mean(axis=0, keepdims=True)
    return means


@lru_cache(256)
def storage(config: Config) -> Config:
    """The config less what has no bearing on what is stored, so that more rules share that."""
    names = ("bits", "quantizer", "residual", "page_size", "value_bits")
    return replace(Config(block_size=1), **{name: getattr(config, name) for name in names})


def split_keys(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    """Coarse keys and residuals: [pages, page_size, D] -> [pages, 2, page_size, D]."""
    both = np.empty((len(k), 2, *k.shape[1:]))
    for start in range(0, len(k), _PAGES_AT_ONCE):
        pages = reference.seal(k[part := slice(start, start + _PAGES_AT_ONCE)], config)
        both[part, 0] = reference.coarse_keys(pages, config)
        both[part, 1] = reference.residual_keys(pages, config)
    return both


def _whole_keys(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    count, size, dim = k.shape
    codes, center, step, keys = reference.seal(k.reshape(-1, dim), config)
    fields = [("codes", "u1", (dim, size)), ("keys", "i1", (size, dim))]
    pages = np.empty(
        count, np.dtype([*fields, ("center", "f8", (1, dim)), ("step", "f8", (1, dim))], align=True)
    )
    pages["codes"], pages["keys"], pages["center"], pages["step"] = codes.mT, keys, center, step
    return pages


def _rounded_values(k: np.ndarray, v: np.ndarray) -> np.ndarray:
    stored = np.empty(len(v), [("unit", "f8", (1,)), ("values", "i1", v.shape[2:])])
    stored["values"], stored["unit"] = encode_values(v[:, 0])
    return stored


def _page_means(k: np.ndarray, v: np.ndarray, config: Config) -> np.ndarray:
    return reference.stored_values(v, config).mean(axis=1)


def _by_token(scores: np.ndarray) -> np.ndarray:
    """[pages, G, page_size] -> [G, S]."""
    pages, heads, size = scores.shape
    return scores.swapaxes(0, 1).reshape(heads, pages * size)

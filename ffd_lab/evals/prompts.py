"""The cache of each sample's prompt. What samples share is read, and packed, only once."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import torch

from ffd_lab._files import PathLike
from ffd_lab.config import Config
from ffd_lab.evals.decoding import kernel_config, prefill
from ffd_lab.evals.samples import Sample
from ffd_lab.hf import hooks, models, prefills
from ffd_lab.hf.layer import PackedLayer
from ffd_lab.hf.memory import MemoryLayer
from ffd_lab.kernels.cache import KVCache
from ffd_lab.methods import Method


class Prompts:
    """`read` a sample's prompt, and then borrow its `cache` for one setting after another."""

    def __init__(
        self, samples: Sequence[Sample], rules: Collection[Method], path: PathLike | None
    ) -> None:
        self._rules, self._path = list(rules), path
        self._has_many = len(samples) > 1
        self._needs_history = any(rule.needs_history for rule in rules)
        self._text = None if path is None else self._one_text(samples)
        self._shared: list[int] = []  # the tokens that stay in the cache from sample to sample
        self._cache: Any = None
        self._packed: dict[Config, list[PackedLayer]] = {}

    def read(self, model: Any, sample: Sample) -> None:
        """All but the prompt's last token."""
        ids = list(sample.prompt[:-1])
        shared = ids[: sample.shared or (len(ids) if self._text else 0)]
        if not (
            self._text or (shared and not self._needs_history and not prefills.obstacle(model))
        ):
            self._shared, self._cache = [], None  # one long cache at a time
            self._cache = prefill(model, sample.prompt, self._rules)
            return
        if shared != self._shared:
            self._shared, self._cache, self._packed = [], None, {}
            self._cache, self._shared = self._start(model, shared), shared
        self._crop(len(shared))
        if rest := ids[self._cache.get_seq_length() :]:
            detach = hooks.attach(model, hooks.Call.dense)
            try:
                models.feed(model, torch.tensor([rest]), self._cache)
            finally:
                detach()

    @contextmanager
    def cache(self, rule: Method | None) -> Iterator[Any]:
        """Whatever is added to it is taken back afterwards."""
        if not self._shared:
            yield deepcopy(self._cache)
        elif rule and (config := kernel_config(rule)):
            with self._packed_cache(replace(config, delta=0)) as cache:
                yield cache
        else:
            length = self._cache.get_seq_length()
            yield self._cache
            self._crop(length)

    def _start(self, model: Any, shared: list[int]) -> Any:
        if self._text and self._path:
            cache = prefills.cache_of(model, self._text, self._path, len(shared))
        else:
            _, cache = models.feed(model, torch.tensor([shared]), None)
        for index in range(len(cache.layers)):
            MemoryLayer.of(cache, index)
        return cache

    @contextmanager
    def _packed_cache(self, config: Config) -> Iterator[Any]:
        cache, shared = copy(self._cache), len(self._shared)
        if config not in self._packed:
            if not self._has_many:  # the others would only take memory
                self._packed.clear()
            layers = [PackedLayer(KVCache(config)) for _ in cache.layers]
            for layer, stock in zip(layers, cache.layers, strict=True):
                layer.append(stock.keys[:, :, :shared], stock.values[:, :, :shared], None)
            self._packed[config] = layers
        undo = [layer.checkpoint() for layer in self._packed[config]]
        for layer, stock in zip(self._packed[config], cache.layers, strict=True):
            if stock.get_seq_length() > shared:
                layer.append(stock.keys[:, :, shared:], stock.values[:, :, shared:], None)
        cache.layers = list(self._packed[config])
        yield cache
        for roll_back in undo:
            roll_back()

    def _crop(self, length: int) -> None:
        if (extra := self._cache.get_seq_length() - length) > 0:
            self._cache.crop(-extra)

    def _one_text(self, samples: Sequence[Sample]) -> list[int]:
        """What a prefill's file is to hold: the text with which all samples begin."""
        if self._needs_history:
            raise ValueError(
                "a rule here needs the attention of every token, which a prefill lacks"
            )
        texts = [[*x.prompt, *x.continuation][: x.shared or None] for x in samples]
        longest = max(texts, key=len)
        if any(text != longest[: len(text)] for text in texts):
            raise ValueError("a prefill holds one text, and these samples have several")
        return longest

"""What a rule remembers. It lies in the model's cache, and so follows copies, batches and beams."""

from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from ffd_lab.methods import Method


class MemoryLayer(DynamicLayer):
    """A stock cache layer with the attention history of its tokens, or the rules' states."""

    def __init__(self) -> None:
        super().__init__()
        self.received: np.ndarray | None = None  # [B, Hkv, positions]
        self.states: dict[str, list[dict] | None] = {}  # by rule, for each sequence; None if lost
        self._stepped = range(0)  # the positions that the states have seen

    @classmethod
    def of(cls, cache: Any, index: int) -> Self:
        if not isinstance(stock := cache.layers[index], cls):
            cache.layers[index] = cls()
            cache.layers[index].update(stock.keys, stock.values)
        return cache.layers[index]

    def history(self, past: int, rule: Method) -> np.ndarray:
        """`received`, with zeros for the tokens that the layer has beyond its `past` ones."""
        if past == 0:
            self.received = np.zeros((*self.keys.shape[:2], 0))
        if self.received is None or self.received.shape[2] != past:
            raise ValueError(
                f"{rule.name} needs the attention history of this very text: fill the cache inside "
                "enable(...), and do not crop it"
            )
        self.received = np.pad(self.received, ((0, 0), (0, 0), (0, self.keys.shape[2] - past)))
        return self.received

    def states_of(self, rule: Method, position: int) -> list[dict]:
        """Each sequence's state, for the step of the token at `position`."""
        self._stepped = range(self._stepped.start if self.states else position, position + 1)
        states = self.states.setdefault(rule._spelled(), [{} for _ in self.keys])
        if states is None:
            raise ValueError(
                f"{rule.name} has state from tokens that are gone: do not crop its steps, or crop "
                "all of them"
            )
        return states

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if (left := self.get_seq_length()) < self._stepped.stop:
            self.states = dict.fromkeys(self.states if left > self._stepped.start else ())

    def reset(self) -> None:
        super().reset()
        self.states = {}

    def batch_select_indices(self, indices: Any) -> None:
        rows = torch.arange(len(self.keys))[torch.as_tensor(indices).cpu()].tolist()
        super().batch_select_indices(rows)
        self.received = None if self.received is None else self.received[rows]
        for rule, states in self.states.items():
            if states is not None:  # beams that share a past part ways from here
                self.states[rule] = [
                    deepcopy(states[b]) if b in rows[:i] else states[b] for i, b in enumerate(rows)
                ]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.keys)).repeat_interleave(repeats))

"""What a rule is given: one KV head at one decode step."""

from collections.abc import Callable, Hashable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np

from ffd_lab._arrays import read_only
from ffd_lab.methods.blocks import weights_of

T = TypeVar("T")


class GrowingArray:
    """An array that gains a few rows at every step, without being copied at every step."""

    def __init__(self, first: np.ndarray) -> None:
        self.count = len(first)
        self._buffer = np.asarray(first)
        self._is_own = False  # the first rows may be a view of someone else's array

    def append(self, new: np.ndarray) -> None:
        count = self.count + len(new)
        if count > len(self._buffer) or not self._is_own:
            shape = (count + count // 64 + 1, *self._buffer.shape[1:])
            larger = np.empty(shape, np.promote_types(self._buffer.dtype, new.dtype))
            larger[: self.count] = self._buffer[: self.count]
            self._buffer = larger
            self._is_own = True
        self._buffer[self.count : count] = new
        self.count = count

    def crop(self, count: int) -> None:
        self.count = min(self.count, count)

    def first(self, count: int) -> np.ndarray:
        return read_only(self._buffer[:count])


@dataclass(frozen=True, eq=False)
class Head:
    """One KV head at one decode step, in read-only float64.

    A `state` starts empty at the first decode step. In a model it lies in the cache, so each row
    and beam has its own, and drafts are refused. A sweep then holds the whole trace in memory.

    Attributes:
        q: The group's queries [G, D], already scaled, so that `q @ k.T` is in nats.
        k, v: Keys and values [T, D], the step's own token last.
        history: For a rule with `needs_history`, the attention that each token has received [T].
        layer, index, kv_heads: Which layer this is, and which of how many KV heads.
        state: For a rule with `stateful`, what it remembers: one dictionary for each sequence and
            each setting of the rule, shared by all its layers, heads and steps.
        sink_logits: The group's [G], if the model has them. A rule need not look at them: they
            join the softmax after it has attended.
    """

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    history: np.ndarray | None = None
    layer: int = 0
    index: int = 0
    kv_heads: int = 1
    _summaries: dict[Any, GrowingArray] = field(default_factory=dict, repr=False)
    state: dict[Any, Any] = field(default_factory=dict, repr=False, kw_only=True)
    sink_logits: np.ndarray | None = field(default=None, kw_only=True)
    # The bytes of any scan of FFD's that has run at this step, by the rule's name.
    _scanned: dict[str, float] = field(default_factory=dict, repr=False, init=False)

    def __post_init__(self) -> None:
        for name in ("q", "k", "v", "history"):  # the next rule is given the same arrays
            if (x := getattr(self, name)) is not None:
                object.__setattr__(self, name, read_only(np.asarray(x, np.float64)))

    @cached_property
    def exact(self) -> np.ndarray:
        """The true scores [G, T]. A rule that selects by them has read every key."""
        return read_only(self.q @ self.k.T)

    @property
    def weights(self) -> np.ndarray:
        """Dense attention's weights [G, T]. With sink logits they add up to less than 1."""
        if self.sink_logits is None:
            return weights_of(self.exact)
        return weights_of(np.c_[self.exact, self.sink_logits])[:, :-1]

    def blocks(self, size: int) -> np.ndarray:
        """The keys as [blocks, size, D]. The newest key is repeated to fill the last block."""
        padded = np.pad(self.k, ((0, -len(self.k) % size), (0, 0)), mode="edge")
        return padded.reshape(-1, size, self.k.shape[1])

    def summary(
        self, function: Callable[..., np.ndarray], size: int, *arguments: Hashable
    ) -> np.ndarray:
        """`function(k, v, *arguments)` of the full blocks, k and v [blocks, size, D].

        It must give a row for each block from that block alone. A sweep then gives it each block
        only once, as a cache would. A short last block is left out.
        """
        count = len(self.k) // size
        key = (function, size, arguments)
        known = self._summaries.get(key)
        if known is None or known.count < count:
            done = 0 if known is None else known.count
            shape = (count - done, size, self.k.shape[1])
            k, v = (x[done * size : count * size].reshape(shape) for x in (self.k, self.v))
            new = function(k, v, *arguments)
            if known is not None and done:
                known.append(new)
            else:
                known = self._summaries[key] = GrowingArray(new)
        return known.first(count)

    def _with_state(self, state: dict[Any, Any]) -> Self:
        other = copy(self)
        object.__setattr__(other, "state", state)
        object.__setattr__(other, "_scanned", {})
        return other


def from_prompt(head: Head, fit: Callable[..., T], *arguments: Hashable) -> T:
    """`fit(k [n, D], *arguments)` of the prompt, worked out once and then the same object.

    A head does not say where its prompt ended, so the first 80% or more of its keys stand for it.
    """
    spare = max(0, len(head.k).bit_length() - 3)
    return head.summary(_fitted, len(head.k) >> spare << spare, fit, *arguments)[0]


def _fitted(k: np.ndarray, v: np.ndarray, fit: Callable[..., Any], *arguments: Any) -> np.ndarray:
    found = np.empty(1, object)
    found[0] = fit(k[0], *arguments)
    return found

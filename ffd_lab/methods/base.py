"""What a rule is: four parts, and the hooks by which its author gives them.

    scan     scores the blocks from what is cheap to read      `scan`
    select   chooses the blocks to attend                      `select`
    store    how the kept tokens' keys and values are stored   stored.py
    rest     what stands for the skipped tokens                parts.py

A rule that writes only the first two hooks stores 16 bits and drops the rest. running.py calls the
parts in turn, and combined.py replaces any of the last three.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from ffd_lab import _legacy, reference
from ffd_lab._arrays import read_only
from ffd_lab._checks import check_integer, check_number
from ffd_lab.config import Config
from ffd_lab.methods import parts
from ffd_lab.methods.blocks import attend_kept, ends, tokens_in, union
from ffd_lab.methods.head import Head
from ffd_lab.methods.identity import as_cell
from ffd_lab.methods.stored import STORES, Store, Tokens
from ffd_lab.reference.reads import FLOAT_BITS, Bits, Reads

BUDGETS = (0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1.0)
DELTAS = (0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 12.0, 14.0, 17.0)
MASSES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)
USUAL_VALUES: dict[Any, Sequence[float]] = {"budget": BUDGETS, "delta": DELTAS, "p": MASSES}


class Scan(NamedTuple):
    """What a rule learns before it chooses.

    Attributes:
        scores: Its view of each block, [G, blocks] or [blocks]. The last block may be short.
        nbytes: All that it read to learn this, with 16-bit numbers at 2 bytes.
        pseudo_max: What δ counts down from [G], if the rule has one: a maximum or a log-sum-exp.
        notes: Anything else that `select` needs.
    """

    scores: np.ndarray
    nbytes: float
    block_size: int = 1
    pseudo_max: np.ndarray | None = None
    notes: Any = None


class Attended(NamedTuple):
    """The outcome of n selections."""

    output: np.ndarray  # [n, G, D]
    lse: np.ndarray  # [n, G]
    skipped_mass: np.ndarray | None = None  # [n, G]: the rule's own estimate, if it makes one


class Parts(NamedTuple):
    """A rule's last three parts, as `combine` names them.

    Among a rule's own parts, None is one with no such name. Among replaced ones, it is unchanged.
    """

    select: str | None = None
    kv_bits: int | None = None
    rest: str | None = None


class Method(ABC):
    """A selection rule: a dataclass of its settings, with `scan` and `select`.

    Its first setting is its *knob*, which trades bytes for error.

    Class attributes:
        name: What tables and legends call it. By default the class's name.
        gqa: How the query heads of a group come to one selection, in words, for the reader.
        values: The knob's usual range. It may be left out for `budget`, `delta` and `p`.
        needs_history: Whether the rule reads `head.history`.
        evicts: Whether a skipped token is gone for good. Its history is then -inf.
        stateful: Whether the rule remembers, in `head.state`. Calls then come as in a model: step
            by step, in each step layer by layer, and in each layer KV head by KV head.
        replicates: Settings whose values are repeats of one experiment, and so are averaged.
            A setting called `seed` always is.
        shared_scan: Whether `scan` and `attend` ignore the knob, so that a sweep may call them
            once for all its values. A subclass must say so again.
    """

    name: str
    gqa: ClassVar[str] = ""
    values: ClassVar[Sequence[float]] = ()
    needs_history: ClassVar[bool] = False
    evicts: ClassVar[bool] = False
    stateful: ClassVar[bool] = False
    replicates: ClassVar[Sequence[str]] = ()
    shared_scan: ClassVar[bool] = False

    # The built-in rules also declare these.
    _forgets_each_step: ClassVar[bool] = False  # its state passes only from layer to layer
    _is_oracle: ClassVar[bool] = False  # a yardstick, whose scores are free
    # Its scan's scores are estimates of the true ones; estimates but for an unknown offset; upper
    # bounds; or only an order, which does not come from this query.
    _scores_are: ClassVar[Literal["estimates", "relative", "bounds", "order"]] = "estimates"
    # The settings that only one part uses.
    _selection_settings: ClassVar[Sequence[str]] = ()
    _store_settings: ClassVar[Sequence[str]] = ()
    _rest_settings: ClassVar[Sequence[str]] = ()

    _replaced_parts = Parts()  # by `combine`, in its copy of the rule

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):  # an inherited name would mix two rules in one curve
            cls.name = cls.__name__
        cls.shared_scan = vars(cls).get("shared_scan", False)

    # The hooks

    @abstractmethod
    def scan(self, head: Head) -> Scan:
        """Score the blocks, and count the bytes that this reads."""

    @abstractmethod
    def select(self, head: Head, scan: Scan) -> np.ndarray:
        """The blocks that the whole group attends: bool [blocks]."""

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray | None:
        """If `select` is a union, each query head's own part of it: bool [G, blocks]."""
        return None

    def keys_read(self, head: Head, scan: Scan) -> bool | np.ndarray:
        """Whether the scan has read the keys in full, or which of them: bool [T].

        By default it has, if it was charged as much as they all take.
        """
        return scan.nbytes >= 2 * head.k.size

    def nbytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        """All bytes of the step: the scan's, the kept values, and the kept keys not yet read."""
        return self._count_reads(head, scan, kept).nbytes

    def attend(self, head: Head, scan: Scan, kept: np.ndarray) -> Attended:
        """Attention over each of n selections, kept [n, blocks]: by default with exact scores."""
        read = attend_kept(
            partial(self._scores_and_values, head, scan), len(head.k), kept, scan.block_size
        )
        if not self._adds_mean(head, scan):
            return Attended(*read)
        scores, means = self._mean_inputs(head, scan)
        relative = self._scores_are == "relative"
        whole, skipped = parts.with_mean(read, scores, means, kept, scan.block_size, relative)
        return Attended(*whole, skipped)

    def stored_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        """The size of the rule's cache, with any index. NaN unless the rule says."""
        index = self._index_bytes(head, scan)
        if math.isnan(index):
            return index
        every = np.ones(len(head.k), bool)
        if np.all(self._known_keys(head, scan)):  # a scan of all keys needs them in 16 bits
            return index + 2 * head.k.size + self._kept_store.nbytes(head, ~every, every)
        return index + self._kept_store.nbytes(head, every, every)

    # Its settings

    @property
    def knob(self) -> str:
        return next(iter(self.settings()))

    @property
    def kernel_config(self) -> Config | None:
        """The settings with which the kernels run this rule, or None if they cannot."""
        return None

    def settings(self) -> dict[str, Any]:
        """Each setting by name, the knob first."""
        return {item.name: getattr(self, item.name) for item in _fields(self)}

    def variant(self) -> dict[str, Any]:
        """The settings, the knob aside, that differ from the rule's defaults."""
        usual = {item.name: item.default for item in _fields(self)}
        return {
            name: x
            for name, x in list(self.settings().items())[1:]
            if as_cell(x) != as_cell(usual[name])
        }

    def replace(self, **changes: Any) -> Self:
        """The same rule with other settings."""
        if unknown := sorted(set(changes) - set(self.settings())):
            raise ValueError(
                f"{self.name} has no setting {unknown[0]!r}: it has {', '.join(self.settings())}"
            )
        return self._replace(changes)

    def usual_values(self) -> Sequence[float]:
        """The knob's values in a sweep that names none."""
        return tuple(self.values) or USUAL_VALUES.get(self.knob) or [self.settings()[self.knob]]

    def warn_if_other(self, model: str | None) -> None:  # noqa: B027
        """A rule that was fitted to one model says so when it meets another."""

    def _fitted_deltas(
        self, heads: Mapping[int, int], depth: int
    ) -> Mapping[int, tuple[float, ...]] | None:
        """δ for each layer in `heads`, if it was fitted to a model. That has `depth` layers."""
        return None

    @property
    def _as_config(self) -> Config | None:
        """The config that says all about this rule, if it is a preset."""
        return None

    def _stored_settings(self) -> dict[str, Any]:
        unused = _legacy.unstored_fields(self)
        return {name: x for name, x in self.settings().items() if name not in unused}

    def _replace(self, changes: dict[str, Any]) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    # Scan

    @property
    def _scanning_rule(self) -> "Method":
        """The rule that scans, stores and counts: this one, unless it is a combination."""
        return self

    def _scanning_rules_scan(self, scan: Scan) -> Scan:
        return scan

    def _checked_scan(self, head: Head) -> Scan:
        """The rule's scan, with its scores as read-only [G, blocks]."""
        if self.needs_history and head.history is None:
            raise ValueError(f"{self.name} needs attention history: capture with history=True")
        scan = self.scan(head)
        where = f"{self.name}.scan"
        if not isinstance(scan, Scan):
            raise ValueError(f"{where} must return a Scan, got {type(scan).__name__}")
        if scan.scores is None:
            raise ValueError(f"{where} gave no scores. head.history takes needs_history = True")
        size = check_integer(f"block_size from {where}", scan.block_size, low=1)
        check_number(f"nbytes from {where}", scan.nbytes, 0, 1e30)
        scores = np.asarray(scan.scores, np.float64)
        shape = (len(head.q), -(-len(head.k) // size))
        if scores.shape not in (shape, shape[1:]):
            raise ValueError(
                f"{where} must give scores [G, blocks] = {list(shape)} for {len(head.k):,} tokens "
                f"in blocks of {size} (the last may be short), got {list(scores.shape)}"
            )
        if np.isnan(scores).any():
            raise ValueError(f"{where} gave scores that hold NaN")
        if scan.pseudo_max is not None and np.shape(scan.pseudo_max) not in ((), (1,), shape[:1]):
            raise ValueError(
                f"{where} must give a pseudo_max [G], got {list(np.shape(scan.pseudo_max))}"
            )
        return _frozen(scan._replace(scores=np.broadcast_to(scores, shape)))

    def _token_scores(self, head: Head, scan: Scan) -> np.ndarray:
        """The scan's score of each token: [G, T]."""
        by_token = np.repeat(scan.scores, scan.block_size, axis=-1)[..., : len(head.k)]
        return np.broadcast_to(by_token, (len(head.q), len(head.k)))

    def _is_paid_for(self, head: Head, scan: Scan) -> bool:
        """Whether the step paid for the scan's scores, so that the rest may go by them."""
        return scan.nbytes > 0 or self._is_oracle

    def _known_keys(self, head: Head, scan: Scan) -> np.ndarray:
        """`keys_read`, as bool [T]."""
        read = np.asarray(self.keys_read(head, scan))
        if read.shape not in ((), (1,), (len(head.k),)):
            raise ValueError(
                f"{self.name}.keys_read must return a bool or bool [T] = [{len(head.k)}], got "
                f"{list(read.shape)}"
            )
        return np.full(len(head.k), read, bool)

    def _index_bytes(self, head: Head, scan: Scan) -> float:
        """What the rule stores for its scan, beside keys and values."""
        return math.nan

    # Select

    def _checked_selection(self, head: Head, scan: Scan) -> np.ndarray:
        kept = np.array(self.select(head, scan))
        shape = scan.scores.shape[1:]
        if kept.dtype != bool or kept.shape != shape:
            raise ValueError(
                f"{self.name}.select must return bool [blocks] = {list(shape)}, one choice for the "
                f"whole group, got {kept.dtype} {list(kept.shape)}"
            )
        if not kept.any():
            raise ValueError(f"{self.name}.select kept nothing, and softmax needs one token")
        return kept

    @property
    def _selects_a_union(self) -> bool:
        """Whether `select` is sure to be the union of `select_by_head`, if that keeps anything."""
        return False

    def _block_counts(self, head: Head, scan: Scan) -> np.ndarray:
        """How often each block counts [blocks]: once if it is kept, and more if it is sampled."""
        kept = self._checked_selection(head, scan)
        if not self._samples:
            return kept
        return self._with_sample(head, scan, kept, self._threshold_of(head, scan))

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        """The ends of the text, which stay under any other selection too: bool [blocks]."""
        return ends(len(head.k), scan.block_size, parts.SINK_TOKENS, 1)

    def _usual_ends(self, head: Head, scan: Scan) -> np.ndarray:
        """What a selection with no budget keeps too, since few scans judge the ends well."""
        first, last = (0, 0) if self._is_oracle else (parts.SINK_TOKENS, parts.RECENT_TOKENS)
        return ends(len(head.k), scan.block_size, first, last)

    def _threshold_of(self, head: Head, scan: Scan) -> np.ndarray | None:
        """The score that keeps a block, [G] or [G, blocks], if there is one."""
        return None

    # Store

    @property
    def _kept_store(self) -> Store:
        return STORES[self._replaced_parts.kv_bits or 16]

    def _scores_and_values(
        self, head: Head, scan: Scan, tokens: Tokens
    ) -> tuple[np.ndarray, np.ndarray]:
        """The scores [G, n] and the values [n, D] with which kept tokens are attended."""
        store = self._kept_store
        scores = store.scores(head, tokens)
        if self._replaced_parts.kv_bits == 8 and (known := self._known_keys(head, scan)).any():
            scores = np.where(known[tokens], STORES[16].scores(head, tokens), scores)
        return scores, store.values(head, tokens)

    # Rest

    def _attend_counts(self, head: Head, scan: Scan, counts: np.ndarray) -> Attended:
        """`attend`, for n results of `_block_counts`."""
        if not self._samples:
            return self.attend(head, scan, counts)
        fetch = partial(self._scores_and_values, head, scan)
        whole, skipped = parts.attend_sample(fetch, len(head.k), counts, scan.block_size)
        return Attended(*whole, skipped)

    @property
    def _samples(self) -> bool:
        """Whether `reference.sample` draws a sample of what `select` leaves out."""
        return self._replaced_parts.rest == "sample"

    def _with_sample(
        self, head: Head, scan: Scan, kept: np.ndarray, threshold: np.ndarray | None
    ) -> np.ndarray:
        """The counts [blocks] of what is kept and of a sample of the rest."""
        if not self._is_paid_for(head, scan):
            return kept
        if threshold is None:
            count = tokens_in(kept, scan.block_size, len(head.k))
            threshold = parts.sampling_threshold(self._token_scores(head, scan), count)
        with np.errstate(invalid="ignore"):  # a block that the scan left out, at an endless δ
            gaps = scan.scores - np.reshape(threshold, (len(head.q), -1))
        gap = np.fmax.reduce(gaps, initial=-np.inf)
        return reference.sample(np.where(kept, 0, gap), self._drawn_at(head, scan))

    def _drawn_at(self, head: Head, scan: Scan) -> int:
        """The length of the text at the step that draws the sample."""
        return len(head.k)

    def _adds_mean(self, head: Head, scan: Scan) -> bool:
        return (self._replaced_parts.rest or self._own_parts().rest) == "mean"

    def _mean_inputs(self, head: Head, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
        """The scores [G, S] and the mean values [pages, D] that stand for skipped tokens."""
        return self._token_scores(head, scan), parts.mean_value(head)

    # All parts together

    def _check_definition(self) -> None:  # noqa: B027
        """Raise ValueError for a mistake that a subclass is likely to make."""

    def _check_on(self, head: Head) -> None:  # noqa: B027
        """Raise ValueError for a mistake that only running shows. A runner asks once."""

    def _own_parts(self) -> Parts:
        return Parts(None, 16, "drop")

    def _check_replaceable(self, replaced: Parts) -> None:  # noqa: B027
        """Raise ValueError if these parts make no sense for this rule in particular."""

    def _count_reads(self, head: Head, scan: Scan, kept: np.ndarray) -> Reads:
        """What the four parts read."""
        tokens, dim = head.k.shape
        attended = kept.repeat(scan.block_size)[:tokens]
        keys = attended & ~self._known_keys(head, scan)
        mean = 2 * dim if self._adds_mean(head, scan) else 0
        return Reads(
            scan=scan.nbytes + mean,
            kept=self._kept_store.nbytes(head, keys, attended),
            dense=4 * dim * tokens,
            attended=int(np.count_nonzero(attended)),
            tokens=tokens,
        )

    def _memory_layout(self, head: Head, scan: Scan) -> tuple[Config | None, Bits]:
        """For pictures of the cache: FFD's config if it lies so, and the bits for each number."""
        bits = Bits(0, FLOAT_BITS)
        if self._replaced_parts.kv_bits == 8:
            bits = Bits.of(Config.fast(), head.k.shape[1])
        keys = 0 if self._known_keys(head, scan).all() else bits.refine
        return None, Bits(8 * scan.nbytes / head.k.size, keys, bits.value)

    def _spare_bytes(self, head: Head, scan: Scan, kept: np.ndarray) -> float:
        """What reading whole lines of memory would add, if it is known how the bytes lie."""
        return math.nan


class Ranked(Method):
    """A rule that uses one of the selections of parts.py."""

    _selection: ClassVar[parts.Selection]

    def __post_init__(self) -> None:
        self._selection.check(getattr(self, self._selection.knob))
        for name in ("sink_tokens", "recent_tokens"):
            check_integer(name, getattr(self, name, 0), low=0)

    def select(self, head: Head, scan: Scan) -> np.ndarray:
        return union(self._keep(head, scan))

    def select_by_head(self, head: Head, scan: Scan) -> np.ndarray | None:
        return self._keep(head, scan) if self._selects_by_head else None

    @property
    def _selects_a_union(self) -> bool:
        kind = type(self)
        return kind.select is Ranked.select and kind.select_by_head is Ranked.select_by_head

    @property
    def _selects_by_head(self) -> bool:
        return self._selection is not parts.TOP_K

    def _keep(self, head: Head, scan: Scan) -> np.ndarray:
        value = getattr(self, self._selection.knob)
        return self._selection.keep(self._ranking(scan), value, self._always_kept(head, scan))

    def _ranking(self, scan: Scan) -> np.ndarray:
        """A scan that has worked it out for all values of the knob passes it in its notes."""
        return scan.notes

    def _always_kept(self, head: Head, scan: Scan) -> np.ndarray:
        first, last = getattr(self, "sink_tokens", 0), getattr(self, "recent_tokens", 0)
        return ends(len(head.k), scan.block_size, first, last)

    def _own_parts(self) -> Parts:
        # The δ of a peer counts from a maximum, and that of "top-delta" from the total weight.
        is_named = self._selection is not parts.TOP_DELTA
        if self._selection is parts.TOP_K:  # and "top-k" has one budget for the whole group
            is_named = not self._selects_by_head
        return Parts(self._selection.name if is_named else None, 16, "drop")


def _frozen(x: Any) -> Any:
    """With its arrays read-only, since every value of the knob is given the same scan."""
    if isinstance(x, np.ndarray):
        return read_only(x)
    if type(x) is dict:
        return MappingProxyType({key: _frozen(item) for key, item in x.items()})
    if isinstance(x, tuple | list):
        return getattr(x, "_make", tuple)(map(_frozen, x))
    return x


def _fields(rule: Any) -> tuple[dataclasses.Field, ...]:
    return dataclasses.fields(rule)

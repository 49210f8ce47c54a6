"""The one way to run rules. It checks what they return, since that may be anyone's code."""

import traceback
from collections.abc import Iterator, Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ffd_lab._checks import check_number, warn
from ffd_lab.methods.base import Attended, Method, Scan
from ffd_lab.methods.blocks import union
from ffd_lab.methods.head import Head
from ffd_lab.methods.identity import digest, is_built_in
from ffd_lab.methods.registry import MethodLike, get
from ffd_lab.reference import Reads
from ffd_lab.reference.attention import Part, with_sink
from ffd_lab.reference.explain import MATTERS_WITHIN

_PACKAGE = str(Path(__file__).parents[1])
_NUMBERS_AT_ONCE = 1 << 23  # bounds the masks of all settings, however many there are


class Outcome(NamedTuple):
    """What n settings of one rule did with one head."""

    scan: Scan
    kept: np.ndarray  # bool [n, blocks]
    nbytes: np.ndarray  # [n]
    attended: Attended


class Choice(NamedTuple):
    """What one setting chose. All after `reads` is worked out only by a detailed runner."""

    setting: int  # its index in the runner's rules
    counts: np.ndarray  # [blocks]: how often each counts
    nbytes: float
    reads: Reads
    by_head: np.ndarray | None = None  # bool [G, blocks], if the kept blocks are its union
    stored_bytes: float = np.nan
    spare_bytes: float = np.nan  # that whole lines of memory add


class Description(NamedTuple):
    """What explanations and explorers show of a choice. What the rule does not have is NaN."""

    wanted: np.ndarray | None  # bool [G, blocks]: by each query head for itself, if that is known
    pseudo_max: np.ndarray  # [G], as are the other two
    threshold: np.ndarray
    delta: np.ndarray  # within which of the true maximum it is wrong of this rule to skip a block


def apply(method: MethodLike, head: Head) -> Outcome:
    """Run one rule on one head. The outcome's arrays have a first axis of 1."""
    runner = Runner([get(method)])
    outcome, _ = runner.run_one(head, head.state)
    runner.warn_if_changed()
    return outcome


class Runner:
    """Runs settings of one rule, which differ only in their knob, on head after head.

    Args:
        detailed: Whether to work out all of each `Choice`, and not only what a model needs.
    """

    def __init__(self, rules: Sequence[Method], *, detailed: bool = False) -> None:
        self.rules = rules
        self._detailed = detailed
        self._states: list[dict] = [{} for _ in rules]
        self._attributes = [_attributes(rule._scanning_rule) for rule in rules]
        self._shares_scan = rules[0].shared_scan and not rules[0].stateful
        self._is_checked = False

    def run(self, head: Head, failures: dict[int, str]) -> Iterator[tuple[Outcome, list[Choice]]]:
        """All settings but those in `failures`, a batch at a time. One that fails is added there.

        The heads of a rule with state must come in a model's order.
        """
        waiting = [i for i in range(len(self.rules)) if i not in failures]
        for sharing in [waiting] if self._shares_scan and waiting else [[i] for i in waiting]:
            first = self.rules[sharing[0]]
            seen = head._with_state(self._states[sharing[0]]) if first.stateful else head
            try:
                scan = first._checked_scan(seen)
                self._check_once(first, self.rules[sharing[-1]], head)
                at_once = max(1, _NUMBERS_AT_ONCE // (len(head.q) * len(head.k)))
                for start in range(0, len(sharing), at_once):
                    choices = []
                    for i in sharing[start : start + at_once]:
                        try:
                            choices.append(self._choose(i, seen, scan))
                        except Exception as error:
                            failures[i] = _describe(error, head)
                    if choices:
                        yield _attend(first, seen, scan, choices), choices
            except Exception as error:
                failures |= dict.fromkeys(sharing, _describe(error, head))

    def run_one(self, head: Head, state: dict | None = None) -> tuple[Outcome, Choice]:
        """The first setting, whose errors are raised. `state` is in place of the runner's own."""
        rule = self.rules[0]
        head = head._with_state(self._states[0] if state is None or not rule.stateful else state)
        scan = rule._checked_scan(head)
        self._check_once(rule, rule, head)
        choice = self._choose(0, head, scan)
        return _attend(rule, head, scan, [choice]), choice

    def change_warning(self) -> str | None:
        """If a rule has remembered in its own attributes or those of its class, what to say."""
        for rule, before in zip(self.rules, self._attributes, strict=True):
            now = _attributes(rule._scanning_rule)
            for name in (name for name in before | now if before.get(name) != now.get(name)):
                declare = "" if rule.stateful else "declare stateful = True and "
                return (
                    f"{rule.name} changes its own attribute {name!r} as it runs. That is shared "
                    "between texts and beams and lost between workers, so its figures may be "
                    f"wrong. To remember, {declare}use head.state; to hand something from scan to "
                    "select, use the scan's notes"
                )
        return None

    def warn_if_changed(self) -> None:
        if message := self.change_warning():
            warn(message)

    def _choose(self, setting: int, head: Head, scan: Scan) -> Choice:
        rule = self.rules[setting]
        by_head = None
        if self._detailed:
            counts, by_head = _select_by_head(rule, head, scan)
        else:
            counts = rule._block_counts(head, scan)
        kept = counts.astype(bool, copy=False)
        scanner = rule._scanning_rule
        own_scan = rule._scanning_rules_scan(scan)
        nbytes, reads = _count(scanner, head, own_scan, kept)
        if not self._detailed:
            return Choice(setting, counts, nbytes, reads)
        return Choice(
            setting,
            counts,
            nbytes,
            reads,
            by_head=by_head,
            stored_bytes=rule.stored_bytes(head, scan, kept),
            spare_bytes=scanner._spare_bytes(head, own_scan, kept),
        )

    def _check_once(self, first: Method, last: Method, head: Head) -> None:
        if not self._is_checked:
            first._check_on(head)
            self._check_sharing(first._scanning_rule, last._scanning_rule, head)
            self._is_checked = True

    def _check_sharing(self, first: Method, last: Method, head: Head) -> None:
        """A user's rule must scan and attend alike at the first and the last value."""
        if is_built_in(type(first)) or first is last:
            return
        if first._replaced_parts.select:  # its own knob is not the one that is turned
            return
        scan = first._checked_scan(head)
        every_other = np.arange(scan.scores.shape[1])[None] % 2 == 0
        outputs = (digest(rule.attend(head, scan, every_other)) for rule in (first, last))
        if digest(scan) != digest(last._checked_scan(head)) or len(set(outputs)) > 1:
            raise ValueError(
                f"{first.name} declares shared_scan, but its scan or attend changes with "
                f"{first.knob}, or from call to call"
            )


def describe_choice(rule: Method, head: Head, scan: Scan, choice: Choice) -> Description:
    heads = len(head.q)
    unknown = np.full(heads, np.nan)
    pseudo_max = unknown if scan.pseudo_max is None else np.resize(scan.pseudo_max, heads)
    threshold = rule._threshold_of(head, scan)
    if threshold is None or threshold.ndim > 1:
        threshold, wanted = unknown, choice.by_head
    else:
        wanted = (scan.scores >= threshold[:, None]) & choice.counts.astype(bool, copy=False)
    delta = pseudo_max - threshold
    if np.isnan(delta).any():
        setting = rule.settings().get("delta")
        delta = np.full(heads, setting if isinstance(setting, Real) else MATTERS_WITHIN, float)
    return Description(wanted, pseudo_max, threshold, delta)


def _count(rule: Method, head: Head, scan: Scan, kept: np.ndarray) -> tuple[float, Reads]:
    """The step's bytes, as the parts count them or as the rule's own `nbytes` reports them."""
    reads = rule._count_reads(head, scan, kept)
    if type(rule).nbytes is Method.nbytes:
        return reads.nbytes, reads
    reported = check_number(f"{rule.name}.nbytes", rule.nbytes(head, scan, kept), 0, 1e30)
    rest_uses_scan = rule._adds_mean(head, scan) or rule._samples
    if rest_uses_scan and reported < reads.nbytes:
        for_scan_alone = rule.nbytes(head, scan, np.zeros_like(kept))
        if for_scan_alone < scan.nbytes - 1e-6:
            raise ValueError(
                f"{rule.name}.nbytes leaves out some of its scan, whose scores stand in for the "
                "skipped tokens. To skip FFD's scan, return self.reuse(head, earlier) from scan"
            )
    return reported, reads._replace(kept=reads.kept + reported - reads.nbytes)


def _select_by_head(rule: Method, head: Head, scan: Scan) -> tuple[np.ndarray, np.ndarray | None]:
    """How often each block counts, and each query head's own blocks if those are known."""
    if rule._selects_a_union and not rule._samples:  # which saves selecting twice
        by_head = rule.select_by_head(head, scan)
        if by_head is not None and by_head.shape == scan.scores.shape and by_head.any():
            return union(by_head), by_head
    counts = rule._block_counts(head, scan)
    kept = counts.astype(bool, copy=False)
    by_head = kept[None] if len(head.q) == 1 else rule.select_by_head(head, scan)
    if by_head is None or np.shape(by_head) != scan.scores.shape:
        return counts, None
    # A subclass may select in its own way, and have inherited the rest.
    return counts, by_head if (union(by_head) == kept).all() else None


def _attend(rule: Method, head: Head, scan: Scan, choices: list[Choice]) -> Outcome:
    counts = np.array([choice.counts for choice in choices])
    attended = rule._attend_counts(head, scan, counts)
    shape = (len(choices), *head.q.shape)
    if not isinstance(attended, Attended) or np.shape(attended.output) != shape:
        raise ValueError(f"{rule.name}.attend must return Attended, with output {list(shape)}")
    if not np.isfinite(attended.output).all():
        raise ValueError(f"{rule.name}.attend gave an output that is not finite")
    if head.state and not rule.stateful:
        head.state.clear()  # other settings are given this head too
        raise ValueError(f"{rule.name} writes to head.state, which takes stateful = True")
    if head.sink_logits is not None:
        whole = with_sink(Part(attended.output, attended.lse), head.sink_logits)
        skipped = attended.skipped_mass
        if skipped is not None:
            skipped = skipped * np.exp(attended.lse - whole.lse)
        attended = Attended(*whole, skipped)
    nbytes = np.array([choice.nbytes for choice in choices])
    return Outcome(scan, counts.astype(bool, copy=False), nbytes, attended)


def _describe(error: Exception, head: Head) -> str:
    """An error in one line, with its place in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    where = f"in {theirs[0].name}, line {theirs[0].lineno}, " if theirs else ""
    cause = " ".join(str(error).split())
    return f"{type(error).__name__}: {cause} ({where}KV head {head.index}, {len(head.k)} tokens)"


def _attributes(rule: Method) -> dict[str, str]:
    """A digest of each attribute of a user's rule and of its class."""
    kind = type(rule)
    if is_built_in(kind):
        return {}
    found: dict[str, Any] = {}
    for own in (x for x in reversed(kind.__mro__) if not is_built_in(x)):
        found |= {k: x for k, x in vars(own).items() if not k.startswith(("__", "_abc"))}
    return {
        name: digest(x.bit_generator.state if isinstance(x, np.random.Generator) else x)
        for name, x in (found | getattr(rule, "__dict__", {})).items()
        # Code is left out, and what a cached_property has worked out.
        if not hasattr(x, "__get__") and not isinstance(getattr(kind, name, None), cached_property)
    }

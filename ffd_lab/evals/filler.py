"""A text in any script as filler: cut into pieces, between which facts can be planted."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import regex

from ffd_lab.hf.text import plain_ids
from ffd_lab.traces.search import UNSPACED

_SLACK = 0.05  # of a sample's tokens, by which it may be short, or its needle out of place
_LEAST_SLACK = 32  # tokens
_SENTENCE = r" ?(?:\S*[^\s.!?] ){0,59}\S+"  # or 60 words, where no sentence ends
_CLOSING = r"\p{Close_Punctuation}\p{Final_Punctuation}"
# Other scripts end a sentence with signs of their own, or like Thai with a space.
_OTHER_ENDS = (
    rf"(?V1)(?<=[\p{{Sentence_Terminal}}--\p{{ASCII}}][{_CLOSING}]*)"
    rf"(?![\p{{Sentence_Terminal}}{_CLOSING}])|(?<={UNSPACED})(?= {UNSPACED})"
)
_WORD = r" ?\S+"
_CHARACTER = r" ?\X"  # with its accents


class Filler:
    """Iterate over it for ever finer ways to cut a text. A piece begins with its space, if any.

    The first way is into sentences. In the others a piece stands once for each of its tokens, so
    that a share of the pieces is that share of the tokens.
    """

    def __init__(self, tokenizer: Any, text: str) -> None:
        self._tokenizer = tokenizer
        parts = regex.split(_OTHER_ENDS, " " + " ".join(text.split()))
        self._sentences = [x for part in parts for x in regex.findall(_SENTENCE, part)]

    def __iter__(self) -> Iterator[list[str]]:
        yield self._sentences
        yield self._sentences_by_token
        yield self._words_by_token
        yield self._characters_by_token

    @cached_property
    def _sentences_by_token(self) -> list[str]:
        return self._by_token(self._sentences)

    @cached_property
    def _words_by_token(self) -> list[str]:
        return self._by_token([x for part in self._sentences for x in regex.findall(_WORD, part)])

    @cached_property
    def _characters_by_token(self) -> list[str]:
        return self._by_token(regex.findall(_CHARACTER, "".join(self._sentences)))

    def _by_token(self, pieces: list[str]) -> list[str]:
        """Each piece, after an empty one for each of its tokens but the last."""
        kinds = list(dict.fromkeys(pieces))
        ids = self._tokenizer(kinds, add_special_tokens=False, verbose=False)["input_ids"]
        counts = dict(zip(kinds, map(len, ids), strict=True))
        return [x for piece in pieces for x in [""] * (counts[piece] - 1) + [piece]]


def plant(filler: Sequence[str], facts: Sequence[str], depths: Sequence[float]) -> list[str]:
    """The filler with each fact at its depth, from 0 to 1."""
    pieces = list(filler)
    for fact, depth in reversed(list(zip(facts, depths, strict=True))):
        pieces.insert(round(depth * len(filler)), fact)
    return pieces


def prose(filler: Sequence[str], facts: Sequence[str], depths: Sequence[float]) -> str:
    """One line of a `Filler`'s pieces, with each fact between spaces at its depth."""
    return " ".join("".join(plant(filler, [f" {x} " for x in facts], depths)).split())


def fill(prompt: Callable[[int], list[int]], room: int, what: str) -> int:
    """The most units of filler with which the prompt stays within `room` tokens."""
    if (least := len(prompt(0))) > room:
        raise ValueError(f"tokens is {least - room:,} too few for {what} and its answer")
    low, high = 0, None  # `low` units of filler fit, and `high` do not
    while high is None or high - low > max(1, low // 500):
        if low > 16 * room:  # these units add no tokens, so the search might never end
            break
        units = 2 * low + 1 if high is None else (low + high) // 2
        if len(prompt(units)) <= room:
            low = units
        else:
            high = units
    return low


def too_short(ids: list[int], room: int) -> str | None:
    """How a prompt falls short of its `room`, in words, if it does."""
    if room - len(ids) <= max(_SLACK * room, _LEAST_SLACK):
        return None
    return f"has only {len(ids):,} of {room:,} tokens, since no further piece of its filler fits"


def misplaced(tokenizer: Any, around: Sequence[str], depth: float) -> str | None:
    """How the filler before and after a needle misses its `depth`, in words, if it does."""
    if not around:
        return None
    before, after = (len(plain_ids(tokenizer, text)) for text in around)
    total = before + after
    if abs(before - depth * total) <= max(_SLACK * total, _LEAST_SLACK):
        return None
    return f"has its needle at a depth of {before / total:.2f}, and not {depth:g}"

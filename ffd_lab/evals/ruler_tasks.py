"""RULER's tasks (Hsieh et al., 2024): its structure and sizes, in this project's own words.

Each function draws one problem from `rng`, with that many `units` of filler. The same seed gives
the same answer for any amount of filler.
"""

import string
import uuid
from collections.abc import Callable, Sequence
from functools import cache
from itertools import cycle, islice
from math import pi
from random import Random
from typing import NamedTuple

from wonderwords import RandomWord

from ffd_lab.evals.sources import Corpus

NOISE = "The tide comes in. The tide goes out. The wind is cold. The day is long. On we row."


class Problem(NamedTuple):
    question: str
    answer_start: str
    references: list[str]


class Needles(NamedTuple):
    """The settings of a needle-in-a-haystack task."""

    haystack: str  # "noise", "essay" or "needles"
    key: str = "words"  # or "uuid"
    value: str = "number"  # or "uuid"
    keys: int = 1
    values: int = 1  # for each key
    asked: int = 1  # of the keys


def needles(
    rng: Random, units: int, *, kind: Needles, essay: Sequence[str], depth: float | None = None
) -> Problem:
    noun = "number" if kind.value == "number" else "code"
    facts: dict[str, list[str]] = {}
    while len(facts) < kind.keys:
        facts[draw(rng, kind.key)] = [draw(rng, kind.value) for _ in range(kind.values)]
    asked = rng.sample(list(facts), kind.asked)

    def sentence(key: str, value: str) -> str:
        return f"A secret {noun} for {key} is {value}."

    planted = [sentence(key, value) for key, values in facts.items() for value in values]
    rng.shuffle(planted)
    depths = sorted(rng.random() if depth is None else depth for _ in planted)
    if kind.haystack == "needles":
        keys = [key for _ in range(units) if (key := draw(rng, kind.key)) not in facts]
        filler = [sentence(key, draw(rng, kind.value)) for key in keys]
    else:
        filler = list(islice(cycle(essay if kind.haystack == "essay" else [NOISE]), units))
    text = (" " if kind.haystack == "essay" else "\n").join(plant(filler, planted, depths))
    references, names = [value for key in asked for value in facts[key]], ", ".join(asked)
    many = len(references) > 1
    subject, verb = f"secret {noun}{'s' * many} for {names}", "are" if many else "is"
    return Problem(
        f"Read this text and note the secret {noun}s in it, as a question follows.\n{text}\n"
        f"According to the text, what {verb} {'all ' * many}the {subject}?",
        f"The {subject} {verb}",
        references,
    )


def variable_tracking(rng: Random, units: int) -> Problem:
    """A value passes through a chain of 4 assignments. A short solved problem comes first."""

    def chain(units: int) -> Problem:
        names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(5)]
        value = str(rng.randrange(10_000, 100_000))
        sources = [value, *(f"VAR {name}" for name in names)]
        steps = [f"VAR {name} = {source}" for name, source in zip(names, sources, strict=False)]
        text = "\n".join(plant([NOISE] * units, steps, sorted(rng.random() for _ in steps)))
        return Problem(
            f"Follow the assignments in this text.\n{text}\nWhich variables hold {value}?",
            f"The 5 variables that hold {value} are:",
            names,
        )

    return _after_example(chain(5), chain(units), " ".join)


def common_words(rng: Random, units: int, *, short: bool) -> Problem:
    """10 words come 30 times each and the rest 3 times, or 6 times and once in a short text."""
    shuffled = rng.sample(vocabulary(), len(vocabulary()))

    def numbered(items: Sequence[str]) -> str:
        return " ".join(f"{i}. {word}" for i, word in enumerate(items, start=1))

    def listing(chosen: list[str], often: int, seldom: int) -> Problem:
        items = chosen[:10] * often + chosen[10:] * seldom
        rng.shuffle(items)
        return Problem(
            f"Some words recur in this list.\n{numbered(items)}\nWhich 10 words occur most often?",
            "The 10 most frequent words are:",
            chosen[:10],
        )

    # A very long text runs out of words, and makes new ones with a suffix.
    rare = [
        word + "x" * (i // len(shuffled))
        for i, word in islice(enumerate(cycle(shuffled)), 40, 50 + units)
    ]
    example = listing(shuffled[:20], 3, 1) if short else listing(shuffled[:40], 10, 3)
    return _after_example(example, listing(rare, *((6, 1) if short else (30, 3))), numbered)


def frequent_words(rng: Random, units: int) -> Problem:
    """Made-up words with Zipf frequencies of exponent 2. The most frequent is noise: "..."."""
    total = units + 50
    ranks = range(1, int(total**0.5) + 1)
    words = ["...", *("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in ranks[1:])]
    counts = [int(total * 6 / (pi * rank) ** 2) for rank in ranks]
    items = [word for word, count in zip(words, counts, strict=True) for _ in range(count)]
    rng.shuffle(items)
    return Problem(
        f"Count the made-up words in this text.\n{' '.join(items)}\n"
        "Leaving out the dots, which three words occur most often?",
        "The three most frequent words are:",
        words[1:4],
    )


def question_answering(rng: Random, units: int, *, corpus: Corpus, index: int) -> Problem:
    """The question's own documents, among those on its subject and then any others."""
    question, known = corpus.questions[index], corpus.questions[index].documents
    near = [i for i in question.related if i not in known]
    far = sorted(set(range(len(corpus.documents))) - {*known, *near})
    others = rng.sample(near, len(near)) + rng.sample(far, len(far))
    chosen = [*known, *islice(cycle(others or known), units)]
    rng.shuffle(chosen)
    text = "\n\n".join(
        f"Document {n}:\n{corpus.documents[i]}" for n, i in enumerate(chosen, start=1)
    )
    return Problem(
        f"Use these documents for the question below.\n\n{text}\n\n"
        f"Reply with the answer alone.\nQuestion: {question.text}",
        "Answer:",
        question.answers,
    )


def _after_example(
    example: Problem, problem: Problem, join: Callable[[Sequence[str]], str]
) -> Problem:
    solved = f"{example.question}\n{example.answer_start} {join(example.references)}"
    return problem._replace(question=f"{solved}\n\n{problem.question}")


def plant(filler: list[str], planted: list[str], depths: list[float]) -> list[str]:
    lines = list(filler)
    for line, depth in reversed(list(zip(planted, depths, strict=True))):
        lines.insert(round(depth * len(filler)), line)
    return lines


def draw(rng: Random, kind: str) -> str:
    if kind == "words":
        return f"{rng.choice(vocabulary('adjective'))}-{rng.choice(vocabulary('noun'))}"
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


@cache
def vocabulary(*categories: str) -> list[str]:
    listed = RandomWord(enhanced_prefixes=False).filter(include_categories=list(categories) or None)
    return sorted({word for word in listed if word.isascii() and word.isalpha() and word.islower()})

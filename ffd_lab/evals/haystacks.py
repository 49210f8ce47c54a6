"""Many questions about one text with facts planted in it, so that one prefill serves them all."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from ffd_lab._checks import check_integer
from ffd_lab.evals.ruler_tasks import Problem, draw, plant, vocabulary
from ffd_lab.evals.samples import Sample, check_tasks, encode, fill
from ffd_lab.evals.sources import sentences_of

HAYSTACK_TASKS = ("single", "multikey", "multivalue", "multiquery", "majority")
_ROOM = 96  # tokens for a question and its answer
_VOTES = {"winner": 6, "each other": 2}
_COLOURS = ("red", "green", "blue", "yellow", "black", "white", "purple", "orange")


class _Item(NamedTuple):
    facts: list[str]
    problem: Problem


def haystack(
    tokenizer: Any,
    text: str,
    tasks: Sequence[str] = HAYSTACK_TASKS,
    *,
    tokens: int = 16384,
    samples: int = 20,
    seed: int = 0,
    chat: bool = True,
) -> list[Sample]:
    """`samples` questions of each task, all about one haystack made of `text`, never repeated.

    The tasks are "single" (a fact worded like no other), "multikey" (one of many alike),
    "multivalue" and "multiquery" (two facts each), and "majority" (ten, from all over the text).
    """
    tasks, samples = check_tasks(tasks, HAYSTACK_TASKS), check_integer("samples", samples, low=1)
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, got {type(text).__name__}")
    rng, filler = Random(check_integer("seed", seed)), sentences_of(text)
    nouns = iter(rng.sample(vocabulary("noun"), len(vocabulary("noun"))))
    items = {(task, i): _item(task, rng, nouns) for i in range(samples) for task in tasks}
    facts = [fact for item in items.values() for fact in item.facts]
    rng.shuffle(facts)
    depths = sorted(rng.random() for _ in facts)

    def prompt(units: int, question: str = "", answer_start: str = "") -> list[int]:
        planted = " ".join(plant(filler[:units], facts, depths))
        opening = "Read this text and note the facts in it, as a question follows."
        return encode(tokenizer, f"{opening}\n\n{planted}\n\n{question}", answer_start, chat)

    room = check_integer("tokens", tokens, low=1) - _ROOM
    if (whole := len(prompt(len(filler)))) <= room:
        raise ValueError(f"the text fills {whole:,} of {tokens:,} tokens: give a longer one")
    if (least := len(prompt(0)) + _ROOM) > tokens:
        raise ValueError(
            f"tokens is too few: the {len(facts)} facts alone need {least:,}. Give more tokens, or "
            "fewer samples or tasks"
        )
    units = fill(prompt, room, f"{len(facts)} facts")
    prompts = {key: prompt(units, *item.problem[:2]) for key, item in items.items()}
    columns = zip(prompt(units, "?"), *prompts.values(), strict=False)
    shared = next(i for i, column in enumerate(columns) if len(set(column)) > 1)
    return [
        Sample(
            *key,
            prompts[key],
            references=(references := item.problem.references),
            metric="first_word" if key[0] == "majority" else "all_found",
            max_new_tokens=len(tokenizer.tokenize(" and ".join(["", *references]))) + 3,
            shared=shared,
        )
        for key, item in items.items()
    ]


def _item(task: str, rng: Random, nouns: Iterator[str]) -> _Item:
    (a, b), (x, y) = islice(nouns, 2), (draw(rng, "number") for _ in range(2))
    if task == "single":
        subject = f"the {a} of the old {b}"
        facts, asked, answers = [f"The number on {subject} is {x}."], f"number on {subject}", [x]
    elif task == "multikey":
        facts, asked, answers = [_secret(f"{a}-{b}", x)], f"secret number for {a}-{b}", [x]
    elif task == "multivalue":
        facts, answers = [_secret(f"{a}-{b}", value) for value in (x, y)], [x, y]
        asked = f"two secret numbers for {a}-{b}"
    elif task == "multiquery":
        keys, answers = [f"{a}-{next(nouns)}", f"{b}-{next(nouns)}"], [x, y]
        facts, asked = list(map(_secret, keys, answers)), f"secret numbers for {' and '.join(keys)}"
    else:
        winner, *others = rng.sample(_COLOURS, 3)
        votes = [winner] * _VOTES["winner"] + others * _VOTES["each other"]
        facts, answers = [f"A voter on the {a} chose {colour}." for colour in votes], [winner]
        asked = f"colour that most voters on the {a} chose"
    verb = "are" if len(answers) > 1 else "is"
    return _Item(facts, Problem(f"What {verb} the {asked}?", f"The {asked} {verb}", answers))


def _secret(key: str, value: str) -> str:
    return f"A secret number for {key} is {value}."

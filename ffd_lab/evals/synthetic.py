"""Synthetic tasks: RULER, a grid of needles, and a haystack that many questions share.

RULER's 13 tasks (Hsieh et al., 2024) have its structure and sizes, in this project's own words.
"""

import string
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import cycle, islice, product
from math import pi
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TypeAlias

from wonderwords import RandomWord

from ffd_lab._checks import check_integer, check_integers, check_number, warn
from ffd_lab._files import PathLike, read_json_lines
from ffd_lab.evals import datasets
from ffd_lab.evals.datasets import Corpus
from ffd_lab.evals.filler import Filler, fill, misplaced, plant, prose, too_short
from ffd_lab.evals.samples import Sample, check_tasks
from ffd_lab.hf.text import has_template, plain_ids, question_ids, template_marks, text_ids


class _Problem(NamedTuple):
    question: str
    answer_start: str
    references: list[str]
    around: Sequence[str] = ()  # the filler before and after a needle whose depth is stated


# Draws a problem with so many units of filler. A seed gives the same answer for any amount.
_Draw: TypeAlias = Callable[[Random, int], _Problem]


class _Needles(NamedTuple):
    """The settings of a needle-in-a-haystack task."""

    haystack: str  # "noise", "essay" or "needles"
    key: str = "words"  # or "uuid"
    value: str = "number"  # or "uuid"
    keys: int = 1
    values: int = 1  # for each key
    asked: int = 1  # of the keys


_NEEDLES = {
    "niah_single_1": _Needles("noise"),
    "niah_single_2": _Needles("essay"),
    "niah_single_3": _Needles("essay", value="uuid"),
    "niah_multikey_1": _Needles("essay", keys=4),
    "niah_multikey_2": _Needles("needles"),
    "niah_multikey_3": _Needles("needles", key="uuid", value="uuid"),
    "niah_multivalue": _Needles("essay", values=4),
    "niah_multiquery": _Needles("essay", keys=4, asked=4),
}
_ANSWER_TOKENS = dict.fromkeys(_NEEDLES, 128) | {
    "vt": 30,
    "cwe": 120,
    "fwe": 50,
    "qa_1": 32,
    "qa_2": 32,
}
RULER_TASKS = tuple(_ANSWER_TOKENS)
_NOISE = "The tide comes in. The tide goes out. The wind is cold. The day is long. On we row."

HAYSTACK_TASKS = ("single", "multikey", "multivalue", "multiquery", "majority")
_QUESTION_TOKENS = 96  # at least, for a haystack's question and its answer
_VOTES = {"winner": 6, "each other": 2}
_COLOURS = ("red", "green", "blue", "yellow", "black", "white", "purple", "orange")


def ruler(
    tokenizer: Any,
    tasks: Sequence[str] = RULER_TASKS[:11],
    *,
    tokens: int = 4096,
    samples: int = 10,
    seed: int = 0,
    chat: bool = True,
    essays: PathLike | None = None,
    squad: PathLike = "hub",
    hotpotqa: PathLike = "hub",
) -> list[Sample]:
    """Samples whose prompt and answer fill `tokens`. The default tasks need no download.

    `essays`, and `squad` and `hotpotqa` for qa_1 and qa_2, are files or "hub".

    Their structure, answer lengths and scoring are RULER's, and their words and draws are ours. The
    answer's start is given, and any reasoning is turned off. The default essay is the bundled
    newsletter, repeated.
    """
    tasks = check_tasks(tasks, RULER_TASKS)
    samples = check_integer("samples", samples, low=1)
    check_integer("tokens", tokens, low=1)
    essay = Filler(tokenizer, datasets.essays(essays))
    corpora: dict[str, Corpus] = {}
    for task, read, source in (
        ("qa_1", datasets.squad, squad),
        ("qa_2", datasets.hotpotqa, hotpotqa),
    ):
        if task not in tasks:
            continue
        corpora[task] = read(source)
        if len(corpora[task].questions) < samples:
            raise ValueError(f"{source} has fewer than samples={samples} questions with answers")

    def draws(task: str, index: int) -> Iterable[_Draw]:
        if task in _NEEDLES:
            cuts = essay if _NEEDLES[task].haystack == "essay" else [[_NOISE]]
            return (partial(_needles, kind=_NEEDLES[task], pieces=pieces) for pieces in cuts)
        if task in corpora:
            return [partial(_question_answering, corpus=corpora[task], index=index)]
        if task == "cwe":
            return [partial(_common_words, short=tokens < 4096)]
        return [_variable_tracking if task == "vt" else _frequent_words]

    # A sample of each task in turn, so that a run that is cut short has covered them evenly.
    make = partial(_sample, tokenizer, tokens=tokens, seed=seed, chat=chat)
    return [
        make(task, index, draws(task, index), answer_tokens=_ANSWER_TOKENS[task])
        for index, task in product(range(samples), tasks)
    ]


def needle_grid(
    tokenizer: Any,
    *,
    tokens: Sequence[int] = (1024, 2048, 4096),
    depths: Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
    samples: int = 1,
    seed: int = 0,
    chat: bool = True,
    essays: PathLike | None = None,
) -> list[Sample]:
    """One needle in an essay, for each length and depth. Rows gain `length` and `depth`."""
    essay = Filler(tokenizer, datasets.essays(essays))
    found = []
    depths = [check_number("depth", depth, 0, 1) for depth in depths]
    repeats = range(check_integer("samples", samples, low=1))
    for index, length, depth in product(repeats, check_integers("tokens", tokens, low=1), depths):
        draws = (partial(_needles, kind=_Needles("essay"), pieces=x, depth=depth) for x in essay)
        task = f"needle {length} {depth:g}"
        sample = _sample(tokenizer, task, index, draws, length, seed, chat, 24, depth)
        sample.columns.update(length=length, depth=depth)
        found.append(sample)
    return found


def ruler_files(
    tokenizer: Any,
    folder: PathLike,
    tasks: Sequence[str] | None = None,
    *,
    samples: int | None = None,
    chat: bool = False,
) -> list[Sample]:
    """Read TASK/validation.jsonl or TASK.jsonl under `folder`.

    With `chat`, a prompt is put in the model's chat template, unless RULER has done that already.
    """
    limit = None if samples is None else check_integer("samples", samples, low=1)
    paths = {}
    for task in RULER_TASKS if tasks is None else check_tasks(tasks, RULER_TASKS):
        places = [Path(folder, task, "validation.jsonl"), Path(folder, f"{task}.jsonl")]
        if existing := [path for path in places if path.is_file()]:
            paths[task] = existing[0]
        elif tasks is not None:
            raise ValueError(f"there is neither {places[0]} nor {places[1]}")
    found = []
    for task, path in paths.items():
        for index, (place, record) in enumerate(islice(read_json_lines(path), limit)):
            text = datasets.field(place, record, "input", str)
            start = datasets.field(place, {"answer_prefix": ""} | record, "answer_prefix", str)
            if chat and _lacks_template(tokenizer, text):
                ids = question_ids(tokenizer, text, start.lstrip(), chat)
            else:
                ids = text_ids(tokenizer, text + start)
            references = datasets.field(place, record, "outputs", list)
            found.append(_question(task, index, ids, references, _ANSWER_TOKENS[task]))
    if not found:
        raise ValueError(f"{folder} holds no RULER samples, such as niah_single_1/validation.jsonl")
    return found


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

    Of `tokens`, 96 or more are kept for a question and its answer. The text fills the rest.

    All facts are planted at once, so other tasks or more samples need a prefill and a results file
    of their own. An interval over the questions says nothing of how another text would do.
    """
    tasks = check_tasks(tasks, HAYSTACK_TASKS)
    samples = check_integer("samples", samples, low=1)
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, got {type(text).__name__}")
    rng = Random(check_integer("seed", seed))
    nouns = iter(rng.sample(_vocabulary("noun"), len(_vocabulary("noun"))))
    facts = []
    problems = {}
    for index, task in product(range(samples), tasks):
        planted, problems[task, index] = _haystack_problem(task, rng, nouns)
        facts += planted
    rng.shuffle(facts)
    depths = sorted(rng.random() for _ in facts)

    def prompt(pieces: list[str], units: int, question: str = "", start: str = "") -> list[int]:
        planted = prose(pieces[:units], facts, depths)
        opening = "Read this text and note the facts in it, as a question follows."
        return question_ids(tokenizer, f"{opening}\n\n{planted}\n\n{question}", start, chat)

    def answer_tokens(problem: _Problem) -> int:
        return len(plain_ids(tokenizer, " and ".join(["", *problem.references]))) + 3

    longest = max(
        len(plain_ids(tokenizer, f"{x.question}\n\n{x.answer_start}")) + answer_tokens(x)
        for x in problems.values()
    )
    reserved = max(longest, _QUESTION_TOKENS)
    room = check_integer("tokens", tokens, low=1) - reserved
    if (whole := len(prompt([text], 1))) <= room:
        raise ValueError(f"the text fills {whole:,} of {tokens:,} tokens: give a longer one")
    if (least := len(prompt([], 0)) + reserved) > tokens:
        raise ValueError(
            f"tokens is too few: the {len(facts)} facts alone need {least:,}. Give more tokens, or "
            "fewer samples or tasks"
        )
    for pieces in Filler(tokenizer, text):
        units = fill(partial(prompt, pieces), room, f"{len(facts)} facts")
        if not (fault := too_short(prompt(pieces, units), room)):
            break
    else:
        warn(f"the haystack {fault}")
    ask = partial(prompt, pieces, units)
    prompts = {key: ask(x.question, x.answer_start) for key, x in problems.items()}
    columns = zip(ask("?"), *prompts.values(), strict=False)
    shared = next(i for i, column in enumerate(columns) if len(set(column)) > 1)
    return [
        Sample(
            task,
            index,
            prompts[task, index],
            references=problem.references,
            metric="first_word" if task == "majority" else "all_found",
            max_new_tokens=answer_tokens(problem),
            shared=shared,
        )
        for (task, index), problem in problems.items()
    ]


def _lacks_template(tokenizer: Any, text: str) -> bool:
    """Whether the model has a template, and the text has none of its special tokens."""
    return has_template(tokenizer) and not any(x in text for x in template_marks(tokenizer))


def _sample(
    tokenizer: Any,
    task: str,
    index: int,
    draws: Iterable[_Draw],
    tokens: int,
    seed: int,
    chat: bool,
    answer_tokens: int,
    depth: float = 0,
) -> Sample:
    """`draws` have ever finer filler. The first that gives the length and the depth is taken."""
    name = f"{check_integer('seed', seed)} {task} {index}"
    room = tokens - answer_tokens

    def prompt(draw: _Draw, units: int) -> list[int]:
        problem = draw(Random(name), units)
        return question_ids(tokenizer, problem.question, problem.answer_start, chat)

    for draw in draws:
        units = fill(partial(prompt, draw), room, task)
        ids = prompt(draw, units)
        problem = draw(Random(name), units)
        if not (fault := too_short(ids, room) or misplaced(tokenizer, problem.around, depth)):
            break
    else:
        warn(f"a sample of {task} {fault}")
    return _question(task, index, ids, problem.references, answer_tokens)


def _question(
    task: str, index: int, ids: list[int], references: list[str], answer_tokens: int
) -> Sample:
    metric = "any_found" if task.startswith("qa") else "all_found"
    return Sample(
        task, index, ids, references=references, metric=metric, max_new_tokens=answer_tokens
    )


def _needles(
    rng: Random, units: int, *, kind: _Needles, pieces: Sequence[str], depth: float | None = None
) -> _Problem:
    noun = "number" if kind.value == "number" else "code"
    facts: dict[str, list[str]] = {}
    while len(facts) < kind.keys:
        facts[_draw(rng, kind.key)] = [_draw(rng, kind.value) for _ in range(kind.values)]
    asked = rng.sample(list(facts), kind.asked)

    planted = [_secret(key, value, noun) for key, values in facts.items() for value in values]
    rng.shuffle(planted)
    depths = sorted(rng.random() if depth is None else depth for _ in planted)
    if kind.haystack == "needles":
        keys = [key for _ in range(units) if (key := _draw(rng, kind.key)) not in facts]
        filler = [_secret(key, _draw(rng, kind.value), noun) for key in keys]
    else:
        filler = list(islice(cycle(pieces), units))
    if kind.haystack == "essay":
        text = prose(filler, planted, depths)
    else:
        text = "\n".join(plant(filler, planted, depths))
    references = [value for key in asked for value in facts[key]]
    if len(references) > 1:
        subject = f"secret {noun}s for {', '.join(asked)}"
        question = f"what are all the {subject}?"
        answer_start = f"The {subject} are"
    else:
        subject = f"secret {noun} for {asked[0]}"
        question = f"what is the {subject}?"
        answer_start = f"The {subject} is"
    opening = f"Read this text and note the secret {noun}s in it, as a question follows."
    around = () if depth is None else text.split(planted[0], 1)
    whole = f"{opening}\n{text}\nAccording to the text, {question}"
    return _Problem(whole, answer_start, references, around)


def _variable_tracking(rng: Random, units: int) -> _Problem:
    """A value passes through a chain of 4 assignments. A short solved problem comes first."""

    def chain(units: int) -> _Problem:
        names = ["".join(rng.choices(string.ascii_uppercase, k=5)) for _ in range(5)]
        value = str(rng.randrange(10_000, 100_000))
        sources = [value, *(f"VAR {name}" for name in names)]
        steps = [f"VAR {name} = {source}" for name, source in zip(names, sources, strict=False)]
        text = "\n".join(plant([_NOISE] * units, steps, sorted(rng.random() for _ in steps)))
        return _Problem(
            f"Follow the assignments in this text.\n{text}\nWhich variables hold {value}?",
            f"The 5 variables that hold {value} are:",
            names,
        )

    return _after_example(chain(5), chain(units), " ".join)


def _common_words(rng: Random, units: int, *, short: bool) -> _Problem:
    """10 words come 30 times each and the rest 3 times, or 6 times and once in a short text."""
    shuffled = rng.sample(_vocabulary(), len(_vocabulary()))

    def numbered(items: Sequence[str]) -> str:
        return " ".join(f"{i}. {word}" for i, word in enumerate(items, start=1))

    def listing(chosen: list[str], often: int, seldom: int) -> _Problem:
        items = chosen[:10] * often + chosen[10:] * seldom
        rng.shuffle(items)
        return _Problem(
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


def _frequent_words(rng: Random, units: int) -> _Problem:
    """Made-up words with Zipf frequencies of exponent 2. The most frequent is noise: "..."."""
    total = units + 50
    ranks = range(1, int(total**0.5) + 1)
    words = ["...", *("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in ranks[1:])]
    counts = [int(total * 6 / (pi * rank) ** 2) for rank in ranks]
    items = [word for word, count in zip(words, counts, strict=True) for _ in range(count)]
    rng.shuffle(items)
    return _Problem(
        f"Count the made-up words in this text.\n{' '.join(items)}\n"
        "Leaving out the dots, which three words occur most often?",
        "The three most frequent words are:",
        words[1:4],
    )


def _question_answering(rng: Random, units: int, *, corpus: Corpus, index: int) -> _Problem:
    """The question's own documents, among those on its subject and then any others."""
    question = corpus.questions[index]
    known = question.documents
    near = [i for i in question.related if i not in known]
    far = sorted(set(range(len(corpus.documents))) - {*known, *near})
    others = rng.sample(near, len(near)) + rng.sample(far, len(far))
    chosen = [*known, *islice(cycle(others or known), units)]
    rng.shuffle(chosen)
    text = "\n\n".join(
        f"Document {n}:\n{corpus.documents[i]}" for n, i in enumerate(chosen, start=1)
    )
    return _Problem(
        f"Use these documents for the question below.\n\n{text}\n\n"
        f"Reply with the answer alone.\nQuestion: {question.text}",
        "Answer:",
        question.answers,
    )


def _haystack_problem(task: str, rng: Random, nouns: Iterator[str]) -> tuple[list[str], _Problem]:
    """The facts to plant, and the question about them."""
    a, b = islice(nouns, 2)
    x, y = (_draw(rng, "number") for _ in range(2))
    if task == "single":
        subject = f"the {a} of the old {b}"
        facts = [f"The number on {subject} is {x}."]
        asked = f"number on {subject}"
        answers = [x]
    elif task == "multikey":
        facts = [_secret(f"{a}-{b}", x)]
        asked = f"secret number for {a}-{b}"
        answers = [x]
    elif task == "multivalue":
        facts = [_secret(f"{a}-{b}", x), _secret(f"{a}-{b}", y)]
        asked = f"two secret numbers for {a}-{b}"
        answers = [x, y]
    elif task == "multiquery":
        keys = [f"{a}-{next(nouns)}", f"{b}-{next(nouns)}"]
        facts = [_secret(keys[0], x), _secret(keys[1], y)]
        asked = f"secret numbers for {' and '.join(keys)}"
        answers = [x, y]
    else:
        winner, *others = rng.sample(_COLOURS, 3)
        votes = [winner] * _VOTES["winner"] + others * _VOTES["each other"]
        facts = [f"A voter on the {a} chose {colour}." for colour in votes]
        asked = f"colour that most voters on the {a} chose"
        answers = [winner]
    verb = "are" if len(answers) > 1 else "is"
    return facts, _Problem(f"What {verb} the {asked}?", f"The {asked} {verb}", answers)


def _secret(key: str, value: str, noun: str = "number") -> str:
    return f"A secret {noun} for {key} is {value}."


def _after_example(
    example: _Problem, problem: _Problem, join: Callable[[Sequence[str]], str]
) -> _Problem:
    solved = f"{example.question}\n{example.answer_start} {join(example.references)}"
    return problem._replace(question=f"{solved}\n\n{problem.question}")


def _draw(rng: Random, kind: str) -> str:
    if kind == "words":
        return f"{rng.choice(_vocabulary('adjective'))}-{rng.choice(_vocabulary('noun'))}"
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


@cache
def _vocabulary(*categories: str) -> list[str]:
    listed = RandomWord(enhanced_prefixes=False).filter(include_categories=list(categories) or None)
    return sorted({word for word in listed if word.isascii() and word.isalpha() and word.islower()})

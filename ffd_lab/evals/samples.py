"""A sample: one prompt, and how what follows it is scored, as RULER and LongBench define that."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import fmean
from typing import Any

import regex
from rouge import Rouge

from ffd_lab._checks import check_choice, check_integer, check_number
from ffd_lab.hf.text import Text, answer_starts, check_text, question_ids, text_ids
from ffd_lab.traces.search import UNSPACED

FREE = "free"


@dataclass(frozen=True)
class Sample:
    """A text to follow (`continuation`), a question to answer (`references`), or a free answer.

    Attributes:
        metric: For a question, a name in `METRICS`, or "class". For a free answer, "free".
        columns: More columns for its rows in the table, such as a needle's depth.
        shared: How many of the prompt's first tokens other samples have too, such as a haystack.
    """

    task: str
    index: int
    prompt: Sequence[int] = field(repr=False)
    continuation: Sequence[int] = field(default=(), repr=False)
    references: Sequence[str] = ()
    metric: str = "all_found"
    max_new_tokens: int = 0
    first_line_only: bool = False
    classes: Sequence[str] = ()
    columns: dict[str, Any] = field(default_factory=dict)
    shared: int = 0


def fidelity(
    tokenizer: Any, text: Text, *, tokens: int = 6144, steps: int = 256, name: str = "text"
) -> list[Sample]:
    """Follow a text for `steps` decode steps after `tokens` of it. Each text needs its `name`."""
    needed = check_integer("tokens", tokens, low=2) + check_integer("steps", steps, low=1)
    ids = text_ids(tokenizer, text)
    if len(ids) < needed:
        raise ValueError(
            f"{name} has {len(ids):,} tokens, and tokens + steps is {needed:,}: lower tokens "
            "(--tokens), or give a longer text"
        )
    return [Sample(name, 0, ids[:tokens], continuation=ids[tokens:needed])]


def conversation(tokenizer: Any, turns: Text, *, name: str = "conversation") -> list[Sample]:
    """Follow a conversation from its first answer on. `turns` are as a chat template takes them.

    Later questions are decode steps too, so nothing after the prompt is ever read densely. The
    column `answers_at` has the step at which each answer begins.
    """
    if isinstance(turns := check_text(name, turns), str):
        raise ValueError('a conversation is a list of {"role": ..., "content": ...}')
    ids = text_ids(tokenizer, turns, name)
    if not (starts := answer_starts(tokenizer, turns)):
        raise ValueError(f'{name} has no turn with the role "assistant"')
    first = starts[0]
    columns = {"answers_at": " ".join(str(start - first) for start in starts)}
    return [Sample(name, 0, ids[:first], continuation=ids[first:], columns=columns)]


def free_answers(
    tokenizer: Any,
    prompt: Text,
    *,
    steps: int = 2048,
    samples: int = 1,
    temperature: float = 1.0,
    seed: int = 0,
    chat: bool = True,
    name: str = "free answer",
) -> list[Sample]:
    """Each setting writes `steps` tokens of its own after a prompt, and may not end sooner.

    The dense model then reads that answer. `kl` compares the two models along it, and `perplexity`
    is the dense model's. All settings draw the same random numbers. At a `temperature` of 0 most
    models fall into a loop, in which the KL is flatteringly low.
    """
    ids = question_ids(tokenizer, prompt, "", chat)
    options: Any = {"metric": FREE, "max_new_tokens": check_integer("steps", steps, low=1)}
    columns = {"temperature": check_number("temperature", temperature, 0, 100)}
    first = check_integer("seed", seed, low=0)
    shared = len(ids) - 1 if check_integer("samples", samples, low=1) > 1 else 0
    return [
        Sample(name, i, ids, columns=columns | {"answer_seed": first + i}, shared=shared, **options)
        for i in range(samples)
    ]


def check_tasks(tasks: Any, known: Sequence[str]) -> list[str]:
    names = [tasks] if isinstance(tasks, str) else tasks
    if not isinstance(names, Sequence) or not names:
        raise ValueError(f"tasks must be a list of names, got {tasks!r}")
    return list(dict.fromkeys(check_choice("task", name, list(known)) for name in names))


def length_with_answer(sample: Sample) -> int:
    """The most tokens that its prompt and what follows can have."""
    return len(sample.prompt) + max(len(sample.continuation), sample.max_new_tokens)


def score(sample: Sample, prediction: str) -> float:
    """An answer's score from 0 to 1: the best over references, or for "all_found" their mean."""
    if sample.first_line_only:
        prediction = prediction.lstrip("\n").partition("\n")[0]
    if sample.metric == "class":
        return max(_class_match(prediction, answer, sample.classes) for answer in sample.references)
    scores = [METRICS[sample.metric](prediction, answer) for answer in sample.references]
    return fmean(scores) if sample.metric == "all_found" else max(scores)


def is_settled(sample: Sample, text: str) -> bool:
    """Whether more tokens could no longer change the score."""
    if sample.first_line_only:
        return "\n" in text.lstrip("\n")
    if sample.metric == "first_word":
        return len(text.split()) > 1 or text.endswith(".")
    return sample.metric.endswith("_found") and score(sample, text) == 1


def _found(prediction: str, answer: str) -> float:
    return float(answer.lower() in prediction.lower())


def _first_word(prediction: str, answer: str) -> float:
    return float(_words(regex.sub(r"[^\P{P}\p{ASCII}]", " ", prediction))[:1] == _words(answer))


def _token_f1(prediction: str, answer: str) -> float:
    """F1 on words, ignoring case, punctuation and articles."""
    ours, theirs = (Counter(_words(text)) for text in _spaced(prediction, answer))
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def _rouge_l(prediction: str, answer: str) -> float:
    try:
        return Rouge(["rouge-l"]).get_scores(*_spaced(prediction, answer))[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # no words, or an endless sentence: LongBench gives 0
        return 0.0


def _number_match(prediction: str, answer: str) -> float:
    """The share of the prediction's numbers that are the answer's."""
    wanted = re.findall(r"\d+", answer)[:1]
    given = re.findall(r"\d+", prediction)
    return fmean(number in wanted for number in given) if given else 0.0


def _edit_similarity(prediction: str, answer: str) -> float:
    """The likeness of the first line that is no comment or code fence, in whole percent."""
    lines = (line for line in prediction.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    # LongBench's fuzzywuzzy uses difflib, unless python-Levenshtein has been installed as well.
    return round(100 * SequenceMatcher(None, next(lines, ""), answer).ratio()) / 100


def _class_match(prediction: str, answer: str, classes: Sequence[str]) -> float:
    """One over the number of classes named, if the answer is one. Parts of it do not count."""
    named = [
        name for name in classes if name in prediction and (name == answer or name not in answer)
    ]
    return 1 / len(named) if answer in named else 0.0


def _spaced(prediction: str, answer: str) -> list[str]:
    """Both texts. If the answer's script has no spaces, each of its letters counts as a word."""
    if not regex.search(UNSPACED, answer):
        return [prediction, answer]
    bare = (regex.sub(r"\p{P}", " ", text) for text in (prediction, answer))
    return [" ".join(regex.sub(rf"(?={UNSPACED})\X", r" \g<0> ", x).split()) for x in bare]


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:the|an?)\b", " ", bare).split()


METRICS: dict[str, Callable[[str, str], float]] = {
    "all_found": _found,
    "any_found": _found,
    "first_word": _first_word,
    "f1": _token_f1,
    "rouge_l": _rouge_l,
    "number": _number_match,
    "edit": _edit_similarity,
}

"""One prompt and how to score what follows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ffd_lab._checks import check_choice, check_integer
from ffd_lab.hf.text import chat_ids


@dataclass(frozen=True)
class Sample:
    """Either a text to follow (`continuation`), or a question to answer (`references`).

    Attributes:
        metric: For a question, a name in `metrics.METRICS`.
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
    tokenizer: Any, text: str, *, tokens: int = 6144, steps: int = 256, name: str = "text"
) -> list[Sample]:
    """Follow a text for `steps` decode steps after `tokens` of it."""
    needed = check_integer("tokens", tokens, low=2) + check_integer("steps", steps, low=1)
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, got {type(text).__name__}")
    ids = tokenizer(text, verbose=False)["input_ids"]
    if len(ids) < needed:
        raise ValueError(f"{name} has {len(ids):,} tokens, and tokens + steps is {needed:,}")
    return [Sample(name, 0, ids[:tokens], continuation=ids[tokens:needed])]


def encode(tokenizer: Any, question: str, answer_start: str, chat: bool) -> list[int]:
    """A prompt's ids. With `chat` and a chat template, the assistant's turn begins the answer."""
    if not (chat and getattr(tokenizer, "chat_template", None)):
        joint = "\n" if answer_start and not answer_start[0].isspace() else ""
        return tokenizer(question + joint + answer_start, verbose=False)["input_ids"]
    return chat_ids(tokenizer, question, answer_start, direct=True)


def fill(prompt: Callable[[int], list[int]], room: int, what: str) -> int:
    """The most units of filler with which the prompt stays within `room` tokens."""
    if (least := len(prompt(0))) > room:
        raise ValueError(f"tokens is {least - room:,} too few for {what} and its answer")
    low, high = 0, None  # `low` units of filler fit, and `high` do not
    while high is None or high - low > max(1, low // 500):
        units = 2 * low + 1 if high is None else (low + high) // 2
        if len(prompt(units)) <= room:
            low = units
        else:
            high = units
    return low


def check_tasks(tasks: Any, known: Sequence[str]) -> list[str]:
    names = [tasks] if isinstance(tasks, str) else tasks
    if not isinstance(names, Sequence) or not names:
        raise ValueError(f"tasks must be a list of names, got {tasks!r}")
    return list(dict.fromkeys(check_choice("task", name, list(known)) for name in names))

"""From a text or a conversation to token ids.

Start tokens and chat templates are dealt with here, for every way into a model.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ffd_lab._checks import check_integers, warn
from ffd_lab.hf.characters import whole_characters

Turn: TypeAlias = Mapping[str, Any]  # as a chat template takes it: {"role": ..., "content": ...}
Text: TypeAlias = str | Sequence[Turn]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_NO_REASONING = {"enable_thinking": False, "thinking": False}
_CLOSINGS = {
    "<think>": "</think>\n\n",
    "<thought>": "</thought>\n\n",
    "<|start|>assistant": "<|channel|>final<|message|>",
}
# Some templates print the date. A fixed one gives the same prompts, and results, on any day.
_DATE = {"Y": "2026", "y": "26", "m": "01", "B": "January", "b": "Jan", "d": "01", "-d": "1"}
_DATE |= {"A": "Thursday", "a": "Thu", "H": "00", "M": "00", "S": "00"}


def token_ids(
    model: Any, text: Any, tokenizer: Any, most: int | None = None, chat: bool = False
) -> list[int]:
    """At most `most` ids that the model knows, of a string, a conversation or token ids.

    With `chat`, a string is a user's turn. It is then the string that is cut, and not the template.
    """
    if isinstance(text, str) or is_conversation(text):
        if tokenizer is None:
            raise ValueError("pass the model's tokenizer, or give token ids as the text")
        if not text:
            raise ValueError("text is empty")
        is_chat = _is_chat(tokenizer, text)
        if chat and not is_chat:
            text = _chat_within(tokenizer, text, most)
        else:
            text = text_ids(tokenizer, text)
        if is_chat and most is not None and len(text) > most:
            warn(f"max_tokens cuts off the last {len(text) - most:,} tokens of the conversation")
    elif chat:
        raise ValueError("chat applies to a string, and the text is token ids")
    return check_integers("text", text, 0, model.get_input_embeddings().num_embeddings - 1)[:most]


def text_ids(tokenizer: Any, text: Text, name: str = "text") -> list[int]:
    """The ids of a string or a conversation, with start tokens once and no end token added.

    A conversation goes through the chat template. If the assistant is next, its turn is begun.
    """
    text = check_text(name, text)
    if not isinstance(text, str):
        return plain_ids(tokenizer, _written_out(tokenizer, text))
    start = _start_ids(tokenizer)
    ids = _after(start, plain_ids(tokenizer, text))
    if start and _is_chat(tokenizer, text) and _chat_ids(tokenizer, "")[: len(start)] != start:
        return plain_ids(tokenizer, text)  # the template itself has no start token
    return start + ids


def question_ids(tokenizer: Any, question: Text, answer_start: str, chat: bool) -> list[int]:
    """The ids of a question and the beginning of its answer, which skips any reasoning.

    With `chat` and a chat template, the question is a user's turn.
    """
    if isinstance(question, str) and chat and has_template(tokenizer):
        if not _is_chat(tokenizer, question):
            return _chat_ids(tokenizer, question, answer_start, direct=True)
    elif answer_start and not answer_start[0].isspace():
        answer_start = "\n" + answer_start
    whole = f"{question}{answer_start}" if answer_start else question
    return text_ids(tokenizer, whole, "prompt")


def plain_ids(tokenizer: Any, text: str) -> list[int]:
    """A string's ids, with nothing added."""
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def check_text(name: str, text: Any) -> Text:
    """A string, or a conversation's turns. Those may also lie under the key "messages"."""
    if isinstance(text, str):
        if len(text) < 256 and os.path.isfile(text):
            warn(f"{name} is the name of a file, and the model reads only that name: read it first")
        return text
    turns: Any = text.get("messages") if isinstance(text, Mapping) else text
    if not is_conversation(turns):
        raise ValueError(f"{name} must be a string or a list of turns, got {text!r:.60}")
    return [_checked_turn(f"turn {i} of {name}", turn) for i, turn in enumerate(turns, start=1)]


def is_conversation(text: Any) -> bool:
    is_list = isinstance(text, list | tuple)
    return isinstance(text, Mapping) or (is_list and any(isinstance(x, Mapping) for x in text))


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def template_marks(tokenizer: Any) -> list[str]:
    """The special tokens that the chat template puts around a turn, without the start tokens."""
    ids = _after(_start_ids(tokenizer), _chat_ids(tokenizer, ""))
    special = tokenizer.added_tokens_decoder
    return [str(special[i]) for i in ids if i in special] or ["[INST]"]


def answer_starts(tokenizer: Any, turns: Sequence[Turn]) -> list[int]:
    """Where each of the assistant's turns begins in a conversation's `text_ids`."""
    ids = text_ids(tokenizer, turns)
    starts = []
    for i, turn in enumerate(turns):
        if turn["role"] == "assistant":  # it begins where the ids would differ with another answer
            changed = [*turns[:i], {**turn, "content": "\ue000"}, *turns[i + 1 :]]
            other = text_ids(tokenizer, changed)
            differ = (n for n, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b)
            starts.append(next(differ, len(ids) - 1))
    return starts


def halves(text: Text) -> tuple[Text, Text]:
    """A string cut in the middle, or a conversation before the user's turn nearest to it."""
    if isinstance(text, str):
        return text[: len(text) // 2], text[len(text) // 2 :]
    questions = [i for i, turn in enumerate(text) if turn["role"] == "user"]
    if len(questions) < 2:
        raise ValueError("a conversation with one turn of the user's has no halves: give held_out")
    sizes = [len(turn["content"]) for turn in text]
    middle = min(questions[1:], key=lambda i: abs(sum(sizes[:i]) - sum(sizes[i:])))
    return text[:middle], [*text[: questions[0]], *text[middle:]]


def _checked_turn(name: str, turn: Any) -> Turn:
    """A turn whose content is one string. It may come as a list of parts, or be left to a tool."""
    fields = turn if isinstance(turn, Mapping) else {}
    role = fields.get("role")
    content = fields.get("content")
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(str(part["text"]) for part in content)
    elif content is None and fields.get("tool_calls"):
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(f'{name} must be {{"role": ..., "content": TEXT}}, got {turn!r:.80}')
    if role not in _ROLES:
        warn(f"{name} has the role {role!r}, and templates expect one of {', '.join(_ROLES)}")
    return {**turn, "content": content}


def _start_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    pairs = zip(tokenizer("")["input_ids"], tokenizer("a")["input_ids"], strict=False)
    return [a for a, b in pairs if a == b]


def _after(start: list[int], ids: list[int]) -> list[int]:
    return ids[len(start) :] if ids[: len(start)] == start else ids


def _is_chat(tokenizer: Any, text: Text) -> bool:
    """Whether this is a conversation: as turns, or as the chat template has written it out."""
    if not isinstance(text, str):
        return True
    try:
        marks = tuple(template_marks(tokenizer)) if has_template(tokenizer) else ()
    except ValueError:  # the template takes no plain question
        return False
    return bool(marks) and _without_start(tokenizer, text).startswith(marks)


def _without_start(tokenizer: Any, text: str) -> str:
    return text.removeprefix("".join(tokenizer.convert_ids_to_tokens(_start_ids(tokenizer))))


def _chat_ids(
    tokenizer: Any, question: str, answer_start: str = "", direct: bool = False
) -> list[int]:
    """A question's ids in the chat template. `direct` leads a model past its reasoning."""
    turn = {"role": "user", "content": _without_start(tokenizer, question)}
    text = _written_out(tokenizer, [turn], **(_NO_REASONING if direct else {}))
    for opening, closing in _CLOSINGS.items() if direct else ():  # some templates have no switch
        if text.rstrip().endswith(opening):
            text += closing
    return plain_ids(tokenizer, text + answer_start)


def _chat_within(tokenizer: Any, text: str, most: int | None) -> list[int]:
    ids = _chat_ids(tokenizer, text)
    own = plain_ids(tokenizer, text)
    while most is not None and len(ids) > most:
        if not (own := own[: most - len(ids)]):
            raise ValueError(f"max_tokens={most} leaves no room for the text in the chat template")
        ids = _chat_ids(tokenizer, whole_characters(tokenizer, own))
    return ids


def _written_out(tokenizer: Any, turns: Sequence[Turn], **options: Any) -> str:
    if not has_template(tokenizer):
        raise ValueError("this model's tokenizer has no chat template")
    if "strftime_now" in (template := tokenizer.get_chat_template()):
        options |= {"chat_template": _fixed_clock() + template}
    options |= {"add_generation_prompt": turns[-1]["role"] != "assistant"}
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False, **options)
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the model's chat template refuses these turns: {error}") from error


def _fixed_clock() -> str:
    """A Jinja macro that takes the place of transformers' `strftime_now`."""
    filters = "".join(f" | replace('%{code}', '{value}')" for code, value in _DATE.items())
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}"

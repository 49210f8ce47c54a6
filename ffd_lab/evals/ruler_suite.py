"""RULER's 13 tasks as samples: generated here, or read from files that RULER wrote."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, product
from pathlib import Path
from random import Random
from typing import Any

from ffd_lab._checks import check_integer, check_integers, check_number
from ffd_lab._files import PathLike, read_json_lines
from ffd_lab.evals import ruler_tasks, sources
from ffd_lab.evals.ruler_tasks import Needles, Problem
from ffd_lab.evals.samples import Sample, check_tasks, encode, fill
from ffd_lab.hf.text import chat_ids

_NEEDLES = {
    "niah_single_1": Needles("noise"),
    "niah_single_2": Needles("essay"),
    "niah_single_3": Needles("essay", value="uuid"),
    "niah_multikey_1": Needles("essay", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", key="uuid", value="uuid"),
    "niah_multivalue": Needles("essay", values=4),
    "niah_multiquery": Needles("essay", keys=4, asked=4),
}
_ANSWER_TOKENS = dict.fromkeys(_NEEDLES, 128) | {
    "vt": 30,
    "cwe": 120,
    "fwe": 50,
    "qa_1": 32,
    "qa_2": 32,
}
RULER_TASKS = tuple(_ANSWER_TOKENS)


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
    """
    tasks, samples = check_tasks(tasks, RULER_TASKS), check_integer("samples", samples, low=1)
    check_integer("tokens", tokens, low=1)
    essay = sources.essay_sentences(essays)
    corpora: dict[str, sources.Corpus] = {}
    for task, read, source in (
        ("qa_1", sources.squad, squad),
        ("qa_2", sources.hotpotqa, hotpotqa),
    ):
        if task in tasks and len(corpora.setdefault(task, read(source)).questions) < samples:
            raise ValueError(f"{source} has fewer than samples={samples} questions with answers")

    def problem(task: str, index: int) -> Callable[[Random, int], Problem]:
        if task in _NEEDLES:
            return partial(ruler_tasks.needles, kind=_NEEDLES[task], essay=essay)
        if task in corpora:
            return partial(ruler_tasks.question_answering, corpus=corpora[task], index=index)
        if task == "cwe":
            return partial(ruler_tasks.common_words, short=tokens < 4096)
        return ruler_tasks.variable_tracking if task == "vt" else ruler_tasks.frequent_words

    # A sample of each task in turn, so that a run that is cut short has covered them evenly.
    return [
        _sample(
            tokenizer, task, index, problem(task, index), tokens, seed, chat, _ANSWER_TOKENS[task]
        )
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
    essay, found = sources.essay_sentences(essays), []
    depths = [check_number("depth", depth, 0, 1) for depth in depths]
    repeats = range(check_integer("samples", samples, low=1))
    for index, length, depth in product(repeats, check_integers("tokens", tokens, low=1), depths):
        draw = partial(ruler_tasks.needles, kind=Needles("essay"), essay=essay, depth=depth)
        sample = _sample(
            tokenizer, f"needle {length} {depth:g}", index, draw, length, seed, chat, 24
        )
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
    limit, paths = None if samples is None else check_integer("samples", samples, low=1), {}
    for task in RULER_TASKS if tasks is None else check_tasks(tasks, RULER_TASKS):
        places = [Path(folder, task, "validation.jsonl"), Path(folder, f"{task}.jsonl")]
        if existing := [path for path in places if path.is_file()]:
            paths[task] = existing[0]
        elif tasks is not None:
            raise ValueError(f"there is neither {places[0]} nor {places[1]}")
    found = []
    for task, path in paths.items():
        for index, (place, record) in enumerate(islice(read_json_lines(path), limit)):
            text = sources.field(place, record, "input", str)
            start = sources.field(place, {"answer_prefix": ""} | record, "answer_prefix", str)
            if chat and _lacks_template(tokenizer, text):
                ids = encode(tokenizer, text, start.lstrip(), chat)
            else:
                has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
                options = {"add_special_tokens": not has_start, "verbose": False}
                ids = tokenizer(text + start, **options)["input_ids"]
            references = sources.field(place, record, "outputs", list)
            found.append(_question(task, index, ids, references, _ANSWER_TOKENS[task]))
    if not found:
        raise ValueError(f"{folder} holds no RULER samples, such as niah_single_1/validation.jsonl")
    return found


def _lacks_template(tokenizer: Any, text: str) -> bool:
    """Whether the model has a template, and the text has none of its special tokens."""
    if not getattr(tokenizer, "chat_template", None):
        return False
    special = tokenizer.added_tokens_decoder
    marks = [str(special[i]) for i in chat_ids(tokenizer, "") if i in special]
    return not any(mark in text for mark in marks or ["[INST]"])


def _sample(
    tokenizer: Any,
    task: str,
    index: int,
    draw: Callable[[Random, int], Problem],
    tokens: int,
    seed: int,
    chat: bool,
    answer_tokens: int,
) -> Sample:
    name = f"{check_integer('seed', seed)} {task} {index}"

    def prompt(units: int) -> list[int]:
        question, answer_start, _ = draw(Random(name), units)
        return encode(tokenizer, question, answer_start, chat)

    ids = prompt(fill(prompt, tokens - answer_tokens, task))
    return _question(task, index, ids, draw(Random(name), 0).references, answer_tokens)


def _question(
    task: str, index: int, ids: list[int], references: list[str], answer_tokens: int
) -> Sample:
    metric = "any_found" if task.startswith("qa") else "all_found"
    return Sample(
        task, index, ids, references=references, metric=metric, max_new_tokens=answer_tokens
    )

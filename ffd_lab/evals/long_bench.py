"""LongBench's English and code tasks (Bai et al., 2023). The prompts are this project's own."""

import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ffd_lab._checks import check_integer
from ffd_lab._files import PathLike, read_json, read_json_lines
from ffd_lab.evals import sources
from ffd_lab.evals.samples import Sample, check_tasks, encode


class _Task(NamedTuple):
    metric: str
    answer_tokens: int
    prompt: str
    chat: bool = True  # few-shot and code tasks go on from the text, with no chat template


_ASK = "{context}\n\nUsing the text above, reply with the answer alone.\nQuestion: {input}\nAnswer:"
_SUMMARY = "{context}\n\nSummarize the text above in about a page.\nSummary:"
_GO_ON = "Continue in the manner of the examples.\n\n{context}\n{input}"
_CODE = "Write the next line of this code.\n{context}{input}"
_TASKS = {
    "narrativeqa": _Task("f1", 128, _ASK),
    "qasper": _Task("f1", 128, _ASK.replace("alone.", 'alone: "unanswerable" if it is not there.')),
    "multifieldqa_en": _Task("f1", 64, _ASK),
    "hotpotqa": _Task("f1", 32, _ASK),
    "2wikimqa": _Task("f1", 32, _ASK),
    "musique": _Task("f1", 32, _ASK),
    "gov_report": _Task("rouge_l", 512, _SUMMARY),
    "qmsum": _Task("rouge_l", 512, "{context}\n\nReply from the meeting above.\n{input}\nReply:"),
    "multi_news": _Task("rouge_l", 512, _SUMMARY),
    "trec": _Task("class", 64, _GO_ON, chat=False),
    "triviaqa": _Task("f1", 32, _GO_ON, chat=False),
    "samsum": _Task("rouge_l", 128, _GO_ON, chat=False),
    "passage_count": _Task(
        "number", 32, "{context}\n\nHow many different paragraphs are above? Reply with a number:"
    ),
    "passage_retrieval_en": _Task(
        "number",
        32,
        "{context}\n\nWhich paragraph does this sum up?\n{input}\nReply with its number:",
    ),
    "lcc": _Task("edit", 64, _CODE, chat=False),
    "repobench-p": _Task("edit", 64, _CODE, chat=False),
}
LONGBENCH_TASKS = tuple(_TASKS)


def longbench(
    tokenizer: Any,
    tasks: Sequence[str] = LONGBENCH_TASKS,
    *,
    tokens: int,
    folder: PathLike = "hub",
    samples: int | None = None,
    prompts: PathLike | None = None,
    chat: bool = True,
) -> list[Sample]:
    """The first `samples` of each task, from a folder of TASK.jsonl or from the hub.

    A prompt loses its middle until it and its answer fit in `tokens`. `prompts` is LongBench's
    dataset2prompt.json, which scores need if they are to be set beside published ones.
    """
    tasks, tokens = check_tasks(tasks, LONGBENCH_TASKS), check_integer("tokens", tokens, low=1)
    limit = None if samples is None else check_integer("samples", samples, low=1)
    templates = (
        {task: _TASKS[task].prompt for task in tasks} if prompts is None else read_json(prompts)
    )
    for task in tasks:
        template = templates.get(task) if isinstance(templates, dict) else None
        if not isinstance(template, str) or "{context}" not in template:
            raise ValueError(f"{prompts} has no prompt with {{context}} for {task}")
    found = []
    with _data(folder, tasks) as data:
        for task in tasks:
            if not (path := data / f"{task}.jsonl").is_file():
                raise ValueError(f"there is no {path.name} in {folder}")
            lines = list(islice(read_json_lines(path), limit))
            if not lines:
                raise ValueError(f"{path} holds no samples")
            for index, (place, record) in enumerate(lines):
                text = _format(templates[task], place, record)
                ids = encode(tokenizer, text, "", chat and _TASKS[task].chat)
                found.append(_sample(task, index, ids, tokens, place, record))
    return found


def _format(template: str, place: str, record: dict[str, Any]) -> str:
    context, question = (sources.field(place, record, name, str) for name in ("context", "input"))
    return context.join(part.replace("{input}", question) for part in template.split("{context}"))


def _sample(
    name: str, index: int, ids: list[int], tokens: int, place: str, record: dict[str, Any]
) -> Sample:
    task = _TASKS[name]
    half = (tokens - task.answer_tokens) // 2
    if half < 64:
        raise ValueError(
            f"tokens must be at least {task.answer_tokens + 128} for {name}, got {tokens}"
        )
    return Sample(
        name,
        index,
        ids if len(ids) <= tokens - task.answer_tokens else ids[:half] + ids[-half:],
        references=sources.field(place, record, "answers", list),
        metric=task.metric,
        max_new_tokens=task.answer_tokens,
        first_line_only=task.prompt == _GO_ON,
        classes=sources.field(place, record, "all_classes", list) if task.metric == "class" else (),
    )


@contextmanager
def _data(folder: PathLike, tasks: list[str]) -> Iterator[Path]:
    if folder != "hub":
        yield Path(folder)
        return
    archive = sources.download("THUDM/LongBench", "data.zip")
    with tempfile.TemporaryDirectory() as unpacked:
        try:
            with zipfile.ZipFile(archive) as opened:
                opened.extractall(unpacked, [f"data/{task}.jsonl" for task in tasks])
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(f"{archive} is not LongBench's archive: {error}") from None
        yield Path(unpacked, "data")

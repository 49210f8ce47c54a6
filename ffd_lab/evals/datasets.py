"""Data sets, from files or from the Hugging Face hub: LongBench, and RULER's essays and questions.

LongBench's tasks are its English and code ones (Bai et al., 2023), with this project's own prompts.
"""

import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from ffd_lab import traces
from ffd_lab._checks import check_integer
from ffd_lab._files import PathLike, read_json, read_json_lines, read_text
from ffd_lab.evals.samples import Sample, check_tasks
from ffd_lab.hf import hub
from ffd_lab.hf.characters import without_middle
from ffd_lab.hf.text import question_ids

_HUB = {
    "essays": ("sgoel9/paul_graham_essays", "pual_graham_essays.csv"),
    "squad": ("rajpurkar/squad_v2", "squad_v2/validation-00000-of-00001.parquet"),
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor/validation-00000-of-00001.parquet"),
}


class _LongBenchTask(NamedTuple):
    metric: str
    answer_tokens: int
    prompt: str
    chat: bool = True  # few-shot and code tasks go on from the text, with no chat template


_ASK = "{context}\n\nUsing the text above, reply with the answer alone.\nQuestion: {input}\nAnswer:"
_SUMMARY = "{context}\n\nSummarize the text above in about a page.\nSummary:"
_GO_ON = "Continue in the manner of the examples.\n\n{context}\n{input}"
_CODE = "Write the next line of this code.\n{context}{input}"
_TASKS = {
    "narrativeqa": _LongBenchTask("f1", 128, _ASK),
    "qasper": _LongBenchTask(
        "f1", 128, _ASK.replace("alone.", 'alone: "unanswerable" if it is not there.')
    ),
    "multifieldqa_en": _LongBenchTask("f1", 64, _ASK),
    "hotpotqa": _LongBenchTask("f1", 32, _ASK),
    "2wikimqa": _LongBenchTask("f1", 32, _ASK),
    "musique": _LongBenchTask("f1", 32, _ASK),
    "gov_report": _LongBenchTask("rouge_l", 512, _SUMMARY),
    "qmsum": _LongBenchTask(
        "rouge_l", 512, "{context}\n\nReply from the meeting above.\n{input}\nReply:"
    ),
    "multi_news": _LongBenchTask("rouge_l", 512, _SUMMARY),
    "trec": _LongBenchTask("class", 64, _GO_ON, chat=False),
    "triviaqa": _LongBenchTask("f1", 32, _GO_ON, chat=False),
    "samsum": _LongBenchTask("rouge_l", 128, _GO_ON, chat=False),
    "passage_count": _LongBenchTask(
        "number", 32, "{context}\n\nHow many different paragraphs are above? Reply with a number:"
    ),
    "passage_retrieval_en": _LongBenchTask(
        "number",
        32,
        "{context}\n\nWhich paragraph does this sum up?\n{input}\nReply with its number:",
    ),
    "lcc": _LongBenchTask("edit", 64, _CODE, chat=False),
    "repobench-p": _LongBenchTask("edit", 64, _CODE, chat=False),
}
LONGBENCH_TASKS = tuple(_TASKS)


class Question(NamedTuple):
    text: str
    answers: list[str]
    documents: list[int]  # that it needs
    related: list[int]  # on the same subject


class Corpus(NamedTuple):
    documents: list[str]
    questions: list[Question]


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

    Metrics and answer lengths are LongBench's, but for these points. The middle is cut after the
    chat template is applied. Edit similarity is difflib's, as in its default install. Every class
    whose name lies within the answer's is discounted. `samsum` forces no first token.
    """
    tasks = check_tasks(tasks, LONGBENCH_TASKS)
    tokens = check_integer("tokens", tokens, low=1)
    limit = None if samples is None else check_integer("samples", samples, low=1)
    own = {task: _TASKS[task].prompt for task in tasks}
    templates = own if prompts is None else read_json(prompts)
    for task in tasks:
        template = templates.get(task) if isinstance(templates, dict) else None
        if not isinstance(template, str) or "{context}" not in template:
            raise ValueError(f"{prompts} has no prompt with {{context}} for {task}")
    found = []
    with _longbench_folder(folder, tasks) as data:
        for task in tasks:
            if not (path := data / f"{task}.jsonl").is_file():
                raise ValueError(f"there is no {path.name} in {folder}")
            lines = list(islice(read_json_lines(path), limit))
            if not lines:
                raise ValueError(f"{path} holds no samples")
            for index, (place, record) in enumerate(lines):
                text = _longbench_prompt(templates[task], place, record)
                ids = question_ids(tokenizer, text, "", chat and _TASKS[task].chat)
                found.append(_longbench_sample(tokenizer, task, index, ids, tokens, place, record))
    return found


def essays(source: PathLike | None) -> str:
    """Read a text file, RULER's JSON of essays, "hub", or by default the bundled newsletter."""
    if source is None:
        lines = read_text(Path(traces.__file__).parent / "data" / "example.txt").split("\n")
        text = " ".join(line for line in lines if "password" not in line)
    elif source == "hub":
        import pandas as pd

        with _expecting("the hub's essays", "a column text"):
            text = " ".join(pd.read_csv(_download(*_HUB["essays"]))["text"].dropna())
    elif Path(source).suffix.lower() == ".json":
        with _expecting(source, 'an object with a string "text"'):
            text = read_json(source)["text"].strip()
    else:
        text = read_text(source, choice=False)
    if not text.strip():
        raise ValueError(f"{source} holds no text")
    return text


def squad(source: PathLike) -> Corpus:
    """Read SQuAD's dev-v2.0.json, or "hub". Questions with no answer are left out."""
    with _expecting(source, "SQuAD's layout"):
        if source == "hub":
            rows = [
                (r["title"], r["context"], r["question"], list(r["answers"]["text"]))
                for r in _hub_rows("squad")
            ]
        else:
            rows = [
                (subject, part["context"], q["question"], [a["text"] for a in q["answers"]])
                for subject, article in enumerate(read_json(source)["data"])
                for part in article["paragraphs"]
                for q in part["qas"]
            ]
    numbers: dict[str, int] = {}
    subjects: dict[Any, list[int]] = {}
    for subject, context, _, _ in rows:
        if context not in numbers:
            subjects.setdefault(subject, []).append(numbers.setdefault(context, len(numbers)))
    questions = [Question(q, a, [numbers[c]], subjects.get(s, [])) for s, c, q, a in rows if a]
    return Corpus(list(numbers), questions)


def hotpotqa(source: PathLike) -> Corpus:
    """Read HotpotQA's hotpot_dev_distractor_v1.json, or "hub"."""
    numbers: dict[str, int] = {}
    questions = []
    with _expecting(source, "HotpotQA's layout"):
        for row in _hub_rows("hotpotqa") if source == "hub" else read_json(source):
            pages = row["context"]
            if isinstance(pages, dict):
                pages = zip(pages["title"], pages["sentences"], strict=True)
            texts = [f"{title}\n{''.join(sentences)}" for title, sentences in pages]
            needed = [numbers.setdefault(text, len(numbers)) for text in texts]
            questions.append(Question(row["question"], [row["answer"]], needed, []))
    return Corpus(list(numbers), questions)


def field(place: str, record: dict[str, Any], name: str, kind: type) -> Any:
    """A field of a line in a data file: a string, or a list of them that is not empty."""
    value = record.get(name)
    if kind is list:
        fine = isinstance(value, list) and all(
            type(x) in (str, int) and str(x).strip() for x in value
        )
        if not (fine and value):
            raise ValueError(
                f"{place}: {name!r} must be a list of texts, none empty, got {value!r:.60}"
            )
        return [str(item) for item in value]
    if not isinstance(value, str):
        raise ValueError(f"{place}: {name!r} must be a string, got {value!r:.60}")
    if half := re.search("[\ud800-\udfff]", value):
        raise ValueError(f"{place}: {name!r} holds half of a character, {half[0]!r}")
    return value


def _longbench_prompt(template: str, place: str, record: dict[str, Any]) -> str:
    context, question = (field(place, record, name, str) for name in ("context", "input"))
    return context.join(part.replace("{input}", question) for part in template.split("{context}"))


def _longbench_sample(
    tokenizer: Any,
    name: str,
    index: int,
    ids: list[int],
    tokens: int,
    place: str,
    record: dict[str, Any],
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
        ids if len(ids) <= tokens - task.answer_tokens else without_middle(tokenizer, ids, half),
        references=field(place, record, "answers", list),
        metric=task.metric,
        max_new_tokens=task.answer_tokens,
        first_line_only=task.prompt == _GO_ON,
        classes=field(place, record, "all_classes", list) if task.metric == "class" else (),
    )


@contextmanager
def _longbench_folder(folder: PathLike, tasks: list[str]) -> Iterator[Path]:
    if folder != "hub":
        yield Path(folder)
        return
    archive = _download("THUDM/LongBench", "data.zip")
    with tempfile.TemporaryDirectory() as unpacked:
        try:
            with zipfile.ZipFile(archive) as opened:
                opened.extractall(unpacked, [f"data/{task}.jsonl" for task in tasks])
        except (zipfile.BadZipFile, KeyError) as error:
            raise ValueError(f"{archive} is not LongBench's archive: {error}") from None
        yield Path(unpacked, "data")


def _download(repository: str, name: str) -> Path:
    what = f"download {name} of the data set {repository}"
    with hub.downloading(what, "Pass a local copy") as where:
        return Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset", **where))


def _hub_rows(name: str) -> list[dict[str, Any]]:
    path = _download(*_HUB[name])
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path).to_pylist()


@contextmanager
def _expecting(source: Any, expected: str) -> Iterator[None]:
    """Turn a failure to find something in a data file into an error that names the file."""
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} does not have {expected} ({error!r})") from None

"""Essays and question sets, from a file or from the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub

from ffd_lab import traces
from ffd_lab._files import PathLike, read_json, read_text

_HUB = {
    "essays": ("sgoel9/paul_graham_essays", "pual_graham_essays.csv"),
    "squad": ("rajpurkar/squad_v2", "squad_v2/validation-00000-of-00001.parquet"),
    "hotpotqa": ("hotpotqa/hotpot_qa", "distractor/validation-00000-of-00001.parquet"),
}


class Question(NamedTuple):
    text: str
    answers: list[str]
    documents: list[int]  # that it needs
    related: list[int]  # on the same subject


class Corpus(NamedTuple):
    documents: list[str]
    questions: list[Question]


def download(repository: str, name: str) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # a failed download comes as any of a dozen types
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot download {name} of the data set {repository}: {cause} Pass a local copy."
        ) from error


def essay_sentences(source: PathLike | None) -> list[str]:
    """From a text file, RULER's JSON of essays, "hub", or by default the bundled newsletter."""
    if source is None:
        lines = read_text(Path(traces.__file__).parent / "data" / "example.txt").split("\n")
        text = " ".join(line for line in lines if "password" not in line)
    elif source == "hub":
        import pandas as pd

        with _layout("the hub's essays", "a column text"):
            text = " ".join(pd.read_csv(download(*_HUB["essays"]))["text"].dropna())
    elif Path(source).suffix.lower() == ".json":
        with _layout(source, 'an object with a string "text"'):
            text = read_json(source)["text"].strip()
    else:
        text = read_text(source, choice=False)
    if not text.strip():
        raise ValueError(f"{source} holds no text")
    return sentences_of(text)


def sentences_of(text: str) -> list[str]:
    """Cut at the ends of sentences, and after 60 words where there is none."""
    return re.findall(r"(?:\S*[^\s.!?] ){0,59}\S+", " ".join(text.split()))


def squad(source: PathLike) -> Corpus:
    """From SQuAD's dev-v2.0.json, or "hub". Questions with no answer are left out."""
    with _layout(source, "SQuAD's layout"):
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
    """From HotpotQA's hotpot_dev_distractor_v1.json, or "hub"."""
    numbers: dict[str, int] = {}
    questions = []
    with _layout(source, "HotpotQA's layout"):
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


def _hub_rows(name: str) -> list[dict[str, Any]]:
    path = download(*_HUB[name])
    import pyarrow.parquet

    return pyarrow.parquet.read_table(path).to_pylist()


@contextmanager
def _layout(source: Any, expected: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} does not have {expected} ({error!r})") from None

"""Scores from 0 to 1, as RULER and LongBench define them."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from statistics import fmean

from rouge import Rouge

from ffd_lab.evals.samples import Sample


def score(sample: Sample, prediction: str) -> float:
    """The share of references found for "all_found". For the rest, the best over references."""
    if sample.first_line_only:
        prediction = prediction.lstrip("\n").partition("\n")[0]
    if sample.metric == "class":
        return max(class_match(prediction, answer, sample.classes) for answer in sample.references)
    scores = [METRICS[sample.metric](prediction, answer) for answer in sample.references]
    return fmean(scores) if sample.metric == "all_found" else max(scores)


def found(prediction: str, answer: str) -> float:
    return float(answer.lower() in prediction.lower())


def first_word(prediction: str, answer: str) -> float:
    return float(_words(prediction)[:1] == _words(answer))


def token_f1(prediction: str, answer: str) -> float:
    """On words, ignoring case, punctuation and articles."""
    ours, theirs = (Counter(_words(text)) for text in (prediction, answer))
    shared = (ours & theirs).total()
    return 2 * shared / (ours.total() + theirs.total()) if shared else 0.0


def rouge_l(prediction: str, answer: str) -> float:
    try:
        return Rouge(["rouge-l"]).get_scores(prediction, answer)[0]["rouge-l"]["f"]
    except (ValueError, RecursionError):  # no words, or an endless sentence: LongBench gives 0
        return 0.0


def number_match(prediction: str, answer: str) -> float:
    """The share of the prediction's numbers that are the answer's."""
    wanted, given = re.findall(r"\d+", answer)[:1], re.findall(r"\d+", prediction)
    return fmean(number in wanted for number in given) if given else 0.0


def edit_similarity(prediction: str, answer: str) -> float:
    """Of the first line that is neither a comment nor a code fence, in whole percent."""
    lines = (line for line in prediction.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    # LongBench's fuzzywuzzy uses difflib, unless python-Levenshtein has been installed as well.
    return round(100 * SequenceMatcher(None, next(lines, ""), answer).ratio()) / 100


def class_match(prediction: str, answer: str, classes: Sequence[str]) -> float:
    """One over the number of classes named, if the answer is one. Parts of it do not count."""
    named = [
        name for name in classes if name in prediction and (name == answer or name not in answer)
    ]
    return 1 / len(named) if answer in named else 0.0


def _words(text: str) -> list[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:the|an?)\b", " ", bare).split()


METRICS: dict[str, Callable[[str, str], float]] = {
    "all_found": found,
    "any_found": found,
    "first_word": first_word,
    "f1": token_f1,
    "rouge_l": rouge_l,
    "number": number_match,
    "edit": edit_similarity,
}

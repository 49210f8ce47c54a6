"""Finding a phrase among tokens, in any script."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
UNSPACED = "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\U00020000-\U0003ffff]"
# The vowel marks of Hebrew and Arabic, which most writers leave out, and Arabic's stretching line.
_OPTIONAL = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0640\u064b-\u065f\u0670]"
)
# What would make the last letter another one: an accent, a kana's voicing, or more of a Hangul.
_SAME_LETTER = "(?![\u0300-\u036f\u3099\u309a\u1160-\u11ff])"


def places_of(phrase: str, tokens: Sequence[str]) -> list[range]:
    """The tokens of each match. Of a character of several tokens, only the last has text."""
    if not isinstance(phrase, str) or not _folded(phrase).strip():
        raise ValueError(f"phrase must be some words, got {phrase!r}")
    folded = {token: _folded(token) for token in set(tokens)}
    texts = [folded[token] for token in tokens]
    ends = np.cumsum([len(text) for text in texts])
    places = []
    for match in re.finditer(_pattern(_folded(phrase)), "".join(texts), re.IGNORECASE):
        first, last = np.searchsorted(ends, [match.start(), match.end() - 1], "right").tolist()
        while first and not tokens[first - 1]:
            first -= 1
        for i in range(last + 1, len(tokens)):  # the last letter's marks may be further tokens
            if tokens[i] and not unicodedata.category(tokens[i][0]).startswith("M"):
                break
            last = i if tokens[i] else last
        places.append(range(first, last + 1))
    return places


def _folded(text: str) -> str:
    """One spelling for texts that read alike, with no invisible signs such as direction marks."""
    text = unicodedata.normalize("NFKD", text).casefold().replace("i\u0307", "i")  # Turkish İ
    return _OPTIONAL.sub("", "".join(x for x in text if unicodedata.category(x) != "Cf"))


def _pattern(phrase: str) -> str:
    """A space stands for any white space. In a script without spaces, that is always optional."""
    pattern = before = ""
    for word in phrase.split():
        for i, letter in enumerate(word):
            if before and re.search(UNSPACED, before + letter):
                pattern += r"\s*"
            elif before and i == 0:
                pattern += r"\s+"
            pattern += re.escape(letter)
            before = letter
    return pattern + _SAME_LETTER

"""From token ids back to text, where a character may take several tokens."""

from typing import Any

UNFINISHED = "\ufffd"  # what a tokenizer decodes a part of a character to
_MOST_BYTES = 4  # of a character


def answer_texts(tokenizer: Any, prompt: list[int], answer: list[int]) -> list[str]:
    """`token_texts` of an answer, read on from the start of the prompt's last character."""
    ends = (prompt[-count:] for count in range(1, 65))
    before = next((x for x in ends if not tokenizer.decode(x).startswith(UNFINISHED)), prompt)
    return token_texts(tokenizer, before + answer)[len(before) :]


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Texts that join to the whole. A character of several tokens goes to the last of them."""
    texts = []
    context = 0  # decoding begins a little earlier, since some tokenizers drop a first space
    done = 0  # the latest token that begins with a character
    given = 0  # of the characters from there on, those that are in `texts`
    waited = 0  # tokens that have finished no character

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    for stop in range(1, len(ids) + 1):
        text = decode(context, stop)[len(decode(context, done)) :]
        finished = text.rstrip(UNFINISHED)
        waited = 0 if len(finished) > given else waited + 1
        if finished != text and waited < 2 * _MOST_BYTES and stop < len(ids):
            texts.append(finished[given:])
            given = max(given, len(finished))
        else:
            texts.append(text[given:])
            context, done = done, stop
            given = waited = 0
    return texts


def whole_characters(tokenizer: Any, ids: list[int]) -> str:
    """The text of ids that may have been cut in the middle of a character, without that one."""
    # Some tokenizers spoil all the characters before an unfinished one, too.
    cuts = (ids[: len(ids) - dropped] for dropped in range(_MOST_BYTES))
    texts = (tokenizer.decode(x, clean_up_tokenization_spaces=False) for x in cuts)
    return max((text.rstrip(UNFINISHED) for text in texts), key=len)


def without_middle(tokenizer: Any, ids: list[int], half: int) -> list[int]:
    """The first and the last `half` of ids, less any tokens of a character that a cut parts."""
    counts = range(half, half - _MOST_BYTES, -1)
    first = next((n for n in counts if not tokenizer.decode(ids[:n]).endswith(UNFINISHED)), half)
    last = next((n for n in counts if not tokenizer.decode(ids[-n:]).startswith(UNFINISHED)), half)
    return ids[:first] + ids[-last:]

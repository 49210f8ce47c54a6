"""From text to token ids, and back to a text for each token."""

from typing import Any

from ffd_lab._checks import check_integers


def token_ids(model: Any, text: Any, tokenizer: Any) -> list[int]:
    if isinstance(text, str):
        if tokenizer is None:
            raise ValueError("pass the model's tokenizer, or give token ids as the text")
        if not text:
            raise ValueError("text is empty")
        text = tokenizer(text, verbose=False)["input_ids"]
    return check_integers("text", text, 0, model.get_input_embeddings().num_embeddings - 1)


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Texts that join to the whole. A character of several tokens goes to the last of them."""
    texts, context, done = [], 0, 0

    def decode(start: int, stop: int) -> str:
        return tokenizer.decode(ids[start:stop], clean_up_tokenization_spaces=False)

    for stop in range(1, len(ids) + 1):
        # After the token before it, since some tokenizers drop a space that comes first.
        text = decode(context, stop)[len(decode(context, done)) :]
        if text.endswith("\ufffd") and stop - done < 8 and stop < len(ids):
            texts.append("")
        else:
            texts.append(text)
            context, done = done, stop
    return texts

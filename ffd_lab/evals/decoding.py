"""One dense prefill, and decode steps from it under any setting."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ffd_lab.config import Config
from ffd_lab.hf import enable, models
from ffd_lab.methods import Method
from ffd_lab.reference import Reads

DENSE = "dense"


def prefill(model: Any, prompt: Sequence[int], rules: Iterable[Method]) -> Any:
    """The cache of all but the last token, so that even the first new token is a decode step's."""
    with ExitStack() as stack:
        for rule in [rule for rule in rules if rule.needs_history][:1]:
            stack.callback(enable(model, rule)._restore)  # as dense, and it notes the history
        return models.feed(model, torch.tensor([prompt[:-1]]), None)[1]


@contextmanager
def attending(model: Any, rule: Method | None) -> Iterator[dict[str, float]]:
    """Decode under a rule, or densely. Afterwards the dictionary has "kept" and "traffic"."""
    read = Reads(kept=1, dense=1, attended=1, tokens=1).shares()
    if rule is None:  # on a CPU these dense steps are faster than stock ones
        every_layer = range(model.config.get_text_config().num_hidden_layers)
        with enable(model, Config(), dense_layers=every_layer):
            yield read
        return
    with enable(model, rule) as run:
        yield read
    read.update(run.reads.shares())


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}


def greedy(
    model: Any, tokenizer: Any, token: int, cache: Any, most: int
) -> Iterator[tuple[int, float]]:
    """Each new token after `token` with its probability, up to and including one that ends."""
    ends = end_tokens(model, tokenizer)
    for _ in range(most):
        logits, cache = models.feed(model, torch.tensor([[token]]), cache)
        token = int(logits.argmax())
        yield token, math.exp(logits[0].float().log_softmax(dim=-1)[token])
        if token in ends:
            return

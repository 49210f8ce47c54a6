"""One dense prefill, and decode steps from it under any setting."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from ffd_lab.config import Config
from ffd_lab.hf import Run, enable, layout, models
from ffd_lab.hf.rules import RuleAttention
from ffd_lab.kernels.backends import missing_setting
from ffd_lab.methods import Method
from ffd_lab.reference.reads import Reads, total

DENSE = "dense"


def prefill(model: Any, prompt: Sequence[int], rules: Iterable[Method]) -> Any:
    """The cache of all but the last token, so that even the first new token is a decode step's."""
    models.reset_rope(model)
    with ExitStack() as stack:
        for rule in [rule for rule in rules if rule.needs_history][:1]:
            stack.callback(enable(model, rule)._restore)  # as dense, and it notes the history
        return models.feed(model, torch.tensor([prompt[:-1]]), None)[1]


def attending(model: Any, rule: Method | None) -> Run:
    """Decode under a rule, or densely. On a CPU these dense steps are faster than stock ones."""
    models.reset_rope(model)
    if rule is None:
        return enable(model, Config(), dense_layers=range(layout.of(model).depth))
    if rule.kernel_config and not kernel_config(rule):  # NumPy is quicker than the reference
        rule.warn_if_other(models.describe(model)["model"])
        return Run(model, RuleAttention(rule, layout.sparse_layers(model)))
    return enable(model, rule)


def kernel_config(rule: Method) -> Config | None:
    """The rule's, if a kernel has all of its settings."""
    config = rule.kernel_config
    return None if config is None or missing_setting("cpu", config) else config


def shares(run: Run, step: int | None = None) -> dict[str, float]:
    """What a run read, or one of its steps. With no sparse layer, that is everything."""
    reads = total(x.reads for x in run._records if step in (None, x.step))
    return (reads if reads.tokens else Reads(kept=1, dense=1, attended=1, tokens=1)).shares()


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

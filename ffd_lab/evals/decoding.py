"""Reading a prompt once with dense attention, and decoding from there under any rule."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from transformers import Cache, PreTrainedModel

from ffd_lab._files import PathLike
from ffd_lab.config import Config
from ffd_lab.evals.samples import Sample
from ffd_lab.hf import Run, characters, enable, hooks, layout, models, prefills, text
from ffd_lab.hf.caches import MemoryLayer, PackedLayer
from ffd_lab.hf.rules import RuleAttention
from ffd_lab.kernels.backends import missing_setting
from ffd_lab.kernels.cache import KVCache
from ffd_lab.methods import Method
from ffd_lab.reference.reads import Reads, total

DENSE = "dense"


class PromptCache:
    """`read` a sample's prompt, and then `borrow` its cache for one rule after another.

    The text that samples share is read, and packed, only once. `path` is a stored prefill of it.
    """

    def __init__(
        self, samples: Sequence[Sample], rules: Collection[Method], path: PathLike | None
    ) -> None:
        self._rules = list(rules)
        self._path = path
        self._has_many = len(samples) > 1
        self._needs_history = any(rule.needs_history for rule in rules)
        self._text = None if path is None else self._one_text(samples)
        self._shared: list[int] = []  # the tokens that stay in the cache from sample to sample
        self._cache: Any = None
        self._packed: dict[Config, list[PackedLayer]] = {}

    def read(self, model: PreTrainedModel, sample: Sample) -> None:
        """Fill the cache with all but the prompt's last token."""
        ids = list(sample.prompt[:-1])
        shared = ids[: sample.shared or (len(ids) if self._text else 0)]
        can_share = shared and not self._needs_history and not prefills.why_unsupported(model)
        if not (self._text or can_share):
            self._clear()
            self._cache = _prefill(model, sample.prompt, self._rules)
            return
        if shared != self._shared:
            self._clear()
            self._cache = self._read_shared(model, shared)
            self._shared = shared
        self._crop(len(shared))
        if rest := ids[self._cache.get_seq_length() :]:
            with hooks.Attachment(model, hooks.AttentionCall.dense):
                models.feed(model, torch.tensor([rest]), self._cache)

    @contextmanager
    def borrow(self, rule: Method | None) -> Iterator[Cache]:
        """The prompt's cache, to decode with. Whatever is added to it is taken back afterwards."""
        if not self._shared:
            yield deepcopy(self._cache)
        elif rule and (config := _kernel_config(rule)):
            with self._packed_cache(replace(config, delta=0)) as cache:
                yield cache
        else:
            length = self._cache.get_seq_length()
            yield self._cache
            self._crop(length)

    def _clear(self) -> None:
        """Free one long cache before the next is made."""
        self._shared = []
        self._cache = None
        self._packed = {}

    def _read_shared(self, model: PreTrainedModel, shared: list[int]) -> Any:
        if self._text and self._path:
            cache = prefills.cache_of(model, self._text, self._path, len(shared))
        else:
            _, cache = models.feed(model, torch.tensor([shared]), None)
        for index in range(len(cache.layers)):
            MemoryLayer.of(cache, index)
        return cache

    @contextmanager
    def _packed_cache(self, config: Config) -> Iterator[Cache]:
        cache = copy(self._cache)
        shared = len(self._shared)
        if config not in self._packed:
            if not self._has_many:  # the others would only take memory
                self._packed.clear()
            layers = [PackedLayer(KVCache(config)) for _ in cache.layers]
            for layer, stock in zip(layers, cache.layers, strict=True):
                layer.append(stock.keys[:, :, :shared], stock.values[:, :, :shared], None)
            self._packed[config] = layers
        undo = [layer.checkpoint() for layer in self._packed[config]]
        for layer, stock in zip(self._packed[config], cache.layers, strict=True):
            if stock.get_seq_length() > shared:
                layer.append(stock.keys[:, :, shared:], stock.values[:, :, shared:], None)
        cache.layers = list(self._packed[config])
        yield cache
        for roll_back in undo:
            roll_back()

    def _crop(self, length: int) -> None:
        if (extra := self._cache.get_seq_length() - length) > 0:
            self._cache.crop(-extra)

    def _one_text(self, samples: Sequence[Sample]) -> list[int]:
        """What a prefill's file is to hold: the text with which all samples begin."""
        if self._needs_history:
            raise ValueError(
                "a rule here needs the attention of every token, which a prefill lacks"
            )
        texts = [[*x.prompt, *x.continuation][: x.shared or None] for x in samples]
        longest = max(texts, key=len)
        if any(text != longest[: len(text)] for text in texts):
            raise ValueError("a prefill holds one text, and these samples have several")
        return longest


class SideBySide:
    """Greedy decoding from one prompt, densely and under sparse settings, token by token.

    It holds the prompt's prefill, so that each comparison costs only its decode steps.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: Any, prompt: text.Text | Sequence[int]
    ) -> None:
        if tokenizer is None:
            raise ValueError("pass the model's tokenizer")
        self.model = model
        self.tokenizer = tokenizer
        self._ids = text.token_ids(model, prompt, tokenizer)
        if len(self._ids) < 2:
            raise ValueError("the prompt needs at least two tokens")
        self._prefilled: dict[bool, Any] = {}  # with and without history
        self._dense: dict[int, pd.DataFrame] = {}

    def text(self) -> str:
        return characters.whole_characters(self.tokenizer, self._ids)

    @torch.inference_mode()
    def compare(self, settings: Mapping[str, Method], tokens: int) -> pd.DataFrame:
        """A row for each setting and step, with the token and its probability."""
        advice = "shorten the prompt, or write fewer tokens"
        models.check_window(self.model, len(self._ids) + tokens, len(self._ids) - 1, advice)
        history = any(rule.needs_history for rule in settings.values())
        if history not in self._prefilled:
            with models.eval_mode(self.model):
                self._prefilled[history] = _prefill(self.model, self._ids, settings.values())
        cache = self._prefilled[history]
        if tokens not in self._dense:
            self._dense = {tokens: self._decode(DENSE, None, cache, tokens)}
        sparse = [self._decode(name, rule, cache, tokens) for name, rule in settings.items()]
        return pd.concat([self._dense[tokens], *sparse], ignore_index=True)

    def _decode(self, name: str, rule: Method | None, cache: Cache, tokens: int) -> pd.DataFrame:
        with attending(self.model, rule) as run:
            steps = list(greedy(self.model, self.tokenizer, self._ids[-1], deepcopy(cache), tokens))
            run._restore()  # with no warning if nothing was skipped, which the table shows
        ids, probabilities = zip(*steps, strict=True)
        words = characters.answer_texts(self.tokenizer, self._ids, list(ids))
        columns = {
            "step": range(len(ids)),
            "token_id": ids,
            "token": words,
            "probability": probabilities,
        }
        return pd.DataFrame({"setting": name, **columns, **shares(run)})


def _prefill(model: PreTrainedModel, prompt: Sequence[int], rules: Iterable[Method]) -> Any:
    """The cache of all but the last token, so that even the first new token is a decode step's."""
    models.reset_rope(model)
    with ExitStack() as stack:
        for rule in [rule for rule in rules if rule.needs_history][:1]:
            stack.callback(enable(model, rule)._restore)  # as dense, and it notes the history
        return models.feed(model, torch.tensor([prompt[:-1]]), None)[1]


def attending(model: PreTrainedModel, rule: Method | None) -> Run:
    """Decode under a rule, or densely. On a CPU these dense steps are faster than stock ones."""
    models.reset_rope(model)
    if rule is None:
        return enable(model, Config(), dense_layers=range(layout.of(model).depth))
    if rule.kernel_config and not _kernel_config(rule):  # NumPy is quicker than the reference
        rule.warn_if_other(models.describe(model)["model"])
        run = Run(model, RuleAttention(rule, layout.sparse_layers(model)))
    else:
        run = enable(model, rule)
    run._attention.may_warn = False  # an evaluation measures the harm
    return run


def _kernel_config(rule: Method) -> Config | None:
    """The rule's config, if a kernel has all of its settings."""
    config = rule.kernel_config
    return None if config is None or missing_setting("cpu", config) else config


def shares(run: Run) -> dict[str, float]:
    """What a run read."""
    return _shares(x.reads for x in run._steps)


def shares_by_step(run: Run, steps: int) -> dict[str, list[float]]:
    reads = defaultdict(list)
    for x in run._steps:
        reads[x.step].append(x.reads)
    each = [_shares(reads[step]) for step in range(steps)]
    return {x: [round(step[x], 5) for step in each] for x in ("kept", "traffic", "tail_traffic")}


def _shares(parts: Iterable[Reads]) -> dict[str, float]:
    """With no sparse layer, everything was read."""
    reads = total(parts)
    return (reads if reads.tokens else Reads(kept=1, dense=1, attended=1, tokens=1)).shares()


def end_tokens(model: PreTrainedModel, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}


def greedy(
    model: PreTrainedModel, tokenizer: Any, token: int, cache: Cache, most: int
) -> Iterator[tuple[int, float]]:
    """Each new token after `token` with its probability, up to and including one that ends."""
    ends = end_tokens(model, tokenizer)
    for _ in range(most):
        logits, cache = models.feed(model, torch.tensor([[token]]), cache)
        token = int(logits.argmax())
        yield token, math.exp(logits[0].float().log_softmax(dim=-1)[token])
        if token in ends:
            return


def write_freely(
    model: PreTrainedModel, tokenizer: Any, sample: Sample, cache: Cache
) -> tuple[list[int], torch.Tensor]:
    """A free answer's tokens, and the log-probabilities [steps, vocabulary] that they came from."""
    ends = [x for x in end_tokens(model, tokenizer) if x is not None]
    generator = torch.Generator().manual_seed(sample.columns["answer_seed"])
    tokens, steps = [sample.prompt[-1]], []
    for _ in range(sample.max_new_tokens):
        logits, cache = models.feed(model, torch.tensor([tokens[-1:]]), cache)
        steps.append(logits[0].float().log_softmax(dim=-1).cpu())
        # By Gumbel's noise, with which settings write the same for as long as they nearly agree.
        noise = -torch.empty_like(steps[-1]).exponential_(generator=generator).log()
        choices = steps[-1] + sample.columns["temperature"] * noise
        choices[ends] = -torch.inf
        tokens.append(int(choices.argmax()))
    return tokens[1:], torch.stack(steps)

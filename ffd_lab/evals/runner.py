"""Run samples under dense attention and under each sparse setting, from one shared prefill."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from threading import RLock
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import pandas as pd
import torch
from tqdm.auto import tqdm
from transformers import Cache, PreTrainedModel

from ffd_lab import _legacy
from ffd_lab._checks import warn
from ffd_lab._files import PathLike
from ffd_lab._workers import check_workers, completed
from ffd_lab.evals.decoding import (
    DENSE,
    PromptCache,
    attending,
    end_tokens,
    greedy,
    shares,
    shares_by_step,
    write_freely,
)
from ffd_lab.evals.results import Results, Rows, stored_settings
from ffd_lab.evals.samples import FREE, Sample, is_settled, length_with_answer, score
from ffd_lab.hf import layout, models
from ffd_lab.methods import Method, get, grid
from ffd_lab.methods.combined import CHOICES
from ffd_lab.methods.registry import format_name, one_setting

_STEPS_AT_ONCE = 64  # of a text that is followed: the weights are then read once for all of them
_LOCK = RLock()  # a worker's threads share its model, which takes one setting at a time
_loaded: dict[str, Any] = {}  # on a worker, the model of the latest `_Loader`
T = TypeVar("T")


def run(
    model: Any,
    tokenizer: Any,
    samples: Sequence[Sample],
    settings: Any,
    *,
    output: PathLike | None = None,
    prefill: PathLike | None = None,
    client: Any = None,
    progress: bool = True,
    **grid: Any,
) -> pd.DataFrame:
    """A row for each sample under "dense" and under each of `settings`, with greedy decoding.

    A stored file is checked by the model's name, dtype and weights, and by running it on 13 fixed
    tokens. A rule of yours whose code has changed runs again on all stored samples. These checks
    allow for rounding, so can miss a small change, above all in bfloat16. Several runs may share a
    file, and one is refused as soon as it would contradict another.

    Following a text holds two rows of probabilities a step: 2 GB for 2,000 steps of 128K words.

    Args:
        model: A loaded model, or a function that loads it. On a cluster, each worker calls that.
        settings: A list of rules, as `sweep` takes it: "fast:7" is one setting, and "fast" is one
            for each of its usual values of δ. Or a dictionary of rules by name, each at its own
            value unless `grid` gives others.
        output: Each sample is written there as it ends, and a second call goes on from that file.
            It first runs the shortest stored sample again, to see that the results still hold.
        prefill: A file for the keys and values of the one text that all samples begin with. The
            model then reads it only once, for this run and for later ones.
        client: A Dask client, to run on its cluster.
        **grid: Values to try, such as `delta=[3, 5, 7]`, for the rules that have that setting.
    """
    check_workers(None, client)
    named = expand(settings, grid)
    samples = _check_samples(samples)
    stored = set(stored_settings(output)) - set(map(str, named))
    named = {_legacy.stored_name(name, stored): setting for name, setting in named.items()}
    rules = {name: setting.rule for name, setting in named.items()}
    prompts = PromptCache(samples, rules.values(), prefill)
    with _shared_model(model, client) as shared:
        arguments = shared, samples, output is not None
        ((_, identity),) = completed(_identify, [(0, arguments)], client=client)
        results = Results(
            output,
            identity,
            rules={str(name): rule for name, rule in rules.items()},
            points={str(name): setting.columns for name, setting in named.items()},
        )
        runner = _SampleRunner(shared, tokenizer, rules, prompts, client, progress)
        waiting = results.resume(samples, runner.run_again)
        for sample, rows in runner.run(waiting, done=len(samples) - len(waiting)):
            results.add(sample, rows)
    for message, category in runner.warnings:
        warn(message, category)
    return results.table(samples)


@dataclass
class _SampleRunner:
    """Runs samples here or on a cluster, and gives each with its rows as it ends."""

    shared: Any  # from `_shared_model`
    tokenizer: Any
    rules: Mapping[str, Method]
    prompts: PromptCache
    client: Any
    progress: bool
    warnings: dict[tuple[str, type[Warning]], None] = field(default_factory=dict)  # each once

    def run(self, samples: Sequence[Sample], done: int) -> Iterable[tuple[Sample, Rows]]:
        return self._with_bar(self._run(samples, self.rules), "eval", done + len(samples), done)

    def run_again(
        self, samples: Sequence[Sample], names: Collection[str]
    ) -> Iterable[tuple[Sample, Rows]]:
        """Densely and under the settings of these names, to check stored results."""
        rules = {name: rule for name, rule in self.rules.items() if str(name) in names}
        return self._with_bar(self._run(samples, rules), "check", len(samples)) if samples else ()

    def _run(
        self, samples: Sequence[Sample], rules: Mapping[str, Method]
    ) -> Iterator[tuple[Sample, Rows]]:
        # By all rules, so that a rule's rounding is the same when it is run again alone.
        remembers = any(rule.needs_history or rule.stateful for rule in self.rules.values())
        tasks = (
            (i, (self.shared, self.tokenizer, sample, rules, self.prompts, remembers))
            for i, sample in enumerate(samples)
        )
        for i, (rows, said) in completed(_run_sample, tasks, client=self.client):
            self.warnings |= dict.fromkeys(said)
            yield samples[i], rows

    def _with_bar(self, items: Iterable[T], label: str, total: int, done: int = 0) -> Iterable[T]:
        return tqdm(items, label, total, initial=done, unit="sample", disable=not self.progress)


def _identify(shared: Any, samples: Sequence[Sample], with_probe: bool) -> dict[str, Any]:
    """What the results say of the model, once it is known to have room for every sample."""
    with _borrowed(shared) as model:
        layout.of(model)  # refuses a model before any file is begun
        for sample in samples:
            try:
                models.check_window(model, length_with_answer(sample), len(sample.prompt) - 1)
            except ValueError as error:
                raise ValueError(f"{_name(sample)}, with its answer: {error}") from None
        return models.identify(model) | ({"probe": models.probe(model)} if with_probe else {})


def _run_sample(shared: Any, *arguments: Any) -> tuple[Rows, list[tuple[str, type[Warning]]]]:
    """The rows, and the warnings, which nobody would see on a worker."""
    with _borrowed(shared) as model, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        return _rows(model, *arguments), [(str(x.message), x.category) for x in caught]


@torch.inference_mode()
def _rows(
    model: PreTrainedModel,
    tokenizer: Any,
    sample: Sample,
    rules: Mapping[str, Method],
    prompts: PromptCache,
    one_by_one: bool,
) -> Rows:
    prompts.read(model, sample)
    at_once = 1 if one_by_one or not layout.of(model).takes_steps else _STEPS_AT_ONCE
    rows = []
    dense = None
    for name, rule in {DENSE: None, **rules}.items():
        with prompts.borrow(rule) as cache, attending(model, rule) as run:
            if sample.continuation:
                log_probs = _follow(model, sample, cache, at_once)
                dense = log_probs if dense is None else dense
                row = _fidelity(log_probs, dense, sample, scorer=log_probs)
            elif sample.metric == FREE:
                answer, log_probs = write_freely(model, tokenizer, sample, cache)
            else:
                row = _answer(model, tokenizer, sample, cache)
        if sample.metric == FREE:
            written = replace(sample, continuation=answer)
            with prompts.borrow(None) as cache, attending(model, None):
                dense = _follow(model, written, cache, at_once) if rule else log_probs
            row = _fidelity(log_probs, dense, written, scorer=dense)
            row["prediction"] = tokenizer.decode(answer)
        if "by_step" in row:
            row["by_step"] |= shares_by_step(run, len(row["losses"]))
        rows.append({"setting": name, **row, **shares(run)})
    return rows


def _follow(model: PreTrainedModel, sample: Sample, cache: Cache, at_once: int) -> torch.Tensor:
    """Log-probabilities [steps, vocabulary], from a decode step for each token of the text."""
    steps = []
    for ids in torch.tensor([[sample.prompt[-1], *sample.continuation[:-1]]]).split(at_once, dim=1):
        if at_once > 1:
            logits = models.feed_steps(model, ids, cache)[0]
        else:
            logits, cache = models.feed(model, ids, cache)
        steps.append(logits.float().log_softmax(dim=-1).cpu())
    return torch.cat(steps)


def _fidelity(
    log_probs: torch.Tensor, dense: torch.Tensor, sample: Sample, scorer: torch.Tensor
) -> dict[str, Any]:
    """Means over the steps, and each step's figures. The losses are by `scorer`, one of the two."""
    losses = -scorer[torch.arange(len(dense)), list(sample.continuation)]
    pieces = zip(dense.split(_STEPS_AT_ONCE), log_probs.split(_STEPS_AT_ONCE), strict=True)
    kl = torch.cat([(p.exp() * (p - q).nan_to_num(0, posinf=torch.inf)).sum(-1) for p, q in pieces])
    agrees = (log_probs.argmax(dim=-1) == dense.argmax(dim=-1)).int()
    return {
        "perplexity": losses.mean().exp().item(),
        "kl": kl.mean().item(),
        "top1": agrees.float().mean().item(),
        "losses": [round(loss, 5) for loss in losses.tolist()],
        "by_step": {"kl": [float(f"{x:.5g}") for x in kl.tolist()], "top1": agrees.tolist()},
    }


def _answer(model: PreTrainedModel, tokenizer: Any, sample: Sample, cache: Cache) -> dict[str, Any]:
    """The greedy answer and its score."""
    ends = end_tokens(model, tokenizer)
    answer = []
    text = ""
    for token, _ in greedy(model, tokenizer, sample.prompt[-1], cache, sample.max_new_tokens):
        if token in ends:
            break
        answer.append(token)
        text = tokenizer.decode(answer, skip_special_tokens=True)
        if is_settled(sample, text):
            break
    return {"score": score(sample, text), "prediction": text}


class Setting(NamedTuple):
    rule: Method
    columns: dict[str, Any]  # method, variant, knob, value and replicates, as in a sweep


def expand(settings: Any, values: Mapping[str, Any]) -> dict[str, Setting]:
    """The settings that `run` is given, by the name that each has in the column "setting"."""
    if isinstance(settings, Mapping):
        if not settings or DENSE in settings:
            raise ValueError(
                f"settings must map names other than {DENSE!r} to rules, got {settings!r}"
            )
        rules = {name: one_setting(get(given)) for name, given in settings.items()}
        grid.check_known(list(rules.values()), values.keys() - CHOICES)
        found: dict[str, Setting] = {}
        for name, rule in rules.items():
            own = {key: x for key, x in values.items() if grid.applies(key, rule, rules.values())}
            # "lean:6" and "lean:7" are points of one curve. Any other name is the user's own.
            typed = re.fullmatch(
                rf"{re.escape(rule.name)}(:[-+.\de]+|:inf)?(,\w+=[^,]*)*", str(name)
            )
            points = _points({rule.name if typed else name: rule}, own)
            found |= points if own else dict.fromkeys([name], *points.values())
        return found
    found = _points(settings, values)
    if any(setting.columns["method"] == DENSE for setting in found.values()):
        raise ValueError(f"no rule may be called {DENSE!r}")
    return found


def _points(methods: Any, values: Mapping[str, Any]) -> dict[str, Setting]:
    found = {}
    for point in (point for family in grid.families(methods, values) for point in family):
        if point.method is None:
            raise ValueError(f"{point.name} with {point.variant}: {point.failure}")
        columns = {name: point.columns()[name] for name in ("method", "variant", "knob", "value")}
        columns |= {"replicates": point.replicates} if point.replicates else {}
        name = format_name(point.name, columns["value"], point.method.variant())
        found[name] = Setting(point.method, columns)
    return found


def _check_samples(samples: Any) -> list[Sample]:
    is_list = samples and isinstance(samples, Sequence)
    if not (is_list and all(isinstance(sample, Sample) for sample in samples)):
        raise ValueError(
            "samples must be a list of Sample that is not empty, such as ruler(...) gives"
        )
    seen = set()
    for sample in samples:
        if (name := _name(sample)) in seen:
            raise ValueError(f"there are two of {name}: give each text its own name")
        seen.add(name)
        is_question = (sample.references or sample.metric == FREE) and sample.max_new_tokens
        if len(sample.prompt) < 2 or not (sample.continuation or is_question):
            raise ValueError(f"{name} needs two tokens of prompt, and a continuation or references")
    return list(samples)


def _name(sample: Sample) -> str:
    return f"sample {sample.index} of {sample.task}"


# Getting one model to every task, here or on a cluster's workers.


@dataclass(frozen=True)
class _Loader:
    """A function with which each worker loads the model."""

    key: str
    load: Callable[[], Any]


class _Copy:
    """A model inside this is pickled. Dask's own way with torch modules fails on transformers'."""

    def __init__(self, model: Any) -> None:
        self.model = model


@contextmanager
def _shared_model(model: Any, client: Any) -> Iterator[Any]:
    """What to pass to tasks for a model, or for a function that loads one."""
    loads = callable(model) and not isinstance(model, torch.nn.Module)
    if loads and client is not None:
        yield _Loader(uuid4().hex, model)
        return
    model = models.runnable(model() if loads else model)
    if client is None:
        yield model
        return
    copies = client.scatter([_Copy(model)], broadcast=True, hash=False)
    try:
        yield copies[0]
    finally:
        client.cancel(copies)


@contextmanager
def _borrowed(shared: Any) -> Iterator[PreTrainedModel]:
    """The model, for this task alone. A worker loads it once."""
    with _LOCK:
        if isinstance(shared, _Loader):
            if shared.key not in _loaded:
                _loaded.clear()
                _loaded[shared.key] = shared.load()
            shared = _loaded[shared.key]
        elif isinstance(shared, _Copy):
            shared = shared.model
        with models.eval_mode(model := models.runnable(shared)):
            yield model

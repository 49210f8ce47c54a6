"""Record a trace from a model's own attention calls."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import Cache, PreTrainedModel

from ffd_lab import traces
from ffd_lab._checks import check_choice, check_integer, check_integers
from ffd_lab._files import PathLike
from ffd_lab.hf import hooks, layout, models, prefills
from ffd_lab.hf.characters import UNFINISHED, token_texts
from ffd_lab.hf.rules import attention_received
from ffd_lab.hf.text import Text, token_ids
from ffd_lab.traces.steps import step_positions

_CHUNK = 512  # tokens in one forward pass, so that masks grow with T and not with T²
_SENSITIVITY_TOKENS = 128  # the last so many of a text are looked at
_DRAWS = 4  # of the next token, at each of them


def capture(
    model: Any,
    text: Text | Sequence[int],
    *,
    tokenizer: Any = None,
    revision: str | None = None,
    layers: Sequence[int] | None = None,
    steps: int | Sequence[int] = 8,
    spread: bool = False,
    lengths: Sequence[int] | None = None,
    chat: bool = False,
    generate: int = 0,
    max_tokens: int | None = None,
    dtype: str = "float16",
    history: bool = False,
    sensitivity: bool = False,
    prefill: PathLike | None = None,
    progress: bool = True,
) -> traces.Trace:
    """Run a causal model over a text, and record q, k and v as its attention receives them.

    It reads 512 tokens at a time. With a new `prefill`, a recurrent state, or RoPE that changes
    with the length, it reads all at once, which takes more memory.

    Args:
        model: A name on the hub, a folder, or a loaded model (then pass its `tokenizer`).
        text: A string, a conversation's turns, or token ids.
        revision: The branch or commit of a model that is given by name.
        layers: Layer numbers. By default all that attend to the whole text.
        steps: How many of the last tokens are decode steps, or the steps' token positions.
        spread: Spread that many steps evenly over the last page (128 tokens), so that FFD's tail
            has its usual length on average. Use it to compare rules.
        lengths: Take that many steps at each of these lengths, and not only at the end.
        chat: Make a string a user's turn in the model's chat template, and begin the answer.
        generate: Tokens to add to the text by greedy decoding. They count as its last tokens.
        max_tokens: Cut the text to this many tokens first.
        dtype: How the trace stores numbers: "float16", "bfloat16" or "float32".
        history: Also record the attention that each token had received by each step, for H2O.
        sensitivity: Also measure how much each head matters to the predictions, for `sweeps.fit`.
        prefill: A file for the text's keys and values. Once it is there, the model reads only from
            the first step on. `evals.run` takes the same file.
    """
    flags = {"history": history, "spread": spread, "chat": chat, "sensitivity": sensitivity}
    for name, flag in flags.items():
        check_choice(name, flag, (False, True))
    if history and prefill is not None:
        raise ValueError("history takes the attention of every token, which a prefill lacks")
    check_choice("dtype", dtype, ("float16", "bfloat16", "float32"))
    generate = check_integer("generate", generate, low=0)
    max_tokens = None if max_tokens is None else check_integer("max_tokens", max_tokens, low=1)
    model, tokenizer = models.resolve(model, tokenizer, revision)
    ids = token_ids(model, text, tokenizer, max_tokens, chat)
    length = len(ids) + generate
    layers = _chosen_layers(layout.of(model), layers, length)
    models.check_window(model, length, len(ids))
    positions = step_positions(length, steps, spread, lengths)
    recorder = _Recorder(layers, positions, length, getattr(torch, dtype), history)
    cache = None
    last_part = max(0, len(ids) - _SENSITIVITY_TOKENS) if sensitivity else None
    settings = {"generated_tokens": generate, "max_tokens": max_tokens, "dtype": dtype}
    settings |= {name: True for name, used in (("chat", chat), ("spread", spread)) if used}
    info = {"source": "model", **models.describe(model), "settings": settings}
    with models.eval_mode(model):
        if prefill is not None:
            count = min(positions[0], len(ids) - 1 if last_part is None else last_part)
            cache = prefills.cache_of(model, ids, prefill, count, progress)
            recorder.start = cache.get_seq_length()
        before = _run(model, ids, cache, recorder, progress, last_part)
        if sensitivity:
            found = _sensitivity(model, ids[last_part:][:_SENSITIVITY_TOKENS], before)
            info["sensitivity"] = {str(layer): found[layer] for layer in recorder.k}
    return traces.from_arrays(
        {layer: torch.stack(queries) for layer, queries in recorder.q.items()},
        recorder.k,
        recorder.v,
        positions=positions,
        scale=recorder.scale,
        tokens=None if tokenizer is None else _texts(tokenizer, ids),
        token_ids=ids,
        history={layer: sums[:-1] for layer, sums in recorder.history.items()} or None,
        info=info,
        sink_logits=recorder.sink_logits,
    )


def _texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text of each token. A character that the end of the trace cuts through is left out."""
    *texts, last = token_texts(tokenizer, ids)
    return [*texts, last.rstrip(UNFINISHED)]


def _chosen_layers(
    found: layout.ModelLayout, layers: Sequence[int] | None, length: int
) -> list[int]:
    """The layers that were asked for, or else all that can be recorded."""
    if layers is None:
        if not (whole := found.seeing(length)):
            raise ValueError("no layer attends to the whole text: all have a window or chunks")
        layers = [i for i in whole if not found.attention[i].unusual] or whole
    layers = check_integers("layers", layers, 0, found.depth - 1)
    if missing := sorted(set(layers) - set(found.attention)):
        raise ValueError(f"layers {missing} have no softmax attention to record")
    for i in layers:
        if cause := found.attention[i].unusual:
            raise ValueError(f"layer {i} {cause}, which is not supported")
        if (window := found.attention[i].window) < length:
            raise ValueError(
                f"layer {i} has a sliding window or chunks of {window}, so FFD does not apply"
            )
    return layers


class _Recorder:
    """An attention function that keeps what it is given."""

    def __init__(
        self,
        layers: Sequence[int],
        positions: list[int],
        length: int,
        dtype: torch.dtype,
        wants_history: bool,
    ) -> None:
        self.layers = layers
        self.positions = positions
        self.length = length
        self.dtype = dtype
        self.start = 0  # the position of the first token in the current pass
        self.q: dict[int, list[torch.Tensor]] = {}
        self.k: dict[int, torch.Tensor] = {}
        self.v: dict[int, torch.Tensor] = {}
        self.scale: dict[int, float] = {}
        self.sink_logits: dict[int, Any] = {}
        self.wants_history = wants_history
        self.history: dict[int, torch.Tensor] = {}  # [steps + 1, Hkv, T], last the sum so far

    def __call__(self, call: hooks.AttentionCall) -> torch.Tensor:
        self._record(call)
        return call.dense()

    def _record(self, call: hooks.AttentionCall) -> None:
        layer, q, k, v = call.layer, call.q, call.k, call.v
        stop = self.start + q.shape[2]
        if layer not in self.layers:
            return
        if layer not in self.k:
            self.q[layer], self.scale[layer] = [], call.scale
            if call.sink_logits is not None:
                self.sink_logits[layer] = call.sink_logits.to("cpu", torch.float32, copy=True)
            for store, x in ((self.k, k), (self.v, v)):
                store[layer] = torch.empty((x.shape[1], self.length, x.shape[3]), dtype=self.dtype)
                store[layer][:, : self.start] = x[0, :, : self.start]  # from a stored prefill
        self.k[layer][:, self.start : stop] = k[0, :, -q.shape[2] :]
        self.v[layer][:, self.start : stop] = v[0, :, -q.shape[2] :]
        for position in self.positions:
            if self.start <= position < stop:
                _check_sees_all(call, position - self.start, position + 1, k.shape[2] == stop)
                self.q[layer].append(
                    q[0, :, position - self.start].to("cpu", self.dtype, copy=True)
                )
        if self.wants_history and self.start <= self.positions[-1]:
            self._add_history(call)

    def _add_history(self, call: hooks.AttentionCall) -> None:
        """Add the queries to the sum, and note it just before each step's own query."""
        layer, q, k = call.layer, call.q[0], call.k[0]
        if layer not in self.history:
            self.history[layer] = torch.zeros(len(self.positions) + 1, len(k), self.length)
        sums = self.history[layer]
        stop = k.shape[1]
        steps = {p: step for step, p in enumerate(self.positions) if self.start <= p < stop}
        for first, last in pairwise([self.start, *steps, stop]):
            queries = q[:, first - self.start : last - self.start]
            sums[-1, :, :last] += attention_received(
                queries, k[:, :last], call.scale, None, call.sink_logits
            ).cpu()
            if last in steps:
                sums[steps[last]] = sums[-1]


def _check_sees_all(call: hooks.AttentionCall, row: int, seen: int, all_keys: bool) -> None:
    """Refuse a step that is not plain causal attention. Some models say so only in their mask."""
    if (mask := call.mask) is None:
        causal = getattr(call.module, "is_causal", True)
    else:
        line = mask[0, :, row]
        causal = mask.dtype == torch.bool and line[:, :seen].all() and not line[:, seen:].any()
    if not (causal and all_keys):
        raise ValueError(
            f"layer {call.layer} is not plain causal attention over the whole text (a window, "
            "chunks or a bias): choose other layers"
        )


@torch.inference_mode()
def _run(
    model: PreTrainedModel,
    ids: list[int],
    cache: Any,
    recorder: _Recorder,
    progress: bool,
    copy_at: int | None,
) -> Any:
    """Feed what `cache` lacks of `ids`, which gains the generated tokens.

    Returns the cache as it was after `copy_at` tokens, in a copy that gradients may pass through.
    """
    copy = None
    # Some kinds of RoPE go by the length of the pass, and some states cannot go on in pieces.
    at_once = models.rope_follows_length(model) or layout.of(model).keeps_state
    chunk = len(ids) if at_once else _CHUNK
    if at_once and copy_at:
        with torch.inference_mode(False), torch.no_grad():
            _, copy = models.feed(model, torch.tensor([ids[:copy_at]]), None)
        copy_at = None
    models.reset_rope(model)
    to_read = recorder.length - recorder.start
    bar = tqdm(total=to_read, desc="capture", unit="token", disable=not progress)
    with bar, hooks.Attachment(model, recorder):
        while recorder.start < recorder.length:
            piece = ids[recorder.start : recorder.start + chunk]
            if recorder.start == copy_at:
                with torch.inference_mode(False):
                    copy = deepcopy(cache)
            elif copy_at and recorder.start < copy_at:
                piece = piece[: copy_at - recorder.start]
            logits, cache = models.feed(model, torch.tensor([piece]), cache)
            recorder.start += len(piece)
            bar.update(len(piece))
            if recorder.start == len(ids) < recorder.length:
                ids.append(int(logits.argmax()))
    return copy


def _sensitivity(
    model: PreTrainedModel, ids: Sequence[int], cache: Cache
) -> dict[int, list[float]]:
    """By layer, for each query head: the KL that a squared error of 1 in its output would cause.

    For a small error e that is ½·eᵀFe, where the Fisher information F is the mean of g·gᵀ over the
    gradients g of tokens that the model itself draws. `ids` are what follows `cache`.
    """
    outputs = {}

    def attend(call: hooks.AttentionCall) -> torch.Tensor:
        # So that there is a gradient even if the weights are frozen.
        outputs[call.layer] = call.dense().requires_grad_()
        return outputs[call.layer]

    with hooks.Attachment(model, attend), torch.enable_grad():
        logits = model(**models.inputs(model, torch.tensor([list(ids)]), cache)).logits
        log_probs = logits[0].float().log_softmax(dim=-1).cpu()
        generator = torch.Generator().manual_seed(0)
        drawn = log_probs.exp().multinomial(_DRAWS, replacement=True, generator=generator)
        squares = dict.fromkeys(outputs, torch.zeros(()))
        for total in log_probs.gather(1, drawn).sum(dim=0):
            gradients = torch.autograd.grad(total, list(outputs.values()), retain_graph=True)
            for layer, g in zip(outputs, gradients, strict=True):  # [1, n, Hq, D]
                squares[layer] = squares[layer] + g[0].float().square().mean(dim=(0, 2)).cpu()
    return {layer: (x / _DRAWS / 2).tolist() for layer, x in squares.items()}

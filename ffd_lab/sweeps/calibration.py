"""Find δ for each layer and query head, for a mean error or a traffic budget."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ffd_lab import _about
from ffd_lab._checks import check_integer, check_number
from ffd_lab._workers import check_workers, completed
from ffd_lab.config import Config, check_config
from ffd_lab.methods import Calibration
from ffd_lab.methods.recorded import Recording
from ffd_lab.methods.running import Runner
from ffd_lab.sweeps import measure
from ffd_lab.sweeps.measure import METRICS
from ffd_lab.sweeps.plan import NamedTrace, sources
from ffd_lab.sweeps.points import summary
from ffd_lab.sweeps.run import sweep
from ffd_lab.traces import Layer, Trace
from ffd_lab.traces.steps import with_even_tails

_LEVELS = np.array([*np.arange(0, 10, 0.5), 10, 11, 12, 14, 17, 21, 30])
_LEAN = 1.5  # nats by which one query head may stand out from its group
_BELOW_ONE_DELTA = 1.0  # nats
_KL_STEPS = 128  # a page, so that the tail takes every length
_REPORTED = ("error", "error_p95", "error_max", "traffic", "kept", "tokens")


def calibrate(
    model: Any,
    text: str | Sequence[Mapping[str, Any]],
    *,
    config: Config | None = None,
    error: float | None = None,
    traffic: float | None = None,
    held_out: str | Sequence[Mapping[str, Any]] | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    max_tokens: int | None = None,
    steps: int = 32,
    jobs: int | None = None,
    progress: bool = True,
) -> Calibration:
    """Run a model on `text`, fit δ there, and report what that reaches on text it has not seen.

    If one δ for all heads has a lower KL there at the same traffic, the result is that one δ.

    A backward pass over the last 128 tokens gives each head's sensitivity: the KL that an error in
    its output causes. Its harm is that times its squared error. Each KV head tries δ from 0 to 30,
    also with one query head 1.5 higher, and takes the least traffic + λ·harm. λ is set to just
    reach the target. No head goes more than a nat below the one δ that would reach it, since it may
    matter more in another text.

    Args:
        model: A name on the hub, a folder, or a loaded model (then pass its `tokenizer`).
        text: A string, or a conversation's turns.
        config: The settings other than δ. By default `centered`.
        error, traffic: Give one: the mean output error to reach, or the traffic to stay within.
        held_out: The text to check on. By default the second half of `text`, read on its own.
        max_tokens: The most tokens of each. By default the model's window, up to 8,192. δ suits
            the length that it was fitted at.
        steps: Decode steps to look at, spread over the last quarter of each.
    """
    config, _ = _checked(config, error, traffic)
    check_workers(jobs, None)
    steps = check_integer("steps", steps, low=1)
    from ffd_lab import hf
    from ffd_lab.hf import models
    from ffd_lab.hf.text import check_text, halves, token_ids

    text = check_text("text", text)
    texts = halves(text) if held_out is None else (text, check_text("held_out", held_out))
    model, tokenizer = models.resolve(model, tokenizer, revision)
    if tokenizer is None:
        raise ValueError("pass the model's tokenizer")
    usual = min(models.window(model.config), 8192)
    limit = check_integer("max_tokens", usual if max_tokens is None else max_tokens, low=1)
    both = [token_ids(model, x, tokenizer)[:limit] if x else [] for x in texts]
    if both[0] == both[1]:
        raise ValueError("the held-out text is the same as the fitted text, so would check nothing")
    if (shortest := min(map(len, both))) < 4 * config.page_size:
        raise ValueError(
            f"the fitted and the held-out text each need {4 * config.page_size} tokens (4 pages), "
            f"and one has {shortest}"
        )

    def record(ids: list[int], fitting: bool = False) -> Trace:
        late = np.linspace(len(ids), len(ids) * 3 // 4, steps).astype(int)
        positions = [max(0, x) for x in with_even_tails(late.tolist())]
        return hf.capture(model, ids, steps=positions, sensitivity=fitting, progress=progress)

    options: dict[str, Any] = {"jobs": jobs, "progress": progress}
    trace = record(both[0], fitting=True)
    found = fit(trace, config=config, error=error, traffic=traffic, **options)
    kl = _against_one_delta(model, tokenizer, both[1], found)
    if kl["kl"] > kl["kl_of_one_delta"]:
        found = _with_report(_as_one_delta(found, trace, **options), "fitted", trace, options)
        kl = {}
    return _with_report(found, "held_out", record(both[1]), options, **kl)


def fit(
    traces: Any,
    *,
    config: Config | None = None,
    error: float | None = None,
    traffic: float | None = None,
    held_out: Any = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool = True,
) -> Calibration:
    """`calibrate` on traces of one model that are already recorded. It needs no torch.

    Capture them with `sensitivity=True`, or all heads count alike, which can raise the KL.
    """
    config, target = _checked(config, error, traffic)
    check_workers(jobs, client)
    inputs = sources(traces)
    others = [] if held_out is None else sources(held_out)
    _check_one_model(inputs + others)
    if others and _contents(inputs) & _contents(others):
        raise ValueError("a held-out trace is also among those to fit on, so would check nothing")
    options: dict[str, Any] = {"jobs": jobs, "client": client, "progress": progress}
    weights = _sensitivity(inputs)
    candidates, figures = _measure(inputs, config, weights, **options)
    every = np.concatenate(list(figures.values()))
    allowed = candidates.min(axis=1) >= (_least_delta(every, target) if weights else 0)
    candidates = candidates[allowed]
    choice = iter(allocate(every[:, allowed], target))
    groups = {layer: _group(inputs[0].trace.layer(layer)) for layer in figures}
    delta = {
        layer: np.concatenate(
            [candidates[next(choice), : groups[layer]] for _ in of_layer]
        ).tolist()
        for layer, of_layer in figures.items()
    }
    origin = {name: inputs[0].trace.info.get(name) for name in ("model", "revision")}
    info = {**origin, "ffd_lab": _about.VERSION, "target": target}
    info["heads"] = "weighed by their effect on the model" if weights else "counted alike"
    found = Calibration(config=config, delta=delta, info=info)
    for name, used in (("fitted", inputs), ("held_out", others)):
        if used:
            found = _with_report(found, name, {x.name: x.trace for x in used}, options)
    return found


def allocate(figures: np.ndarray, target: Mapping[str, float]) -> np.ndarray:
    """A candidate for each KV head, from its error, traffic and harm [KV heads, candidates, 3].

    Every head takes the candidate with the least traffic + λ·harm, for the λ that just meets the
    target. No other choice then has both less harm and less traffic in total.
    """
    ((name, goal),) = target.items()
    axis = ("error", "traffic").index(name)
    heads = np.arange(len(figures))
    traffic, harm = figures[..., 1], figures[..., -1]
    helps, other = (traffic, harm) if name == "traffic" else (harm, traffic)

    def choice(log_weight: float) -> np.ndarray:  # the weight is on what brings the target nearer
        return (np.exp(log_weight) * helps + other).argmin(axis=1)

    def reached(log_weight: float) -> float:
        return figures[heads, choice(log_weight), axis].mean()

    low, high = -40.0, 40.0
    if reached(high) > goal:
        raise ValueError(
            f"{name}={goal:g} is out of reach: this config's least is {reached(high):.3g}"
        )
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if reached(middle) <= goal else (middle, high)
    return choice(high)


def _least_delta(figures: np.ndarray, target: Mapping[str, float]) -> float:
    """A little below the one δ that meets the target, from figures as `allocate` takes them.

    A head that hardly matters in the fitted text may matter in the next, as copying does in code.
    """
    ((name, goal),) = target.items()
    means = figures[:, : len(_LEVELS), ("error", "traffic").index(name)].mean(axis=0)
    meeting = _LEVELS[means <= goal]
    return meeting[0 if name == "error" else -1] - _BELOW_ONE_DELTA if len(meeting) else 0.0


def _sensitivity(inputs: list[NamedTrace]) -> dict[int, np.ndarray]:
    """By layer [Hq], from those traces that have it."""
    found = [x.trace.info["sensitivity"] for x in inputs if "sensitivity" in x.trace.info]
    return {n: np.mean([x[str(n)] for x in found], axis=0) for n in inputs[0].layers if found}


def _measure(
    inputs: list[NamedTrace],
    config: Config,
    weights: dict[int, np.ndarray],
    jobs: int | None,
    client: Any,
    progress: bool,
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Candidates [n, largest G], and by layer their mean error, traffic and harm [Hkv, n, 3]."""
    first = inputs[0]
    group = max(_group(first.trace.layer(layer)) for layer in first.layers)
    leans = [np.zeros(group), *(_LEAN * np.eye(group) if group > 1 else ())]
    candidates = np.concatenate([_LEVELS[:, None] + lean for lean in leans])

    def tasks() -> Iterator[tuple[tuple[int, int], tuple]]:
        for i, source in enumerate(inputs):
            for layer in source.layers:
                recording = Recording.of(source.trace, layer, source.steps, history=False)
                own = candidates[:, : _group(recording.arrays)]
                yield (i, layer), (recording, config, own, weights.get(layer))
            source.trace.release()

    count = len(inputs) * len(first.layers)
    jobs = jobs or (-1 if count > 8 else 1)
    results = completed(_measure_layer, tasks(), jobs=jobs, client=client)
    sums = dict(tqdm(results, "calibrate", count, unit="layer", delay=2, disable=not progress))
    steps = sum(len(source.steps) for source in inputs)
    layers = {n: np.sum([sums[i, n] for i in range(len(inputs))], 0) / steps for n in first.layers}
    return candidates, layers


def _group(layer: Layer) -> int:
    return layer.q.shape[1] // len(layer.k)


def _measure_layer(
    recording: Recording, config: Config, candidates: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """Error, traffic and harm, summed over the steps: [Hkv, n, 3].

    The harm is the KL that the heads' `weights` [Hq] predict, or without them just the error.
    """
    kv_heads = len(recording.arrays.k)
    count, group = candidates.shape
    rules = [
        Calibration(config=config, delta={recording.layer: each.tolist() * kv_heads})
        for each in candidates
    ]
    by_layer, failures = measure.measure(Runner(rules), [recording], range(kv_heads * group))
    for failure in failures.values():
        raise ValueError(f"layer {recording.layer}: {failure}")
    found = by_layer[recording.layer]
    error, traffic = (found[..., METRICS.index(name)] for name in ("error", "traffic"))
    harm = error if weights is None else weights[:, None] * (error * _output_sizes(recording)) ** 2
    figures = np.stack([error, traffic, harm], axis=-1).reshape(count, kv_heads, group, -1, 3)
    return figures.mean(axis=2).sum(axis=2).swapaxes(0, 1)


def _output_sizes(recording: Recording) -> np.ndarray:
    """The lengths of dense attention's outputs, which errors are shares of: [Hq, steps]."""
    steps, heads, _ = recording.arrays.q.shape
    kv_heads = len(recording.arrays.k)
    sizes = np.empty((kv_heads, heads // kv_heads, steps))
    for index in range(kv_heads):
        for step, head in recording.heads(index):
            sizes[index, :, step] = np.linalg.norm(head.weights @ head.v, axis=-1)
    return sizes.reshape(heads, steps)


def _with_report(
    found: Calibration, name: str, traces: Any, options: dict[str, Any], **more: float
) -> Calibration:
    table = sweep(traces, found, **options)
    row = summary(table.assign(tokens=table.tokens.max())).iloc[0]
    reached = {figure: row[figure].item() for figure in _REPORTED} | more
    return Calibration(config=found.config, delta=found.delta, info={**found.info, name: reached})


def _checked(config: Any, error: Any, traffic: Any) -> tuple[Config, dict[str, float]]:
    given = {name: x for name, x in (("error", error), ("traffic", traffic)) if x is not None}
    if len(given) != 1:
        raise ValueError("give one target: error or traffic")
    target = {name: check_number(name, x, 0, 1) for name, x in given.items()}
    return Config.centered() if config is None else check_config(config), target


def _contents(inputs: list[NamedTrace]) -> set[int]:
    return {source.checksum(history=False) for source in inputs}


def _check_one_model(inputs: list[NamedTrace]) -> None:
    kinds = {(x.trace.info.get("model"), tuple(x.layers), len(x.heads)) for x in inputs}
    if len(kinds) > 1:
        raise ValueError("the traces must be of one model, and have the same layers")


def _against_one_delta(
    model: Any, tokenizer: Any, ids: list[int], found: Calibration
) -> dict[str, float]:
    """The "kl" from dense decoding over a text's end, and the "kl_of_one_delta" at that traffic."""
    from ffd_lab import evals

    usual = float(np.median(np.concatenate(list(found.delta.values()))))
    deltas = sorted({max(0.0, usual + x) for x in (-1.5, -0.5, 0.5, 1.5)})
    rules = {"calibrated": found} | {str(x): replace(found.config, delta=x) for x in deltas}
    sample = evals.Sample("held-out", 0, ids[:-_KL_STEPS], continuation=ids[-_KL_STEPS:])
    rows = evals.run(model, tokenizer, [sample], rules, progress=False)
    traffic, kl = np.log(rows[["traffic", "kl"]].to_numpy(float)[1:].clip(min=1e-12)).T
    at_equal_traffic = np.interp(traffic[0], traffic[1:], kl[1:])
    return {"kl": math.exp(kl[0]), "kl_of_one_delta": math.exp(at_equal_traffic)}


def _as_one_delta(found: Calibration, trace: Trace, **options: Any) -> Calibration:
    """The one δ that just meets the calibration's target on a trace, to a twentieth of a nat."""
    ((name, goal),) = found.info["target"].items()
    delta = 15.0
    for step, count in ((1, 15), (0.05, 19)):
        values = np.unique((delta + step * np.arange(-count, count + 1)).clip(min=0).round(2))
        rows = summary(sweep(trace, found.config, delta=values, **options))
        if len(good := rows.value[rows[name] <= goal]):
            delta = good.min() if name == "error" else good.max()
    same = {layer: [float(delta)] * len(each) for layer, each in found.delta.items()}
    return replace(
        found, delta=same, info={**found.info, "heads": "one δ for all, which did better"}
    )

"""Find δ for each layer and query head, for a mean error or a traffic budget."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from tqdm.auto import tqdm

import ffd_lab
from ffd_lab._checks import check_integer, check_number
from ffd_lab._workers import check_workers, completed
from ffd_lab.config import Config, check_config
from ffd_lab.methods import Calibration
from ffd_lab.methods.recorded import Recording
from ffd_lab.sweeps import unit
from ffd_lab.sweeps.inputs import Source, sources
from ffd_lab.sweeps.metrics import METRICS
from ffd_lab.sweeps.points import summary
from ffd_lab.sweeps.runner import sweep
from ffd_lab.traces import Trace
from ffd_lab.traces.steps import with_even_tails

_LEVELS = np.array([*np.arange(0, 10, 0.5), 10, 11, 12, 14, 17, 21, 30])
_LEAN = 1.5  # nats by which one query head may stand out from its group
_REPORTED = ("error", "error_p95", "error_max", "traffic", "kept", "tokens")


def calibrate(
    model: Any,
    text: str,
    *,
    config: Config | None = None,
    error: float | None = None,
    traffic: float | None = None,
    held_out: str | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    max_tokens: int | None = None,
    steps: int = 32,
    jobs: int | None = None,
    progress: bool = True,
) -> Calibration:
    """Run a model on `text`, fit δ there, and report what that reaches on text it has not seen.

    Args:
        model: A name on the hub, a folder, or a loaded model (then pass its `tokenizer`).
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
    for name, given in (("text", text), ("held_out", text if held_out is None else held_out)):
        if not isinstance(given, str):
            raise ValueError(f"{name} must be a string, got {type(given).__name__}")
    from ffd_lab import hf
    from ffd_lab.hf import models

    model, tokenizer = models.resolve(model, tokenizer, revision)
    if tokenizer is None:
        raise ValueError("pass the model's tokenizer")
    usual = min(models.window(model.config), 8192)
    limit = check_integer("max_tokens", usual if max_tokens is None else max_tokens, low=1)
    halves = (
        (text[: len(text) // 2], text[len(text) // 2 :]) if held_out is None else (text, held_out)
    )
    both = [tokenizer(half, verbose=False)["input_ids"][:limit] for half in halves]
    if both[0] == both[1]:
        raise ValueError("the held-out text is the same as the fitted text, so would check nothing")
    if (shortest := min(map(len, both))) < 4 * config.page_size:
        raise ValueError(
            f"the fitted and the held-out text each need {4 * config.page_size} tokens (4 pages), "
            f"and one has {shortest}"
        )

    def record(ids: list[int]) -> Trace:
        late = np.linspace(len(ids), len(ids) * 3 // 4, steps).astype(int)
        positions = [max(0, x) for x in with_even_tails(late.tolist())]
        return hf.capture(model, ids, steps=positions, progress=progress)

    options: dict[str, Any] = {"jobs": jobs, "progress": progress}
    fitted = fit(record(both[0]), config=config, error=error, traffic=traffic, **options)
    return _with_report(fitted, "held_out", record(both[1]), options)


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
    """`calibrate` on traces of one model that are already recorded. It needs no torch."""
    config, target = _checked(config, error, traffic)
    check_workers(jobs, client)
    inputs, others = sources(traces), [] if held_out is None else sources(held_out)
    _check_one_model(inputs + others)
    if others and _contents(inputs) & _contents(others):
        raise ValueError("a held-out trace is also among those to fit on, so would check nothing")
    options: dict[str, Any] = {"jobs": jobs, "client": client, "progress": progress}
    candidates, figures = _measure(inputs, config, **options)
    choice = iter(allocate(np.concatenate(list(figures.values())), target))
    delta = {
        layer: np.concatenate([candidates[next(choice)] for _ in of_layer]).tolist()
        for layer, of_layer in figures.items()
    }
    origin = {name: inputs[0].trace.info.get(name) for name in ("model", "revision")}
    info = {**origin, "ffd_lab": ffd_lab.__version__, "target": target}
    found = Calibration(config=config, delta=delta, info=info)
    for name, used in (("fitted", inputs), ("held_out", others)):
        if used:
            found = _with_report(found, name, {x.name: x.trace for x in used}, options)
    return found


def allocate(figures: np.ndarray, target: Mapping[str, float]) -> np.ndarray:
    """A candidate for each KV head, from its error and traffic [KV heads, candidates, 2].

    Every head takes the candidate with the least traffic + λ·error, for the λ that just meets the
    target. No other choice then has both less error and less traffic in total.
    """
    ((name, goal),) = target.items()
    axis, heads = ("error", "traffic").index(name), np.arange(len(figures))

    def choice(log_weight: float) -> np.ndarray:  # the weight is on the figure that has a target
        return (np.exp(log_weight) * figures[..., axis] + figures[..., 1 - axis]).argmin(axis=1)

    def reached(log_weight: float) -> float:
        return figures[heads, choice(log_weight), axis].mean()

    low, high = -20.0, 20.0
    if reached(high) > goal:
        raise ValueError(
            f"{name}={goal:g} is out of reach: this config's least is {reached(high):.3g}"
        )
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if reached(middle) <= goal else (middle, high)
    return choice(high)


def _measure(
    inputs: list[Source], config: Config, jobs: int | None, client: Any, progress: bool
) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Candidates [n, G], and by layer their mean error and traffic [Hkv, n, 2]."""
    first = inputs[0]
    q, k, _, _ = first.trace.layer(first.layers[0])
    group = q.shape[1] // len(k)
    leans = [np.zeros(group), *(_LEAN * np.eye(group) if group > 1 else ())]
    candidates = np.concatenate([_LEVELS[:, None] + lean for lean in leans])

    def tasks() -> Iterator[tuple[tuple[int, int], tuple]]:
        for i, source in enumerate(inputs):
            for layer in source.layers:
                recording = Recording.of(source.trace, layer, source.steps, history=False)
                yield (i, layer), (recording, config, candidates)
            source.trace.release()

    count = len(inputs) * len(first.layers)
    jobs = jobs or (-1 if count > 8 else 1)
    results = completed(_measure_layer, tasks(), jobs=jobs, client=client)
    sums = dict(tqdm(results, "calibrate", count, unit="layer", delay=2, disable=not progress))
    steps = sum(len(source.steps) for source in inputs)
    layers = {n: np.sum([sums[i, n] for i in range(len(inputs))], 0) / steps for n in first.layers}
    return candidates, layers


def _measure_layer(recording: Recording, config: Config, candidates: np.ndarray) -> np.ndarray:
    """Error and traffic, summed over the steps: [Hkv, n, 2]."""
    kv_heads, (count, group) = len(recording.arrays.k), candidates.shape
    rules = [
        Calibration(config=config, delta={recording.layer: each.tolist() * kv_heads})
        for each in candidates
    ]
    found, failures = unit.measure(recording, rules, list(range(kv_heads * group)))
    if any(failures):
        raise ValueError(f"layer {recording.layer}: {next(filter(None, failures))}")
    both = found[..., [METRICS.index("error"), METRICS.index("traffic")]]
    return both.reshape(count, kv_heads, group, -1, 2).mean(axis=2).sum(axis=2).swapaxes(0, 1)


def _with_report(
    found: Calibration, name: str, traces: Any, options: dict[str, Any]
) -> Calibration:
    table = sweep(traces, found, **options)
    row = summary(table.assign(tokens=table.tokens.max())).iloc[0]
    reached = {figure: row[figure].item() for figure in _REPORTED}
    return Calibration(config=found.config, delta=found.delta, info={**found.info, name: reached})


def _checked(config: Any, error: Any, traffic: Any) -> tuple[Config, dict[str, float]]:
    given = {name: x for name, x in (("error", error), ("traffic", traffic)) if x is not None}
    if len(given) != 1:
        raise ValueError("give one target: error or traffic")
    target = {name: check_number(name, x, 0, 1) for name, x in given.items()}
    return Config.centered() if config is None else check_config(config), target


def _contents(inputs: list[Source]) -> set[int]:
    return {source.checksum(history=False) for source in inputs}


def _check_one_model(inputs: list[Source]) -> None:
    kinds = {(x.trace.info.get("model"), tuple(x.layers), len(x.heads)) for x in inputs}
    if len(kinds) > 1:
        raise ValueError("the traces must be of one model, and have the same layers")

"""A trace: what attention saw in some layers of a model, at some decode steps of one text."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffd_lab import _arrays, reference
from ffd_lab._arrays import Array, read_only
from ffd_lab._checks import check_choice, check_integer, check_integers, check_scale
from ffd_lab._files import PathLike
from ffd_lab.config import Config
from ffd_lab.reference.attention import weights_with_sink
from ffd_lab.traces import file
from ffd_lab.traces.search import places_of


class Attention(NamedTuple):
    """A query head's greatest weight on a phrase, and the step at which it has it."""

    layer: int
    head: int
    step: int
    weight: float


class Layer(NamedTuple):
    """One layer as it was recorded, after RoPE. A score is scale · q·k."""

    q: np.ndarray  # [steps, Hq, D]
    k: np.ndarray  # [Hkv, T, D]
    v: np.ndarray  # [Hkv, T, D]
    scale: float


class Trace:
    """Get one from `example`, `load`, `from_arrays`, `synthetic` or `ffd_lab.hf.capture`.

    Attributes:
        layers: The model's numbers of the recorded layers.
        positions: For each step, the index of its token. It attends to tokens 0 to that one.
        tokens: The text of each token, or None.
        token_ids: The model's number for each token, or None.
        info: Where the trace came from: "source", and for a model its name, revision and settings.
        has_history: Whether `history` can be read.
    """

    def __init__(
        self,
        layers: Sequence[int],
        read: Callable[[int], Layer],
        positions: Sequence[int],
        tokens: Sequence[str] | None,
        token_ids: Sequence[int] | None,
        info: Mapping[str, Any],
        read_history: Callable[[int], np.ndarray] | None = None,
        sink_logits: Mapping[int, Any] | None = None,
    ) -> None:
        self.layers = tuple(layers)
        self.positions = tuple(positions)
        self.tokens = None if tokens is None else tuple(tokens)
        self.token_ids = None if token_ids is None else tuple(token_ids)
        self.info = dict(info)
        self.has_history = read_history is not None
        self._read = read
        self._read_history = read_history
        self._sink_logits = dict(sink_logits or {})
        self._code: str | None = None  # Python that gives this trace again, if there is any
        self._latest: tuple[int, Layer] | None = None

    def layer(self, layer: int) -> Layer:
        """The arrays of one of `layers`, read-only. From a file, only this one is loaded."""
        layer = check_choice("layer", check_integer("layer", layer), self.layers)
        latest = self._latest
        if latest is None or latest[0] != layer:
            q, k, v, scale = self._read(layer)
            latest = self._latest = layer, Layer(read_only(q), read_only(k), read_only(v), scale)
        return latest[1]

    def release(self) -> None:
        """Forget the layer that was last read from the file."""
        self._latest = None

    def history(self, layer: int) -> np.ndarray:
        """The attention that each token had received before each step: [steps, Hkv, T].

        It is summed over all earlier queries, the prompt's too, and over the heads of a group.
        """
        q, k, _, _ = self.layer(layer)
        if self._read_history is None:
            raise ValueError("this trace has no attention history: capture it with history=True")
        return read_only(_history(self._read_history(layer), q, k))

    def sink_logits(self, layer: int) -> np.ndarray | None:
        """The logit [Hq] that joins each head's softmax with no value, if the model has one."""
        heads = self.layer(layer).q.shape[1]
        found = self._sink_logits.get(layer)
        return None if found is None else _arrays.checked_sink_logits(np.array(found, float), heads)

    def inputs(self, layer: int, step: int = -1) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """q [1, Hq, D] and k, v [1, Hkv, T, D] of one step, ready for `KVCache` and `decode`.

        If the model's scale is not the default 1 / sqrt(D), the difference is multiplied into q.
        Pass `sink_logits(layer)` on too.
        """
        step = check_integer("step", step, -len(self.positions), len(self.positions) - 1)
        q, k, v, scale = self.layer(layer)
        seen = self.positions[step] + 1
        factor = scale * q.shape[-1] ** 0.5
        query = q[step] if abs(factor - 1) < 1e-7 else q[step].astype(np.float32) * factor
        return query[None].copy(), k[None, :, :seen], v[None, :, :seen]

    def explain(self, config: Any, layer: int, step: int = -1) -> Any:
        """One step with everything in between, for a batch of this one text.

        `config` is a `Config`, for the reference's `Explanation`, or any rule that `methods.get`
        takes. A rule with state is first led through the earlier steps.
        """
        if isinstance(config, Config):
            arrays = self.inputs(layer, step)
            return reference.explain(*arrays, config, sink_logits=self.sink_logits(layer))
        from ffd_lab.methods.explained import explain

        return explain(self, config, layer, step)

    def find(self, phrase: str) -> list[range]:
        """The tokens of each place where `phrase` stands, in any letter case or line breaks.

        Unicode's equivalent forms match, and so do Arabic and Hebrew with or without their vowels.
        """
        if self.tokens is None:
            raise ValueError("this trace has no text to search")
        return places_of(phrase, self.tokens)

    def heads_attending(self, phrase: str) -> list[Attention]:
        """Each layer and query head with its weight on `phrase`, the strongest first.

        The weight is dense attention's on the phrase's first place, at the step where it is
        greatest. For another place, give more of the words around it.
        """
        if not (places := self.find(phrase)):
            raise ValueError(f"the trace's text does not hold {phrase!r}")
        found = []
        for layer in self.layers:
            for head, by_step in enumerate(self._weight_on(places[0], layer).T):
                found.append(Attention(layer, head, int(by_step.argmax()), float(by_step.max())))
        return sorted(found, key=lambda x: -x.weight)

    def text(self, start: int = 0, stop: int | None = None) -> str:
        """The text of tokens[start:stop], or "" if the trace has none."""
        return "".join((self.tokens or ())[start:stop])

    def save(self, path: PathLike) -> None:
        """Write a safetensors file, whole or not at all."""
        layers, scales = {}, {}
        for number in self.layers:
            q, k, v, scales[number] = self.layer(number)
            history = {"history": self.history(number)} if self.has_history else {}
            layers[number] = {"q": q, "k": k, "v": v, **history}
        header = file.Header(scales, list(self.positions), self.tokens, self.token_ids, self.info)
        file.write(path, header, layers, self._sink_logits)

    def __repr__(self) -> str:
        origin = self.info.get("model") or self.info.get("source")
        sizes = f"{max(self.positions) + 1:,} tokens, {len(self.positions)} steps"
        return f"Trace({origin}: layers {list(self.layers)}, {sizes})"

    def _weight_on(self, tokens: range, layer: int) -> np.ndarray:
        """Dense attention's weight on some tokens: [steps, Hq]."""
        q, k, _, scale = self.layer(layer)
        sink_logits = self.sink_logits(layer)
        group = q.shape[1] // len(k)
        found = np.empty(q.shape[:2])
        for index in range(len(k)):
            keys = k[index].astype(np.float64)
            heads = slice(index * group, (index + 1) * group)
            sinks = None if sink_logits is None else sink_logits[heads]
            for step, position in enumerate(self.positions):
                scores = scale * q[step, heads].astype(np.float64) @ keys[: position + 1].T
                weights = weights_with_sink(scores, sinks)
                found[step, heads] = weights[:, tokens.start : tokens.stop].sum(axis=1)
        return found


def check_trace(trace: Any) -> Trace:
    if not isinstance(trace, Trace):
        raise ValueError(
            "trace must be a Trace, from traces.load(path) or, for a file of your own arrays, "
            f"traces.from_file(path), got {trace!r}"
        )
    return trace


def from_arrays(
    q: Array | Mapping[int, Array],
    k: Array | Mapping[int, Array],
    v: Array | Mapping[int, Array],
    *,
    positions: Sequence[int] | None = None,
    scale: float | Mapping[int, float] | None = None,
    tokens: Sequence[str] | None = None,
    token_ids: Sequence[int] | None = None,
    info: Mapping[str, Any] | None = None,
    history: Array | Mapping[int, Array] | None = None,
    sink_logits: Array | Mapping[int, Array] | None = None,
) -> Trace:
    """A trace of q [steps, Hq, D] and k, v [Hkv, T, D], NumPy or torch, after RoPE.

    For several layers, pass dictionaries by layer number; plain arrays become layer 0. By default
    the steps are the last tokens. The trace shares the arrays' memory where it can. For `history`
    and `sink_logits`, see the trace's methods of those names.
    """
    qs, ks, vs = (x if isinstance(x, Mapping) else {0: x} for x in (q, k, v))
    scales = scale if isinstance(scale, Mapping) else dict.fromkeys(qs, scale)
    if not qs or not set(qs) == set(ks) == set(vs) == set(scales):
        found = ", ".join(str(list(x)) for x in (qs, ks, vs, scales))
        raise ValueError(f"q, k, v and scale must have the same layers, at least one, got {found}")
    layers = {
        check_integer("a layer", i, low=0): _layer(qs[i], ks[i], vs[i], scales[i]) for i in qs
    }
    sizes = {(len(layer.q), layer.k.shape[1]) for layer in layers.values()}
    if len(sizes) > 1:
        raise ValueError(f"all layers must have the same (steps, T), got {sorted(sizes)}")
    steps, length = sizes.pop()
    if positions is None and steps > length:
        raise ValueError(f"q [steps, Hq, D] has {steps} steps, but k has only T={length} tokens")
    positions = range(length - steps, length) if positions is None else positions
    header = _header(
        positions, tokens, token_ids, {"source": "arrays"} if info is None else info, steps, length
    )
    sinks = {}
    for i, x in (sink_logits if isinstance(sink_logits, Mapping) else {0: sink_logits}).items():
        if x is not None:
            heads = layers[check_choice("a layer in sink_logits", i, list(layers))].q.shape[1]
            sinks[i] = _arrays.checked_sink_logits(x, heads).tolist()
    if history is None:
        return Trace(sorted(layers), layers.__getitem__, *header, None, sinks)
    given = history if isinstance(history, Mapping) else {0: history}
    if set(given) != set(layers):
        raise ValueError(f"history must have the layers {list(layers)}, got {list(given)}")
    histories = {i: _history(given[i], layer.q, layer.k) for i, layer in layers.items()}
    return Trace(sorted(layers), layers.__getitem__, *header, histories.__getitem__, sinks)


def load(path: PathLike) -> Trace:
    """Open a trace that `Trace.save` wrote. Its layers are read when they are used."""
    opened = file.TraceFile(path)
    scales, positions, tokens, token_ids, info = opened.header
    with file.naming_the_file(path):
        header = _header(positions, tokens, token_ids, info, opened.steps, opened.length)
    history = partial(_read_history, opened) if opened.has_history else None
    trace = Trace(
        sorted(scales), partial(_read_layer, opened), *header, history, opened.sink_logits
    )
    trace._code = call("load", str(opened.path))
    return trace


def call(function: str, path: str, **options: Any) -> str:
    """The Python that reads a file again. Options that are None are left out."""
    given = [f"{name}={np.asarray(x).item()!r}" for name, x in options.items() if x is not None]
    return f"ffd.traces.{function}({', '.join([repr(path), *given])})"


def _read_history(opened: file.TraceFile, layer: int) -> np.ndarray:
    return opened.read(layer, "history")[0]


def _read_layer(opened: file.TraceFile, layer: int) -> Layer:
    q, k, v = opened.read(layer, "q", "k", "v")
    with file.naming_the_file(opened.path):
        return _layer(q, k, v, opened.header.scales[layer])


def _layer(q: Array, k: Array, v: Array, scale: float | None) -> Layer:
    _arrays.check_array("q", q, ("steps", "Hq", "D"))
    _arrays.check_keys_and_values(k, v, ("Hkv", "T", "D"))
    if q.shape[2] != k.shape[2] or q.shape[1] % k.shape[0]:
        raise ValueError(
            f"q [steps, Hq, D] must have the D of k [Hkv, T, D], and Hq a multiple of Hkv, got "
            f"{list(q.shape)} and {list(k.shape)}"
        )
    q, k, v = map(_arrays.to_numpy, (q, k, v))
    _arrays.check_finite("q", q, _arrays.KEY_LIMIT)
    _arrays.check_finite("k", k, _arrays.KEY_LIMIT)
    _arrays.check_finite("v", v, _arrays.VALUE_LIMIT)
    return Layer(q, k, v, check_scale(scale, q.shape[2]))


def _history(history: Array, q: np.ndarray, k: np.ndarray) -> np.ndarray:
    _arrays.check_array("history", history, ("steps", "Hkv", "T"))
    if tuple(history.shape) != (shape := (len(q), *k.shape[:2])):
        raise ValueError(
            f"history must have shape [steps, Hkv, T] = {list(shape)}, got {list(history.shape)}"
        )
    _arrays.check_finite("history", history, _arrays.VALUE_LIMIT)
    return _arrays.to_numpy(history)


def _header(
    positions: Any, tokens: Any, token_ids: Any, info: Any, steps: int, length: int
) -> tuple[Any, Any, Any, Any]:
    positions = check_integers("positions", positions, 0, length - 1, count=steps)
    if token_ids is not None:
        token_ids = check_integers("token_ids", token_ids, low=0, count=length)
    if tokens is not None:
        is_list = isinstance(tokens, Sequence | np.ndarray) and not isinstance(tokens, str)
        if not is_list or len(tokens) != length or not all(isinstance(t, str) for t in tokens):
            raise ValueError(f"tokens must be a list of T={length} strings")
    if not isinstance(info, Mapping):
        raise ValueError(f"info must be a dictionary, got {info!r}")
    return positions, tokens, token_ids, info

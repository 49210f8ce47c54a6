"""One step of a trace, worked out so that a new δ costs next to nothing."""

import numpy as np

from ffd_lab import reference
from ffd_lab.config import Config
from ffd_lab.methods.presets import Preset
from ffd_lab.methods.recorded import Recording
from ffd_lab.sweeps import unit
from ffd_lab.sweeps.metrics import METRICS
from ffd_lab.traces import Trace


class OneGroup:
    """Explains the KV head that a query head belongs to, and remembers the latest."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._latest: tuple[tuple, reference.Explanation] | None = None

    def explain(
        self, preset: str, delta: float, layer: int, head: int, step: int, **changes: int
    ) -> tuple[reference.Explanation, int]:
        """The explanation, and the head's number in it."""
        q, k, v = self._trace.inputs(layer, step)
        config, group = Config.preset(preset, delta, **changes), q.shape[1] // k.shape[1]
        index, within = divmod(head, group)
        key = preset, layer, index, step, changes
        if self._latest is None or self._latest[0] != key:
            arrays = q[:, index * group : (index + 1) * group], k[:, [index]], v[:, [index]]
            self._latest = key, reference.explain(*arrays, config)
        self._latest = key, self._latest[1].with_delta(config.delta)
        return self._latest[1], within


class Curves:
    """A sweep's metrics for all heads of some steps of a layer, at each stop of a δ slider."""

    def __init__(
        self, trace: Trace, layer: int, steps: list[int], preset: str, spacing: float
    ) -> None:
        self._place, self._preset = (trace, layer, steps), preset
        self._known: dict[float, np.ndarray] = {}
        self._measure(np.arange(0, 15.01, spacing).round(6).tolist())

    def at(self, delta: float) -> dict[str, np.ndarray]:
        """Each metric, as a mean over the steps: [Hq]."""
        return dict(zip(METRICS, self._by_step(delta).mean(axis=1).T, strict=True))

    def worst_step(self, delta: float, head: int) -> int:
        return int(self._by_step(delta)[head, :, METRICS.index("error")].argmax())

    def _by_step(self, delta: float) -> np.ndarray:
        if (delta := round(delta, 6)) not in self._known:
            self._measure([delta])
        return self._known[delta]

    def _measure(self, deltas: list[float]) -> None:
        recording = Recording.of(*self._place, history=False)
        rules = [Preset(delta, self._preset) for delta in deltas]
        found, failures = unit.measure(recording, rules, list(range(recording.arrays.q.shape[1])))
        if any(failures):
            raise ValueError(next(filter(None, failures)))
        self._known |= dict(zip(deltas, found, strict=True))

"""Find the dense forms that are fastest on a workload."""

import warnings

import numpy as np
import psutil
import torch

from ffd_lab import _arrays
from ffd_lab.bench import baselines
from ffd_lab.bench.clock import Clock, Contender, race
from ffd_lab.bench.workloads import WARM_TOKENS, Workload
from ffd_lab.reference.explain import relative_error

_FINALISTS = 2  # they run beside FFD, and the faster in that race is the baseline


class Rivals:
    """Screens every form and dtype, once for each size of problem."""

    def __init__(self, backend: str, clock: Clock) -> None:
        self._forms, self._clock = baselines.forms(backend), clock
        self._times: dict[tuple, dict[tuple[str, str], float]] = {}
        self._causes: dict[str, str] = {}

    def left_out(self) -> dict[str, str]:
        """The forms that have failed every time, with the first cause."""
        ran = {name for times in self._times.values() for name, _ in times}
        return {name: cause for name, cause in self._causes.items() if name not in ran}

    def screen(
        self, workload: Workload, truth: np.ndarray, batch: int
    ) -> dict[tuple[str, str], float]:
        """The best milliseconds of each (form, dtype) that fits, runs, and gives the answer."""
        size = (workload.q.shape, workload.k.shape, batch)
        if size not in self._times:
            times: dict[tuple[str, str], float] = {}
            for dtype in ("bfloat16", "float16", "float32"):
                if self._fits(workload, batch, dtype):
                    times |= self._screen_dtype(workload, truth, batch, dtype)
            if not times:
                raise ValueError(f"no dense form fits in memory at batch {batch} and this length")
            self._times[size] = times
        return self._times[size]

    def finalists(
        self, workload: Workload, times: dict[tuple[str, str], float], batch: int
    ) -> dict[str, Contender]:
        """The fastest forms, ready to race, by name."""
        found: dict[str, Contender] = {}
        data = {}
        for name, dtype in sorted(times, key=times.__getitem__)[:_FINALISTS]:
            if dtype not in data and (not found or self._fits(workload, batch, dtype)):
                data[dtype] = self._data(workload, batch, dtype)
            if dtype in data:
                found[f"{name} {dtype}"] = Contender(*(self._forms[name](*x) for x in data[dtype]))
        return found

    def _screen_dtype(
        self, workload: Workload, truth: np.ndarray, batch: int, dtype: str
    ) -> dict[tuple[str, str], float]:
        data, times = self._data(workload, batch, dtype), {}
        for name, form in self._forms.items():
            try:
                with warnings.catch_warnings(action="ignore"):
                    times[name, dtype] = self._time(Contender(*(form(*x) for x in data)), truth)
            except Exception as error:  # not every kernel takes every dtype, shape and card
                self._causes.setdefault(name, f"{type(error).__name__}: {error}".partition("\n")[0])
        return times

    def _time(self, contender: Contender, truth: np.ndarray) -> float:
        contender.warm_up()
        output, seconds = self._clock.seconds(contender.call)
        output = _arrays.to_numpy(output.float()).reshape(-1, *truth.shape[1:])
        if not relative_error(output, truth).mean() < 0.25:  # 16-bit scores can be this rough
            raise ValueError("its output is wrong")
        # A call of seconds is timed well enough once. On a GPU, it was compiling.
        once = seconds > 1 and self._clock.device == "cpu"
        return seconds * 1e3 if once else race(self._clock, [contender], rounds=3).min()

    def _data(self, workload: Workload, batch: int, dtype: str) -> list[list[torch.Tensor]]:
        """The inputs to time, and those to warm up on."""
        device = self._clock.device
        return [
            workload.tensors(batch, device, dtype),
            workload.tensors(1, device, dtype, WARM_TOKENS),
        ]

    def _fits(self, workload: Workload, batch: int, dtype: str) -> bool:
        free = psutil.virtual_memory().available
        if self._clock.device == "cuda":
            torch.cuda.empty_cache()
            free = torch.cuda.mem_get_info()[0]
        return 1.3 * 2 * batch * workload.k.size * _arrays.FLOATS[dtype].itemsize < free

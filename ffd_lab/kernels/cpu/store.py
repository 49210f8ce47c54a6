"""The CPU back end: the host's store, with the step handed to the compiled kernel."""

from threading import Lock

import numba
import numpy as np

from ffd_lab._arrays import Array, to_numpy
from ffd_lab.config import Config
from ffd_lab.kernels.cpu import kernel
from ffd_lab.kernels.cpu.lanes import Format
from ffd_lab.kernels.host import HostStore
from ffd_lab.kernels.store import Delta, Step

_KEYS_PER_THREAD = 1 << 17  # with fewer numbers to scan, waking a thread costs more than it saves
_THREADS = Lock()  # Numba's fallback thread pool aborts if two callers enter it


class CpuStore(HostStore):
    def __init__(self, config: Config, k: Array, dtype: str) -> None:
        super().__init__(config, k, dtype)
        self._settings = (
            config.bits,
            int(Format[config.residual]),
            int(Format[dtype]),
            config.block_size,
            kernel.PSEUDO_MAXIMA.index(config.pseudo_max),
            min(config.sink_tokens, 2**62),
            int(config.keep_last_page),
        )

    def step(self, q: Array, scale: float, delta: Delta) -> Step:
        config, paged, lengths = self.config, self.paged, self.lengths
        fields = (
            paged["codes"].array,
            paged["statistics"].array.view(np.uint8),
            paged["residual"].array,
            paged["v"].array.view(np.uint8),
            paged["means"].array.view(np.uint8),
            self.tail.view(np.uint8),
            np.array(lengths, np.int64),
            *self._settings,
        )
        heads, pages = (self.batch, self.kv_heads), max(lengths) // config.page_size
        groups = to_numpy(q).astype(np.float32, order="C").reshape(*heads, -1, self.head_dim)
        output = np.zeros(groups.shape, np.float32)
        mass = np.zeros(groups.shape[:3], np.float32)
        kept = np.zeros((pages, *heads, config.page_size // config.block_size), bool)
        deltas = np.empty(q.shape[1])
        deltas[:] = delta
        useful = min(pages, sum(lengths) * self.kv_heads * self.channels // _KEYS_PER_THREAD)
        if useful < 2:
            kernel.step(fields, groups, scale, deltas, 1, output, mass, kept)
        else:
            splits = min(useful, numba.get_num_threads())
            with _THREADS:
                kernel.step(fields, groups, scale, deltas, splits, output, mass, kept)

        def expand() -> tuple[np.ndarray, list[int]]:
            return kept.transpose(1, 2, 0, 3).reshape(*heads, pages * kept.shape[-1]), lengths

        skipped_mass = mass.reshape(self.batch, -1) if config.compensate else None
        return Step(output.reshape(q.shape), expand, skipped_mass)

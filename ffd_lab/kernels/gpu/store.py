"""The Triton back end: the cache as torch tensors, and the launches of its kernels."""

from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import numpy as np
import torch

from ffd_lab import _arrays
from ffd_lab._arrays import Array
from ffd_lab.config import Config
from ffd_lab.kernels.gpu import launches, tuning
from ffd_lab.kernels.gpu.device import device_for
from ffd_lab.kernels.gpu.pages import Cache
from ffd_lab.kernels.gpu.shape import Shape, shape_for
from ffd_lab.kernels.store import Delta, Step, Store, raise_faults

_ALIGNMENT = 16  # Triton compiles a kernel of its own for addresses that are multiples of it
_PAGED = ("v", "residual", "codes", "statistics", "units", "means")


class TritonStore(Store):
    """Codes are int16 [pages, B, Hkv, word_rows, C], as `Shape` explains."""

    def __init__(self, config: Config, k: Array, dtype: str, device: Any = None) -> None:
        super().__init__(config, k, dtype)
        self.device = device or device_for(k.device if _arrays.on_gpu(k) else None)
        shapes, stored = self.page_shapes(), getattr(torch, dtype)
        heads, shape = (self.batch, self.kv_heads), self.shape()
        self._shape = shape
        table = (shape.word_rows, self.channels)[:: -1 if shape.by_channel else 1]
        self.tensors = Cache(
            codes=self._empty((0, *heads, *table), torch.int16),
            statistics=self._empty((0, *shapes["statistics"]), torch.float16),
            residual=self._empty((0, *shapes["residual"]), torch.int8),
            v=self._empty((0, *shapes["v"]), torch.int8 if shape.int8_values else stored),
            units=self._empty((0, *shapes["units"]), torch.bfloat16),
            means=self._empty((0, *shapes["means"]), stored),
            tail=self._empty(shapes["v"], stored),
            sink=self._empty((*heads, shape.exact_keys, self.channels), stored),
            value_sum=self._empty((*heads, self.channels * shape.one_mean)).zero_(),
            lengths=self._empty((self.batch,), torch.int32).zero_(),
            faults=self._empty((self.batch,), torch.int32).zero_(),
        )
        self.launch: tuning.Launch | None = None  # in place of the tuned one
        self._in_a_graph = False  # whether a CUDA graph holds the tensors' addresses
        self._graph_appends = False  # whether the lengths can change without the host's knowledge
        self.__setstate__({})

    def current_lengths(self) -> list[int]:
        if self._graph_appends and not _arrays.in_graph_capture(self.tensors.lengths):
            self.lengths, self._graph_appends = self.tensors.lengths.tolist(), self._in_a_graph
        if self._alarm_on_host[0]:
            raise_faults(self.tensors.faults.tolist())
        return self.lengths

    def leave_graph(self) -> None:
        self._in_a_graph = False

    def __getstate__(self) -> dict[str, Any]:
        own = ("alarm", "_alarm_on_host", "_prepared")
        shared = {name: x for name, x in vars(self).items() if name not in own}
        return shared | {"_in_a_graph": False}  # a copy is free to move

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.alarm = self.device.flag()  # raised by the first append that finds a fault
        self._alarm_on_host = self.alarm.numpy()
        self._prepared: dict[str, tuple[tuple, Callable]] = {}

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        capturing = _arrays.in_graph_capture(self.tensors.lengths)
        if capturing and min(counts) != max(counts):
            raise ValueError("lengths cannot differ between sequences in a CUDA graph")
        # The host does not wait for a decode step's token. The kernel checks it too.
        if not (capturing or (_arrays.on_gpu(k) and k.shape[2] == 1)):
            _arrays.check_tokens(k, v, counts)
        k, v = self._argument(self._here(k)), self._argument(self._here(v))
        key = *counts, k.stride(), v.stride(), k.data_ptr() % _ALIGNMENT, v.data_ptr() % _ALIGNMENT
        with self.device.current():
            self._launcher("append", key, capturing, launches.of_append, k, v, counts)(k, v)
        if capturing:  # nothing has run yet
            self._graph_appends = True
        else:
            self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]

    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        if not _arrays.on_gpu(q):
            _arrays.check_finite("q", q, _arrays.KEY_LIMIT)
        given, deltas = self._here(q).contiguous(), delta if type(delta) is tuple else (delta,)
        q, heads = self._argument(given), q.shape[1]
        if sink_logits is not None:
            if not _arrays.on_gpu(sink_logits):
                _arrays.checked_sink_logits(sink_logits, heads)
            sink_logits = self._here(sink_logits).detach().to(torch.float32, copy=True)  # aligned
        key = heads, q.dtype, q.data_ptr() % _ALIGNMENT, len(deltas), self.launch, type(sink_logits)
        capturing = _arrays.in_graph_capture(self.tensors.lengths)
        with self.device.current():
            launch = self._launcher("step", key, capturing, TritonStore._prepare_step, heads)
            output, marks, tallies, mass = launch(q, scale, deltas, sink_logits)
        output = output if q is given else output.view(given.dtype)
        kept = partial(_expand_marks, marks, tallies, self._shape)
        return Step(output, kept, tallies, self.kv_heads, mass)

    def _prepare_step(self, heads: int) -> Callable:
        shape = self.shape(heads // self.kv_heads)
        tuned = self.launch or tuning.launch_for(self.device.name, shape, self.dtype, self.batch)
        return launches.of_step(self, heads, tuned)

    def _launcher(
        self, name: str, key: tuple, capturing: bool, prepare: Callable, *arguments: Any
    ) -> Callable:
        """The last one of that name, if it was prepared for this key, thread and stream."""
        if capturing:  # a graph gets working memory of its own
            self._in_a_graph = True
            return prepare(self, *arguments)
        key += get_ident(), self.device.stream()
        if (found := self._prepared.get(name)) is None or found[0] != key:
            found = self._prepared[name] = key, prepare(self, *arguments)
        return found[1]

    def select(self, sequences: list[int]) -> None:
        if self._in_a_graph:
            raise ValueError("the cache cannot be reordered while a CUDA graph uses it")
        index = torch.tensor(sequences, device=self.device.torch_device)
        self._prepared.clear()
        fields = self.tensors._asdict().items()
        self.tensors = Cache._make(x.index_select(int(name in _PAGED), index) for name, x in fields)
        self.batch, self.lengths = len(sequences), [self.lengths[b] for b in sequences]

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        for b, keys in tails.items():
            self.tensors.tail[b, :, : keys.shape[1], : self.head_dim] = self._here(keys)
        self.tensors.lengths.copy_(torch.tensor(lengths))
        size, tensors = self.config.page_size, self.tensors
        for b, (old, new) in enumerate(zip(self.lengths, lengths, strict=True)):
            if self._shape.one_mean and new // size != old // size:
                values = tensors.v[: new // size, b].float()
                if self._shape.int8_values:
                    values *= tensors.units[: new // size, b]
                tensors.value_sum[b] = values.sum(dim=(0, 2))
        self.lengths = lengths

    def shape(self, group: int = 1) -> Shape:
        sizes = self.kv_heads, group, self.head_dim, self.channels
        return shape_for(self.config, *sizes, self.device.has_ptx)

    def arguments(self) -> Cache:
        """The tensors as kernels take them."""
        return Cache._make(map(self._argument, self.tensors))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.torch_device)

    def _here(self, x: Array) -> torch.Tensor:
        where = self.device.torch_device
        if isinstance(x, torch.Tensor) and x.device == where and x.dtype != torch.float64:
            return x
        x = _arrays.to_tensor(x)
        return x.to(where, torch.float32 if x.dtype == torch.float64 else None)

    def _argument(self, x: torch.Tensor) -> torch.Tensor:
        lacking = x.dtype == torch.bfloat16 and not self.device.has_bfloat16
        return x.view(torch.int16) if lacking else x

    def _grow(self, pages: int) -> None:
        if self._in_a_graph or _arrays.in_graph_capture(self.tensors.lengths):
            raise ValueError(
                "the cache is full, and cannot move while a CUDA graph uses it: "
                "reserve more tokens before capturing, or go on with a deep copy"
            )
        self._prepared.clear()
        for name in _PAGED:
            old = getattr(self.tensors, name)
            new = self._empty((pages, *old.shape[1:]), old.dtype)
            new[: self.capacity] = old[: self.capacity]
            self.tensors = self.tensors._replace(**{name: new})

    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        return _arrays.to_numpy(getattr(self.tensors, name)[index])

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        bits, codes = self.config.bits, codes.mT if self._shape.by_channel else codes
        planes = [(codes >> shift) & (2**bits - 1) for shift in range(0, 16, bits)]
        return np.concatenate(planes, axis=-2).astype(np.uint8)


def _expand_marks(marks: torch.Tensor, tallies: torch.Tensor, shape: Shape) -> np.ndarray:
    """Marks [pages, rows, blocks_in_tile] -> bool [B, Hkv, blocks]."""
    pages = np.array(lengths := tallies[:, 0].tolist()) // shape.page
    raise_faults([-min(0, length) for length in lengths])
    by_row = _arrays.to_numpy(marks[: pages.max()]).swapaxes(0, 1)
    tile = np.arange(0, shape.tiles, max(1, shape.block // shape.tile))
    bits = ((by_row[:, :, None, :] >> tile[:, None]) & 1).astype(bool)
    kept = bits.reshape(len(lengths), shape.kv_heads, pages.max(), shape.page // shape.block)
    kept &= (np.arange(pages.max()) < pages[:, None])[:, None, :, None]  # the rest was not written
    return kept.reshape(*kept.shape[:2], pages.max() * kept.shape[-1])

"""The Triton back end: the cache as torch tensors, and the launches of its kernels."""

from functools import partial
from typing import Any

import numpy as np
import torch

from ffd_lab import _arrays
from ffd_lab._arrays import Array
from ffd_lab.config import Config
from ffd_lab.kernels.gpu import append, kernel, softmax, threshold, tuning
from ffd_lab.kernels.gpu.device import device_for
from ffd_lab.kernels.gpu.pages import Cache
from ffd_lab.kernels.gpu.shape import Shape, shape_for
from ffd_lab.kernels.store import Delta, Step, Store

_PAGED = ("v", "residual", "codes", "statistics", "units", "means")


class TritonStore(Store):
    """Codes are int16 [pages, B, Hkv, word_rows, C], as `Shape` explains."""

    def __init__(self, config: Config, k: Array, dtype: str, device: Any = None) -> None:
        super().__init__(config, k, dtype)
        self.device = device or device_for(k.device if _arrays.on_gpu(k) else None)
        shapes, stored = self.page_shapes(), getattr(torch, dtype)
        heads, shape = (self.batch, self.kv_heads), self.shape()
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
        self._deltas: dict[tuple[float, ...], torch.Tensor] = {}
        self._in_a_graph = False  # whether a CUDA graph holds the tensors' addresses
        self._graph_appends = False  # whether the lengths can change without the host's knowledge

    def current_lengths(self) -> list[int]:
        if self._graph_appends and not _arrays.in_graph_capture(self.tensors.lengths):
            self._raise_faults()
            self.lengths = self.tensors.lengths.tolist()
        return self.lengths

    def leave_graph(self) -> None:
        self._in_a_graph = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_in_a_graph": False}  # a copy is free to move

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        capturing = _arrays.in_graph_capture(self.tensors.lengths)
        tokens, ragged = max(counts), None
        if min(counts) != tokens:
            if capturing:
                raise ValueError("lengths cannot differ between sequences in a CUDA graph")
            ragged = torch.tensor(counts, dtype=torch.int32, device=self.device.torch_device)
        k, v, cache = self._argument(self._here(k)), self._argument(self._here(v)), self._cache()
        rows = self.batch * self.kv_heads
        pages = (tokens + self.config.page_size - 2) // self.config.page_size + 1
        self.device.launch(
            append.append_kernel,
            (pages * rows, self.channels // append.CHANNELS.value),
            *(cache, k, k.stride(), v, v.stride(), ragged, tokens, self.capacity, rows),
            self.shape().constants,
            enable_fp_fusion=False,
        )
        self.device.launch(append.advance_kernel, (self.batch,), cache, ragged, tokens, num_warps=1)
        if capturing:  # nothing has run yet
            self._in_a_graph = self._graph_appends = True
        else:
            self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]

    def step(self, q: Array, scale: float, delta: Delta) -> Step:
        self._in_a_graph |= _arrays.in_graph_capture(self.tensors.lengths)
        q, rows = self._here(q).contiguous(), self.batch * self.kv_heads
        heads = self.batch * q.shape[1]
        shape = self.shape(heads // rows)
        tuned = self.launch or tuning.launch_for(self.device.name, shape, self.dtype)
        warps, resident, registers = tuned
        # From the capacity and not the length, so that a graph stays right as the sequence grows.
        splits = max(1, min(self.capacity - 1, resident * self.device.processors // (warps * rows)))
        skipped, mass, skipped_parts = None, None, 0
        if self.config.compensate:
            skipped = self._empty((self.capacity, rows, shape.padded_group))
            mass = self._empty(q.shape[:2])
            skipped_parts = min(
                self.capacity // shape.tile // 2 + 1, softmax.MOST_SKIPPED_PARTS.value
            )
        count = shape.end_parts + splits + skipped_parts
        parts = tuple(self._empty((heads, count, n)) for n in (1, 1, shape.padded_channels))
        maxima = self._empty((rows, shape.pieces, shape.padded_group))
        marks = self._empty((self.capacity, rows, shape.blocks_in_tile), torch.int32)
        output, lengths = torch.empty_like(q), torch.empty_like(self.tensors.lengths)

        cache, query, launch = self._cache(), self._argument(q), self.device.launch
        chosen = (
            self._empty((rows, shape.padded_channels), torch.int32) if shape.by_channel else None
        )
        if shape.by_channel:
            launch(threshold.choose_kernel, (rows,), cache, query, chosen, shape.constants)
        ends = cache, query, chosen, scale, maxima, parts, count, shape.constants
        launch(threshold.ends_kernel, (rows, shape.pieces), *ends, num_warps=warps)
        fused = (
            cache,
            query,
            chosen,
            scale,
            *self._delta(delta),
            maxima,
            marks,
            skipped,
            parts,
            count,
            shape.constants,
        )
        launch(kernel.split_kernel, (rows, splits), *fused, num_warps=warps, maxnreg=registers)
        if skipped_parts:
            rest = cache, skipped, parts, count, shape.constants
            launch(kernel.compensate_kernel, (rows, skipped_parts), *rest, num_warps=warps)
        merge = cache, parts, count, self._argument(output), lengths, mass, skipped_parts
        launch(softmax.merge_kernel, (heads, self.channels // 16), *merge, shape.constants)
        return Step(output, partial(_expand_marks, marks, lengths, shape), mass)

    def select(self, sequences: list[int]) -> None:
        if self._in_a_graph:
            raise ValueError("the cache cannot be reordered while a CUDA graph uses it")
        index = torch.tensor(sequences, device=self.device.torch_device)
        fields = self.tensors._asdict().items()
        self.tensors = Cache._make(x.index_select(int(name in _PAGED), index) for name, x in fields)
        self.batch, self.lengths = len(sequences), [self.lengths[b] for b in sequences]

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        for b, keys in tails.items():
            self.tensors.tail[b, :, : keys.shape[1], : self.head_dim] = self._here(keys)
        self.tensors.lengths.copy_(torch.tensor(lengths))
        size, tensors = self.config.page_size, self.tensors
        for b, (old, new) in enumerate(zip(self.lengths, lengths, strict=True)):
            if self.shape().one_mean and new // size != old // size:
                values = tensors.v[: new // size, b].float()
                if self.shape().int8_values:
                    values *= tensors.units[: new // size, b]
                tensors.value_sum[b] = values.sum(dim=(0, 2))
        self.lengths = lengths

    def _raise_faults(self) -> None:
        for sequence, fault in enumerate(self.tensors.faults.tolist()):
            if fault:
                no_room = fault == append.NO_ROOM.value
                cause = "more tokens than were reserved" if no_room else "k or v that is not finite"
                raise ValueError(f"a CUDA graph appended {cause} to sequence {sequence}")

    def shape(self, group: int = 1) -> Shape:
        sizes = self.kv_heads, group, self.head_dim, self.channels
        return shape_for(self.config, *sizes, self.device.has_ptx)

    def _delta(self, delta: Delta) -> tuple[float, torch.Tensor | None]:
        if isinstance(delta, float):
            return delta, None
        if delta not in self._deltas:  # copied to the device once, and kept for any graph
            if not self._in_a_graph:
                self._deltas.clear()
            self._deltas[delta] = torch.tensor(
                delta, dtype=torch.float32, device=self.device.torch_device
            )
        return 0.0, self._deltas[delta]

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.torch_device)

    def _here(self, x: Array) -> torch.Tensor:
        x = _arrays.to_tensor(x)
        return x.to(self.device.torch_device, torch.float32 if x.dtype == torch.float64 else None)

    def _argument(self, x: torch.Tensor) -> torch.Tensor:
        lacking = x.dtype == torch.bfloat16 and not self.device.has_bfloat16
        return x.view(torch.int16) if lacking else x

    def _cache(self) -> Cache:
        return Cache._make(map(self._argument, self.tensors))

    def _grow(self, pages: int) -> None:
        if self._in_a_graph or _arrays.in_graph_capture(self.tensors.lengths):
            raise ValueError(
                "the cache is full, and cannot move while a CUDA graph uses it: "
                "reserve more tokens before capturing, or go on with a deep copy"
            )
        for name in _PAGED:
            old = getattr(self.tensors, name)
            new = self._empty((pages, *old.shape[1:]), old.dtype)
            new[: self.capacity] = old[: self.capacity]
            self.tensors = self.tensors._replace(**{name: new})

    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        return _arrays.to_numpy(getattr(self.tensors, name)[index])

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        bits, codes = self.config.bits, codes.mT if self.shape().by_channel else codes
        planes = [(codes >> shift) & (2**bits - 1) for shift in range(0, 16, bits)]
        return np.concatenate(planes, axis=-2).astype(np.uint8)


def _expand_marks(
    marks: torch.Tensor, on_device: torch.Tensor, shape: Shape
) -> tuple[np.ndarray, list[int]]:
    """Marks [pages, rows, blocks_in_tile] -> bool [B, Hkv, blocks]."""
    pages = np.array(lengths := on_device.tolist()) // shape.page
    by_row = _arrays.to_numpy(marks[: pages.max()]).swapaxes(0, 1)
    tile = np.arange(0, shape.tiles, max(1, shape.block // shape.tile))
    bits = ((by_row[:, :, None, :] >> tile[:, None]) & 1).astype(bool)
    kept = bits.reshape(len(lengths), shape.kv_heads, pages.max(), shape.page // shape.block)
    kept &= (np.arange(pages.max()) < pages[:, None])[:, None, :, None]  # the rest was not written
    return kept.reshape(*kept.shape[:2], pages.max() * kept.shape[-1]), lengths

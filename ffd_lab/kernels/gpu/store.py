"""The Triton back end: the cache as torch tensors, and the launches of its kernels.

Launches are prepared once, and then cost little Python.
"""

import json
import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ffd_lab import _arrays, _legacy
from ffd_lab._arrays import Array
from ffd_lab._checks import warn
from ffd_lab._files import read_text, replacing
from ffd_lab.config import Config
from ffd_lab.kernels.gpu import append, kernel
from ffd_lab.kernels.gpu.device import Device, device_for
from ffd_lab.kernels.gpu.pages import Shape, Tensors, shape_for
from ffd_lab.kernels.store import Delta, PackedStore, Step, raise_faults

_ALIGNMENT = 16  # Triton compiles a kernel of its own for addresses that are multiples of it
_MOST_REGISTERS = 255
_MOST_SKIPPED_PARTS = 64
# What a step's kernels give: the output, the marks, the tallies, and any skipped mass.
_Outputs = tuple[Tensor, Tensor, Tensor, Tensor | None]
_PAGED = ("v", "residual", "codes", "statistics", "units", "means")
_TUNING_VERSION = 2


class Launch(NamedTuple):
    """How the fused kernel is launched."""

    warps: int  # in a program
    warps_per_processor: int  # sets the number of splits
    registers: int | None = None  # a cap for each thread, which lets more warps run at once


class TritonStore(PackedStore):
    """torch tensors, with codes as int16 [pages, B, Hkv, word_rows, C], as `Shape` explains."""

    def __init__(self, config: Config, k: Array, dtype: str, device: Device | None = None) -> None:
        super().__init__(config, k, dtype)
        self.device = device or device_for(k.device if _arrays.on_gpu(k) else None)
        shapes = self.page_shapes()
        stored = getattr(torch, dtype)
        heads = self.batch, self.kv_heads
        shape = self._shape = self.shape()
        table = shape.word_rows, self.channels
        if shape.by_channel:
            table = table[::-1]
        self.tensors = Tensors(
            codes=self._empty((0, *heads, *table), torch.int16),
            statistics=self._empty((0, *shapes["statistics"]), torch.float16),
            residual=self._empty((0, *shapes["residual"]), torch.int8),
            v=self._empty((0, *shapes["v"]), torch.int8 if shape.int8_values else stored),
            units=self._empty((0, *shapes["units"]), torch.bfloat16),
            means=self._empty((0, *shapes["means"]), stored),
            tail=self._empty(shapes["v"], stored),
            sink=self._empty((*heads, shape.exact_keys, self.channels), stored),
            value_sum=self._empty((*heads, self.channels if shape.one_mean else 0)).zero_(),
            lengths=self._empty((self.batch,), torch.int32).zero_(),
            faults=self._empty((self.batch,), torch.int32).zero_(),
        )
        self.launch: Launch | None = None  # in place of the tuned one
        self._in_a_graph = False  # whether a CUDA graph holds the tensors' addresses
        self._graph_appends = False  # whether the lengths can change without the host's knowledge
        self.__setstate__({})

    def current_lengths(self) -> list[int]:
        if self._graph_appends and not _arrays.in_graph_capture(self.tensors.lengths):
            self.lengths = self.tensors.lengths.tolist()
            self._graph_appends = self._in_a_graph
        if self._alarm_on_host[0]:
            raise_faults(self.tensors.faults.tolist())
        return self.lengths

    def leave_graph(self) -> None:
        self._in_a_graph = False

    def __getstate__(self) -> dict[str, Any]:
        own = ("_alarm", "_alarm_on_host", "_prepared")
        shared = {name: x for name, x in vars(self).items() if name not in own}
        return shared | {"_in_a_graph": False}  # a copy is free to move

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._alarm = self.device.flag()  # raised by the first append that finds a fault
        self._alarm_on_host = self._alarm.numpy()
        self._prepared: dict[str, tuple[tuple, Callable]] = {}

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        capturing = _arrays.in_graph_capture(self.tensors.lengths)
        if capturing and min(counts) != max(counts):
            raise ValueError("lengths cannot differ between sequences in a CUDA graph")
        # The host does not wait for a decode step's token. The kernel checks it too.
        if not (capturing or (_arrays.on_gpu(k) and k.shape[2] == 1)):
            _arrays.check_tokens(k, v, counts)
        k, v = self._argument(self._on_device(k)), self._argument(self._on_device(v))
        key = *counts, k.stride(), v.stride(), k.data_ptr() % _ALIGNMENT, v.data_ptr() % _ALIGNMENT
        with self.device.current():
            self._launcher("append", key, capturing, self._prepare_append, k, v, counts)(k, v)
        if capturing:  # nothing has run yet
            self._graph_appends = True
        else:
            self.lengths = [length + n for length, n in zip(self.lengths, counts, strict=True)]

    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        if not _arrays.on_gpu(q):
            _arrays.check_finite("q", q, _arrays.KEY_LIMIT)
        given = self._on_device(q).contiguous()
        deltas = delta if type(delta) is tuple else (delta,)
        heads = q.shape[1]
        q = self._argument(given)
        if sink_logits is not None:
            if not _arrays.on_gpu(sink_logits):
                _arrays.checked_sink_logits(sink_logits, heads)
            # A copy is aligned.
            sink_logits = self._on_device(sink_logits).detach().to(torch.float32, copy=True)
        key = heads, q.dtype, q.data_ptr() % _ALIGNMENT, len(deltas), self.launch, type(sink_logits)
        capturing = _arrays.in_graph_capture(self.tensors.lengths)
        with self.device.current():
            launch = self._launcher("step", key, capturing, self._prepare_step, heads)
            output, marks, tallies, mass = launch(q, scale, deltas, sink_logits)
        output = output if q is given else output.view(given.dtype)
        kept = partial(_expand_marks, marks, tallies, self._shape)
        return Step(output, kept, tallies, self.kv_heads, mass)

    def _prepare_step(self, query_heads: int) -> Callable[..., _Outputs]:
        """A step's launches, as a function whose calls share working memory."""
        cache, bind, empty = self._arguments(), self.device.bind, self._empty
        batch, pages = self.batch, self.capacity
        rows, heads = batch * self.kv_heads, batch * query_heads
        shape = self.shape(query_heads // self.kv_heads)
        S = shape.constants
        tuned = self.launch or launch_for(self.device.name, shape, self.dtype, batch)
        warps, resident, registers = tuned
        # From the capacity and not the length, so that a graph stays right as the sequence grows.
        splits = max(1, min(pages - 1, resident * self.device.processors // (warps * rows)))
        rest = 0  # softmax parts for the skipped tokens
        if shape.compensate:
            rest = min(pages // shape.tile // 2 + 1, _MOST_SKIPPED_PARTS)
        count = shape.end_parts + splits + rest
        parts = tuple(empty((heads, count, n)) for n in (1, 1, shape.padded_channels, 1)), count
        maxima = empty((rows, shape.pieces, shape.padded_group))
        skipped = empty((pages, rows, shape.padded_group)) if shape.compensate else None
        chosen = empty((rows, shape.padded_channels), torch.int32) if shape.by_channel else None

        choose = bind(kernel.choose_kernel, (rows,), cache, chosen, S)
        known = cache, chosen, maxima
        # With no limit named, it may spill to keep to 128 registers.
        limits = {"num_warps": warps, "maxnreg": _MOST_REGISTERS}
        ends = bind(kernel.ends_kernel, (rows, shape.pieces), *known, *parts, S, **limits)
        tuning = {"num_warps": warps, "maxnreg": registers}
        split = bind(kernel.split_kernel, (rows, splits), *known, skipped, *parts, S, **tuning)
        compensate = bind(
            kernel.compensate_kernel, (rows, rest), cache, skipped, *parts, S, num_warps=warps
        )
        merge = bind(kernel.merge_kernel, (heads, self.channels // 16), cache, *parts, S)

        def launch(q: Tensor, scale: float, deltas: tuple, sink_logits: Tensor | None) -> _Outputs:
            output = torch.empty_like(q)
            tallies = empty((batch, 3), torch.int32)
            marks = empty((pages, rows, shape.blocks_in_tile), torch.int32)
            mass = empty((batch, query_heads)) if self.config.estimates_skipped else None
            if shape.by_channel:
                choose(q)
            ends(q, scale, tallies)
            split(q, scale, deltas, marks)
            if shape.compensate:
                compensate()
            merge(output, mass, sink_logits, marks, tallies)
            return output, marks, tallies, mass

        return launch

    def _prepare_append(self, k: Tensor, v: Tensor, counts: list[int]) -> Callable[..., None]:
        """An append's launches, for these counts and the strides of k and v [B, Hkv, T, D]."""
        cache, bind = self._arguments(), self.device.bind
        tokens = max(counts)
        ragged = None
        if min(counts) != tokens:
            ragged = torch.tensor(counts, dtype=torch.int32, device=self.device.torch_device)
        rows = self.batch * self.kv_heads
        pages = (tokens + self.config.page_size - 2) // self.config.page_size + 1
        fill = bind(
            append.append_kernel,
            (pages * rows, self.channels // append.CHANNELS.value),
            *(k.stride(), v.stride(), cache, ragged, tokens, self.capacity, rows),
            self._shape.constants,
            enable_fp_fusion=False,
        )
        advance = bind(
            append.advance_kernel, (self.batch,), cache, ragged, tokens, self._alarm, num_warps=1
        )

        def launch(k: Tensor, v: Tensor) -> None:
            fill(k, v)
            advance()

        return launch

    def _launcher(
        self, name: str, key: tuple, capturing: bool, prepare: Callable, *arguments: Any
    ) -> Callable:
        """`prepare(*arguments)`, or what it last gave for this name, key, thread and stream."""
        if capturing:  # a graph gets working memory of its own
            self._in_a_graph = True
            return prepare(*arguments)
        key += get_ident(), self.device.stream()
        if (found := self._prepared.get(name)) is None or found[0] != key:
            found = self._prepared[name] = key, prepare(*arguments)
        return found[1]

    def _gather(self, sequences: list[int]) -> None:
        if self._in_a_graph:
            raise ValueError("the cache cannot be reordered while a CUDA graph uses it")
        index = torch.tensor(sequences, device=self.device.torch_device)
        self._prepared.clear()
        fields = self.tensors._asdict().items()
        self.tensors = Tensors._make(
            x.index_select(int(name in _PAGED), index) for name, x in fields
        )

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        for b, keys in tails.items():
            self.tensors.tail[b, :, : keys.shape[1], : self.head_dim] = self._on_device(keys)
        self.tensors.lengths.copy_(torch.tensor(lengths))
        size = self.config.page_size
        for b, (old, new) in enumerate(zip(self.lengths, lengths, strict=True)):
            if self._shape.one_mean and new // size != old // size:
                values = self.tensors.v[: new // size, b].float()
                if self._shape.int8_values:
                    values *= self.tensors.units[: new // size, b]
                self.tensors.value_sum[b] = values.sum(dim=(0, 2))
        self.lengths = lengths

    def shape(self, group: int = 1) -> Shape:
        """What the kernels are compiled for, with `group` query heads to a KV head."""
        sizes = self.kv_heads, group, self.head_dim, self.channels
        cores = self.device.has_tensor_cores
        prefetches = self.device.has_ptx and cores  # without those, no register is to spare
        return shape_for(self.config, *sizes, prefetches, cores)

    def _arguments(self) -> Tensors:
        """The tensors as kernels take them."""
        return Tensors._make(map(self._argument, self.tensors))

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device.torch_device)

    def _on_device(self, x: Array) -> Tensor:
        where = self.device.torch_device
        if isinstance(x, Tensor) and x.device == where and x.dtype != torch.float64:
            return x
        x = _arrays.to_tensor(x)
        return x.to(where, torch.float32 if x.dtype == torch.float64 else None)

    def _argument(self, x: Tensor) -> Tensor:
        """The tensor as a kernel takes it: bfloat16 goes as int16 to a device that lacks it."""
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
        bits = self.config.bits
        codes = codes.mT if self._shape.by_channel else codes
        planes = [(codes >> shift) & (2**bits - 1) for shift in range(0, 16, bits)]
        return np.concatenate(planes, axis=-2).astype(np.uint8)


def _expand_marks(marks: Tensor, tallies: Tensor, shape: Shape) -> np.ndarray:
    """Marks [pages, rows, blocks_in_tile] -> bool [B, Hkv, blocks]."""
    lengths = tallies[:, 0].tolist()
    pages = np.array(lengths) // shape.page
    raise_faults([-min(0, length) for length in lengths])
    by_row = _arrays.to_numpy(marks[: pages.max()]).swapaxes(0, 1)
    tile = np.arange(0, shape.tiles, max(1, shape.block // shape.tile))
    bits = ((by_row[:, :, None, :] >> tile[:, None]) & 1).astype(bool)
    kept = bits.reshape(len(lengths), shape.kv_heads, pages.max(), shape.page // shape.block)
    kept &= (np.arange(pages.max()) < pages[:, None])[:, None, :, None]  # the rest was not written
    return kept.reshape(*kept.shape[:2], pages.max() * kept.shape[-1])


# Tuning, which is kept in a file by card and shape.


def launch_for(card: str, shape: Shape, dtype: str, batch: int = 1) -> Launch:
    """The launch that `ffd-lab gpu-check` found best on this card, or else the default."""
    tuned = _read_tuning(tuning_path()).get(_tuning_key(card, shape, dtype, batch))
    return tuned or _default_launch(shape, dtype)


def candidate_launches(shape: Shape, dtype: str) -> list[Launch]:
    """The launches to tune among. None caps registers: the kernel spills under any useful cap."""
    warps = _default_launch(shape, dtype).warps
    return [Launch(n, resident) for n in (warps, 2 * warps) for resident in (8, 4, 12, 16, 32)]


def save_tuning(card: str, shape: Shape, dtype: str, launch: Launch, batch: int = 1) -> None:
    launches = _read_tuning(tuning_path()) | {_tuning_key(card, shape, dtype, batch): launch}
    tuning_path().parent.mkdir(parents=True, exist_ok=True)
    with replacing(tuning_path()) as draft:
        draft.write_text(json.dumps({"version": _TUNING_VERSION, "launches": launches}, indent=1))
    _read_tuning.cache_clear()


def tuning_path() -> Path:
    name = os.environ.get("FFD_LAB_TUNING", "~/.cache/ffd_lab/tuning.json")
    return Path(os.path.expanduser(name))


def _default_launch(shape: Shape, dtype: str) -> Launch:
    """The fewest warps whose registers hold a program's tensors, and one full wave of programs.

    A multiprocessor has registers for 8 warps that take all they can.
    """
    if not shape.tensor_cores:  # each product is then spread over all the threads' registers
        return Launch(8, 8)
    load = shape.padded_channels * max(shape.tile // 16, shape.padded_group // 4) // 128
    return Launch(min(8, max(1, load * (4 if dtype == "float32" else 1))), 8)


def _tuning_key(card: str, shape: Shape, dtype: str, batch: int) -> str:
    sizes = f"G {shape.padded_group}, D {shape.channels}, page {shape.page}, {shape.bits} bits"
    value_bits = 8 if shape.int8_values else 32 if dtype == "float32" else 16
    batches = 2 ** (batch.bit_length() - 1)  # those up to the next power of two count as one
    key = f"{card}: {sizes}, {value_bits}-bit values, batch {batches}, blocks of {shape.block}"
    if shape.compensate:
        key += ", compensated"
    if shape.sample:
        key += ", sampled"
    if shape.by_channel:
        key += f", {shape.scanned} channels scanned"
    return key


@cache
def _read_tuning(file: Path) -> dict[str, Launch]:
    if not os.path.exists(file):
        return {}
    try:
        stored = json.loads(read_text(file))
        if stored["version"] not in (1, _TUNING_VERSION):
            raise ValueError(f"it has format version {stored['version']}")
        launches = stored["launches"].items()
        return {_legacy.tuning_key(key, stored["version"]): Launch(*x) for key, x in launches}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        warn(f"ignoring the tuning in {file}: {error}")
        return {}

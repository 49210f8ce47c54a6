"""The CPU back end: a cache in main memory, and the compiling and running of its programs."""

import ctypes
import math
import os
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, lru_cache, partial
from pickle import UnpicklingError
from threading import Lock, local
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir as llvm_ir
from numba.extending import intrinsic

from ffd_lab import _about, _arrays
from ffd_lab._arrays import FLOATS, KEY_LIMIT, Array, to_numpy
from ffd_lab.config import Config
from ffd_lab.kernels.cpu import append, ir, kernel
from ffd_lab.kernels.cpu.lanes import host
from ffd_lab.kernels.cpu.spec import (
    FIRST,
    LAST,
    SECOND,
    SPAN,
    CacheArguments,
    Spec,
    Workspace,
    workspace_of,
)
from ffd_lab.kernels.host import HostStore, MappedArray
from ffd_lab.kernels.store import Delta, Step
from ffd_lab.reference.reads import LINE

_KEYS_PER_THREAD = 1 << 17  # with fewer numbers to read, waking a thread costs more than it saves
_SPLITS_PER_THREAD = 6  # heads differ in what they keep, and this many tasks even that out
_DTYPES: dict[str, np.dtype] = FLOATS | {
    "int8": np.dtype(np.int8),
    "fp8": np.dtype(np.uint8),
    "int32": np.dtype("u4"),
}
# It takes the spec, and then the address of the arguments, the thread's number and the phases.
Emit = Callable[[Spec, ir.Value, ir.Value, ir.Value], None]
_POOL = Lock()  # Numba's fallback thread pool aborts if two callers enter it


class Program:
    """Machine code, which lives as long as this object."""

    def __init__(self, emit: Emit, spec: Spec) -> None:
        self._engine = llvm.create_mcjit_compiler(*optimized(emit, spec))
        self._engine.finalize_object()
        self.address = self._engine.get_function_address("main")
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self.address)


_compiled = lru_cache(256)(Program)


class _StepLaunch(NamedTuple):
    """What all steps share until a page is sealed."""

    key: tuple[int, np.dtype, int]  # query heads, their dtype, and the most sealed pages
    program: Program
    threads: int
    sizes: tuple[int, int]  # spans and splits
    draw_bytes: int  # at the start of the scratch memory
    scratch_bytes: int
    has_mass: bool
    no_sink: array
    mass: array  # these three are zeros, for a step to copy
    kept: array
    tallies: array


class CpuStore(HostStore):
    """All of a span of one KV head lies together, as `Spec.span` says, in one growing array.

    That gives the kernel constant strides, and lets even a short cache lie on huge pages.
    """

    def __init__(self, config: Config, k: Array, dtype: str) -> None:
        super().__init__(config, k, dtype)
        heads = self.batch, self.kv_heads
        self.paged = {"spans": MappedArray((*heads, self._spec().span.size), np.uint8)}
        self.value_sum = np.zeros((*heads, self.channels), np.float32)
        self._programs: dict[tuple, tuple[Program, Spec, Workspace]] = {}

    @property
    def lengths(self) -> list[int]:
        """The compiled append updates these itself, so an interrupt cannot leave them stale."""
        return self._lengths.tolist()

    @lengths.setter
    def lengths(self, lengths: list[int]) -> None:
        self._lengths = array("q", lengths)
        self._addresses: tuple[tuple, tuple] | None = None
        self._launch: _StepLaunch | None = None

    def append(self, k: Array, v: Array, counts: list[int]) -> None:
        keys, values = to_numpy(k), to_numpy(v)
        counted = array("q", counts)
        if keys.itemsize == 8:
            _arrays.check_tokens(k, v, counts)
            with np.errstate(over="ignore"):  # in the padding
                keys, values = keys.astype(np.float32), values.astype(np.float32)
        both = [x if x.strides[3] == x.itemsize else x.copy() for x in (keys, values)]
        tokens = [n for x in both for n in (x.ctypes.data, *x.strides[:3])]
        threads = _thread_count(min(self.batch * self.kv_heads, keys.size // _KEYS_PER_THREAD))
        if not self._run(self._program(append.append)[0], threads, *tokens, _address(counted)):
            _arrays.check_tokens(k, v, counts)  # names the cause

    def step(self, q: Array, scale: float, delta: Delta, sink_logits: Array | None = None) -> Step:
        """One decode step. It uses little Python, which runs cold after a model's other work."""
        given = to_numpy(q)
        if given.itemsize == 8:
            _arrays.check_finite("q", given, KEY_LIMIT)
            given = given.astype(np.float32)
        batch, heads, _ = given.shape
        lengths = self._lengths.tolist()
        key = heads, given.dtype, max(lengths) // self.config.page_size
        if (launch := self._launch) is None or launch.key != key:
            launch = self._launch = self._prepare_step(key)
        numbers = array("d", (scale, *(delta if type(delta) is tuple else [delta] * heads)))
        if sink_logits is None:
            numbers += launch.no_sink
        else:
            numbers.extend(_arrays.checked_sink_logits(sink_logits, heads))
        vectors = array("B", given.tobytes())  # the output takes the place of q
        mass, kept, tallies = launch.mass[:], launch.kept[:], launch.tallies[:]
        addresses = [x.buffer_info()[0] for x in (vectors, numbers, mass, kept, tallies)]
        scratch = _scratch.address(launch.scratch_bytes)
        if not self._run(
            launch.program,
            launch.threads,
            *addresses,
            scratch,
            scratch + launch.draw_bytes,
            *launch.sizes,
        ):
            _arrays.check_finite("q", given, KEY_LIMIT)  # names the cause
        return Step(
            np.ndarray(given.shape, given.dtype, vectors),
            partial(_blocks, kept, self.kv_heads, lengths, self.config),
            np.ndarray((batch, 3), np.int64, tallies),
            self.kv_heads,
            np.ndarray((batch, heads), np.float32, mass) if launch.has_mass else None,
        )

    def _prepare_step(self, key: tuple[int, np.dtype, int]) -> _StepLaunch:
        heads, dtype, pages = key
        program, spec, workspace = self._program(kernel.step, heads // self.kv_heads, dtype)
        rows = self.batch * self.kv_heads
        spans = -(-pages * self.config.page_size // SPAN)
        keys = sum(self.lengths) * self.kv_heads * self.channels
        threads = _thread_count(keys // _KEYS_PER_THREAD)
        splits = min(spans, -(-_SPLITS_PER_THREAD * threads // rows) if threads > 1 else 1)
        of_rows = rows * workspace.row_size(spec.parts(splits))
        draws = 2 * self.batch * spans * SPAN if self.config.sample else 0
        return _StepLaunch(
            key,
            program,
            threads,
            sizes=(spans, splits),
            draw_bytes=draws,
            scratch_bytes=draws + of_rows + threads * workspace.thread_size(),
            has_mass=self.config.estimates_skipped,
            no_sink=array("d", [-math.inf] * heads),
            mass=array("f", [0] * self.batch * heads),
            kept=array("B", bytes(rows * spans * SPAN // 8)),
            tallies=array("q", [0] * self.batch * 3),
        )

    def reserve(self, tokens: int) -> None:
        super().reserve(tokens)
        self.capacity += -self.capacity % (SPAN // self.config.page_size)  # room comes in spans

    def _gather(self, sequences: list[int]) -> None:
        self.value_sum = self.value_sum[sequences]
        self._addresses = None
        super()._gather(sequences)

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and compiled code are this process's own."""
        return vars(self) | {"_programs": {}, "_addresses": None, "_launch": None}

    def _rewind(self, lengths: list[int], tails: dict[int, np.ndarray]) -> None:
        size = self.config.page_size
        before = self.lengths
        super()._rewind(lengths, tails)
        unsealed = any(a // size != b // size for a, b in zip(before, lengths, strict=True))
        if unsealed and self.config.adds_mean and self.config.mean_of == "all":
            self._run(self._program(append.sum_values)[0], 1)

    def _grow(self, pages: int) -> None:
        self._addresses = None
        self.paged["spans"].grow(math.ceil(pages * self.config.page_size / SPAN))

    def _fetch(self, name: str, index: tuple) -> np.ndarray:
        if name not in (spec := self._spec()).span.arrays:
            return getattr(self, name)[index]
        offset, kind, shape = spec.span.arrays[name]
        pages, sequence = index
        spans = self.paged["spans"].array[:, sequence, :, offset:]
        stored = spans[..., : math.prod(shape) * _DTYPES[kind].itemsize].view(_DTYPES[kind])
        span, page = np.divmod(np.arange(pages.start, pages.stop), spec.span_pages)
        if name == "codes" and spec.by_channel:
            return stored.reshape(*stored.shape[:2], *shape).view(np.uint8)[span, :, :, page]
        one = shape[1:] if name == "codes" else self.page_shapes()[name][2:]
        return stored.reshape(*stored.shape[:2], spec.span_pages, *one)[span, :, page]

    def _unpack(self, codes: np.ndarray) -> np.ndarray:
        if not (spec := self._spec()).by_channel:
            return super()._unpack(codes)
        bits = self.config.bits
        planes = range(self.config.page_size // spec.run)
        return np.concatenate([codes >> p * bits & 2**bits - 1 for p in planes], axis=-1).mT

    def _spec(self, group: int = 1, query_dtype: str = "float32") -> Spec:
        config = replace(self.config, delta=0.0)
        return Spec(host(), config, self.dtype, self.head_dim, self.channels, group, query_dtype)

    def _program(
        self, emit: Emit, group: int = 1, dtype: np.dtype | str = ""
    ) -> tuple[Program, Spec, Workspace]:
        if (key := (emit, group, dtype)) not in self._programs:  # quicker than comparing specs
            spec = self._spec(group, str(dtype))
            self._programs[key] = _compiled(emit, spec), spec, workspace_of(spec)
        return self._programs[key]

    def _run(self, program: Program, threads: int, *arguments: int) -> bool:
        if (held := self._addresses) is None:
            arrays = self.paged["spans"].array, self.tail, self.sink, self.value_sum
            sizes = _address(self._lengths), self.kv_heads, self.batch * self.kv_heads
            cache = CacheArguments._make([*(x.ctypes.data for x in arrays), *sizes])
            # The arrays cannot move or go while a program has their addresses.
            held = self._addresses = cache, (*arrays, self._lengths)
        return _run_program(program, (*held[0], *arguments), threads)


def _address(numbers: array) -> int:
    """Python's own arrays give theirs ten times faster than NumPy's."""
    return numbers.buffer_info()[0]


def _blocks(kept: array, kv_heads: int, lengths: list[int], config: Config) -> np.ndarray:
    """A bit for each token -> bool [B, Hkv, blocks]."""
    rows = len(lengths) * kv_heads
    sealed = max(lengths) // config.page_size * config.page_size
    bits = np.array(kept).reshape(len(lengths), kv_heads, len(kept) // rows)
    tokens = np.unpackbits(bits, axis=-1, count=sealed, bitorder="little")
    return np.ascontiguousarray(tokens[..., :: config.block_size]).view(bool)


class _Scratch(local):
    """Working memory. All of a thread's steps share it, so it stays in the processor's cache."""

    size = 0

    def address(self, size: int) -> int:
        if size > self.size:
            self._memory = np.empty(size + LINE, np.uint8)
            self._start = self._memory.ctypes.data + LINE & -LINE
            self.size = size
        return self._start


_scratch = _Scratch()


# Compiling.


def optimized(emit: Emit, spec: Spec) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """A program's LLVM module, and the machine that turns it into code for the spec's target."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = spec.target
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, jit=True
    )
    # A context of its own takes its types and constants with it when it goes.
    module = llvm.parse_assembly(ir.program(partial(emit, spec)), llvm.create_context())
    module.triple = target.triple
    module.data_layout = str(machine.target_data)
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    # The code is vectorized and unrolled already.
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module, machine


# Running on Numba's threads. On Linux, they are usually torch's too.


def _thread_count(useful: int) -> int:
    """For how many threads to plan. Numba shares their work among those that it is set to use."""
    return max(1, min(useful, numba.config.NUMBA_NUM_THREADS))


def _run_program(program: Program, arguments: Iterable[int], threads: int) -> bool:
    """Run all phases of a program, in which `Worker` unpacks the arguments. False if it refuses."""
    numbers = array("q", (0, 0, 0, *arguments))
    address = _address(numbers)
    if threads == 1 or os.getpid() != _about.PROCESS:  # a fork has lost its parent's threads
        program.call(address, 0, FIRST | SECOND | LAST)
    else:
        with _POOL:
            _launcher()(program.address, address, threads)
    return not numbers[0]


@intrinsic
def _call_address(_: Any, program: Any, arguments: Any, thread: Any, phases: Any) -> Any:
    """In Numba's code, call the program at an address."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = llvm_ir.FunctionType(llvm_ir.VoidType(), [x.type for x in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return numba.void(*[numba.int64] * 4), emit


def _on_threads(program: int, arguments: int, threads: int) -> None:
    for phase in (FIRST, SECOND):
        for thread in numba.prange(threads):
            _call_address(program, arguments, thread, phase)
    _call_address(program, arguments, 0, LAST)


@cache
def _launcher() -> Callable[[int, int, int], None]:
    options: dict[str, Any] = {"parallel": True, "nogil": True}
    try:
        launcher = numba.njit(**options, cache=True)(_on_threads)
    except RuntimeError:  # no folder to write the cache to
        return numba.njit(**options)(_on_threads)
    try:
        launcher.compile((numba.int64,) * 3)
    except (EOFError, UnpicklingError):  # a crash has cut a file of the cache short
        launcher.recompile()  # which clears it
    return launcher

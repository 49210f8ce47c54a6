"""Running a program on Numba's threads. On Linux, they are torch's too."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count
from threading import Lock
from typing import Any

import numba
from llvmlite import ir as llvm_ir
from numba.extending import intrinsic

import ffd_lab
from ffd_lab.kernels.cpu.compiler import Program
from ffd_lab.kernels.cpu.ir import Array, Value, Variable, as_long_as, constant, loop, when

# A program's phases, as bits. All threads finish one before the next, and one thread runs the last.
FIRST, SECOND, LAST = 1, 2, 4
_POOL = Lock()  # Numba's fallback thread pool aborts if two callers enter it


def available(useful: int) -> int:
    """How many threads to run on. A forked process has lost its parent's, and gets one."""
    if useful < 2 or os.getpid() != ffd_lab._PROCESS:
        return 1
    return min(useful, numba.get_num_threads())


def run(program: Program, arguments: Iterable[int], threads: int) -> bool:
    """Returns False if the program refused its input."""
    numbers = array("q", (0, 0, 0, *arguments))
    address = numbers.buffer_info()[0]
    if threads == 1:
        program.call(address, 0, FIRST | SECOND | LAST)
    else:
        with _POOL:
            _launcher()(program.address, address, threads)
    return not numbers[0]


class Thread:
    """A program's side of `run`."""

    def __init__(self, arguments: Value, phases: Value) -> None:
        # Before the arguments come a flag for refusals, and the tasks taken in each phase.
        self._numbers, self._phases = Array.at(arguments, "int64"), phases
        self._next = count(3)

    def take(self, kind: Any) -> Any:
        """The next arguments, as a named tuple."""
        return kind(*(self._numbers.load(next(self._next)) for _ in kind._fields))

    def tasks(self, phase: int, total: Any) -> Iterator[Value]:
        """A loop in one phase, in which each thread takes the next number that no other has."""
        with when((self._phases & phase).differs(0) & ~self.has_refused()):
            if phase == LAST:
                yield from loop(0, total)
                return
            task = Variable(self._numbers[phase:].count_up())
            for _ in as_long_as(lambda: task.value < total):
                yield task.value
                task.value = self._numbers[phase:].count_up()

    def refuse(self, condition: Value) -> None:
        """If the condition holds, no later phase runs."""
        with when(condition):
            self._numbers.store(constant(1), 0)

    def has_refused(self) -> Value:
        return self._numbers.load(0).differs(0)


@intrinsic
def _call(_: Any, program: Any, arguments: Any, thread: Any, phases: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = llvm_ir.FunctionType(llvm_ir.VoidType(), [x.type for x in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return numba.void(*[numba.int64] * 4), emit


def _on_threads(program: int, arguments: int, threads: int) -> None:
    for phase in (FIRST, SECOND):
        for thread in numba.prange(threads):
            _call(program, arguments, thread, phase)
    _call(program, arguments, 0, LAST)


@cache
def _launcher() -> Callable[[int, int, int], None]:
    try:
        return numba.njit(parallel=True, nogil=True, cache=True)(_on_threads)
    except RuntimeError:  # no folder to write the cache to
        return numba.njit(parallel=True, nogil=True)(_on_threads)

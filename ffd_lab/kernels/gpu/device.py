"""Where a Triton kernel is launched: on a card, in the interpreter, or only into the compiler.

The last two need no GPU. They use Triton's private API.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from threading import RLock
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver, interpreter
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

_OPTIONS = {"enable_fp_fusion": True}  # Triton's default is due to change
# By default the interpreter repeats integer arithmetic in 64 bits, for a check that it never makes.
_INTERPRETER_OPTIONS = interpreter.InterpreterOptions(sanitize_overflow=False)
Grid = tuple[int, ...]
_LOCK = RLock()  # `triton.language` and the driver are patched for every thread
_core = tl.core  # for `_sees_the_whole_language`


class Device(ABC):
    """What launches kernels, and what the host needs to know of it."""

    torch_device: torch.device
    name: str
    processors: int
    has_bfloat16: bool
    has_ptx: bool
    has_tensor_cores: bool = True  # that Triton uses, which leaves out a T4's

    @abstractmethod
    def launch(self, kernel: JITFunction, grid: Grid, *arguments: Any, **options: Any) -> Any: ...

    def bind(
        self, kernel: JITFunction, grid: Grid, *fixed: Any, **options: Any
    ) -> Callable[..., None]:
        """The launch as a function of the kernel's first arguments. `fixed` are the others."""
        return lambda *first: self.launch(kernel, grid, *first, *fixed, **options)

    def current(self) -> AbstractContextManager:
        """Bound launches need their device to be the current one."""
        return nullcontext()

    def stream(self) -> int:
        return 0

    def flag(self) -> torch.Tensor:
        """int32 [1], which kernels can write and the host can read without waiting for them."""
        return torch.zeros(1, dtype=torch.int32)


class Card(Device):
    """A GPU."""

    def __init__(self, torch_device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(torch_device)
        self.torch_device = torch_device
        self.has_bfloat16 = self.has_tensor_cores = properties.major >= 8
        self.has_ptx = not torch.version.hip
        self.name = properties.name
        self.processors = properties.multi_processor_count

    def launch(self, kernel: JITFunction, grid: Grid, *arguments: Any, **options: Any) -> Any:
        """Returns the compiled kernel."""
        try:
            with self.current():
                return kernel[grid](*arguments, **_OPTIONS | options)
        except OutOfResources as error:
            raise ValueError(
                f"the Triton kernel needs more {error.name} than the {self.name} has "
                f"({error.required:,} against {error.limit:,}) for this G, D, page_size and dtype: "
                "use 16-bit keys and values, or backend='cpu'"
            ) from None

    def bind(
        self, kernel: JITFunction, grid: Grid, *fixed: Any, **options: Any
    ) -> Callable[..., None]:
        """As `Device.bind`, for calls that have the first one's types and alignments.

        Looking for the compiled kernel is most of a launch's cost, so only the first call does.
        """
        addresses = _addresses(fixed)
        found = None

        def launch(*first: Any) -> None:
            nonlocal found
            if found is None:
                found = self.launch(kernel, grid, *first, *fixed, **options)[(*grid, 1, 1)[:3]]
            else:
                found(*first, *addresses)

        return launch

    def current(self) -> AbstractContextManager:
        return torch.cuda.device(self.torch_device.index)

    def stream(self) -> int:
        return driver.active.get_current_stream(self.torch_device.index)

    def flag(self) -> torch.Tensor:
        return super().flag().pin_memory()


class Interpreter(Device):
    """Triton's interpreter, which takes about a second for a few thousand tokens.

    `TRITON_INTERPRET` must be set before Triton is imported, and then rules out compiling. So each
    launch does for its own duration what that variable does for good.
    """

    torch_device = torch.device("cpu")
    has_bfloat16 = False  # its bfloat16 arithmetic is silently wrong
    has_ptx = False
    name = "interpreter"
    processors = 1

    def launch(self, kernel: JITFunction, grid: Grid, *arguments: Any, **options: Any) -> None:
        with (
            _LOCK,
            patch.object(JITFunction, "__call__", _interpret),
            patch.object(interpreter.interpreter_builder, "options", _INTERPRETER_OPTIONS),
            np.errstate(all="ignore"),
        ):
            scope = interpreter._patch_lang(_sees_the_whole_language)
            try:
                interpreter.InterpretedFunction(kernel.fn)[grid](*arguments)
            finally:
                scope.restore()


class CompileOnly(Card):
    """Stands in for a card: a launch compiles exactly what the card's would, and runs nothing."""

    torch_device = torch.device("cpu")
    name = "absent"
    processors = 132
    has_ptx = True
    current, stream, flag = Device.current, Device.stream, Device.flag

    def __init__(self, architecture: int) -> None:
        self.architecture = architecture
        self.has_bfloat16 = self.has_tensor_cores = architecture >= 80
        self.compiled: list[CompiledKernel] = []
        self.launched: list[CompiledKernel] = []

    def launch(self, kernel: JITFunction, grid: Grid, *arguments: Any, **options: Any) -> Any:
        with _LOCK, patch.object(driver, "_active", self):
            compiled = kernel.warmup(*arguments, grid=grid, **_OPTIONS | options)
        if compiled not in self.compiled:
            self.compiled.append(compiled)
        self.launched.append(compiled)
        return defaultdict(lambda: lambda *_: self.launched.append(compiled))  # for any grid

    # What Triton asks of a driver before it compiles.
    def get_current_device(self) -> str:
        return f"sm_{self.architecture}"

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)


@cache
def device_for(where: torch.device | None) -> Device:
    """The device for data that lies `where`: its card, else any card, else the interpreter."""
    if where is not None and where.type == "cuda":
        return Card(where)
    if torch.cuda.is_available():
        return Card(torch.device("cuda", torch.cuda.current_device()))
    return Interpreter()


def _addresses(x: Any) -> Any:
    """Tensors -> addresses. Triton asks the driver about a tensor, but trusts an address."""
    if isinstance(x, tuple):
        return tuple(map(_addresses, x))
    return x.data_ptr() if isinstance(x, torch.Tensor) else x


def _interpret(function: JITFunction, *arguments: Any, **options: Any) -> Any:
    """A call of one Triton function from another."""
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    rewritten = rewritten or interpreter.InterpretedFunction(function.fn).rewrite()
    return rewritten(*arguments, **options)


def _sees_the_whole_language() -> None:
    """Triton patches the modules that it finds among a function's globals."""

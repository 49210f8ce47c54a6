"""Where Triton kernels run: on a CUDA card, or in the interpreter."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from triton.runtime import driver
from triton.runtime.errors import OutOfResources

from ffd_lab.kernels.gpu.interpreter import interpret

OPTIONS = {"enable_fp_fusion": True}  # Triton's default is due to change
Grid = tuple[int, ...]


class Device(ABC):
    torch_device: torch.device
    name: str
    processors: int
    has_bfloat16: bool
    has_ptx: bool

    @abstractmethod
    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **options: Any) -> Any: ...

    def bind(self, kernel: Any, grid: Grid, *fixed: Any, **options: Any) -> Callable[..., None]:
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


class Interpreter(Device):
    """Right, and slow: it takes about a second for a few thousand tokens."""

    torch_device = torch.device("cpu")
    has_bfloat16 = False  # its bfloat16 arithmetic is silently wrong
    has_ptx = False
    name, processors = "interpreter", 1

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **options: Any) -> None:
        interpret(kernel, grid, *arguments)


class Card(Device):
    def __init__(self, torch_device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(torch_device)
        self.torch_device = torch_device
        self.has_bfloat16 = properties.major >= 8
        self.has_ptx = not torch.version.hip
        self.name, self.processors = properties.name, properties.multi_processor_count

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **options: Any) -> Any:
        """Returns the compiled kernel."""
        try:
            with self.current():
                return kernel[grid](*arguments, **OPTIONS | options)
        except OutOfResources as error:
            raise ValueError(
                f"the Triton kernel needs more {error.name} than the {self.name} has "
                f"({error.required:,} against {error.limit:,}) for this G, D, page_size and dtype: "
                "use 16-bit keys and values, or backend='cpu'"
            ) from None

    def bind(self, kernel: Any, grid: Grid, *fixed: Any, **options: Any) -> Callable[..., None]:
        """Looking for the compiled kernel is most of a launch's cost, so only the first call does.

        So later calls must have the first one's types and alignments.
        """
        addresses, found = _addresses(fixed), None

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


def _addresses(x: Any) -> Any:
    """Triton asks the driver about each tensor that it is given, and trusts an address."""
    if isinstance(x, tuple):
        return tuple(map(_addresses, x))
    return x.data_ptr() if isinstance(x, torch.Tensor) else x


@cache
def device_for(where: torch.device | None) -> Device:
    """The device for data that lies `where`: its card, else any card, else the interpreter."""
    if where is not None and where.type == "cuda":
        return Card(where)
    if torch.cuda.is_available():
        return Card(torch.device("cuda", torch.cuda.current_device()))
    return Interpreter()

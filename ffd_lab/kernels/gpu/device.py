"""Where Triton kernels run: on a CUDA card, or in the interpreter."""

from functools import cache
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from ffd_lab.kernels.gpu.interpreter import interpret

OPTIONS = {"enable_fp_fusion": True}  # Triton's default is due to change


class Interpreter:
    """Right, and slow: it takes about a second for a few thousand tokens."""

    torch_device = torch.device("cpu")
    has_bfloat16 = False  # its bfloat16 arithmetic is silently wrong
    has_ptx = False
    name, processors = "interpreter", 1

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        interpret(kernel, grid, *arguments)


class Card:
    def __init__(self, torch_device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(torch_device)
        self.torch_device = torch_device
        self.has_bfloat16 = properties.major >= 8
        self.has_ptx = not torch.version.hip
        self.name, self.processors = properties.name, properties.multi_processor_count

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        try:
            with torch.cuda.device(self.torch_device):
                kernel[grid](*arguments, **OPTIONS | options)
        except OutOfResources as error:
            raise ValueError(
                f"the Triton kernel needs more {error.name} than the {self.name} has "
                f"({error.required:,} against {error.limit:,}) for this G, D, page_size and dtype: "
                "use 16-bit keys and values, or backend='cpu'"
            ) from None


@cache
def device_for(where: torch.device | None) -> Card | Interpreter:
    """The device for data that lies `where`: its card, else any card, else the interpreter."""
    if where is not None and where.type == "cuda":
        return Card(where)
    if torch.cuda.is_available():
        return Card(torch.device("cuda", torch.cuda.current_device()))
    return Interpreter()

"""Compile the Triton kernels for a card that is not here, and read the machine code."""

import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from ffd_lab import _arrays
from ffd_lab.config import Config
from ffd_lab.kernels.gpu.device import OPTIONS, Card, Device, Grid
from ffd_lab.kernels.gpu.interpreter import LOCK
from ffd_lab.kernels.gpu.store import TritonStore
from ffd_lab.kernels.gpu.tuning import Launch

ARCHITECTURES = (75, 80, 89, 90)


class AbsentCard(Card):
    """A device whose launches compile exactly what a card's would, and run nothing."""

    torch_device = torch.device("cpu")
    name, processors, has_ptx = "absent", 132, True
    current, stream, flag = Device.current, Device.stream, Device.flag

    def __init__(self, architecture: int) -> None:
        self.architecture, self.has_bfloat16 = architecture, architecture >= 80
        self.compiled: list[Any] = []
        self.launched: list[Any] = []

    def launch(self, kernel: Any, grid: Grid, *arguments: Any, **options: Any) -> Any:
        with LOCK, patch.object(triton.runtime.driver, "_active", self):
            compiled = kernel.warmup(*arguments, grid=grid, **OPTIONS | options)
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


@contextmanager
def pretending(architecture: int, where: str = "cpu") -> Iterator[AbsentCard]:
    """Within it, the host treats tensors as it would on that card. No kernel runs."""
    card = AbsentCard(architecture)
    card.torch_device = torch.device(where)
    with (
        patch("ffd_lab.kernels.gpu.store.device_for", lambda _: card),
        patch.object(_arrays, "on_gpu", lambda x: isinstance(x, torch.Tensor)),
        patch.object(_arrays, "in_graph_capture", lambda _: False),
    ):
        yield card


@dataclass(frozen=True)
class MachineCode:
    """One compiled kernel."""

    name: str
    warps: int
    registers: int  # for each thread
    spilled_bytes: int  # each thread's stack frame
    shared_bytes: int
    instructions: dict[int, str]  # SASS by address

    @classmethod
    def read(cls, compiled: Any) -> "MachineCode":
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder) / "kernel.cubin").write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", path]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        usage = dict(re.findall(r"(REG|STACK):(\d+)", text))
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", text)
        return cls(
            compiled.name,
            compiled.metadata.num_warps,
            int(usage["REG"]),
            int(usage["STACK"]),
            compiled.metadata.shared,
            {int(address, 16): line for address, line in lines},
        )

    def loops(self) -> list[Counter[str]]:
        """Opcode counts of the page loop without the loop inside it, and of that inner loop."""
        jumps = [(re.search(r"BRA.* 0x([0-9a-f]+)", s), a) for a, s in self.instructions.items()]
        spans = [range(int(j[1], 16), a + 1) for j, a in jumps if j and int(j[1], 16) < a]
        outer = max(spans, key=len)
        inner = min((s for s in spans if "MUFU.EX2" in self._opcodes(set(s))), key=len)  # softmax
        return [self._opcodes(set(outer) - set(inner)), self._opcodes(set(inner))]

    def _opcodes(self, addresses: set[int]) -> Counter[str]:
        lines = (line for address, line in self.instructions.items() if address in addresses)
        return Counter(re.sub(r"^@\S+ ", "", line).split()[0] for line in lines)


def compile_step(
    architecture: int,
    config: Config,
    dtype: str,
    *,
    group: int = 4,
    head_dim: int = 128,
    launch: Launch | None = None,
) -> dict[str, MachineCode]:
    """The kernels of an append and a decode step, by name."""
    card = AbsentCard(architecture)
    k = torch.zeros((1, 8, 1, head_dim), dtype=getattr(torch, dtype))
    store = TritonStore(config, k, dtype, card)
    store.launch = launch
    store.reserve(1)
    store.append(k, k, [1])
    store.step(k[:, :, 0].repeat(1, group, 1), 1.0, 1.0)
    return {compiled.name: MachineCode.read(compiled) for compiled in card.compiled}

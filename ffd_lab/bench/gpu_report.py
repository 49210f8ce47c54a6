"""What the compiler makes of the fused Triton kernel for each architecture. No GPU is needed."""

import re
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pandas as pd
import torch
import triton
from tqdm.auto import tqdm
from triton.compiler import CompiledKernel

from ffd_lab import _arrays
from ffd_lab._checks import check_choice
from ffd_lab.bench import machine
from ffd_lab.bench.workloads import SHAPES
from ffd_lab.config import Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.gpu.device import CompileOnly
from ffd_lab.kernels.gpu.store import Launch, TritonStore

ARCHITECTURES = (75, 80, 89, 90)
CASES = [
    ("llama-8b", "centered", "float16"),
    ("llama-8b", "paper", "bfloat16"),
    ("smollm2", "centered", "bfloat16"),
    ("llama-8b", "lean", "float16"),
    ("llama-8b", "fast", "bfloat16"),
]


def report(architectures: Sequence[int] = ARCHITECTURES) -> pd.DataFrame:
    """A row for each architecture and main shape."""
    architectures = [check_choice("architecture", a, ARCHITECTURES) for a in architectures]
    rows = [
        row(architecture, *case) | {"host_us": host_microseconds(architecture, *case)}
        for architecture, case in tqdm(list(product(architectures, CASES)), desc="compile")
    ]
    return pd.DataFrame(rows).assign(host=machine.processor_name())


def row(architecture: int, shape: str, preset: str, dtype: str) -> dict[str, Any]:
    """What the machine code shows. An instruction counts once for each warp that issues it."""
    query_heads, kv_heads, head_dim = SHAPES[shape]
    config = Config.preset(preset)
    kernels = compile_step(
        architecture, config, dtype, group=query_heads // kv_heads, head_dim=head_dim
    )
    fused = kernels["split_kernel"]
    scan, attend = fused.loops()
    found = {
        "architecture": f"sm_{architecture}",
        "shape": shape,
        "preset": preset,
        "dtype": dtype,
        "registers": fused.registers,
        "spilled_bytes": max(code.spilled_bytes for code in kernels.values()),
        "shared_bytes": fused.shared_bytes,
        "tensor_cores": any("MMA" in line for line in fused.instructions.values()),
        "triton": triton.__version__,
    }
    if not found["tensor_cores"]:  # products then become loops, which defeat counting
        return found
    return found | {
        "scan_loads": _loads(scan),
        "attend_loads": _loads(attend),
        "tensor_core_ops_per_page": sum(n for opcode, n in scan.items() if "MMA" in opcode),
        "instructions_per_scanned_token": round(scan.total() * fused.warps / config.page_size, 2),
        "instructions_per_kept_token": round(attend.total() * fused.warps / 16, 1),
    }


def host_microseconds(architecture: int, shape: str, preset: str, dtype: str) -> float:
    """Our own Python in one layer's `append` and `decode`, without Triton's launcher and driver."""
    query_heads, kv_heads, head_dim = SHAPES[shape]
    seconds = []
    k = torch.zeros((1, kv_heads, 1, head_dim), dtype=getattr(torch, dtype))
    q = k.new_zeros(1, query_heads, head_dim)
    cache = KVCache(Config.preset(preset), "triton")
    with mock_gpu(architecture):
        for _ in range(1000):
            start = time.perf_counter()
            cache.append(k, k)
            decode(q, cache)
            seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds) * 1e6, 1)


def compile_step(
    architecture: int,
    config: Config,
    dtype: str,
    *,
    group: int = 4,
    head_dim: int = 128,
    launch: Launch | None = None,
) -> dict[str, "MachineCode"]:
    """The kernels of an append and a decode step, by name."""
    card = CompileOnly(architecture)
    k = torch.zeros((1, 8, 1, head_dim), dtype=getattr(torch, dtype))
    store = TritonStore(config, k, dtype, card)
    store.launch = launch
    store.reserve(1)
    store.append(k, k, [1])
    store.step(k[:, :, 0].repeat(1, group, 1), 1.0, 1.0)
    return {compiled.name: MachineCode(compiled) for compiled in card.compiled}


@contextmanager
def mock_gpu(architecture: int, where: str = "cpu") -> Iterator[CompileOnly]:
    """Within it, the host treats tensors as it would on that card. No kernel runs."""
    card = CompileOnly(architecture)
    card.torch_device = torch.device(where)
    with (
        patch("ffd_lab.kernels.gpu.store.device_for", lambda _: card),
        patch.object(_arrays, "on_gpu", lambda x: isinstance(x, torch.Tensor)),
        patch.object(_arrays, "in_graph_capture", lambda _: False),
    ):
        yield card


class MachineCode:
    """One compiled kernel."""

    def __init__(self, compiled: CompiledKernel) -> None:
        self._cubin: bytes = compiled.asm["cubin"]
        self.warps: int = compiled.metadata.num_warps
        self.shared_bytes: int = compiled.metadata.shared
        usage = dict(re.findall(r"(REG|STACK):(\d+)", self._dump("-res-usage")))
        self.registers = int(usage["REG"])  # for each thread
        self.spilled_bytes = int(usage["STACK"])  # each thread's stack frame

    @cached_property
    def instructions(self) -> dict[int, str]:
        """SASS by address. Disassembling is slow, so it waits until they are asked for."""
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", self._dump("-sass"))
        return {int(address, 16): line for address, line in lines}

    def loops(self) -> list[Counter[str]]:
        """Opcode counts of the page loop without the loop inside it, and of that inner loop."""
        jumps = [(re.search(r"BRA.* 0x([0-9a-f]+)", s), a) for a, s in self.instructions.items()]
        spans = [range(int(j[1], 16), a + 1) for j, a in jumps if j and int(j[1], 16) < a]
        outer = max(spans, key=len)
        inner = min((s for s in spans if "MUFU.EX2" in self._opcodes(set(s))), key=len)  # softmax
        return [self._opcodes(set(outer) - set(inner)), self._opcodes(set(inner))]

    def _dump(self, option: str) -> str:
        """What cuobjdump prints with that option."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "kernel.cubin"
            path.write_bytes(self._cubin)
            command = [triton.knobs.nvidia.cuobjdump.path, option, path]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def _opcodes(self, addresses: set[int]) -> Counter[str]:
        lines = (line for address, line in self.instructions.items() if address in addresses)
        return Counter(re.sub(r"^@\S+ ", "", line).split()[0] for line in lines)


def _loads(opcodes: Counter[str]) -> str:
    """Each thread's loads from global memory, such as "8×16B 2×8B"."""
    widths: Counter[int] = Counter()
    for opcode, count in opcodes.items():
        if opcode.startswith("LDG."):
            bits = re.search(r"\.[US]?(\d+)", opcode)
            widths[int(bits[1]) // 8 if bits else 4] += count
    return " ".join(f"{widths[width]}×{width}B" for width in sorted(widths, reverse=True))

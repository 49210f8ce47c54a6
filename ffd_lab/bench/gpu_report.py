"""What the compiler makes of the fused Triton kernel for each architecture. No GPU is needed."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd
import torch
import triton
from tqdm.auto import tqdm

from ffd_lab._checks import check_choice
from ffd_lab.bench import machine
from ffd_lab.bench.workloads import SHAPES
from ffd_lab.config import Config
from ffd_lab.kernels.cache import KVCache
from ffd_lab.kernels.decode import decode
from ffd_lab.kernels.gpu.compiler import ARCHITECTURES, compile_step, pretending

CASES = [
    ("llama-8b", "centered", "float16"),
    ("llama-8b", "paper", "bfloat16"),
    ("smollm2", "centered", "bfloat16"),
    ("llama-8b", "lean", "float16"),
    ("llama-8b", "fast", "bfloat16"),
]


def report(architectures: Sequence[int] = ARCHITECTURES) -> pd.DataFrame:
    """A row for each architecture and main shape."""
    grid = list(
        product([check_choice("architecture", a, ARCHITECTURES) for a in architectures], CASES)
    )
    return pd.DataFrame(
        row(architecture, *case) | {"host_us": host_microseconds(architecture, *case)}
        for architecture, case in tqdm(grid, desc="compile")
    ).assign(host=machine.processor_name())


def host_microseconds(architecture: int, shape: str, preset: str, dtype: str) -> float:
    """Our own Python in one layer's `append` and `decode`, without Triton's launcher and driver."""
    (query_heads, kv_heads, head_dim), seconds = SHAPES[shape], []
    k = torch.zeros((1, kv_heads, 1, head_dim), dtype=getattr(torch, dtype))
    q, cache = k.new_zeros(1, query_heads, head_dim), KVCache(Config.preset(preset), "triton")
    with pretending(architecture):
        for _ in range(1000):
            start = time.perf_counter()
            cache.append(k, k)
            decode(q, cache)
            seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds) * 1e6, 1)


def row(architecture: int, shape: str, preset: str, dtype: str) -> dict[str, Any]:
    """Instructions are counted once for each warp that issues them, from the machine code."""
    (query_heads, kv_heads, head_dim), config = SHAPES[shape], Config.preset(preset)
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


def _loads(opcodes: Counter[str]) -> str:
    """Each thread's loads from global memory, such as "8×16B 2×8B"."""
    widths: Counter[int] = Counter()
    for opcode, count in opcodes.items():
        if opcode.startswith("LDG."):
            bits = re.search(r"\.[US]?(\d+)", opcode)
            widths[int(bits[1]) // 8 if bits else 4] += count
    return " ".join(f"{widths[width]}×{width}B" for width in sorted(widths, reverse=True))

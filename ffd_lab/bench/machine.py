"""What a measurement ran on."""

import platform
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import torch

import ffd_lab


def describe(backend: str) -> dict[str, str | int]:
    """The columns of a result that say where and when it was measured."""
    if backend == "triton":
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
        packages, details = ("torch", "triton"), {"cuda": str(torch.version.cuda)}
    else:
        from ffd_lab.kernels.cpu.target import host

        hardware, packages, details = (
            processor_name(),
            ("torch", "numba"),
            {"vector_path": host().path},
        )
    versions = [f"ffd_lab {ffd_lab.__version__}", f"python {platform.python_version()}"]
    return {
        "hardware": hardware,
        **details,
        "threads": torch.get_num_threads(),
        "versions": "; ".join(versions + [f"{name} {version(name)}" for name in packages]),
        "date": datetime.now(UTC).date().isoformat(),
    }


def processor_name() -> str:
    from llvmlite.binding import get_host_cpu_name

    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            name = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return f"{name.strip()} ({get_host_cpu_name()})"


def last_level_cache_bytes() -> int:
    """The processor's largest cache, or a generous guess where the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max(
        (int(path.read_text().strip().removesuffix("K")) << 10 for path in sizes), default=96 << 20
    )

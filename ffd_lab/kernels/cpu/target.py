"""The processor to compile for, and which of its vector instructions the kernel uses."""

from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Target:
    """LLVM's names for a system, a processor, and its features as in "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("arm64", "aarch64"))

    @property
    def lanes(self) -> int:
        """float32 in a register. The portable path assumes 128 bits and leaves the rest to LLVM."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") and self.has("fma") else 4

    @property
    def accumulators(self) -> int:
        """How many registers an inner loop fills with sums: half of all."""
        return 16 if self.lanes == 16 or self.is_arm else 8

    @property
    def dots_bytes(self) -> bool:
        """Whether one instruction multiplies bytes and sums them into 32 bits."""
        if self.is_arm:  # LLVM lists no features on macOS, where every processor has this one
            return self.has("dotprod") or "apple" in self.triple
        return self.has({16: "avx512vnni", 8: "avxvnni"}.get(self.lanes, "none"))

    @property
    def path(self) -> str:
        if self.is_arm and self.dots_bytes:
            return "neon+sdot"
        return {16: "avx512", 8: "avx2", 4: "portable"}[self.lanes] + "+vnni" * self.dots_bytes


@cache
def host() -> Target:
    """This processor, or the lesser one that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name."""
    from numba.core.registry import cpu_target

    return Target(*cpu_target.target_context.codegen().magic_tuple())

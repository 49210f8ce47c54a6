"""The Triton kernels compile for real cards. No GPU is needed."""

import pytest
from support import Backend, check_agreement, peaked

from ffd_lab import Config

pytest.importorskip("triton")
from ffd_lab.kernels.gpu.compiler import ARCHITECTURES, compile_step

CASES = {
    "llama": (Config.centered(), "float16", 4, 128),
    "paper": (Config.paper(), "bfloat16", 4, 128),
    "odd": (Config.released(bits=4), "float32", 7, 80),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("case", CASES)
def test_compiles(architecture, case):
    config, dtype, group, dim = CASES[case]
    kernels = compile_step(architecture, config, dtype, group=group, head_dim=dim)
    assert {"append_kernel", "ends_kernel", "split_kernel", "merge_kernel"} <= set(kernels)
    assert all(code.instructions and code.shared_bytes <= 64 << 10 for code in kernels.values())


def test_interpreting_and_compiling_share_a_process(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    config = Config.centered(page_size=16, block_size=4)
    check_agreement(Backend("interpreter"), *peaked(40, dim=16), config)
    assert compile_step(80, config, "float16", head_dim=16)["split_kernel"].registers > 0
    check_agreement(Backend("interpreter"), *peaked(40, dim=16), config)

"""The Triton kernels compile for real cards. No GPU is needed."""

import math
from itertools import product

import pytest
from support import Backend, check_agreement, peaked

from ffd_lab import Config

pytest.importorskip("triton")
import torch

from ffd_lab.bench import SHAPES, gpu_report
from ffd_lab.bench.gpu_report import ARCHITECTURES, MachineCode, compile_step
from ffd_lab.bench.triton_dense import dense_decode
from ffd_lab.kernels.gpu.device import CompileOnly, Interpreter
from ffd_lab.kernels.gpu.pages import Shape, shape_for
from ffd_lab.kernels.gpu.store import TritonStore, candidate_launches

CASES = {
    "llama": (Config.centered(), "float16", 4, 128),
    "paper": (Config.paper(), "bfloat16", 4, 128),
    "fast": (Config.fast(), "float16", 3, 64),
    "odd": (Config.released(bits=4), "float32", 7, 80),
}

pytestmark = pytest.mark.slow


# The first two cases are main shapes, which are compiled for every card anyway. Each of the others
# gets the card with no tensor cores, and one with them.
@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        *product(["llama", "paper"], ARCHITECTURES),
        *product(["fast"], [75, 89]),
        *product(["odd"], [75, 90]),
    ],
)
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


@pytest.mark.parametrize("architecture", [80, 89, 90])
@pytest.mark.parametrize("case", gpu_report.CASES, ids="-".join)
def test_main_shapes_do_not_spill_and_load_16_bytes(architecture, case):
    row, dim = gpu_report.row(architecture, *case), SHAPES[case[0]][2]
    assert row["spilled_bytes"] == 0
    if case[1] == "fast":  # a quarter of the codes, and a byte for a value
        assert row["scan_loads"].startswith("2×16B")
        assert row["attend_loads"].startswith("8×16B")
        return
    # Among a warp's 32 threads, these are all of a page's codes and a tile's residuals and values.
    assert row["scan_loads"].split()[0] == f"{128 * dim // 4 // (32 * 16)}×16B"
    assert row["attend_loads"] == f"{16 * dim * 3 // (32 * 16)}×16B"
    assert row["tensor_core_ops_per_page"] >= 8 * dim // 16
    assert row["instructions_per_scanned_token"] < 1 + dim / 16


@pytest.mark.parametrize("case", gpu_report.CASES, ids="-".join)
def test_nor_do_they_spill_on_a_t4(case):
    assert gpu_report.row(75, *case)["spilled_bytes"] == 0


@pytest.mark.parametrize("config", [Config.centered(3, page_size=32), Config.fast(3, page_size=32)])
def test_the_products_of_a_card_with_no_tensor_cores_agree(config, monkeypatch):
    monkeypatch.setattr(Interpreter, "has_tensor_cores", False)
    monkeypatch.setattr("ffd_lab.kernels.gpu.store.device_for", lambda _: Interpreter())
    check_agreement(Backend("interpreter"), *peaked(150, dim=32, dtype="float16"), config)


def test_shapes_that_differ_do_not_share_a_compiled_kernel():
    """Triton's cache on disk goes by their text."""
    configs = [Config.fast(), Config.fast(sample=False), Config.fast(sink_tokens=5)]
    texts = {repr(shape_for(config, 8, 4, 128, 128).constants) for config in configs}
    assert len(texts) == len(configs)
    assert repr(Shape(Config.fast(7), 8, 4, 128, 128).constants) in texts


def test_new_lengths_deltas_and_scales_compile_nothing_new():
    card, k = CompileOnly(90), torch.zeros(1, 8, 1024, 128, dtype=torch.float16)
    store = TritonStore(Config.centered(), k, "float16", card)
    for count, delta, scale in [
        (1, 5.0, 1.0),
        (15, 0.0, 0.1),
        (112, math.inf, 2.0),
        (1024, 1.0, 1.0),
    ]:
        store.reserve(store.lengths[0] + count)
        store.append(k[:, :, :count], k[:, :, :count], [count])
        store.step(k[:, :4, :8].reshape(1, 32, 128), scale, delta)
    assert len(card.compiled) == 5


def test_the_dense_baseline_compiles():
    card, k = CompileOnly(90), torch.zeros(1, 8, 1 << 16, 128, dtype=torch.float16)
    dense_decode(k[:, :4, :8].reshape(1, 32, 128), k, k, device=card)
    assert [MachineCode(kernel).spilled_bytes for kernel in card.compiled] == [0, 0]


@pytest.mark.parametrize(("preset", "dtype"), [("centered", "float16"), ("fast", "bfloat16")])
def test_the_next_pages_codes_are_prefetched(preset, dtype):
    config = Config.preset(preset)
    scan, _ = compile_step(90, config, dtype)["split_kernel"].loops()
    assert any(opcode.startswith("CCTL") and "PF" in opcode for opcode in scan)


def test_no_candidate_of_the_tuning_spills():
    config = Config.fast()
    for launch in {
        x._replace(warps_per_processor=8)
        for x in candidate_launches(shape_for(config, 8, 4, 128, 128), "float16")
    }:
        assert compile_step(90, config, "float16", launch=launch)["split_kernel"].spilled_bytes == 0

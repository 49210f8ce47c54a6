import pandas as pd
import pytest

from ffd_lab import Config, roofline


def test_a_prediction_by_hand():
    found = roofline.predict("llama-3.1-8b", 1000, tokens=1 << 18, kept=0.01, batch=2, call_us=0)
    assert found.dense_ms == pytest.approx(2 * 2**30 / 1e9)
    assert found.kernel_speedup == pytest.approx(32 / 2.49)
    weights, dense = 2 * 7.505, 32 * found.dense_ms  # 8.03 G parameters, less the input embedding
    assert found.end_to_end_speedup == pytest.approx(
        (weights + dense) / (weights + dense * 2.49 / 32), rel=1e-4
    )


def test_short_contexts_gain_nothing():
    assert roofline.predict("qwen2-7b", "h100", tokens=127, kept=0).kernel_speedup == 1
    assert (
        roofline.predict("qwen2-7b", "h100", tokens=4096, kept=0, config=Config()).kernel_speedup
        < 1.5
    )


def test_weights_match_the_real_model(real_model):
    matrices = sum(p.numel() for p in real_model[0].parameters() if p.ndim == 2)
    assert roofline.MODELS["smollm2-135m"].weight_bytes == 2 * matrices


def test_compare():
    table = pd.DataFrame({"bytes_read": [1e6], "dense_bytes": [9e6], "ceiling_gb_per_s": [1.0]})
    assert roofline.compare(table, call_us=1000).model_speedup.item() == 5
    with pytest.raises(ValueError, match="no column dense_bytes"):
        roofline.compare(table.drop(columns="dense_bytes"))


@pytest.mark.parametrize(
    "bad", [{"model": "gpt"}, {"bandwidth": "z80"}, {"bandwidth": 0}, {"kept": 5}, {"tokens": 0}]
)
def test_bad_input(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        roofline.predict(**{"model": "qwen2-7b", "bandwidth": 1, "tokens": 9, "kept": 0} | bad)

"""A logit for each head that joins the softmax with no value, as gpt-oss has."""

import numpy as np
import pytest
from support import ROOT, peaked, wide

import ffd_lab as ffd
from ffd_lab import Config

SINKS = np.array([-50.0, 9.0, 12.0, 200.0])


def truth(q, k, v):
    """From the formula, in float64: the weights [Hq, T] and the output [Hq, D]."""
    k, v = (wide(x)[0].repeat(2, axis=0) for x in (k, v))
    weights = np.exp(np.einsum("hd,htd->ht", wide(q)[0], k) / 4)
    weights /= weights.sum(axis=1, keepdims=True) + np.exp(SINKS)[:, None]
    return weights, np.einsum("ht,htd->hd", weights, v)


@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize("preset", ["centered", "fast"])
def test_back_ends(backend, preset, tokens):
    q, k, v = peaked(tokens, kv_heads=2, group=2, dim=16)
    cache = backend.cache(k, v, config := Config.preset(preset, 3))
    options = {"sink_logits": backend.put(SINKS)}
    whole = ffd.decode(backend.put(q), cache, delta=np.inf, **options)
    np.testing.assert_allclose(wide(whole.output)[0], truth(q, k, v)[1], atol=0.03)
    expected = ffd.reference.explain(q, k, v, config, sink_logits=SINKS).output
    np.testing.assert_allclose(
        wide(ffd.decode(backend.put(q), cache, **options).output), expected, atol=2e-3
    )
    with pytest.raises(ValueError, match="each of Hq=4"):
        ffd.decode(backend.put(q), cache, sink_logits=SINKS[:3])


def test_a_trace_of_version_2_gives_them_to_every_rule():
    trace = ffd.traces.load(ROOT / "tests/data/trace_v2.safetensors")
    np.testing.assert_array_equal(trace.sink_logits(0), SINKS)
    weights, output = truth(*trace.inputs(0))
    for rule in (Config.lean(1, page_size=16), "quest:0.3"):
        step = trace.explain(rule, 0)
        np.testing.assert_allclose(step.weights[0], weights, atol=1e-9)
        np.testing.assert_allclose(step.dense_output[0], output, atol=1e-9)
        rows = ffd.sweep(trace, rule, by="head")
        np.testing.assert_allclose(rows.error, step.error[0], atol=1e-6)
        np.testing.assert_allclose(rows.mass, 1 - step.skipped_mass[0], atol=1e-6)
    assert ffd.sweep(trace, "quest:1").error.max() < 1e-9

"""The decode step under torch.compile."""

import pytest
from test_drop_in import ALL, SOME, assert_same, generate, left_padded
from tiny_models import prompt, tiny, torch

from ffd_lab.hf import compiled, enable

pytestmark = pytest.mark.slow


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that torch traces. They run as they are, which spares the C++ compiler."""
    traced, compile = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return graph

    def counting(function, options=None, **more):
        return compile(function, backend=backend, **more)

    monkeypatch.setattr(torch, "compile", counting)
    yield traced
    torch.compiler.reset()


def test_the_real_compiler_gives_the_same_tokens():
    model, ids = tiny("llama", num_hidden_layers=1), prompt(40)
    with enable(model, SOME) as plain:
        expected = generate(model, ids)
    with enable(model, SOME, compile=True) as run:
        assert_same(generate(model, ids), expected, atol=0.01)
    assert run.kept_fraction == pytest.approx(plain.kept_fraction, abs=0.01)
    assert run.kept_fraction < 0.9


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_one_graph_serves_every_length_and_delta(family, graphs):
    model = tiny(family)
    for config, tokens in ((ALL, 30), (SOME, 75)):
        ids = left_padded(prompt(tokens)[0], prompt(9, seed=1)[0])
        with enable(model, config):
            expected = generate(model, ids, 40)
        with enable(model, config, compile=True):
            assert_same(generate(model, ids, 40), expected, atol=0.01)
    assert len(graphs) == 1
    assert str(graphs[0].graph).count("ffd_lab.attend") == 2


def test_the_users_own_compile_does_not_recompile_as_the_cache_grows(graphs):
    model, ids = tiny("llama"), prompt(30)
    with enable(model, SOME):
        expected = generate(model, ids, 70)
        model.forward = torch.compile(model.forward)
        generate(model, ids, 4)
        count = len(graphs)
        assert_same(generate(model, ids, 70), expected, atol=0.01)
    assert len(graphs) == count
    assert any("ffd_lab.attend" in str(graph.graph) for graph in graphs)


def test_what_cannot_be_compiled_is_refused_before_the_model_changes(monkeypatch):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(ValueError, match="dynamic RoPE"):
        enable(tiny("llama", rope_parameters=rope), ALL, compile=True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(ValueError, match=r"needs a C\+\+ compiler, and 'no-such-compiler'"):
        enable(model := tiny("llama"), ALL, compile=True)
    assert model.config._attn_implementation == "eager"
    assert model not in compiled._compiled


def test_a_hook_that_is_added_later_takes_effect(graphs):
    model, ids = tiny("llama"), prompt(30)
    with enable(model, ALL, compile=True):
        generate(model, ids, 3)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output * 0)
    expected = generate(model, ids, 3)
    with enable(model, ALL, compile=True):
        assert_same(generate(model, ids, 3), expected)

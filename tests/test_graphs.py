"""The step in a CUDA graph. With no GPU, a stand-in records the launches and replays them as they
were, with no Python in between, which is what a graph does."""

from contextlib import contextmanager

import numpy as np
import pytest
from support import check_agreement, contents, peaked, wide

import ffd_lab as ffd
from ffd_lab import Config, _arrays

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize(
    "kernel", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
CONFIG = Config.centered(page_size=16)


@contextmanager
def capture(kernel, cache):
    """Gives the function that replays the block."""
    if kernel.where == "gpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay
        return
    launches, device = [], cache._store.device
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_arrays, "in_graph_capture", lambda _: True)
        patch.setattr(device, "launch", lambda *arguments, **_: launches.append(arguments))
        yield lambda: [device.launch(*arguments) for arguments in launches]


def captured_step(kernel, room):
    q, k, v = (kernel.put(torch.from_numpy(x)) for x in peaked(70, batch=2, dim=16))
    cache = kernel.cache(k[:, :, :13], v[:, :, :13], CONFIG)
    new = [x[:, :, 13:14].clone() for x in (k, v)]
    cache.reserve(room)
    cache.append(*new)
    ffd.decode(q, cache)
    with capture(kernel, cache) as replay:
        cache.append(*new)
        result = ffd.decode(q, cache)

    def step(token):
        for buffer, x in zip(new, (k, v), strict=True):
            buffer.copy_(x[:, :, token : token + 1])
        replay()

    return q, k, v, cache, result, step


def test_replays_follow_the_sequence_as_it_grows(kernel):
    q, k, v, cache, result, step = captured_step(kernel, room=70)
    assert cache.lengths == (14, 14)
    for token in range(14, 35):
        step(token)
        expected = ffd.reference.explain(q, k[:, :, : token + 1], v[:, :, : token + 1], CONFIG)
        np.testing.assert_allclose(wide(result.output), expected.output, atol=1e-4)
        np.testing.assert_array_equal(wide(result.kept), expected.kept)
    cache.append(k[:, :, 35:], v[:, :, 35:])  # the host catches up
    assert contents(cache) == contents(kernel.cache(k, v, CONFIG))
    check_agreement(kernel, *map(_arrays.to_numpy, (q, k, v)), CONFIG, cache=cache)
    with pytest.raises(ValueError, match="reserve"):
        cache.append(k, v)


def test_replaying_past_the_reserved_room_is_loud(kernel):
    *_, cache, result, step = captured_step(kernel, room=15)
    step(14)
    assert result.output.isfinite().all()
    step(15)
    assert result.output.isnan().all()
    with pytest.raises(ValueError, match="more tokens than were reserved"):
        _ = cache.lengths


def test_replaying_with_nan_is_loud(kernel):
    _, k, _, cache, result, step = captured_step(kernel, room=70)
    k[1, 0, 14, 3] = torch.nan
    step(14)
    assert result.output.isnan().all(dim=(1, 2)).tolist() == [False, True]
    with pytest.raises(ValueError, match="not finite to sequence 1"):
        _ = cache.lengths

"""How much the model's predictions suffer from an error in each head's output."""

from collections.abc import Sequence
from typing import Any

import torch

from ffd_lab.hf import hooks, models

TOKENS = 128  # the last so many of a text are looked at
_DRAWS = 4


def measure(model: Any, ids: Sequence[int], cache: Any) -> dict[int, list[float]]:
    """By layer, for each query head: the KL that a squared error of 1 in its output would cause.

    For a small error e that is ½·eᵀFe, where the Fisher information F is the mean of g·gᵀ over the
    gradients g of tokens that the model itself draws. `ids` are what follows `cache`.
    """
    outputs = {}

    def attend(call: hooks.Call) -> torch.Tensor:
        # So that there is a gradient even if the weights are frozen.
        outputs[call.layer] = call.dense().requires_grad_()
        return outputs[call.layer]

    detach = hooks.attach(model, attend)
    try:
        with torch.enable_grad():
            logits = model(**models.inputs(model, torch.tensor([list(ids)]), cache)).logits
            log_probs = logits[0].float().log_softmax(dim=-1).cpu()
            generator = torch.Generator().manual_seed(0)
            drawn = log_probs.exp().multinomial(_DRAWS, replacement=True, generator=generator)
            squares = dict.fromkeys(outputs, torch.zeros(()))
            for total in log_probs.gather(1, drawn).sum(dim=0):
                gradients = torch.autograd.grad(total, list(outputs.values()), retain_graph=True)
                for layer, g in zip(outputs, gradients, strict=True):  # [1, n, Hq, D]
                    squares[layer] = squares[layer] + g[0].float().square().mean(dim=(0, 2)).cpu()
    finally:
        detach()
    return {layer: (x / _DRAWS / 2).tolist() for layer, x in squares.items()}

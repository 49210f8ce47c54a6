"""Decode steps under any selection rule. They run in NumPy on the stock cache, so are slow."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch

from ffd_lab.hf.attention import SparseAttention
from ffd_lab.hf.history import HistoryLayer
from ffd_lab.hf.hooks import Call
from ffd_lab.methods import Head, Method
from ffd_lab.methods.blocks import weights_of
from ffd_lab.methods.running import reads_of, run
from ffd_lab.reference.reads import total


class RuleAttention(SparseAttention):
    def __init__(self, method: Method, layers: Collection[int], longest: float) -> None:
        super().__init__(layers, longest)
        self.method, self.needs_history = method, method.needs_history

    def begin(self, call: Call, past: int, prompt: int, real: torch.Tensor | None) -> Any:
        k, v, history = call.k[:, :, : past + prompt], call.v[:, :, : past + prompt], None
        if self.needs_history:
            history = HistoryLayer.of(call.cache, call.layer, past, self.method.name)
            if call.predicting > 1:
                raise ValueError(f"{self.method.name} keeps a history, which drafts would spoil")
            history.extend(call.q[:, :, :prompt], k, call.scale, real)
        return k, v, partial(self._step, call, past, real, history)

    def _step(
        self, call: Call, past: int, real: Any, history: HistoryLayer | None, i: int
    ) -> torch.Tensor:
        (batch, kv_heads, _, dim), seen = call.k.shape, past + i + 1
        shown = np.ones((batch, seen), bool) if real is None else real[:, :seen].numpy(force=True)
        groups = _float64(call.q[:, :, i]).reshape(batch, kv_heads, -1, dim) * call.scale
        output, reads = np.empty(groups.shape), []
        for b, h in np.ndindex(batch, kv_heads):
            tokens: Any = np.s_[:seen] if shown[b].all() else np.flatnonzero(shown[b])
            received = None if history is None else history.received[b, h, tokens]
            keys, values = (_float64(x[b, h, tokens]) for x in (call.k, call.v))
            head = Head(groups[b, h], keys, values, received, call.layer, h, kv_heads)
            outcome = run(self.method, head)
            output[b, h] = outcome.attended.output[0]
            reads.append(reads_of(self.method, head, outcome))
            if history is not None:
                read = outcome.kept[0].repeat(outcome.scan.block_size)[: len(keys)]
                gained = weights_of(np.where(read, head.exact, -np.inf)).sum(axis=0)
                gained[~read & self.method.evicts] = -np.inf
                history.received[b, h, tokens] += gained
        size = call.k.nbytes + call.v.nbytes
        self.usage.add(call.layer, int(shown.sum(axis=1).max()), size, partial(total, reads))
        return torch.from_numpy(output).to(call.q).reshape(batch, -1, dim)


def _float64(x: torch.Tensor) -> np.ndarray:
    return x.detach().cpu().double().numpy()

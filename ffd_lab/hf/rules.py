"""Decode steps under any selection rule. They run in NumPy on the stock cache, so are slow."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ffd_lab.hf import models
from ffd_lab.hf.attention import dense_attention, is_plain_layer, prompt_tokens, real_tokens
from ffd_lab.hf.history import HistoryLayer
from ffd_lab.hf.usage import Usage
from ffd_lab.methods import Head, Method, apply
from ffd_lab.methods.blocks import block_sizes, weights_of


@dataclass
class RuleAttention:
    method: Method
    layers: Collection[int]  # the others stay dense
    longest: float  # the most tokens that the model takes
    usage: Usage = field(default_factory=Usage)

    least_tokens = 1

    @property
    def needs_history(self) -> bool:
        return self.method.needs_history

    def __call__(
        self,
        cache: Any,
        predicting: int,
        module: Any,
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
        scaling: float | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """As `SparseAttention`."""
        models.check_plain_attention(module, options)
        index: Any = getattr(module, "layer_idx", None)
        count, past = q.shape[2], k.shape[2] - q.shape[2]
        prompt, remembers = prompt_tokens(past, count, predicting), self.needs_history
        applies = index in self.layers and (remembers or prompt < count)
        if not (applies and is_plain_layer(cache, index, k, v, options, self.longest)):
            return dense_attention(module, q, k, v, mask, scaling, **options)

        real, history, outputs = real_tokens(mask, len(q)), None, []
        if remembers:
            history = HistoryLayer.of(cache, index, past, self.method.name)
            if predicting > 1:
                raise ValueError(f"{self.method.name} keeps a history, which drafts would spoil")
            history.extend(q[:, :, :prompt], k[:, :, : past + prompt], scaling, real)
        if prompt:
            visible = None if mask is None else mask[:, :, :prompt, : past + prompt]
            keys, values = (x[:, :, : past + prompt] for x in (k, v))
            outputs.append(
                dense_attention(
                    module, q[:, :, :prompt], keys, values, visible, scaling, **options
                )[0]
            )
        scale = q.shape[3] ** -0.5 if scaling is None else scaling
        for i in range(prompt, count):
            shown = np.ones((len(q), past + i + 1), bool)
            if real is not None:
                shown = real[:, : past + i + 1].numpy(force=True)
            outputs.append(self._step(index, q[:, :, i], k, v, shown, scale, history))
        return torch.cat(outputs, dim=1), None

    def _step(
        self,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        shown: np.ndarray,
        scale: float,
        history: HistoryLayer | None,
    ) -> torch.Tensor:
        """q [B, Hq, D] on the positions `shown` [B, positions] of k and v -> [B, 1, Hq, D]."""
        if q.requires_grad:
            raise ValueError("no gradient flows through a rule: decode under torch.no_grad()")
        batch, kv_heads, _, dim = k.shape
        groups = _wide(q).reshape(batch, kv_heads, -1, dim) * scale
        output, kept, nbytes = np.empty(groups.shape), 0, 0.0
        for b, h in np.ndindex(batch, kv_heads):
            tokens: Any = np.s_[: shown.shape[1]] if shown[b].all() else np.flatnonzero(shown[b])
            past = None if history is None else history.received[b, h, tokens]
            keys, values = (_wide(x[b, h, tokens]) for x in (k, v))
            head = Head(groups[b, h], keys, values, past, layer, h, kv_heads)
            outcome = apply(self.method, head)
            output[b, h], nbytes = outcome.attended.output[0], nbytes + outcome.nbytes[0]
            read = outcome.kept[0].repeat(block_sizes(len(keys), outcome.scan.block_size))
            kept += int(read.sum())
            if history is not None:
                gained = weights_of(np.where(read, head.exact, -np.inf)).sum(axis=0)
                gained[~read & self.method.evicts] = -np.inf
                history.received[b, h, tokens] += gained
        offered, longest = kv_heads * int(shown.sum()), int(shown.sum(axis=1).max())
        traffic = nbytes / (4 * dim * offered)
        self.usage.add(layer, longest, k.nbytes + v.nbytes, lambda: (kept, offered, traffic))
        return torch.from_numpy(output).to(q).reshape(batch, 1, -1, dim)


def _wide(x: torch.Tensor) -> np.ndarray:
    return x.detach().cpu().double().numpy()

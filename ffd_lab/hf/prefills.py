"""A text's keys and values in a file, so that a model reads it only once."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm.auto import tqdm
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache

from ffd_lab._checks import warn
from ffd_lab._files import PathLike, check_version, check_writable, replacing
from ffd_lab.hf import hooks, layout, models

VERSION = 1
_KEY = "ffd_lab.prefill"
_READ_AGAIN = 128  # the first tokens of a stored text, to see that this model gives the same
_ROUNDING = 5e-3  # by which two machines may differ in float32


@torch.inference_mode()
def cache_of(
    model: PreTrainedModel,
    ids: Sequence[int],
    path: PathLike,
    count: int | None = None,
    progress: bool = True,
) -> Any:
    """The model's cache after the first `count` of `ids`, or as many as the file at `path` holds.

    If there is no such file, the model reads all of `ids` and writes it. It is never changed.
    An edited model is noticed by its first 128 tokens, which in 16 bits show only large changes.
    """
    count = len(ids) if count is None else count
    path = Path(path)
    if cause := why_unsupported(model):
        raise ValueError(f"this model can take no stored prefill: {cause}")
    cache = DynamicCache(config=model.config)
    layers = layout.of(model).attention
    if is_new := not path.exists():
        _write(model, ids, check_writable(path), progress)
    if (stored := _stored_tokens(model, ids, path)) < count / 2:
        warn(f"{path} holds only {stored:,} of {count:,} tokens. Delete it, to store them all")
    with _opened(path) as (file, header):
        beginning = _tensor(file, header, "ids")[:_READ_AGAIN].tolist()
        again = None if is_new else _read(model, beginning)
        for layer in range(len(cache.layers) if count else 0):
            k, v = (_tensor(file, header, f"layers.{layer}.{name}") for name in "kv")
            if again is not None:
                _check_same(again.layers[layer], k, v, f"{path} was read by another model", layer)
            cache.update(*(x[None, :, :count].to(layers[layer].device) for x in (k, v)), layer)
        if not is_new and models.predicts_otherwise(header["model"], _identity(model)):
            raise ValueError(
                f"{path} was read by another model: this one {models.PREDICTS_OTHERWISE}. Use "
                "another file"
            )
    return cache


def why_unsupported(model: PreTrainedModel) -> str | None:
    """Why the cache of a text's beginning is not simply the beginning of the text's cache."""
    if models.rope_follows_length(model):
        return "its keys depend on the length of the text"
    if not layout.of(model).is_plain:
        return "some of its layers do not attend to the whole text"
    return None


def _identity(model: PreTrainedModel) -> dict[str, Any]:
    return models.identify(model) | {"probe": models.probe(model)}


def _stored_tokens(model: PreTrainedModel, ids: Sequence[int], path: Path) -> int:
    """How much of this text the file holds. Another model or text is refused."""
    with _opened(path) as (file, header):
        stored = _tensor(file, header, "ids").tolist()
        theirs = header["model"]
    if other := models.difference(theirs, ours := models.identify(model)):
        raise ValueError(
            f"{path} was read by another model: its {other} and this one's differ "
            f"({theirs.get(other)} against {ours[other]}). Use another file"
        )
    for position, (a, b) in enumerate(zip(stored, ids, strict=False)):
        if a != b:
            raise ValueError(
                f"{path} holds another text, which differs at token {position:,}. Use another file"
            )
    return len(stored)


def _check_same(again: Any, k: torch.Tensor, v: torch.Tensor, what: str, layer: int) -> None:
    """Compare the first tokens' keys and values. A checksum of a few weights misses too much."""
    for name, ours, stored in (("keys", again.keys[0], k), ("values", again.values[0], v)):
        theirs = stored[:, : ours.shape[1]].float()
        error = (ours.float().cpu() - theirs).norm(dim=(1, 2)) / theirs.norm(dim=(1, 2))
        if (error > max(_ROUNDING, 32 * torch.finfo(stored.dtype).eps)).any():
            raise ValueError(
                f"{what}: this one gives other {name} in layer {layer}. Its weights, its config or "
                "its hooks differ. Use another file"
            )


def _read(model: PreTrainedModel, ids: Sequence[int], progress: bool = False) -> Any:
    layers = len(layout.of(model).attention)
    with tqdm(total=layers, desc="prefill", unit="layer", disable=not progress) as bar:

        def attend(call: hooks.AttentionCall) -> torch.Tensor:
            bar.update()
            return call.dense()

        with hooks.Attachment(model, attend):  # one pass needs no mask, so is faster than pieces
            return models.feed(model, torch.tensor([list(ids)]), None)[1]


def _write(model: PreTrainedModel, ids: Sequence[int], path: Path, progress: bool) -> None:
    cache = _read(model, ids, progress)
    tensors = {"ids": torch.tensor(list(ids))}
    for number, layer in enumerate(cache.layers):
        for name, x in (("k", layer.keys), ("v", layer.values)):
            tensors[f"layers.{number}.{name}"] = x[0].cpu().contiguous()
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    header = {"version": VERSION, "model": _identity(model), "checksums": checksums}
    with replacing(path) as draft:
        save_file(tensors, draft, {_KEY: json.dumps(header)})


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})[_KEY])
            check_version(path, header["version"], VERSION)
            yield file, header
    except (SafetensorError, OSError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is not a prefill of ffd_lab, or is damaged ({error}). Use another file"
        ) from None


def _tensor(file: Any, header: dict[str, Any], name: str) -> torch.Tensor:
    if _checksum(tensor := file.get_tensor(name)) != header["checksums"][name]:
        raise SafetensorError(f"{name} has changed")
    return tensor


def _checksum(tensor: torch.Tensor) -> int:
    return crc32(tensor.view(torch.uint8).numpy().data)

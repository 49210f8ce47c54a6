"""Tokens a second from a whole model.

The other benchmarks need no transformers, so whatever imports it is imported inside functions.
"""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from ffd_lab._checks import check_choice, check_integer
from ffd_lab._files import PathLike
from ffd_lab.bench import machine
from ffd_lab.bench.workloads import least_delta
from ffd_lab.config import Config
from ffd_lab.methods import Method
from ffd_lab.methods.registry import MethodLike, full_name, get

if TYPE_CHECKING:
    from ffd_lab.bench.decoders import Decoder, Timed
    from ffd_lab.hf.text import Text

_TRIAL_STEPS = 6
_WRONG = 0.1  # a KL above this is no rounding: the rival computes something else
_LLAMA_8B: dict[str, Any] = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_TINY: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 64,
    "initializer_range": 0.2,
}
_WEIGHT_BYTES = 16e9  # of Llama-8B
_TOKEN_BYTES = 32 * 8 * 128 * 4  # of its dense cache
_SHORTEST, _LONGEST = 1 << 12, 1 << 18  # tokens
_KEPT = 0.05


def generation(
    model: Any,
    tokenizer: Any,
    text: "Text",
    *,
    tokens: int = 8192,
    new_tokens: int = 128,
    config: MethodLike | None = None,
    rounds: int = 3,
    prefill: PathLike | None = None,
    cast: str | None = None,
    compile: bool = False,
    gguf: PathLike | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Time `new_tokens` after a shared prefill: stock, with a preallocated cache, and with FFD.

    All are steered to go on with the text itself, so they do the same work on real text.
    `tokens_per_s` covers the whole call, in which FFD also packs the cache; `later_step_ms` is
    the median step after the first. `kl` is from the stock model's predictions.

    Args:
        prefill: A file, as for `hf.capture`.
        cast: Time a copy of the model in this dtype. The prefill and `kl` keep the model's own.
        compile: Also time the compiled step: with FFD, with all blocks kept, and dense.
        gguf: The same model as a GGUF file, to time llama.cpp too, as it is and with 8-bit
            weights. It needs llama-cpp-python.

    Rows:
        stock, preallocated: `generate()` as it comes, and with a static cache.
        ffd, compiled ffd: Under `enable`. Packing the cache is counted, and compiling is not.
        compiled dense: The compiled step with torch's fastest dense attention.
        compiled ffd, all kept: The compiled step at δ = ∞.
        llama.cpp: On a CPU, in a bare loop, at the fastest of four settings of its attention and
            cache. Make the file with its `convert_hf_to_gguf.py --outtype f16`.
    """
    from ffd_lab.hf import compiled, layout, models
    from ffd_lab.hf.text import text_ids

    config = get(Config.centered() if config is None else config)
    if config.kernel_config is None:
        raise ValueError(f"{config.name} has no kernel, so its speed says nothing")
    check_choice("cast", cast, (None, "bfloat16", "float16", "float32"))
    model = models.runnable(model)
    if gguf is not None:
        if model.device.type != "cpu":
            raise ValueError(
                f"gguf times llama.cpp on the CPU, but the model is on {model.device}: move it, or "
                "hide the GPU with CUDA_VISIBLE_DEVICES="
            )
        _check_gguf(Path(gguf))
    found = layout.of(model)
    if check_choice("compile", compile, (False, True)):
        compiled.check_compilable(model)
    check_integer("tokens", tokens, low=4)
    known = tokens - check_integer("new_tokens", new_tokens, 2, tokens - 2) - 1
    models.check_window(model, tokens, known)
    ids = text_ids(tokenizer, text)[:tokens]
    if len(ids) < tokens:
        raise ValueError(f"text has {len(ids):,} tokens, and tokens is {tokens:,}")
    rounds = check_integer("rounds", rounds, low=1)
    if cast and found.keeps_state:
        raise ValueError(
            "cast does not apply to a model with a recurrent state: load it in that dtype"
        )
    with models.eval_mode(model), TemporaryDirectory() as folder:
        prefilled = _prefill(model, ids, known, prefill, progress)
        truth = _stock_logits(model, prefilled, ids[known:-1])
        if cast:
            model, prefilled = _cast(model, prefilled, getattr(torch, cast))
        contenders = _contenders(model, prefilled, config, compile)
        if gguf is not None:
            contenders |= _llama_cpp_contenders(Path(gguf), prefilled, Path(folder))
        trial = ids[: known + 1 + _TRIAL_STEPS]
        chosen = {name: _fastest(name, each, trial, truth) for name, each in contenders.items()}
        runs: dict[str, list[Timed]] = {name: [] for name in chosen}
        for name in tqdm([*chosen] * rounds, desc="generate", disable=not progress):
            runs[name].append(chosen[name][1](ids))
    table = pd.DataFrame(
        {"cache": name, **_summary(each), "kl": _kl(truth, each[-1]), "form": chosen[name][0]}
        for name, each in runs.items()
    )
    table.insert(4, "over_stock", table.tokens_per_s / table.tokens_per_s[0])
    where = machine.describe("triton" if model.device.type == "cuda" else "cpu")
    sizes: dict[str, Any] = {
        "tokens": tokens,
        "new_tokens": new_tokens,
        "config": full_name(config),
    }
    return table.assign(**sizes, **models.describe(model), **where)


def gpu_rows(log: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Time a model of Llama-8B's shape on a GPU, in `generate()` and as one CUDA graph.

    The weights and the cache are random, so δ is chosen to keep a stated share of the tokens. With
    no GPU, a tiny model goes through `generate()` in the interpreter, untimed.
    """
    from ffd_lab.bench import decoders

    on_gpu = torch.cuda.is_available()
    sizes = _LLAMA_8B if on_gpu else _TINY
    tokens = _tokens_that_fit() if on_gpu else 140
    steps = 32 if on_gpu else 2
    halvings = 10 if on_gpu else 1
    if on_gpu and tokens < _SHORTEST:
        log("A model of Llama-8B's shape does not fit on this card, and was left out.")
        return
    model, prefilled = _random_model(sizes, tokens - steps - 1, "cuda" if on_gpu else "cpu")
    ids = np.random.default_rng(0).integers(sizes["vocab_size"], size=tokens).tolist()
    trial = ids[: tokens - steps + 2]
    sparse = partial(decoders.sparse, model, prefilled)
    delta = least_delta(
        lambda x: sparse(Config.fast(x), trial, backend="triton").kept >= _KEPT, halvings
    )
    config = Config.fast(delta)
    truth = decoders.stock(model, prefilled, trial).logits
    form, dense = _fastest("dense attention", decoders.dense(model, prefilled, False), trial, truth)
    contenders = {
        ("generate", "stock"): partial(decoders.stock, model, prefilled, ids),
        ("generate", f"dense, {form}"): partial(dense, ids),
        ("generate", "ffd"): partial(sparse, config, ids, backend="triton"),
    }
    if on_gpu:
        contenders["graph", f"dense, {form}"] = partial(
            decoders.dense_graph, model, prefilled, form, steps
        )
        contenders["graph", "ffd"] = partial(decoders.sparse_graph, model, prefilled, config, steps)
    shared = {"data": "synthetic", "tokens": tokens, "config": repr(config)}
    for (how, attention), contender in contenders.items():
        try:
            found = _summary([contender()])
        except Exception as error:
            if attention == "ffd":
                raise
            log(f"The rival {how} with {attention} was left out: {error}")
            continue
        found = found if on_gpu else dict.fromkeys(found, math.nan) | {"kept": found["kept"]}
        yield {"step": how, "attention": attention} | found | shared | machine.describe("triton")


def _summary(runs: "list[Timed]") -> dict[str, float]:
    seconds = np.array([run.seconds for run in runs])
    rates = 1 / seconds.mean(axis=1)
    return {
        "tokens_per_s": np.median(rates),
        "slowest": rates.min(),
        "fastest": rates.max(),
        "first_step_ms": np.median(seconds[:, 0]) * 1e3,
        "later_step_ms": np.median(seconds[:, 1:]) * 1e3,
        "kept": runs[-1].kept,
    }


def _fastest(
    name: str, forms: "dict[str, Decoder]", trial: list[int], truth: torch.Tensor
) -> "tuple[str, Decoder]":
    """The form of a contender that is fastest on a few steps. They also compile what needs it."""
    if len(forms) == 1:
        next(iter(forms.values()))(trial)
        return next(iter(forms.items()))
    seconds = {}
    cause = ""
    for form, decoder in forms.items():
        try:
            timed = decoder(trial)
            if not (kl := _kl(truth, timed)) < _WRONG:
                raise ValueError(f"its predictions are not this model's (KL {kl:.2g})")
            seconds[form] = np.median(timed.seconds[1:])
        except Exception as error:  # not every form takes every model, and each fails its own way
            cause = cause or str(error)
    if not seconds:
        raise ValueError(f"{name} cannot be timed: {cause}")
    best = min(seconds, key=seconds.__getitem__)
    return best, forms[best]


@torch.no_grad()
def _prefill(model: Any, ids: list[int], count: int, path: PathLike | None, progress: bool) -> Any:
    """The cache after the first `count` of `ids`."""
    from ffd_lab.hf import models, prefills

    cache: Any = prefills.cache_of(model, ids, path, count, progress) if path else None
    stored = cache.get_seq_length() if path else 0
    if stored < count:
        _, cache = models.feed(model, torch.tensor([ids[stored:count]]), cache)
    return cache


@torch.no_grad()
def _stock_logits(model: Any, prefilled: Any, ids: list[int]) -> torch.Tensor:
    """The logits [steps, vocabulary] after each of `ids`."""
    from ffd_lab.hf import layout, models

    cache = deepcopy(prefilled)
    if layout.of(model).takes_steps:
        return models.feed_steps(model, torch.tensor([ids]), cache)[0].cpu()
    return torch.cat([models.feed(model, torch.tensor([[x]]), cache)[0].cpu() for x in ids])


def _contenders(
    model: Any, prefilled: Any, config: Method, compile: bool
) -> "dict[str, dict[str, Decoder]]":
    from ffd_lab.bench import decoders
    from ffd_lab.hf import layout

    sparse = partial(decoders.sparse, model, prefilled)
    found: dict[str, dict[str, Decoder]] = {
        "stock": {"": partial(decoders.stock, model, prefilled)},
        "preallocated": {"": partial(decoders.preallocated, model, prefilled)},
        "ffd": {"": partial(sparse, config)},
    }
    if not layout.of(model).is_plain:  # only keys and values can be moved into a static cache
        del found["preallocated"]
    if compile:
        everything = partial(sparse, config.kernel_config, delta=np.inf, compile=True)
        found["compiled dense"] = decoders.dense(model, prefilled, compiles=True)
        found["compiled ffd, all kept"] = {"": everything}
        found["compiled ffd"] = {"": partial(sparse, config, compile=True)}
    return found


def _llama_cpp_contenders(
    path: Path, prefilled: Any, folder: Path
) -> "dict[str, dict[str, Decoder]]":
    from ffd_lab.bench import decoders

    found = {"llama.cpp": decoders.gguf(path, prefilled)}
    if smaller := decoders.with_8_bit_weights(path, folder):
        found["llama.cpp, 8-bit weights"] = decoders.gguf(smaller, prefilled)
    return found


def _kl(truth: torch.Tensor, timed: "Timed") -> float:
    if truth.shape[1] != timed.logits.shape[1]:
        raise ValueError("its vocabulary is not this model's")
    p, q = (x.double().log_softmax(dim=1) for x in (truth[: len(timed.logits)], timed.logits))
    return float(torch.where(p.isneginf(), 0, p.exp() * (p - q)).sum(dim=1).mean())


def _cast(model: Any, cache: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    model = deepcopy(model)
    for weight in model.parameters():  # `model.to` would round RoPE's frequencies too
        weight.data = weight.data.to(dtype)
    for layer in (x for x in cache.layers if getattr(x, "keys", None) is not None):
        layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
    return model, cache


def _check_gguf(path: Path) -> None:
    if not find_spec("llama_cpp"):
        raise ValueError("timing llama.cpp needs its package: pip install llama-cpp-python")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file")


def _tokens_that_fit() -> int:
    """The longest power of two whose dense cache fits beside the weights."""
    torch.cuda.empty_cache()
    room = (torch.cuda.mem_get_info()[0] - _WEIGHT_BYTES) / (1.4 * _TOKEN_BYTES)
    return min(_LONGEST, 1 << int(math.log2(max(1, room))))


def _random_model(sizes: dict[str, Any], tokens: int, device: str) -> tuple[Any, Any]:
    """A model and a cache whose layers share one pair of tensors, until a contender copies it."""
    from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**sizes, max_position_embeddings=2 * _LONGEST)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        shape = 1, config.num_key_value_heads, tokens, config.head_dim
        k, v = (torch.randn(shape, dtype=model.dtype) for _ in range(2))
    cache = DynamicCache(config=config)
    for layer in cache.layers:
        layer.lazy_initialization(k, v)
        layer.keys, layer.values = k, v
    return model, cache

"""Loading, running and identifying a model, whatever its family and the version of transformers."""

import inspect
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionCacheLayerMixin

from ffd_lab._checks import first_line
from ffd_lab._files import read_json
from ffd_lab.hf import hub

# Arguments of an attention function that do not change what it computes.
_HARMLESS = {
    "cache_position",
    "logits_to_keep",
    "num_items_in_batch",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "s_aux",  # sink logits, which every way to attend here takes
    "sliding_window",  # it is in the mask too, and callers deal with such layers
    "use_cache",
}
_UNSUPPORTED = {"softcap": "soft-capped scores", "dropout": "dropout"}
_PROBE_TOKENS = 13  # a prompt, and one for a decode step
_PROBE_PARTS = 32  # of the vocabulary
PREDICTS_OTHERWISE = "predicts otherwise, as after a change to its weights, config or hooks"


class Unsupported(ValueError):
    """Something that a model does rules out FFD."""


def load(name: str, revision: str | None = None, dtype: str | None = None) -> tuple[Any, Any]:
    """A causal model and its tokenizer from the hub or a folder. No remote code is run."""
    cuda = torch.cuda.is_available()
    dtype = dtype or ("auto" if cuda else "float32")
    kind = None
    with suppress(ValueError):  # the folder of an adapter has no config
        kind = type(_from_pretrained(transformers.AutoConfig, name, revision))
    auto = transformers.AutoModelForCausalLM
    if (
        kind
        and kind not in auto._model_mapping
        and kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    ):
        auto = transformers.AutoModelForImageTextToText
    model = _from_pretrained(auto, name, revision, dtype=dtype)
    model.config._commit_hash = _commit(model, revision or "main")
    return model.to("cuda" if cuda else "cpu").eval(), load_tokenizer(name, revision)


def resolve(model: Any, tokenizer: Any, revision: str | None) -> tuple[Any, Any]:
    """A model and its tokenizer, from a name, a folder or a model that is loaded."""
    if isinstance(model, str | os.PathLike):
        model, own_tokenizer = load(os.fspath(model), revision)
        tokenizer = own_tokenizer if tokenizer is None else tokenizer
    elif revision is not None:
        raise ValueError("revision applies only to a model that is given by name")
    return runnable(model), tokenizer


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    return _from_pretrained(transformers.AutoTokenizer, *_source(name, revision, "tokenizer*"))


def window_of(name: str, revision: str | None = None) -> float:
    """The `window` of a model that is not loaded: infinite if it does not say."""
    return window(
        _from_pretrained(transformers.AutoConfig, *_source(name, revision, "config.json"))
    )


def window(config: PreTrainedConfig) -> float:
    """The most tokens that a model takes. Scaled RoPE may reach past the config's own figure."""
    stated = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not stated or stated < 0:
        stated = math.inf
    scaled = [
        (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)
        for rope in _ropes(config, "yarn", "dynamic", "linear")
    ]
    longest = max([stated, *scaled])
    return longest if longest == math.inf else int(longest)


def _ropes(config: PreTrainedConfig, *kinds: str) -> list[dict[str, Any]]:
    """The settings of RoPE that are of these kinds. Some models have one for each type of layer."""
    given = getattr(config.get_text_config(), "rope_parameters", None) or {}
    each = [x for x in (given, *given.values()) if isinstance(x, dict)]
    return [x for x in each if x.get("rope_type") in kinds]


def _source(name: str, revision: str | None, files: str) -> tuple[str, str | None]:
    """Where these files are. The folder of an adapter may leave them to its base model."""
    adapter = Path(name, "adapter_config.json")
    if adapter.is_file() and not any(Path(name).glob(files)):
        settings = read_json(adapter)
        return settings.get("base_model_name_or_path") or name, settings.get("revision")
    return name, revision


def _from_pretrained(kind: Any, name: str, revision: str | None, **options: Any) -> Any:
    options |= {"revision": revision, "trust_remote_code": False}
    if not Path(name).is_dir():
        what = f"load the model {name!r} from the Hugging Face hub"
        with hub.downloading(what, "Check the name and the network, or give a folder") as where:
            return kind.from_pretrained(name, **options, **where)
    try:
        return kind.from_pretrained(name, **options)
    except Exception as error:  # each kind of file fails in its own way
        cause = first_line(error)
        raise ValueError(f"cannot load the model {name!r} from that folder: {cause}") from error


def unwrapped(model: Any) -> PreTrainedModel:
    """The transformers model itself, also from inside a wrapper of PEFT or torch.compile."""
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    found = next((x for x in parts if isinstance(x, transformers.PreTrainedModel)), None)
    if found is None or not found.can_generate():
        raise ValueError(f"model must be a causal Hugging Face model, got {type(model).__name__}")
    if found.config.is_encoder_decoder:
        raise ValueError(
            f"{type(found).__name__} is an encoder-decoder, and FFD needs a causal model"
        )
    return found


def uncompiled(module: Any) -> Any:
    """The module itself, also from inside a wrapper of torch.compile."""
    return getattr(module, "_orig_mod", module)


def runnable(model: Any) -> PreTrainedModel:
    """The unwrapped model, unless its adapter acts outside the layers and so needs the wrapper."""
    inner = unwrapped(model)
    for adapter in getattr(model, "peft_config", {}).values():
        switches = getattr(adapter, "alora_invocation_tokens", None) or adapter.peft_type == "XLORA"
        if adapter.is_prompt_learning or switches:
            raise Unsupported(
                f"this adapter ({adapter.peft_type.value}) acts outside the model's layers, so "
                "only enable takes it, with the wrapper's own generate()"
            )
    return inner


def check_window(
    model: PreTrainedModel,
    tokens: int,
    prefilled: int | None = None,
    advice: str = "ask for fewer with tokens or max_tokens (--tokens, --max-tokens)",
) -> None:
    """Refuse a text of `tokens` that does not fit. The first pass reads `prefilled`, or all."""
    if tokens > (most := window(model.config)) and not _ropes(model.config, "dynamic"):
        raise ValueError(f"{tokens:,} tokens are past the model's window of {most:,}: {advice}")
    for rope in _ropes(model.config, "longrope") if prefilled is not None else ():
        if prefilled <= (switch := rope["original_max_position_embeddings"]) < tokens:
            raise ValueError(
                f"LongRoPE changes all keys after {switch:,} tokens, and the steps here cross "
                "that: make the text end before it, or the prompt longer than it"
            )


def check_softmax_attention(module: Any, options: dict[str, Any]) -> None:
    """Refuse any argument of the attention function that plain causal softmax would ignore."""
    for name, value in options.items():
        unused = (
            value is None or (name == "dropout" and value == 0) or (name == "is_causal" and value)
        )
        if not unused and name not in _HARMLESS:
            what = (
                f"{_UNSUPPORTED[name]} ({name})"
                if name in _UNSUPPORTED
                else f"the unknown argument {name!r}"
            )
            advice = ": call model.eval()" if name == "dropout" else ""
            raise Unsupported(
                f"{type(module).__name__} uses {what}, which is not supported{advice}"
            )


def rope_follows_length(model: PreTrainedModel) -> bool:
    """Whether RoPE's frequencies depend on the length of the sequence."""
    return bool(_ropes(model.config, "longrope", "dynamic"))


def reset_rope(model: PreTrainedModel) -> None:
    """Make dynamic RoPE forget the longest text so far, which it does when it reads a short one."""
    if _ropes(model.config, "dynamic"):
        with torch.no_grad():
            feed(model, torch.tensor([[0]]), None)


def device(model: PreTrainedModel) -> torch.device:
    """Where token ids go. A model with offloaded weights moves them on by itself."""
    is_offloaded = model.device.type == "meta" and any(
        hasattr(x, "_hf_hook") for x in model.modules()
    )
    return torch.device("cpu") if is_offloaded else model.device


def cache_argument(model: PreTrainedModel) -> str:
    """The name under which the model's forward takes, and returns, its cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def inputs(model: PreTrainedModel, ids: torch.Tensor, cache: Cache | None) -> dict[str, Any]:
    """The arguments of a pass over ids [B, n] after `cache`."""
    found: dict[str, Any] = {
        "input_ids": ids.to(device(model)),
        cache_argument(model): cache,
        "use_cache": True,
    }
    layers = getattr(cache, "layers", ())
    has_state = any(isinstance(x, LinearAttentionCacheLayerMixin) for x in layers)
    # Bamba would count every pass from 0, and Qwen-VL from where its last picture left off.
    may_miscount = has_state or hasattr(model.base_model, "rope_deltas")
    if may_miscount and "position_ids" in inspect.signature(model.forward).parameters:
        past = max(
            (x.get_seq_length() for x in layers if isinstance(x, CacheLayerMixin)), default=0
        )
        found["position_ids"] = torch.ones_like(found["input_ids"]).cumsum(dim=1) + (past - 1)
    return found


def feed(
    model: PreTrainedModel, ids: torch.Tensor, cache: Cache | None, hooked: bool = True, **more: Any
) -> tuple[torch.Tensor, Any]:
    """Run ids [B, n] after `cache`. Returns the last position's logits [B, vocabulary] and it."""
    name = cache_argument(model)
    only_last = "logits_to_keep" in inspect.signature(model.forward).parameters
    options = {"logits_to_keep": 1} if only_last else {}
    output = (model if hooked else model.forward)(**inputs(model, ids, cache) | options | more)
    return output.logits[:, -1], getattr(output, name, None)


def feed_steps(model: PreTrainedModel, ids: torch.Tensor, cache: Cache | None) -> torch.Tensor:
    """Logits [B, n, vocabulary] from one pass, in which each of ids [B, n] is a decode step."""
    return model(**inputs(model, ids, cache), logits_to_keep=ids.shape[1]).logits


@contextmanager
def eval_mode(model: torch.nn.Module) -> Iterator[None]:
    """Turn dropout off for a while, in adapters too. Its noise would count as sparsity's error.

    Every way into a model runs under this.
    """
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    """`eval_mode` with no gradient or compiling, which leaves the random numbers as they were."""
    eager = torch.compiler.set_stance("force_eager")
    with eager, eval_mode(model), torch.no_grad(), torch.random.fork_rng([]):
        yield


def describe(model: PreTrainedModel) -> dict[str, Any]:
    """What a result needs to say about the model that gave it."""
    name = model.name_or_path
    return {
        "model": (Path(name).name if Path(name).is_dir() else name) or type(model).__name__,
        "revision": _commit(model),
        "model_dtype": str(model.dtype).removeprefix("torch."),
        "transformers": transformers.__version__,
    }


def identify(model: PreTrainedModel) -> dict[str, Any]:
    """`describe`, with what tells models of one name apart, such as two checkpoints in a folder."""
    at_hand = (p.detach() for p in model.parameters() if not p.is_meta)
    first_weights = b"".join(p.flatten()[:16].float().cpu().numpy().tobytes() for p in at_hand)
    return describe(model) | {"weights": crc32(first_weights), "setup": _setup(model)}


def _setup(model: PreTrainedModel) -> str:
    """What changes a model's predictions and not its weights: scaled RoPE, and adapters in use."""
    ropes = _ropes(model.config, "yarn", "dynamic", "linear", "longrope", "llama3")
    words = {f"{rope['rope_type']} RoPE ×{rope.get('factor') or 1:g}" for rope in ropes}
    for part in model.modules():
        if hasattr(part, "base_layer") and not getattr(part, "disable_adapters", True):
            words |= {f"adapter {name}" for name in part.active_adapters}
    return ", ".join(sorted(words)) or "plain"


def difference(stored: dict[str, Any], identity: dict[str, Any]) -> str | None:
    """The first thing in which a file's model differs from one that `identify` gave."""
    names = ("model", "revision", "model_dtype", "weights", *["setup"] * ("setup" in stored))
    return next((name for name in names if stored.get(name) != identity[name]), None)


def probe(model: PreTrainedModel) -> list[list[float]]:
    """A little of what the model does, hooks included, for `predicts_otherwise` to compare.

    It is the largest logit in each part of the vocabulary, after fixed tokens and after a step.
    """
    count = int(min(_PROBE_TOKENS, window(model.config)))
    # A vocabulary's first tokens are special ones, which a model may never have been trained on.
    ids = (300 + 37 * torch.arange(count)[None]) % model.get_input_embeddings().num_embeddings
    with evaluating(model):
        first, cache = feed(model, ids[:, :-1], None)
        second, _ = feed(model, ids[:, -1:], cache)
    logits = torch.cat([first, second]).float()
    parts = logits.tensor_split(min(_PROBE_PARTS, logits.shape[1]), dim=1)
    largest = torch.stack([part.amax(dim=1) for part in parts], dim=1)
    largest = largest.where(largest.abs() < 1e4, 0)  # some models rule tokens out with -inf
    return [[float(f"{x:.6g}") for x in row] for row in largest.tolist()]


def predicts_otherwise(stored: dict[str, Any], identity: dict[str, Any]) -> bool:
    """Whether a file's "probe", if it has one, differs from this model's by more than rounding."""
    if "probe" not in stored:
        return False
    theirs, ours = torch.tensor(stored["probe"]), torch.tensor(identity["probe"])
    if theirs.shape != ours.shape:
        return True
    dtype = getattr(torch, identity["model_dtype"])
    # What all logits have in common changes no prediction, but makes their last digit coarser.
    last_digit = torch.finfo(dtype).eps * ours.norm()
    theirs, ours = (x - x.mean(dim=1, keepdim=True) for x in (theirs, ours))
    return bool((ours - theirs).norm() > rounding(dtype) * ours.norm() + 2 * last_digit)


def rounding(dtype: torch.dtype) -> float:
    """The share by which a model's logits may differ between machines or forms of attention."""
    return max(2e-3, 24 * torch.finfo(dtype).eps)


def _commit(model: PreTrainedModel, revision: str | None = None) -> str | None:
    """The hub commit that a model came from, if that is certain. transformers 5.27 forgets it."""
    if known := getattr(model.config, "_commit_hash", None):
        return known
    with suppress(ValueError):  # a folder's path is no name on the hub
        path = try_to_load_from_cache(model.name_or_path, "config.json", revision=revision)
        if isinstance(path, str):
            snapshot = Path(path).parent
            if revision or len(list(snapshot.parent.iterdir())) == 1:
                return snapshot.name
    return None

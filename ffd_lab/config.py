"""The settings of the method, and its presets."""

import math
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from typing import Any, Literal, Self

from ffd_lab._checks import check_choice, check_delta, check_integer, check_number

PRESETS = ("centered", "fast", "lean", "paper", "released")
_PSEUDO_MAXIMA = ("scan", "refined", "recent", "sampled", "true")
_RESIDUALS = ("fp8", "int8", "whole", "none")


class DefaultDelta(float):
    """The δ of a call that gives none, which leaves each preset its own. Most have 5."""


DEFAULT_DELTA = DefaultDelta(5)


@dataclass(frozen=True)
class Config:
    """How keys are stored and how blocks are chosen. `Config()` is the `paper` preset.

    Symmetric levels have the center 0 and the step max|k| / 1.5. Centered ones have (max + min) / 2
    and (max - min) / 4. Both are stored as float16, with the step rounded up. An int8 residual
    counts in units of step / 254, and an fp8 one saturates at 448. `scan_channels` below 1 needs
    `residual="whole"`. With symmetric levels, the scan is too noisy for compensation to help.

    Attributes:
        delta: Blocks within this many nats of the pseudo-max are kept. `math.inf` keeps all.
        bits: Width of the codes that the scan reads: 1, 2, 4 or 8.
        quantizer: Levels are "symmetric" about zero, or "centered" on each channel's range.
        residual: How the rest of a key is stored: "fp8" (e4m3), "int8" or "none". With "whole"
            the 8 bits hold all of the key, so that refining needs no codes.
        page_size: Tokens quantized together, a power of two.
        block_size: Tokens kept or skipped together, a power of two. By default a whole page.
        pseudo_max: The best "scan" score of the first and last sealed page; the best "refined"
            score of those pages and the tail; the log-sum-exp of the "recent" refined scores, of
            the last sealed page and the tail; the log-sum-exp of all scores as "sampled" from the
            scan of four pages; or the "true" maximum: the best refined score of all tokens, which
            takes a full pass and serves only as an ablation.
        sink_tokens: Blocks that hold any of the first this many tokens are always kept.
        keep_last_page: Whether the last sealed page is always kept.
        compensate: Whether skipped tokens count with their scan score and a mean value.
        mean_of: Whether that is the mean of the token's "page", or of "all" sealed pages.
        scan_channels: The share of channels that the scan reads. The rest count at their center.
        value_bits: 16 leaves values as they came. 8 rounds them, with a scale for each token.
        exact_sink: Whether the first `sink_tokens` keys are also stored unquantized.
        sample: Whether a block below the threshold is still read, with the probability p =
            exp(score - threshold), and then counts 1 / p times. This replaces compensation.
        preset_name: The preset that made it, which names it in tables. It is not a setting.
    """

    delta: float = 5.0
    _: KW_ONLY
    bits: int = 2
    quantizer: Literal["symmetric", "centered"] = "symmetric"
    residual: Literal["fp8", "int8", "whole", "none"] = "fp8"
    page_size: int = 128
    block_size: int = None  # type: ignore[assignment]  # an int once constructed
    pseudo_max: Literal["scan", "refined", "recent", "sampled", "true"] = "scan"
    sink_tokens: int = 0
    keep_last_page: bool = False
    compensate: bool = False
    mean_of: Literal["page", "all"] = "page"
    scan_channels: float = 1.0
    value_bits: int = 16
    exact_sink: bool = False
    sample: bool = False
    preset_name: InitVar[str | None] = None

    def __post_init__(self, preset_name: str | None) -> None:
        page_size = _check_power_of_two("page_size", self.page_size)
        block_size = page_size if self.block_size is None else self.block_size
        checked = {
            "delta": check_delta(self.delta),
            "bits": self._checked_bits(),
            "quantizer": check_choice("quantizer", self.quantizer, ("symmetric", "centered")),
            "residual": check_choice("residual", self.residual, _RESIDUALS),
            "page_size": page_size,
            "block_size": _check_power_of_two("block_size", block_size),
            "pseudo_max": check_choice("pseudo_max", self.pseudo_max, _PSEUDO_MAXIMA),
            "sink_tokens": check_integer("sink_tokens", self.sink_tokens, low=0),
            "keep_last_page": check_choice("keep_last_page", self.keep_last_page, (False, True)),
            "compensate": check_choice("compensate", self.compensate, (False, True)),
            "mean_of": check_choice("mean_of", self.mean_of, ("page", "all")),
            "scan_channels": check_number("scan_channels", self.scan_channels, 1e-9, 1),
            "value_bits": check_choice("value_bits", self.value_bits, (8, 16)),
            "exact_sink": check_choice("exact_sink", self.exact_sink, (False, True)),
            "sample": check_choice("sample", self.sample, (False, True)),
            "preset_name": check_choice("preset_name", preset_name, (None, *PRESETS)),
        }
        if block_size > page_size:
            raise ValueError(
                f"block_size must be at most page_size ({page_size}), got {block_size}"
            )
        if self.exact_sink and self.sink_tokens > page_size:
            raise ValueError(
                f"exact_sink takes at most a page of sink_tokens, got {self.sink_tokens}"
            )
        if self.scan_channels < 1 and self.residual != "whole":
            raise ValueError(
                f"scan_channels below 1 needs residual='whole', got {self.residual!r}, which is of "
                "no use without all the codes"
            )
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def adds_mean(self) -> bool:
        """Whether a mean value stands for the skipped tokens."""
        return self.compensate and not self.sample

    @property
    def estimates_skipped(self) -> bool:
        """Whether anything stands for the skipped tokens, and so a step estimates their weight."""
        return self.compensate or self.sample

    def _checked_bits(self) -> int:
        return check_choice("bits", check_integer("bits", self.bits), (1, 2, 4, 8))

    @classmethod
    def paper(cls, delta: float = 5.0, **changes: Any) -> Self:
        """The authors' method as they describe it: a cut at exp(-delta)."""
        changes.setdefault("preset_name", "paper")
        return cls(delta, **changes)

    @classmethod
    def released(cls, delta: float = 5.0, **changes: Any) -> Self:
        """The authors' method as their kernel runs it: a cut at 2 ** -delta.

        `delta` is in bits here. The config holds it in nats, like every other.
        """
        changes.setdefault("preset_name", "released")
        return cls(check_delta(delta) * math.log(2), **changes)

    @classmethod
    def centered(cls, delta: float = 5.0, **changes: Any) -> Self:
        """This project's variant: centered codes, small blocks and a refined pseudo-max."""
        page_size = _check_power_of_two("page_size", changes.get("page_size", cls.page_size))
        choices: dict[str, Any] = {
            "quantizer": "centered",
            "residual": "int8",
            "block_size": min(16, page_size),
            "pseudo_max": "refined",
            "sink_tokens": 16,
            "keep_last_page": True,
            "preset_name": "centered",
        }
        return cls(delta, **(choices | changes))

    @classmethod
    def lean(cls, delta: float = 5.0, **changes: Any) -> Self:
        """`centered`, with single tokens, compensation, and a cut that ignores the sink."""
        choices: dict[str, Any] = {
            "block_size": 1,
            "pseudo_max": "recent",
            "sink_tokens": 4,
            "keep_last_page": False,
            "compensate": True,
            "preset_name": "lean",
        }
        return cls.centered(delta, **(choices | changes))

    @classmethod
    def fast(cls, delta: float = 9.0, **changes: Any) -> Self:
        """`lean`, scanning a quarter of the channels, with 8 bits for a kept key and its value.

        It keeps the tokens that seem to hold more than exp(-delta) of a head's attention, and a
        sample of the others. With `sample=False`, or with any setting of compensation, it makes a
        hard cut instead, which fails on a head that is spread over more than exp(delta) tokens.

        The scanned channels are those where q·step is largest in the last sealed page, summed in
        squares over the group. One choice serves the whole step, so a kernel reads few streams. The
        total weight is estimated from the tail, the last page, and the median of three pages spread
        over the rest. The sink counts at exp(-3) in it, since it adds little to the output.
        """
        page_size = _check_power_of_two("page_size", changes.get("page_size", cls.page_size))
        choices: dict[str, Any] = {
            "sink_tokens": min(4, page_size),
            "residual": "whole",
            "pseudo_max": "sampled",
            "mean_of": "all",
            "scan_channels": 0.25,
            "value_bits": 8,
            "exact_sink": True,
            "sample": changes.keys().isdisjoint(("compensate", "mean_of")),
            "preset_name": "fast",
        }
        return cls.lean(delta, **(choices | changes))

    @classmethod
    def preset(cls, name: str, delta: float = DEFAULT_DELTA, **changes: Any) -> Self:
        """The preset called `name`, with `delta` in that preset's own unit, or its default."""
        make = getattr(cls, check_choice("preset", name, PRESETS))
        return make(**changes) if isinstance(delta, DefaultDelta) else make(delta, **changes)


def settings_of(config: Config) -> dict[str, Any]:
    return {item.name: getattr(config, item.name) for item in fields(config)}


def check_config(config: Any) -> Config:
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.fast(), got {config!r}")
    return config


def _check_power_of_two(name: str, value: Any) -> int:
    number = check_integer(name, value, low=1)
    if number & (number - 1):
        raise ValueError(f"{name} must be a power of two, got {number}")
    return number

"""The settings of the method, and its presets."""

import math
from dataclasses import KW_ONLY, InitVar, dataclass, fields
from typing import Any, Literal, Self

from ffd_lab._checks import check_choice, check_delta, check_integer

PRESETS = ("centered", "lean", "paper", "released")
_PSEUDO_MAXIMA = ("scan", "refined", "recent", "true")
_FIRST_SETTINGS = {"delta", "bits", "quantizer", "residual", "page_size", "block_size"}
_FIRST_SETTINGS |= {"pseudo_max", "sink_tokens", "keep_last_page", "compensate"}


@dataclass(frozen=True)
class Config:
    """How keys are stored and how blocks are chosen. `Config()` is the `paper` preset.

    Attributes:
        delta: Blocks within this many nats of the pseudo-max are kept. `math.inf` keeps all.
        bits: Width of the codes that the scan reads: 1, 2, 4 or 8.
        quantizer: Levels are "symmetric" about zero, or "centered" on each channel's range.
        residual: How the rest of a key is stored: "fp8" (e4m3), "int8" or "none".
        page_size: Tokens quantized together, a power of two.
        block_size: Tokens kept or skipped together, a power of two. By default a whole page.
        pseudo_max: The best "scan" score of the first and last sealed page; the best "refined"
            score of those pages and the tail; the log-sum-exp of the "recent" refined scores, of
            the last sealed page and the tail; or the "true" maximum: the best refined score of
            all tokens, which takes a full pass and serves only as an ablation.
        sink_tokens: Blocks that hold any of the first this many tokens are always kept.
        keep_last_page: Whether the last sealed page is always kept.
        compensate: Whether skipped tokens count with their scan score and their page's mean value.
        preset_name: The preset that made it, which names it in tables. It is not a setting.
    """

    delta: float = 5.0
    _: KW_ONLY
    bits: int = 2
    quantizer: Literal["symmetric", "centered"] = "symmetric"
    residual: Literal["fp8", "int8", "none"] = "fp8"
    page_size: int = 128
    block_size: int = None  # type: ignore[assignment]  # an int once constructed
    pseudo_max: Literal["scan", "refined", "recent", "true"] = "scan"
    sink_tokens: int = 0
    keep_last_page: bool = False
    compensate: bool = False
    preset_name: InitVar[str | None] = None

    def __post_init__(self, preset_name: str | None) -> None:
        page_size = _check_power_of_two("page_size", self.page_size)
        block_size = page_size if self.block_size is None else self.block_size
        checked = {
            "delta": check_delta(self.delta),
            "bits": check_choice("bits", check_integer("bits", self.bits), (1, 2, 4, 8)),
            "quantizer": check_choice("quantizer", self.quantizer, ("symmetric", "centered")),
            "residual": check_choice("residual", self.residual, ("fp8", "int8", "none")),
            "page_size": page_size,
            "block_size": _check_power_of_two("block_size", block_size),
            "pseudo_max": check_choice("pseudo_max", self.pseudo_max, _PSEUDO_MAXIMA),
            "sink_tokens": check_integer("sink_tokens", self.sink_tokens, low=0),
            "keep_last_page": check_choice("keep_last_page", self.keep_last_page, (False, True)),
            "compensate": check_choice("compensate", self.compensate, (False, True)),
            "preset_name": check_choice("preset_name", preset_name, (None, *PRESETS)),
        }
        if block_size > page_size:
            raise ValueError(
                f"block_size must be at most page_size ({page_size}), got {block_size}"
            )
        for name, value in checked.items():
            object.__setattr__(self, name, value)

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
        """`centered`, for the fewest bytes: single tokens, compensation, and a cut that ignores
        the sink."""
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
    def preset(cls, name: str, delta: float = 5.0, **changes: Any) -> Self:
        """The preset called `name`, with `delta` in that preset's own unit."""
        return getattr(cls, check_choice("preset", name, PRESETS))(delta, **changes)


def settings_of(config: Config) -> dict[str, Any]:
    return {item.name: getattr(config, item.name) for item in fields(config)}


def without_later_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings as files and digests hold them, so that a new field of `Config` changes neither."""
    later = {x.name: x.default for x in fields(Config) if x.name not in _FIRST_SETTINGS}
    return {name: x for name, x in settings.items() if name not in later or x != later[name]}


def check_config(config: Any) -> Config:
    if not isinstance(config, Config):
        raise ValueError(f"config must be a Config, such as Config.centered(), got {config!r}")
    return config


def _check_power_of_two(name: str, value: Any) -> int:
    number = check_integer(name, value, low=1)
    if number & (number - 1):
        raise ValueError(f"{name} must be a power of two, got {number}")
    return number

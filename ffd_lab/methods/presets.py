"""The presets as rules. These, and their calibrations, are what the kernels run."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ffd_lab.config import Config, settings_of, without_later_defaults
from ffd_lab.methods.ffd import FFD


@dataclass(frozen=True)
class Preset(FFD):
    """A preset, with `delta` in the preset's own unit and `changes` to its `Config`."""

    delta: float = 5.0
    preset: str = "centered"
    changes: dict[str, Any] = field(default_factory=dict)

    shared_scan = True

    def __post_init__(self) -> None:
        self.config  # noqa: B018  # checks the settings

    @classmethod
    def of(cls, config: Config) -> Self:
        """Under the name of the preset that made the config, or else of the nearest one."""
        made_by = vars(config).get("preset_name")
        names = [made_by] if made_by else ["paper", "centered", "lean", "fast"]
        preset = min(names, key=lambda name: len(_changes(name, config)))
        delta = round(config.delta / math.log(2), 14) if preset == "released" else config.delta
        return cls(delta, preset, _changes(preset, config))

    @cached_property
    def config(self) -> Config:  # type: ignore[override]
        return Config.preset(self.preset, self.delta, **self.changes)

    @property
    def _config(self) -> Config:
        return self.config

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.preset

    @property
    def kernel_config(self) -> Config | None:
        return self.config if type(self) is Preset else None

    def settings(self) -> dict[str, Any]:
        return settings_of(self.config) | {"delta": float(self.delta)}

    def variant(self) -> dict[str, Any]:
        return _changes(self.preset, self.config)

    def _stored_settings(self) -> dict[str, Any]:
        return without_later_defaults(self.settings())

    def _replace(self, changes: dict[str, Any]) -> Self:
        others = {name: x for name, x in changes.items() if name != "delta"}
        return replace(self, delta=changes.get("delta", self.delta), changes=self.changes | others)


def _changes(preset: str, config: Config) -> dict[str, Any]:
    usual = settings_of(Config.preset(preset, page_size=config.page_size))
    usual |= {"delta": config.delta, "page_size": Config.page_size}
    return {name: x for name, x in settings_of(config).items() if x != usual[name]}

"""A config with its own δ for each layer and query head, and its file."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self
from zlib import crc32

import numpy as np

from ffd_lab import _legacy
from ffd_lab._checks import check_deltas, check_integer, check_number, warn
from ffd_lab._files import PathLike, check_version, read_json, write_text
from ffd_lab.config import PRESETS, Config, check_config, settings_of
from ffd_lab.methods.base import Head, Parts, Scan
from ffd_lab.methods.ffd import FFD
from ffd_lab.methods.identity import assignments
from ffd_lab.methods.presets import Preset

VERSION = 1
_FORMAT = "ffd_lab.calibration"
_ALL = 1e9  # JSON has no infinity


@dataclass(frozen=True, kw_only=True)
class Calibration(FFD):
    """What `calibrate` gives. `hf.enable`, `evals.run` and `sweep` take it in place of a config.

    Attributes:
        shift: Nats added to every δ, down to 0.
        config: All settings but δ.
        delta: For each layer, δ in nats for each query head.
        info: The "model", the "target", and what was reached on the "fitted" and "held_out" text.
    """

    shift: float = 0.0
    config: Config = field()
    delta: Mapping[int, Sequence[float]] = field(repr=False)
    info: Mapping[str, Any] = field(default_factory=dict, repr=False)

    shared_scan = True
    values = (-2.0, -1.0, 0.0, 1.0, 2.0)

    def __post_init__(self) -> None:
        check_config(self.config)
        check_number("shift", self.shift, -1e3, 1e3)
        if not isinstance(self.info, Mapping):
            raise ValueError(f"info must be a dictionary, got {self.info!r}")
        if not isinstance(self.delta, Mapping) or not self.delta:
            raise ValueError("delta must map layers to a δ for each query head")
        checked = {}
        for layer, each in self.delta.items():
            name = f"delta of layer {check_integer('a layer in delta', layer, low=0)}"
            if not isinstance(each, list | tuple | np.ndarray) or not len(each):
                raise ValueError(
                    f"{name} must be a list with a δ for each query head, got {each!r}"
                )
            checked[int(layer)] = check_deltas(each, len(each), name)
        object.__setattr__(self, "delta", checked)

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"{self._rule.name}-calibrated"

    def settings(self) -> dict[str, Any]:
        return {"shift": self.shift}

    def variant(self) -> dict[str, Any]:
        target = self.info.get("target")
        aims = target.items() if isinstance(target, Mapping) else ()
        return self._rule.variant() | {f"target_{name}": x for name, x in aims}

    def deltas(self, layer: int, query_heads: int) -> tuple[float, ...]:
        """One layer's δ, shifted."""
        if layer not in self.delta:
            raise ValueError(f"the calibration has no layer {layer}, only {list(self.delta)}")
        if len(self.delta[layer]) != query_heads:
            raise ValueError(
                f"the calibration is for another model: it has {len(self.delta[layer])} query "
                f"heads in layer {layer}, and this has {query_heads}"
            )
        return tuple(max(0.0, delta + self.shift) for delta in self.delta[layer])

    @property
    def kernel_config(self) -> Config:
        return self.config

    _own_config = kernel_config

    def threshold(self, head: Head, scan: Scan) -> np.ndarray:
        deltas = np.reshape(self.deltas(head.layer, head.kv_heads * len(head.q)), (-1, len(head.q)))
        return scan.pseudo_max - deltas[head.index]

    def _fitted_deltas(self, heads: Mapping[int, int], depth: int) -> dict[int, tuple[float, ...]]:
        if max(self.delta) >= depth:
            raise ValueError(
                f"the calibration is for another model: it has a layer {max(self.delta)}, and "
                f"this has {depth} layers"
            )
        if lacking := sorted(heads.keys() - self.delta.keys()):
            raise ValueError(
                f"the calibration has no δ for layers {lacking}: name them in dense_layers"
            )
        return {layer: self.deltas(layer, count) for layer, count in heads.items()}

    def _check_replaceable(self, replaced: Parts) -> None:
        if replaced.select:
            raise ValueError("a calibration is only a way to select: combine its config instead")

    def warn_if_other(self, model: str | None) -> None:
        fitted = self.info.get("model")
        if fitted and model and str(fitted).split("/")[-1] != model.split("/")[-1]:
            warn(f"the calibration was fitted on {fitted}, and this is {model}")

    def report(self) -> str:
        """What was reached, in words."""
        lines = [", ".join([self.name, *assignments(self.variant())])]
        lines += [f"  heads: {self.info['heads']}"] if "heads" in self.info else []
        for text in ("fitted", "held_out"):
            if reached := self._facts().get(text):
                figures = ", ".join(f"{name} {x:.4g}" for name, x in reached.items())
                lines.append(f"  {text.replace('_', '-')} text: {figures}")
        return "\n".join(lines)

    def save(self, path: PathLike) -> None:
        """Write a JSON file, whole or not at all, with a line for each layer."""
        if not os.fspath(path).endswith(".json"):
            raise ValueError(f"a calibration's file name must end in .json, got {path}")
        nearest = Preset.of(replace(self.config, preset_name=None))  # as `load` would name it
        named = {} if nearest.name == self._rule.name else {"preset": self._rule.name}
        head = {"format": _FORMAT, "version": VERSION, "info": self._facts() | named}
        head["config"] = _stored(self.config)
        head["checksum"] = self._checksum()
        rows = ",\n".join(f'    "{n}": {json.dumps(self._stored_deltas(n))}' for n in self.delta)
        opening = json.dumps(head, indent=2).removesuffix("\n}")
        write_text(path, opening + ',\n  "delta": {\n' + rows + "\n  }\n}\n")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        stored = read_json(path)
        if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
            raise ValueError(f"{path} is not a calibration of ffd_lab")
        check_version(path, stored.get("version"), VERSION)
        try:
            _check_names(
                "the file", stored, {"format", "version", "config", "delta"}, {"info", "checksum"}
            )
            known = set(settings_of(Config())) - {"delta"}
            _check_names("config", stored["config"], set(_stored(Config())), known)
            layers = stored["delta"]
            if not isinstance(layers, dict) or not all(x.isdecimal() for x in layers):
                raise ValueError("delta must map layer numbers to lists")
            delta = {int(layer): each for layer, each in layers.items()}
            if len(delta) < len(layers):
                raise ValueError("delta has a layer twice")
            info = stored.get("info", {})
            named = isinstance(info, dict) and info.get("preset") in PRESETS
            config = Config(**stored["config"], preset_name=info.pop("preset") if named else None)
            found = cls(config=config, delta=delta, info=info)
        except ValueError as error:
            raise ValueError(f"cannot read the calibration {path}: {error}") from None
        edited = stored.get("checksum", found._checksum()) != found._checksum()
        return replace(found, info=found._facts(changed=True)) if edited else found

    def _stored_deltas(self, layer: int) -> list[float]:
        return [min(x, _ALL) for x in self.deltas(layer, len(self.delta[layer]))]

    def _checksum(self) -> int:
        deltas = [self._stored_deltas(layer) for layer in sorted(self.delta)]
        return crc32(json.dumps([list(_stored(self.config).values()), deltas]).encode())

    def _facts(self, changed: bool = False) -> dict[str, Any]:
        """`info`, less what a shift or an edit makes untrue."""
        untrue = ("target", "fitted", "held_out") if self.shift or changed else ()
        return {name: x for name, x in self.info.items() if name not in untrue}

    @cached_property
    def _rule(self) -> Preset:
        return Preset.of(self.config)


def _stored(config: Config) -> dict[str, Any]:
    return {k: x for k, x in _legacy.stored_config(config).items() if k != "delta"}


def _check_names(what: str, found: Any, needed: set[str], optional: set[str]) -> None:
    if not isinstance(found, dict):
        raise ValueError(f"{what} must be a JSON object, got {found!r}")
    if unknown := sorted(set(found) - needed - optional):
        raise ValueError(f"{what} has the unknown entry {unknown[0]!r}")
    if missing := sorted(needed - set(found)):
        raise ValueError(f"{what} lacks {missing[0]!r}")

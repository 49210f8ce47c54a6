"""What a sweep is to measure, checked before any of it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self, TypeAlias

from ffd_lab._checks import check_choice
from ffd_lab.methods import Method, grid
from ffd_lab.methods.identity import identify
from ffd_lab.methods.recorded import Recording
from ffd_lab.sweeps.inputs import Source
from ffd_lab.sweeps.unit import FIGURES

Key: TypeAlias = tuple[int, int, int]  # a unit of work: the trace's index, the layer, the family's
_COLUMNS = {"trace", "tokens", "source", "model", "revision", "layer", "head", "step", "method"}
_COLUMNS |= {"variant", "knob", "value", "samples", "failure", "ffd_lab", "sweep", *FIGURES}


@dataclass(frozen=True)
class Plan:
    inputs: list[Source]
    families: list[list[grid.Point]]
    by: list[str]

    @classmethod
    def of(cls, inputs: list[Source], methods: Any, settings: Mapping[str, Any], by: Any) -> Self:
        names = ({by} if isinstance(by, str) else set(by or ())) - {
            "layer",
            "trace",
        }  # always there
        by = sorted(check_choice("by", name, ("head", "step")) for name in names)
        rows = sum(len(source.layers) * len(source.places(by)) for source in inputs)
        plan = cls(inputs, grid.families(methods, settings, rows), by)
        for j, (point, *_) in enumerate(plan.families):
            if taken := sorted(set(point.settings) & _COLUMNS):
                raise ValueError(
                    f"{point.name} has a setting {taken[0]!r}, a column's name: rename it"
                )
            for source, rule in product(inputs, plan.rules(j)[:1]):
                rule.warn_if_other(source.trace.info.get("model"))
                if rule.needs_history and not source.trace.has_history:
                    raise ValueError(
                        f"{rule.name} needs attention history, and the trace {source.name!r} has "
                        "none: capture it with history=True (--history)"
                    )
        return plan

    def rules(self, family: int) -> list[Method]:
        return [point.method for point in self.families[family] if point.method]

    def keys(self) -> list[Key]:
        return [
            (i, layer, j)
            for i, source in enumerate(self.inputs)
            for layer, j in product(source.layers, range(len(self.families)))
            if self.rules(j)
        ]

    def rows(self) -> int:
        places = sum(len(source.layers) * len(source.places(self.by)) for source in self.inputs)
        return places * sum(map(len, self.families))

    def arguments(self, key: Key) -> tuple:
        """Those of `unit.run`."""
        source, rules = self.inputs[key[0]], self.rules(key[2])
        recording = Recording.of(source.trace, key[1], source.steps, rules[0].needs_history)
        return recording, rules, source.heads, self.by

    def description(self) -> dict[str, Any]:
        """All that the figures depend on, in parts that a message can name."""
        points = [point for family in self.families for point in family]
        history = any(point.method and point.method.needs_history for point in points)
        return {
            "traces, layers, heads or steps": [x.fingerprint(history) for x in self.inputs],
            "methods or settings": [[x.columns(), x.method and identify(x.method)] for x in points],
            "rows (by)": self.by,
        }

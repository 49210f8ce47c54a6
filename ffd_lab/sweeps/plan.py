"""What a sweep is to measure, checked before any of it runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any, Self, TypeAlias

from ffd_lab._checks import check_choice
from ffd_lab.methods import Method, grid
from ffd_lab.methods.identity import identify
from ffd_lab.methods.recorded import Recording, replay, warn_if_steps_skip
from ffd_lab.sweeps.inputs import Source
from ffd_lab.sweeps.unit import FIGURES, Task

Key: TypeAlias = tuple[int, int, int]  # a unit of work: the trace's index, the layer, the family's
_COLUMNS = {"trace", "tokens", "source", "model", "revision", "layer", "head", "step", "method"}
_COLUMNS |= {"variant", "knob", "value", "samples", "failure", "ffd_lab", "sweep", *FIGURES}
_COLUMNS |= {"context_length", "replicates"}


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
                warn_if_steps_skip(source.trace, rule)
                if rule.needs_history and not source.trace.has_history:
                    raise ValueError(
                        f"{rule.name} needs attention history, and the trace {source.name!r} has "
                        "none: capture it with history=True (--history)"
                    )
        return plan

    def rules(self, family: int) -> list[Method]:
        return [point.method for point in self.families[family] if point.method]

    def batches(self) -> list[tuple[Key, ...]]:
        """The units that one task gives: a layer, or for a rule with state all of a trace's."""
        found: list[tuple[Key, ...]] = []
        for (i, source), j in product(enumerate(self.inputs), range(len(self.families))):
            keys = tuple((i, layer, j) for layer in source.layers)
            for rule in self.rules(j)[:1]:
                found += [keys] if rule.stateful else [(key,) for key in keys]
        return sorted(found)

    def rows(self) -> int:
        places = sum(len(source.layers) * len(source.places(self.by)) for source in self.inputs)
        return places * sum(map(len, self.families))

    def task(self, keys: tuple[Key, ...]) -> Task:
        (i, layer, j), layers = keys[0], [key[1] for key in keys]
        source, rules = self.inputs[i], self.rules(j)
        if i:  # so that one layer is in memory, however many traces there are
            self.inputs[i - 1].trace.release()
        if rules[0].stateful:
            seen = replay(source.trace, rules[0], source.steps)
        else:
            seen = [Recording.of(source.trace, layer, source.steps, rules[0].needs_history)]
        return Task(seen, rules, layers, source.heads, source.steps, self.by)

    def description(self) -> dict[str, Any]:
        """All that the figures depend on, in parts that a message can name."""
        points = [point for family in self.families for point in family]
        history = any(point.method and point.method.needs_history for point in points)
        state = any(point.method and point.method.stateful for point in points)
        return {
            "traces, layers, heads or steps": [x.fingerprint(history, state) for x in self.inputs],
            "methods or settings": [[x.columns(), x.method and identify(x.method)] for x in points],
            "rows (by)": self.by,
        }

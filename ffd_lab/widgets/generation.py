"""The explorer of dense and sparse generation, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ipywidgets
import numpy as np
import pandas as pd

from ffd_lab import methods, plots
from ffd_lab._checks import check_integer
from ffd_lab.methods import Method
from ffd_lab.methods.registry import MethodLike, full_name
from ffd_lab.traces import Trace
from ffd_lab.widgets import parts, rules
from ffd_lab.widgets.base import Explorer
from ffd_lab.widgets.parts import html_text

if TYPE_CHECKING:
    from ffd_lab.evals.decoding import SideBySide
    from ffd_lab.hf.text import Text

_SAMPLE_TOKENS = 2  # written again to check a user's rule whose digest is the same
# The height is fixed, so that the page holds still while the text changes.
_PASSAGE = (
    "height:6em;line-height:1.5;overflow-y:auto;white-space:pre-wrap;overflow-wrap:anywhere;"
    "max-width:900px;padding:2px 6px;border:1px solid #8886"
)


@dataclass
class _Generation:
    """What a rule wrote beside dense attention, and under which settings."""

    name: str
    rule: Method
    digest: str | None
    tokens: int
    rows: pd.DataFrame


def explore_generation(
    prompt: "Trace | Text | None" = None,
    model: Any = None,
    tokenizer: Any = None,
    *,
    method: MethodLike = "centered:5",
    tokens: int = 24,
) -> "GenerationExplorer":
    """Let a model go on from a text, densely and under a rule. Needs torch and transformers.

    Args:
        prompt: A string, a conversation's turns, or a trace: its text up to its first step. By
            default the bundled trace.
        model: A name, a folder, or a loaded model with its `tokenizer`. By default the trace's.
        method: Anything that `methods.get` takes. In the explorer, type its name.
        tokens: How many to write.
    """
    source = prompt if isinstance(prompt, Sequence | dict) else parts.trace_or_example(prompt)
    return GenerationExplorer(source, model, tokenizer, method, tokens)


class GenerationExplorer(Explorer):
    """Made by `explore_generation`. `prompt`, `method` and `tokens` take effect at `run`."""

    _maker = "explore_generation"

    def __init__(
        self, prompt: "Trace | Text", model: Any, tokenizer: Any, method: MethodLike, tokens: int
    ) -> None:
        rule = methods.get(method)
        tokens = check_integer("tokens", tokens, 1, 4096)
        name = method if isinstance(method, str) else full_name(rule)
        super().__init__((9, 2.2), prompt if isinstance(prompt, Trace) else None)
        self._given = {name: rule}
        self._writer = _writer(prompt, model, tokenizer)
        self._text = prompt if isinstance(prompt, str) else self._writer.text()
        names = [full_name(methods.get(x)) for x in methods.names()]
        layout = {"width": "864px", "max_width": "98%"}
        controls = {
            "prompt": ipywidgets.Textarea(self._text, rows=3, description="prompt", layout=layout),
            "method": ipywidgets.Combobox(value=name, options=names, description="method"),
            "tokens": parts.slider("tokens", tokens, 1, max(128, tokens), 320),
        }
        self._declare(controls, follow=False)
        self.prompt.add_class("ffd-prompt")
        self._texts = ipywidgets.HTML()
        self._status = ipywidgets.HTML()
        with self._figure.styled():
            self._ax = self._figure.add_axes((0.065, 0.2, 0.92, 0.67))
        self._picture = parts.ShownFigure(self._figure, self._draw)
        self._result = self._generate()
        run = self._button("Generate", self.run)
        choices = parts.row(self.method, self.tokens, run, self._status, self._message)
        self._start([self.prompt, choices, self._texts, self._picture])

    def run(self) -> None:
        """Write again, with the prompt, the method and the length that are now chosen."""
        self._result = self._generate()
        self._redraw()

    def _table(self) -> pd.DataFrame:
        return self._result.rows

    def _arguments(self) -> dict[str, Any]:
        result = self._result
        prompt = {} if self._trace else {"prompt": self._text}
        method = result.name if rules.name_of(result.rule) else result.rule
        model = self._writer.model.name_or_path
        return prompt | {"model": model, "method": method, "tokens": result.tokens}

    def _check_edits(self) -> None:
        result = self._result
        if result.digest is None:
            return
        rule = rules.latest_definition(result.rule)
        digest = rules.users_digest(rule)
        new_digest = digest != result.digest
        tokens = result.tokens if new_digest else min(result.tokens, _SAMPLE_TOKENS)
        columns = ["token_id", "probability"]
        if tokens == result.tokens:  # these are means over all steps
            columns += ["kept", "traffic"]

        def measure() -> np.ndarray:
            return self._writer.compare({result.name: rule}, tokens)[columns].to_numpy(float)

        stored = result.rows[result.rows.step < tokens][columns].to_numpy(float)
        if rules.is_edited(stored, measure, new_digest):
            raise ValueError(f"{rule.name} has been edited since it wrote this: press Generate")
        result.digest = digest  # a sample will do next time

    def _generate(self) -> _Generation:
        """Write under the controls' values. If that fails, the explorer keeps its old prompt."""
        name = self.method.value
        text = self.prompt.value
        rule = rules.latest_definition(self._given.get(name) or methods.get(name))
        digest = rules.users_digest(rule)
        writer = self._writer
        self._status.value = "Writing…"
        try:
            if text != self._text:
                writer = _writer(text, writer.model, writer.tokenizer)
            rows = writer.compare({name: rule}, self.tokens.value)
        finally:
            self._status.value = ""
        if text != self._text:
            self._trace = None
            self._text = text
            self._writer = writer
        return _Generation(name, rule, digest, self.tokens.value, rows)

    def _draw(self) -> None:
        self._ax.clear()
        plots.token_probabilities(self._ax, self._result.rows)
        self._texts.value = _side_by_side(self._result.rows)


def _side_by_side(rows: pd.DataFrame) -> str:
    """HTML of what each setting wrote, with the first difference marked."""
    ids = rows.pivot(index="step", columns="setting", values="token_id")
    differ = ids.nunique(axis=1, dropna=False) > 1
    first = int(differ.argmax()) if differ.any() else None
    verdict = "They agree on every token."
    if first is not None:
        verdict = f"They first differ at token {first}."
    boxes = ""
    for setting, part in rows.groupby("setting", sort=False):
        words = [html_text(token) for token in part.token]
        if first is not None:
            # A character of several tokens is the text of the last of them.
            for step in [i for i in range(first, len(words)) if words[i]][:1]:
                words[step] = f"<mark>{words[step]}</mark>"
        title = f"<b>{html_text(str(setting))}</b>, traffic {part.traffic.iloc[0]:.0%}"
        passage = f"<div dir='auto' style='{_PASSAGE}'>{''.join(words)}</div>"
        boxes += f"<div style='flex:1;min-width:0'>{title}{passage}</div>"
    if rows.kept.min() == 1:
        verdict += " But nothing was skipped: try a longer prompt, or a lower value."
    return f"<div style='display:flex;gap:12px;max-width:864px'>{boxes}</div>{verdict}"


def _writer(prompt: "Trace | Text", model: Any, tokenizer: Any) -> "SideBySide":
    """Load the model if need be, and give it the prompt."""
    from ffd_lab.evals.decoding import SideBySide
    from ffd_lab.hf import models

    revision = None
    if isinstance(prompt, Trace):
        if prompt.token_ids is None and prompt.tokens is None:
            raise ValueError("this trace has no text to go on from")
        if model is None:
            model = prompt.info.get("model")
            revision = prompt.info.get("revision")
    if model is None:
        raise ValueError("name the model: a text or this trace does not say which")
    model, tokenizer = models.resolve(model, tokenizer, revision)
    if not isinstance(prompt, Trace):
        return SideBySide(model, tokenizer, prompt)
    stop = prompt.positions[0] + 1
    is_traces_model = models.describe(model)["model"] == prompt.info.get("model")
    ids = prompt.token_ids if is_traces_model or prompt.tokens is None else None
    return SideBySide(model, tokenizer, prompt.text(0, stop) if ids is None else ids[:stop])

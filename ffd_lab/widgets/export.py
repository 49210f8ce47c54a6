"""The Python that an explorer exports. It runs as it is, in a new kernel and another folder."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from ffd_lab.methods import Method
from ffd_lab.widgets.rules import definition, name_of


class Code(str):
    """An argument that is Python already."""

    __repr__ = str.__str__


def script(maker: str, trace: str | None, arguments: Mapping[str, Any], stem: str) -> str:
    """`trace` is an expression. Rules and tables among the arguments are written out."""
    imports, lines, given = set[str](), list[str](), list[str]()
    if trace is not None:
        imports |= {"from pathlib import Path"} if "Path(globals()" in trace else set()
        lines.append(f"trace = {trace}")
        given.append("trace")
    for name, x in arguments.items():
        if isinstance(x, Method) and not name_of(x):
            imports |= {"import base64", "import pickle"}
            lines += definition(name, x)
        elif isinstance(x, pd.DataFrame | Code):
            imports |= {"import pandas as pd"}
            imports |= {"from math import inf, nan"} if isinstance(x, pd.DataFrame) else set()
            lines.append(f"{name} = {x if isinstance(x, Code) else _written_out(x)}")
        else:
            given.append(f"{name}={name_of(x) if isinstance(x, Method) else x!r}")
            continue
        given.append(f"{name}={name}")
    lines += [f"explorer = ffd.widgets.{maker}(", *(f"    {x}," for x in given), ")"]
    lines += [f"explorer.figure.savefig({stem + '.pdf'!r})", ""]
    return "\n".join([*sorted(imports, reverse=True), "import ffd_lab as ffd", "", *lines])


def trace_beside(stem: str) -> str:
    """The expression for a trace in the script's own folder, or else in the working one."""
    folder = "Path(globals().get('__file__', '.')).parent"
    return f"ffd.traces.load({folder} / {stem + '.safetensors'!r})"


def _written_out(table: pd.DataFrame) -> str:
    cells = table.astype(object).where(table.notna(), float("nan"))
    columns = (f"    {name!r}: {values!r}," for name, values in cells.to_dict("list").items())
    return "\n".join(["pd.DataFrame({", *columns, "})"])

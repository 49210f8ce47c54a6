"""Run a Triton kernel in Triton's interpreter, without `TRITON_INTERPRET`.

That variable must be set before Triton is imported and then rules out compiling. Instead, this
module does for the length of one launch what the variable does for good. It needs Triton's
private API, and is the only module that does.
"""

from threading import RLock
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

LOCK = RLock()  # `triton.language` is patched meanwhile, for every thread


def interpret(kernel: Any, grid: tuple[int, ...], *arguments: Any) -> None:
    with LOCK, patch.object(JITFunction, "__call__", _call), np.errstate(all="ignore"):
        scope = interpreter._patch_lang(_sees_the_whole_language)
        try:
            interpreter.InterpretedFunction(kernel.fn)[grid](*arguments)
        finally:
            scope.restore()


def _call(function: Any, *arguments: Any, **options: Any) -> Any:
    rewritten = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
    return (rewritten or interpreter.InterpretedFunction(function.fn).rewrite())(
        *arguments, **options
    )


def _sees_the_whole_language() -> None:
    """Triton patches the modules that it finds among a function's globals."""


_core = tl.core

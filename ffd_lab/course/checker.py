"""`check`, for every exercise and puzzle, and `ours`, the answers to go on with."""

import inspect
from functools import wraps
from types import CodeType
from typing import Any

from ffd_lab._checks import check_choice, require
from ffd_lab.course import contest, exercises, puzzles, solutions, triton_puzzles  # noqa: F401
from ffd_lab.course.judging import PUZZLES, Answer, Unfinished, Verdict

PUZZLES["fewest_bytes"] = contest.OPEN_PUZZLE  # last, as it builds on all the others
_OUR_MODULES = (solutions.__name__, f"{__package__}.triton_solutions")
_lent: set[str] = set()  # our answers that have been called since the last check began


class Ours:
    """Our answer to each puzzle, by its name. To go on with one: `dense_step = ours.dense_step`."""

    def __getattr__(self, name: str) -> Answer:
        track = PUZZLES[name].track if name in PUZZLES else None
        if track == "triton":
            require("this answer", "triton", "torch", "triton")
            from ffd_lab.course import triton_solutions

            return getattr(triton_solutions, name)
        if track != "numpy":
            raise AttributeError(f"we have no answer called {name}")

        @wraps(solution := getattr(solutions, name))
        def lent(*arguments: Any, **named: Any) -> Any:
            _lent.add(name)
            return solution(*arguments, **named)

        return lent

    def __dir__(self) -> list[str]:
        return [name for name, x in PUZZLES.items() if x.track in ("numpy", "triton")]


ours = Ours()


def check(answer: Answer) -> Verdict:
    """Try a function on the cases of the exercise or puzzle that has its name."""
    name = getattr(answer, "__name__", answer)
    name = check_choice("the function's name", name, list(PUZZLES))
    verdict = judge(name, answer)
    if verdict or is_ours(answer):
        return verdict
    for other, earlier in builds_on(name, answer).items():
        if not is_ours(earlier) and not judge(other, earlier):
            way_on = f", or go on with `{other} = ours.{other}`" if other in dir(ours) else ""
            words = f"Not yet: it calls your {other}, which does not pass. Mend that first{way_on}."
            return Verdict(False, words, case=verdict.case)
    return verdict


def judge(name: str, answer: Answer) -> Verdict:
    """The verdict on one answer, whatever it calls."""
    borrowed = Verdict(
        False, f"This is our {name}, or calls it. You can go on, but it does not count."
    )
    if is_ours(answer):
        return borrowed
    _lent.clear()
    try:
        verdict = PUZZLES[name].judge(answer)
    except Unfinished:
        return Verdict(False, f"Your turn: {name} returns nothing yet.")
    return borrowed if name in _lent else verdict


def is_ours(answer: Answer) -> bool:
    return getattr(answer, "__module__", "") in _OUR_MODULES


def builds_on(name: str, answer: Answer) -> dict[str, Answer]:
    """The answers to other puzzles that this one names."""
    function = getattr(answer, "fn", answer)  # the Python inside a Triton kernel
    if not inspect.isfunction(function):
        return {}
    named = _names_in(function.__code__) - {name}
    scope = function.__globals__
    return {x: scope[x] for x in PUZZLES if x in named and callable(scope.get(x))}


def _names_in(code: CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)

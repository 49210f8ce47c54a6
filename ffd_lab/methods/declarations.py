"""Checks that a user's rule does what it declares. A false declaration gives wrong figures."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ffd_lab.methods.base import Head, Method
from ffd_lab.methods.identity import digest, is_built_in


class Watch:
    """Notices a rule that remembers in its own attributes, or in those of its class."""

    def __init__(self, method: Method) -> None:
        self._method, self._before = method, _attributes(method)

    def complaint(self) -> str | None:
        now = _attributes(self._method)
        names = [name for name in self._before | now if self._before.get(name) != now.get(name)]
        if not names:
            return None
        declare = "" if self._method.stateful else "declare stateful = True and "
        return (
            f"{self._method.name} changes its own attribute {names[0]!r} as it runs. That is "
            "shared between texts and beams and lost between workers, so its figures may be "
            f"wrong. To remember, {declare}use head.state; to hand something from scan to select, "
            "use the scan's notes"
        )


def check_shared_scan(methods: Sequence[Method], head: Head) -> None:
    """The first and the last value of the knob must scan and attend alike."""
    first, last = methods[0], methods[-1]
    if first is last or is_built_in(type(first)):
        return
    scans = first.scan(head), last.scan(head)
    every_other = np.arange(np.shape(scans[0].scores)[-1])[None] % 2 == 0
    if digest(scans[0]) == digest(scans[1]):
        scan = scans[0]._replace(
            scores=np.broadcast_to(scans[0].scores, (len(head.q), every_other.size))
        )
        if len({digest(x.attend(head, scan, every_other)) for x in (first, last)}) == 1:
            return
    raise ValueError(
        f"{first.name} declares shared_scan, but its scan or attend changes with {first.knob}, or "
        "from call to call"
    )


def _attributes(method: Method) -> dict[str, str]:
    kind, found = type(method), dict[str, Any]()
    if is_built_in(kind):
        return {}
    for own in (x for x in reversed(kind.__mro__) if not is_built_in(x)):
        found |= {k: x for k, x in vars(own).items() if not k.startswith(("__", "_abc"))}
    return {
        name: digest(_inside(x))
        for name, x in (found | getattr(method, "__dict__", {})).items()
        # Code is left out, and what a cached_property has worked out.
        if not hasattr(x, "__get__") and not isinstance(getattr(kind, name, None), cached_property)
    }


def _inside(x: Any) -> Any:
    """What a digest would not look into, of the things that people remember in."""
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    return list(x) if isinstance(x, deque) else x

"""The stack of default generators that scopes and trackers have set aside.

There is one for the process, as the generators are. It cannot be one for each thread, because
autograd recomputes on threads of its own while the caller's scope is still open.
"""

from typing import Any

from ._libraries import Local
from .errors import ScopeError

States = list[tuple[Local, Any]]

_open: list[tuple[object, States]] = []


def push(owner: object, states: States) -> None:
    _open.append((owner, [(local, local.get()) for local, _ in states]))
    try:
        for local, state in states:
            local.set(state)
    except BaseException:
        pop(owner)
        raise


def pop(owner: object) -> None:
    index = next(i for i in reversed(range(len(_open))) if _open[i][0] is owner)
    _, before = _open.pop(index)
    if index < len(_open):
        # The one that began later now has these to put back, so that the process recovers.
        _open[index][1].extend(before)
        raise ScopeError(
            "two scopes overlap without nesting, so each has drawn from the other's stream; the "
            "default generators are shared, and scopes cannot run side by side in threads or tasks"
        )
    for local, state in before:
        local.set(state)


def require_none_open(action: str) -> None:
    if _open:
        raise ScopeError(
            f"cannot {action} inside a scope, which has set the process's states aside"
        )

"""The stack of default generators that scopes and trackers have set aside.

There is one for the process, as the generators are. It cannot be one for each thread, because
autograd recomputes on threads of its own while the caller's scope is still open.
"""

import os
import threading
from typing import Any, NamedTuple

from ._libraries import Local
from .errors import ScopeError

States = list[tuple[Local, Any]]

_SHARED = "the default generators are shared, so scopes cannot run side by side in threads or tasks"


class _Swap(NamedTuple):
    owner: object
    thread: int
    before: States


_open: list[_Swap] = []
# A child has only the thread that forked, and nothing there will close the others' scopes.
os.register_at_fork(after_in_child=lambda: _keep_only(threading.get_ident()))


def push(owner: object, states: States) -> None:
    thread = threading.get_ident()
    if _open and _open[-1].thread != thread and not _is_autograd_thread():
        raise ScopeError(f"another thread has a scope open; {_SHARED}")
    _open.append(_Swap(owner, thread, [(local, local.get()) for local, _ in states]))
    try:
        for local, state in states:
            local.set(state)
    except BaseException:
        pop(owner)
        raise


def pop(owner: object) -> None:
    index = len(_open) - 1
    while _open[index].owner is not owner:
        index -= 1
    before = _open.pop(index).before
    if index < len(_open):
        # The one that began later now has these to put back, so that the process recovers.
        _open[index].before.extend(before)
        raise ScopeError(
            f"two scopes overlap, and each has drawn from the other's stream; {_SHARED}"
        )
    for local, state in before:
        local.set(state)


def require_none_open(action: str) -> None:
    if _open:
        raise ScopeError(
            f"cannot {action} inside a scope, which has set the process's states aside"
        )


def _is_autograd_thread() -> bool:
    """Python gives this name to any thread that it did not start itself."""
    return threading.current_thread().name.startswith("Dummy-")


def _keep_only(thread: int) -> None:
    _open[:] = [swap for swap in _open if swap.thread == thread]

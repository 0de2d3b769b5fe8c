"""The stack of default generators that scopes and trackers have set aside.

There is one for the process, as the generators are. It cannot be one for each thread, because
autograd recomputes on threads of its own while the caller's scope is still open.
"""

import dataclasses
import os
import threading
from typing import Any

from seedbank._local.libraries import Local
from seedbank.errors import ScopeError

States = list[tuple[Local, Any]]

_SHARED = "the default generators are shared, so scopes cannot run side by side in threads or tasks"


@dataclasses.dataclass(slots=True)
class _Swap:
    """Holds the states that one owner has set aside, and the thread that did so."""

    owner: object
    thread: int
    before: States


_open: list[_Swap] = []
"""A swap is here from before it reads the first generator until it has put back the last."""
_entering = threading.RLock()


def push(owner: object, states: States) -> None:
    """Sets the generators to `states` until `pop`, or raises `ScopeError` on a second thread.

    Autograd's threads may push while another thread has a scope open.
    """
    swap = _Swap(owner, threading.get_ident(), [])
    with _entering:
        if _open and _open[-1].thread != swap.thread and not _is_autograd_thread():
            raise ScopeError(f"another thread has a scope open; {_SHARED}")
        _open.append(swap)
    try:
        for local, state in states:
            swap.before.append((local, local.swap(state)))
    except BaseException:
        pop(owner)
        raise


def pop(owner: object) -> None:
    """Puts back the states that `owner` set aside. It raises `ScopeError` if scopes overlap."""
    index = _index_of(owner)
    if index < len(_open) - 1:
        # The one that began later now has these to put back, so that the process recovers.
        before = _open.pop(index).before
        _open[index].before[:0] = before
        raise ScopeError(
            f"two scopes overlap, and each has drawn from the other's stream; {_SHARED}"
        )
    try:
        # Backwards, so that the earliest state wins where a generator is listed twice.
        for local, state in reversed(_open[index].before):
            local.set(state)
    finally:
        del _open[index]


def exchange(owner: object, local: Local, state: Any = None) -> Any:
    """Returns the state that an open swap's generator has reached, even under later swaps.

    If `state` is given, it takes that state's place.
    """
    for swap in _open[_index_of(owner) + 1 :]:
        for place, (other, kept) in enumerate(swap.before):
            if other.library == local.library:
                swap.before[place] = other, kept if state is None else state
                return kept
    return local.get() if state is None else local.swap(state)


def is_any_open() -> bool:
    return bool(_open)


def require_none_open(action: str) -> None:
    if _open:
        raise ScopeError(
            f"cannot {action} inside a scope, which has set the process's states aside"
        )


def _index_of(owner: object) -> int:
    index = len(_open) - 1
    while _open[index].owner is not owner:
        index -= 1
    return index


def _is_autograd_thread() -> bool:
    """Goes by the name that Python gives to any thread that it did not start itself."""
    return threading.current_thread().name.startswith("Dummy-")


def _forget_other_threads() -> None:
    """Drops other threads' scopes after a fork, since the child has no thread to close them."""
    global _entering
    _entering = threading.RLock()
    _open[:] = [swap for swap in _open if swap.thread == threading.get_ident()]


os.register_at_fork(after_in_child=_forget_other_threads)

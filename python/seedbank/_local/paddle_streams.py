"""The streams that Paddle keeps by name: its seed generators, and auto-parallel's states.

Paddle makes either kind on first use, which may be after a restore. A state that is restored before
then waits here, goes into checkpoints, and takes the place of the one that Paddle starts with.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

from seedbank._local import libraries
from seedbank._local.tracker import Stream
from seedbank._site.seedbank_imports import when_imported

_NAMED, _AUTO = "paddle.named/", "paddle.auto_parallel/"

_generators: dict[str, Any] = {}
"""Paddle cannot list its generators, so this has those that it was seen to hand out."""
_waiting: dict[str, Any] = {}


def streams(expecting: Iterable[str], is_registered: Callable[[Any], bool]) -> dict[str, Stream]:
    """Returns the streams by their stored names, with those of them that `expecting` lists."""
    if not sys.modules.get("paddle"):
        return {}
    known = [_NAMED + name for name, it in _generators.items() if not is_registered(it)]
    known += [_AUTO + name for name in _auto_states()]
    expected = [it for it in expecting if it.startswith((_NAMED, _AUTO))]
    names = dict.fromkeys([*known, *_waiting, *expected])
    return {it: (_named if it.startswith(_NAMED) else _auto)(it) for it in names}


def forget_waiting() -> None:
    """Drops the states of a history that the process has left."""
    _waiting.clear()


def _named(stored: str) -> Stream:
    ours = libraries.of("paddle")
    try:
        generator = sys.modules["paddle"].base.core.get_random_seed_generator(stored[len(_NAMED) :])
    except RuntimeError:
        return _to_come(stored, ours.defaults(False)[0])
    local = ours.adapt(generator)
    return Stream(local, local.get, local.set)


def _auto(stored: str) -> Stream:
    ours, name = libraries.of("paddle"), stored[len(_AUTO) :]
    local = ours.defaults(True)[:2][-1]
    if name not in _auto_states():
        module = _auto_parallel()
        module._rng_name_to_states = _AutoStates(module._rng_name_to_states)
        return _to_come(stored, local)

    def put(state: Any) -> None:
        _auto_states()[name] = _with(_auto_states()[name], state)

    return Stream(local, lambda: _auto_states()[name][local.index], put)


def _to_come(stored: str, local: Any) -> Stream:
    """`local` only encodes and derives."""
    get, put = _waiting.__getitem__, _waiting.__setitem__
    return Stream(local, functools.partial(get, stored), functools.partial(put, stored))


class _AutoStates(dict[str, Any]):
    """Stands for auto-parallel's dict of states, in order to see `determinate_rng` add one."""

    def __setitem__(self, name: str, states: Any) -> None:
        if (waiting := _waiting.pop(_AUTO + name, None)) is not None:
            states = _with(states, waiting)
        super().__setitem__(name, states)


def _with(states: Any, own: Any) -> list[Any]:
    """Returns a list of each device's state, in which `own` is the current device's."""
    index = libraries.of("paddle").defaults(True)[:2][-1].index
    return [own if place == index else it for place, it in enumerate(states)]


def _auto_parallel() -> Any:
    return sys.modules.get("paddle.distributed.auto_parallel.random")


def _auto_states() -> dict[str, Any]:
    return getattr(_auto_parallel(), "_rng_name_to_states", {})


def _listen(core: Any) -> None:
    """Wraps the two functions that `paddle.framework.random` looks up at each call."""

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noted(name: str, *arguments: Any) -> Any:
            generator = _generators[name] = function(name, *arguments)
            if (waiting := _waiting.pop(_NAMED + name, None)) is not None:
                generator.set_state(waiting)
            return generator

        return noted

    for name in ("set_random_seed_generator", "get_random_seed_generator"):
        if hasattr(core, name):
            setattr(core, name, noting(getattr(core, name)))


when_imported("paddle.base.core", _listen)

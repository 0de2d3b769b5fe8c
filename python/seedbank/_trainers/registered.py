"""The registered generators in our part of a checkpoint, from where they come back without a server."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping

from seedbank._base import world
from seedbank._local.states import LocalStates
from seedbank._local.tracker import Stream
from seedbank._trainers.saved import WITHOUT_OUR_PART, Saved
from seedbank.errors import CheckpointError

_CHILDREN = "spawn.children/"
"""A NumPy generator has such a state beside its own, though not in a checkpoint of 0.2.0."""


def save(states: LocalStates) -> list[dict[str, str]]:
    """Returns each rank's states. Every rank calls it."""
    encoded = {name: it.local.encode(it.get()) for name, it in _private(states).items()}
    return world.gather({name: base64.b64encode(it).decode() for name, it in encoded.items()})


def restore(saved: Saved, states: LocalStates, membership: tuple[int, int]) -> str | None:
    """Puts them back, or says why not. After a resize, only a state that all ranks shared is known."""
    member, members = membership
    by_rank, streams, problem = saved.generators, _private(states), None
    if by_rank is None:
        lacking = [] if saved.checkpoint else [it for it in streams if not streams[it].part_of]
    else:
        own = by_rank[member % len(by_rank)] if by_rank else {}
        streams = _private(states, expecting=own)
        in_use = [_in_use(it) for it in by_rank]
        is_known = len(by_rank) == members or all(it == in_use[0] for it in in_use)
        lacking = sorted(it for it in own.keys() ^ streams.keys() if not it.startswith(_CHILDREN))
        if not is_known:
            problem = (
                f"each of {len(by_rank)} ranks had its own state of {sorted(_in_use(own))}, which "
                f"{members} ranks cannot go on with; resume on {len(by_rank)}, or draw in scopes"
            )
        for name in own.keys() & streams.keys() if is_known else ():
            _put_back(name, streams[name], own[name])
    if lacking:
        problem = (
            f"the generators {lacking} are registered in only one of the checkpoint and this job"
        )
    return next(filter(None, world.gather(problem)), None)


def _private(states: LocalStates, expecting: Mapping[str, str] = {}) -> dict[str, Stream]:
    """A default generator's name has no slash. The stock class saves those."""
    return {name: it for name, it in states.streams(expecting).items() if "/" in name}


def _in_use(states: Mapping[str, str]) -> dict[str, str]:
    """Leaves out sequences that have spawned nothing, whose entropy may be the system's."""
    return {
        name: it
        for name, it in states.items()
        if not name.startswith(_CHILDREN) or json.loads(base64.b64decode(it))[-1]
    }


def _put_back(name: str, stream: Stream, state: str) -> None:
    try:
        stream.set(stream.local.decode(base64.b64decode(state)))
    except (ValueError, TypeError, KeyError, RuntimeError) as cause:
        raise CheckpointError(f"{name} refuses its state ({cause}); {WITHOUT_OUR_PART}") from None

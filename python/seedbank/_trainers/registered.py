"""The registered generators in our part of a checkpoint, from where they come back without a server."""

from __future__ import annotations

import base64
from collections.abc import Mapping

from seedbank._base import world
from seedbank._local.states import LocalStates
from seedbank._local.tracker import Stream
from seedbank._trainers.saved import WITHOUT_OUR_PART, Saved
from seedbank.errors import CheckpointError


def save(states: LocalStates) -> list[dict[str, str]]:
    """Returns each rank's states. Every rank calls it."""
    encoded = {name: it.local.encode(it.get()) for name, it in _private(states).items()}
    return world.gather({name: base64.b64encode(it).decode() for name, it in encoded.items()})


def restore(saved: Saved, states: LocalStates, membership: tuple[int, int]) -> str | None:
    """Puts them back, or says why not. After a resize, only a state that all ranks shared is known."""
    member, members = membership
    by_rank, streams, problem = saved.generators, _private(states), None
    if by_rank is None:
        lacking = [] if saved.checkpoint else list(streams)
    else:
        is_known = len(by_rank) == members or all(it == by_rank[0] for it in by_rank)
        own = by_rank[member % len(by_rank)] if by_rank else {}
        streams = _private(states, expecting=own)
        lacking = sorted(own.keys() ^ streams.keys())
        if not is_known:
            problem = (
                f"each of {len(by_rank)} ranks had its own state of {sorted(own)}, which "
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


def _put_back(name: str, stream: Stream, state: str) -> None:
    try:
        stream.set(stream.local.decode(base64.b64decode(state)))
    except (ValueError, TypeError, KeyError, RuntimeError) as cause:
        raise CheckpointError(f"{name} refuses its state ({cause}); {WITHOUT_OUR_PART}") from None

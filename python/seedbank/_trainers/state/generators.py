"""Keying the generators that the model, the trainer or a callback holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank import _native
from seedbank._local.libraries import Local
from seedbank._local.scope import Seed
from seedbank._trainers.state.values import SCALARS, as_generator
from seedbank._trainers.state.walk import Place, Walk, home_of

_LONGEST_NAME = 200


class HeldGenerators:
    """Within a pass each draws from the step and the slot, and afterwards it is as it was before."""

    def __init__(self, seed: Seed, is_registered: Callable[[Any], bool]) -> None:
        """A generator that `is_registered` runs on, since the user has asked for that."""
        self._seed = seed
        self._is_registered = is_registered
        self._found: dict[Place, Any] = {}
        """It has the owner of each place that has held a generator."""
        self._keyed: set[str] = set()

    @property
    def names(self) -> list[str]:
        """It names those that are keyed."""
        return sorted(self._keyed)

    def look(self, walk: Walk, only: list[str] | None = None) -> list[Place]:
        """Keys the generators that a walk has found and not seen before, and returns their places."""
        values = ((place, it) for place, it in walk.values.items() if type(it) not in SCALARS)
        found = {place: walk.owners.get(place.owner) for place, it in values if as_generator(it)}
        new = [it for it in found if it not in self._found]
        self._found = found
        self._keyed.update(map(str, new) if only is None else only)
        return new

    def key_all(self) -> None:
        self._keyed.update(map(str, self._found))

    def at(self, place: Place) -> Any:
        """Returns what is at a place now, since a hook may have replaced the generator."""
        owner = self._found[place]
        with contextlib.suppress(LookupError):
            return home_of(owner, place.kind)[place.key]
        return None

    @contextlib.contextmanager
    def keyed(self, *path: str | int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, local in self._locals():
                purpose = "held/" + ascii(name)[1:-1][-_LONGEST_NAME:]
                start = local.derive(_native.Path(path).derive(self._seed.value, purpose))
                stack.callback(local.set, local.swap(start))
            yield

    def states(self) -> list[bytes]:
        """Returns their states, which change with any draw."""
        return [local.encode(local.get()) for _, local in self._locals()]

    def _locals(self) -> Iterator[tuple[str, Local]]:
        seen: set[int] = set()
        for place in (it for it in self._found if str(it) in self._keyed):
            local = as_generator(generator := self.at(place))
            # A seed sequence may be there to seed the same generator again and again.
            if not local or local.only_spawns:
                continue
            if id(generator) not in seen and not self._is_registered(generator):
                seen.add(id(generator))
                yield str(place), local

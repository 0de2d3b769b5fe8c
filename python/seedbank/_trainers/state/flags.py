"""The values that have moved, and that would yet do harm if they were put back."""

from __future__ import annotations

import collections
import datetime
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from seedbank._trainers.state import classes
from seedbank._trainers.state.walk import DATA, MODEL, Kind, Place, Walk, attributes_of

_CLOCKS = time.time, time.monotonic, time.perf_counter
_INERT = datetime.date, datetime.timedelta, os.PathLike, torch.device
"""These cannot be saved, but nothing makes one on first use and keeps a flag for that."""


class Requests:
    """Finds what may be a request to stop or a deadline, which would end every resume.

    That is whatever a signal's handler sets. In a method that can stop the job, it is also a reading
    of the clock, and a flag that has changed in the last two steps. An older one has stopped nothing.
    """

    def __init__(self, walk: Walk | None) -> None:
        """`walk` is the first one."""
        owners = (
            {
                name: it
                for name, it in walk.owners.items()
                if not isinstance(it, dict | list | tuple)
            }
            if walk
            else {}
        )
        self._began = [clock() for clock in _CLOCKS]
        self._of_handlers = classes.names_set_on_a_signal()
        self._near_a_stop = frozenset().union(
            *map(classes.names_near_a_stop, {*map(type, owners.values())})
        )
        self._watched = {
            Place(name, Kind.ATTRIBUTE, key): owner
            for name, owner in owners.items()
            for key in self._near_a_stop
            if key != "training"
            and _is_unset(attributes_of(owner).get(key, getattr(type(owner), key, ...)))
        }
        self._earlier: collections.deque[dict[Place, Any]] = collections.deque(maxlen=2)

    def note_step(self) -> None:
        if self._watched:
            self._earlier.append(
                {at: attributes_of(it).get(str(at.key)) for at, it in self._watched.items()}
            )

    def among(self, walk: Walk, moved: Sequence[Place]) -> list[Place]:
        self._of_handlers |= classes.names_set_on_a_signal()
        plain = (it for it in moved if it.kind in (Kind.ATTRIBUTE, Kind.ITEM) and it in walk.values)
        return [
            it for it in plain if it.key != "training" and self._is_request(it, walk.values[it])
        ]

    def _is_request(self, place: Place, value: Any) -> bool:
        if place.key in self._of_handlers:
            return True
        if place.key not in self._near_a_stop:
            return False
        if type(value) is float:
            return any(began <= value <= clock() for began, clock in zip(self._began, _CLOCKS))
        if place not in self._watched:
            return type(value) is bool
        then = self._earlier[0][place] if self._earlier else value
        return _is_unset(then) and type(value) in (bool, int) and then != value


def guards(first: Mapping[Place, Any], walk: Walk, place: Place, unsaved: Sequence[Place]) -> bool:
    """Whether a value may say that one of the `unsaved` has been made, as on a first use.

    `first` has the fingerprints of the first walk.
    """
    if place.kind not in (Kind.ATTRIBUTE, Kind.ITEM) or place.key == "training":
        return False
    made = [it for it in unsaved if not isinstance(walk.values.get(it), _INERT)]
    if any(map(place.is_within, DATA)):
        # It may say which part of the data is in a cache.
        return any(it.is_within(place.owner) for it in made)
    # A module's text may name which of several kinds of part it has built.
    if type(walk.values.get(place)) not in ((bool, str) if place.is_within(MODEL) else (bool,)):
        beside = {it.key for it in made if it.owner == place.owner}
        together = classes.stored_with(type(walk.owners[place.owner]), str(place.key))
        return first.get(place, repr(None)) == repr(None) and not together.isdisjoint(beside)
    # A module looks after itself, and a callback may have changed any part of the job.
    return any(it.is_within(place.owner) or not place.is_within(MODEL) for it in made)


def _is_unset(value: Any) -> bool:
    return value is None or type(value) is bool

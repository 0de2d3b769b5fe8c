"""The values that have moved, and that would yet do harm if they were put back."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from seedbank._trainers.state import classes
from seedbank._trainers.state.walk import MODEL, Kind, Place, Walk

_CLOCKS = time.time, time.monotonic, time.perf_counter


class Flags:
    """Decides which values stay out of a checkpoint. It is made when training starts."""

    def __init__(self, first: Mapping[Place, Any]) -> None:
        """`first` has the fingerprints of the first walk."""
        self._first = first
        self._began = [clock() for clock in _CLOCKS]

    def asks_to_stop(self, walk: Walk, place: Place) -> bool:
        """Whether it may be a request to stop or a deadline, which would end every resume."""
        if place.kind is not Kind.ATTRIBUTE or place.key == "training":
            return False
        if place.key not in classes.names_near_a_stop(type(walk.owners[place.owner])):
            return False
        value = walk.values.get(place)
        if type(value) is float:
            return any(began <= value <= clock() for began, clock in zip(self._began, _CLOCKS))
        return type(value) is bool

    def guards(self, walk: Walk, place: Place, unsaved: Sequence[Place]) -> bool:
        """Whether it may say that one of the `unsaved` values has been made, as on a first use."""
        if place.kind not in (Kind.ATTRIBUTE, Kind.ITEM) or place.key == "training":
            return False
        if type(walk.values.get(place)) is not bool:
            was_empty = self._first.get(place, repr(None)) == repr(None)
            return was_empty and any(it.owner == place.owner for it in unsaved)
        # A module looks after itself, and a callback may have changed any part of the job.
        is_of_model = place.is_within(MODEL)
        return any(it.is_within(place.owner) or not is_of_model for it in unsaved)

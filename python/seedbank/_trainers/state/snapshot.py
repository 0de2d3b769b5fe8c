"""The values of one walk, in a form that can be compared with those of another."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from seedbank import _native
from seedbank._trainers.state.values import SCALARS, Encoder, References, Unsavable, is_dense
from seedbank._trainers.state.walk import INSIDE, Kind, Place, Walk
from seedbank.torch._records.checksum import checksums_of
from seedbank.torch._shards import is_dtensor

_LARGEST_RESULT = 4096
"""A larger tensor that still hangs on a graph is an activation, which the next pass computes again."""


class Plain(NamedTuple):
    """A value that can be saved, other than a scalar."""

    tree: Any
    tensors: list[Any]
    checksums: list[str]

    @property
    def digest(self) -> str:
        return _native.digest(json.dumps([self.tree, self.checksums]).encode())


class Opaque:
    """A value that cannot be saved. All that can be told is whether it was replaced or has grown."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._length = len(value) if isinstance(value, dict | list | set) else None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Opaque):
            return False
        # Each look at a method makes a new object.
        is_same_method = hasattr(type(self.value), "__func__") and self.value == other.value
        return (self.value is other.value or is_same_method) and self._length == other._length


class Snapshot:
    """Has a fingerprint of each value of a walk, and those that can be saved in their saved form."""

    def __init__(
        self, walk: Walk, *, is_together: bool, is_wanted: Callable[[Place], bool] | None = None
    ) -> None:
        """Only if all ranks make theirs `is_together` can it read a sharded tensor."""
        self.walk = walk
        self.plain: dict[Place, Plain] = {}
        self.fingerprints: dict[Place, Any] = {}
        self._references = References(walk.weights)
        self._is_together = is_together
        for place, value in walk.values.items():
            if not is_wanted or is_wanted(place):
                self._take(place, value)
        tensors = [it for plain in self.plain.values() for it in plain.tensors]
        checksums = map(str, checksums_of(tensors, sees_whole=is_together))
        for place, plain in self.plain.items():
            plain.checksums.extend(next(checksums) for _ in plain.tensors)
            self.fingerprints[place] = plain.digest

    def moved_since(self, earlier: dict[Place, Any]) -> list[Place]:
        """Lists the places that are new, have another value, or are gone from an owner that stays."""
        now = self.fingerprints
        moved = [place for place, it in now.items() if earlier.get(place) != it]
        gone = earlier.keys() - self.walk.values.keys()
        return moved + sorted((it for it in gone if it.owner in self.walk.owners), key=str)

    def _take(self, place: Place, value: Any) -> None:
        if value is INSIDE:
            self.fingerprints[place] = INSIDE
        elif type(value) in SCALARS:
            # A text tells 0 from False, and finds NaN equal to itself.
            self.fingerprints[place] = repr(value)
        elif (
            getattr(type(value), "grad_fn", None)
            and value.grad_fn
            and value.numel() > _LARGEST_RESULT
        ):
            return
        else:
            encoder = Encoder(self._references)
            try:
                self.plain[place] = Plain(self._tree(place, value, encoder), encoder.tensors, [])
                self.fingerprints[place] = None
            except Unsavable:
                self.fingerprints[place] = Opaque(value)

    def _tree(self, place: Place, value: Any, encoder: Encoder) -> Any:
        if place.kind is Kind.FIXED:
            raise Unsavable
        if place.kind is Kind.WEIGHT:
            if not (is_dense(value) or (self._is_together and is_dtensor(value))):
                raise Unsavable
            return ["tensor", encoder.add(value)]
        if place.kind is Kind.STATE:
            try:
                value = value.state_dict()
            except Exception as cause:  # It is the user's code, and may raise anything.
                raise Unsavable from cause
        return encoder.encode(value)

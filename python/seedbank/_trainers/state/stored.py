"""The moved values of all ranks as a checkpoint has them, and putting one back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from seedbank._base import world
from seedbank._trainers.state.snapshot import Snapshot
from seedbank._trainers.state.values import Decoder, References, Tensor, Unsavable
from seedbank._trainers.state.walk import Kind, Place, Walk, home_of
from seedbank.torch._records.checksum import checksums_of
from seedbank.torch._shards import boxes, is_dtensor

_GONE = ["gone"]


@dataclasses.dataclass(frozen=True)
class Stored:
    """One value. Its tensors are numbers in a list that all the values share."""

    place: Place
    tree: Any
    tensors: list[list[Any]]
    """Each has its number, its checksum, whether it is changed in place, and whether on a device."""

    def as_list(self) -> list[Any]:
        return [self.place.owner, self.place.kind.value, self.place.key, self.tree, self.tensors]

    @classmethod
    def of(cls, stored: Sequence[Any]) -> Stored:
        owner, kind, key, tree, tensors = stored
        return cls(Place(owner, Kind(kind), key), tree, tensors)


def store(
    snapshot: Snapshot, places: list[Place], is_kept: Callable[[Any], bool], *, is_together: bool
) -> tuple[list[Any], list[Any]]:
    """Returns a list of values for each rank, and their tensors.

    Most values are alike on all ranks. Of such a one, the others have only its number in rank 0's list.
    """
    marks = [(place, snapshot.fingerprints.get(place)) for place in places]
    first = world.broadcast(marks) if is_together else marks
    is_first = not is_together or (world.membership() or (0, 1))[0] == 0
    shared = {} if is_first else {mark: number for number, mark in enumerate(first)}
    own: list[Any] = []
    tensors = _Tensors()
    for mark in marks:
        plain = snapshot.plain.get(place := mark[0])
        # Every rank takes part in gathering a sharded tensor.
        whole = (
            [it.full_tensor() if is_dtensor(it) else it for it in plain.tensors] if plain else []
        )
        if mark in shared:
            own.append(shared[mark])
        elif plain:
            described = zip(plain.tensors, whole, plain.checksums)
            rows = [
                [tensors.add(it), sum, is_kept(live), not it.is_cpu] for live, it, sum in described
            ]
            own.append(Stored(place, plain.tree, rows))
        else:
            own.append(Stored(place, snapshot.walk.values.get(place, _GONE), []))
    # Rank 0's tensors are the large ones, and need not travel.
    others = (
        world.gather(([], []) if is_first else (own, tensors.listed))[1:] if is_together else []
    )
    by_rank, table = [own], tensors.listed
    for theirs, their_tensors in others if is_first else ():
        for row in (row for it in theirs if isinstance(it, Stored) for row in it.tensors):
            row[0] += len(table)
        by_rank.append(theirs)
        table += their_tensors
    return [[it if type(it) is int else it.as_list() for it in rank] for rank in by_rank], table


def of_rank(by_rank: Sequence[Sequence[Any]], member: int) -> list[Stored]:
    """Returns one rank's values. A new rank gets those of the last, and so not rank 0's if it can."""
    own = by_rank[min(member, len(by_rank) - 1)]
    return [Stored.of(by_rank[0][it] if type(it) is int else it) for it in own]


def differing(by_rank: Sequence[Sequence[Any]]) -> list[Place]:
    """Lists the places at which some rank had another value than rank 0."""
    own = (Stored.of(it).place for rank in by_rank[1:] for it in rank if type(it) is not int)
    return [*dict.fromkeys(own)]


def damaged(values: Sequence[Stored], table: Sequence[Any]) -> Place | None:
    """Names a value whose tensors are not as they were saved."""
    rows = [(it.place, row) for it in values for row in it.tensors]
    found = checksums_of(table[row[0]] if row[0] < len(table) else None for _, row in rows)
    return next((place for (place, row), it in zip(rows, found) if str(it) != row[1]), None)


def put_back(value: Stored, table: Sequence[Any], walk: Walk, device: Any) -> None:
    """Raises `Unsavable` if the job has no such place, or the value does not fit it."""
    place, present = value.place, walk.values.get(value.place)
    tensors = [
        Tensor(table[number], is_kept, device if is_on_device else "cpu")
        for number, _, is_kept, is_on_device in value.tensors
    ]
    if place.kind is Kind.WEIGHT:
        return _write_weight(present, tensors[0].data)
    if (owner := walk.owners.get(place.owner)) is None:
        raise Unsavable
    decoder = Decoder(tensors, References(walk.weights))
    if place.kind is Kind.STATE:
        owner.load_state_dict(decoder.decode(value.tree))
    elif place.kind is Kind.TRAINABLE:
        for name, parameter in owner.named_parameters(recurse=False):
            parameter.requires_grad = name in value.tree.split()
    else:
        home = home_of(owner, place.kind)
        if value.tree == _GONE:
            home.pop(place.key, None)
            return
        present = home[int(place.key)] if isinstance(home, list) else home.get(place.key)
        home[place.key] = decoder.decode(value.tree, present)
        if place.kind is Kind.BUFFER:
            owner._non_persistent_buffers_set.add(place.key)


def _write_weight(weight: Any, saved: Any) -> None:
    if not torch.is_tensor(weight) or (is_dtensor(weight) and weight.shape != saved.shape):
        raise Unsavable
    if not is_dtensor(weight) and (weight.shape, weight.dtype) != (saved.shape, saved.dtype):
        weight.data = saved.to(weight.device, copy=True)
        return
    for start, box in boxes(weight.detach()):
        box.copy_(saved[tuple(slice(at, at + size) for at, size in zip(start, box.shape))])


class _Tensors:
    """Lists tensors on the host, each of them once."""

    def __init__(self) -> None:
        self.listed: list[Any] = []
        self._numbers: dict[int, tuple[int, Any]] = {}

    def add(self, tensor: Any) -> int:
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.listed), tensor
            # A copy, since a checkpoint may be written later, and a view would bring all its base.
            self.listed.append(tensor.detach().as_subclass(torch.Tensor).to("cpu", copy=True))
        return self._numbers[id(tensor)][0]

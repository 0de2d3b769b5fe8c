"""The state of a job that its trainer does not save."""

from __future__ import annotations

import contextlib
import io
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from seedbank._base import world
from seedbank._base.verdict import Check, differed, listed, matched, not_checked
from seedbank._trainers.state import classes, stored
from seedbank._trainers.state.flags import Requests, guards
from seedbank._trainers.state.snapshot import Opaque, Snapshot
from seedbank._trainers.state.stored import Stored
from seedbank._trainers.state.values import SCALARS, Unsavable
from seedbank._trainers.state.walk import INSIDE, MODEL, Kind, Place, Roots, Walk


class Moved(NamedTuple):
    """What a checkpoint holds of a `JobState`."""

    described: dict[str, Any]
    """It is plain enough for JSON."""
    tensors: Sequence[Any]


class JobState:
    """Finds what training has moved, and puts that back on a resume.

    `begin` takes the first walk after the hooks at the start of training, and before anything is put
    back. Otherwise a second resume would lose what the first one has restored.
    """

    def __init__(self, roots: Callable[[], contextlib.AbstractContextManager[Roots]]) -> None:
        """`roots` gives the job as it is for training, also while the trainer evaluates."""
        self._roots = roots
        self._before_hooks: set[Place] | None = None
        self._first: dict[Place, Any] = {}
        self._shapes: dict[str, tuple[type, int]] = {}
        self._first_tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._always: set[Place] = set()
        """These are saved although they have not moved, since another start may begin with others."""
        self._in_passes: set[str] = set()
        self._requests = Requests(None)

    def walk(self) -> Walk:
        """Looks at all that the job has now, and so also into what it has gained."""
        with self._roots() as roots:
            return Walk(roots)

    def note_before_hooks(self) -> None:
        """A tensor that those hooks make may be a copy of the weights, and a resume's would differ."""
        self._before_hooks = {
            place for place, it in self.walk().values.items() if not _is_empty(it)
        }

    def begin(self) -> None:
        """Takes the first walk. Every rank calls it."""
        first = Snapshot(self.walk(), is_together=True)
        self._first, self._shapes = first.fingerprints, first.walk.shapes
        self._requests = Requests(first.walk)
        with_tensors = {place: it.tensors for place, it in first.plain.items() if it.tensors}
        self._first_tensors.update((id(it), it) for some in with_tensors.values() for it in some)
        if self._before_hooks is not None:
            made = with_tensors.keys() - self._before_hooks
            self._always = {
                it for it in made if not it.is_within(MODEL) or it.kind is not Kind.BUFFER
            }

    @contextlib.contextmanager
    def noting_a_pass(self) -> Iterator[None]:
        """Notes what the block moves, since a count of one rank's passes depends on the ranks."""
        before = self._snapshot(is_together=False, is_wanted=_is_computed).fingerprints
        yield
        moved = self._snapshot(is_together=False, is_wanted=_is_computed).moved_since(before)
        self._in_passes.update(map(str, moved))

    @contextlib.contextmanager
    def keeping_scalars(self, spared: Container[str]) -> Iterator[None]:
        """Takes back the block's changes to numbers, flags and texts, apart from the `spared`."""
        walk = self.walk()
        yield
        now = self.walk().values
        for place, value in walk.values.items():
            is_scalar = type(value) in SCALARS and type(now.get(place)) in SCALARS
            is_plain = place.kind in (Kind.ATTRIBUTE, Kind.ITEM) and str(place) not in spared
            if is_scalar and is_plain and place in now and now[place] is not value:
                stored.put_back(Stored(place, value, []), [], walk, None)

    def note_step(self) -> None:
        self._requests.note_step()

    def save(self, *, is_together: bool) -> Moved:
        """Returns what has moved. If all ranks call it `is_together`, rank 0 gets that of them all."""
        now = self._snapshot(is_together=is_together)
        walk, moved = now.walk, _without_plumbing(now, now.moved_since(self._first))
        unsaved = [it for it in moved if not _can_be_saved(now, it)]
        guarding = [
            it
            for it in moved
            if unsaved and it not in unsaved and guards(self._first, walk, it, unsaved)
        ]
        requests = self._requests.among(walk, moved)
        left_out = {*unsaved, *guarding, *requests}
        kept = (it for it in now.fingerprints if it in self._always and _can_be_saved(now, it))
        places = [it for it in dict.fromkeys([*moved, *kept]) if it not in left_out]
        by_rank, tensors = stored.store(now, places, self._is_kept, is_together=is_together)
        running = (place for place, it in now.fingerprints.items() if _is_running(it))
        still = now.plain.keys() - {*places}
        described = {
            "by_rank": by_rank,
            "unsaved": [*map(str, dict.fromkeys([*unsaved, *running, *guarding]))],
            "requests": [*map(str, requests)],
            "in_passes": sorted(self._in_passes & {*map(str, places)}),
            "still": {
                str(it): now.fingerprints[it]
                for it in now.plain
                if it in still and now.plain[it].tensors
            },
        }
        return Moved(described, tensors)

    def put_back(
        self, moved: Moved, member: int, device: Any, is_wanted: Callable[[Place], bool]
    ) -> list[Check]:
        """Gives the job the values that `is_wanted`. Every rank calls it, and gets the same checks."""
        values = [
            it for it in stored.of_rank(moved.described["by_rank"], member) if is_wanted(it.place)
        ]
        checks = self._put_back(values, moved.tensors, device) if values else []
        everyones = [it for theirs in world.gather(checks) for it in theirs]
        # One line names what rank 0 has got back, and a problem counts on any rank.
        return [*{it.outcome: it for it in reversed(everyones)}.values()]

    def check_still(self, moved: Moved, *, is_resized: bool) -> tuple[list[Check], list[str]]:
        """Checks what is not put back, and returns that with the suspects. Only rank 0's count."""
        described, checks = moved.described, []
        now = {str(place): (place, it) for place, it in self._first.items()}
        still: Mapping[str, str] = described["still"]
        others = [now[name][0] for name, it in still.items() if name in now and now[name][1] != it]
        if weights := [str(it) for it in others if it.kind is Kind.WEIGHT]:
            checks.append(
                differed(
                    f"this resume has other values of {listed(weights)} than the checkpoint had, which holds only what training has moved"
                )
            )
        own = [*described["in_passes"], *map(str, stored.differing(described["by_rank"]))]
        reasons = [
            (described["unsaved"], "no checkpoint can hold that"),
            (described["requests"], "that may be a request to stop, and is not put back"),
            (
                [*map(str, others)],
                "that has other values than it had, and training has not moved it",
            ),
            (
                [*dict.fromkeys(own)] * is_resized,
                "each rank moves its own, and their number has changed",
            ),
        ]
        checks += [not_checked(listed(names), reason) for names, reason in reasons if names]
        return checks, [it for names, _ in reasons for it in names]

    def suspects(self) -> list[str]:
        """Names the iterators that the job holds, which run on and cannot be saved."""
        return [str(place) for place, it in self._first.items() if _is_running(it)]

    def outside_tensors(self) -> dict[str, Any]:
        """Returns the parameters and buffers of the modules that are no part of the model."""
        values = self.walk().values.items()
        return {
            str(at): it for at, it in values if at.kind is Kind.WEIGHT and not at.is_within(MODEL)
        }

    def _snapshot(
        self, *, is_together: bool, is_wanted: Callable[[Place], bool] | None = None
    ) -> Snapshot:
        with self._roots() as roots:
            return Snapshot(Walk(roots, self._shapes), is_together=is_together, is_wanted=is_wanted)

    def _is_kept(self, tensor: Any) -> bool:
        return self._first_tensors.get(id(tensor)) is tensor

    def _put_back(self, values: list[Stored], tensors: Sequence[Any], device: Any) -> list[Check]:
        if place := stored.damaged(values, tensors):
            return [
                differed(f"the checkpoint's copy of {place} is damaged; resume from an earlier one")
            ]
        with self._roots() as roots:
            walk = Walk(roots, self._shapes)
        done, lacking = [], []
        for value in values:
            # A module outside the model is named as a whole.
            name = next((it for it in walk.outside if value.place.is_within(it)), str(value.place))
            try:
                stored.put_back(value, tensors, walk, device)
            except Unsavable:
                lacking.append(name)
            else:
                done.append(name)
                self._always.add(value.place)
        checks = [matched(f"{listed([*dict.fromkeys(done)])} put back")] if done else []
        if lacking:
            checks.append(
                not_checked(listed([*dict.fromkeys(lacking)]), "this job has no place for that")
            )
        return checks


def _can_be_saved(snapshot: Snapshot, place: Place) -> bool:
    fingerprint = snapshot.fingerprints.get(place)
    if fingerprint is None:
        return place.kind in (Kind.ATTRIBUTE, Kind.ITEM, Kind.BUFFER)
    is_plain = fingerprint is not INSIDE and not isinstance(fingerprint, Opaque)
    return is_plain and place.kind is not Kind.FIXED


def _without_plumbing(snapshot: Snapshot, moved: list[Place]) -> list[Place]:
    """Drops what cannot be saved and is a library's own, as TRL's switching of recompute leaves.

    With it goes a flag by which a library knows that it has put in its hooks, since a resume has none.
    """
    walk = snapshot.walk
    unsaved = {it for it in moved if it.kind is Kind.ATTRIBUTE and not _can_be_saved(snapshot, it)}
    kinds = {*map(type, walk.owners.values())} if unsaved else ()
    theirs = frozenset().union(*map(classes.trainers_attributes, kinds))
    flags = set().union(*map(classes.names_set_in, walk.hooking)) - {"training"}

    def is_plumbing(place: Place) -> bool:
        if place in unsaved:
            return place.is_within(MODEL) and place.key in theirs
        is_module = isinstance(walk.owners.get(place.owner), torch.nn.Module)
        return is_module and place.key in flags and walk.values.get(place) is True

    return [it for it in moved if not is_plumbing(it)]


def _is_running(fingerprint: Any) -> bool:
    is_iterator = isinstance(fingerprint, Opaque) and isinstance(fingerprint.value, Iterator)
    return is_iterator and not isinstance(fingerprint.value, io.IOBase)


def _is_empty(value: Any) -> bool:
    return value is None or (type(value) in (list, dict) and not value)


def _is_computed(place: Place) -> bool:
    """Whether a pass may move it. Lightning calls a callback within a pass, but once for a batch."""
    return place.kind is not Kind.WEIGHT and (place.is_within(MODEL) or place.is_within("trainer"))

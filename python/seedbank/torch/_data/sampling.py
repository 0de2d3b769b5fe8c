"""Reading a user's sampler: keyed, no earlier than it is needed, and again after a resume."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._local.held import EpochCounters, HeldGenerators
from seedbank.torch._data.bookmarks import is_stateful, load_states, states_of
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.sources import Epoch, Source

_CHUNK = 1024
"""A sampler gets a new scope after this many items, so it is part of what the draws follow from."""

Batches = list[tuple[int, Sequence[Any]]]
"""Of a step. Each has the position of its first sample in the epoch, and its indices."""


def nested(sampler: Any) -> list[Any]:
    """A batch sampler holds another."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *nested(inner)]


class Sampler:
    def __init__(self, source: Source, sampler: Any) -> None:
        self.source = source
        self.layers = nested(sampler)
        self.counters = EpochCounters(*self.layers)
        self.held = HeldGenerators(*self.layers)
        self.is_stateful = any(map(is_stateful, self.layers))
        self.listing: Listing | None = None
        self.is_lazy = True
        """Otherwise it draws from a generator that cannot be paused, and gives a chunk at a time."""

    def count_slots(self) -> int | None:
        return self.source.slots_for(self.layers[0])

    def count_slots_in(self, epoch: Epoch, *, begins: bool) -> int | None:
        if all(type(it).__module__.startswith("torch.") for it in self.layers):
            return self.count_slots()
        items = _Items(self, epoch)
        items.take(1) if begins and not self.is_stateful else items.tell()
        with self.source.scope("length", epoch):
            return self.count_slots()

    def is_repeatable(self, epoch: Epoch) -> bool:
        def start(at_once: int) -> str | None:
            items = _Items(self, epoch)
            sizes = [at_once, at_once, _CHUNK - 2 * at_once] if at_once < _CHUNK else [_CHUNK]
            listed = [it for size in sizes for it in items.take(size)]
            load_states(self.layers, states)
            return fingerprint_of_object(listed)

        states = states_of(self.layers)
        was_lazy, self.is_lazy = self.is_lazy, True
        # The first listing finds the generators that it holds.
        _, whole, paused = start(_CHUNK), start(_CHUNK), start(1)
        self.is_lazy = was_lazy and paused == whole
        return paused == whole or whole == start(_CHUNK)


@dataclasses.dataclass
class Listed:
    step: int
    batches: Batches
    following: Listed | None = None


class Listing:
    """One epoch's steps."""

    def __init__(self, sampler: Sampler, epoch: Epoch, layout: Layout) -> None:
        self._sampler = sampler
        self._epoch = epoch
        self._layout = layout
        self._items = _Items(sampler, epoch)
        self._last = Listed(-1, [])
        self._at_top = self._after = states_of(sampler.layers)
        self._before = self._items.place(), self._at_top
        """Just before the last step was listed."""
        self.last_states: list[Any] | None = None
        """Once the sampler has gone on to another listing."""
        if sampler.listing:
            sampler.listing.last_states = self._at_top
        sampler.listing = self

    def steps(self, start: int, bookmark: dict[str, Any] | None) -> Iterator[Listed]:
        listed = []
        if bookmark and bookmark["epoch"] < self._epoch.number and bookmark["states"]:
            # What its state leads to in this epoch depends on how the last one ended.
            earlier = Listing(
                self._sampler, self._epoch._replace(number=bookmark["epoch"]), self._layout
            )
            collections.deque(earlier.steps(bookmark["step"], bookmark), maxlen=0)
            self._at_top = self._after = states_of(self._sampler.layers)
            self._sampler.listing, self.last_states = self, None
        elif bookmark and bookmark["epoch"] == self._epoch.number and bookmark["step"] <= start:
            listed = self._seek(bookmark)
        return (it for it in itertools.chain(listed, iter(self._list, None)) if it.step >= start)

    def bookmark(self, trained: Listed) -> dict[str, Any]:
        """It has the steps that were listed ahead, since a hook may have steered the sampler since."""
        listed, later = [trained.batches], trained.following
        while later:
            listed, later = [*listed, later.batches], later.following
        (place, before), now = self._before, self.last_states or states_of(self._sampler.layers)
        states = {"top": self._at_top, "before": before, "after": self._after, "now": now}
        return {
            "epoch": self._epoch.number,
            "step": trained.step,
            "listed": listed,
            "place": place,
            "is_over": self._items.is_over,
            "is_lazy": self._sampler.is_lazy,
            "states": states if any(it is not None for it in now) else None,
        }

    def _list(self) -> Listed | None:
        source, layout, step = self._sampler.source, self._layout, self._last.step + 1
        left = layout.slots if layout.limit is None else layout.limit - step * layout.slots
        before = self._items.place(), states_of(self._sampler.layers)
        items = self._items.take(min(left, layout.slots) * (source.batch_size or 1))
        if layout.limit is not None and 0 < left <= layout.slots:
            # Many a sampler gets ready for the next epoch once it is asked for more than it has.
            self._items.take(1)
        self._after = states_of(self._sampler.layers)
        batches = list(source.in_batches(iter(items))) if source.batch_size else items
        if not batches:
            return None
        first = sum(it + len(indices) for it, indices in self._last.batches[-1:])
        positions = itertools.accumulate(map(len, batches), initial=first)
        self._last.following = Listed(step, list(zip(positions, batches)))
        self._last, self._before = self._last.following, before
        return self._last

    def _seek(self, bookmark: dict[str, Any]) -> list[Listed]:
        """Leaves the sampler as it was after the last step that the bookmark lists."""
        listed = [Listed(*it) for it in enumerate(bookmark["listed"], bookmark["step"])]
        for earlier, later in itertools.pairwise(listed):
            earlier.following = later
        states, layers = bookmark["states"] or {}, self._sampler.layers
        self._at_top = states.get("top", self._at_top)
        has_place = self._sampler.is_lazy and _differ(states.get("before"), states.get("after"))
        has_sought = has_place and self._list_again(listed[-1], bookmark["place"], states["before"])
        if not has_sought:
            self._items = _Items(self._sampler, self._epoch)
            load_states(layers, self._at_top)
            self._items.skip(bookmark["place"]["count"])
            self._last = Listed(listed[-1].step - 1, [])
            self._list()
        self._last = listed[-1]
        if bookmark["is_over"]:
            self._list()
        if _differ(states.get("now"), self._after if states else None):
            load_states(layers, states["now"])
            if has_sought and not bookmark["is_over"]:
                self._items.go_to(self._items.place())
        return listed

    def _list_again(self, last: Listed, place: dict[str, Any], states: list[Any]) -> bool:
        """A state is trusted to hold the sampler's place only if that gives the same step."""
        self._items.tell()
        load_states(self._sampler.layers, states)
        self._items.go_to(place)
        self._last = Listed(last.step - 1, [])
        found = self._list()
        return bool(found and not _differ(*([it for _, it in s.batches] for s in (found, last))))


class _Items:
    """A sampler's items in one epoch. Its draws go on from one `take` to the next."""

    def __init__(self, sampler: Sampler, epoch: Epoch) -> None:
        self.is_over = False
        self._sampler = sampler
        self._epoch = epoch
        self._count = 0
        self._carried: dict[str, bytes] = {}
        """The generators that have drawn in this chunk."""
        self._iterator: Iterator[Any] | None = None
        self._waiting: list[Any] = []

    def place(self) -> dict[str, Any]:
        return {"count": self._count - len(self._waiting), "carried": self._carried}

    def go_to(self, place: dict[str, Any]) -> None:
        """Where the sampler's own state has put it."""
        self._count, self._carried, self.is_over = place["count"], place["carried"], False
        self._iterator = itertools.chain.from_iterable(self._sampler.layers[:1])

    def tell(self) -> None:
        with self._scope():
            self._tell()

    def skip(self, count: int) -> None:
        for start in range(0, count, _CHUNK):
            self.take(min(count - start, _CHUNK))

    def take(self, count: int) -> list[Any]:
        while len(self._waiting) < count and not self.is_over:
            room = _CHUNK - self._count % _CHUNK
            self._pull(min(room, count - len(self._waiting)) if self._sampler.is_lazy else room)
        count = max(count, 0)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _pull(self, count: int) -> None:
        with self._scope():
            if self._iterator is None:
                self._tell()
                self._iterator = iter(self._sampler.layers[0])
            # A batch sampler may hand out one list again and again.
            items = [*map(copy.copy, itertools.islice(self._iterator, count))]
            if not (items or self._count) and self._sampler.is_stateful:
                # The state that it was given is that of an epoch which has ended.
                self._iterator = iter(self._sampler.layers[0])
                items = [*map(copy.copy, itertools.islice(self._iterator, count))]
        self._waiting += items
        self._count, self.is_over = self._count + len(items), len(items) < count

    def _tell(self) -> None:
        sampler = self._sampler
        sampler.counters.set(self._epoch.number)
        for layer in sampler.layers:
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(self._epoch.number)

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        source, (chunk, within) = self._sampler.source, divmod(self._count, _CHUNK)
        # A sampler's own generator runs on from epoch to epoch, which a resume could not repeat.
        held = (getattr(it, "generator", None) for it in self._sampler.layers)
        own = [it for it in held if isinstance(it, torch.Generator)]
        given = [
            functools.partial(_seed_anew, it, within) if callable(it) else it
            for it in source.reseed
        ]
        if not self._count:
            # Before `reseed` and the sampler's own code, which have the last word.
            for local, state in self._sampler.held.states(source.deriving("sampler", self._epoch)):
                local.set(state)
        scope = source.scope("sampler", self._epoch, chunk, reseed=given + own)
        with self._sampler.held.watching(), scope:
            scope.go_on_from(self._carried if within else {})
            yield
            self._carried = scope.progress()


def _seed_anew(seed_with: Any, within: int, seed: int) -> None:
    """A generator behind a function cannot be paused, and must not repeat its draws."""
    seed_with((seed + within * 0x9E3779B1) % 2**32)


def _differ(a: Any, b: Any) -> bool:
    return fingerprint_of_object(a) != fingerprint_of_object(b)

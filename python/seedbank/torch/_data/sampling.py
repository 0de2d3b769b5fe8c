"""Reading a user's sampler in scopes, a few items at a time."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._local.held import EpochCounters, HeldGenerators
from seedbank.torch._data.bookmarks import is_stateful, load_states, states_of
from seedbank.torch._data.sources import Epoch, Source

_CHUNK = 1024
"""A sampler gets a new scope after this many items, so changing it would change the draws."""


def nested(sampler: Any) -> list[Any]:
    """Returns a sampler and those inside it, outermost first. A batch sampler holds another."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *nested(inner)]


def counts_of_ranks(sampler: Any) -> set[int]:
    """Returns the numbers above one that a sampler, or one inside it, may take for that of the ranks.

    They only raise a suspicion: Axolotl's `num_processes` counts the processes that pack.
    """
    names = "num_replicas", "world_size", "dp_size", "num_processes"
    counts = (getattr(it, name, 1) for it in nested(sampler) for name in names)
    return {it for it in counts if isinstance(it, int) and it > 1}


def is_distributed(sampler: Any) -> bool:
    """Returns whether a sampler has torch's own split by rank in it."""
    kind = torch.utils.data.DistributedSampler
    return any(isinstance(it, kind) and it.num_replicas > 1 for it in nested(sampler))


class Sampler:
    """Holds a user's sampler, with the generators and the epoch counters that were found in it."""

    def __init__(self, source: Source, sampler: Any) -> None:
        self.source = source
        self.layers = nested(sampler)
        self.counters = EpochCounters(*self.layers)
        self.held = HeldGenerators(*self.layers)
        self.is_stateful = any(map(is_stateful, self.layers))
        self.view: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        """Goes around the sampler's own code."""
        self.is_lazy = True
        """Whether items are taken only as needed.

        A sampler that draws from a generator that cannot be paused gives a chunk at a time.
        """

    def count_slots(self) -> int | None:
        with self.view():
            return self.source.slots_for(self.layers[0])

    def count_slots_in(self, epoch: Epoch, *, begins: bool) -> int | None:
        if all(type(it).__module__.startswith("torch.") for it in self.layers):
            return self.count_slots()
        items = Items(self, epoch)
        items.take(1) if begins and not self.is_stateful else items.tell()
        with self.source.scope("length", epoch):
            return self.count_slots()

    def opening(self, epoch: Epoch) -> tuple[str | None] | None:
        """Returns the fingerprint of the epoch's start, or None if two listings of that differ.

        It also sets `is_lazy`.
        """

        def start(at_once: int) -> str | None:
            items = Items(self, epoch)
            sizes = [at_once, at_once, _CHUNK - 2 * at_once] if at_once < _CHUNK else [_CHUNK]
            listed = [it for size in sizes for it in items.take(size)]
            load_states(self.layers, states)
            return fingerprint_of_object(listed)

        states = states_of(self.layers)
        was_lazy, self.is_lazy = self.is_lazy, True
        # The first listing finds the generators that it holds.
        _, whole, paused = start(_CHUNK), start(_CHUNK), start(1)
        self.is_lazy = was_lazy and paused == whole
        return (whole,) if paused == whole or whole == start(_CHUNK) else None


class Items:
    """Reads a sampler's items in one epoch. The draws go on from one `take` to the next."""

    def __init__(self, sampler: Sampler, epoch: Epoch) -> None:
        self.is_over = False
        self._sampler = sampler
        self._epoch = epoch
        self._count = 0
        self._carried: dict[str, bytes] = {}
        """Holds the states of the generators that have drawn in this chunk."""
        self._iterator: Iterator[Any] | None = None
        self._waiting: list[Any] = []

    def place(self) -> dict[str, Any]:
        """Returns how many items have been taken and where the draws have got to, for `go_to`."""
        return {"count": self._count - len(self._waiting), "carried": self._carried}

    def go_to(self, place: dict[str, Any]) -> None:
        """Continues from `place`, where loading the sampler's own state has already put it."""
        self._count, self._carried, self.is_over = place["count"], place["carried"], False
        self._iterator = itertools.chain.from_iterable(self._sampler.layers[:1])

    def tell(self) -> None:
        """Tells the sampler which epoch this is, without taking an item."""
        with self._scope():
            self._tell()

    def skip(self, count: int) -> None:
        for start in range(0, count, _CHUNK):
            self.take(min(count - start, _CHUNK))

    def take(self, count: int) -> list[Any]:
        """Returns the next `count` items, or fewer at the end of the epoch."""
        while len(self._waiting) < count and not self.is_over:
            room = _CHUNK - self._count % _CHUNK
            self._pull(min(room, count - len(self._waiting)) if self._sampler.is_lazy else room)
        count = max(count, 0)
        taken, self._waiting = self._waiting[:count], self._waiting[count:]
        return taken

    def _pull(self, count: int) -> None:
        awake, before = len(self._sampler.held.awake), self._count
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
        if len(self._sampler.held.awake) > awake and not self._sampler.is_stateful:
            # A generator has drawn without a seed, and had no part in the items before.
            waiting, self._waiting, self._iterator, self._count = self._waiting, [], None, 0
            self.skip(before)
            self._waiting = waiting
            return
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
            with self._sampler.view():
                yield
            self._carried = scope.progress()


def _seed_anew(seed_with: Any, within: int, seed: int) -> None:
    """Seeds a generator that is behind a function, differently at each place in a chunk.

    Such a generator cannot be paused, and must not repeat its draws.
    """
    seed_with((seed + within * 0x9E3779B1) % 2**32)

"""What all kinds of data have in common.

A source lists tasks in the training process, and is the dataset that loader workers index with
them. A task says all that the draws depend on, so no worker has to be told of an epoch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from seedbank import _native
from seedbank._local import libraries
from seedbank._local.held import Derive, HeldGenerators
from seedbank._local.scope import Scope
from seedbank.torch._data.layout import Layout
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule

T = TypeVar("T")


class Epoch(NamedTuple):
    seed: int
    number: int
    recorded: Schedule = Schedule()
    """By the steps' places in the epoch."""


class Loaded(NamedTuple):
    batch: Any
    contents: Contents | None


class Piece(NamedTuple):
    """What a task loads."""

    loaded: Any
    probe: Sequence[str | None] = ()
    """Fingerprints of two loads of one slot, which is the same one on every rank."""


class Request(NamedTuple):
    """To read an epoch from a step on."""

    epoch: Epoch
    layout: Layout
    start: int
    probes: bool
    bookmark: dict[str, Any] | None
    load: Callable[[Iterator[Any]], Iterator[Any]]
    """Has the workers run tasks, which go to each in turn."""
    workers: int
    ahead: int
    """How many tasks the workers take beyond the one that is waited for."""
    on_other_samples: Callable[[], None]
    """For when the samples at the bookmark are not those that it was made at."""


class Taken(NamedTuple):
    """A rank's part of a step."""

    slots: int
    loaded: list[Loaded]
    """Those of `Layout.to_load`."""
    bookmark: Callable[[], dict[str, Any]]
    """For a resume just after this step."""


@dataclasses.dataclass
class Source:
    dataset: Any
    batch_size: int | None
    """None if a batch sampler decides."""
    collate: Callable[[Any], Any]
    drop_last: bool
    reseed: list[Any]
    name: str

    def count_slots(self) -> int | None:
        """In the current epoch, if that is known."""
        return self.slots_for(self.dataset)

    def count_slots_in(self, epoch: Epoch, *, begins: bool) -> int | None:
        """Some samplers know that only once the epoch `begins`, which costs more to find out."""
        return self.count_slots()

    def most_workers(self, layout: Layout) -> int | None:
        return None

    def restore(self, bookmark: dict[str, Any]) -> None:
        """Puts back at once what a hook may look at."""

    def why_order_may_change(self, epoch: Epoch) -> str | None:
        return None

    def steps(self, request: Request) -> Iterator[Taken]:
        raise NotImplementedError

    def __getitem__(self, task: Any) -> Piece:
        raise NotImplementedError

    def slots_for(self, samples: Any) -> int | None:
        try:
            whole, rest = divmod(len(samples), self.batch_size or 1)
        except (TypeError, NotImplementedError):
            return None
        return whole + (rest > 0 and not self.drop_last)

    def in_batches(self, samples: Iterator[T]) -> Iterator[list[T]]:
        while batch := list(itertools.islice(samples, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def tell(self, dataset: Any, epoch: Epoch) -> None:
        if hasattr(dataset, "set_epoch"):
            with self.scope("epoch", epoch, 0):
                dataset.set_epoch(epoch.number)

    def scope(self, stage: str, epoch: Epoch, *place: int, reseed: Any = None) -> Scope:
        private = [libraries.reseedable(it) for it in (self.reseed if reseed is None else reseed)]
        path: list[str | int] = [f"{self.name}/{stage}", epoch.number, *place]
        return Scope(SimpleNamespace(value=epoch.seed), path, start_cuda=False, private=private)

    def deriving(self, stage: str, epoch: Epoch, *place: int) -> Derive:
        path = _native.Path([f"{self.name}/{stage}", epoch.number, *place])
        return functools.partial(path.derive, epoch.seed)

    @contextlib.contextmanager
    def keyed(self, held: HeldGenerators, stage: str, epoch: Epoch, *place: int) -> Iterator[None]:
        """The scope is innermost, so that `reseed` has the last word."""
        with (
            held.watching(),
            held.keyed(self.deriving(stage, epoch, *place)),
            self.scope(stage, epoch, *place),
        ):
            yield

    def load_keyed(
        self, held: HeldGenerators, epoch: Epoch, place: Sequence[int], load: Callable[[], T]
    ) -> T:
        while True:
            awake = len(held.awake)
            with self.keyed(held, "data", epoch, *place):
                loaded = load()
            if len(held.awake) == awake:
                return loaded

    def collated(self, is_recorded: bool, indices: Sequence[Any], samples: Any) -> Loaded:
        if is_recorded:
            return Loaded(*Contents.collating(self.collate, indices, samples))
        return Loaded(self.collate(samples), None)

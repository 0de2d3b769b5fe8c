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

import torch

from seedbank import _native
from seedbank._local import libraries
from seedbank._local.held import Derive, HeldGenerators
from seedbank._local.scope import Scope
from seedbank.torch._data.layout import Layout
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule

T = TypeVar("T")


class Epoch(NamedTuple):
    """Holds an epoch's number and the seed that its draws follow from."""

    seed: int
    number: int
    recorded: Schedule = Schedule()
    """Says which steps are recorded, counting from the start of the epoch."""


class Loaded(NamedTuple):
    """Holds a slot's collated batch, and its contents if the step is recorded."""

    batch: Any
    contents: Contents | None


class Piece(NamedTuple):
    """Holds what a worker returns for one task."""

    loaded: Any
    probe: Sequence[str | None] = ()
    """Holds the fingerprints of two loads of one slot, which is the same slot on every rank."""


class Request(NamedTuple):
    """Asks a source to read an epoch from the step `start` on."""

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
    """Is called if the samples at the bookmark are not those that it was made at."""


class Taken(NamedTuple):
    """Holds what one rank has loaded for a step."""

    sizes: Sequence[int]
    """Has the number of samples in each slot, also in those of other ranks."""
    loaded: list[Loaded]
    """Has an entry for each slot that `Layout.to_load` lists."""
    bookmark: Callable[[], dict[str, Any]]
    """Returns the bookmark for a resume just after this step."""


@dataclasses.dataclass
class Source:
    """Turns a user's dataset into steps. There is a subclass for each kind of dataset."""

    dataset: Any
    batch_size: int | None
    """The samples in a slot, or None if a batch sampler decides."""
    collate: Callable[[Any], Any]
    drop_last: bool
    reseed: list[Any]
    name: str

    def count_slots(self) -> int | None:
        """Returns the number of slots in the current epoch, or None if that is not known."""
        return self.slots_for(self.dataset)

    def count_slots_in(self, epoch: Epoch, *, begins: bool) -> int | None:
        """Returns the number of slots in that epoch, or None if that is not known.

        Some samplers know it only once the epoch `begins`, which costs more to find out.
        """
        return self.count_slots()

    def most_workers(self, layout: Layout) -> int | None:
        """Returns the most loader workers that it can use, or None if there is no limit."""
        return None

    def restore(self, bookmark: dict[str, Any]) -> None:
        """Puts back at once those of a bookmark's states that a hook may look at."""

    def why_order_may_change(self, epoch: Epoch, layout: Layout) -> str | None:
        """Every rank calls it before its first step."""
        return None

    def why_split_by_rank(self, epoch: Epoch, layout: Layout) -> str | None:
        """Every rank calls it at once. So early, it lists only a sampler that knows of ranks."""
        return None

    def steps(self, request: Request) -> Iterator[Taken]:
        """Yields this rank's share of each step. It runs in the training process of every rank."""
        raise NotImplementedError

    def __getitem__(self, task: Any) -> Piece:
        """Runs one task, in a loader's worker if there are any."""
        raise NotImplementedError

    def slots_for(self, samples: Any) -> int | None:
        """Returns how many slots `samples` fill, or None if they have no length."""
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
        """Calls the dataset's `set_epoch`, if it has one, inside a scope."""
        if hasattr(dataset, "set_epoch"):
            with self.scope("epoch", epoch, 0):
                dataset.set_epoch(epoch.number)

    def scope(self, stage: str, epoch: Epoch, *place: int, reseed: Any = None) -> Scope:
        """Returns the scope for a stage of loading, such as "data", at a place in the epoch."""
        private = [libraries.reseedable(it) for it in (self.reseed if reseed is None else reseed)]
        path: list[str | int] = [f"{self.name}/{stage}", epoch.number, *place]
        return Scope(SimpleNamespace(value=epoch.seed), path, start_cuda=False, private=private)

    def deriving(self, stage: str, epoch: Epoch, *place: int) -> Derive:
        """Returns a function that derives bits from the same path as `scope` uses."""
        path = _native.Path([f"{self.name}/{stage}", epoch.number, *place])
        return functools.partial(path.derive, epoch.seed)

    @contextlib.contextmanager
    def keyed(self, held: HeldGenerators, stage: str, epoch: Epoch, *place: int) -> Iterator[None]:
        """Keys the held generators, and opens the stage's scope.

        The scope is innermost, so that `reseed` has the last word.
        """
        with (
            held.watching(),
            held.keyed(self.deriving(stage, epoch, *place)),
            self.scope(stage, epoch, *place),
        ):
            yield

    def load_keyed(
        self, held: HeldGenerators, epoch: Epoch, place: Sequence[int], load: Callable[[], T]
    ) -> T:
        """Calls `load` with keyed draws, and repeats it if an unkeyed held generator has moved."""
        while True:
            awake = len(held.awake)
            with self.keyed(held, "data", epoch, *place):
                loaded = load()
            if len(held.awake) == awake:
                return loaded

    def samples_at(self, indices: Sequence[Any]) -> Any:
        """Reads as torch's loader would. Axolotl replaces its fetcher, for rows of several samples."""
        fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher
        return fetcher(self.dataset, True, lambda it: it, False).fetch(list(indices))

    def collated(self, is_recorded: bool, indices: Sequence[Any], samples: Any) -> Loaded:
        if is_recorded:
            return Loaded(*Contents.collating(self.collate, indices, samples))
        return Loaded(self.collate(samples), None)

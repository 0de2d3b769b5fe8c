"""A dataset with indices, in our order or in a sampler's."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from seedbank._base import world
from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._base.order import Order
from seedbank._local.held import HeldGenerators
from seedbank.torch._data.bookmarks import is_stateful, load_states, states_of
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.listing import Listed, Listing
from seedbank.torch._data.sampling import Sampler, counts_of_ranks, is_distributed
from seedbank.torch._data.sources import Epoch, Loaded, Piece, Request, Source, Taken


class _Task(NamedTuple):
    """Tells a worker to load one slot. A probe loads it twice, to see whether the results agree."""

    epoch: Epoch
    step: int
    position: int
    indices: Sequence[Any]
    is_wanted: bool = True
    is_probe: bool = False


@dataclasses.dataclass
class Indexed(Source):
    """Loads a dataset with indices, in seedbank's order or in a sampler's."""

    shuffles: bool
    sampler: dataclasses.InitVar[Iterable[Any] | None]
    """The user's sampler. It is a batch sampler if there is no `batch_size`."""

    def __post_init__(self, sampler: Iterable[Any] | None) -> None:
        self._sampler = None if sampler is None else Sampler(self, sampler)
        self._held = HeldGenerators(self.dataset, self.collate)
        self._listing: Listing | None = None
        self._told_epoch: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampler": None, "_listing": None}

    @property
    def has_sampler(self) -> bool:
        return self._sampler is not None

    def count_slots(self) -> int | None:
        return self._sampler.count_slots() if self._sampler else super().count_slots()

    def count_slots_in(self, epoch: Epoch, *, begins: bool) -> int | None:
        sampler = self._sampler
        return sampler.count_slots_in(epoch, begins=begins) if sampler else self.count_slots()

    def restore(self, bookmark: dict[str, Any]) -> None:
        load_states([self.dataset], bookmark.get("dataset"))
        if self._sampler and "listed" in bookmark:
            self._sampler.is_lazy = bookmark["is_lazy"]
            load_states(self._sampler.layers, (bookmark["states"] or {}).get("now"))

    def why_order_may_change(self, epoch: Epoch, layout: Layout) -> str | None:
        if not self._sampler:
            return None
        openings = set(layout.gather(self._sampler.opening(epoch)))
        if None in openings:
            return (
                f"the sampler of loader {self.name!r} gave two orders for one epoch, so a resume "
                "cannot repeat it; give its private generator to reseed=, or give it a set_epoch"
            )
        return self._about_split() if len(openings) > 1 else None

    def why_split_by_rank(self, epoch: Epoch, layout: Layout) -> str | None:
        if not (self._sampler and (counts := counts_of_ranks(own := self._sampler.layers[0]))):
            return None
        # Members without a process group cannot compare what it yields.
        is_split = is_distributed(own) or (
            len(set(layout.gather(self._sampler.opening(epoch))) - {None}) > 1
            if layout.is_group
            else layout.members in counts
        )
        return self._about_split() if is_split else None

    def list_alone(self) -> None:
        """Has the sampler find one rank from now on, as when it was made."""
        if self._sampler:
            self._sampler.view = world.alone

    def steps(self, request: Request) -> Iterator[Taken]:
        listed, bookmark_of = self._list(request)
        # As far ahead as the workers would be with one slot a rank, so on any number of ranks.
        paced, for_workers, due = itertools.tee(listed, 3)
        for _ in itertools.islice(paced, request.ahead):
            pass
        pieces = request.load(self._tasks(request, for_workers))
        for step in due:
            next(paced, None)
            count = len(request.layout.to_load(len(step.batches)))
            # A rank without a slot has a task too, which may be the probe that the others wait for.
            loaded = (
                list(itertools.islice(filter(None, pieces), count)) if count else next(pieces) or []
            )
            sizes = [len(indices) for _, indices in step.batches]
            yield Taken(sizes, loaded, functools.partial(bookmark_of, step))

    def __getitem__(self, task: _Task) -> Piece:
        if not (task.is_wanted or task.is_probe):
            return Piece(None)
        if self._told_epoch != task.epoch.number:
            self.tell(self.dataset, task.epoch)
            self._held.look_again()
            self._told_epoch = task.epoch.number
        loaded, probe = self._load(task), []
        if task.is_probe:
            probe.append(fingerprint_of_object(loaded.batch))
            loaded = self._load(task)
            probe.append(fingerprint_of_object(loaded.batch))
        return Piece(loaded if task.is_wanted else None, probe)

    def _about_split(self) -> str:
        assert self._sampler
        return (
            f"the {type(self._sampler.layers[0]).__name__} splits the samples among the ranks "
            "itself; have it list all of them alike on every rank, as with num_replicas=1 and rank=0"
        )

    def _load(self, task: _Task) -> Loaded:
        def load() -> Loaded:
            samples = self.samples_at(task.indices)
            return self.collated(task.step in task.epoch.recorded, task.indices, samples)

        return self.load_keyed(self._held, task.epoch, [task.position], load)

    def _tasks(self, request: Request, steps: Iterator[Listed]) -> Iterator[_Task]:
        probes = request.probes
        for step in steps:
            task = functools.partial(_Task, request.epoch, step.step)
            wanted = request.layout.to_load(len(step.batches))
            if not wanted or (probes and wanted[0] != 0):
                yield task(*step.batches[0], is_wanted=False, is_probe=probes)
                probes = False
            for slot in wanted:
                yield task(*step.batches[slot], is_probe=probes)
                probes = False

    def _list(
        self, request: Request
    ) -> tuple[Iterator[Listed], Callable[[Listed], dict[str, Any]]]:
        if not self._sampler:
            return self._in_our_order(request), lambda _: self._own_bookmark()
        if self._listing:
            self._listing.close()
        self._listing = listing = Listing(
            self._sampler, request.epoch, request.layout, request.on_other_samples
        )
        bookmark = request.bookmark
        is_usable = bookmark and "listed" in bookmark and bookmark["length"] == self._length()
        return (
            listing.steps(request.start, bookmark if is_usable else None),
            lambda it: listing.bookmark(it) | self._own_bookmark() | {"length": self._length()},
        )

    def _in_our_order(self, request: Request) -> Iterator[Listed]:
        epoch, layout, size = request.epoch, request.layout, self.batch_size or 1
        length, count = len(self.dataset), self.count_slots() or 0
        count = count if layout.limit is None else min(count, layout.limit)
        path = self.name, epoch.number
        order = Order(epoch.seed, length, path) if self.shuffles else range(length)
        for first in range(request.start * layout.slots, count, layout.slots):
            positions = range(first * size, min(first + layout.slots, count) * size, size)
            yield Listed(first // layout.slots, [(it, order[it : it + size]) for it in positions])

    def _own_bookmark(self) -> dict[str, Any]:
        return {"dataset": states_of([self.dataset])} if is_stateful(self.dataset) else {}

    def _length(self) -> int | None:
        return self.slots_for(self.dataset)

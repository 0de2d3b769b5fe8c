"""Steps, put together from what torch's loader workers have loaded."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from seedbank._base.exactness import Exactness
from seedbank._base.verdict import Check, differed
from seedbank._local.scope import Seed, derive
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data import bookmarks
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.sources import Epoch, Request, Source, Taken
from seedbank.torch._data.step import Pass, Position, Scopes, Step
from seedbank.torch._data.streamed import Split, Whole
from seedbank.torch._records.schedule import Schedule


class Reader:
    """Reads any epoch from any step on. It keeps no position, but each step has a bookmark."""

    def __init__(
        self,
        source: Source,
        seed: Seed,
        layout: Layout,
        workers: Mapping[str, Any],
        exactness: Exactness,
    ) -> None:
        self.source = source
        self.seed = seed
        self.layout = layout
        self.exactness = exactness
        self._count: int | None = None
        self._first_count = self.count_slots()
        self._has_probed = False
        self._tasks = Tasks()
        options = {**workers, "in_order": True} if "in_order" in workers else dict(workers)
        if most := source.most_workers(layout):
            options["num_workers"] = min(options.get("num_workers", 0), most)
        if isinstance(source, Split):
            # Each epoch is split from the dataset as it is by then.
            options["persistent_workers"] = False
        options["worker_init_fn"] = functools.partial(start_worker, workers.get("worker_init_fn"))
        # Otherwise each epoch would take a draw from the default generator.
        options["generator"] = torch.Generator()
        self._workers = torch.utils.data.DataLoader(
            source, batch_size=None, sampler=self._tasks, collate_fn=unchanged, **options
        )

    def count_slots(self) -> int | None:
        """Returns how many slots an epoch has, if that is known."""
        count, limit = self._count or self.source.count_slots(), self.layout.limit
        return count if count is None or limit is None else min(count, limit)

    def fix_length(self, count: int | None, limit: int | None) -> None:
        """Sets the epoch's length for a trainer, which plans each epoch before it reads it."""
        self._count, self.layout = count, dataclasses.replace(self.layout, limit=limit)

    def describe(self) -> dict[str, Any]:
        """Returns the layout that a resume must agree on."""
        # A sampler's epochs may differ in length, so its first one counts.
        has_sampler = isinstance(self.source, Indexed) and self.source.has_sampler
        return {
            "slots": self.layout.slots,
            "batch_size": self.source.batch_size,
            "epoch_slots": self._first_count if has_sampler else self.count_slots(),
        }

    @property
    def has_bookmarks(self) -> bool:
        """Whether a position may be too little to find a step again."""
        source = self.source
        is_plain = isinstance(source, Indexed) and not source.has_sampler
        return not is_plain or bookmarks.is_stateful(source.dataset)

    def restore(self, bookmark: str | None) -> None:
        """Gives the dataset and the sampler their states back, before any hook looks at them."""
        if bookmark:
            self.source.restore(bookmarks.from_text(bookmark))

    def read(
        self,
        start: Position,
        scopes: Scopes,
        recorded: Schedule,
        bookmark: str | None,
        report: Callable[[Check], None],
    ) -> Iterator[Step]:
        """Yields what is left of the epoch. The steps that are `recorded` come with their contents.

        Every rank calls `report` if the data near the bookmark are not as they were.
        """
        epoch = Epoch(self.seed.value, start.epoch, recorded.counted_from(start.epoch_began_at))
        if not self._has_probed and (
            problem := self.source.why_order_may_change(epoch, self.layout)
        ):
            self.exactness.breach(problem, is_rank_zero=self.layout.member == 0)
        request = Request(
            epoch=epoch,
            layout=self.layout,
            start=start.step_in_epoch,
            probes=not self._has_probed,
            bookmark=bookmarks.from_text(bookmark) if bookmark else None,
            load=functools.partial(self._load, epoch),
            workers=self._workers.num_workers,
            ahead=self._workers.num_workers * (self._workers.prefetch_factor or 0),
            on_other_samples=lambda: report(_other_samples(start.step)),
        )
        position = start
        for taken in self.source.steps(request):
            yield self._step(position, taken, scopes)
            position = position.after_step()

    def why_split_by_rank(self) -> str | None:
        """Describes a sampler that gives each rank its own samples. Every rank calls it."""
        return self.source.why_split_by_rank(Epoch(self.seed.value, 0), self.layout)

    def check_ranks_agree(self) -> None:
        """Raises if the ranks' layouts differ, since with different numbers of steps they hang."""
        for member, theirs in enumerate(everyone := self.layout.gather(self.describe())):
            if theirs != everyone[0]:
                raise InvalidArgumentError(
                    f"loader {self.source.name!r} has {everyone[0]} on rank 0, and {theirs} on "
                    f"rank {member}; give every rank the whole dataset, since the loader splits it"
                )

    def _load(self, epoch: Epoch, tasks: Iterator[Any]) -> Iterator[Any]:
        self._tasks.listed = tasks
        seed = derive(epoch.seed, "workers", self.source.name, epoch.number).seed
        self._workers.generator.manual_seed(seed)
        for piece in self._workers:
            if piece.probe:
                self._check(*piece.probe)
            yield piece.loaded

    def _step(self, position: Position, taken: Taken, scopes: Scopes) -> Step:
        sizes, loaded, bookmark = taken
        layout, slots = self.layout, len(sizes)
        own, last = len(layout.share(slots)), len(loaded) - 1
        passes = [
            Pass(slot, *it, is_spare=number >= own, is_first=number == 0, is_last=number == last)
            for number, (slot, it) in enumerate(zip(layout.to_load(slots), loaded))
        ]
        return Step(
            number=position.step,
            epoch=position.epoch,
            slots=slots,
            batches={it.slot: it.batch for it in passes[:own]},
            passes=passes,
            loader=self.source.name,
            scopes=scopes,
            exactness=self.exactness,
            is_uneven=len(set(sizes)) > 1 and layout.members > 1 and layout.is_group,
            position=position,
            bookmark=lambda: bookmarks.to_text(bookmark()),
        )

    def _check(self, first: str | None, second: str | None) -> None:
        self._has_probed, name = True, self.source.name
        everyone = self.layout.gather((first, second))
        if any(first != second for first, second in everyone):
            problem = (
                f"loader {name!r} loaded one slot twice and got two results, so its dataset or "
                "collator has a generator that seedbank does not know, and a rerun will differ; "
                "give that generator, or the function that seeds it, to reseed="
            )
        elif len({first for first, _ in everyone}) == 1:
            return
        elif isinstance(self.source, Split):
            raise InvalidArgumentError(
                f"the ranks of loader {name!r} got different streams for one part; split must not "
                "depend on the rank, so build the dataset without any splitting by node"
            )
        elif isinstance(self.source, Whole):
            raise InvalidArgumentError(
                f"the ranks of loader {name!r} read different streams, of which each would keep "
                "only a part; let the dataset yield all of its samples on every rank, and "
                "have split= divide it"
            )
        else:
            problem = (
                f"the ranks of loader {name!r} loaded one slot and got different results, so the "
                "weights will depend on the number of ranks; build the same dataset on each, with "
                "the same seed"
            )
        self.exactness.breach(problem, is_rank_zero=self.layout.member == 0)


def _other_samples(step: int) -> Check:
    return differed(
        f"the data have other samples near step {step} than they had when the checkpoint was saved"
    )


class Tasks:
    """A sampler that is given a new list for each epoch, since persistent workers keep their own."""

    listed: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.listed


def unchanged(piece: Any) -> Any:
    """Stands for the collator of a loader whose tasks collate for themselves."""
    return piece


def start_worker(theirs: Callable[[int], None] | None, worker: int) -> None:
    """Shows users' code its own dataset in the worker's info. The worker goes on indexing ours."""
    info = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if theirs:
        theirs(worker)

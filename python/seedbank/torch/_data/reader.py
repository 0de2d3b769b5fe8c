"""Steps, put together from what torch's loader workers have loaded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._local.scope import Seed, derive
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.sources import Epoch, Loaded, Source, Streamed
from seedbank.torch._data.step import Pass, Position, Scopes, Step
from seedbank.torch._records.schedule import Schedule


class Reader:
    """Reads any epoch from any step on. It keeps no position."""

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
        self._has_probed = False
        self._tasks = _Tasks()
        options = {**workers, "in_order": True} if "in_order" in workers else dict(workers)
        if isinstance(source, Streamed):
            # With more, a stream splits itself among them, and its order depends on their number.
            options["num_workers"] = min(options.get("num_workers", 0), 1)
        options["worker_init_fn"] = functools.partial(_start_worker, workers.get("worker_init_fn"))
        # Otherwise each epoch would take a draw from the default generator.
        options["generator"] = torch.Generator()
        self._workers = torch.utils.data.DataLoader(
            source, batch_size=None, sampler=self._tasks, collate_fn=_unchanged, **options
        )

    def count_slots(self) -> int | None:
        """In an epoch, if that is known."""
        count, limit = self.source.count_slots(), self.layout.limit
        return count if count is None or limit is None else min(count, limit)

    def describe(self) -> dict[str, Any]:
        """What a resume must agree on."""
        slots, batch_size = self.layout.slots, self.source.batch_size
        return {"slots": slots, "batch_size": batch_size, "epoch_slots": self.count_slots()}

    def read(self, start: Position, scopes: Scopes, recorded: Schedule) -> Iterator[Step]:
        """What is left of the epoch. Those steps that are `recorded` come with their contents."""
        seed, name, position, loaded = self.seed.value, self.source.name, start, []
        epoch = Epoch(seed, start.epoch, recorded.counted_from(start.epoch_began_at))
        if not self._has_probed and (problem := self.source.why_order_may_change(epoch)):
            self.exactness.breach(problem, speaks=self.layout.member == 0)
        self._tasks.listed = self.source.tasks(
            epoch, self.layout, start.step_in_epoch, probes=not self._has_probed
        )
        self._workers.generator.manual_seed(derive(seed, "workers", name, start.epoch).seed)
        for piece in self._workers:
            if not piece.slots:
                return
            if piece.probe:
                self._check(*piece.probe)
            loaded += piece.batches
            if piece.ends_step:
                yield self._step(position, piece.slots, loaded, scopes)
                position, loaded = position.after_step(), []

    def check_ranks_agree(self) -> None:
        """On the layout, since ranks that take different numbers of steps would hang."""
        for member, theirs in enumerate(everyone := self._gather(self.describe())):
            if theirs != everyone[0]:
                raise InvalidArgumentError(
                    f"loader {self.source.name!r} has {everyone[0]} on rank 0, and {theirs} on "
                    f"rank {member}; give every rank the whole dataset, since the loader splits it"
                )

    def _step(self, position: Position, slots: int, loaded: list[Loaded], scopes: Scopes) -> Step:
        own, last = len(self.layout.share(slots)), len(loaded) - 1
        passes = [
            Pass(slot, *it, is_spare=number >= own, is_first=number == 0, is_last=number == last)
            for number, (slot, it) in enumerate(zip(self.layout.to_load(slots), loaded))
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
            position=position,
        )

    def _check(self, first: str | None, second: str | None) -> None:
        self._has_probed, name = True, self.source.name
        everyone = self._gather((first, second))
        if any(first != second for first, second in everyone):
            problem = (
                f"loader {name!r} loaded one slot twice and got two results, so its dataset or "
                "collator has a generator that seedbank does not know, and a rerun will differ; "
                "give that generator, or the function that seeds it, to reseed="
            )
        elif len({first for first, _ in everyone}) == 1:
            return
        elif isinstance(self.source, Streamed):
            raise InvalidArgumentError(
                f"the ranks of loader {name!r} read different streams, of which each would keep "
                "only a part; let the dataset yield all of its samples on every rank"
            )
        else:
            problem = (
                f"the ranks of loader {name!r} loaded one slot and got different results, so the "
                "weights will depend on the number of ranks; build the same dataset on each, with "
                "the same seed"
            )
        self.exactness.breach(problem, speaks=self.layout.member == 0)

    def _gather(self, value: Any) -> list[Any]:
        is_whole_group = world.membership() == (self.layout.member, self.layout.members)
        return world.gather(value) if is_whole_group else [value]


class _Tasks:
    """A sampler that is given a new list for each epoch, since persistent workers keep their own."""

    listed: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.listed


def _unchanged(piece: Any) -> Any:
    return piece


def _start_worker(theirs: Callable[[int], None] | None, worker: int) -> None:
    # Users' code looks for its own dataset here. The worker goes on indexing ours.
    info = torch.utils.data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if theirs:
        theirs(worker)
    if any(kind.__module__ == "datasets.iterable_dataset" for kind in type(info.dataset).__mro__):
        # Hugging Face's streams shuffle differently in a worker, even if it is the only one.
        torch.utils.data.get_worker_info = lambda: None

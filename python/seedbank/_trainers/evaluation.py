"""Dealing the batches that one rank would evaluate to however many ranks there are.

The stock trainers deal samples, and repeat some to fill the last batches. So their metrics, and the
best model and the schedule with them, depend on the number of ranks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from seedbank._base import world
from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._local.held import HeldGenerators
from seedbank._trainers import loaders
from seedbank.torch._data.reader import Tasks, start_worker, unchanged
from seedbank.torch._data.sampling import counts_of_ranks, is_distributed
from seedbank.torch._data.sources import Epoch, Source
from seedbank.torch._sum.ranks import Ranks

NAME = "eval"
_OPENING = 64
"""The ranks compare so many of a sampler's batches."""


class Round(NamedTuple):
    """Consecutive batches of one size, of which each rank evaluates one."""

    first: int
    """It is the number of rank 0's batch."""
    working: int
    """The ranks from this one on are spare, and repeat the last batch."""
    size: int
    batch: Any
    is_last: bool

    def number_for(self, member: int) -> int:
        return self.first + min(member, self.working - 1)


class EvaluationLoader:
    """Reads a plain `DataLoader` in rounds. Its draws follow from the step and the batch's number.

    A round's batches have one size, since the user's step may gather a value for each sample.
    """

    def __init__(self, loader: Any, membership: tuple[int, int], name: str = NAME) -> None:
        self._loader = loader
        self._member, self._members = membership
        self._source = _Batches(loader.dataset, None, loader.collate_fn, False, [], name)
        self._tasks = Tasks()
        options = loaders.worker_options(loader)
        options["worker_init_fn"] = functools.partial(start_worker, options["worker_init_fn"])
        self._workers = torch.utils.data.DataLoader(
            self._source,
            batch_size=None,
            sampler=self._tasks,
            collate_fn=unchanged,
            generator=torch.Generator(),
            **options,
        )

    def plan(self, seed: int, step: int, limit: int | None = None) -> list[Round]:
        """Lists the rounds of a dataset with indices, which stand in the place of each batch."""
        with self._source.scope("sampler", Epoch(seed, step), 0):
            batches = [*map(list, itertools.islice(self._loader.batch_sampler, limit))]
        return [*self._grouped(batches, len)]

    def load(self, seed: int, step: int, planned: list[Round]) -> Iterator[Round]:
        """Yields those rounds with their batches. Each rank loads only its own."""
        epoch = Epoch(seed, step)
        self._tasks.listed = ((epoch, it.number_for(self._member), it.batch) for it in planned)
        self._workers.generator.manual_seed(seed)
        for batch, round in zip(self._workers, planned):
            yield round._replace(batch=batch)

    def stream(
        self, seed: int, step: int, ranks: Ranks, size_of: Callable[[Any], int]
    ) -> Iterator[Round]:
        """Yields the rounds of a stream, which rank 0 reads for all."""
        own = self._read_stream(Epoch(seed, step)) if ranks.own == 0 else iter(())
        shared = (ranks.broadcast(next(own, None)) for _ in itertools.count())
        batches = itertools.takewhile(lambda it: it is not None, shared) if ranks.count > 1 else own
        return self._grouped(batches, size_of)

    def _read_stream(self, epoch: Epoch) -> Iterator[Any]:
        with self._source.scope("sampler", epoch, 0):
            batches = iter(self._loader)
        for number in itertools.count():
            with self._source.scope("data", epoch, number):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _grouped(self, batches: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[Round]:
        waiting: list[Any] = []
        first = 0
        for batch in itertools.chain(batches, [None]):
            is_over = batch is None
            if waiting and (
                is_over or len(waiting) == self._members or size_of(batch) != size_of(waiting[0])
            ):
                own = waiting[min(self._member, len(waiting) - 1)]
                yield Round(first, len(waiting), size_of(own), own, is_over)
                first, waiting = first + len(waiting), []
            waiting.append(batch)


@dataclasses.dataclass
class _Batches(Source):
    """Loads the batches that its tasks list. Unlike for training, the dataset is told of no epoch."""

    def __post_init__(self) -> None:
        self._held = HeldGenerators(self.dataset, self.collate)

    def __getitem__(self, task: tuple[Epoch, int, Sequence[Any]]) -> Any:
        epoch, number, indices = task
        return self.load_keyed(
            self._held, epoch, [number], lambda: self.collate(self.samples_at(indices))
        )


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def why_not_dealt(loader: Any) -> str | None:
    """Returns why a loader's batches cannot be dealt to the ranks, or None if they can.

    Every rank calls it.
    """
    if loaders.why_not_readable(loader) or (loader.batch_sampler is None and not is_stream(loader)):
        return "the data for evaluation do not come from a plain DataLoader that makes batches"
    if _is_split_by_rank(loader):
        return "the sampler for evaluation splits the samples among the ranks"
    return None


def _is_split_by_rank(loader: Any) -> bool:
    if is_distributed(loader.batch_sampler):
        return True
    if not counts_of_ranks(loader.batch_sampler):
        return False
    opening = [it.batch for it in EvaluationLoader(loader, (0, 1)).plan(0, 0, _OPENING)]
    return len(set(world.gather(fingerprint_of_object(opening)))) > 1

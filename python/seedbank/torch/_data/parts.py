"""Reading one stream, or one part of a split one, from any batch on."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from seedbank._local.held import EpochCounters, HeldGenerators
from seedbank.torch._data import hugging_face
from seedbank.torch._data.bookmarks import is_stateful, load_states, states_of
from seedbank.torch._data.sources import Epoch, Source
from seedbank.torch._records.checksum import Checksum


class Mark(NamedTuple):
    """A place from which a part can be read again, and what must come out there."""

    batch: int
    samples: int
    """The checksum of that batch."""
    generators: int
    awake: list[int]
    states: list[Any] | None
    """Of the dataset and of its iterator, just before that batch."""


class Batch(NamedTuple):
    number: int
    samples: list[Any]
    mark: Mark | None


class Part:
    def __init__(
        self, source: Source, dataset: Any, number: int | None, counters: list[EpochCounters]
    ) -> None:
        """A stream that is not split has no `number`."""
        self.dataset = dataset
        self._source = source
        self._number = number
        self._counters = counters
        self._held = HeldGenerators(dataset)
        self._is_hugging_face = hugging_face.is_stream(dataset)
        self._can_seek = not hugging_face.has_shuffle_buffer(dataset)
        self._first_state: Any = None
        if self._is_hugging_face:
            self._first_state = hugging_face.first_state(dataset)
        else:
            # Some have a state only once they are iterated.
            with contextlib.suppress(AttributeError):
                self._first_state = states_of([dataset])[0]
        self.has_other_samples = False
        """Whether the last `read` found other samples at its mark."""

    def read(self, epoch: Epoch, start: int, mark: Mark | None, every: int) -> Iterator[Batch]:
        """From batch `start` on. Each `every`th has a mark for a resume after it."""
        batches = self._from(epoch, start, mark, every)
        if not (self._is_hugging_face and self._can_seek and every == 1):
            return batches
        return self._with_later_marks(batches)

    def _with_later_marks(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Only the next batch shows that a shard has ended."""
        current = next(batches, None)
        while current:
            mark = (following := next(batches, None)) and following.mark
            if following and mark and mark.states:
                now = self.dataset.state_dict()
                state = hugging_face.past_finished_shards(
                    mark.states[0], now, len(following.samples)
                )
                current = current._replace(mark=mark._replace(states=[state, None]))
            yield current
            current = following

    def _from(self, epoch: Epoch, start: int, mark: Mark | None, every: int) -> Iterator[Batch]:
        mark = mark if mark and mark.batch <= start else None
        self.has_other_samples = bool(mark)
        self._held.awake |= set(mark.awake if mark else ())
        while True:
            awake = len(self._held.awake)
            for batch in self._sought(epoch, mark, every) or self._batches(epoch, None, every):
                if len(self._held.awake) > awake:
                    break
                if mark and batch.number == mark.batch:
                    self.has_other_samples = int(Checksum(batch.samples)) != mark.samples
                if batch.number >= start:
                    yield batch
                    start, mark = start + 1, None
            else:
                return

    def _sought(self, epoch: Epoch, mark: Mark | None, every: int) -> Iterator[Batch] | None:
        """A state is trusted only if it leads to the batch that followed it before."""
        if not (mark and mark.states and self._can_seek):
            return None
        # It may be the state of another dataset, which raises whatever that leads to.
        with contextlib.suppress(Exception):
            first = next(batches := self._batches(epoch, mark, every))
            if first.mark and first.mark[:3] == mark[:3]:
                return itertools.chain([first], batches)
        return None

    def _batches(self, epoch: Epoch, mark: Mark | None, every: int) -> Iterator[Batch]:
        source, first = self._source, mark.batch if mark else 0
        self._rewind(epoch)
        load_states([self.dataset], mark and mark.states)
        holders = [self.dataset, None]
        for number in itertools.count(first):
            is_marked = number % every == 0
            is_kept = (
                is_marked and number > first and self._can_seek and any(map(is_stateful, holders))
            )
            states = (
                states_of(holders) if is_kept else mark.states if mark and number == first else None
            )
            with self._keyed(epoch, number * (source.batch_size or 1)):
                if number == first:
                    iterator = iter(self.dataset)
                    holders[1] = None if iterator is self.dataset else iterator
                    load_states(holders[1:], mark and mark.states and mark.states[1:])
                    batches = source.in_batches(iterator)
                samples = next(batches, None)
                if samples is None and number == 0 and is_stateful(self.dataset):
                    # Its first state was that of an epoch which had ended.
                    samples = next(batches := source.in_batches(iter(self.dataset)), None)
            if samples is None:
                return
            yield Batch(number, samples, self._mark(number, samples, states) if is_marked else None)

    def _mark(self, number: int, samples: list[Any], states: list[Any] | None) -> Mark:
        generators = int(Checksum(self._held.describe())) if self._number is None else 0
        return Mark(number, int(Checksum(samples)), generators, sorted(self._held.awake), states)

    def _rewind(self, epoch: Epoch) -> None:
        """So that an epoch does not depend on what this process has read before."""
        if self._is_hugging_face:
            self.dataset.load_state_dict(self._first_state)
        else:
            load_states([self.dataset], [self._first_state])
        # The whole dataset's come last, since a part that is made late finds them moved on.
        for counters in reversed(self._counters):
            counters.set(epoch.number)
        # Before the dataset's own code, which may seed them too.
        if self._number is None:
            for local, state in self._held.states(self._source.deriving("stream", epoch, 0)):
                local.set(state)
        else:
            self._source.tell(self._source.dataset, epoch)
        self._source.tell(self.dataset, epoch)

    @contextlib.contextmanager
    def _keyed(self, epoch: Epoch, position: int) -> Iterator[None]:
        source, number = self._source, self._number
        with _as_without_workers(self._is_hugging_face or number is not None):
            if number is None:
                with self._held.watching(), source.scope("stream", epoch, position):
                    yield
            else:
                # The parts draw alike at their start, where each may shuffle one list of shards.
                place = (position, number) if position else (position,)
                with source.keyed(self._held, "stream", epoch, *place):
                    yield


@contextlib.contextmanager
def _as_without_workers(is_wanted: bool) -> Iterator[None]:
    """A stream that finds itself in a worker would split itself again, or shuffle differently."""
    module = torch.utils.data._utils.worker
    info = module._worker_info
    module._worker_info = None if is_wanted else info
    try:
        yield
    finally:
        module._worker_info = info

"""Reading one stream, or one shard of a split one, from any batch on."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from seedbank._local.held import EpochCounters, HeldGenerators
from seedbank.torch._data import hugging_face
from seedbank.torch._data.bookmarks import first_state_of, is_stateful, load_states, states_of
from seedbank.torch._data.sources import Epoch, Source
from seedbank.torch._records.checksum import Checksum

_CHEAP_SECONDS = 0.002
_PAUSE = 20
"""After a state that was slow to copy, a shard goes this many times as long without a mark."""


@dataclasses.dataclass(frozen=True)
class Mark:
    """Holds a place from which a shard can be read again, and what must come out there.

    It is no tuple, since a loader that pins memory would rebuild the states in it with other types.
    """

    batch: int
    samples: int
    """The checksum of that batch."""
    generators: int
    awake: list[int]
    opening: tuple[int, str | None]
    """Holds the checksum of the epoch's first batch as read, and its fingerprint as collated."""
    states: list[Any] | None = dataclasses.field(kw_only=True)
    """Holds the states of the dataset and of its iterator, just before that batch."""

    @property
    def place(self) -> tuple[Any, ...]:
        """All but the states."""
        return self.batch, self.samples, self.generators, self.awake, self.opening


class Batch(NamedTuple):
    """Holds a batch's samples before they are collated, and its mark if it has one."""

    number: int
    samples: list[Any]
    mark: Mark | None


class Shard:
    """Reads one slot's share of a split stream, or all of an unsplit stream, in one epoch."""

    def __init__(
        self,
        source: Source,
        epoch: Epoch,
        dataset: Any,
        number: int | None,
        counters: list[EpochCounters],
        collated: Callable[[Batch], str | None],
    ) -> None:
        """A stream that is not split has no `number`. `collated` gives a batch's fingerprint."""
        self.has_other_samples = False
        """Whether the last `read` found other samples at its mark."""
        self._source = source
        self._epoch = epoch
        self._dataset = dataset
        self._number = number
        self._counters = counters
        self._collated = collated
        self._held = HeldGenerators(dataset)
        self._is_hugging_face = hugging_face.is_stream(dataset)
        self._can_seek = not hugging_face.has_shuffle_buffer(dataset)
        self._top = (hugging_face.first_state if self._is_hugging_face else first_state_of)(dataset)
        self._unread: Any = None
        self._restarts = False
        self._opening: tuple[int, str | None] = 0, None

    def go_on_from(self, top: Any, unread: Any, *, is_first: bool) -> None:
        """Makes reads start from `top`, the dataset's state as the earlier epochs have left it.

        `unread` is its state before any epoch was read.
        """
        self._top, self._unread = None, unread
        if not is_first:
            # One that starts again by itself would take that state for a place to skip to.
            _, second, third = (next(self._from(0, None, 1), None) for _ in range(3))
            self._restarts = bool(second and third and second.mark == third.mark)
        self._top = top

    def read(self, start: int, mark: Mark | None, every: int) -> Iterator[Batch]:
        """Yields the batches from `start` on. Each `every`th may have a mark for a later resume."""
        batches = self._from(start, mark, every)
        if not (self._is_hugging_face and self._can_seek and every == 1):
            return batches
        return self._with_later_marks(batches)

    def _with_later_marks(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Gives each batch the next one's mark, since only that shows that a file has ended."""
        current = next(batches, None)
        while current:
            mark = (following := next(batches, None)) and following.mark
            if following and mark and mark.states:
                now, count = self._dataset.state_dict(), len(following.samples)
                state = hugging_face.past_finished_shards(mark.states[0], now, count)
                current = current._replace(mark=dataclasses.replace(mark, states=[state, None]))
            yield current
            current = following

    def _from(self, start: int, mark: Mark | None, every: int) -> Iterator[Batch]:
        mark = mark if mark and mark.batch <= start else None
        self.has_other_samples = bool(mark)
        self._held.awake |= set(mark.awake if mark else ())
        while True:
            awake = len(self._held.awake)
            for batch in self._sought(mark, every) or self._batches(None, every):
                if len(self._held.awake) > awake:
                    break
                if mark and batch.number == mark.batch:
                    self.has_other_samples = self._differs(batch, mark)
                if batch.number >= start:
                    yield batch
                    start, mark = start + 1, None
            else:
                return

    def _differs(self, batch: Batch, mark: Mark) -> bool:
        """Returns whether the batch has other samples than it had when the mark was made.

        Samples may hold a time or a path that the collator drops. If the epoch's first batch
        differs as read, only its collated form is compared.
        """
        if self._opening[0] != mark.opening[0]:
            return self._opening[1] != mark.opening[1]
        return int(Checksum(batch.samples)) != mark.samples

    def _sought(self, mark: Mark | None, every: int) -> Iterator[Batch] | None:
        """Returns the batches from the mark on, or None if the mark's states cannot be used.

        A state is trusted only if it leads to the batch that followed it before.
        """
        if not (mark and mark.states and self._can_seek):
            return None
        self._opening = mark.opening
        # It may be the state of another dataset, which raises whatever that leads to.
        with contextlib.suppress(Exception):
            first = next(batches := self._batches(mark, every))
            if first.mark and first.mark.place[:3] == mark.place[:3]:
                # Its `__iter__` may count a whole epoch from wherever it starts.
                count = self._source.slots_for(self._dataset)
                return itertools.chain(
                    [first], itertools.islice(batches, count and max(count - mark.batch - 1, 0))
                )
        return None

    def _batches(self, mark: Mark | None, every: int) -> Iterator[Batch]:
        first, states = (mark.batch, mark.states) if mark else (0, None)
        self._rewind(self._top)
        load_states([self._dataset], states)
        with self._keyed(first):
            iterator, batches, samples = self._open(states)
        if samples is None and not mark and is_stateful(self._dataset):
            iterator, batches, samples = self._open_after_end()
        if samples and not mark:
            self._opening = int(Checksum(samples)), self._collated(Batch(0, samples, None))
        holders = self._dataset, None if iterator is self._dataset else iterator
        has_state, is_marked, pause_until = (
            self._can_seek and any(map(is_stateful, holders)),
            True,
            0.0,
        )
        for number in itertools.count(first):
            if samples is None:
                return
            yield Batch(number, samples, self._mark(number, samples, states) if is_marked else None)
            is_marked = (number + 1) % every == 0 and (began := time.thread_time()) >= pause_until
            if is_marked and has_state:
                states = states_of(holders)
                if (cost := time.thread_time() - began) > _CHEAP_SECONDS:
                    pause_until = began + _PAUSE * cost
            with self._keyed(number + 1):
                samples = next(batches, None)

    def _open(self, states: list[Any] | None) -> tuple[Any, Iterator[list[Any]], list[Any] | None]:
        iterator = iter(self._dataset)
        if states and iterator is not self._dataset:
            load_states([iterator], states[1:])
        return iterator, (batches := self._source.in_batches(iterator)), next(batches, None)

    def _open_after_end(self) -> tuple[Any, Iterator[list[Any]], list[Any] | None]:
        """Opens a dataset whose state is that of an epoch which had ended.

        Some datasets then start again by themselves, and others need their first state back.
        """
        for state in None, self._unread:
            self._rewind(state)
            with self._keyed(0):
                opened = self._open(None)
            if opened[-1]:
                break
        return opened

    def _mark(self, number: int, samples: list[Any], states: list[Any] | None) -> Mark:
        generators = int(Checksum(self._held.describe())) if self._number is None else 0
        awake = sorted(self._held.awake)
        return Mark(number, int(Checksum(samples)), generators, awake, self._opening, states=states)

    def _rewind(self, state: Any) -> None:
        """Resets the dataset, so that a read does not depend on what this process read before."""
        source, epoch = self._source, self._epoch
        if self._is_hugging_face:
            self._dataset.load_state_dict(self._top)
        elif state is not None:
            load_states([self._dataset], [state])
            if self._restarts:
                self._rewind(None)
                with self._keyed(0):
                    self._open(None)
        # The whole dataset's come last, since a shard that is made late finds them moved on.
        for counters in reversed(self._counters):
            counters.set(epoch.number)
        # Before the dataset's own code, which may seed them too.
        if self._number is None:
            for local, start in self._held.states(source.deriving("stream", epoch, 0)):
                local.set(start)
        else:
            source.tell(source.dataset, epoch)
        source.tell(self._dataset, epoch)
        self._held.look_again()

    @contextlib.contextmanager
    def _keyed(self, batch: int) -> Iterator[None]:
        source, epoch, number = self._source, self._epoch, self._number
        position = batch * (source.batch_size or 1)
        with _as_without_workers(self._is_hugging_face or number is not None):
            if number is None:
                with self._held.watching(), source.scope("stream", epoch, position):
                    yield
            else:
                # The shards draw alike at their start, where each may shuffle one list of files.
                place = (position, number) if position else (position,)
                with source.keyed(self._held, "stream", epoch, *place):
                    yield


@contextlib.contextmanager
def _as_without_workers(is_wanted: bool) -> Iterator[None]:
    """Hides the worker from a stream, which would split itself again or shuffle differently."""
    module = torch.utils.data._utils.worker
    info = module._worker_info
    module._worker_info = None if is_wanted else info
    try:
        yield
    finally:
        module._worker_info = info

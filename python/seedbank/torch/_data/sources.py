"""Which samples a slot holds, and loading them.

A source lists tasks in the training process, and is the dataset that loader workers index with
them. A task says all that the draws depend on, so no worker has to be told of an epoch.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GeneratorType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch

from seedbank import _native
from seedbank._base import checked
from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._base.order import Order
from seedbank._local import libraries
from seedbank._local.dataset import unkeyed
from seedbank._local.scope import Scope
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule

T = TypeVar("T")

_SAMPLER_CHUNK = 1024
"""A sampler gets a new scope after this many items, so it is part of what the draws follow from."""


class Epoch(NamedTuple):
    seed: int
    number: int
    recorded: Schedule
    """By the steps' places in the epoch."""


class Loaded(NamedTuple):
    batch: Any
    contents: Contents | None


class Piece(NamedTuple):
    """What a task loads. Together, a step's pieces have the batches of `Layout.to_load`."""

    slots: int
    """In the whole step, or 0 past the end of the epoch."""
    batches: list[Loaded]
    ends_step: bool
    probe: list[str | None]
    """Fingerprints of two loads of one slot, which is the same one on every rank."""


@dataclasses.dataclass
class Source:
    dataset: Any
    batch_size: int | None
    """None if a batch sampler decides."""
    collate: Callable[[Any], Any]
    drop_last: bool
    reseed: list[Any]
    name: str
    _told: int | None = dataclasses.field(default=None, init=False)

    def count_slots(self) -> int | None:
        """In an epoch, if that is known."""
        return self._slots_for(self.dataset)

    def tasks(self, epoch: Epoch, layout: Layout, start: int, probes: bool) -> Iterator[Any]:
        """Those of this rank, from step `start` of the epoch."""
        raise NotImplementedError

    def why_order_may_change(self, epoch: Epoch) -> str | None:
        return None

    def __getitem__(self, task: Any) -> Piece:
        raise NotImplementedError

    def _slots_for(self, samples: Any) -> int | None:
        try:
            whole, rest = divmod(len(samples), self.batch_size or 1)
        except (TypeError, NotImplementedError):
            return None
        return whole + (rest > 0 and not self.drop_last)

    def _in_batches(self, samples: Iterator[T]) -> Iterator[list[T]]:
        while batch := list(itertools.islice(samples, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def _collated(self, epoch: Epoch, step: int, indices: Sequence[Any], samples: Any) -> Loaded:
        if step in epoch.recorded:
            return Loaded(*Contents.collating(self.collate, indices, samples))
        return Loaded(self.collate(samples), None)

    def _tell_dataset(self, epoch: Epoch) -> None:
        if self._told != epoch.number and hasattr(self.dataset, "set_epoch"):
            with self._scope("epoch", epoch, 0):
                self.dataset.set_epoch(epoch.number)
        self._told = epoch.number

    def _scope(self, part: str, epoch: Epoch, position: int, more: Sequence[Any] = ()) -> Scope:
        private = [libraries.reseedable(it) for it in (*self.reseed, *more)]
        path = f"{self.name}/{part}", epoch.number, position
        return Scope(SimpleNamespace(value=epoch.seed), path, start_cuda=False, private=private)


class _IndexedTask(NamedTuple):
    epoch: Epoch
    step: int
    slots: int
    batch: tuple[int, Sequence[Any]] | None
    """The position of its first sample in the epoch, and the indices."""
    ends_step: bool
    is_wanted: bool = True
    is_probe: bool = False


@dataclasses.dataclass
class Indexed(Source):
    shuffles: bool
    sampler: Iterable[Any] | None
    """It lists batches if there is no `batch_size`."""

    def count_slots(self) -> int | None:
        return self._slots_for(self.dataset if self.sampler is None else self.sampler)

    def tasks(self, epoch: Epoch, layout: Layout, start: int, probes: bool) -> Iterator[Any]:
        first = start * layout.slots
        left = None if layout.limit is None else max(layout.limit - first, 0)
        batches = itertools.islice(self._batches(epoch, first), left)
        steps = iter(lambda: list(itertools.islice(batches, layout.slots)), [])
        for number, step in enumerate(steps, start):
            task = functools.partial(_IndexedTask, epoch, number, len(step))
            wanted = layout.to_load(len(step))
            if probes and wanted[:1] != [0]:
                yield task(step[0], False, is_wanted=False, is_probe=True)
                probes = False
            for count, slot in enumerate(wanted, start=1):
                yield task(step[slot], count == len(wanted), True, probes)
                probes = False
            if not wanted:
                yield task(None, True)

    def __getitem__(self, task: _IndexedTask) -> Piece:
        if task.batch is None:
            return Piece(task.slots, [], task.ends_step, [])
        self._tell_dataset(task.epoch)
        loaded, probe = self._load(task.epoch, task.step, *task.batch), []
        if task.is_probe:
            probe.append(fingerprint_of_object(loaded.batch))
            loaded = self._load(task.epoch, task.step, *task.batch)
            probe.append(fingerprint_of_object(loaded.batch))
        return Piece(task.slots, [loaded] * task.is_wanted, task.ends_step, probe)

    def _load(self, epoch: Epoch, step: int, position: int, indices: Sequence[Any]) -> Loaded:
        with self._scope("data", epoch, position):
            read_all = getattr(self.dataset, "__getitems__", None)
            samples = read_all(list(indices)) if read_all else [self.dataset[it] for it in indices]
            return self._collated(epoch, step, indices, samples)

    def _batches(self, epoch: Epoch, first: int) -> Iterator[tuple[int, Sequence[Any]]]:
        if self.sampler is None:
            size, length = self.batch_size or 1, len(self.dataset)
            path = self.name, epoch.number
            order = Order(epoch.seed, length, path) if self.shuffles else range(length)
            for position in range(first * size, (self.count_slots() or 0) * size, size):
                yield position, order[position : position + size]
            return
        position, listed = 0, self._sample(epoch)
        for slot, batch in enumerate(self._in_batches(listed) if self.batch_size else listed):
            if slot >= first:
                yield position, batch
            position += len(batch)

    def _sample(self, epoch: Epoch) -> Iterator[Any]:
        samplers = _nested_samplers(self.sampler)
        # A sampler's own generator runs on from epoch to epoch, which a resume could not repeat.
        held = (getattr(it, "generator", None) for it in samplers)
        own = [it for it in held if isinstance(it, torch.Generator)]
        for chunk in itertools.count():
            with self._scope("sampler", epoch, chunk, own):
                if chunk == 0:
                    for sampler in samplers:
                        if hasattr(sampler, "set_epoch"):
                            sampler.set_epoch(epoch.number)
                    items = iter(samplers[0])
                listed = list(itertools.islice(items, _SAMPLER_CHUNK))
            yield from listed
            if len(listed) < _SAMPLER_CHUNK:
                return

    def why_order_may_change(self, epoch: Epoch) -> str | None:
        starts = (list(itertools.islice(self._sample(epoch), _SAMPLER_CHUNK)) for _ in range(2))
        if self.sampler is None or len(set(map(fingerprint_of_object, starts))) == 1:
            return None
        return (
            f"the sampler of loader {self.name!r} gave two orders for one epoch, so a resume "
            "cannot repeat it; give its private generator to reseed=, or give it a set_epoch"
        )


@dataclasses.dataclass
class Streamed(Source):
    """Every rank reads all of the stream, in one process, and collates its own slots."""

    _steps: Iterator[Piece] = dataclasses.field(default_factory=lambda: iter(()), init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_steps": iter(())}

    def tasks(self, epoch: Epoch, layout: Layout, start: int, probes: bool) -> Iterator[Any]:
        return itertools.chain([(epoch, layout, start, probes)], itertools.repeat(None))

    def __getitem__(self, task: tuple[Epoch, Layout, int, bool] | None) -> Piece:
        if task:
            self._steps = self._read_steps(*task)
        return next(self._steps, Piece(0, [], True, []))

    def _read_steps(
        self, epoch: Epoch, layout: Layout, start: int, probes: bool
    ) -> Iterator[Piece]:
        self._tell_dataset(epoch)
        probe = self._probe(epoch, list(itertools.islice(self._read(epoch), 1))) if probes else []
        batches = itertools.islice(self._read(epoch), layout.limit)
        for number in itertools.count():
            step = list(itertools.islice(batches, layout.slots))
            if probe and number == 0:
                probe += self._probe(epoch, step)
            if not step:
                return
            if number >= start:
                own = [self._collate(epoch, number, *step[it]) for it in layout.to_load(len(step))]
                yield Piece(len(step), own, True, probe)
                probe = []

    def _read(self, epoch: Epoch) -> Iterator[tuple[int, list[Any]]]:
        for position in itertools.count(0, self.batch_size or 1):
            with self._scope("stream", epoch, position):
                if position == 0:
                    batches = self._in_batches(iter(self.dataset))
                batch = next(batches, None)
            if batch is None:
                return
            yield position, batch

    def _collate(self, epoch: Epoch, step: int, position: int, samples: list[Any]) -> Loaded:
        # A collator may change its samples, and a probed or repeated slot is collated again.
        samples = [dict(it) if type(it) is dict else it for it in samples]
        with self._scope("data", epoch, position):
            return self._collated(epoch, step, range(position, position + len(samples)), samples)

    def _probe(self, epoch: Epoch, step: list[tuple[int, list[Any]]]) -> list[str | None]:
        return [fingerprint_of_object(self._collate(epoch, 0, *step[0]).batch if step else None)]


def source_for(
    dataset: Any,
    batch_size: int,
    *,
    shuffle: bool | None,
    sampler: Iterable[Any] | None,
    batch_sampler: Iterable[Sequence[Any]] | None,
    collate_fn: Callable[[Any], Any] | None,
    drop_last: bool,
    reseed: Any,
    name: str,
) -> Source:
    """Takes the arguments of `Streams.loader`."""
    _native.Path([f"{name}/sampler"])
    reseed = libraries.to_reseed(reseed)
    # Its keys by index would give a sample that comes twice the same draws.
    dataset, its_own = unkeyed(dataset)
    reseed += its_own
    size = checked.integer("batch size", batch_size, least=1, bits=63)
    rest = collate_fn or torch.utils.data.default_collate, drop_last, reseed
    orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
    if isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__"):
        if orders:
            raise InvalidArgumentError("an iterable dataset takes no shuffle and no sampler")
        _require_repeatable("dataset", dataset)
        return Streamed(dataset, size, *rest, name)
    if orders > 1 or (batch_sampler is not None and (size != 1 or drop_last)):
        raise InvalidArgumentError(
            "give only one of shuffle, sampler and batch_sampler, and with the last, no batch_size "
            "and no drop_last"
        )
    chosen = sampler if batch_sampler is None else batch_sampler
    _require_repeatable("sampler", chosen)
    if is_split_by_rank(chosen):
        raise InvalidArgumentError(
            f"this {type(chosen).__name__} splits the samples among the ranks, which the loader "
            "does itself; leave it out, or make it with num_replicas=1 and rank=0"
        )
    size_if_known = size if batch_sampler is None else None
    return Indexed(dataset, size_if_known, *rest, name, shuffle is not False, chosen)


def is_split_by_rank(sampler: Any) -> bool:
    names = "num_replicas", "world_size", "dp_size", "num_processes"
    counts = (getattr(it, name, 1) for it in _nested_samplers(sampler) for name in names)
    return any(isinstance(count, int) and count > 1 for count in counts)


def _require_repeatable(what: str, iterable: Any) -> None:
    if isinstance(iterable, GeneratorType):
        raise InvalidArgumentError(
            f"the {what} is a generator, which can be read only once; give an object whose "
            "__iter__ starts again"
        )


def _nested_samplers(sampler: Any) -> list[Any]:
    """A batch sampler holds another."""
    inner = getattr(sampler, "sampler", None)
    return [sampler] if inner is None else [sampler, *_nested_samplers(inner)]

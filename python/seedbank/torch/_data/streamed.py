"""An iterable dataset, which every rank reads whole or each slot reads a shard of."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GeneratorType
from typing import Any, NamedTuple

from seedbank._base.fingerprint import fingerprint_of_object
from seedbank._local.held import EpochCounters, HeldGenerators
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data import hugging_face
from seedbank.torch._data.bookmarks import first_state_of, load_states, merged
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.shards import Batch, Mark, Shard
from seedbank.torch._data.sources import Epoch, Loaded, Piece, Request, Source, Taken

Splitter = Callable[[Any, int, int], Any]
"""Takes the dataset, a shard's number and the number of shards, and returns that shard."""


@dataclasses.dataclass
class Streamed(Source):
    """Loads an iterable dataset.

    A worker keeps its place in the stream. So its first task says what to read, and later tasks
    only ask for the next piece.
    """

    def __post_init__(self) -> None:
        self._counters = EpochCounters(self.dataset)
        self._held = HeldGenerators(self.collate)
        self._unread = self._state()
        self._pieces: Iterator[Piece] = iter(())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pieces": iter(())}

    def __getitem__(self, task: tuple[Any, ...] | None) -> Piece:
        if task:
            self._pieces = self._read(*task)
        return next(self._pieces, Piece(None))

    def restore(self, bookmark: dict[str, Any]) -> None:
        load_states([self.dataset], [(bookmark.get("states") or {}).get("now")])

    def _read(self, *task: Any) -> Iterator[Piece]:
        raise NotImplementedError

    def _state(self) -> Any:
        """Returns the dataset's state, or None for a Hugging Face stream.

        Such a stream's state holds nothing but a place, and it starts again by itself.
        """
        return None if hugging_face.is_stream(self.dataset) else first_state_of(self.dataset)

    def _bookmark(
        self, epoch: Epoch, kind: str, marks: Mapping[int, Mark], top: Any, **place: Any
    ) -> dict[str, Any]:
        places = {shard: it.place for shard, it in marks.items()}
        states = {
            "top": top,
            "now": self._state(),
            **{str(n): it.states for n, it in marks.items()},
        }
        return {"epoch": epoch.number, "kind": kind, "marks": places, "states": states} | place

    def _shard(self, epoch: Epoch, dataset: Any, number: int | None) -> Shard:
        def collated(batch: Batch) -> str | None:
            loaded = self._collate(epoch, False, number, copy.deepcopy(batch))
            return fingerprint_of_object(loaded.batch)

        own = [] if dataset is self.dataset else [EpochCounters(dataset)]
        return Shard(self, epoch, dataset, number, [self._counters, *own], collated)

    def _seed_shuffles(self, epoch: Epoch) -> None:
        hugging_face.seed_shuffles(self.dataset, self.deriving("stream", epoch._replace(number=0)))

    def _collate(self, epoch: Epoch, is_recorded: bool, shard: int | None, batch: Batch) -> Loaded:
        first = batch.number * (self.batch_size or 1)
        positions = range(first, first + len(batch.samples))
        indices = positions if shard is None else [(shard, it) for it in positions]

        def collate() -> Loaded:
            # A collator may change its samples, and a repeated slot is collated again.
            samples = [dict(it) if type(it) is dict else it for it in batch.samples]
            return self.collated(is_recorded, indices, samples)

        return self.load_keyed(
            self._held, epoch, [first] if shard is None else [first, shard], collate
        )


@dataclasses.dataclass(frozen=True)
class _Progress:
    """Says how far a worker has read. Like a `Mark`, it is no tuple, so that pinning passes it by."""

    sizes: list[int]
    mark: Mark | None
    has_other_samples: bool
    end: Any
    """The dataset's state, if the epoch has just ended."""


@dataclasses.dataclass
class Whole(Streamed):
    """Every rank reads all of the stream, in one process, and collates its own slots."""

    def most_workers(self, layout: Layout) -> int:
        """Allows only one worker.

        With more, a stream splits itself among them, and its order depends on their number.
        """
        return 1

    def steps(self, request: Request) -> Iterator[Taken]:
        epoch, layout = request.epoch, request.layout
        self._seed_shuffles(epoch)
        bookmark, marks = _marks_in(request, "whole")
        top = (bookmark.get("states") or {}).get("top") or self._state()
        task = epoch, layout, request.start, marks.get(0), top, request.probes
        is_checked = not marks
        for piece in request.load(itertools.chain([task], itertools.repeat(None))):
            loaded, progress = piece
            sizes, mark, end = progress.sizes, progress.mark, progress.end
            if not is_checked and any(layout.gather(progress.has_other_samples)):
                request.on_other_samples()
            if end is not None and request.workers:
                # The next epoch goes on from there, as it does without workers.
                load_states([self.dataset], [merged(top, self._state(), end)])
            if not sizes:
                return
            is_checked, marks = True, {0: mark} if mark else marks
            yield Taken(
                sizes, loaded, functools.partial(self._bookmark, epoch, "whole", marks, top, step=0)
            )

    def _read(self, *task: Any) -> Iterator[Piece]:
        epoch, layout, start, mark, top, probes = task
        shard, first = self._shard(epoch, self.dataset, None), start * layout.slots
        if top is not None:
            shard.go_on_from(top, self._unread, is_first=epoch.number == 0)
        probe = [_opening_of(shard) for _ in range(2 * probes)]
        left = None if layout.limit is None else max(layout.limit - first, 0)
        batches, has_ended = itertools.islice(shard.read(first, mark, layout.slots), left), False
        for number in itertools.count(start):
            step = list(itertools.islice(batches, layout.slots))
            own = [step[it] for it in layout.to_load(len(step))] if step else []
            loaded = [self._collate(epoch, number in epoch.recorded, None, it) for it in own]
            is_last = len(step) < layout.slots or (number + 1) * layout.slots == layout.limit
            end = self._state() if is_last and not has_ended else None
            mark = step[0].mark if step else None
            sizes = [len(it.samples) for it in step]
            yield Piece((loaded, _Progress(sizes, mark, shard.has_other_samples, end)), probe)
            probe, has_ended = [], has_ended or is_last


class _Read(NamedTuple):
    """Holds a batch of one shard. Batches are trained in order of number, and then of shard."""

    number: int
    shard: int
    size: int
    mark: Mark | None
    loaded: Loaded | None


@dataclasses.dataclass
class Split(Streamed):
    """Gives each slot a shard. Once one has ended the others take its turns, so steps stay full."""

    split: Splitter

    def count_slots(self) -> None:
        return None

    def most_workers(self, layout: Layout) -> int:
        return max(len(_own_shards(layout)), 1)

    def steps(self, request: Request) -> Iterator[Taken]:
        epoch, layout = request.epoch, request.layout
        self._seed_shuffles(epoch)
        kind = f"{layout.slots} parts"
        found, marks = _marks_in(request, kind)
        first, counts = found.get("step", 0), found.get("counts", {})
        rounds = self._rounds(request, marks, counts)
        waiting: collections.deque[_Read] = collections.deque()
        for number in itertools.count(first):
            size = layout.slots if layout.limit is None else layout.limit - number * layout.slots
            size = min(size, layout.slots)
            while len(waiting) < size and (read := next(rounds, None)):
                is_as_dealt = not waiting and len(read) == size == layout.slots >= layout.members
                is_as_dealt &= read[0].number == read[-1].number
                waiting += read if is_as_dealt else _shared(layout, read)
            if not (step := [waiting.popleft() for _ in range(min(size, len(waiting)))]):
                return
            marks = marks | {it.shard: it.mark for it in step if it.mark}
            counts = counts | {it.shard: it.number + 1 for it in step}
            if number >= request.start:
                place = {"step": number + 1, "counts": counts}
                bookmark = functools.partial(self._bookmark, epoch, kind, marks, None, **place)
                yield Taken([it.size for it in step], _own_of(layout, step), bookmark)

    def _rounds(
        self, request: Request, marks: Mapping[int, Mark], counts: Mapping[int, int]
    ) -> Iterator[list[_Read]]:
        """Yields a batch of each shard that has not ended. Only this rank's come with samples."""
        layout, workers = request.layout, max(request.workers, 1)
        starts = [(it, counts.get(it, 0), marks.get(it)) for it in _own_shards(layout)]
        first = [
            (request.epoch, layout, starts[it::workers], request.probes and it == 0)
            for it in range(workers)
        ]
        pieces = request.load(itertools.chain(first, itertools.repeat(None)))
        for is_first in itertools.chain([True], itertools.repeat(False)):
            found = list(itertools.islice(pieces, workers))
            own = {it.shard: it for read, _ in found for it in read}
            told = [it._replace(loaded=None) for it in own.values()], any(it for _, it in found)
            everyone = layout.gather(told)
            if is_first and any(has_other_samples for _, has_other_samples in everyone):
                request.on_other_samples()
            read = [own.get(it.shard, it) for theirs, _ in everyone for it in theirs]
            yield sorted(read, key=lambda it: it[:2])

    def _read(self, *task: Any) -> Iterator[Piece]:
        epoch, layout, starts, probes = task
        shards = {number: self._split(epoch, number, layout) for number, *_ in starts}
        probe = []
        if probes:
            # Every rank reads the first shard's first batch, and one of them does so twice.
            probe = [_opening_of(shard := shards.get(0) or self._split(epoch, 0, layout))]
            probe += [_opening_of(shard)] if layout.member == 0 else probe
        reading = {it: shards[it].read(start, mark, 1) for it, start, mark in starts}
        # Which step a batch will be in is not known yet.
        is_recorded = bool(epoch.recorded.every or epoch.recorded.traced)
        collate = functools.partial(self._collate, epoch, is_recorded)
        while True:
            found = ((number, next(it, None)) for number, it in reading.items())
            read = [
                _Read(it.number, number, len(it.samples), it.mark, collate(number, it))
                for number, it in found
                if it
            ]
            yield Piece((read, any(it.has_other_samples for it in shards.values())), probe)
            probe = []

    def _split(self, epoch: Epoch, number: int, layout: Layout) -> Shard:
        with self.scope("split", epoch._replace(number=0)):
            dataset = self.split(self.dataset, number, layout.slots)
        is_own = dataset is not self.dataset or layout.slots == 1
        if not (is_own and isinstance(dataset, Iterable)) or isinstance(dataset, GeneratorType):
            raise InvalidArgumentError(
                "split must return a new object for each part, whose __iter__ starts again, "
                f"and not {dataset!r:.80}"
            )
        return self._shard(epoch, dataset, number)


def _opening_of(shard: Shard) -> str | None:
    batch = next(shard.read(0, None, 2), None)
    return batch.mark.opening[1] if batch and batch.mark else ""


def _own_shards(layout: Layout) -> range:
    """Returns the shards to read. Members that cannot tell each other of an end must read all."""
    return layout.share(layout.slots) if layout.is_group else range(layout.slots)


def _shared(layout: Layout, read: list[_Read]) -> list[_Read]:
    """Fills in the samples of all ranks, for batches that may be trained on another rank."""
    own = {it.shard: it for it in read if it.loaded}
    everyone = {shard: it for theirs in layout.gather(own) for shard, it in theirs.items()}
    return [everyone[it.shard] for it in read]


def _own_of(layout: Layout, step: list[_Read]) -> list[Loaded]:
    own = [it.loaded for it in map(step.__getitem__, layout.share(len(step))) if it.loaded]
    if len(own) < len(layout.to_load(len(step))):
        own.append(copy.deepcopy(next(it.loaded for it in step if it.loaded)))
    return own


def _marks_in(request: Request, kind: str) -> tuple[dict[str, Any], dict[int, Mark]]:
    """Returns the bookmark and its marks. Both are empty if it does not fit this request."""
    found = request.bookmark or {}
    is_of_epoch = (found.get("epoch"), found.get("kind")) == (request.epoch.number, kind)
    if not is_of_epoch or found["step"] > request.start:
        return {}, {}
    states, marks = found["states"] or {}, found["marks"].items()
    return found, {shard: Mark(*it, states=states.get(str(shard))) for shard, it in marks}

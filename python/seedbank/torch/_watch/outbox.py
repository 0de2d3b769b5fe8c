"""Records that wait for a device's numbers, so that no step has to."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NamedTuple

from seedbank._native import StepRecord
from seedbank.torch._records.tally import Tally
from seedbank.torch._watch.writer import HistoryWriter

Entry = Callable[[StepRecord], None]
"""It adds something to a step's record, and may read the numbers of the step's tally."""


class _Sealed(NamedTuple):
    writer: HistoryWriter
    step: int
    entries: list[Entry]
    tally: Tally


class Outbox:
    """Collects a step's entries, and gives them to the writer once their numbers have arrived."""

    def __init__(self) -> None:
        self.tally = Tally(sees_whole=True)
        self._entries: list[Entry] = []
        self._sealed: collections.deque[_Sealed] = collections.deque()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def seal(self, writer: HistoryWriter, step: int | None) -> None:
        """Assigns what has been added to a step. Every rank calls it if the model is sharded."""
        tally, self.tally = self.tally, Tally(sees_whole=True)
        entries, self._entries = self._entries, []
        tally.send_for()
        if entries and step is not None:
            self._sealed.append(_Sealed(writer, step, entries, tally))

    def post(self, writer: HistoryWriter, step: int, entry: Entry) -> None:
        """Queues an entry that needs no numbers, after those that are sealed."""
        self._sealed.append(_Sealed(writer, step, [entry], Tally()))

    def deliver(self, *, waits: bool) -> None:
        """Hands on the records in order. Unless it `waits`, it stops at one that lacks numbers."""
        while self._sealed and (waits or self._sealed[0].tally.has_arrived()):
            writer, step, entries, _ = self._sealed.popleft()
            part = writer.part(step)
            for add_to in entries:
                add_to(part)
            writer.add(step, part)

"""Records that wait for a device's numbers, so that no step has to."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NamedTuple

from seedbank._native import StepRecord
from seedbank.torch._records.tally import Tally
from seedbank.torch._watch.attempt import Attempt

Entry = Callable[[StepRecord], None]
"""It adds something to a step's record, and may read the numbers of the step's tally."""


class _Sealed(NamedTuple):
    attempt: Attempt
    step: int
    entries: list[Entry]
    tally: Tally


class Outbox:
    def __init__(self) -> None:
        self.tally = Tally(sees_whole=True)
        self._entries: list[Entry] = []
        self._sealed: collections.deque[_Sealed] = collections.deque()

    def add(self, entry: Entry) -> None:
        self._entries.append(entry)

    def seal(self, attempt: Attempt, step: int | None) -> None:
        """What has been added belongs to that step. Every rank calls it if the model is sharded."""
        tally, self.tally = self.tally, Tally(sees_whole=True)
        entries, self._entries = self._entries, []
        tally.send_for()
        if entries and step is not None:
            self._sealed.append(_Sealed(attempt, step, entries, tally))

    def post(self, attempt: Attempt, step: int, entry: Entry) -> None:
        """For an entry that needs no numbers, and goes after what is sealed."""
        self._sealed.append(_Sealed(attempt, step, [entry], Tally()))

    def deliver(self, *, waits: bool) -> None:
        """In order. Unless it `waits`, it stops at the first record whose numbers have not come."""
        while self._sealed and (waits or self._sealed[0].tally.has_arrived()):
            attempt, step, entries, _ = self._sealed.popleft()
            part = attempt.part(step)
            for add_to in entries:
                add_to(part)
            attempt.add(step, part)

"""A job's history on the server, which may be slow or away without holding up the job."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from seedbank import _native
from seedbank._client.connection import Connection
from seedbank.errors import SeedbankError

T = TypeVar("T")

_PATIENCE = 5.0
"""A question waits this many seconds for its answer."""
_PAUSE = 10 * _PATIENCE
"""After a miss no question is asked for this long, so a lost server costs a tenth of the time."""
_MOMENT = 0.5
_BRANCH_PATIENCE = 30.0
"""A server that has just answered needs time to copy a long history."""


class Difference(NamedTuple):
    """What differs first between a step and its record."""

    cause: str
    """It is one of the causes of `seedbank diff`."""
    place: str
    loss_error: float | None
    """A slot's two losses are at most this share of the step's largest loss apart."""


@dataclasses.dataclass(frozen=True)
class Repeated:
    """How a step, or the whole state before it, compares with its earlier record."""

    settings: dict[str, str] | None
    """The record was made under these. They are None if there is nothing to compare with."""
    difference: Difference | None
    is_covered: bool
    """Whether the record has all that the step has."""


class History:
    """Asks the server about the run's current history. A question without an answer gives None."""

    def __init__(self, connection: Connection) -> None:
        self.id = secrets.randbits(64)
        """It is a stand-in until the server has said which history is current."""
        self._connection = connection
        self._settings: dict[int, dict[str, str]] = {}
        self._to_open: tuple[int, int | None] | None = None
        self._paused_until = 0.0

    @property
    def incarnation(self) -> int:
        return self._connection.server.incarnation

    def record(self, part: bytes) -> None:
        self._connection.record_step(part)

    def count_steps(self) -> int | None:
        """Returns the number of the step after the last one that has a record."""
        if not (found := self._ask(lambda server: server.history(_PATIENCE))):
            return None
        self.id, steps, self._settings = found
        return steps

    def compare(self, step: int, parts: list[bytes], is_whole: bool) -> Repeated | None:
        """Compares all the ranks' parts of a step with its record."""
        found = self._ask(lambda server: server.compare_repeated(step, parts, is_whole, _PATIENCE))
        if not found:
            return None
        attempt, difference, loss_error, is_covered = found
        settings = None if attempt is None else self._settings.get(attempt, {})
        return Repeated(settings, difference and Difference(*difference, loss_error), is_covered)

    def open(self, id: int, branch_at: int | None = None) -> None:
        """Makes a history current, now or before the next question that the server answers.

        If it is new, it gets what the current one has before the step `branch_at`.
        """
        self.id, self._to_open = id, (id, branch_at)
        self._ask(lambda _: True)

    def moved_generators(self) -> list[str]:
        """Names those that have handed out offsets under no key, which cannot be asked for again."""
        found = self._ask(lambda server: server.list_generators()) or []
        return [it["name"] or it["device"] for it in found if it["offset"] and not it["key_count"]]

    def answers_at_once(self) -> bool:
        with contextlib.suppress(SeedbankError):
            return self._connection.server.history(_MOMENT) is not None
        return False

    def pause(self) -> None:
        """Asks nothing for a while, since the server has just failed to answer."""
        self._paused_until = time.monotonic() + _PAUSE

    def end_pause(self) -> None:
        self._paused_until = 0.0

    def wait_briefly(self) -> None:
        """Waits a moment for the records so far to be durable."""
        self._connection.flush_briefly()

    def _ask(self, call: Callable[[_native.Run], T | None]) -> T | None:
        if time.monotonic() < self._paused_until:
            return None
        with contextlib.suppress(SeedbankError):
            server = self._connection.server
            if self._to_open and server.open_history(*self._to_open, _BRANCH_PATIENCE):
                self._to_open = None
            if not self._to_open and (answer := call(server)) is not None:
                return answer
        self.pause()
        return None

"""A job's history on the server, which is never waited for longer than a moment."""

from __future__ import annotations

import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from typing import TypeVar

from seedbank import _native
from seedbank._client.connection import Connection
from seedbank.errors import SeedbankError

T = TypeVar("T")

_PATIENCE = 5.0
"""For an answer. After one miss the server counts as away, and is not asked again."""
_MOMENT = 0.5
_BRANCH_PATIENCE = 30.0
"""A server that has just answered needs time to copy a long history."""


@dataclasses.dataclass(frozen=True)
class Repeated:
    """How a step compares with its earlier record."""

    settings: dict[str, str] | None
    """Under which that was made, if there is one."""
    difference: str | None
    is_covered: bool
    """Whether the record has all that the step has."""


class History:
    def __init__(self, connection: Connection) -> None:
        self.id = secrets.randbits(64)
        """A stand-in, until the server has said which history is current."""
        self._connection = connection
        self._settings: dict[int, dict[str, str]] = {}
        self._is_away = False

    @property
    def incarnation(self) -> int:
        return self._connection.server.incarnation

    def record(self, part: bytes) -> None:
        self._connection.record_step(part)

    def count_steps(self) -> int:
        """Up to the last that has a record."""
        if not (found := self._ask(lambda server: server.history(_PATIENCE))):
            return 0
        self.id, steps, self._settings = found
        return steps

    def compare(self, step: int, parts: list[bytes], is_whole: bool) -> Repeated | None:
        """Nothing, if the server is away."""
        if not (
            found := self._ask(
                lambda server: server.compare_repeated(step, parts, is_whole, _PATIENCE)
            )
        ):
            return None
        attempt, difference, is_covered = found
        settings = None if attempt is None else self._settings.get(attempt, {})
        return Repeated(settings, difference, is_covered)

    def take_up(self) -> None:
        self._ask(lambda server: server.open_history(self.id, None, _PATIENCE) or None)

    def moved_generators(self) -> list[str]:
        """Those that have handed out offsets under no key, which a resume cannot ask for again."""
        found = self._ask(lambda server: server.list_generators()) or []
        return [it["name"] or it["device"] for it in found if it["offset"] and not it["key_count"]]

    def answers_at_once(self) -> bool:
        with contextlib.suppress(SeedbankError):
            return self._connection.server.history(_MOMENT) is not None
        return False

    def give_up(self) -> None:
        self._is_away = True

    def branch(self, step: int) -> int:
        """Returns the id of a new history, which has what this one has before `step`."""
        id = secrets.randbits(64)
        self._ask(lambda server: server.open_history(id, step, _BRANCH_PATIENCE) or None)
        return id

    def wait_briefly(self) -> None:
        """Until the records so far are durable."""
        self._connection.flush_briefly()

    def _ask(self, call: Callable[[_native.Run], T | None]) -> T | None:
        try:
            answer = None if self._is_away else call(self._connection.server)
        except SeedbankError:
            answer = None
        self._is_away = answer is None
        return answer

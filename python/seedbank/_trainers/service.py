"""A trainer's use of the server, which may cost it records but never a step or a saved model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from seedbank import _native
from seedbank._base import launcher, world
from seedbank._base.warning import warn
from seedbank._client.connection import Connection
from seedbank._client.credentials import Credentials
from seedbank._client.embedded import Embedded
from seedbank._client.seat import Seat
from seedbank._run import Run
from seedbank.errors import AlreadyExistsError, CheckpointError, SeedbankError, UnavailableError

T = TypeVar("T")

_TIMEOUT = 30.0
"""The ranks make each call together, so this is no wait for a straggler."""
_KEEP = 3


class Service:
    """Every rank calls each method but `record`. Without a server, `run` is None."""

    def __init__(self, folder: str, seed: int, membership: tuple[int, int], is_fresh: bool) -> None:
        self.run: Run | None = None
        self._seat: Seat | None = None
        self._membership = membership
        self._embedded: Embedded | None = None
        self._has_warned = False
        _, failure = self._try(lambda: self._join(folder, seed, is_fresh))
        if failure := next(filter(None, world.gather(failure)), None):
            self.close(is_orderly=False)
            self._warn(f"training goes on without a seedbank server: {failure}")

    def check(self) -> None:
        """A refusal is reported by the next checkpoint."""

    def record(
        self, path: _native.Path, source: str, fingerprint: str, made_at_ns: int, detail: str
    ) -> None:
        if self._seat:
            self._seat.connection.record(path, source, fingerprint, made_at_ns, detail)

    def checkpoint(self, label: str) -> dict[str, Any] | None:
        if not (seat := self._seat):
            return None
        world.gather(None)
        checkpoint, failure = self._try(
            lambda: seat.checkpoints.take(
                label, _KEEP, (), _TIMEOUT, reuses_label=True, on_away=_give_up
            )
        )
        if failure:
            self._warn(f"checkpoint {label!r} is saved without the server's part: {failure}")
        return checkpoint

    def restore(self, checkpoint: dict[str, Any] | None) -> None:
        if not (seat := self._seat):
            return
        if checkpoint is None:
            if seat.states.registered():
                self._warn("the checkpoint was saved without the server's part")
            return
        world.gather(None)
        try:
            seat.checkpoints.restore(checkpoint, "keep_shared", _TIMEOUT, on_away=_give_up)
        except CheckpointError:
            raise
        except SeedbankError as cause:
            self._warn(f"the server's part of the checkpoint is not restored: {cause}")

    def close(self, *, is_orderly: bool) -> None:
        seat, self._seat, self.run = self._seat, None, None
        if seat:
            seat.connection.close(quietly=self._has_warned or self._membership[0] > 0)
        if self._embedded:
            self._embedded.close(waits=is_orderly)

    def _join(self, folder: str, seed: int, is_fresh: bool) -> None:
        if endpoint := os.environ.get("SEEDBANK_ENDPOINT"):
            name, credentials = _name_for(folder), Credentials.of(None, None, None, None)
        elif "://" in folder:
            raise UnavailableError(f"{folder} is not on a disk; name one in SEEDBANK_ENDPOINT")
        else:
            self._embedded = Embedded(folder, *self._membership)
            name, endpoint = "default", self._embedded.endpoint
            credentials = self._embedded.credentials
        name = os.environ.get("SEEDBANK_RUN") or name
        connection = Connection(endpoint, name, _TIMEOUT, credentials)
        connection.server.connect()
        seat = Seat(connection, self._membership, launcher.node())
        try:
            seat.join(seed, is_fresh, _TIMEOUT)
        except AlreadyExistsError:
            # The job resumes where one with another seed has been.
            seat.join(seed, True, _TIMEOUT)
        self._seat, self.run = seat, Run(seat, audit=True)

    def _try(self, call: Callable[[], T]) -> tuple[T | None, str | None]:
        try:
            return call(), None
        except SeedbankError as cause:
            return None, str(cause)

    def _warn(self, problem: str) -> None:
        if self._membership[0] == 0 and not self._has_warned:
            warn(
                f"{problem}. The samples, the draws of the slots and the gradient sum do not depend "
                "on it, but hosted and registered generators and the records for `seedbank diff` do"
            )
        self._has_warned = True


def _name_for(folder: str) -> str:
    """On a shared server, jobs whose folders merely end alike must not meet."""
    path = world.broadcast(folder if "://" in folder else os.path.abspath(folder))
    return f"{Path(path).name[:50]}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def _give_up(cause: str) -> None:
    raise UnavailableError(cause)

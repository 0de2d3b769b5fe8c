"""A trainer's use of the server, which may cost it records but never a step or a saved model."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from seedbank._base import launcher, world
from seedbank._base.exactness import Exactness
from seedbank._base.warning import warn
from seedbank._client.connection import Connection, NoConnection
from seedbank._client.credentials import Credentials
from seedbank._client.embedded import Embedded, disown
from seedbank._client.history import History
from seedbank._client.seat import Seat
from seedbank._run import Run
from seedbank._trainers import registered
from seedbank._trainers.dry_run import DryRun
from seedbank._trainers.resume import Resume
from seedbank.errors import AlreadyExistsError, CheckpointError, SeedbankError, UnavailableError

T = TypeVar("T")

_TIMEOUT = 30.0
"""The ranks make each call together, so this is no wait for a straggler."""
_KEEP = 3


class Service:
    """Every rank calls each method. Without a server, its run has only what needs none."""

    def __init__(
        self,
        folder: str,
        seed: int,
        membership: tuple[int, int],
        is_fresh: bool,
        exactness: Exactness,
    ) -> None:
        self._membership = membership
        self._embedded: Embedded | None = None
        self._has_warned = self._has_missed = False
        name = os.environ.get("SEEDBANK_RUN")
        # A dry run's own server is for the script's calls. Its trainer's records go to its folder.
        if endpoint := None if DryRun.current() else os.environ.get("SEEDBANK_ENDPOINT"):
            name = name or _name_for(folder)
        name = name or "default"
        seat, failure = self._try(lambda: self._join(folder, endpoint, name, seed, is_fresh))
        failure = next(filter(None, world.gather(failure)), None)
        if membership[0] == 0 and (failure or endpoint) and "://" not in folder:
            disown(folder, None if failure else name)
        self.is_there = not failure
        if failure or not seat:
            self._part(seat, is_orderly=False)
            self._warn(f"training goes on without a seedbank server: {failure}")
            seat = Seat(NoConnection(name, str(failure)), membership, launcher.node())
            seat.root_seed.value = seed
        self.seat: Seat = seat
        self.run = Run(seat, True, exactness)
        self.history = History(seat.connection)

    def checkpoint(self, label: str) -> dict[str, Any] | None:
        is_away = self._has_missed and not (self._membership[0] or self.history.answers_at_once())
        if any(world.gather(is_away)):
            return None
        checkpoint, failure = self._try(
            lambda: self.seat.checkpoints.take(
                label, _KEEP, (), _TIMEOUT, reuses_label=True, on_away=_give_up
            )
        )
        self._has_missed = bool(failure)
        if failure:
            self._warn(f"checkpoint {label!r} is saved without the server's part: {failure}")
        return checkpoint

    def restore(self, resume: Resume) -> None:
        """Takes up the checkpoint's history, with the generators as they were."""
        if not (saved := resume.saved):
            return
        if saved.history:
            self.history.id = int(saved.history, 16)
        if self.is_there and not (saved.checkpoint and self._restore(saved.checkpoint, resume)):
            is_first = self._membership[0] == 0
            if saved.history and is_first:
                self.history.open(self.history.id)
            if moved := world.broadcast(self.history.moved_generators() if is_first else None):
                resume.refute(
                    f"the hosted generators {moved} cannot be put back to where they were, since "
                    "the checkpoint lacks the server's part; resume from one that has it"
                )
        if problem := registered.restore(saved, self.seat.states, self._membership):
            resume.refute(problem)

    def close(self, *, is_orderly: bool) -> None:
        self._part(self.seat, is_orderly=is_orderly)

    def _restore(self, checkpoint: dict[str, Any], resume: Resume) -> bool:
        world.gather(None)
        try:
            # What has changed since counts only if the steps then differ. A trainer keeps its
            # branch and its seed in its own part of the checkpoint.
            self.seat.checkpoints.restore(
                checkpoint, "keep_shared", _TIMEOUT, on_away=_give_up, warns=False, may_branch=False
            )
        except CheckpointError as cause:
            resume.refute(str(cause))
        except SeedbankError as cause:
            self._warn(f"the server's part of the checkpoint is not restored: {cause}")
            self.seat.connection.loss = "the server was away when the job resumed"
            self.history.pause()
        else:
            return all(world.gather(True))
        return all(world.gather(False))

    def _join(
        self, folder: str, endpoint: str | None, name: str, seed: int, is_fresh: bool
    ) -> Seat:
        if endpoint:
            connection = Connection(
                endpoint, name, _TIMEOUT, Credentials.of(None, None, None, None)
            )
        elif "://" in folder:
            raise UnavailableError(f"{folder} is not on a disk; name one in SEEDBANK_ENDPOINT")
        else:
            self._embedded = Embedded(folder, *self._membership)
            connection = self._embedded.connect(name, _TIMEOUT)
        connection.server.connect()
        seat = Seat(connection, self._membership, launcher.node())
        try:
            seat.join(seed, is_fresh, _TIMEOUT)
        except AlreadyExistsError:
            # The job resumes where one with another seed has been.
            seat.join(seed, True, _TIMEOUT)
        return seat

    def _part(self, seat: Seat | None, *, is_orderly: bool) -> None:
        if seat:
            seat.connection.close(
                quietly=self._has_warned or self._membership[0] > 0 or not self.is_there
            )
        if self._embedded:
            self._embedded.close(waits=is_orderly)

    def _try(self, call: Callable[[], T]) -> tuple[T | None, str | None]:
        try:
            return call(), None
        except SeedbankError as cause:
            return None, str(cause)

    def _warn(self, problem: str) -> None:
        if self._membership[0] == 0 and not self._has_warned:
            warn(
                f"{problem}. The samples, the draws and the gradient sum do not depend on it, but "
                "hosted generators do, and so do the records that verify a resume"
            )
        self._has_warned = True


def _name_for(folder: str) -> str:
    """On a shared server, jobs whose folders merely end alike must not meet."""
    path = world.broadcast(folder if "://" in folder else os.path.abspath(folder))
    return f"{Path(path).name[:50]}-{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


def _give_up(cause: str) -> None:
    raise UnavailableError(cause)

"""One process's way to a run on a server."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
from collections.abc import Callable
from typing import Any

from seedbank import _native
from seedbank._base.warning import warn
from seedbank._client.credentials import Credentials
from seedbank._local.scope import Ends
from seedbank.errors import CheckpointError, SeedbankError, UnavailableError

PARTING_SECONDS = 5.0
"""How long audit records or a lease may hold up an exit, and the records a restore."""
_BRIEF_SECONDS = 1.0


class Connection:
    """Reaches one run. It connects anew after a fork, and in a process that it is pickled to."""

    def __init__(
        self,
        endpoint: str,
        name: str,
        timeout: float,
        credentials: Credentials,
        incarnation: int = 0,
        *,
        loss: str | None = None,
        on_recovery: Callable[[], None] = lambda: None,
    ) -> None:
        self.endpoint = endpoint
        self.name = name
        self.loss = loss
        """It says why the hosted generators cannot be trusted until a restore or a fresh start."""
        self._on_recovery = on_recovery
        self._server = _native.Run(endpoint, name, timeout, credentials, incarnation)
        self._timeout = timeout
        self._credentials = credentials
        self._at_exit: dict[int, multiprocessing.util.Finalize[None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.endpoint, self.name, self._timeout, self._credentials
        return Connection, (*settings, self._server.incarnation), {"loss": self.loss}

    @property
    def server(self) -> _native.Run:
        return self._server

    @property
    def generators(self) -> _native.Run:
        """It is the server, for a call that hands out a hosted generator's state."""
        if self.loss:
            raise CheckpointError(
                f"{self.loss}, so its generators might hand out the same numbers again; first "
                "restore a checkpoint that has the server's part, or start afresh"
            )
        return self.server

    def recover(self) -> None:
        if self.loss:
            self.loss = None
            self._on_recovery()

    def check(self) -> None:
        self._server.check()

    def record(
        self, path: _native.Path, source: str, fingerprint: str, made_at_ns: int, detail: str
    ) -> None:
        self._recording().record(path, source, fingerprint, made_at_ns, detail)

    def record_scope(self, path: _native.Path, ends: Ends, made_at_ns: int) -> None:
        self._recording().record_scope(path, ends, made_at_ns)

    def record_step(self, part: bytes) -> None:
        self._recording().record_step(part)

    def flush(self) -> None:
        if not self.server.flush(self._timeout):
            raise UnavailableError(
                f"the server at {self.endpoint} did not take the audit records in {self._timeout} s"
            )

    def flush_what_can_be(self, timeout: float = PARTING_SECONDS) -> None:
        # The call that follows reports a server that is gone, or that has moved on, itself.
        with contextlib.suppress(SeedbankError):
            self.server.flush(min(timeout, PARTING_SECONDS))

    def flush_briefly(self) -> None:
        self.flush_what_can_be(_BRIEF_SECONDS)

    def close(self, *, quietly: bool = False) -> None:
        if at_exit := self._at_exit.pop(os.getpid(), None):
            at_exit.cancel()
        _part(self._server, self.endpoint, quietly)

    def _recording(self) -> _native.Run:
        if (pid := os.getpid()) not in self._at_exit:
            # Unlike atexit, this also runs when a child of multiprocessing ends.
            self._at_exit[pid] = multiprocessing.util.Finalize(
                None, _part, (self._server, self.endpoint), exitpriority=0
            )
        return self._server


class NoConnection(Connection):
    """Stands in where a trainer cannot reach its server, and drops the records."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__("", name, 0, Credentials(None, None, None, None, reads_environment=False))
        self._cause = cause

    def __reduce__(self) -> tuple[Any, ...]:
        return NoConnection, (self.name, self._cause)

    @property
    def server(self) -> _native.Run:
        raise UnavailableError(f"the job has no seedbank server: {self._cause}")

    def record(self, *_: Any, **__: Any) -> None:
        pass

    record_scope = record_step = record


def _part(server: _native.Run, endpoint: str, quietly: bool = False) -> None:
    try:
        if not server.flush(PARTING_SECONDS):
            raise UnavailableError(f"the server at {endpoint} did not answer")
        server.close()
    except SeedbankError as cause:
        if not quietly:
            warn(f"the last audit records were lost: {cause}")

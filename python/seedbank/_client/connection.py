"""One process's way to a run on a server."""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
from typing import Any

from seedbank import _native
from seedbank._base.warning import warn
from seedbank._client.credentials import Credentials
from seedbank.errors import SeedbankError, UnavailableError

_PARTING_SECONDS = 5.0
"""How long audit records may hold up an exit or a restore."""


class Connection:
    """It connects anew after a fork, and in a process that it is pickled to."""

    def __init__(
        self,
        endpoint: str,
        name: str,
        timeout: float,
        credentials: Credentials,
        incarnation: int = 0,
    ) -> None:
        self.endpoint = endpoint
        self.name = name
        self.server = _native.Run(endpoint, name, timeout, credentials, incarnation)
        self._timeout = timeout
        self._credentials = credentials
        self._at_exit: dict[int, multiprocessing.util.Finalize[None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.endpoint, self.name, self._timeout, self._credentials
        return Connection, (*settings, self.server.incarnation)

    def check(self) -> None:
        self.server.check()

    def record(
        self, path: _native.Path, source: str, fingerprint: str, made_at_ns: int, detail: str
    ) -> None:
        if (pid := os.getpid()) not in self._at_exit:
            # Unlike atexit, this also runs when a child of multiprocessing ends.
            self._at_exit[pid] = multiprocessing.util.Finalize(
                None, _part, (self.server,), exitpriority=0
            )
        self.server.record(path, source, fingerprint, made_at_ns, detail)

    def flush(self) -> None:
        if not self.server.flush(self._timeout):
            raise UnavailableError(
                f"the server did not take the audit records in {self._timeout} s"
            )

    def flush_what_can_be(self, timeout: float = _PARTING_SECONDS) -> None:
        # The call that follows reports a server that is gone, or that has moved on, itself.
        with contextlib.suppress(SeedbankError):
            self.server.flush(min(timeout, _PARTING_SECONDS))

    def close(self, *, quietly: bool = False) -> None:
        if at_exit := self._at_exit.pop(os.getpid(), None):
            at_exit.cancel()
        _part(self.server, quietly)


def _part(server: _native.Run, quietly: bool = False) -> None:
    try:
        if not server.flush(_PARTING_SECONDS):
            raise UnavailableError("the server did not answer")
        server.close()
    except SeedbankError as cause:
        if not quietly:
            warn(f"the last audit records were lost: {cause}")

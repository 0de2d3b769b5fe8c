"""One job to a folder."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from seedbank._base.log import tell
from seedbank.errors import UnavailableError

_FILE = "_seedbank.lock"
_PATIENCE = 3.0
"""A job that was just killed on this host has let go after so many seconds."""
_PATIENCE_ACROSS_HOSTS = 100.0
"""An NFS server keeps a dead host's locks for its lease time, which is 90 seconds by default."""

_handles: dict[tuple[int, int], int] = {}
"""It has this process's open lock files, by device and inode."""
_users: collections.Counter[tuple[int, int]] = collections.Counter()


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a folder, and raises `UnavailableError` if one is in it.

    It does nothing in a folder that cannot be written or locked.
    """
    try:
        key = _lock(folder)
    except UnavailableError:
        raise
    except OSError:
        key = None
    try:
        yield
    finally:
        if key in _handles:
            _users[key] -= 1
            if not _users[key]:
                os.close(_handles.pop(key))


def _lock(folder: Path) -> tuple[int, int]:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        handle = os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        stack.callback(os.close, handle)
        status = os.fstat(handle)
        if (key := (status.st_dev, status.st_ino)) not in _handles:
            _wait_for(handle, folder)
            _handles[key] = handle
            stack.pop_all()
            # The disk may be full.
            with contextlib.suppress(OSError):
                holder = f"{_boot_id()} process {os.getpid()} on {socket.gethostname()}"
                os.pwrite(handle, holder.encode().ljust(512), 0)
    _users[key] += 1
    return key


def _wait_for(handle: int, folder: Path) -> None:
    began, has_told = time.monotonic(), False
    while True:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        boot, _, holder = os.pread(handle, 512, 0).decode(errors="replace").strip().partition(" ")
        holder, waited = holder or "another process", time.monotonic() - began
        if waited > (_PATIENCE if boot == _boot_id() else _PATIENCE_ACROSS_HOSTS):
            raise UnavailableError(
                f"{folder} is in use by another job, which is {holder}; give each job a folder of "
                "its own, or end that one first"
            )
        if waited > _PATIENCE and not has_told:
            has_told = True
            tell(
                f"{folder} is locked by {holder}. If that host has died, its lock ends within "
                f"{_PATIENCE_ACROSS_HOSTS:.0f} seconds, so this job waits"
            )
        time.sleep(0.1)


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _let_go() -> None:
    """A loader's worker must not keep the lock of a job that has died."""
    while _handles:
        os.close(_handles.popitem()[1])
    _users.clear()


os.register_at_fork(after_in_child=_let_go)

"""A server that member 0 hosts for the length of the job, and how the others find it."""

from __future__ import annotations

import collections
import contextlib
import multiprocessing.util
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

from seedbank import _native
from seedbank._base.claim import claimed
from seedbank._base.meeting import Gather, gather_among
from seedbank._client import damage
from seedbank._client.connection import Connection
from seedbank._client.credentials import Credentials, StrPath
from seedbank._client.job_keys import ON_ONE_HOST, JobKeys
from seedbank._client.server_process import ServerProcess
from seedbank.errors import InvalidArgumentError, UnavailableError

FOLDER = "_seedbank"
"""Hugging Face's `push_to_hub` leaves out names that start with an underscore."""

_LINGER_SECONDS = 10.0
_CONNECT_SECONDS = 3.0

_servers: dict[tuple[int, Path], ServerProcess] = {}
_users: collections.Counter[ServerProcess] = collections.Counter()


class Embedded:
    """One member's share in the server. Every member makes one, at the same point of the job.

    Each of the others holds a plain connection to member 0, which finds the address that works and
    later tells member 0 that it has left.
    """

    def __init__(self, data_dir: StrPath, member: int, members: int) -> None:
        if not (gather := gather_among(member, members)):
            raise InvalidArgumentError(
                f"with data_dir=, the {members} members find the server through torch.distributed "
                "or Paddle's launcher, so they must be its ranks; call init_process_group before "
                "join, or start `seedbank serve` and name it in SEEDBANK_ENDPOINT"
            )
        self.loss: str | None = None
        """What has become of the store, if it was damaged and nothing has been restored since."""
        self._folder = Path(data_dir).resolve() / FOLDER
        self._others = members - 1
        self._server: ServerProcess | None = None
        self._socket: socket.socket | None = None
        self._claim = contextlib.ExitStack()
        # After the audit's last records, which are sent at priority 0.
        self._at_exit = multiprocessing.util.Finalize(None, self._end, exitpriority=-1)
        try:
            self._meet(self._folder, member, gather)
        except BaseException:
            self.close(waits=False)
            raise

    def close(self, *, waits: bool) -> None:
        """Member 0 stops the server, and first `waits` a while for the others to leave."""
        self._at_exit.cancel()
        own, server, self._socket, self._server = self._socket, self._server, None, None
        if own:
            with own:
                if server and waits:
                    _wait_for_hang_ups(own, self._others)
        if server:
            _users[server] -= 1
            if not _users[server]:
                del _users[server]
                server.stop()
        self._claim.close()

    def connect(self, name: str, timeout: float) -> Connection:
        hosts = self._server is not None
        return Connection(
            self.endpoint,
            name,
            timeout,
            self.credentials,
            loss=self.loss,
            on_recovery=lambda: damage.note_recovery(self._folder) if hosts else None,
        )

    def _end(self) -> None:
        # After an uncaught exception, the others are waiting for this process to die.
        self.close(waits=not hasattr(sys, "last_value"))

    def _meet(self, folder: Path, member: int, gather: Gather) -> None:
        is_one_host = not self._others or len(set(gather(_network_identity()))) == 1
        offer: dict[str, Any] = {}
        if member == 0:
            try:
                offer = self._host(folder, is_one_host) | {"loss": damage.loss_in(folder)}
                _native.remove_note(folder.parent)
            except (OSError, UnavailableError) as cause:
                disown(folder.parent)
                offer = {"failure": f"member 0 cannot host a server in {folder}: {cause}"}
        offer = gather(offer)[0]
        if "failure" in offer:
            raise UnavailableError(offer["failure"])
        self.loss = offer["loss"]
        host = "127.0.0.1" if member == 0 else self._reach(offer["hosts"], offer["member_port"])
        hosts = gather(host)
        if host is None or None in hosts:
            raise UnavailableError(
                f"member {hosts.index(None)} cannot reach member 0 at any of {offer['hosts']}; let "
                "the hosts reach each other's ports, or name a server in SEEDBANK_ENDPOINT"
            )
        self.endpoint = f"[{host}]:{offer['port']}" if ":" in host else f"{host}:{offer['port']}"
        self.credentials: Credentials = offer["credentials"]

    def _host(self, folder: Path, is_one_host: bool) -> dict[str, Any]:
        self._claim.enter_context(claimed(folder.parent))
        has_ipv6 = not is_one_host and socket.has_dualstack_ipv6()
        listen = "127.0.0.1" if is_one_host else "[::]" if has_ipv6 else "0.0.0.0"
        server = _servers.get(key := (os.getpid(), folder))
        if not (server and server.is_serving()):
            keys = None if is_one_host else JobKeys()
            server = _servers[key] = ServerProcess(folder, listen, keys)
        self._server = server
        _users[server] += 1
        credentials = server.keys.credentials if server.keys else ON_ONE_HOST
        offer = {"port": server.port, "credentials": credentials, "hosts": [listen]}
        if not is_one_host:
            offer["hosts"] = _addresses()
        if self._others:
            self._socket = socket.create_server(
                (listen.strip("[]"), 0),
                family=socket.AF_INET6 if has_ipv6 else socket.AF_INET,
                backlog=self._others,
                dualstack_ipv6=has_ipv6,
            )
            offer["member_port"] = self._socket.getsockname()[1]
        return offer

    def _reach(self, hosts: list[str], port: int) -> str | None:
        for host in hosts:
            with contextlib.suppress(OSError):
                self._socket = socket.create_connection((host, port), _CONNECT_SECONDS)
                return str(self._socket.getpeername()[0])
        return None


def disown(data_dir: StrPath, run: str | None = None) -> None:
    """Keeps an earlier job's records in the folder from passing for this job's, which are in `run`."""
    if Path(data_dir, FOLDER).is_dir():
        with contextlib.suppress(OSError):
            _native.leave_note(data_dir, run=run)


def _network_identity() -> str:
    """Returns a text that is equal for processes that share a loopback interface."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")


def _addresses() -> list[str]:
    """The one that the launcher gave the others is the likeliest to work."""
    given = os.environ.get("MASTER_ADDR"), os.environ.get("PADDLE_MASTER", "").rpartition(":")[0]
    return [*filter(None, given), *_native.own_addresses()]


def _wait_for_hang_ups(listener: socket.socket, count: int) -> None:
    deadline = time.monotonic() + _LINGER_SECONDS
    with contextlib.suppress(OSError):
        for _ in range(count):
            listener.settimeout(max(deadline - time.monotonic(), 0))
            with listener.accept()[0] as connection:
                connection.settimeout(max(deadline - time.monotonic(), 0))
                connection.recv(1)

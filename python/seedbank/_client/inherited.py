"""Letting go, in a forked child, of its parent's connections to the server.

The server frees a member's seat when its connection closes. A loader worker that outlived a killed
member would otherwise keep it open.
"""

import contextlib
import os
import socket
from urllib.parse import urlsplit

_servers: set[tuple[str, int]] = set()
_watched: set[str] = set()


def watch(endpoints: str) -> None:
    """Looks the addresses up now, since a child of a threaded process cannot do that safely."""
    for endpoint in {it.strip() for it in endpoints.split(",")} - _watched:
        _watched.add(endpoint)
        # The client reports an address that is wrong.
        with contextlib.suppress(OSError, ValueError):
            url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
            found = socket.getaddrinfo(url.hostname, url.port or url.scheme)
            _servers.update((str(address[0]), int(address[1])) for *_, address in found)


def _let_go() -> None:
    if not _servers:
        return
    with contextlib.suppress(OSError), open(os.devnull) as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if _peer(descriptor) in _servers:
                # It stays open, so that its number is not given to a file of the child's.
                os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _peer(descriptor: int) -> object:
    with contextlib.suppress(OSError):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
            # Given as non-blocking, so that Python does not apply a default timeout to it.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            with socket.socket(socket.AF_INET6, kind, 0, os.dup(descriptor)) as copy:
                return copy.getpeername()[:2]
    return None


os.register_at_fork(after_in_child=_let_go)

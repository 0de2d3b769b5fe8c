"""What a client shows the server."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from seedbank.errors import InvalidArgumentError

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Credentials:
    """Holds the token and the TLS files that a client connects with.

    A field that is None comes from the environment of the process that connects, so its value is
    not pickled.
    """

    token: str | None = field(repr=False)
    ca_cert: str | None
    client_cert: str | None
    client_key: str | None
    reads_environment: bool = True
    pinned: str | None = field(default=None, repr=False)
    """The PEM certificate of a job's own server, which is then the only one that is trusted."""
    allows_plaintext: bool = False

    @classmethod
    def of(
        cls, token: str | None, *paths: StrPath | None, allows_plaintext: bool = False
    ) -> Credentials:
        """Checks a user's arguments. `paths` are `ca_cert`, `client_cert` and `client_key`."""
        if not isinstance(token, str | None):
            raise InvalidArgumentError(f"a token is a str, not {type(token).__name__}")
        # Absolute, since a loader's worker reads them again, perhaps after a chdir.
        ca_cert, cert, key = (None if it is None else os.path.abspath(it) for it in paths)
        return cls(token, ca_cert, cert, key, allows_plaintext=allows_plaintext)

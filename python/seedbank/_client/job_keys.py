"""What guards a job's own server when other hosts can reach it."""

from __future__ import annotations

import secrets
from pathlib import Path

from seedbank import _native
from seedbank._client.credentials import Credentials

ON_ONE_HOST = Credentials(None, None, None, None, reads_environment=False)
"""A job on one host needs no secrets, as the kernel tells the server its owner's processes."""


class JobKeys:
    """Holds a token and a certificate that are made for one server, and last only as long as it."""

    def __init__(self) -> None:
        certificate, self._private_key = _native.throwaway_certificate()
        self.credentials = Credentials(
            secrets.token_hex(32), None, None, None, reads_environment=False, pinned=certificate
        )

    def write(self, folder: Path) -> list[str]:
        """Puts the server's files into a private folder, and returns the flags that name them."""
        token = f"name='job'\nsecret='{self.credentials.token}'\nrole='operator'\nruns=['*']"
        files = {
            "tokens": f"[[token]]\n{token}",
            "tls-cert": self.credentials.pinned,
            "tls-key": self._private_key,
        }
        for flag, contents in files.items():
            (folder / flag).write_text(f"{contents}\n")
        return [f"--{flag}={folder / flag}" for flag in files]

"""A member's node, whose label its devices' hosted generators go by."""

from __future__ import annotations

import json

from seedbank._base.exactness import Exactness
from seedbank._client.connection import Connection
from seedbank.errors import InexactResumeError

STATE = "node label"
"""Each member has a state of this name, which no generator can have."""


class Node:
    """Keeps a member that was restored under another label from drawing from other seeds.

    Most jobs use no device's generator, and may move between nodes as they like. So the refusal
    comes at the restore only if a device is known to be in use, and otherwise at its first use.
    """

    def __init__(self, label: str, connection: Connection) -> None:
        self.label = label
        self.exactness = Exactness(True)
        self._connection = connection
        self._saved = label
        self._is_used = False

    def use(self) -> str:
        """Returns the label for a call on this node's devices, or raises `InexactError`."""
        self._is_used = True
        if self._saved != self.label:
            problem = (
                f"this member was on the node {self._saved!r} at the checkpoint and is now on "
                f"{self.label!r}, so its devices' generators would not go on where they were; join "
                f"with node={self._saved!r}, or set SEEDBANK_NODE to that. If it is meant to "
                "differ, set SEEDBANK_BRANCH to a new name"
            )
            if self.exactness.is_required:
                raise InexactResumeError(problem)
            self.exactness.accept(problem, is_rank_zero=True)
            self._saved = self.label
        return self.label

    def state(self) -> bytes:
        """Returns the label that this history's devices go by, for a checkpoint."""
        return json.dumps(self._saved).encode()

    def restore(self, state: bytes | None) -> None:
        """Takes up a checkpoint's label, or with None, this process's own."""
        self._saved = json.loads(state) if state else self.label
        if self._saved != self.label:
            generators = self._connection.server.list_generators()
            if self._is_used or any(it["node"] == self._saved for it in generators if it["device"]):
                self.use()

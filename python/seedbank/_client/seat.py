"""One member's place in a run."""

from __future__ import annotations

from seedbank._base.shared import SharedNumber
from seedbank._client.checkpoint import Checkpoints
from seedbank._client.connection import Connection
from seedbank._client.node import Node
from seedbank._local.states import LocalStates


class Seat:
    """Holds one member's connection, root seed, generators and checkpoints.

    `Run` is a facade of it, and the trainers use it directly.
    """

    def __init__(self, connection: Connection, membership: tuple[int, int], node: str) -> None:
        self.connection = connection
        self.membership = membership
        self.node = Node(node, connection)
        self.root_seed = SharedNumber(0)
        self.states = LocalStates()
        self.checkpoints = Checkpoints(
            connection, membership, self.root_seed, self.states, self.node
        )

    def join(self, seed: int | None, is_fresh: bool, timeout: float) -> None:
        """Joins the run and takes its root seed, or with `is_fresh`, starts the run afresh."""
        self.checkpoints.given_seed = seed
        if is_fresh:
            self.checkpoints.start_afresh(seed, timeout)
        else:
            self.root_seed.value = self.connection.server.join(seed)

"""A run's checkpoints, for libraries that save objects through `state_dict`."""

import json
from collections.abc import Mapping
from typing import Any

from seedbank._base import world
from seedbank._client.checkpoint import OnResize, check_on_resize
from seedbank._run import Run, observer_of, seat_of
from seedbank.errors import CheckpointError

_LABEL = "state-dict"


class Stateful:
    """Fits a run to `torch.distributed.checkpoint` and Accelerate's `register_for_checkpointing`.

    Every member calls each method, as those libraries do. The arguments are `Run.restore`'s.
    """

    def __init__(self, run: Run, *, on_resize: OnResize = "error", timeout: float = 600) -> None:
        check_on_resize(on_resize)
        self._run = run
        self._on_resize = on_resize
        self._timeout = timeout

    def state_dict(self) -> dict[str, str]:
        """Takes a checkpoint. It is one text, alike on all members, since only one copy is kept."""
        seat = seat_of(self._run)
        # A load calls this too, to learn the keys. So it must push no other checkpoint out.
        checkpoint = seat.checkpoints.take(
            _LABEL, None, (), self._timeout, reuses_label=True, observer=observer_of(self._run)
        )
        if world.membership() == seat.membership:
            checkpoint = world.broadcast(checkpoint)
        elif checkpoint is None:
            snapshot = seat.connection.server.export_snapshot(_LABEL)
            checkpoint = seat.checkpoints.as_dict(_LABEL, snapshot)
        return {"checkpoint": json.dumps(checkpoint)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the run."""
        try:
            checkpoint = json.loads(state_dict["checkpoint"])
        except (KeyError, TypeError, ValueError, RecursionError):
            raise CheckpointError(
                f"expected what Stateful.state_dict returned, not {state_dict!r:.80}"
            ) from None
        seat_of(self._run).checkpoints.restore(
            checkpoint, self._on_resize, self._timeout, observer=observer_of(self._run)
        )

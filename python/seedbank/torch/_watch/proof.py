"""What a checkpoint holds so that a resume can tell whether all of it was loaded."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from seedbank.errors import CheckpointError
from seedbank.torch._records.state import EXTRA, State
from seedbank.torch._watch.settings import Settings


@dataclasses.dataclass(frozen=True)
class Proof:
    step: int
    state: State
    settings: Settings

    def as_dict(self) -> dict[str, Any]:
        state = {name: f"{it:016x}" for name, it in self.state.items()}
        return {"step": self.step, "state": state, "settings": self.settings}

    @classmethod
    def of(cls, saved: Any) -> Proof | None:
        if saved is None:
            return None
        try:
            state = {str(name): int(it, 16) % 2**64 for name, it in saved["state"].items()}
            settings = {str(name): str(it) for name, it in saved["settings"].items()}
            return cls(int(saved["step"]), state, settings)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CheckpointError(
                "the fingerprints in seedbank's part of the checkpoint are damaged; resume from an "
                "earlier checkpoint"
            ) from None

    def why_not_loaded(self, states: Sequence[State]) -> str | None:
        """A tensor counts as loaded if it was as saved in any of `states`."""
        lost = [
            name
            for name, saved in self.state.items()
            # A module's extra state need not come back as the same object.
            if not name.endswith(EXTRA) and all(it.get(name) != saved for it in states)
        ]
        if not lost:
            return None
        others = f" and {len(lost) - 1} more of {len(self.state)} tensors" if lost[1:] else ""
        return f"this resume has not got back {lost[0]}{others} as they were at the checkpoint"

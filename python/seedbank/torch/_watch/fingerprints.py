"""What a checkpoint holds so that a resume can be verified."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from seedbank import _native
from seedbank.errors import CheckpointError
from seedbank.torch._records.state import EXTRA, State
from seedbank.torch._watch.settings import Settings


@dataclasses.dataclass(frozen=True)
class Fingerprints:
    """Describes a job as it was at a checkpoint. Those of release 0.2.0 have the first three fields."""

    step: int
    state: State
    settings: Settings
    hyperparameters: State = dataclasses.field(default_factory=dict)
    """They are those of the optimizers' groups, such as the learning rate."""
    ranks: int | None = None
    rank_dependence: Sequence[str] = ()
    """Each says why the job would come out differently on another number of ranks."""
    branch: str | None = None
    """The job's history was begun under this value of SEEDBANK_BRANCH."""

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "state": _spelled(self.state),
            "hyperparameters": _spelled(self.hyperparameters),
            "rank_dependence": list(self.rank_dependence),
        }

    @classmethod
    def of(cls, saved: Any) -> Fingerprints | None:
        """Reads what `as_dict` returned, and raises `CheckpointError` if that is damaged."""
        if saved is None:
            return None
        try:
            return cls(
                int(saved["step"]),
                _parsed(saved["state"]),
                {str(name): str(it) for name, it in saved["settings"].items()},
                _parsed(saved.get("hyperparameters", {})),
                saved.get("ranks") and int(saved["ranks"]),
                [*map(str, saved.get("rank_dependence", ()))],
                saved.get("branch") and str(saved["branch"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise CheckpointError(
                "the fingerprints in seedbank's part of the checkpoint are damaged; resume from an "
                "earlier checkpoint"
            ) from None

    def not_loaded(self, states: Sequence[State]) -> list[str]:
        """Names the values that are not as they were saved in any of `states`."""
        return [
            name
            for name, saved in (self.state | self.hyperparameters).items()
            # A module's extra state need not come back as the same object.
            if not name.endswith(EXTRA)
            and all(it.get(name) != saved for it in states)
            and saved not in _of_dtypes_alone()
        ]


@functools.cache
def _of_dtypes_alone() -> set[int]:
    """Returns the checksums that release 0.2.0 gave quantized tensors, which say nothing of values."""
    dtypes = (it for it in vars(torch).values() if isinstance(it, torch.dtype))
    return {_native.hash(repr([str(it)]).encode()) for it in dtypes}


def _spelled(state: State) -> dict[str, str]:
    return {name: f"{it:016x}" for name, it in state.items()}


def _parsed(state: Any) -> State:
    return {str(name): int(it, 16) % 2**64 for name, it in state.items()}

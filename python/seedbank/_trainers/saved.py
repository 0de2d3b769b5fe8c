"""Our part of a trainer's checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from seedbank._trainers.seeds import RoundSeed
from seedbank.errors import CheckpointError

WITHOUT_OUR_PART = "resume from an earlier checkpoint, or delete seedbank's part of this one"

_FORMAT = "seedbank-trainer"
_FIELDS: dict[str, Any] = {"seed": str, "epoch": int, "epoch_began_at": int, "threads": int | None}
_FIELDS |= {"layout": dict | None, "checkpoint": dict | None}
_LAYOUT_FIELDS = {"slots": int, "batch_size": int | None, "epoch_slots": int | None}


@dataclasses.dataclass(frozen=True)
class Saved:
    seed: RoundSeed
    layout: dict[str, Any] | None
    threads: int | None
    epoch: int
    epoch_began_at: int
    checkpoint: dict[str, Any] | None
    """The server's part."""

    def as_dict(self) -> dict[str, Any]:
        """Version 2 adds the round, so a first training's checkpoint is still of version 1."""
        version = {"format_version": 2, "round": self.seed.round} if self.seed.round else {}
        fields = vars(self) | {"seed": str(self.seed.given)}
        return {"format": _FORMAT, "format_version": 1} | version | fields

    @classmethod
    def of(cls, saved: Any) -> Saved:
        _require(isinstance(saved, Mapping) and saved.get("format") == _FORMAT, f"{saved!r:.80}")
        if saved.get("format_version") not in (1, 2):
            raise CheckpointError("the checkpoint is of a newer format; upgrade seedbank")
        round: Any = saved.get("round") if saved["format_version"] == 2 else 0
        _require(isinstance(round, int) and round >= 0, "round is missing or wrong")
        _require_fields(saved, _FIELDS)
        _require(saved["seed"].isdecimal(), "the seed is not a number")
        if saved["layout"] is not None:
            _require_fields(saved["layout"], _LAYOUT_FIELDS)
        fields = {name: saved[name] for name in _FIELDS if name != "seed"}
        return cls(RoundSeed(int(saved["seed"]), round), **fields)


def _require(is_sound: object, what: str) -> None:
    if not is_sound:
        raise CheckpointError(
            f"seedbank's part of the checkpoint is damaged ({what}); {WITHOUT_OUR_PART}"
        )


def _require_fields(found: Mapping[str, Any], kinds: Mapping[str, Any]) -> None:
    for name, kind in kinds.items():
        _require(isinstance(found.get(name, ...), kind), f"{name} is missing or wrong")

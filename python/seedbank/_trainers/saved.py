"""Our part of a trainer's checkpoint."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from seedbank._trainers.seeds import RoundSeed
from seedbank.errors import CheckpointError
from seedbank.torch._watch.proof import Proof

WITHOUT_OUR_PART = "resume from an earlier checkpoint, or delete seedbank's part of this one"

_FORMAT = "seedbank-trainer"
_FIELDS: dict[str, Any] = {"seed": str, "epoch": int, "epoch_began_at": int, "threads": int | None}
_FIELDS |= {"layout": dict | None, "checkpoint": dict | None}
_LAYOUT_FIELDS = {"slots": int, "batch_size": int | None, "epoch_slots": int | None}
_SLOT_FIELDS = {"epoch": int, "step_in_epoch": int, "step": int, "samples": str}
_LATER_FIELDS: dict[str, Any] = {
    "history": str,
    "data_seed": str,
    "accumulation": int,
    "bookmark": str,
}
_LATER_FIELDS |= {"proof": dict, "slots_read": list, "generators": list, "is_torn": bool}
_LATER_FIELDS |= {"is_epoch_open": bool}
"""Each may be missing."""
_MOST_THREADS = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Saved:
    seed: RoundSeed
    layout: dict[str, Any] | None
    threads: int | None
    epoch: int
    epoch_began_at: int
    checkpoint: dict[str, Any] | None
    """The server's part."""
    history: str | None = None
    data_seed: str | None = None
    accumulation: int | None = None
    proof: Proof | None = None
    slots_read: list[dict[str, Any]] | None = None
    """The place and the samples' checksum of slot 0, in the last step and in the first."""
    generators: list[dict[str, str]] | None = None
    """Each rank's registered states, which so need no server."""
    bookmark: str | None = None
    """The place in a stream or a sampler."""
    is_epoch_open: bool | None = None
    """Whether the hooks and the evaluation at the end of the epoch were still to come."""
    is_torn: bool | None = None
    """Whether it was saved in the middle of an update."""

    def as_dict(self) -> dict[str, Any]:
        """Version 2 adds the round, so a first training's checkpoint is still of version 1."""
        version = {"format_version": 2, "round": self.seed.round} if self.seed.round else {}
        plain = {"seed": str(self.seed.given), "proof": self.proof and self.proof.as_dict()}
        return {"format": _FORMAT, "format_version": 1} | version | vars(self) | plain

    @classmethod
    def of(cls, saved: Any) -> Saved:
        _require(isinstance(saved, Mapping) and saved.get("format") == _FORMAT, "it is not ours")
        if saved.get("format_version") not in (1, 2):
            raise CheckpointError("the checkpoint is of a newer format; upgrade seedbank")
        round: Any = saved.get("round") if saved["format_version"] == 2 else 0
        _require_fields({"round": round}, {"round": int})
        later = {name: saved[name] for name in _LATER_FIELDS if saved.get(name) is not None}
        _require_fields(saved, _FIELDS | {name: _LATER_FIELDS[name] for name in later})
        is_number = re.fullmatch(r"[0-9]{1,20}", saved["seed"])
        _require(is_number and int(saved["seed"]) < 2**64, "the seed is no number of 64 bits")
        _require(
            re.fullmatch(r"[0-9a-f]{16}", later.get("history", "0" * 16)), "the history is wrong"
        )
        _require(
            saved["threads"] is None or 0 < saved["threads"] < _MOST_THREADS, "threads is wrong"
        )
        if saved["layout"] is not None:
            _require_fields(saved["layout"], _LAYOUT_FIELDS)
            _require(0 < saved["layout"]["slots"] < 2**32, "slots is wrong")
        for slot in later.get("slots_read", ()):
            _require_fields(slot, _SLOT_FIELDS)
        for states in later.get("generators", ()):
            _require_fields(states, dict.fromkeys(states if isinstance(states, dict) else "?", str))
        fields = {name: saved[name] for name in _FIELDS} | later
        made: dict[str, Any] = {
            "seed": RoundSeed(int(saved["seed"]), round),
            "proof": Proof.of(later.get("proof")),
        }
        return cls(**fields | made)


def history_named_in(saved: Any) -> str | None:
    """Without checking the rest."""
    return saved.get("history") if isinstance(saved, Mapping) else None


def _require(is_sound: object, what: str) -> None:
    if not is_sound:
        raise CheckpointError(
            f"seedbank's part of the checkpoint is damaged ({what}); {WITHOUT_OUR_PART}"
        )


def _require_fields(found: Any, kinds: Mapping[str, Any]) -> None:
    for name, kind in kinds.items():
        value = found.get(name, ...) if isinstance(found, Mapping) else ...
        is_in_range = not isinstance(value, int) or 0 <= value < 2**63
        _require(isinstance(value, kind) and is_in_range, f"{name} is missing or wrong")

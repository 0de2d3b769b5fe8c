"""Our part of a trainer's checkpoint."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seedbank import _native
from seedbank._trainers.seeds import RoundSeed
from seedbank.errors import CheckpointError
from seedbank.torch._watch.fingerprints import Fingerprints

WITHOUT_OUR_PART = "resume from an earlier checkpoint, or delete seedbank's part of this one"
TENSORS = "tensors"
"""Under this key are the tensors of `moved`, which have checksums of their own."""

_FORMAT, _VERSION = "seedbank-trainer", 3
_FIELDS: dict[str, Any] = {"seed": str, "round": int, "threads": int | None, "loop": dict}
_FIELDS |= {"layout": dict | None, "checkpoint": dict | None}
_OPTIONAL_FIELDS: dict[str, Any] = {
    "history": str,
    "branch": str,
    "data_seed": str,
    "bookmark": str,
}
_OPTIONAL_FIELDS |= {"accumulation": int, "is_torn": bool, "slots_read": list, "generators": list}
_OPTIONAL_FIELDS |= {"fingerprints": dict, "moved": dict, "digests": dict}
_LAYOUT_FIELDS = {"slots": int, "batch_size": int | None, "epoch_slots": int | None}
_SLOT_FIELDS = {"epoch": int, "step_in_epoch": int, "step": int, "samples": str}
_MOST_THREADS = 1 << 16


class NewerFormatError(CheckpointError):
    """A later release has saved the checkpoint, which is no reason to pass over it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Saved:
    """What a resume needs beside the trainer's own checkpoint. All of it is plain enough for JSON."""

    seed: RoundSeed
    threads: int | None
    checkpoint: dict[str, Any] | None
    """It is the server's part."""
    loop: dict[str, Any]
    """It says where the trainer's own loop was, in the words of that trainer's adapter."""
    layout: dict[str, Any] | None
    history: str | None = None
    branch: str | None = None
    """The history was begun under this value of SEEDBANK_BRANCH."""
    data_seed: str | None = None
    accumulation: int | None = None
    bookmark: str | None = None
    """It is the place in a stream or a sampler."""
    slots_read: list[dict[str, Any]] | None = None
    """It has the place and the checksums of slot 0, in the last step and in the first."""
    generators: list[dict[str, str]] | None = None
    """It has each rank's registered states, which so need no server."""
    fingerprints: Fingerprints | None = None
    moved: dict[str, Any] | None = None
    """It describes whatever else training has moved."""
    digests: dict[str, str] | None = None
    """It has one for each file or entry of the trainer's checkpoint that a resume loads."""
    is_torn: bool | None = None
    """Whether it was saved in the middle of an update."""

    def setting(self, name: str) -> str | None:
        """Returns a setting as it was then, as text."""
        return self.fingerprints.settings.get(name) if self.fingerprints else None

    def as_dict(self) -> dict[str, Any]:
        """Returns the fields, with a checksum of them all."""
        fields = {"format": _FORMAT, "format_version": _VERSION} | vars(self)
        fields |= {"seed": str(self.seed.given), "round": self.seed.round}
        fields["fingerprints"] = self.fingerprints and self.fingerprints.as_dict()
        return fields | {"checksum": _checksum_of(fields)}

    @classmethod
    def of(cls, saved: Any) -> Saved:
        """Reads any version, and raises `CheckpointError` if it is damaged or too new."""
        _require(isinstance(saved, Mapping) and saved.get("format") == _FORMAT, "it is not ours")
        if (version := saved.get("format_version")) not in (1, 2, _VERSION):
            # A flipped bit in the version makes no newer format.
            as_ours = {**saved, "format_version": _VERSION}
            _require(saved.get("checksum") != _checksum_of(as_ours), "its version is wrong")
            raise NewerFormatError("the checkpoint is of a newer format; upgrade seedbank")
        if version == _VERSION or "checksum" in saved:
            _require(saved.get("checksum") == _checksum_of(saved), "its checksum does not match")
        else:
            saved = _upgraded(saved)
        present = {name: it for name, it in _OPTIONAL_FIELDS.items() if saved.get(name) is not None}
        _require_fields(saved, _FIELDS | present)
        fields = {name: saved[name] for name in _FIELDS | present}
        _require_sound(fields)
        fingerprints = Fingerprints.of(fields.get("fingerprints"))
        if fingerprints and not fingerprints.ranks and fields.get("generators"):
            fingerprints = dataclasses.replace(fingerprints, ranks=len(fields["generators"]))
        seed = RoundSeed(int(fields["seed"]), fields.pop("round"))
        fields.update(seed=seed, fingerprints=fingerprints)
        return cls(**fields)


class Draft(NamedTuple):
    """Our part of a checkpoint, until the trainer's own part is complete."""

    saved: Saved
    tensors: Sequence[Any]
    """`Saved.moved` refers to these."""

    def unchecked(self) -> Draft:
        """Returns it without the fingerprints of weights that may yet change before they are saved."""
        then = self.saved.fingerprints
        fingerprints = then and dataclasses.replace(then, state={}, hyperparameters={})
        return self._replace(saved=dataclasses.replace(self.saved, fingerprints=fingerprints))

    def sealed(self, digests: dict[str, str] | None) -> dict[str, Any]:
        """Returns the fields to store, with the digests of the trainer's part."""
        return dataclasses.replace(self.saved, digests=digests).as_dict()


def resealed(stored: Any, digests: dict[str, str]) -> Any:
    """Returns our part of one checkpoint as part of another, which has those digests."""
    if not (isinstance(stored, dict) and stored.get("checksum") == _checksum_of(stored)):
        return stored
    fields = stored | {"digests": digests}
    return fields | {"checksum": _checksum_of(fields)}


def history_named_in(saved: Any) -> str | None:
    """Reads the history's id without checking the rest."""
    return saved.get("history") if isinstance(saved, Mapping) else None


def _checksum_of(fields: Mapping[str, Any]) -> str:
    covered = {name: it for name, it in fields.items() if name not in ("checksum", TENSORS)}
    return _native.digest(json.dumps(covered, sort_keys=True, default=repr).encode())


def _upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 have the adapter's fields among ours, and version 1 has no round."""
    _require_fields(saved, {"epoch": int, "epoch_began_at": int})
    loop = {name: it for name, it in saved.items() if name not in _FIELDS | _OPTIONAL_FIELDS}
    round = saved.get("round") if saved["format_version"] == 2 else 0
    return {**saved, "loop": loop, "round": round, "fingerprints": saved.get("proof")}


def _require_sound(fields: Mapping[str, Any]) -> None:
    is_number = re.fullmatch(r"[0-9]{1,20}", fields["seed"])
    _require(is_number and int(fields["seed"]) < 2**64, "the seed is no number of 64 bits")
    _require(re.fullmatch(r"[0-9a-f]{16}", fields.get("history", "0" * 16)), "the history is wrong")
    _require(fields["threads"] is None or 0 < fields["threads"] < _MOST_THREADS, "threads is wrong")
    if fields["layout"] is not None:
        _require_fields(fields["layout"], _LAYOUT_FIELDS)
        _require(0 < fields["layout"]["slots"] < 2**32, "slots is wrong")
    for slot in fields.get("slots_read", ()):
        _require_fields(slot, _SLOT_FIELDS)
    for states in fields.get("generators", ()):
        _require_fields(states, dict.fromkeys(states if isinstance(states, dict) else "?", str))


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

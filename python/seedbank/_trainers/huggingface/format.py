"""The files of a Hugging Face checkpoint, which is a folder."""

from __future__ import annotations

import contextlib
import json
import pickle
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from seedbank import _native
from seedbank._base.verdict import listed
from seedbank._trainers.folder import files
from seedbank._trainers.folder.format import Found
from seedbank._trainers.saved import (
    WITHOUT_OUR_PART,
    Draft,
    NewerFormatError,
    Saved,
    history_named_in,
)
from seedbank.errors import CheckpointError

_OURS, _OUR_TENSORS = "seedbank.json", "seedbank.pt"
_STATE = "trainer_state.json"
_STATE_DRAFT = f"{_STATE}.draft"
"""It is there from the start of a save to its end, when it becomes the state."""
_LOADED = re.compile(r"(?!training_args).*\.(safetensors|bin|pt|pth|distcp|metadata|index\.json)")
"""A resume loads such files. The others, like a model card, are free to change."""
_OF_TRAINING = re.compile(
    r"optimizer|scheduler|scaler|rng_state|trainer_state|seedbank\.pt|global_step"
)
_MOST_BYTES = 1 << 30


class Folders:
    """The `Format` of the stock Trainer."""

    def __init__(self, *, checks_model_only: bool = False) -> None:
        """Only the model is loaded from a best checkpoint, so the rest of it may have been deleted."""
        self._checks_model_only = checks_model_only

    def is_named(self, name: str) -> bool:
        return bool(re.fullmatch(r"checkpoint-[0-9]+", name))

    def is_unfinished(self, path: Path) -> bool:
        is_begun = path.is_dir() and ((path / _STATE_DRAFT).exists() or not any(path.iterdir()))
        return is_begun and not (path / _STATE).exists()

    def describe(self, path: Path) -> Found:
        if not self.is_named(path.name):
            return Found(int(state_in(path)["global_step"]), history_named_in(read(path)))
        # Without either file it is a model that the user has saved there, or an unfinished save.
        is_whole = (path / _STATE).exists() or (path / _OURS).exists()
        return Found(int(path.name.partition("-")[2]), history_named_in(read(path)), is_whole)

    def check(self, path: Path) -> None:
        try:
            damaged = damaged_files(path, None if (ours := read(path)) is None else Saved.of(ours))
        except NewerFormatError:
            raise
        except CheckpointError:
            damaged = [_OURS]
        if self._checks_model_only:
            damaged = [it for it in damaged if not _OF_TRAINING.match(it)]
        if damaged:
            raise CheckpointError(f"{listed(damaged)} in {path} is damaged or missing")
        if not self._checks_model_only:
            state_in(path)


def read(checkpoint: str | Path) -> Any:
    """Returns our part of a checkpoint as it is stored, or None if there is none."""
    file = Path(checkpoint, _OURS)
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError("it is larger than 1 GiB")
        return json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as cause:
        raise CheckpointError(f"{file} is damaged ({cause}); {WITHOUT_OUR_PART}") from None


def state_in(checkpoint: str | Path) -> dict[str, Any]:
    """Returns the trainer's own state, and raises `CheckpointError` if that cannot be read."""
    with contextlib.suppress(OSError, ValueError, RecursionError):
        state = json.loads(Path(checkpoint, _STATE).read_bytes())
        if isinstance(state, dict) and isinstance(state.get("global_step"), int):
            return state
    raise CheckpointError(
        f"{_STATE} in {checkpoint} is damaged or missing; resume from another checkpoint"
    )


def read_tensors(checkpoint: str | Path) -> Sequence[Any]:
    """Returns none from a file that is lost or damaged, so that the verifier names their values."""
    with contextlib.suppress(OSError, RuntimeError, pickle.UnpicklingError):
        tensors: list[Any] = torch.load(
            Path(checkpoint, _OUR_TENSORS), weights_only=True, mmap=True
        )
        return tensors
    return []


def damaged_files(checkpoint: str | Path, saved: Saved | None) -> list[str]:
    """Names the files that are not as they were saved."""
    digests = (saved and saved.digests) or {}
    return [name for name, it in digests.items() if _digest_of(Path(checkpoint, name)) != it]


def changed_since_save(folder: Path) -> list[str]:
    """Names the files that a resume needs, and that were removed or rewritten after the save."""

    def is_changed(file: Path, digest: str) -> bool:
        is_touched = not file.exists() or file.stat().st_mtime_ns > saved_at
        return is_touched and _digest_of(file) != digest

    # There may be no part of ours, and an upload may take the whole folder away meanwhile.
    with contextlib.suppress(OSError, CheckpointError):
        saved_at = (folder / _OURS).stat().st_mtime_ns
        digests = Saved.of(read(folder)).digests or {}
        return [name for name, it in digests.items() if is_changed(folder / name, it)]
    return []


def begin(folder: Path) -> None:
    """Marks a folder as unfinished, since the stock class writes into it under its final name."""
    # A callback may have put files of its own there already.
    if (folder / _STATE).exists():
        files.step_aside(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _STATE_DRAFT).touch()


def finish(folder: Path, ours: Draft | None, write_state: Callable[[str], None]) -> None:
    """Adds our part. The trainer's state makes a checkpoint whole, so it comes last."""
    write_state(str(draft := folder / _STATE_DRAFT))
    if ours:
        if ours.tensors:
            torch.save(ours.tensors, folder / _OUR_TENSORS)
        loaded = sorted(
            it for it in folder.rglob("*") if _LOADED.fullmatch(it.name) and it.is_file()
        )
        digests = {str(it.relative_to(folder)): _native.digest_file(it) for it in loaded}
        digests[_STATE] = _native.digest_file(draft)
        (folder / _OURS).write_text(json.dumps(ours.sealed(digests)))
    files.sync(*folder.rglob("*"), folder, folder.parent)
    files.put(draft, folder / _STATE)
    files.remove(files.replaced(folder))


def _digest_of(file: Path) -> str | None:
    return _native.digest_file(file) if file.is_file() else None

"""Looking into a checkpoint before Lightning loads it, and telling whose it is."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any

from seedbank._base.log import tell
from seedbank._trainers.saved import history_named_in

KEY = "seedbank"
"""Of our part."""
_SUPERSEDED = "_seedbank-superseded"
"""Beside the checkpoints. It has the histories of the jobs that a later one has started over."""


def peek(trainer: Any, checkpoint: str | Path, **options: Any) -> dict[str, Any]:
    """Without the tensors' contents. A sharded checkpoint is a folder, with the rest in one file."""
    if Path(checkpoint).is_dir():
        checkpoint = Path(checkpoint, "meta.pt")
        if not checkpoint.exists():
            return {}
    found: dict[str, Any] = trainer.strategy.checkpoint_io.load_checkpoint(
        checkpoint, map_location="meta", **options
    )
    return found


def supersede_last(trainer: Any) -> None:
    """For a job that starts from the beginning, and may crash before its first save."""
    for saver in trainer.checkpoint_callbacks:
        folder, name = getattr(saver, "dirpath", None), getattr(saver, "CHECKPOINT_NAME_LAST", None)
        files = Path(folder).glob(f"{name}*.ckpt") if folder and name else ()
        if histories := [*filter(None, (_history_of(trainer, it) for it in files))]:
            Path(str(folder), _SUPERSEDED).write_text("\n".join(histories))


def reinstate(trainer: Any, history: str) -> None:
    """For a job that was resumed by its checkpoint's name."""
    for saver in trainer.checkpoint_callbacks:
        listed = Path(str(getattr(saver, "dirpath", None)), _SUPERSEDED)
        if listed.exists() and history in (histories := listed.read_text().split()):
            listed.write_text("\n".join(it for it in histories if it != history))


def is_superseded(trainer: Any, checkpoint: str) -> bool:
    listed = Path(checkpoint).with_name(_SUPERSEDED)
    if not (listed.exists() and _history_of(trainer, checkpoint) in listed.read_text().split()):
        return False
    if trainer.is_global_zero:
        tell(f"{checkpoint} is an earlier job's, so training starts from the beginning")
    return True


def _history_of(trainer: Any, checkpoint: str | Path) -> str | None:
    # Whatever keeps it from loading is for Lightning to report, if it is ever resumed.
    with contextlib.suppress(Exception):
        return history_named_in(peek(trainer, checkpoint).get(KEY))
    return None

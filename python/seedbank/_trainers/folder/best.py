"""The best checkpoint, which is part of the job that a resume takes up."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from seedbank._trainers.folder.format import Format
from seedbank.errors import CheckpointError


def relocated(saved: str, folders: Iterable[str | Path]) -> str:
    """Finds a checkpoint in the first of `folders` that has its name, since its own may have moved."""
    nearby = (Path(it, Path(saved).name) for it in folders)
    return str(next(filter(Path.exists, nearby), saved))


def why_unusable(best: str, format: Format) -> str | None:
    """Returns why the job cannot end with its best checkpoint, or None if it can."""
    if not Path(best).exists():
        return f"the job's best checkpoint {best} is gone; put it beside the one that is resumed"
    try:
        format.check(Path(best))
    except CheckpointError as cause:
        return f"{str(cause).partition('; ')[0]}, and that is the job's best checkpoint; put back a copy"
    return None

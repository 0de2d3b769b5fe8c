"""A job's own store that is damaged, as a copy of a running job's folder may be.

The job's checkpoint holds the whole run, so the store is set aside and the job goes on from there.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from seedbank import _native
from seedbank._base.warning import warn

_ASIDE = "damaged"
_FILES = "journal", "state.redb", "state.redb.new"
_UNRECOVERED = "unrecovered"
"""Names a marker file, which outlasts a job that dies before it has restored a checkpoint."""


def set_aside(folder: Path) -> bool:
    """Moves a damaged store aside, and returns whether it was damaged. Only the last is kept."""
    if not (damage := _native.damage_in(folder)):
        return False
    (folder / _UNRECOVERED).touch()
    shutil.rmtree(aside := folder / _ASIDE, ignore_errors=True)
    aside.mkdir()
    for file in filter(Path.exists, (folder / it for it in _FILES)):
        file.rename(aside / file.name)
    warn(
        f"{damage}. It has been moved to {aside}, and the job goes on with a new store. The records "
        "of the earlier steps and the snapshots on that server are lost, and a checkpoint brings "
        "back the hosted generators"
    )
    return True


def loss_in(folder: Path) -> str | None:
    """Describes the loss of the store, if one was set aside and the run is not yet recovered."""
    is_lost = (folder / _UNRECOVERED).exists()
    return f"the store in {folder} was damaged and has been set aside" if is_lost else None


def note_recovery(folder: Path) -> None:
    """Removes the marker that `set_aside` left, once the run has been recovered."""
    (folder / _UNRECOVERED).unlink(missing_ok=True)

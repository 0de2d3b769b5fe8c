"""Finding the records of the job that saved a checkpoint, for a resume in another folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from seedbank import _native
from seedbank._client.embedded import FOLDER
from seedbank._trainers.dry_run import DryRun
from seedbank._trainers.folder import files
from seedbank._trainers.resume import Resume
from seedbank.errors import SeedbankError
from seedbank.torch._records.schedule import Schedule

_MOST_LEVELS = 4


def around(checkpoint: str | Path) -> list[Path]:
    """Lists the folders in which a checkpoint lies, from the nearest on."""
    return [*Path(checkpoint).resolve().parents][:_MOST_LEVELS]


def history_wanted(resume: Resume | None, own: Path) -> int | None:
    """Returns the checkpoint's history, if a job in the folder `own` is to look for its records."""
    history = resume and resume.saved and resume.saved.history
    # A traced rerun is there to record a step that is known to differ.
    is_apart = Schedule.of(0).traced or DryRun.current() or os.environ.get("SEEDBANK_ENDPOINT")
    return int(history, 16) if history and not is_apart and not (own / FOLDER).exists() else None


def store_with(folder: Path, history: int) -> tuple[Path, bool] | None:
    """Finds a job's store if it has the history, and says whether that is its unfinished last one."""
    # A start that had no server has left a note which leads away from the store.
    for place in folder, folder / FOLDER:
        with contextlib.suppress(OSError, SeedbankError):
            store, is_finished, histories = _native.histories_in(place) or (place, False, [])
            if history in histories:
                return store, history == histories[0] and not is_finished
    return None


def copy_records(folders: Iterable[Path], own: Path, history: int) -> None:
    """Copies the first store that has the history. That store itself is left as it is."""
    if not (found := next(filter(None, (store_with(it, history) for it in folders)), None)):
        return
    # A copy that is cut short must not pass for the job's store.
    draft = files.draft_for(own / FOLDER)
    with contextlib.suppress(OSError):
        files.remove(draft)
        shutil.copytree(found[0], draft, ignore=shutil.ignore_patterns("damaged"))
        draft.rename(own / FOLDER)

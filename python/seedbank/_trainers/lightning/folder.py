"""Where a fit keeps its records. One job has one store, whatever folders its logger makes."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from pathlib import Path
from typing import Any

from seedbank import _native
from seedbank._base import world
from seedbank._client.embedded import FOLDER
from seedbank._trainers.resume import Resume
from seedbank.errors import SeedbankError
from seedbank.torch._records.schedule import Schedule


class Folder:
    """Every rank makes one."""

    def __init__(self, trainer: Any, resume: Resume | None, saved_in: Any) -> None:
        """`saved_in` is what `within_root` was for the job that saved the checkpoint."""
        logs = str(trainer.log_dir or trainer.default_root_dir)
        self._root = str(getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir)
        self.path = logs
        if trainer.is_global_zero and "://" not in logs + self._root:
            chosen = _own(trainer, Path(logs))
            with contextlib.suppress(OSError, SeedbankError):
                if resume and isinstance(saved_in, str):
                    chosen = _taken_up(Path(self._root, saved_in), chosen, resume)
                if not _is_same(chosen, logs) and not os.environ.get("SEEDBANK_ENDPOINT"):
                    _native.leave_note(
                        logs, in_folder=os.path.relpath(chosen.resolve(), Path(logs).resolve())
                    )
            self.path = str(chosen)
        self.path = world.broadcast(self.path)

    @property
    def within_root(self) -> str:
        return os.path.relpath(self.path, self._root)


def _own(trainer: Any, logs: Path) -> Path:
    """Without a logger's folder, all the jobs that start in one directory would share it."""
    saves = str(getattr(trainer.checkpoint_callback, "dirpath", None) or logs)
    is_named = "://" not in saves and not _is_same(saves, logs / "checkpoints")
    return Path(saves) if is_named and _is_same(logs, ".") else logs


def _taken_up(earlier: Path, own: Path, resume: Resume) -> Path:
    """A job that has crashed goes on in its store. Any other keeps that, and this one gets a copy."""
    history = resume.saved and resume.saved.history
    # A traced rerun is there to record a step that is known to differ.
    if not history or (own / FOLDER).exists() or Schedule.of(0).traced:
        return own
    store, is_finished, histories = _native.histories_in(earlier) or (earlier, False, [])
    if int(history, 16) not in histories:
        return own
    is_next = int(history, 16) == histories[0] and not (resume.is_branch or resume.differs)
    if is_next and not (is_finished or _is_in_use(store)):
        return store.parent
    shutil.copytree(store, own / FOLDER, ignore=shutil.ignore_patterns("damaged"))
    return own


def _is_in_use(store: Path) -> bool:
    handle = os.open(store, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(handle)
    return False


def _is_same(a: str | Path, b: str | Path) -> bool:
    return Path(a).resolve() == Path(b).resolve()

"""Where a fit keeps its records. One job has one store, whatever folders its logger makes."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Any

from seedbank import _native
from seedbank._base import world
from seedbank._trainers import records
from seedbank._trainers.resume import Resume
from seedbank.errors import SeedbankError


class RecordsFolder:
    """Finds the folder, and brings the records of a resume there. Every rank makes one."""

    def __init__(
        self, trainer: Any, resume: Resume | None, checkpoint: str, saved_in: str | None
    ) -> None:
        """`saved_in` is what `within_root` was for the job that saved the checkpoint."""
        logs = str(trainer.log_dir or trainer.default_root_dir)
        self._root = str(getattr(trainer.logger, "save_dir", None) or trainer.default_root_dir)
        self.path = logs
        if trainer.is_global_zero and "://" not in logs + self._root:
            chosen = _own(trainer, Path(logs))
            if resume and (history := records.history_wanted(resume, chosen)):
                own, earlier = chosen, Path(self._root, saved_in or "")
                if (chosen := _taken_up(earlier, own, resume, history)) == own:
                    near = (
                        it / part
                        for it in records.around(checkpoint)
                        for part in ("", saved_in or "")
                    )
                    records.copy_records([earlier, *near], own, history)
            with contextlib.suppress(OSError, SeedbankError):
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


def _taken_up(earlier: Path, own: Path, resume: Resume, history: int) -> Path:
    """A job that has crashed goes on in its store. Any other keeps that, and this one gets a copy."""
    store, is_unfinished = records.store_with(earlier, history) or (own, False)
    goes_on = is_unfinished and not (resume.is_branch or resume.differs or _is_in_use(store))
    return store.parent if goes_on else own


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

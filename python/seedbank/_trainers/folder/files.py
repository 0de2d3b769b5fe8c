"""Changing files and folders so that a kill or a power cut leaves each whole or absent."""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
from pathlib import Path

REPLACED = ".replaced"
"""A folder has this suffix while another is taking its name."""
DRAFT = "_seedbank-draft"
"""What starts with this is unfinished or half deleted. `push_to_hub` skips such a name."""


def draft_for(path: Path) -> Path:
    """Returns a place on the same file system, under a name that passes for no checkpoint."""
    return path.with_name(f"{DRAFT}-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


def write(path: Path, text: str) -> None:
    (draft := draft_for(path)).write_text(text)
    put(draft, path)


def put(draft: Path, path: Path) -> None:
    """Makes a finished file, folder or link durable, and then gives it its name."""
    if not draft.is_symlink():
        sync(*draft.rglob("*"), draft)
    if _is_folder(path) or (_is_folder(draft) and os.path.lexists(path)):
        step_aside(path)
    draft.replace(path)
    sync(path.parent)
    remove(replaced(path))


def step_aside(path: Path) -> None:
    """Frees a name. No rename can replace a folder, so the old one waits beside the new one."""
    remove(replaced(path))
    path.rename(replaced(path))


def replaced(path: Path) -> Path:
    return path.with_name(path.name + REPLACED)


def remove(path: Path) -> None:
    """Deletes a file or a folder, if there is one. A folder first loses its name."""
    if not _is_folder(path):
        path.unlink(missing_ok=True)
        return
    if not path.name.startswith(DRAFT):
        remove(doomed := draft_for(path))
        path = path.rename(doomed)
    shutil.rmtree(path, ignore_errors=True)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as cause:
            # File systems over an object store have nothing to sync.
            if cause.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()

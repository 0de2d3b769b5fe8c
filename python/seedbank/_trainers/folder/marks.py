"""The note in a folder that says which of its checkpoints are not its present job's."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from seedbank._trainers.folder import files
from seedbank.errors import CheckpointError

_FILE = "_seedbank-passed.json"
_OLDER_STEPS, _OLDER_HISTORIES = "_seedbank-superseded.json", "_seedbank-superseded"
"""Release 0.2.0 listed steps under Hugging Face, and histories under Lightning."""


class Marks(NamedTuple):
    """A folder without the note has no marks."""

    passed: frozenset[str] = frozenset()
    """A search passes over the checkpoints of these names, and nothing deletes them outright."""
    branch: str | None = None
    """The job is the branch of this name, also before it has saved anything."""


def read(folder: Path, histories: Callable[[], Mapping[str, str | None]]) -> Marks:
    """`histories` gives that of each checkpoint, by name."""
    file = next(
        filter(Path.exists, (folder / it for it in (_FILE, _OLDER_STEPS, _OLDER_HISTORIES))), None
    )
    if not file:
        return Marks()
    try:
        if file.name == _OLDER_HISTORIES:
            listed = file.read_text().split()
            return Marks(frozenset(name for name, it in histories().items() if it in listed))
        noted = json.loads(file.read_bytes())
        if file.name == _OLDER_STEPS:
            return Marks(frozenset(f"checkpoint-{int(it)}" for it in noted))
        return Marks(frozenset(map(str, noted["passed"])), noted["branch"] and str(noted["branch"]))
    except (ValueError, TypeError, KeyError, RecursionError) as cause:
        raise CheckpointError(
            f"{file} is damaged ({cause}); delete it, and name the checkpoint to resume"
        ) from None


def write(folder: Path, marks: Marks) -> None:
    if marks != Marks():
        noted = {"passed": sorted(marks.passed), "branch": marks.branch}
        files.write(folder / _FILE, json.dumps(noted))
    for name in _OLDER_STEPS, _OLDER_HISTORIES, *[_FILE] * (marks == Marks()):
        files.remove(folder / name)
    files.sync(folder)

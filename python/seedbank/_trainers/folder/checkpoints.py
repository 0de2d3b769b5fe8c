"""Which checkpoints are a job's own, and how they come and go."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from seedbank._base.claim import claimed
from seedbank._base.log import tell
from seedbank._base.verdict import listed
from seedbank._trainers.folder import files, marks
from seedbank._trainers.folder.aside import set_aside
from seedbank._trainers.folder.format import Format, Found
from seedbank._trainers.folder.marks import Marks
from seedbank._trainers.saved import NewerFormatError
from seedbank.errors import CheckpointError


# 1. One job has a folder at a time, and changes nothing in it before it has it.
# 2. A checkpoint is whole or absent, while it is written, replaced, linked or deleted.
# 3. A search takes the last intact one of the job that last trained there. It never takes none
#    beside a damaged one.
# 4. What the job has passed over is set aside where the trainer would delete or replace it.
# 5. The marks are durable before the job's first step, and before a marked name is used again.
class Checkpoints:
    """Looks after the checkpoints in a job's folders. Only a rank that writes them has any folders."""

    def __init__(self, format: Format) -> None:
        self._format = format
        self._marks: dict[Path, Marks] = {}
        self._damaged: set[Path] = set()
        self._resumed: Path | None = None
        self._history: str | None = None

    @property
    def branch(self) -> str | None:
        """It names the branch that last trained in the folders."""
        return next(filter(None, (it.branch for it in self._marks.values())), None)

    @contextlib.contextmanager
    def holding(self, folders: Iterable[str | Path], *, claims: bool) -> Iterator[None]:
        """Takes the folders for the length of the block, and finishes what a kill has cut short."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._marks.clear)
            paths = sorted({Path(it).resolve() for it in folders})
            for folder in paths if claims else ():
                stack.enter_context(claimed(folder))
            for folder in paths:
                self._recover(folder)
                self._marks[folder] = marks.read(folder, lambda it=folder: self._histories_in(it))  # type: ignore[misc]
            yield

    def last_intact(self) -> Path | None:
        """Finds the checkpoint to resume, or raises `CheckpointError` if all are damaged."""
        problems: list[str] = []
        found: dict[Path, Found] = {}
        for path in filter(self.is_own, self._all()):
            with self._noting_damage(path, problems):
                found[path] = self._format.describe(path)
        resumable = (path for path, it in found.items() if it.is_resumable)
        for path in sorted(
            resumable, key=lambda it: (found[it].step, it.lstat().st_mtime_ns), reverse=True
        ):
            with self._noting_damage(path, problems):
                self._format.check(path)
                if problems:
                    tell(f"{listed(problems, '; ')}. So training resumes from {path}")
                return path
        if problems:
            raise CheckpointError(
                f"{listed(problems, '; ')}. The job has no other checkpoint there, so put back a "
                "copy, or start from the beginning by not asking for a resume"
            )
        others = (
            ", since those there are an earlier job's"
            if any(map(self._is_passed, self._all()))
            else ""
        )
        folders = listed([*map(str, self._marks)])
        tell(f"{folders} has no checkpoint to resume{others}. Training starts from the beginning")
        return None

    def note_resumed(self, path: str | Path) -> None:
        self._resumed = _placed(path)

    def follow(self, history: str, step: int, branch: str | None) -> None:
        """Marks all that is not the job's own. Call it at the start, and after any change of history."""
        if history == self._history:
            return
        resumed = self._resumed and self._found_at(self._resumed)
        # A job that goes on in its own folder keeps what led up to this step.
        goes_on = bool(self._history or (self.is_own(self._resumed) if self._resumed else step))
        self._history = history

        def is_own(path: Path) -> bool:
            found = self._found_at(path) if step and path not in self._damaged else None
            if not found:
                return False
            is_of_parent = resumed and resumed.history and found.history == resumed.history
            led_here = found.step <= step and (is_of_parent or (goes_on and self.is_own(path)))
            return bool(led_here or found.history == history or path == self._resumed)

        for folder in self._marks:
            passed = frozenset(it.name for it in self._listed(folder) if not is_own(it))
            self._mark(folder, Marks(passed, branch))

    def is_own(self, path: Path) -> bool:
        return _placed(path).parent in self._marks and not self._is_passed(path)

    def has_later(self, step: int) -> bool:
        """Whether the job had saved after the checkpoint that it resumes at `step`."""
        resumed = step, self._resumed.lstat().st_mtime_ns if self._resumed else 0
        found = ((self._found_at(it), it) for it in self._all() if self.is_own(it))
        return any(it and (it.step, path.lstat().st_mtime_ns) > resumed for it, path in found)

    def make_way(self, path: str | Path) -> None:
        """Frees a name if what has it is not the job's own."""
        if not self._is_passed(path := _placed(path)):
            return
        if path.is_symlink():
            path.unlink()
        elif path.exists():
            found = self._found_at(path)
            set_aside(path, found.step if found else 0)
        self._damaged.discard(path)
        own = self._marks[path.parent]
        self._mark(path.parent, own._replace(passed=own.passed - {path.name}))

    def remove(self, path: str | Path) -> None:
        self.make_way(path)
        files.remove(Path(path))

    def _recover(self, folder: Path) -> None:
        for path in folder.glob("*"):
            name = path.name.removesuffix(files.REPLACED)
            if name.startswith(files.DRAFT):
                files.remove(path)
            elif self._format.is_named(name):
                self.settle(folder / name)

    def settle(self, path: Path) -> None:
        """Finishes a save that has ended, or takes back one that has not."""
        if self._format.is_unfinished(path):
            files.remove(path)
        if os.path.lexists(path):
            files.remove(files.replaced(path))
        elif files.replaced(path).exists():
            files.replaced(path).rename(path)

    def _mark(self, folder: Path, new: Marks) -> None:
        if new != self._marks[folder]:
            marks.write(folder, new)
            self._marks[folder] = new

    def _is_passed(self, path: Path) -> bool:
        path = _placed(path)
        return path.name in self._marks.get(path.parent, Marks()).passed

    def _all(self) -> list[Path]:
        return [it for folder in self._marks for it in self._listed(folder)]

    def _listed(self, folder: Path) -> list[Path]:
        return sorted(
            it for it in folder.glob("*") if self._format.is_named(it.name) and it.exists()
        )

    def _histories_in(self, folder: Path) -> dict[str, str | None]:
        found = {it.name: self._found_at(it) for it in self._listed(folder)}
        return {name: it.history for name, it in found.items() if it}

    def _found_at(self, path: Path) -> Found | None:
        with contextlib.suppress(CheckpointError):
            return self._format.describe(path)
        return None

    @contextlib.contextmanager
    def _noting_damage(self, path: Path, problems: list[str]) -> Iterator[None]:
        try:
            yield
        except NewerFormatError:
            raise
        except CheckpointError as problem:
            self._damaged.add(path)
            problems.append(str(problem).partition("; ")[0])


def _placed(path: str | Path) -> Path:
    """Resolves all of a path but its last part, which may be a link."""
    path = Path(os.path.abspath(path))
    return path.parent.resolve() / path.name

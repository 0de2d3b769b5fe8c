"""A job's part in `seedbank check` and `seedbank replay`, which run a few steps in a scratch folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from pathlib import Path

from seedbank.errors import InexactError


class DryRunOver(BaseException):
    """Ends the training loop at once, and past the handlers that are there for errors."""


@dataclasses.dataclass(frozen=True)
class DryRun:
    """As `src/cli/dry_run.rs` has it. Steps are counted as done."""

    folder: str
    stop_after: int
    save_after: int | None = None
    checkpoint: str | None = None
    replayed: str | None = None
    """The folder of a job whose last checkpoint before the last step is to be resumed."""
    history: str | None = None
    """That job's."""

    @classmethod
    def current(cls) -> DryRun | None:
        asked = os.environ.get("SEEDBANK_DRY_RUN")
        return cls(**json.loads(asked)) if asked else None

    def saves_after(self, step: int, most_steps: float) -> bool:
        """A job that is shorter than the dry run saves in its own middle."""
        return self.save_after is not None and step == max(min(self.save_after, most_steps // 2), 1)

    def stop_if_over(self, step: int) -> None:
        if step >= self.stop_after:
            raise DryRunOver

    def may_resume(self, step: int, history: str | None) -> bool:
        return step < self.stop_after and history in (None, self.history)

    def report(self, **facts: object) -> None:
        """To the command. An empty answer says that a trainer has started, and replaces none."""
        Path(self.folder).mkdir(parents=True, exist_ok=True)
        file = Path(self.folder, "answer.json")
        with contextlib.suppress(FileExistsError), file.open("w" if facts else "x") as answer:
            json.dump(facts, answer)


@contextlib.contextmanager
def ending_early(dry_run: DryRun | None) -> Iterator[None]:
    """Around a training. The trainer then ends the process, since the script would go on to save."""
    if not dry_run:
        yield
        return
    dry_run.report()
    try:
        with contextlib.suppress(DryRunOver):
            yield
    except InexactError as refusal:
        dry_run.report(refusal=str(refusal))
        raise

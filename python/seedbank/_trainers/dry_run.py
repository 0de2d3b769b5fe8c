"""A job's side of `seedbank check` and `replay`, which run a few steps in a scratch folder."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

from seedbank._trainers.folder.format import Format
from seedbank.errors import CheckpointError, InexactError

EPOCH_END, EVALUATION = "the end of an epoch", "an evaluation"


class DryRunOver(BaseException):
    """Ends the training loop at once, and past the handlers that are there for errors."""


@dataclasses.dataclass(frozen=True)
class DryRun:
    """Holds what the command asks of the job, and mirrors `DryRun` in `src/cli/dry_run.rs`.

    A step number here counts the steps that are done.
    """

    folder: str
    stop_after: int
    save_after: int | None = None
    checkpoint: str | None = None
    replayed: str | None = None
    """The folder of a job whose last checkpoint before the last step is to be resumed."""
    history: str | None = None
    """The history of the job that is replayed."""

    @classmethod
    def current(cls) -> DryRun | None:
        """Returns the dry run that SEEDBANK_DRY_RUN describes, or None in an ordinary job."""
        asked = os.environ.get("SEEDBANK_DRY_RUN")
        return cls(**json.loads(asked)) if asked else None

    def saves_after(self, step: int, most_steps: float) -> bool:
        """Returns whether to save after this step. A job shorter than the dry run saves midway."""
        return self.save_after is not None and step == max(min(self.save_after, most_steps // 2), 1)

    def stop_if_over(self, step: int, unreached: Iterable[str], *, is_rank_zero: bool) -> None:
        """`unreached` names what the job has and these steps have not come to, such as an evaluation."""
        if step >= self.stop_after:
            if is_rank_zero and self.save_after is None:
                self.report(unreached=sorted(unreached))
            raise DryRunOver

    def nearest(self, format: Format, checkpoints: Iterable[Path]) -> str | None:
        """Finds the last of the job's checkpoints from which a replay can start."""
        usable = {}
        for path in sorted(checkpoints):
            # An earlier one does as well as one that is damaged.
            with contextlib.suppress(CheckpointError):
                found = format.describe(path)
                if (
                    found.is_resumable
                    and found.step < self.stop_after
                    and found.history == self.history
                ):
                    usable[found.step] = str(path)
        return usable[max(usable)] if usable else None

    def report(self, **facts: object) -> None:
        """Writes the answer that the command reads.

        An empty answer says that a trainer has started, and never replaces an earlier one.
        """
        Path(self.folder).mkdir(parents=True, exist_ok=True)
        file = Path(self.folder, "answer.json")
        with contextlib.suppress(FileExistsError), file.open("w" if facts else "x") as answer:
            json.dump(facts, answer)


@contextlib.contextmanager
def ending_early(dry_run: DryRun | None) -> Iterator[None]:
    """Wraps a training, so that `DryRunOver` ends it and a refusal is reported to the command."""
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


@contextlib.contextmanager
def ending_process(dry_run: DryRun | None) -> Iterator[None]:
    """Ends a dry run's process with the block. Even a `finally` of the script's might save its model."""
    if not dry_run:
        yield
        return
    code = 1
    try:
        yield
        code = 0
    except BaseException:
        traceback.print_exc()
        raise
    finally:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)

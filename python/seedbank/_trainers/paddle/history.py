"""Saving a fit, resuming it, and holding the resume against what the job did before."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

import numpy as np

from seedbank._base import verdict
from seedbank._base.exactness import asked_branch
from seedbank._base.log import tell
from seedbank._local.states import describe_environment
from seedbank._run import Run, seat_of
from seedbank._streams import Streams, exactness_of
from seedbank._trainers.paddle.folder import Folder, Record
from seedbank._trainers.paddle.ranks import Ranks
from seedbank._trainers.paddle.state import JobState, spell
from seedbank.errors import CheckpointError, InvalidArgumentError

_TIMEOUT = 600.0
_KEPT_BY_THE_SERVER = 3
_ROUNDING = 1e-3
_NEEDED = "model", "loss", "parameters", "optimizer"


@dataclasses.dataclass
class Position:
    """Says where the next step begins."""

    step: int = 0
    epoch: int = 0
    sample: int = 0
    """It counts the samples of this epoch that have been trained on."""
    has_stopped: bool = False
    """Whether early stopping has ended the training."""


class History:
    """Every rank calls each method. Only rank 0 reads and writes the folder."""

    def __init__(self, folder: Folder, streams: Streams, ranks: Ranks) -> None:
        self._folder = folder
        self._streams = streams
        self._ranks = ranks
        self._seat = seat_of(streams) if isinstance(streams, Run) else None
        if self._seat and self._seat.membership != (ranks.own, ranks.count):
            raise InvalidArgumentError(
                f"the run has {self._seat.membership[1]} members and the model {ranks.count} ranks; "
                "join without member= and members="
            )
        self.saved = ranks.decided(folder.last)
        """It is the checkpoint to resume from, until `resume` is done with it."""
        self._branch = asked_branch() or (self.saved and self.saved["branch"])
        self.is_new = not self.saved or self._branch != self.saved["branch"]
        """Whether a history begins here, which then needs a checkpoint before its first step."""
        self._settings: dict[str, Any] = {}
        self._expected: dict[int, Record] = {}
        self._checks: list[verdict.Check] = []
        self._changes: list[str] = []
        """These can explain a difference of rounding."""
        self._steering: list[str] = []
        """These can explain any difference."""
        self._resumed_at = 0

    def resume(self, state: JobState, settings: dict[str, Any]) -> Position:
        """Puts the job where the checkpoint has it, or else gives every rank the first one's model."""
        saved, position = self.saved, Position()
        if not saved:
            if self._ranks.count > 1:
                state.load(self._ranks.decided(state.save))
        else:
            position = Position(**{it.name: saved[it.name] for it in dataclasses.fields(Position)})
            self._resumed_at = position.step
            self._checks = [verdict.matched("an intact checkpoint")]
            self._compare(saved, settings)
            self._put_back(saved, state)
            self._steering = _changes(saved["hyperparameters"], state.hyperparameters())
        self._settings = settings | {"the seed": self._streams.root_seed}
        if self.is_new:
            self._begin_anew(position.step)
            if saved and self._branch != saved["branch"] and self._ranks.own == 0:
                tell(f"the branch {self._branch} begins at step {position.step}")
            return dataclasses.replace(position, has_stopped=False)
        records = self._ranks.decided(self._folder.records)
        self._expected = {step: it for step, it in records.items() if step >= position.step}
        if not self._expected:
            self.conclude(position.step)
        return position

    def save(self, position: Position, state: JobState) -> None:
        label = f"step-{position.step}"
        run = self._seat and self._seat.checkpoints.take(
            label, _KEPT_BY_THE_SERVER, (), _TIMEOUT, reuses_label=True
        )
        rest = {"settings": self._settings, "environment": _environment(), "branch": self._branch}
        rest |= dataclasses.asdict(position) | {
            "run": run,
            "hyperparameters": state.hyperparameters(),
        }
        self._ranks.decided(lambda: self._folder.save(rest | {"state": state.save()}))

    def note(self, step: int, record: Record) -> None:
        """Compares a step with its record if it has one, and otherwise records it."""
        expected = self._expected.pop(step, None)
        # As texts, since a NaN is not equal to itself.
        if expected is not None and json.dumps(expected) != json.dumps(record):
            self._differ(step, expected, record)
        elif expected is not None:
            if not self._expected:
                self.conclude(step + 1)
            return
        if self._ranks.own == 0:
            self._folder.record(step, record)

    def conclude(self, step: int) -> None:
        """Gives the verdict on a resume that has got to this step, unless it has been given."""
        if not self._checks:
            return
        first, last = self._resumed_at, step - 1
        if last < first:
            self._checks.append(
                verdict.not_checked("a repeated step", "none was recorded after it")
            )
        else:
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            self._checks.append(verdict.matched(f"{steps} as recorded before"))
        checks, self._checks = self._checks, []
        self._judge(*checks)

    def _compare(self, saved: dict[str, Any], settings: dict[str, Any]) -> None:
        # A run that was given no seed takes the checkpoint's.
        seed = self._seat.checkpoints.given_seed if self._seat else self._streams.root_seed
        if seed is not None or not saved["run"]:
            settings = settings | {"the seed": self._streams.root_seed if seed is None else seed}
        if (changes := _changes(saved["settings"], settings)) and not self.is_new:
            self._judge(verdict.differed(f"{verdict.listed(changes, '; ')}; resume with the same"))
            self.is_new = True
        self._changes = _changes(saved["environment"], _environment())

    def _put_back(self, saved: dict[str, Any], state: JobState) -> None:
        left = self._ranks.broadcast(state.load(saved["state"]))
        for path, reason in left.items():
            if path[0] in _NEEDED:
                raise CheckpointError(
                    f"the checkpoint of step {saved['step']} does not fit {spell(path)}: {reason}; "
                    "resume with the same model and optimizer, or give another folder"
                )
        self._changes += [f"{spell(path)} was not put back: {it}" for path, it in left.items()]
        if self._seat and saved["run"]:
            self._seat.checkpoints.restore(saved["run"], "keep_shared", _TIMEOUT, warns=False)
        elif self._seat or saved["run"]:
            reason = "only one of the two jobs has joined a run"
            self._checks.append(verdict.not_checked("the run's generators", reason))

    def _differ(self, step: int, expected: Record, record: Record) -> None:
        is_near = len(expected) == len(record) and bool(np.allclose(expected, record, _ROUNDING, 0))
        parts = zip(("learning rate", "gradient"), expected, record)
        part = "losses" if expected[2:] != record[2:] else next(n for n, a, b in parts if a != b)
        problem = (
            f"step {step} differs in its {part} from the record of before the resume; the code or "
            "the data have changed, or training depends on something that no checkpoint holds"
        )
        self._judge(verdict.differed(problem, self._steering + self._changes * is_near))
        self._begin_anew(step)

    def _begin_anew(self, step: int) -> None:
        self._expected, self._checks = {}, []
        self._ranks.decided(lambda: self._folder.forget_records(step))

    def _judge(self, *checks: verdict.Check) -> None:
        verdict.judge(
            checks,
            exactness_of(self._streams),
            is_rank_zero=self._ranks.own == 0,
            step=self._resumed_at,
            changes=self._steering + self._changes,
        )


def _environment() -> dict[str, str]:
    return describe_environment() | {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "unset")}


def _changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = (name for name, it in then.items() if now.get(name, it) != it)
    return [f"{name} was {then[name]} and is now {now[name]}" for name in changed]

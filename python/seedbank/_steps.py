"""What a job's records say of its steps."""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any

from seedbank import _native
from seedbank._base import checked
from seedbank._client.credentials import StrPath
from seedbank.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Holds the losses, checkpoints and resumes that `steps` returns. Steps count from 0."""

    losses: dict[int, float]
    """Maps each step to its loss, which is the mean over the step's slots."""
    checkpoints: list[int]
    """Lists, for each checkpoint, the step that a resume from it takes first."""
    resumes: list[int]
    is_finished: bool
    logs_from: int | None
    """The number under which the trainer logs the loss of step 0."""
    history: str
    other_histories: list[str]


@dataclasses.dataclass(frozen=True)
class Slot:
    """Describes one of the batches of a step, as `slots` returns it."""

    slot: int
    loss: float | None
    samples: list[int | str]
    """Lists indices into the dataset, or places in the stream. It is empty for a folded step."""


def steps(job: StrPath, *, history: str | None = None) -> Timeline:
    """Returns the timeline of the job in a folder, or of a run on SEEDBANK_ENDPOINT's server."""
    found = _read(job, None, history)
    return Timeline(
        {it["step"]: float(it["loss"]) for it in found["steps"] if it["loss"] is not None},
        found["checkpoints"],
        [it["step"] for it in found["resumes"]],
        found["is_finished"],
        found["logs_from"],
        found["history"],
        [it["history"] for it in found["other_histories"]],
    )


def slots(job: StrPath, step: int, *, history: str | None = None) -> list[Slot]:
    """Returns each slot of a step, with its loss and its samples. `job` is as for `steps`."""
    return [
        Slot(it["slot"], None if it["loss"] is None else float(it["loss"]), it["samples"])
        for it in _read(job, checked.integer("step", step), history)["slots"]
    ]


def _read(job: StrPath, step: int | None, history: str | None) -> Any:
    try:
        id = None if history is None else checked.integer("history", int(history, 16))
    except ValueError:
        raise InvalidArgumentError(f"{history!r} is not the id of a history") from None
    endpoint = os.environ.get("SEEDBANK_ENDPOINT") or "127.0.0.1:50051"
    return json.loads(_native.read_steps(os.fspath(job), step, id, endpoint))

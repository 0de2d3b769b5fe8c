"""What a job takes over from its checkpoint, and what it must have in common with it."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from seedbank._base import checked, world
from seedbank._base.exactness import Exactness, is_branching
from seedbank._base.warning import warn
from seedbank._local.states import LocalStates
from seedbank._local.tracker import Stream
from seedbank._trainers.saved import WITHOUT_OUR_PART, Saved
from seedbank._trainers.seeds import RoundSeed
from seedbank.errors import CheckpointError
from seedbank.torch._data.layout import why_not_resumable
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Position, Scopes
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule


class Resume:
    """Every rank makes one, and calls each method."""

    def __init__(self, saved: Any, exactness: Exactness, member: int) -> None:
        """`saved` is our part of the checkpoint, which a stock one lacks."""
        self.saved = None if saved is None else Saved.of(saved)
        self.is_branch: bool = world.broadcast(is_branching())
        self.differs = False
        """Whether the user has accepted that it will not go on as an unbroken job would."""
        self._exactness = exactness
        self._member = member
        if not self.saved:
            self.depart(
                "the checkpoint has no part of seedbank's, as when the stock Trainer or "
                "save_only_model has saved it, so the samples and the draws cannot go on where "
                "they were"
            )
        elif self.saved.is_torn:
            self.depart(
                "the checkpoint was saved in the middle of an update, so it holds part of a step; "
                "resume from an earlier one"
            )

    def depart(self, problem: str) -> None:
        if not self.is_branch:
            self._exactness.breach_on_resume(problem, is_rank_zero=self._member == 0)
        self.differs = True

    def slots(self, accumulation: int) -> int | None:
        """The checkpoint's, if the same command has come back, perhaps on other ranks."""
        if self.is_branch or not (self.saved and self.saved.layout):
            return None
        slots, then = self.saved.layout["slots"], self.saved.accumulation
        is_same = slots % accumulation == 0 if then is None else then == accumulation
        return slots if is_same else None

    def threads(self) -> int | None:
        return self.saved.threads if self.saved and not self.is_branch else None

    def bookmark(self) -> str | None:
        return self.saved.bookmark if self.saved and not self.differs else None

    def check_layout(self, reader: Reader | None) -> None:
        if not (self.saved and reader):
            return
        if self.saved.layout and (
            problem := why_not_resumable(self.saved.layout, reader.describe())
        ):
            self.depart(problem)
        elif self.saved.data_seed not in (None, now := str(reader.seed.value)):
            self.depart(
                f"the checkpoint's data had the seed {self.saved.data_seed}, and this job's have "
                f"{now}, so the samples will not be those of an unbroken run; resume with the same "
                "data_seed"
            )

    def why_other_data(self, reader: Reader, scopes: Scopes) -> str | None:
        """A hook may steer a dataset, and has not run yet. So the first slot can vouch for it too."""
        assert self.saved and self.saved.slots_read
        for slot in self.saved.slots_read:
            position = Position(slot["epoch"], slot["step_in_epoch"], slot["step"])
            step = next(reader.read(position, scopes, Schedule(1), self.bookmark()), None)
            contents = step.passes[0].contents if step and step.passes else None
            found = slot_read(position, contents) if contents else {}
            if world.broadcast(
                any(found.get(it, False) == slot.get(it) for it in ("samples", "batch"))
            ):
                return None
        return (
            f"the samples that step {self.saved.slots_read[0]['step']} trained on are not the same "
            "when they are read again, as happens to a dataset that is listed from a set or a folder"
        )

    def restore_generators(self, states: LocalStates, membership: tuple[int, int]) -> None:
        """From the checkpoint itself. After a resize, only a state that all ranks shared is known."""
        member, members = membership
        saved = self.saved.generators if self.saved else None
        streams, problem = _private(states), None
        if saved is None:
            is_restored = not self.saved or self.saved.checkpoint
            lacking = [] if is_restored else list(streams)
        else:
            is_known = len(saved) == members or all(it == saved[0] for it in saved)
            own = saved[member % len(saved)] if saved else {}
            streams = _private(states, expecting=own)
            lacking = sorted(own.keys() ^ streams.keys())
            if not is_known:
                problem = (
                    f"each of {len(saved)} ranks had its own state of {sorted(own)}, which "
                    f"{members} ranks cannot go on with; resume on {len(saved)}, or draw in scopes"
                )
            for name in own.keys() & streams.keys() if is_known else ():
                _put_back(name, streams[name], own[name])
        if lacking:
            problem = f"the generators {lacking} are registered in only one of the checkpoint and this job"
        if problem := next(filter(None, world.gather(problem)), None):
            self.depart(problem)


def agreed_seed(given: int | None, round: int, resume: Resume | None, *, is_rank_zero: bool) -> RoundSeed:
    """The checkpoint's, or else rank 0's."""
    if not (resume and resume.saved):
        seed = checked.seed(torch.initial_seed() if given is None else given)
        return world.broadcast(RoundSeed(seed, round))
    saved = resume.saved.seed
    if given is not None and (asked := world.broadcast(checked.seed(given))) != saved.given:
        if resume.is_branch:
            return saved.replaced_by(asked)
        if is_rank_zero:
            warn(
                f"training goes on with the checkpoint's seed {saved.given}, not with {given}; "
                "SEEDBANK_BRANCH=1 would take the new one"
            )
    return saved


def slot_read(position: Position, contents: Contents) -> dict[str, Any]:
    """A hook may steer the collator, and a sample may hold a time that it drops. So either counts."""
    checksums = {"samples": f"{contents.of_samples():016x}", "batch": str(contents.checksum)}
    return dataclasses.asdict(position) | checksums


def generators_in(states: LocalStates) -> dict[str, str]:
    encoded = {name: it.local.encode(it.get()) for name, it in _private(states).items()}
    return {name: base64.b64encode(it).decode() for name, it in encoded.items()}


def _private(states: LocalStates, expecting: Mapping[str, str] = {}) -> dict[str, Stream]:
    """A default generator's name has no slash. The stock class saves those."""
    return {name: it for name, it in states.streams(expecting).items() if "/" in name}


def _put_back(name: str, stream: Stream, state: str) -> None:
    try:
        stream.set(stream.local.decode(base64.b64decode(state)))
    except (ValueError, TypeError, KeyError, RuntimeError) as cause:
        raise CheckpointError(f"{name} refuses its state ({cause}); {WITHOUT_OUR_PART}") from None

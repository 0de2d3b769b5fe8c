"""A job's training data: taking over the trainer's loader, and finding the place in it again."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._base.verdict import Check, differed, matched, not_checked
from seedbank._trainers import loaders
from seedbank._trainers.options import Options
from seedbank._trainers.plan import Plan, count_slots, slots_within
from seedbank._trainers.resume import Resume
from seedbank._trainers.seeds import RoundSeed
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.layout import Layout, why_not_resumable
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.step import Pass, Position, Scopes, Step
from seedbank.torch._records.contents import Contents
from seedbank.torch._records.schedule import Schedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Offer:
    """A trainer's loader, and what the trainer knows about it."""

    loader: Any
    accumulation: int
    as_one_rank: Callable[[], Any]
    """It makes the loader again, while the trainer says that there is one rank."""
    why_not_ours: str | None = None
    data_seed: int | None = None
    limit: float = 1.0
    """It is as for `slots_within`."""
    is_sharded: bool = False
    is_as_saved: bool = True
    """It is False for a loader that is made for another epoch than the checkpoint's."""


class Feed:
    """Reads a job's steps, and keeps what a checkpoint must say of them. Every rank makes one."""

    def __init__(
        self,
        options: Options,
        exactness: Exactness,
        membership: tuple[int, int],
        seed: RoundSeed,
        resume: Resume | None,
    ) -> None:
        self._options = options
        self._exactness = exactness
        self._member, self._members = membership
        self._seed = seed
        self._resume = resume
        self._plan: Plan | None = None
        self._loader: Any = None
        self._first_slots = list(resume.saved.slots_read or ()) if resume and resume.saved else []
        """It has the slots that the checkpoint noted, or else the first one that was trained."""
        self._last_slot: tuple[Position, Contents] | None = None
        self._loaded_bookmark: str | None = None
        self._trained: Step | None = None

    @property
    def plan(self) -> Plan | None:
        """It is None where the loader is the stock class's."""
        return self._plan

    def count_slots(self, batch_size: int | None, accumulation: int) -> int:
        """Returns how many slots a full step has."""
        if (total := self._options.global_batch_size) is not None:
            return count_slots(total, batch_size)
        return (self._resume and self._resume.slots(accumulation)) or self._members * accumulation

    def lay_out(self, offer: Offer, *, has_started: bool) -> Plan | None:
        """Takes over the trainer's loader if it can. A job that `has_started` reads it from its top."""
        self._plan = self._last_slot = self._loader = None
        if has_started:
            self._first_slots, self._loaded_bookmark, self._trained = [], None, None
        if reason := offer.why_not_ours or loaders.why_not_readable(offer.loader):
            self._leave_to_trainer(reason)
            return None
        loader, reader = offer.loader, self._reader_for(offer, offer.loader)
        if reason := reader.why_split_by_rank():
            if not (whole := self._unsplit(offer, reader)):
                self._leave_to_trainer(reason)
                return None
            loader, reader = whole
        reader.check_ranks_agree()
        self._plan, self._loader = Plan(reader, offer.accumulation, offer.limit), loader
        if (resume := self._resume) and resume.saved and offer.is_as_saved:
            self._check_layout(reader, resume)
            if not has_started:
                self._loaded_bookmark = None if resume.differs else resume.saved.bookmark
                reader.restore(self._loaded_bookmark)
        return self._plan

    def read(
        self,
        position: Position,
        scopes: Scopes,
        recorded: Schedule,
        report: Callable[[Check], None],
    ) -> Iterator[Step]:
        """Yields what is left of the epoch."""
        assert self._plan
        return self._plan.reader.read(position, scopes, recorded, self._loaded_bookmark, report)

    def steered(self) -> dict[str, Any]:
        """Returns what a hook may steer. Workers that stay would never see such a change."""
        loader = self._loader
        if loader is None or (loader.num_workers and loader.persistent_workers):
            return {}
        return {"dataset": loader.dataset, "collator": loaders.plain_collator(loader)}

    def close(self) -> None:
        """Lets go of the loader, so that its workers end."""
        self._plan = self._loader = None

    def note_pass(self, step: Step, current: Pass) -> None:
        if current.slot == 0 and step.position and current.contents and not current.is_spare:
            self._last_slot = step.position, current.contents
            self._first_slots = self._first_slots or [_described(*self._last_slot)]

    def note_update(self, step: Step) -> None:
        self._loaded_bookmark, self._trained = None, step

    def forget_samples(self) -> None:
        """Drops the checkpoint's slots, for a resume whose data may be other ones."""
        self._first_slots = []

    def state_dict(self) -> dict[str, Any]:
        """Returns the fields of `Saved` that are about the data."""
        plan, last = self._plan, self._last_slot
        return {
            "layout": plan.reader.describe() if plan else None,
            "data_seed": str(plan.reader.seed.value) if plan else None,
            "accumulation": plan.accumulation if plan else None,
            "bookmark": self._trained.bookmark() if self._trained else self._loaded_bookmark,
            "slots_read": ([_described(*last)] if last else self._first_slots[:1])
            + self._first_slots[-1:],
        }

    def check_samples(self, scopes: Scopes, steer: Callable[[], bool]) -> Check | None:
        """Reads the checkpoint's last slot again. A stream does that as it finds its place.

        A hook may have steered the data since the job's first slot, which so is the second witness.
        `steer` puts back what is known of that, and says whether there was anything.
        """
        slots = self._first_slots
        is_indexed = self._plan and isinstance(self._plan.reader.source, Indexed)
        if not (slots and is_indexed):
            steer()
            return None
        has_last = self._reads_again(slots[0], scopes)
        has_first = has_last or self._reads_again(slots[-1], scopes)
        if (steer() and not has_last and self._reads_again(slots[0], scopes)) or has_last:
            return matched("the last samples as saved")
        last = f"the samples that step {slots[0]['step']} trained on"
        if has_first:
            return not_checked(
                "the data",
                f"{last} are now other ones, as a hook may have made them, while those of step "
                f"{slots[-1]['step']} are the same",
            )
        return differed(
            f"{last} are not the same when they are read again, as happens to a dataset that is "
            "listed from a set or a folder"
        )

    def _reads_again(self, slot: dict[str, Any], scopes: Scopes) -> bool:
        """A hook may steer the collator, and a sample may hold a time that it drops. So either counts."""
        assert self._resume
        position = Position(slot["epoch"], slot["step_in_epoch"], slot["step"])
        step = next(self.read(position, scopes, Schedule(1), self._resume.verifier.report), None)
        contents = step.passes[0].contents if step and step.passes else None
        found = _described(position, contents) if contents else {}
        return world.broadcast(
            any(found.get(it, False) == slot.get(it) for it in ("samples", "batch"))
        )

    def _leave_to_trainer(self, reason: str) -> None:
        for option in "global_batch_size", "split":
            if getattr(self._options, option) is not None:
                raise InvalidArgumentError(f"{option} cannot be kept, since {reason}")
        self._exactness.breach(
            "a resume may not give the same weights with the stock Trainer's order, draws and "
            f"gradient sum, and seedbank's do not apply since {reason}",
            is_rank_zero=self._member == 0,
        )

    def _unsplit(self, offer: Offer, split: Reader) -> tuple[Any, Reader] | None:
        """Returns the loader that one rank would get, if its sampler then has all ranks' samples."""
        loader = reader = None
        # The user's code may fail in any way where it finds one rank and a group of several.
        with contextlib.suppress(Exception):
            with world.alone():
                loader = offer.as_one_rank()
            reader = self._reader_for(offer, loader, is_alone=True)
        counts = [it and it.source.count_slots() for it in (split, reader)]
        shares, wholes = zip(*world.gather(counts))
        if not (reader and all(shares + wholes) and len(set(wholes)) == 1):
            return None
        # One that has learnt of the ranks in another way would give rank 0's share to all.
        is_whole = abs(wholes[0] - sum(shares)) < abs(wholes[0] - max(shares))
        return (loader, reader) if is_whole else None

    def _reader_for(self, offer: Offer, loader: Any, *, is_alone: bool = False) -> Reader:
        source = loaders.source_of(loader, self._options.reseed, self._options.split)
        if is_alone and isinstance(source, Indexed):
            source.list_alone()
        slots = self.count_slots(loaders.batch_size_of(loader), offer.accumulation)
        layout = Layout(
            slots,
            self._member,
            self._members,
            is_lockstep=True,
            limit=slots_within(offer.limit, slots, offer.accumulation, source.count_slots()),
            is_dealt_round=offer.is_sharded and self._options.fixed_sum,
        )
        seed, workers = self._seed.replaced_by(offer.data_seed), loaders.worker_options(loader)
        return Reader(source, seed, layout, workers, self._exactness)

    def _check_layout(self, reader: Reader, resume: Resume) -> None:
        saved = resume.saved
        assert saved
        if saved.layout and (problem := why_not_resumable(saved.layout, reader.describe())):
            resume.refute(problem)
        elif saved.data_seed not in (None, now := str(reader.seed.value)):
            resume.refute(
                f"the checkpoint's data had the seed {saved.data_seed}, and this job's have {now}, "
                "so the samples will not be those of an unbroken run; resume with the same data_seed"
            )


def _described(position: Position, contents: Contents) -> dict[str, Any]:
    checksums = {"samples": f"{contents.of_samples():016x}", "batch": str(contents.checksum)}
    return dataclasses.asdict(position) | checksums

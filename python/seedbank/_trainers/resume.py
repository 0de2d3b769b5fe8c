"""What a job takes over from its checkpoint."""

from __future__ import annotations

from typing import Any

import torch

from seedbank._base import checked, world
from seedbank._base.exactness import Exactness
from seedbank._base.verdict import differed, listed, matched, not_checked
from seedbank._base.warning import warn
from seedbank._trainers.saved import Saved
from seedbank._trainers.seeds import RoundSeed
from seedbank.torch._watch.verifier import Verifier


class Resume:
    """Our part of the checkpoint, and the verifier of all that follows. Every rank makes one."""

    def __init__(
        self,
        saved: Any,
        exactness: Exactness,
        membership: tuple[int, int],
        begun_branch: str | None,
    ) -> None:
        """`saved` is our part as it is stored, which a stock checkpoint lacks.

        `begun_branch` names the branch that a search has found to be the folder's job.
        """
        self.saved = ours = None if saved is None else Saved.of(saved)
        self.verifier = Verifier(
            exactness,
            membership,
            is_resume=True,
            saved=ours.fingerprints if ours else None,
            branch=ours.branch if ours else None,
            begun_branch=begun_branch,
        )
        if not ours:
            self.refute(
                "the checkpoint has no part of seedbank's, as when the stock Trainer or "
                "save_only_model has saved it, so the samples and the draws cannot go on where "
                "they were; to train exactly from there on, set SEEDBANK_BRANCH=1"
            )
        elif ours.is_torn:
            self.refute(
                "the checkpoint was saved in the middle of an update, so it holds part of a step; "
                "resume from an earlier one"
            )
        self.verifier.check_ranks()

    @property
    def is_branch(self) -> bool:
        return self.verifier.is_branch

    @property
    def differs(self) -> bool:
        """Whether the user has accepted that it will not go on as an unbroken job would."""
        return self.verifier.departures > 0

    def refute(self, problem: str) -> None:
        """Reports that the job cannot go on as an unbroken one would. Every rank calls it."""
        self.verifier.report(differed(problem))

    def check_digests(self, damaged: list[str]) -> None:
        """Takes the names of the checkpoint's files or entries whose digests do not match."""
        if damaged:
            self.refute(
                f"the checkpoint's {listed(damaged)} is not as it was saved, so it is damaged or "
                "was edited; resume from an earlier checkpoint"
            )
        elif self.saved and self.saved.digests is not None:
            self.verifier.report(matched("an intact checkpoint"))
        else:
            self.verifier.report(not_checked("the rest of the checkpoint", "it has no digests"))

    def slots(self, accumulation: int) -> int | None:
        """Returns the checkpoint's, if the same command has come back, perhaps on other ranks."""
        if self.is_branch or not (self.saved and self.saved.layout):
            return None
        slots, then = self.saved.layout["slots"], self.saved.accumulation
        is_same = slots % accumulation == 0 if then is None else then == accumulation
        return slots if is_same else None

    def threads(self) -> int | None:
        return self.saved.threads if self.saved and not self.is_branch else None


def agreed_seed(
    given: int | None, round: int, resume: Resume | None, *, is_rank_zero: bool
) -> RoundSeed:
    """Returns the checkpoint's seed, or else rank 0's. Every rank calls it."""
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
                "a new name in SEEDBANK_BRANCH would take the new one"
            )
    return saved

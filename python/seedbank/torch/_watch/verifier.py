"""The one place where a resume is compared with its checkpoint and with the job's records.

A resume computes again the steps between its checkpoint and the crash. So it can compare each with
its record, and needs no knowledge of what might have gone wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from seedbank._base import world
from seedbank._base.exactness import Exactness, asked_branch
from seedbank._base.log import tell
from seedbank._base.verdict import (
    Check,
    Outcome,
    Verdict,
    differed,
    judge,
    listed,
    matched,
    not_checked,
)
from seedbank._client.history import Repeated
from seedbank.torch._records.state import State
from seedbank.torch._watch import explanations
from seedbank.torch._watch.fingerprints import Fingerprints
from seedbank.torch._watch.settings import Settings

T = TypeVar("T")


# 1. Every rank calls each method with the same arguments, so that all stop or go on together. Where
#    only rank 0 knows a result, the method says so.
# 2. What is not as it was saved is refused, whatever else has changed.
# 3. A branch accepts any difference from its checkpoint, and none from its own records.
# 4. Once a difference is accepted, nothing more is checked and no log line is owed.
class Verifier:
    """Collects the checks of one start of a job, and gives them to `judge`."""

    def __init__(
        self,
        exactness: Exactness,
        membership: tuple[int, int],
        *,
        is_resume: bool,
        saved: Fingerprints | None = None,
        branch: str | None = None,
        begun_branch: str | None = None,
    ) -> None:
        """`branch` is the name under which the checkpoint's history was begun.

        A `begun_branch` has started from the checkpoint before, and stands in for SEEDBANK_BRANCH.
        """
        self._exactness = exactness
        self._member, self._members = membership
        self._saved = saved
        self.is_resume = is_resume
        # Members that share no process group cannot agree on a verdict.
        self._is_group = (world.membership() or (0, 1)) == membership
        asked = self.agreed(asked_branch) or begun_branch
        self.is_branch = is_resume and asked not in (None, branch)
        self.branch = asked or branch
        self.departures = 0
        """It counts the accepted differences, after each of which a new history must begin."""
        self.verdict = Verdict("branch", f"the branch {asked}") if self.is_branch else None
        """It is None until the resume has been judged."""
        self._step = 0
        self._settings: Settings = {}
        self._checks: list[Check] = []
        self._suspects: list[str] = []
        self._repeated: list[int] = []
        self._rank_dependence: list[str] = []
        self._owes_verdict = is_resume and self._is_group and not self.is_branch

    @property
    def is_resized(self) -> bool:
        return bool(self._saved and self._saved.ranks not in (None, self._members))

    @property
    def is_checking(self) -> bool:
        """Whether more checks of what was loaded would count."""
        return self._owes_verdict

    def agreed(self, decide: Callable[[], T]) -> T:
        """Returns what `decide` gives on rank 0."""
        if not self._is_group:
            return decide()
        decision: T = world.broadcast(decide() if self._member == 0 else None)  # type: ignore[assignment]
        return decision

    def begin(self, step: int, settings: Settings) -> None:
        """Says at which step training begins, and under which settings."""
        self._step, self._settings = step, settings

    def report(self, check: Check) -> None:
        """Takes a comparison with the checkpoint, and acts at once on a difference."""
        if check.outcome is not Outcome.DIFFERED:
            self._checks.append(check)
        elif self.is_branch:
            self.departures += 1
        else:
            self._depart(check)

    def suspect(self, names: Sequence[str]) -> None:
        """Takes what a refusal should name as a possible cause. Only rank 0's count."""
        self._suspects += [it for it in names if it not in self._suspects]

    def check_ranks(self) -> None:
        """Refuses another number of ranks if the checkpoint says that the job depends on it."""
        for reason in self._saved.rank_dependence if self._saved and not self.is_branch else ():
            self._rank_dependence.append(reason)
            if self.is_resized:
                self.report(self._resize_differed(reason))

    def note_rank_dependence(self, reason: str, *, begins_now: bool = False) -> None:
        """Takes a reason why the job depends on its number of ranks. A rank may call it alone.

        One that `begins_now` had no effect before the checkpoint, so an earlier resize did no harm.
        """
        if reason in self._rank_dependence:
            return
        self._rank_dependence.append(reason)
        if self.is_resized and not (self.is_branch or self.departures or begins_now):
            judge([self._resize_differed(reason)], self._exactness, is_rank_zero=self._member == 0)
        elif self._members > 1 and self._member == 0:
            tell(f"{reason}, so this job resumes exactly only on {self._members} ranks")

    def check_loaded(self, states: Sequence[State]) -> None:
        """Compares what was loaded with the checkpoint. Only rank 0 needs the `states`."""
        if not self._owes_verdict:
            return
        self.report(self.agreed(lambda: self._loaded(states)))

    def check_repeated(self, step: int, found: Repeated, *, is_thinned: bool) -> None:
        """Takes the comparison of a repeated step, or of the state before it, with its record."""
        if found.difference:
            self._depart(self.agreed(lambda: self._repeated_differed(found, is_thinned)))
        elif found.settings is not None and step not in self._repeated:
            self._repeated.append(step)

    def conclude(self, unchecked: Check | None = None) -> None:
        """Logs how far the resume is verified, unless that has been said."""
        owes_verdict, self._owes_verdict = self._owes_verdict, False
        if not owes_verdict:
            return
        checks = [*self._checks, *filter(None, [unchecked])]
        if steps := self._repeated:
            span = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
            checks.append(matched(f"{span} as recorded before"))
        elif not unchecked:
            checks.append(not_checked("the steps", "there is no record of a later step"))
        changes = explanations.changes(self._saved.settings if self._saved else {}, self._settings)
        self.verdict = judge(
            checks,
            self._exactness,
            is_rank_zero=self._member == 0,
            step=self._step,
            changes=[it.text for it in changes],
        )

    def fingerprints(self, step: int, state: State, hyperparameters: State) -> Fingerprints:
        """Returns what a checkpoint needs for the verifier of its resume."""
        known = self._members, tuple(self._rank_dependence), self.branch
        return Fingerprints(step, state, self._settings, hyperparameters, *known)

    def _depart(self, check: Check) -> None:
        self.verdict = judge([check], self._exactness, is_rank_zero=self._member == 0)
        self.departures, self._owes_verdict = self.departures + 1, False

    def _loaded(self, states: Sequence[State]) -> Check:
        what = "the model and the optimizer"
        if not (self._saved and self._saved.state and any(states)):
            return not_checked(what, "there are no fingerprints of them to compare")
        if not (lost := self._saved.not_loaded(states)):
            return matched(f"{what} as saved")
        others = f" and {len(lost) - 1} more values as they were" if lost[1:] else " as it was"
        return differed(f"this resume has not got back {lost[0]}{others} at the checkpoint")

    def _repeated_differed(self, found: Repeated, is_thinned: bool) -> Check:
        assert found.difference
        then, now = found.settings or {}, self._settings
        problem = f"this resume differs from its own records in {found.difference.place}"
        if causes := explanations.explaining(found.difference, then, now, is_thinned=is_thinned):
            return differed(problem, causes)
        others = [it.text for it in explanations.changes(then, now)]
        why_not = (
            f"which these changes cannot explain: {listed(others, '; ')}"
            if others
            else "although no setting that steers training has changed"
        )
        sentences = [
            f"{problem}, {why_not}",
            "So the checkpoint lacks something that training depends on, or the data or the code differ",
        ]
        if self._suspects:
            sentences.append(f"The suspects are {listed(self._suspects)}")
        if self._saved and self.is_resized:
            sentences.append(f"The job had {self._saved.ranks} ranks and has {self._members}")
        return differed(". ".join(sentences))

    def _resize_differed(self, reason: str) -> Check:
        assert self._saved
        return differed(
            f"{reason}, so the job cannot go on with {self._members} ranks as it would have with "
            f"{self._saved.ranks}; resume on {self._saved.ranks}"
        )

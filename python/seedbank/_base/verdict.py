"""The checks of a resume, and the one function that acts on them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

from seedbank._base.exactness import Exactness, asked_branch, way_past
from seedbank._base.log import tell
from seedbank._base.warning import warn
from seedbank.errors import InexactResumeError

_MOST_LISTED = 5


class Outcome(enum.Enum):
    """How a check has ended."""

    MATCHED = enum.auto()
    DIFFERED = enum.auto()
    NOT_CHECKED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Check:
    """The result of comparing one thing with the checkpoint or with the job's records."""

    outcome: Outcome
    text: str
    """It says what has matched, what differs, or what was not checked and why."""
    explanations: Sequence[str] = ()
    """These changes of a setting can have caused the difference."""


class Verdict(NamedTuple):
    """How a resume that goes on was judged. `step.proto` lists the outcomes."""

    outcome: str
    text: str


def matched(what: str) -> Check:
    """`what` follows "it has", as in "the model as saved"."""
    return Check(Outcome.MATCHED, what)


def differed(problem: str, explanations: Sequence[str] = ()) -> Check:
    """`problem` is a sentence that ends in its remedy, if it has one."""
    return Check(Outcome.DIFFERED, problem, explanations)


def not_checked(what: str, reason: str) -> Check:
    """`reason` follows "since"."""
    return Check(Outcome.NOT_CHECKED, f"{what}, since {reason}")


# 1. A difference that no changed setting can cause stops the job, unless `exact=False` accepts it.
# 2. A difference that one can cause gets one warning, which names both.
# 3. Without a difference there is one log line. It says "verified" only if every check was made and
#    has matched, and no setting that steers training has changed.
def judge(
    checks: Sequence[Check],
    exactness: Exactness,
    *,
    is_rank_zero: bool,
    step: int = 0,
    changes: Sequence[str] = (),
) -> Verdict:
    """Turns the checks of the resume at `step` into a refusal, a warning or a log line."""
    difference = next((it for it in checks if it.outcome is Outcome.DIFFERED), None)
    if not difference:
        verdict = _summary(checks, step, changes)
        if is_rank_zero:
            tell(verdict.text)
        return verdict
    if difference.explanations:
        if is_rank_zero:
            warn(
                f"{difference.text}. That may be because {listed(difference.explanations, '; ')}. "
                "Training goes on in a new history"
            )
    elif exactness.is_required:
        name = asked_branch()
        branch = (
            f"give SEEDBANK_BRANCH another name than {name}" if name else "set SEEDBANK_BRANCH=1"
        )
        raise InexactResumeError(
            f"{difference.text}. If this resume is meant to differ, {branch}, which begins a new "
            f"history. {way_past()}"
        )
    else:
        exactness.accept(difference.text, is_rank_zero=is_rank_zero)
    return Verdict("differs", difference.text)


def listed(names: Sequence[str], separator: str = ", ") -> str:
    """Joins the first few names, and counts the others."""
    more = len(names) - _MOST_LISTED
    return separator.join(names[:_MOST_LISTED]) + (
        f"{separator}and {more} more" if more > 0 else ""
    )


def _summary(checks: Sequence[Check], step: int, changes: Sequence[str]) -> Verdict:
    found = [it.text for it in checks if it.outcome is Outcome.MATCHED]
    left = [it.text for it in checks if it.outcome is Outcome.NOT_CHECKED]
    resume, has = (
        f"the resume at step {step}",
        ", and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]])),
    )
    if found and not (left or changes):
        return Verdict("verified", f"{resume} is verified: it has {has}")
    sentences = [f"{resume} has {has}" if found else f"{resume} cannot be checked"]
    if changes:
        sentences.append(f"The steps to come may differ, since {listed(changes, '; ')}")
    if left:
        sentences.append(f"Not checked: {'; '.join(left)}")
    return Verdict("not verified", ". ".join(sentences))

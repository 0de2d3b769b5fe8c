"""What becomes of a job that cannot be exact."""

from __future__ import annotations

import os

from seedbank._base.warning import warn
from seedbank.errors import InexactError, InexactResumeError, InvalidArgumentError

_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


class Exactness:
    """It stops the job, unless the user has accepted that. Then it warns, once for each cause."""

    def __init__(self, exact: bool | None = None) -> None:
        if not isinstance(exact, bool | None):
            raise InvalidArgumentError(f"exact is True or False, not {exact!r}")
        self.is_required = _switch("SEEDBANK_EXACT", True) if exact is None else exact
        self._said: set[str] = set()

    def breach(self, problem: str, *, is_rank_zero: bool = True) -> None:
        """`problem` ends in its remedy, if it has one. Of several ranks, one `is_rank_zero`."""
        if self.is_required:
            raise InexactError(f"{problem}. To go on without exact results, give exact=False")
        self._accept(problem, is_rank_zero)

    def breach_on_resume(self, problem: str, *, is_rank_zero: bool = True) -> None:
        """As `breach`, for what would be fine in a resume that is meant to differ."""
        if is_branching():
            return
        if self.is_required:
            raise InexactResumeError(
                f"{problem}. If this resume is meant to differ, set SEEDBANK_BRANCH=1, which begins "
                "a new history. To go on without exact results, give exact=False"
            )
        self._accept(problem, is_rank_zero)

    def _accept(self, problem: str, is_rank_zero: bool) -> None:
        if is_rank_zero and problem not in self._said:
            self._said.add(problem)
            warn(problem)


def is_branching() -> bool:
    return _switch("SEEDBANK_BRANCH", False)


def _switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in _SWITCHES:
        raise InvalidArgumentError(f"{name} is {os.environ[name]!r}; give 1 or 0")
    return _SWITCHES.get(value, default)

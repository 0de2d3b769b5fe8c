"""What becomes of a job that cannot be exact."""

from __future__ import annotations

import os

from seedbank._base.warning import warn
from seedbank.errors import InexactError, InvalidArgumentError

_SWITCHES = {"1": True, "true": True, "yes": True, "on": True}
_SWITCHES |= {"0": False, "false": False, "no": False, "off": False}


class Exactness:
    """Stops a job that cannot be exact. If the user has accepted that, it warns once for a cause."""

    def __init__(self, exact: bool | None = None) -> None:
        if not isinstance(exact, bool | None):
            raise InvalidArgumentError(f"exact is True or False, not {exact!r}")
        self.is_required = _is_exact_by_default() if exact is None else exact
        self._said: set[str] = set()

    def breach(self, problem: str, *, is_rank_zero: bool = True) -> None:
        """Raises `InexactError` or warns. `problem` ends in its remedy, if it has one."""
        if self.is_required:
            raise InexactError(f"{problem}. {way_past()}")
        self.accept(problem, is_rank_zero=is_rank_zero)

    def accept(self, problem: str, *, is_rank_zero: bool) -> None:
        """Warns of a problem on rank 0, unless it has done so before."""
        if is_rank_zero and problem not in self._said:
            self._said.add(problem)
            warn(problem)


def way_past() -> str:
    """Returns the sentence that ends a refusal, with the option as this job's user would give it."""
    option = "--exact false" if "SEEDBANK_EXEC" in os.environ else "exact=False"
    return f"To go on without exact results, give {option}"


def asked_branch() -> str | None:
    """Returns the name in SEEDBANK_BRANCH. All the ways to say yes are the name `1`."""
    name = os.environ.get("SEEDBANK_BRANCH", "").strip()
    if name.lower() in _SWITCHES:
        return "1" if _SWITCHES[name.lower()] else None
    return name or None


def _is_exact_by_default() -> bool:
    given = os.environ.get("SEEDBANK_EXACT", "")
    if (value := given.strip().lower()) and value not in _SWITCHES:
        raise InvalidArgumentError(f"SEEDBANK_EXACT is {given!r}; give 1 or 0")
    return _SWITCHES.get(value, True)

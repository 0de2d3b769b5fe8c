"""Which steps are recorded."""

from __future__ import annotations

import dataclasses
import os
import re

from seedbank._base import checked
from seedbank.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Answers `step in schedule` for the steps that are recorded. By default there are none."""

    every: int = 0
    traced: frozenset[int] = frozenset()
    first: int = 0
    """The job's step that is meant when step 0 is asked for."""

    @classmethod
    def of(cls, every: int) -> Schedule:
        """Returns a schedule of every `every`th step, and the steps that SEEDBANK_TRACE lists."""
        listed = os.environ.get("SEEDBANK_TRACE", "")
        if not re.fullmatch(r"[0-9,\s]*", listed):
            raise InvalidArgumentError(
                f"SEEDBANK_TRACE is {listed!r}; give a step's number, or several with commas"
            )
        traced = frozenset(map(int, re.findall("[0-9]+", listed)))
        return cls(checked.integer("number of steps between records", every), traced)

    def __contains__(self, step: int) -> bool:
        step += self.first
        return step in self.traced or (self.every > 0 and step % self.every == 0)

    def counted_from(self, first: int) -> Schedule:
        return dataclasses.replace(self, first=first)

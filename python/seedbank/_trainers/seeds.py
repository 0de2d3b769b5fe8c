"""The seed of a training, which differs when the same model is trained again from step 0."""

from __future__ import annotations

import dataclasses

from seedbank._base import checked
from seedbank._local.scope import derive


@dataclasses.dataclass(frozen=True)
class RoundSeed:
    """Gives the user's seed to the first training, and one derived from it to each later one."""

    given: int
    round: int
    """How many trainings came before this one."""

    @property
    def value(self) -> int:
        if not self.round:
            return self.given
        return derive(self.given, "trainer/round", self.round).seed

    def replaced_by(self, given: int | None) -> RoundSeed:
        return self if given is None else RoundSeed(checked.seed(given), self.round)

"""What a job is told: by the user, and by its trainer."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from seedbank._base.exactness import Exactness
from seedbank.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Options:
    """What our trainers take beside the stock arguments."""

    global_batch_size: int | None
    fixed_sum: bool
    reseed: Any
    watch_every: int
    exact: bool | None
    split: Any

    def exactness(self) -> Exactness:
        if self.exact and not self.fixed_sum:
            raise InvalidArgumentError("fixed_sum=False cannot be exact, so leave out exact=True")
        return Exactness(self.exact if self.fixed_sum else False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """What a trainer is about to train."""

    model: Any
    """As it is wrapped for that."""
    optimizers: Sequence[Any]
    device: Any
    step: int
    settings: Mapping[str, object]
    """Those that may change the result. They can explain why a resume differs."""
    logs_from: int
    """The number under which the trainer logs the loss of step 0."""
    why_not_summed: str | None

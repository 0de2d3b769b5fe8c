"""What a job is told: by the user, and by its trainer."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from seedbank._base.exactness import Exactness
from seedbank.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class Options:
    """What our trainers take beside the stock arguments."""

    global_batch_size: int | None = None
    fixed_sum: bool = True
    reseed: Any = ()
    watch_every: int = 1
    exact: bool | None = None
    split: Any = None

    def exactness(self) -> Exactness:
        if self.exact and not self.fixed_sum:
            raise InvalidArgumentError("fixed_sum=False cannot be exact, so leave out exact=True")
        return Exactness(self.exact if self.fixed_sum else False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trained:
    """What a trainer is about to train."""

    model: Any
    """It is inside any wrappers, such as DDP."""
    optimizers: Sequence[Any]
    device: Any
    step: int
    settings: Mapping[str, object]
    """These may change the result, and so can explain why a resume differs."""
    logs_from: int
    """The trainer logs the loss of step 0 under this number."""
    why_not_summed: str | None
    saved_tensors: Callable[[], Sequence[Any]]
    """It loads the tensors in our part of the checkpoint that is being resumed."""

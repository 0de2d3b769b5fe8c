"""Takes the place of Lightning's fetcher, which reads an epoch from its top."""

from __future__ import annotations

import collections
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from seedbank._trainers.job import Job
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.step import Pass, Position, Step


@dataclasses.dataclass
class Batch:
    """One of Lightning's, and the passes that it stands for."""

    step: Step
    passes: Sequence[Pass]
    is_idle: bool = False
    """The other ranks leave it no pass. Its hooks get a copy of another batch."""
    is_computed: bool = False
    ending: tuple[Any, Any, int] | None = None
    """What the module's `on_train_batch_end` gets."""
    has_ended: bool = False


class Fetcher:
    def __init__(self, job: Job, begin: Callable[[Batch], None]) -> None:
        self.done = False
        self._job = job
        self._begin = begin
        self._steps: Iterator[Step] = iter(())
        self._waiting: collections.deque[Batch] = collections.deque()

    def seek(self, position: Position) -> None:
        self._steps = self._job.read(position)

    def __next__(self) -> tuple[Any, int, int]:
        if not self._waiting:
            self._waiting += self._batches_of(next(self._steps))
        batch = self._waiting.popleft()
        # Only by looking ahead can we tell that a stream has ended.
        if not self._waiting and (following := next(self._steps, None)):
            self._waiting += self._batches_of(following)
        self.done = not self._waiting
        self._begin(batch)
        return batch.passes[0].batch, 0, 0

    def _batches_of(self, step: Step) -> list[Batch]:
        assert self._job.plan
        batches = []
        for passes in self._job.plan.batches_of(step):
            needs_all = len(passes) > 1 or (self._job.sum and step.slots > 1)
            if needs_all and any(it.batch is None for it in passes):
                raise InvalidArgumentError(
                    f"a batch of step {step.number} is None, for which Lightning would skip other "
                    "slots too; let the collator return a batch whose loss counts for nothing"
                )
            if passes:
                batches.append(Batch(step, passes))
            else:
                last = step.passes[-1]
                idle = Pass(last.slot, copy.deepcopy(last.batch), is_spare=True)
                batches.append(Batch(step, [idle], is_idle=True))
        return batches

"""How a trainer's steps are made of slots, passes and batches.

A batch is what the user's hooks and counters see, and a step has as many as the user's own
accumulation says, on any number of ranks. The passes that fill the global batch are hidden in them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from seedbank._base import checked
from seedbank._base.tree import share
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout
from seedbank.torch._data.reader import Reader
from seedbank.torch._data.sources import Epoch
from seedbank.torch._data.step import Pass, Step


@dataclasses.dataclass(frozen=True)
class Plan:
    """Converts between a reader's slots and the batches that a trainer counts."""

    reader: Reader
    accumulation: int
    """The number of batches in a full step, as the user has set it."""
    limit: float
    """Limits an epoch to a number of batches if it is an int, and otherwise to a fraction."""

    def begin_epoch(self, epoch: int, *, is_forecast: bool = False) -> None:
        """Makes the counts those of that epoch, since a sampler's may differ in length."""
        reader = self.reader
        count = reader.source.count_slots_in(
            Epoch(reader.seed.value, epoch), begins=not is_forecast
        )
        limit = slots_within(self.limit, self.layout.slots, self.accumulation, count)
        reader.fix_length(count, limit)

    @property
    def layout(self) -> Layout:
        return self.reader.layout

    @property
    def passes(self) -> int:
        """The number of passes that each rank makes in a full step."""
        return self.layout.passes(self.layout.slots)

    def batches_in(self, slots: int) -> int:
        """Returns the batches in a step of so many slots. An epoch's last step may have fewer."""
        return -(-slots * self.accumulation // self.layout.slots)

    def batches_of(self, step: Step) -> list[Sequence[Pass]]:
        """Divides a step's passes among its batches.

        Where the ranks leave fewer passes than batches, some of the later batches have none.
        """
        count = self.batches_in(step.slots)
        shares = (share(len(step.passes), number, count) for number in range(count))
        return [step.passes[it.start : it.stop] for it in shares]

    def count(self, in_step: Callable[[int], int]) -> int:
        """Adds up `in_step` of each step's number of slots, over an epoch.

        Like `len`, it raises `TypeError` if the length is not known.
        """
        if (slots := self.reader.count_slots()) is None:
            raise TypeError("the training data has no length")
        steps, rest = divmod(slots, self.layout.slots)
        return steps * in_step(self.layout.slots) + in_step(rest)


def count_slots(global_batch_size: int, batch_size: int | None) -> int:
    """Returns the slots in a global batch, or raises `InvalidArgumentError` if that is uneven."""
    total = checked.integer("global batch size", global_batch_size, least=1)
    if batch_size is None:
        raise InvalidArgumentError(
            "global_batch_size needs batches of a known size, and the batch sampler has no "
            "batch_size; leave it out, and a step has a batch for each rank and accumulation step, "
            "which a resume keeps"
        )
    if total % batch_size:
        raise InvalidArgumentError(
            f"a global batch of {total} is not a whole number of batches of {batch_size}"
        )
    return total // batch_size


def largest_batch_size(global_batch_size: int, most: int) -> int:
    """Returns the largest batch size up to `most` that divides the global batch evenly."""
    total = checked.integer("global batch size", global_batch_size, least=1)
    return next(size for size in itertools.count(most, -1) if total % size == 0)


def slots_within(limit: float, slots: int, accumulation: int, in_epoch: int | None) -> int | None:
    """Returns the most slots in an epoch under `limit`, or None if that is not known.

    An int `limit` is a number of batches, and a float is a fraction of the epoch.
    """
    if isinstance(limit, int):
        return limit * slots // accumulation
    return None if in_epoch is None else int(in_epoch * limit)

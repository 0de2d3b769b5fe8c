"""Letting a subclass take a step's batches, and count their items, in a way of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.huggingface.library import accelerate
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import bypassed, overridden
from seedbank._trainers.state import classes
from seedbank.torch._data.step import Step


def is_own(trainer: Any) -> bool:
    methods = "get_batch_samples", "_get_num_items_in_batch"
    return any(classes.overrides(type(trainer), it) for it in methods)


def by_slots(
    trainer: Any, job: Job, step: Step, take: Callable[[Any], Any], batches: Iterator[Any]
) -> tuple[list[Any], Any]:
    """Has it `take` each batch alone, as on one rank, and adds the counts in the order of the slots.

    So it may draw, as GKD does to generate, and its count may be a fraction or a mean over the ranks.
    """
    samples, counts = [], {}
    for current, batch in zip(step.passes, batches):
        with job.preparing(step, current) as check, _alone(trainer):
            taken, count = take(batch)
            check(count, f"{type(trainer).__name__}'s count of a step's items")
        if len(taken) != 1:
            raise bypassed("a batch was loaded")
        samples += taken
        if not current.is_spare:
            counts[current.slot] = count
    if count is None:
        return samples, None
    count = torch.as_tensor(count, device=trainer.args.device)
    by_slot = count.new_zeros(step.slots, dtype=torch.float64)
    for slot, it in counts.items():
        by_slot[slot] = it
    # Only one rank has a slot's count, so that sum is exact.
    total = trainer.accelerator.reduce(by_slot, "sum").sum()
    return samples, total.to(count.dtype).reshape(count.shape)


@contextlib.contextmanager
def _alone(trainer: Any) -> Iterator[None]:
    """Has Accelerate find one rank, so that its gathers and sums return what they are given."""
    one = {"num_processes": 1, "distributed_type": accelerate.DistributedType.NO}
    with (
        overridden(trainer.accelerator.state, num_processes=1),
        overridden(accelerate.PartialState(), **one),
    ):
        yield

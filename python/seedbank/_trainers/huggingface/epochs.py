"""The stock loop takes the first epoch's length for all, and a sampler's may differ."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from seedbank._trainers.job import Job
from seedbank._trainers.plan import Plan
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.step import Position

_MOST_FORECAST = 10_000


def forecast(plan: Plan, args: Any, planned: tuple[Any, ...]) -> tuple[Any, ...]:
    """Corrects the epochs and the steps among what `set_initial_training_values` returns."""
    epochs, *rest, steps = planned
    source = plan.reader.source
    if not (isinstance(source, Indexed) and source.has_sampler and source.count_slots()):
        return planned
    if args.max_steps > 0:
        # The loop ends with that step, however short the epochs turn out to be.
        return max(epochs, steps), *rest, steps
    lengths = []
    for epoch in range(min(epochs, _MOST_FORECAST)):
        plan.begin_epoch(epoch, is_forecast=True)
        lengths.append(plan.count(bool))
    plan.begin_epoch(0, is_forecast=True)
    if len(lengths) == epochs and set(lengths) != {rest[0]}:
        steps = sum(lengths[:-1]) + math.ceil(lengths[-1] * (args.num_train_epochs - epochs + 1))
    return epochs, *rest, steps


def first_position(job: Job, args: Any, step: int) -> Position:
    """Of a training that begins at `step`."""
    assert job.plan
    plan, saved = job.plan, job.saved if job.resume and not job.resume.differs else None
    if plan.reader.count_slots() is None:
        saved = job.saved
    elif not (saved and saved.layout):
        epoch, done = divmod(step, max(plan.count(bool), 1))
        return Position(epoch, 0 if args.ignore_data_skip else done, step)
    epoch, done = (saved.epoch, step - saved.epoch_began_at) if saved else (0, step)
    plan.begin_epoch(epoch)
    is_open = saved and saved.is_epoch_open and done
    if plan.reader.count_slots() is not None and done >= plan.count(bool) and not is_open:
        epoch, done = epoch + 1, 0
    return Position(epoch, 0 if args.ignore_data_skip else done, step)


def run_epoch(job: Job, stock: Callable[..., Any], **keywords: Any) -> Any:
    plan = job.plan
    if plan and plan.reader.count_slots():
        keywords["steps_in_epoch"] = plan.count(plan.layout.passes)
        keywords["num_update_steps_per_epoch"] = plan.count(bool)
    return stock(**keywords)

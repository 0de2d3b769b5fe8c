"""Refusing the parts of Accelerate that count steps in their own way."""

from __future__ import annotations

import functools
import sys
from typing import Any

from seedbank.errors import InvalidArgumentError
from seedbank.torch._step import updates


def check() -> None:
    """Guards Accelerate's schedulers, and raises `InvalidArgumentError` if it accumulates."""
    if not (accelerate := sys.modules.get("accelerate")):
        return
    _guard_schedulers(accelerate)
    state = accelerate.state.GradientState()
    if state.num_steps > 1:
        raise InvalidArgumentError(
            f"Accelerate accumulates over {state.num_steps} batches, so it would divide each loss "
            "by that and skip updates; leave its gradient_accumulation_steps at 1, and give the "
            "loader more slots"
        )


@functools.cache
def _guard_schedulers(accelerate: Any) -> None:
    """Makes a prepared scheduler refuse to step once for each rank.

    It patches the class, since nothing leads from a model or an optimizer to its scheduler.
    """
    kind = accelerate.scheduler.AcceleratedScheduler
    stock = kind.step

    @functools.wraps(stock)
    def step(scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
        ranks = accelerate.PartialState().num_processes
        steps_for_each = scheduler.step_with_optimizer and not scheduler.split_batches
        if ranks > 1 and steps_for_each and any(map(updates.made_by, scheduler.optimizers)):
            raise InvalidArgumentError(
                f"Accelerate would move this scheduler on {ranks} times in a step, once for each "
                "rank; do not prepare it, but give it to register_for_checkpointing"
            )
        return stock(scheduler, *arguments, **keywords)

    kind.step = step

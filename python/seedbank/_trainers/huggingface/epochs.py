"""Where the stock loop is in its epochs. It takes the first one's length for all, and we do not."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from seedbank._trainers.plan import Plan
from seedbank._trainers.resume import Resume
from seedbank.torch._data.indexed import Indexed
from seedbank.torch._data.step import Position

_MOST_FORECAST = 10_000


class Epochs:
    """Follows the epochs of one `train`, from where its checkpoint left off."""

    def __init__(self) -> None:
        self.position = Position()
        """The epoch that is being read was taken up here."""
        self._has_begun = False
        self._is_open: bool | None = None

    def take_up(self, plan: Plan, resume: Resume | None, step: int) -> Position:
        """Finds the position of a training that begins at `step`."""
        self.position, self._has_begun = _first_position(plan, resume, step), False
        return self.position

    def begin(self, step: int) -> Position:
        if self._has_begun:
            self.position = Position(self.position.epoch + 1, 0, step)
        self._has_begun = self._is_open = True
        return self.position

    def end(self) -> None:
        self._is_open = False

    def is_whole_at(self, plan: Plan, step: int) -> bool:
        """Whether a resume from the end of this epoch, at `step`, begins with the next one."""
        is_sized = plan.reader.count_slots() is not None
        return is_sized and step - self.position.epoch_began_at >= plan.count(bool)

    def state_dict(self) -> dict[str, Any]:
        at = self.position
        return {
            "epoch": at.epoch,
            "epoch_began_at": at.epoch_began_at,
            "is_epoch_open": self._is_open,
        }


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


def run_epoch(plan: Plan | None, stock: Callable[..., Any], **keywords: Any) -> Any:
    if plan and plan.reader.count_slots():
        keywords["steps_in_epoch"] = plan.count(plan.layout.passes)
        keywords["num_update_steps_per_epoch"] = plan.count(bool)
    return stock(**keywords)


def _first_position(plan: Plan, resume: Resume | None, step: int) -> Position:
    saved, is_sized = resume.saved if resume else None, plan.reader.count_slots() is not None
    if is_sized and not (resume and saved and saved.layout and not resume.differs):
        return Position(*divmod(step, max(plan.count(bool), 1)), step)
    loop = saved.loop if saved else {}
    epoch, done = loop.get("epoch", 0), step - loop.get("epoch_began_at", 0)
    plan.begin_epoch(epoch)
    is_open = loop.get("is_epoch_open") and done
    if plan.reader.count_slots() is not None and done >= plan.count(bool) and not is_open:
        epoch, done = epoch + 1, 0
    return Position(epoch, done, step)

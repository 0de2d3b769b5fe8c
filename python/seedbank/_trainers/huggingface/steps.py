"""The steps of one `train`.

The stock loop accumulates over one rank's passes. Inside a pass, a subclass finds the trainer as on
one rank that accumulates over all the slots. Callbacks find the user's own accumulation.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.huggingface import rollouts, spare, taking
from seedbank._trainers.huggingface.library import accelerate
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import bypassed, overridden
from seedbank.torch._data.step import Position, Step


class Steps:
    """Feeds the stock loop our steps, and runs each of its passes as the job's."""

    def __init__(self, trainer: Any, job: Job, *, generates: bool) -> None:
        self.ends_a_batch = False
        """Whether the `on_substep_end` that is being called is one that the user is to see."""
        self._trainer = trainer
        self._job = job
        self._generates = generates
        self._takes_its_own_way = taking.is_own(trainer)
        self._position = Position()
        self._epoch: Iterator[Step] | None = None
        self._step: Step | None = None
        self._passes_made = self._passes_due = 0
        self._batch_ends: collections.Counter[int] = collections.Counter()
        """It counts the batches that end after so many passes, apart from the step's last."""
        self._has_entered_update = False

    def begin_epoch(self, position: Position, *, is_over: bool) -> None:
        """An epoch that `is_over` has no step, where the stock loop would take one."""
        if plan := self._job.plan:
            plan.begin_epoch(position.epoch)
            self._position, self._epoch = (
                position,
                iter(()) if is_over else self._job.read(position),
            )

    def get_batch_samples(
        self, stock: Callable[..., Any], batches: Iterator[Any], count: int, device: Any
    ) -> Any:
        trainer, job = self._trainer, self._job
        self._passes_made, self._has_entered_update = 0, False
        if not job.plan:
            samples, items = stock(batches, count, device)
            self._step = job.stock_step(trainer.state.global_step, count)
            self._passes_due = len(samples)
            return samples, items
        if self._epoch is None:
            raise bypassed("an epoch has begun")
        if not (step := next(self._epoch, None)):
            return stock(iter(()), 0, device)
        self._step, self._passes_due = step, len(step.passes)
        ends = itertools.accumulate(map(len, job.plan.batches_of(step)[:-1]))
        self._batch_ends = collections.Counter(ends)
        send, non_blocking = accelerate.utils.send_to_device, trainer.accelerator.non_blocking
        batches = (send(it.batch, device, non_blocking) for it in step.passes)
        with self._as_on_one_rank(step):
            if self._generates:
                return rollouts.generate(trainer, step, list(batches)), None
            if job.sum and self._takes_its_own_way:
                return taking.by_slots(
                    trainer, job, step, lambda it: stock(iter([it]), 1, device), batches
                )
            samples, items = stock(batches, len(step.passes), device)
            if job.sum and items is not None and step.passes[-1].is_spare:
                items = items - trainer._get_num_items_in_batch(samples[-1:], device)
        if job.sum and items is not None and job.members > 1:
            # As whole numbers, which add up alike in any order.
            items = torch.as_tensor(items, device=device)
            items = trainer.accelerator.reduce(items.long(), "sum").to(items.dtype)
        return samples, items

    def training_step(
        self, stock: Callable[..., Any], model: Any, inputs: Any, *more: Any, **keywords: Any
    ) -> Any:
        job, step = self._job, self._step
        if not step or self._passes_made >= self._passes_due:
            raise bypassed("a batch was loaded")
        current = step.passes[self._passes_made]
        working = job.plan.layout.working(step.slots, self._passes_made) if job.plan else []
        generated = (
            rollouts.computing(self._trainer, step) if self._generates else contextlib.nullcontext()
        )
        with (
            generated,
            self._as_on_one_rank(step),
            spare.without_spare_ranks(self._trainer.accelerator, working),
            job.run_pass(step, current, inputs),
        ):
            loss = stock(model, inputs, *more, **keywords)
            job.note_loss(loss, step.slots if job.sum else self._passes_due)
        self._passes_made += 1
        if self._passes_made == self._passes_due:
            job.end_passes(step)
        self._end_batches()
        if job.sum and current.is_spare:
            spare.empty(inputs)
            return torch.zeros_like(loss)
        # What is logged is the mean over the ranks.
        return loss * job.members if job.sum else loss

    def clip_grad_norm_(
        self, stock: Callable[..., Any], parameters: Any, max_norm: float, norm_type: float = 2
    ) -> Any:
        if not (self._job.sum and self._job.sum.is_sharded and norm_type == 2):
            return stock(parameters, max_norm, norm_type)
        self._trainer.accelerator.unscale_gradients()
        return self._job.clip(parameters, max_norm)

    @contextlib.contextmanager
    def before_update(self) -> Iterator[None]:
        """Clipping is over by then, but the callbacks may yet change a gradient."""
        step = self._step
        is_current = step and step.number == self._trainer.state.global_step
        if not (step and is_current and self._passes_made == self._passes_due):
            raise bypassed("a step's gradients were computed")
        with self._job.amending_gradients():
            yield
        self._job.enter_update(step)
        self._has_entered_update = True

    def after_step(self, state: Any) -> None:
        """The epoch that is logged counts slots, and not one rank's passes."""
        if not (self._step and self._has_entered_update):
            raise bypassed("the weights were updated")
        self._has_entered_update = False
        if plan := self._job.plan:
            position, slots = self._position, plan.layout.slots
            done = (self._step.number - position.epoch_began_at) * slots + self._step.slots
            total = plan.reader.count_slots() or state.max_steps * slots
            state.epoch = position.epoch + done / total

    def _end_batches(self) -> None:
        trainer, job = self._trainer, self._job
        for _ in range(self._batch_ends[self._passes_made]):
            with overridden(self, ends_a_batch=True):
                arguments = trainer.args, trainer.state, trainer.control
                trainer.control = trainer.callback_handler.on_substep_end(*arguments)
            if job.sum:
                job.sum.buffers.accept()

    @contextlib.contextmanager
    def _as_on_one_rank(self, step: Step) -> Iterator[None]:
        trainer, job = self._trainer, self._job
        if not (job.sum and job.plan):
            yield
            return
        # The stock loop sets it only once it has the first batches.
        trainer.current_gradient_accumulation_steps = len(step.passes)
        arguments = {"gradient_accumulation_steps": job.plan.layout.slots}
        with (
            overridden(trainer, current_gradient_accumulation_steps=step.slots),
            overridden(trainer.args, average_tokens_across_devices=False, **arguments),
        ):
            yield

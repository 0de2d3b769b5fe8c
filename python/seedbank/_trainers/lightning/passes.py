"""The passes of one of Lightning's batches.

Lightning fetches, transfers and announces the first itself. The others are hidden in the closure
that it hands to the optimizer.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from seedbank._trainers.job import Job
from seedbank._trainers.lightning.fetcher import Batch
from seedbank._trainers.lightning.logs import Logs
from seedbank._trainers.lightning.slot_hooks import SlotHooks
from seedbank._trainers.overriding import bypassed, overridden
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.step import Pass
from seedbank.torch._sum import ddp

MakeClosure = Callable[[Any], Any]
"""It makes Lightning's closure for a batch that is on the device."""


class Passes:
    """Runs them one after the other, each with the hooks that belong to its slot."""

    def __init__(
        self, pl: Any, trainer: Any, job: Job, batch: Batch, logs: Logs, hooks: SlotHooks | None
    ) -> None:
        self.batch = batch
        self.current = batch.passes[0]
        self.divisor = 1
        """The current pass's loss is divided by this."""
        self.during_pass = contextlib.ExitStack()
        """A pass opens before its transfer, and closes after its backward pass."""
        self._trainer = trainer
        self._job = job
        self._logs = logs
        self._hooks = hooks
        self._call = importlib.import_module(f"{pl.__name__}.trainer.call")
        self._optimization = trainer.fit_loop.epoch_loop.automatic_optimization

    def open(self, current: Pass) -> None:
        self.current, job, step = current, self._job, self.batch.step
        self.during_pass.enter_context(job.open_pass(step, current))
        if self._hooks:
            is_hidden = current is not self.batch.passes[0]
            self.during_pass.enter_context(self._hooks.around_pass(current, is_hidden=is_hidden))
        # The module's hooks around the transfer to the device may augment the batch.
        job.enter(step.scope_of("transfer", current.slot))

    def compute(self, make: MakeClosure, first: Any, index: int) -> Any:
        """Returns Lightning's result for the first slot that had a loss."""
        if self.batch.is_computed:
            self._reopen()
        results = [self._compute(make, first)]
        for current in self.batch.passes[1:]:
            self.open(current)
            results.append(self._compute(make, self._announce(current.batch, index)))
        if self._job.sum and self._job.members > 1:
            self._logs.release(self._job.sum.ranks)
        return next((it for it in results if it.loss is not None), results[0])

    def skip(self) -> None:
        if self.batch.is_computed:
            self._reopen()
        self._job.leave()
        self.during_pass.close()

    def _reopen(self) -> None:
        if self.batch.is_idle or len(self.batch.passes) > 1:
            raise InvalidArgumentError(
                "the optimizer calls its closure again, which works only where a rank has one slot "
                "in a step and does not accumulate; give each slot a rank, or make the batches larger"
            )
        self.during_pass.enter_context(self._job.open_pass(self.batch.step, self.current))

    def _announce(self, batch: Any, index: int) -> Any:
        """Does to a batch what Lightning does before `training_step`."""
        trainer, call = self._trainer, self._call
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
        call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        return batch

    def _compute(self, make: MakeClosure, batch: Any) -> Any:
        trainer, job, current = self._trainer, self._job, self.current
        divisor, wrappers = trainer.accumulate_grad_batches, ddp.wrappers_in(trainer.strategy.model)
        with self.during_pass, contextlib.ExitStack() as stack:
            if job.sum and job.plan:
                divisor = job.plan.layout.slots
                stack.enter_context(self._logs.holding(current))
                has_backward = not trainer.fit_loop._skip_backward
                stack.enter_context(
                    job.summing(self.batch.step, current, has_backward=has_backward)
                )
            elif job.plan and job.plan.passes != job.plan.accumulation:
                divisor = job.plan.passes
                for it in wrappers:
                    stack.enter_context(overridden(it, require_backward_grad_sync=current.is_last))
            self.divisor = divisor
            result = self._divided(divisor, self._closure(make, batch))
            job.leave()
        return result

    def _closure(self, make: MakeClosure, batch: Any) -> Any:
        """Only one of them zeroes the gradients, and calls the hook that goes with that.

        Where our sum has put them aside it is the last, since that hook often updates a teacher.
        """
        if self.current is self.batch.passes[-1 if self._job.sum else 0]:
            return make(batch)
        with overridden(self._optimization, _make_zero_grad_fn=lambda *_: None):
            return make(batch)

    def _divided(self, divisor: int, closure: Any) -> Any:
        """Lightning would divide the loss by the user's accumulation, as its hooks still see it."""
        stock, results = self._optimization.output_result_cls, []

        def result_of(output: Any, accumulation: int) -> Any:
            results.append(result := stock.from_training_step_output(output, divisor))
            if result.loss is not None and divisor != accumulation:
                result.loss = result.loss * (divisor / accumulation)
            return result

        ours = SimpleNamespace(from_training_step_output=result_of)
        with overridden(self._optimization, output_result_cls=ours):
            closure.closure()
        if not results:
            raise bypassed("a loss was scaled")
        return results[0]

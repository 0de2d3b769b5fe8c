"""Taking each of Lightning's batches from its fetch to its end."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers.job import Job
from seedbank._trainers.lightning.fetcher import Batch, Fetcher
from seedbank._trainers.lightning.logs import Logs
from seedbank._trainers.lightning.passes import MakeClosure, Passes
from seedbank._trainers.lightning.slot_hooks import SlotHooks
from seedbank._trainers.overriding import bypassed, wrapped
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.step import Position


class Batches:
    """Follows the stock loop through each batch, and runs its passes and its update as the job's."""

    def __init__(self, pl: Any, trainer: Any, job: Job, our_callback: Any) -> None:
        self.ended_before_resume = 0
        """So many batches of a step had ended at the checkpoint. They run again, but do not end again."""
        self._pl = pl
        self._trainer = trainer
        self._job = job
        self._our_callback = our_callback
        self._call = importlib.import_module(f"{pl.__name__}.trainer.call")
        self._loop = trainer.fit_loop.epoch_loop
        self._logs = Logs(pl, trainer, self._loop._results, "training_step")
        self._running: Passes | None = None
        self._last_result: Any = None
        self._has_entered_update = False
        self._during_batch = contextlib.ExitStack()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        optimization = self._loop.automatic_optimization
        with (
            wrapped(self._loop, advance=self._advance),
            wrapped(optimization, run=self._optimize, _make_closure=self._make_closure),
            self._logs.hooked() if self._job.members > 1 else contextlib.nullcontext(),
        ):
            yield

    def fetcher(self) -> Fetcher:
        return Fetcher(self._job, self._begin)

    def position(self) -> Position:
        assert self._job.plan
        steps = -(-self._batches_begun // self._job.plan.accumulation)
        return Position(self._trainer.current_epoch, steps, self.steps_done)

    @property
    def steps_done(self) -> int:
        """It is not `global_step`, which with manual optimization counts every optimizer's steps."""
        loop = self._loop
        return int(loop.global_step if self._is_automatic else loop.batch_progress.total.processed)

    @property
    def is_in_update(self) -> bool:
        batches = self._loop.batch_progress.current
        return self._has_entered_update and batches.processed < batches.ready

    def note_loss(self, loss: Any) -> None:
        """Records a loss that has been divided for the accumulation, and scaled for half precision."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        factor = scaler.scale(loss.new_ones((), dtype=torch.float32)) if scaler else 1
        self._job.note_loss(loss, self._passes.divisor / factor)

    def enter_model(self, batch: Any) -> None:
        self._job.enter_model(self._passes.batch.step, self._passes.current, batch)

    def before_update(self, module: Any, optimizer: Any) -> None:
        self.require_computed()
        job, self._has_entered_update = self._job, True
        # The module's own hook comes between ours and the clipping, and may change a gradient.
        amending = self._during_batch.enter_context(contextlib.ExitStack())

        def last_hook(stock: Callable[..., Any], *arguments: Any) -> None:
            stock(*arguments)
            amending.close()

        amending.enter_context(wrapped(module, on_before_optimizer_step=last_hook))
        amending.enter_context(job.amending_gradients())
        # With manual optimization, that counts every optimizer's steps.
        update = dataclasses.replace(self._passes.batch.step, number=self._trainer.global_step)
        job.enter_update(update)
        if not module.automatic_optimization:
            after = update.scope_of("after-optimizer", self._passes.current.slot)
            hook = optimizer.register_step_post_hook(lambda *_: job.enter(after))
            self._during_batch.enter_context(hook)

    def end(self, *ending: Any) -> None:
        """Calls the module's `on_train_batch_end` ahead of Lightning, and once.

        Lightning would save a checkpoint first, so a resume would lose what that hook does.
        """
        batch = self._running.batch if self._running else None
        if batch and not batch.has_ended and (arguments := ending or batch.ending):
            batch.has_ended = True
            self._call._call_lightning_module_hook(self._trainer, "on_train_batch_end", *arguments)
            self._mute_end(self._trainer.lightning_module)

    def require_computed(self) -> None:
        if self._is_automatic and not self._passes.batch.is_computed:
            raise bypassed("a step's gradients were computed")

    def _advance(self, stock: Callable[..., Any], fetcher: Any) -> None:
        job, accumulation = self._job, self._trainer.accumulate_grad_batches
        if job.plan and accumulation != job.plan.accumulation and not self._is_forward_only:
            raise InvalidArgumentError(
                f"accumulate_grad_batches went from {job.plan.accumulation} to {accumulation} "
                "during the fit; change it with a GradientAccumulationScheduler"
            )
        self._has_entered_update = False
        with self._during_batch:
            try:
                if not job.plan:
                    step = job.stock_step(self.steps_done, accumulation)
                    self._run(Batch(step, [step.passes[self._batches_begun % accumulation]]), None)
                stock(fetcher)
            except BaseException as error:
                job.leave(error)
                raise
            finally:
                self._running = None
            job.leave()

    def _begin(self, batch: Batch) -> None:
        job, trainer, first = self._job, self._trainer, batch.passes[0]
        if not self._is_forward_only:
            # A module's own `optimizer_step` may move that on by more or less than one.
            batch.step = dataclasses.replace(batch.step, number=self.steps_done)
        if job.sum and not first.is_first:
            job.sum.buffers.accept()
        theirs = [it for it in trainer.callbacks if it is not self._our_callback]
        if self.ended_before_resume:
            self.ended_before_resume -= 1
            self._mute_end(trainer.lightning_module, *theirs)
        needs_hooks = job.sum or len(batch.passes) > 1
        hooks = SlotHooks(self._pl, trainer.lightning_module, theirs, job) if needs_hooks else None
        self._run(batch, hooks).open(first)

    def _run(self, batch: Batch, hooks: SlotHooks | None) -> Passes:
        self._running = Passes(self._pl, self._trainer, self._job, batch, self._logs, hooks)
        self._during_batch.enter_context(self._running.during_pass)
        return self._running

    def _mute_end(self, *owners: Any) -> None:
        for owner in owners:
            self._during_batch.enter_context(wrapped(owner, on_train_batch_end=lambda *_: None))

    def _optimize(
        self, stock: Callable[..., Any], optimizer: Any, index: int, arguments: dict[str, Any]
    ) -> Any:
        outputs = stock(optimizer, index, arguments)
        self._job.leave()
        self._passes.batch.ending = outputs, arguments.get("batch"), index
        return outputs

    def _make_closure(
        self, stock: Callable[..., Any], arguments: dict[str, Any], optimizer: Any, index: int
    ) -> Any:
        (name, first), *_ = arguments.items()

        def make(batch: Any) -> Any:
            return stock({**arguments, name: batch}, optimizer, index)

        closure = make(first)
        closure.closure = functools.partial(self._compute, make, first, index)
        return closure

    def _compute(self, make: MakeClosure, first: Any, index: int) -> Any:
        if self._passes.batch.is_idle:
            self._passes.skip()
        else:
            self._last_result = self._passes.compute(make, first, index)
        self._passes.batch.is_computed = True
        return self._last_result

    @property
    def _passes(self) -> Passes:
        if not self._running:
            raise bypassed("a batch was loaded")
        return self._running

    @property
    def _batches_begun(self) -> int:
        return int(self._loop.batch_progress.current.ready)

    @property
    def _is_automatic(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization)

    @property
    def _is_forward_only(self) -> bool:
        """Weight averaging ends with an epoch for BatchNorm alone, in which no step is counted."""
        return bool(self._trainer.fit_loop._skip_backward)

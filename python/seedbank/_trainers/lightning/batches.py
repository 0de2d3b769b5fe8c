"""Running each of Lightning's batches as the passes that it stands for.

Lightning fetches, transfers and announces a batch's first pass itself. The others are hidden in the
closure that it hands to the optimizer.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from seedbank._trainers.job import Job
from seedbank._trainers.lightning.logs import Logs
from seedbank._trainers.lightning.slot_hooks import SlotHooks
from seedbank._trainers.overriding import bypassed, overridden, wrapped
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.step import Pass, Position, Step
from seedbank.torch._sum import ddp


@dataclasses.dataclass
class _Batch:
    step: Step
    passes: Sequence[Pass]
    is_idle: bool = False
    """The other ranks leave it no pass. Its hooks get a copy of another batch."""
    is_computed: bool = False
    ending: tuple[Any, Any, int] | None = None
    """What the module's `on_train_batch_end` gets."""
    has_ended: bool = False


class Batches:
    """It is also the epoch loop's fetcher, since Lightning's reads an epoch from its top."""

    def __init__(self, pl: Any, trainer: Any, job: Job, our_callback: Any) -> None:
        self.done = False
        self._pl = pl
        self._trainer = trainer
        self._job = job
        self._our_callback = our_callback
        self._call = importlib.import_module(f"{pl.__name__}.trainer.call")
        self._loop = trainer.fit_loop.epoch_loop
        self._logs = Logs(pl, trainer)
        self._steps: Iterator[Step] = iter(())
        self._waiting: collections.deque[_Batch] = collections.deque()
        self._batch: _Batch | None = None
        self._current = Pass(0)
        self._slot_hooks: SlotHooks | None = None
        self._last_result: Any = None
        self._during_pass = contextlib.ExitStack()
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

    def seek(self, epoch: int, step_in_epoch: int) -> None:
        self._steps = self._job.read(Position(epoch, step_in_epoch, self._step_number))
        self._waiting.clear()
        self.done = False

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

    def enter_model(self, batch: Any) -> None:
        self._job.enter_model(self._require_batch().step, self._current, batch)

    def before_update(self, module: Any, optimizer: Any) -> None:
        job, batch = self._job, self._require_batch()
        self.require_computed()
        # The module's own hook comes between ours and the clipping, and may change a gradient.
        amending = self._during_batch.enter_context(contextlib.ExitStack())

        def last_hook(stock: Callable[..., Any], *arguments: Any) -> None:
            stock(*arguments)
            amending.close()

        amending.enter_context(wrapped(module, on_before_optimizer_step=last_hook))
        amending.enter_context(job.watch.amending_gradients())
        # With manual optimization, that counts every optimizer's steps.
        update = dataclasses.replace(batch.step, number=self._trainer.global_step)
        job.enter_update(update)
        if not module.automatic_optimization:
            after = update.scope_of("after-optimizer", self._current.slot)
            hook = optimizer.register_step_post_hook(lambda *_: job.enter(after))
            self._during_batch.enter_context(hook)

    def end(self, *ending: Any) -> None:
        """Calls the module's `on_train_batch_end` ahead of Lightning, and once.

        Lightning would save a checkpoint first, so a resume would lose what that hook does.
        """
        batch, module = self._batch, self._trainer.lightning_module
        if batch and not batch.has_ended and (arguments := ending or batch.ending):
            batch.has_ended = True
            self._call._call_lightning_module_hook(self._trainer, "on_train_batch_end", *arguments)
            self._during_batch.enter_context(wrapped(module, on_train_batch_end=lambda *_: None))

    def require_computed(self) -> None:
        if self._is_automatic and not self._require_batch().is_computed:
            raise bypassed("a step's gradients were computed")

    def _advance(self, stock: Callable[..., Any], fetcher: Any) -> None:
        job, accumulation = self._job, self._trainer.accumulate_grad_batches
        if job.plan and accumulation != job.plan.accumulation and not self._is_forward_only:
            raise InvalidArgumentError(
                f"accumulate_grad_batches went from {job.plan.accumulation} to {accumulation} "
                "during the fit; change it with a GradientAccumulationScheduler"
            )
        with self._during_batch, self._during_pass:
            try:
                if not job.plan:
                    step = job.stock_step(self._step_number, accumulation)
                    self._current = step.passes[self._batches_begun % accumulation]
                    self._batch = _Batch(step, [self._current])
                stock(fetcher)
            except BaseException as error:
                job.leave(error)
                raise
            finally:
                self._batch = self._slot_hooks = None
            job.leave()

    def _batches_of(self, step: Step) -> list[_Batch]:
        assert self._job.plan
        needs_all = self._job.sum or any(it.is_hidden for it in step.passes)
        if needs_all and step.slots > 1 and any(it.batch is None for it in step.passes):
            raise InvalidArgumentError(
                f"a batch of step {step.number} is None, for which Lightning would skip the step's "
                "other slots too; let the collator return a batch whose loss counts for nothing"
            )
        batches = []
        for passes in self._job.plan.batches_of(step):
            if passes:
                batches.append(_Batch(step, passes))
            else:
                last = step.passes[-1]
                idle = Pass(last.slot, copy.deepcopy(last.batch), is_spare=True)
                batches.append(_Batch(step, [idle], is_idle=True))
        return batches

    def _begin(self, batch: _Batch) -> None:
        job, first = self._job, batch.passes[0]
        if not self._is_forward_only:
            # A module's own `optimizer_step` may move that on by more or less than one.
            batch.step = dataclasses.replace(batch.step, number=self._step_number)
        buffers = job.sum.buffers if job.sum else None
        if buffers and not first.is_first:
            buffers.accept()
        self._batch = batch
        if buffers or len(batch.passes) > 1:
            self._slot_hooks = SlotHooks(self._pl, self._trainer, self._our_callback, buffers)
        self._begin_pass(batch.step, first)

    def _begin_pass(self, step: Step, current: Pass) -> None:
        self._current = current
        if self._job.sum:
            self._during_pass.enter_context(self._job.sum.isolating(step, current))
        if self._slot_hooks:
            self._during_pass.enter_context(
                self._slot_hooks.around_pass(is_hidden=current.is_hidden)
            )
        # The module's hooks around the transfer to the device may augment the batch.
        self._job.enter(step.scope_of("transfer", current.slot))

    def _optimize(
        self, stock: Callable[..., Any], optimizer: Any, index: int, arguments: dict[str, Any]
    ) -> Any:
        outputs = stock(optimizer, index, arguments)
        self._job.leave()
        self._require_batch().ending = outputs, arguments.get("batch"), index
        return outputs

    def _make_closure(
        self, stock: Callable[..., Any], arguments: dict[str, Any], optimizer: Any, index: int
    ) -> Any:
        def hidden_pass(batch: Any) -> Any:
            optimization = self._loop.automatic_optimization
            with overridden(optimization, _make_zero_grad_fn=lambda *_: None):
                return stock({**arguments, "batch": batch}, optimizer, index).closure

        closure = stock(arguments, optimizer, index)
        closure.closure = functools.partial(self._compute, closure.closure, hidden_pass, index)
        return closure

    def _compute(self, first: Callable[[], Any], hidden: Callable[[Any], Any], index: int) -> Any:
        job, batch = self._job, self._require_batch()
        if batch.is_computed:
            return self._compute_again(batch, first)
        if batch.is_idle:
            job.leave()
            self._during_pass.close()
        else:
            results = [self._compute_pass(batch.step, first)]
            for current in batch.passes[1:]:
                self._begin_pass(batch.step, current)
                compute = hidden(self._announce(current.batch, index))
                results.append(self._compute_pass(batch.step, compute))
            self._last_result = next((it for it in results if it.loss is not None), results[0])
            if job.sum and job.members > 1:
                self._logs.release()
        batch.is_computed = True
        return self._last_result

    def _compute_again(self, batch: _Batch, compute: Callable[[], Any]) -> Any:
        if batch.is_idle or len(batch.passes) > 1:
            raise InvalidArgumentError(
                "the optimizer calls its closure again, which works only where a rank has one slot "
                f"in a step, and here it has {len(batch.step.passes)}; give each slot a rank, or "
                "make the batches larger"
            )
        if self._job.sum:
            self._during_pass.enter_context(self._job.sum.isolating(batch.step, self._current))
        result = self._compute_pass(batch.step, compute)
        if self._job.sum and self._job.members > 1:
            self._logs.release()
        return result

    def _announce(self, batch: Any, index: int) -> Any:
        """What Lightning does to a batch before `training_step`."""
        trainer, call = self._trainer, self._call
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
        batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
        trainer._logger_connector.on_batch_start(batch)
        call._call_callback_hooks(trainer, "on_train_batch_start", batch, index)
        call._call_lightning_module_hook(trainer, "on_train_batch_start", batch, index)
        return batch

    def _compute_pass(self, step: Step, compute: Callable[[], Any]) -> Any:
        trainer, job, current = self._trainer, self._job, self._current
        accumulation = divisor = trainer.accumulate_grad_batches
        with contextlib.ExitStack() as stack:
            if job.sum and job.plan:
                divisor = job.plan.layout.slots
                stack.enter_context(self._logs.holding(current))
                if self._is_forward_only:
                    stack.enter_context(ddp.set_aside(ddp.wrappers_in(trainer.strategy.model)))
                else:
                    stack.enter_context(job.sum.summing(step, current))
            elif job.plan and job.plan.passes != accumulation:
                divisor = job.plan.passes
                for wrapper in ddp.wrappers_in(trainer.strategy.model):
                    syncs = overridden(wrapper, require_backward_grad_sync=current.is_last)
                    stack.enter_context(syncs)
            # Lightning divides the loss by this, which on one rank is all the slots.
            stack.enter_context(overridden(trainer, accumulate_grad_batches=divisor))
            result = compute()
            job.leave()
        self._during_pass.close()
        if result.loss is not None and divisor != accumulation:
            result.loss = result.loss * (divisor / accumulation)
        return result

    def _require_batch(self) -> _Batch:
        if not self._batch:
            raise bypassed("a batch was loaded")
        return self._batch

    @property
    def _batches_begun(self) -> int:
        return int(self._loop.batch_progress.current.ready)

    @property
    def _step_number(self) -> int:
        """With manual optimization, `global_step` counts every optimizer's steps."""
        loop = self._loop
        return int(loop.global_step if self._is_automatic else loop.batch_progress.total.completed)

    @property
    def _is_automatic(self) -> bool:
        return bool(self._trainer.lightning_module.automatic_optimization)

    @property
    def _is_forward_only(self) -> bool:
        """Weight averaging ends with an epoch for BatchNorm alone, in which no step is counted."""
        return bool(self._trainer.fit_loop._skip_backward)

"""Stopping on a signal, as `enable_jit_checkpoint` asks, and leaving evidence for the resume."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._trainers.job import Job
from seedbank._trainers.overriding import overridden, wrapped

_HOOKS = "on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end"


class Signals:
    """Has all ranks save at the end of the step, train one more for its record, and stop.

    The stock callback would have each rank save wherever it is when its signal comes.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        callbacks = trainer.callback_handler.callbacks
        self._callbacks = [it for it in callbacks if getattr(it, "jit_manager", None)]
        self._saved_at: int | None = None
        self._is_stopping = False
        self._until_end = contextlib.ExitStack()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        muted = dict.fromkeys(_HOOKS, lambda *_, **__: None)
        with self._until_end, wrapped(self._trainer, _determine_best_metric=self._saves_as_best):
            for callback in self._callbacks:
                self._until_end.enter_context(overridden(callback, **muted))
            yield

    def after_step(self, job: Job, step: int, control: Any) -> None:
        """Every rank calls it, and all of them act if one has had the signal."""
        managers = [it.jit_manager for it in self._callbacks]
        if self._saved_at is not None:
            control.should_save = control.should_evaluate = False
            self._stop(job, control)
        elif managers and any(job.largest([int(it.is_checkpoint_requested) for it in managers])):
            self._saved_at, control.should_save = step, True
            for manager in managers:
                manager.is_checkpoint_requested = False
            if not (control.should_training_stop or job.is_recorded(step)):
                self._stop(job, control)

    def after_epoch(self, control: Any) -> None:
        if self._is_stopping:
            control.should_save = control.should_evaluate = False
            # With a limit of one, the stock loop would end by deleting all but the best checkpoint.
            self._until_end.enter_context(overridden(self._trainer.args, save_total_limit=None))

    def _stop(self, job: Job, control: Any) -> None:
        self._is_stopping = control.should_training_stop = True
        job.suspend()

    def _saves_as_best(self, stock: Callable[..., bool], *arguments: Any, **keywords: Any) -> bool:
        """With `save_strategy="best"`, that answer takes the place of a request to save."""
        is_best = stock(*arguments, **keywords)
        return is_best or self._saved_at == self._trainer.state.global_step

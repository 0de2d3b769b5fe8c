"""What an unbroken fit does after a checkpoint is saved, and a resumed stock one leaves out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from seedbank._trainers.lightning.metrics import Metrics
from seedbank._trainers.overriding import overridden, wrapped


class Unfinished:
    """Makes up for the validation, the step of a plateau's scheduler and the end of training."""

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl = pl
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._metrics = Metrics(trainer)
        self._has_ended = False
        self._owes_validation = self._owes_plateau = self._owes_end = False

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with (
            wrapped(
                self._loop, run=self._run, on_advance_end=self._end_epoch, on_run_end=self._end
            ),
            self._metrics.hooked(),
        ):
            yield

    def state_dict(self) -> dict[str, Any]:
        return self._metrics.state_dict() | {"has_ended": self._has_ended}

    def take_up(self, saved: Mapping[str, Any]) -> None:
        """Finds what is owed. Call it once the counters are loaded."""
        if "metrics" not in saved:
            return
        epochs = self._loop.epoch_progress.total
        batches = self._loop.epoch_loop.batch_progress.total
        self._metrics.load_state_dict(saved)
        self._owes_validation = (
            batches.completed < batches.processed and not saved["batches_into_step"]
        )
        self._owes_plateau = epochs.completed < epochs.processed and not saved["is_epoch_cut"]
        self._owes_end = not saved["has_ended"]
        # Version 2 of our part has these in place of what has moved.
        for name, parameter in self._trainer.lightning_module.named_parameters():
            parameter.requires_grad |= name in saved.get("unfrozen", ())

    def stay_stopped(self) -> None:
        """Ends a resumed fit at once if early stopping had ended it."""
        stoppers = self._having("EarlyStopping")
        if any(it.stopped_epoch or it.wait_count >= it.patience > 0 for it in stoppers):
            self._trainer.should_stop = True

    def before_epochs(self) -> None:
        self._metrics.begin_epochs()
        if self._owes_plateau:
            self._owes_plateau = False
            self._loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)

    def before_batches(self, fetcher: Any) -> None:
        if self._owes_validation:
            self._owes_validation, loop = False, self._loop.epoch_loop
            loop.val_loop.restarting = False
            # The resume has counted that batch already.
            with overridden(loop, _batches_that_stepped=loop._batches_that_stepped - 1):
                loop.on_advance_end(fetcher)
            loop.on_iteration_done()

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        self._metrics.end_epoch()
        # In the epoch that it was resumed in, Lightning would not step `ReduceLROnPlateau`.
        with overridden(self._loop, _restarting=False):
            stock()

    def _end(self, stock: Callable[[], None]) -> None:
        self._has_ended, self._owes_end = True, False
        stock()

    def _run(self, stock: Callable[[], None]) -> None:
        """With no step left, Lightning would skip the hooks that put in an average of the weights."""
        stock()
        if self._owes_end and self._trainer.train_dataloader is not None:
            with self._without_last_save():
                self._loop.reset()
                self._loop.on_run_start()
                self._loop.on_run_end()

    @contextlib.contextmanager
    def _without_last_save(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for saver in self._having("Checkpoint"):
                stack.enter_context(overridden(saver, on_train_end=lambda *_: None))
            yield

    def _having(self, kind: str) -> list[Any]:
        return [
            it
            for it in self._trainer.callbacks
            if isinstance(it, getattr(self._pl.callbacks, kind))
        ]

"""Making Lightning's counters say where a checkpoint was taken, on any number of ranks."""

from __future__ import annotations

from typing import Any


def is_epoch_cut(fit_loop: Any) -> bool:
    """Returns whether Lightning stopped within an epoch yet counts it as done, as at `max_time`."""
    epochs = fit_loop.epoch_progress.total
    has_ended = 0 < epochs.started == epochs.processed
    return has_ended and not fit_loop.epoch_loop._num_ready_batches_reached()


def reopen_epoch(fit_loop: Any) -> None:
    """Marks such an epoch as unfinished again, so that a resume goes on within it."""
    for epochs in (fit_loop.epoch_progress.total, fit_loop.epoch_progress.current):
        epochs.processed = epochs.completed = epochs.started - 1
    fit_loop.restarting = True


def reopen_validation(loop: Any) -> None:
    """Makes the counters those of a checkpoint from just before the validation, which so is redone."""
    for batches in (loop.batch_progress.total, loop.batch_progress.current):
        batches.completed = batches.processed - 1
    loop.val_loop.batch_progress.reset()


def recount_epochs(pl: Any, fit_loop: Any) -> None:
    """Adjusts the counters after two kinds of checkpoint, from which Lightning miscounts epochs."""
    epochs, batches = fit_loop.epoch_progress.total, fit_loop.epoch_loop.batch_progress
    if epochs.processed == epochs.started:
        # From between two epochs, which with `max_steps` counts as within one.
        pl.loops._Loop.restarting.fset(fit_loop, False)
    elif batches.is_last_batch and batches.total.completed < batches.total.processed:
        # From the end of the last batch, which skips the hooks at the end of the epoch.
        batches.increment_completed()
        fit_loop.epoch_loop._batches_that_stepped += 1


def resize_epoch(trainer: Any, batches: int) -> None:
    """Tells Lightning this epoch's length, since it takes the first epoch's length for all."""
    if batches and batches != trainer.fit_loop.max_batches:
        trainer.fit_loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(int(batches * trainer.val_check_interval), 1)


def recount_batches(loop: Any, accumulation: int) -> None:
    """Sets the count of batches from the checkpoint's count of steps.

    That count holds for any accumulation, and also for a checkpoint from within a step.
    """
    progress = loop.batch_progress
    steps = loop.automatic_optimization.optim_progress.optimizer.step.current.completed
    batches = min(steps * accumulation, loop.trainer.num_training_batches)
    counted = progress.current.completed + loop.restarted_on_train_batch_end
    progress.increment_by(batches - counted, progress.is_last_batch)


def batches_into_step(loop: Any, accumulation: int) -> int:
    """Returns how many batches of an unfinished step have been processed, or 0 between steps."""
    return (
        0
        if loop._num_ready_batches_reached()
        else int(loop.batch_progress.current.processed % accumulation)
    )


def is_between_batches(trainer: Any) -> bool:
    """Returns whether training is between batches, and has not been interrupted.

    A checkpoint that is taken on an error, or within a pass, may be on some ranks only.
    """
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    return not trainer.interrupted and batches.processed == batches.ready

"""Resuming `StochasticWeightAveraging`, which sets itself up only at the start of an epoch."""

from __future__ import annotations

import copy
from typing import Any

import torch

from seedbank._trainers.overriding import overridden


def take_up(pl: Any, trainer: Any) -> None:
    """Puts each such callback where it was at the checkpoint. Call it once the counters are right."""
    for callback in trainer.callbacks:
        if isinstance(callback, pl.callbacks.StochasticWeightAveraging):
            if callback._scheduler_state is not None and not callback._initialized:
                _rebuild_scheduler(callback, trainer)
            if callback._model_contains_batch_norm and trainer.current_epoch > callback.swa_end:
                _take_up_last_epoch(callback, trainer)


def _rebuild_scheduler(callback: Any, trainer: Any) -> None:
    """Starts the epoch that was averaged last, which so is not averaged again."""
    groups = trainer.optimizers[0].param_groups
    loaded = [
        {key: copy.copy(it) for key, it in group.items() if key != "params"} for group in groups
    ]
    epoch = callback._latest_update_epoch
    with overridden(trainer.fit_loop.epoch_progress.current, processed=epoch, completed=epoch):
        callback.on_train_epoch_start(trainer, trainer.lightning_module)
    # A new scheduler takes a step.
    for group, values in zip(groups, loaded):
        group.update(values)


def _take_up_last_epoch(callback: Any, trainer: Any) -> None:
    """That epoch only finds BatchNorm's statistics. One that was cut short begins again."""
    module, loop = trainer.lightning_module, trainer.fit_loop
    if trainer.current_epoch > callback.swa_end + 1:
        callback._accumulate_grad_batches = trainer.accumulate_grad_batches
        norms = (
            it for it in module.modules() if isinstance(it, torch.nn.modules.batchnorm._BatchNorm)
        )
        callback.momenta = {it: it.momentum for it in norms}
        loop.max_batches += 1
    elif loop.epoch_progress.total.started > loop.epoch_progress.total.processed:
        callback.on_train_epoch_start(trainer, module)

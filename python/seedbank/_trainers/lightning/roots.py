"""Where the walk of a Lightning job starts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from seedbank._trainers.state import classes
from seedbank._trainers.state.walk import Roots

_WAYS_TO_SAVE = "state_dict", "on_save_checkpoint"


@contextlib.contextmanager
def roots_of(trainer: Any, data: Mapping[str, Any]) -> Iterator[Roots]:
    """Gives the job as it is for training. A checkpoint may be saved while it is in eval mode."""
    module, callbacks = trainer.lightning_module, trainer.callbacks
    modes = [(it, it.training) for it in module.modules()] if trainer.validating else []
    if modes:
        trainer.fit_loop.epoch_loop.val_loop._module_mode.restore(module)
    stateful = (
        it for it in callbacks if any(classes.overrides(type(it), way) for way in _WAYS_TO_SAVE)
    )
    try:
        yield Roots(
            model=module,
            optimizers=trainer.optimizers,
            callbacks=callbacks,
            saved_by_trainer=[*stateful, *(it.scheduler for it in trainer.lr_scheduler_configs)],
            trainer=trainer,
            data=data,
        )
    finally:
        for it, mode in modes:
            it.training = mode

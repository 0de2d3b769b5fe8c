"""Where the walk of a Lightning job starts."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from seedbank._trainers.state import classes
from seedbank._trainers.state.walk import Roots


@contextlib.contextmanager
def roots_of(trainer: Any, data: Mapping[str, Any]) -> Iterator[Roots]:
    """Gives the job as it is for training. A checkpoint may be saved while it is in eval mode."""
    module, callbacks = trainer.lightning_module, trainer.callbacks
    modes = [(it, it.training) for it in module.modules()] if trainer.validating else []
    if modes:
        trainer.fit_loop.epoch_loop.val_loop._module_mode.restore(module)
    stateful = filter(_saves_itself, callbacks)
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


def _saves_itself(callback: Any) -> bool:
    has = functools.partial(classes.overrides, type(callback))
    return has("state_dict") or (has("on_save_checkpoint") and has("on_load_checkpoint"))

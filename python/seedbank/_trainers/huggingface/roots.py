"""Where the walk of a Hugging Face job starts."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from seedbank._trainers.huggingface import adapters
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.state import classes
from seedbank._trainers.state.walk import Roots


@contextlib.contextmanager
def roots_of(trainer: Any, data: Mapping[str, Any]) -> Iterator[Roots]:
    callbacks = trainer.callback_handler.callbacks
    exportable = transformers.trainer_callback.ExportableState
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    yield Roots(
        model=model,
        optimizers=[trainer.optimizer],
        callbacks=callbacks,
        saved_by_trainer=[
            trainer.lr_scheduler,
            trainer.accelerator.scaler,
            *(
                it
                for it in callbacks
                if isinstance(it, exportable) and classes.overrides(type(it), "state")
            ),
        ],
        trainer=trainer,
        data=data,
        has_modes=False,
        saves_frozen=not getattr(model, "peft_config", None),
        lost_parameters=adapters.lost_parameters(model),
    )

"""Our callback, which stays with the trainer between its fits."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from seedbank._trainers.lightning.fit import Fit
from seedbank._trainers.lightning.format import KEY, digests_of
from seedbank._trainers.overriding import bypassed, wrapped
from seedbank._trainers.saved import resealed


class Hooks:
    """Is mixed into a `Callback`, which follows the user's so that their draws precede each scope."""

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.saved: Any = None
        """It is our part of the checkpoint that was loaded last, or what the last fit ended with."""
        self._has_contributed = False

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker may be sent the trainer, by way of a data module."""
        return vars(self) | {"fit": None}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        # Outside a fit, as for `validate`, the optimizers and the loops are not loaded.
        if self.fit:
            self.saved = checkpoint.get(KEY)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """Fills in our part after the module's own hook, which may switch the weights."""
        checkpoint[KEY], self._has_contributed = None, True

        def last_hook(stock: Callable[[Any], None], checkpoint: dict[str, Any]) -> None:
            waiting.close()
            stock(checkpoint)
            ours = (self.fit and self.fit.save()) or self.saved
            if KEY in checkpoint:
                checkpoint[KEY] = resealed(ours, digests_of(checkpoint))

        waiting = contextlib.ExitStack()
        waiting.enter_context(wrapped(module, on_save_checkpoint=last_hook))

    def check_saved(
        self, stock: Callable[..., Any], checkpoint: dict[str, Any], *more: Any, **keywords: Any
    ) -> None:
        """Checks only after the save, so that no work is lost. The module's own hook is free to drop our part."""
        stock(checkpoint, *more, **keywords)
        has_contributed, self._has_contributed = self._has_contributed, False
        if "optimizer_states" in checkpoint and not (has_contributed or KEY in checkpoint):
            raise bypassed("a checkpoint was saved")

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._fitting.batches.enter_model(batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._fitting.batches.note_loss(loss)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._fitting.before_update(module, optimizer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *batch: Any) -> None:
        if outputs is not None:
            self._fitting.batches.require_computed()
        self._fitting.job.end_step()
        self._fitting.batches.end(outputs, *batch)
        self._fitting.after_batch()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self.fit and not trainer.sanity_checking:
            self.fit.before_validation()

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self.fit:
            self.fit.after_validation()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.fit:
            self.fit.after_validation_batch()

    @property
    def _fitting(self) -> Fit:
        if not self.fit:
            raise bypassed("training has begun")
        return self.fit

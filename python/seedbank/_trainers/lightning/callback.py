"""Our callback, which stays with the trainer between its fits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from seedbank._trainers.lightning.checkpoints import KEY
from seedbank._trainers.lightning.fit import Fit
from seedbank._trainers.overriding import bypassed


class Hooks:
    """Beside Lightning's `Callback`. It follows the user's, so their draws come before each scope."""

    def __init__(self) -> None:
        self.fit: Fit | None = None
        self.saved: Any = None
        """Our part of the checkpoint that was loaded last, or what the last fit ended with."""
        self._has_contributed = False

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker may be sent the trainer, by way of a data module."""
        return vars(self) | {"fit": None}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self.saved = checkpoint.get(KEY)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[KEY] = (self.fit and self.fit.save()) or self.saved
        self._has_contributed = True

    def check_saved(
        self, stock: Callable[..., Any], checkpoint: dict[str, Any], *more: Any, **keywords: Any
    ) -> None:
        """Afterwards, so that no work is lost. The module's own hook is free to drop our part."""
        stock(checkpoint, *more, **keywords)
        has_contributed, self._has_contributed = self._has_contributed, False
        if "optimizer_states" in checkpoint and not (has_contributed or KEY in checkpoint):
            raise bypassed("a checkpoint was saved")

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._fitting.batches.enter_model(batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._fitting.batches.note_loss(loss)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        self._fitting.batches.before_update(module, optimizer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *batch: Any) -> None:
        if outputs is not None:
            self._fitting.batches.require_computed()
        self._fitting.job.watch.weights()
        self._fitting.batches.end(outputs, *batch)
        self._fitting.after_batch()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if self.fit:
            self.fit.requeue.before_validation()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self.fit:
            self.fit.requeue.after_validation_batch()

    @property
    def _fitting(self) -> Fit:
        if not self.fit:
            raise bypassed("training has begun")
        return self.fit

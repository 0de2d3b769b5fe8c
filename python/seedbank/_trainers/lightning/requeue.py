"""Lightning's save before Slurm requeues a job, which would come wherever the signal finds a rank."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

from seedbank._base import world
from seedbank._trainers.overriding import wrapped


class Requeue:
    def __init__(self, trainer: Any) -> None:
        environment = trainer._accelerator_connector.cluster_environment
        self._is_expected = getattr(environment, "auto_requeue", False)
        self._trainer = trainer
        self._handle = trainer._signal_connector._slurm_sigusr_handler_fn
        self._signal: int | None = None
        self._validates_in_step = False

    def deferred(self) -> contextlib.AbstractContextManager[None]:
        return wrapped(self._trainer._signal_connector, _slurm_sigusr_handler_fn=self._note)

    def after_step(self) -> None:
        """Every rank calls it, and all of them save if one has had the signal."""
        if self._is_expected and (signal := next(filter(None, world.gather(self._signal)), None)):
            self._handle(signal, None)
            self._signal = None

    def before_validation(self) -> None:
        if self._is_expected:
            counts = world.gather(sum(self._trainer.num_val_batches))
            is_even = len(set(counts)) == 1 and (len(counts) == 1 or math.isfinite(counts[0]))
            self._validates_in_step = is_even and not self._trainer.sanity_checking

    def after_validation_batch(self) -> None:
        """A validation may take longer than Slurm's notice."""
        if self._validates_in_step:
            self.after_step()

    def _note(self, stock: Callable[..., None], signal: int, frame: Any) -> None:
        self._signal = signal

"""SIGTERM and Slurm's signal, on which Lightning would act wherever they find a rank."""

from __future__ import annotations

import contextlib
import math
import signal
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._base import world
from seedbank._trainers.job import Job
from seedbank._trainers.overriding import wrapped


class Signals:
    """Has all ranks act together at the end of a step, if any of them has had a signal.

    On SIGTERM they make the saves that are due on an exception, train one more step for its record,
    and stop without saving again.
    """

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl = pl
        self._trainer = trainer
        self._requeue = trainer._signal_connector._slurm_sigusr_handler_fn
        self._requeue_signal = self._term_signal = 0
        self._has_saved = self._validates_in_step = False

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        with (
            wrapped(
                self._trainer._signal_connector,
                _slurm_sigusr_handler_fn=self._note_requeue,
                _sigterm_notifier_fn=self._note_term,
            ),
            wrapped(self._trainer.fit_loop.epoch_loop, _broadcast_sigterm_tensor=lambda _: None),
        ):
            yield

    def after_step(self, job: Job, step: int) -> None:
        """Every rank calls it, with the number of the next step."""
        if self._has_saved:
            self._stop()
        if self._act(job):
            for saver in _savers(self._pl, self._trainer):
                saver.on_exception(self._trainer, self._trainer.lightning_module, self._exception())
            self._has_saved = True
            if not job.is_recorded(step):
                self._stop()

    def before_update(self) -> None:
        """Lets the user's hooks see the signal in the last step, since they may save on it."""
        if self._has_saved:
            self._trainer._signal_connector.received_sigterm = True

    def before_validation(self) -> None:
        """Does not wait for the next step, since a validation may take longer than the notice."""
        if self._has_saved:
            self._stop()
        counts = world.gather(sum(self._trainer.num_val_batches))
        self._validates_in_step = len(set(counts)) == 1 and (
            len(counts) == 1 or math.isfinite(counts[0])
        )

    def after_validation_batch(self, job: Job) -> None:
        if self._validates_in_step and self._act(job):
            self._stop()

    def _act(self, job: Job) -> bool:
        """Saves and requeues if Slurm has asked for that, and returns whether to stop."""
        requeue, term = job.largest([self._requeue_signal, self._term_signal])
        if requeue:
            self._requeue(requeue, None)
            self._requeue_signal = 0
        return bool(term)

    def _stop(self) -> None:
        self._trainer._signal_connector.received_sigterm = True
        if self._has_saved:
            skip_saves_on_exception(self._pl, self._trainer)
        raise self._exception()

    def _exception(self) -> BaseException:
        exception: BaseException = self._pl.utilities.exceptions.SIGTERMException()
        return exception

    def _note_requeue(self, stock: Callable[..., None], number: int, frame: Any) -> None:
        self._requeue_signal = int(number)

    def _note_term(self, stock: Callable[..., None], number: int, frame: Any) -> None:
        self._term_signal = int(signal.SIGTERM)


def skip_saves_on_exception(pl: Any, trainer: Any) -> None:
    """Makes the next exception leave every checkpoint as it is."""
    for saver in _savers(pl, trainer):
        own = vars(saver)
        own["on_exception"] = lambda *_, own=own: own.pop("on_exception")


def _savers(pl: Any, trainer: Any) -> list[Any]:
    return [it for it in trainer.callbacks if isinstance(it, pl.callbacks.Checkpoint)]

"""One call of `fit`.

Lightning's public hooks reach neither the position in an epoch nor the scale of the loss, and
`Strategy.process_dataloader` gets a loader only once its sampler has been replaced. So methods of
its private loops are wrapped, for as long as the fit lasts.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._run import Run
from seedbank._trainers.dry_run import EPOCH_END, EVALUATION, DryRun, ending_early
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.job import Job
from seedbank._trainers.lightning import averaging, limits, progress
from seedbank._trainers.lightning.batches import Batches
from seedbank._trainers.lightning.dry_run import DryFit
from seedbank._trainers.lightning.fetcher import Fetcher
from seedbank._trainers.lightning.loading import Loading
from seedbank._trainers.lightning.records import RecordsFolder
from seedbank._trainers.lightning.restoring import Restoring
from seedbank._trainers.lightning.roots import roots_of
from seedbank._trainers.lightning.settings import settings_of
from seedbank._trainers.lightning.signals import Signals
from seedbank._trainers.lightning.unfinished import Unfinished
from seedbank._trainers.lightning.validation import Validation
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.overriding import bypassed, wrapped
from seedbank._trainers.plan import Plan
from seedbank._trainers.saved import TENSORS, Draft
from seedbank._trainers.state.job_state import JobState


def given_seed() -> int | None:
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)


class Fit:
    """Makes the `Job`, and tells it what the stock loops do."""

    def __init__(self, pl: Any, trainer: Any, options: Options, round: int, callback: Any) -> None:
        self.round = round
        self._pl = pl
        self._trainer = trainer
        self._options = options
        self._callback = callback
        self._loop = trainer.fit_loop
        self._unfinished = Unfinished(pl, trainer)
        self._restoring = Restoring(pl, trainer, options.exactness(), callback, self._unfinished)
        self._loading = Loading(pl, trainer, lambda: self._job or self._make_job(), self._restoring)
        self._validation = Validation(pl, trainer)
        self._signals = Signals(pl, trainer)
        self._state = JobState(
            lambda: roots_of(trainer, self._job.steered_data() if self._job else {})
        )
        self._job: Job | None = None
        self._batches: Batches | None = None
        self._folder: RecordsFolder | None = None
        self._dry_fit: DryFit | None = None
        self._hooks = contextlib.ExitStack()

    @property
    def job(self) -> Job:
        if not self._job:
            raise bypassed("the training data was loaded")
        return self._job

    @property
    def batches(self) -> Batches:
        if not self._batches:
            raise bypassed("the training data was loaded")
        return self._batches

    @property
    def has_started(self) -> bool:
        return self._loading.has_started

    @property
    def checkpoints(self) -> Checkpoints:
        return self._restoring.checkpoints

    @property
    def run(self) -> Run | None:
        return self._job.run if self._job else None

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, loop, dry_run = self._trainer, self._loop, DryRun.current()
        self._dry_fit = DryFit(self._pl, trainer, dry_run) if dry_run else None
        self._place_callback()
        with (
            ending_early(dry_run),
            self._signals.deferred(),
            self._unfinished.hooked(),
            self._restoring.hooked(),
            self._loading.hooked(),
            self._validation.hooked(),
            wrapped(
                loop,
                reset=self._reset_epochs,
                on_run_start=self._start,
                on_advance_end=self._end_epoch,
            ),
            wrapped(
                loop.epoch_loop,
                run=self._run_epoch,
                reset=self._reset_batches,
                on_run_start=self._seek,
            ),
            wrapped(trainer, save_checkpoint=self._save_checkpoint),
            wrapped(
                trainer.strategy, setup=self._set_up, save_checkpoint=self._callback.check_saved
            ),
            wrapped(trainer.precision_plugin, clip_grad_by_norm=self._clip_by_norm),
            self._dry_fit.hooked() if self._dry_fit else contextlib.nullcontext(),
            self._hooks,
        ):
            try:
                yield
            finally:
                if self._job and (self.has_started or not self._restoring.resume):
                    self._callback.saved = _stored(self._draft(is_regular=False).unchecked())

    def save(self) -> dict[str, Any] | None:
        """Returns our part of a checkpoint, once there is a job."""
        if not self._job:
            return None
        if is_regular := progress.is_between_batches(self._trainer):
            self._job.leave()
            self._validation.note_dependence()
        return _stored(self._draft(is_regular=is_regular))

    def after_batch(self) -> None:
        if not self._loop._should_accumulate():
            self._signals.after_step(self.job, self.batches.steps_done)
            if self._dry_fit:
                self._dry_fit.after_step(self.batches.steps_done)

    def before_update(self, module: Any, optimizer: Any) -> None:
        self._signals.before_update()
        self.batches.before_update(module, optimizer)

    def before_validation(self) -> None:
        self._signals.before_validation()
        if self._dry_fit:
            self._dry_fit.note_reached(EVALUATION)

    def after_validation(self) -> None:
        self._validation.end()

    def after_validation_batch(self) -> None:
        if self._job:
            self._signals.after_validation_batch(self._job)

    def _set_up(self, stock: Callable[[Any], None], trainer: Any) -> None:
        stock(trainer)
        self._state.note_before_hooks()

    def _save_checkpoint(
        self, stock: Callable[..., None], *arguments: Any, **keywords: Any
    ) -> None:
        # Any of the user's callbacks may save, and they come before ours.
        if self._batches:
            self._batches.end()
        stock(*arguments, **keywords)

    def _draft(self, *, is_regular: bool) -> Draft:
        batches, plan, loaded_in = self.batches, self._plan, self._loop._last_train_dl_reload_epoch
        loop = self._unfinished.state_dict() | {
            "folder": self._folder and self._folder.within_root,
            "is_validating": self._validation.is_under_way,
            "loaded_in_epoch": loaded_in if loaded_in >= 0 else None,
            "is_epoch_cut": bool(plan) and progress.is_epoch_cut(self._loop),
            "batches_into_step": progress.batches_into_step(
                self._loop.epoch_loop, plan.accumulation if plan else 1
            ),
        }
        return self.job.state_dict(
            batches.steps_done, loop, is_regular=is_regular, is_torn=batches.is_in_update
        )

    @property
    def _plan(self) -> Plan | None:
        return self._job.plan if self._job else None

    def _reset_epochs(self, stock: Callable[[], None]) -> None:
        self.job.note_loaded(self._trainer.strategy.model, self._trainer.optimizers)
        self._unfinished.before_epochs()
        if self._loop.is_resuming and self._plan:
            progress.recount_epochs(self._pl, self._loop)
        stock()

    def _reset_batches(self, stock: Callable[[], None]) -> None:
        loop, module = self._loop.epoch_loop, self._trainer.lightning_module
        if loop.restarting and self._plan and module.automatic_optimization:
            progress.recount_batches(loop, self._plan.accumulation)
            ended = self._restoring.loop.get("batches_into_step", 0)
            self.batches.ended_before_resume = min(ended, self._plan.accumulation - 1)
        stock()

    def _start(self, stock: Callable[[], None]) -> None:
        trainer, strategy, is_resume = (
            self._trainer,
            self._trainer.strategy,
            bool(self._restoring.resume),
        )
        self._place_callback()
        if is_resume:
            averaging.take_up(self._pl, trainer)
        stock()
        trained = Trained(
            model=strategy.model,
            optimizers=trainer.optimizers,
            device=strategy.root_device,
            step=self.batches.steps_done,
            settings=settings_of(self._pl, trainer),
            logs_from=0,
            why_not_summed=limits.why_not_summed(self._pl, trainer),
            saved_tensors=lambda: self._callback.saved.pop(TENSORS, ()),
        )
        self.job.start(trained)
        self._loading.note_start()
        self._validation.begin(self.job)

    def _end_epoch(self, stock: Callable[[], None]) -> None:
        if self._plan and not self._loop.epoch_loop._num_ready_batches_reached():
            self.job.pin_state()
        stock()
        self._validation.note_dependence()
        if self._dry_fit:
            self._dry_fit.note_reached(EPOCH_END)

    def _run_epoch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._place_callback()
        if plan := self._plan:
            plan.begin_epoch(self._trainer.current_epoch)
            with contextlib.suppress(TypeError):
                progress.resize_epoch(self._trainer, plan.count(plan.batches_in))
        stock(self.batches.fetcher() if self._plan else fetcher)

    def _seek(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._unfinished.before_batches(fetcher)
        if isinstance(fetcher, Fetcher):
            fetcher.seek(self.batches.position())
        else:
            stock(fetcher)

    def _clip_by_norm(self, stock: Callable[..., None], optimizer: Any, clip_val: float) -> None:
        if not (self._job and self._job.sum and self._job.sum.is_sharded):
            return stock(optimizer, clip_val)
        self._job.clip(self._trainer.precision_plugin.main_params(optimizer), clip_val)

    def _place_callback(self) -> None:
        """After the user's, and before those that save. The Tuner sets them all aside."""
        callbacks = [it for it in self._trainer.callbacks if it is not self._callback]
        saves = [isinstance(it, self._pl.callbacks.Checkpoint) for it in callbacks]
        callbacks.insert([*saves, True].index(True), self._callback)
        self._trainer.callbacks = callbacks

    def _make_job(self) -> Job:
        trainer, restoring = self._trainer, self._restoring
        resume = restoring.make_resume()
        self._folder = RecordsFolder(
            trainer, resume, restoring.checkpoint or "", restoring.loop.get("folder")
        )
        self._job = job = Job(
            self._options,
            restoring.exactness,
            self._folder.path,
            (trainer.global_rank, trainer.world_size),
            self._state,
            self.checkpoints,
            seed=given_seed(),
            round=self.round,
            resume=resume,
            is_fresh=not resume and trainer.global_step == 0,
        )
        self.round = job.seed.round
        self._hooks.enter_context(job.ending(lambda: self.batches.steps_done))
        self._batches = Batches(self._pl, trainer, job, self._callback)
        self._hooks.enter_context(self._batches.hooked())
        return job


def _stored(draft: Draft) -> dict[str, Any]:
    return draft.sealed(None) | {TENSORS: list(draft.tensors)}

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

from seedbank._base import world
from seedbank._run import Run
from seedbank._trainers.job import Job
from seedbank._trainers.lightning import limits, progress
from seedbank._trainers.lightning.batches import Batches
from seedbank._trainers.lightning.checkpoints import (
    KEY,
    is_superseded,
    peek,
    reinstate,
    supersede_last,
)
from seedbank._trainers.lightning.fetcher import Fetcher
from seedbank._trainers.lightning.folder import Folder
from seedbank._trainers.lightning.dry_run import DryFit
from seedbank._trainers.lightning.requeue import Requeue
from seedbank._trainers.lightning.settings import settings_of
from seedbank._trainers.lightning.stand_in import StandIn
from seedbank._trainers.lightning.unfinished import Unfinished
from seedbank._trainers.optimizers import keeping_dtypes
from seedbank._trainers.options import Options, Trained
from seedbank._trainers.overriding import bypassed, overridden, wrapped
from seedbank._trainers.plan import Plan
from seedbank._trainers.dry_run import DryRun, ending_early
from seedbank._trainers.resume import Resume
from seedbank._trainers.saved import Saved
from seedbank.torch._shards import fsdp_modules


def given_seed() -> int | None:
    seed = os.environ.get("PL_GLOBAL_SEED")
    return None if seed is None else int(seed)


class Fit:
    def __init__(self, pl: Any, trainer: Any, options: Options, round: int, callback: Any) -> None:
        self.round = round
        self._pl = pl
        self._trainer = trainer
        self._options = options
        self._callback = callback
        self._loop = trainer.fit_loop
        self._job: Job | None = None
        self._batches: Batches | None = None
        self._folder: Folder | None = None
        self._checkpoint: tuple[Any, dict[str, Any]] | None = None
        """The path of the one to resume, and the options for loading it."""
        self._saved: dict[str, Any] = {}
        self._is_restored = self._has_started = False
        self._dry_fit: DryFit | None = None
        self._hooks = contextlib.ExitStack()
        self._unfinished = Unfinished(pl, trainer)
        self.requeue = Requeue(trainer)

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
    def run(self) -> Run | None:
        return self._job.service.run if self._job else None

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, loop, dry_run = self._trainer, self._loop, DryRun.current()
        self._dry_fit = DryFit(self._pl, trainer, dry_run) if dry_run else None
        self._place_callback()
        with (
            ending_early(dry_run),
            self.requeue.deferred(),
            self._unfinished.hooked(),
            wrapped(
                trainer._checkpoint_connector,
                _select_ckpt_path=self._select,
                restore_optimizers=self._restore_optimizers,
            ),
            wrapped(loop._data_source, dataloader=self._take_over),
            wrapped(
                loop,
                setup_data=self._setup_data,
                load_state_dict=self._load_progress,
                reset=self._reset_epochs,
                on_run_start=self._start,
            ),
            wrapped(
                loop.epoch_loop,
                run=self._run_epoch,
                reset=self._reset_batches,
                on_run_start=self._seek,
            ),
            wrapped(trainer, _run=self._run, save_checkpoint=self._save_checkpoint),
            wrapped(trainer.strategy, save_checkpoint=self._callback.check_saved),
            wrapped(trainer.precision_plugin, clip_grad_by_norm=self._clip_by_norm),
            self._dry_fit.hooked() if self._dry_fit else contextlib.nullcontext(),
            self._hooks,
        ):
            try:
                yield
            finally:
                if self._job:
                    # The weights may yet change before somebody saves them.
                    self._callback.saved = self._state(is_regular=False) | {"proof": None}

    def save(self) -> dict[str, Any] | None:
        if not self._job:
            return None
        if is_regular := progress.is_between_batches(self._trainer):
            self._job.leave()
        return self._state(is_regular=is_regular)

    def after_batch(self) -> None:
        if not self._loop._should_accumulate():
            self.requeue.after_step()
            if self._dry_fit:
                self._dry_fit.after_step(self.batches.steps_done)

    def _select(self, stock: Callable[..., Any], stage: Any, asked: Any, **more: Any) -> Any:
        found = stock(stage, asked, **more)
        return None if asked == "last" and found and is_superseded(self._trainer, found) else found

    def _run(
        self, stock: Callable[..., Any], model: Any, ckpt_path: Any = None, **options: Any
    ) -> Any:
        self._checkpoint = (ckpt_path, options) if ckpt_path else None
        return stock(model, ckpt_path=ckpt_path, **options)

    def _save_checkpoint(
        self, stock: Callable[..., None], *arguments: Any, **keywords: Any
    ) -> None:
        # Any of the user's callbacks may save, and they come before ours.
        if self._batches:
            self._batches.end()
        stock(*arguments, **keywords)

    def _state(self, *, is_regular: bool) -> dict[str, Any]:
        batches, plan, loaded_in = self.batches, self._plan, self._loop._last_train_dl_reload_epoch
        state = self.job.save(
            batches.steps_done, is_regular=is_regular, is_torn=batches.is_in_update
        )
        return (
            state
            | self._unfinished.to_save()
            | {
                "folder": self._folder and self._folder.within_root,
                "loaded_in_epoch": loaded_in if loaded_in >= 0 else None,
                "is_epoch_cut": bool(plan) and progress.is_epoch_cut(self._loop),
                "batches_into_step": progress.batches_into_step(
                    self._loop.epoch_loop, plan.accumulation if plan else 1
                ),
            }
        )

    @property
    def _plan(self) -> Plan | None:
        return self._job.plan if self._job else None

    def _setup_data(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        with (
            overridden(trainer, limit_train_batches=trainer.limit_train_batches),
            self._in_saved_epoch(),
        ):
            stock()
        if isinstance(trainer.train_dataloader, StandIn):
            trainer.train_dataloader.is_open = True

    def _in_saved_epoch(self) -> contextlib.AbstractContextManager[None]:
        """A loader may depend on the epoch in which it is made, and that sets the next reload too."""
        loop, loaded_in = self._loop, self._saved.get("loaded_in_epoch")
        if not self._is_restored or self._has_started or not isinstance(loaded_in, int):
            return contextlib.nullcontext()
        if loop._last_train_dl_reload_epoch != loaded_in:
            loop._combined_loader = None
        return overridden(loop.epoch_progress.current, processed=loaded_in, completed=loaded_in)

    def _take_over(self, stock: Callable[[], Any]) -> Any:
        trainer, loader, limit = self._trainer, stock(), self._trainer.limit_train_batches
        job = self._job or self._make_job()
        plan = job.lay_out(
            loader,
            trainer.accumulate_grad_batches,
            why_not_ours=limits.why_not_ours(self._pl, trainer),
            limit=limit,
            is_sharded=bool(fsdp_modules(trainer.lightning_module)),
            is_as_saved=not self._has_started
            and self._saved.get("loaded_in_epoch") in (None, trainer.current_epoch),
        )
        if not plan:
            return loader
        limits.check(trainer, plan, loader)
        if isinstance(limit, float) and plan.reader.count_slots() is not None:
            # We have taken the fraction, of all the ranks' slots. `_setup_data` puts it back.
            trainer.limit_train_batches = 1.0
        return StandIn(plan, loader)

    def _load_progress(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        self._saved, self._is_restored = _as_dict(self._callback.saved), True
        if self._saved.get("is_epoch_cut"):
            progress.reopen_epoch(self._loop)
        if self._checkpoint and not self._has_started:
            self._unfinished.take_up(self._saved)

    def _restore_optimizers(self, stock: Callable[[], None]) -> None:
        trainer, saved = self._trainer, self._saved and Saved.of(self._saved)
        with keeping_dtypes(trainer.optimizers, trainer.lightning_module, saved or None):
            stock()

    def _reset_epochs(self, stock: Callable[[], None]) -> None:
        self._unfinished.before_epochs()
        if self._loop.is_resuming and self._plan:
            progress.recount_epochs(self._pl, self._loop)
        stock()

    def _reset_batches(self, stock: Callable[[], None]) -> None:
        loop, module = self._loop.epoch_loop, self._trainer.lightning_module
        if loop.restarting and self._plan and module.automatic_optimization:
            progress.recount_batches(loop, self._plan.accumulation)
            ended = _as_dict(self._callback.saved).get("batches_into_step", 0)
            self.batches.ended_before_resume = min(ended, self._plan.accumulation - 1)
        stock()

    def _start(self, stock: Callable[[], None]) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._place_callback()
        self.job.note_loaded(strategy.model, trainer.optimizers)
        stock()
        self._has_started = True
        trained = Trained(
            model=strategy.model,
            optimizers=trainer.optimizers,
            device=strategy.root_device,
            step=self.batches.steps_done,
            settings=settings_of(trainer),
            logs_from=0,
            why_not_summed=limits.why_not_summed(self._pl, trainer),
        )
        self.job.start(trained)
        if trainer.is_global_zero and not (self._checkpoint or self._dry_fit or trained.step):
            supersede_last(trainer)
        elif trainer.is_global_zero:
            reinstate(trainer, self.job.history)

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
        self._job.sum.clip(self._trainer.precision_plugin.main_params(optimizer), clip_val)

    def _place_callback(self) -> None:
        """After the user's, and before those that save. The Tuner sets them all aside."""
        callbacks = [it for it in self._trainer.callbacks if it is not self._callback]
        saves = [isinstance(it, self._pl.callbacks.Checkpoint) for it in callbacks]
        callbacks.insert([*saves, True].index(True), self._callback)
        self._trainer.callbacks = callbacks

    def _make_job(self) -> Job:
        trainer, exactness, resume = self._trainer, self._options.exactness(), None
        if self._checkpoint:
            saved = self._callback.saved if trainer.ckpt_path else self._peek(*self._checkpoint)
            resume, self._saved = Resume(saved, exactness, trainer.global_rank), _as_dict(saved)
        self._folder = Folder(trainer, resume, self._saved.get("folder"))
        self._job = job = Job(
            self._options,
            exactness,
            self._folder.path,
            (trainer.global_rank, trainer.world_size),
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

    def _peek(self, path: Any, options: dict[str, Any]) -> Any:
        """The loader can be asked for before the checkpoint is loaded, as FSDP2 does that late."""
        is_first = self._trainer.is_global_zero
        return world.broadcast(peek(self._trainer, path, **options).get(KEY) if is_first else None)


def _as_dict(saved: Any) -> dict[str, Any]:
    return saved if isinstance(saved, dict) else {}

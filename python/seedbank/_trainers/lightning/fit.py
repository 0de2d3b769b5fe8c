"""One call of `fit`.

Lightning's public hooks reach neither the position in an epoch nor the scale of the loss, and
`Strategy.process_dataloader` gets a loader only once its sampler has been replaced. So methods of
its private loops are wrapped, for as long as the fit lasts.
"""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._run import Run
from seedbank._trainers import loaders
from seedbank._trainers.job import Job, Options
from seedbank._trainers.lightning import progress
from seedbank._trainers.lightning.batches import Batches
from seedbank._trainers.lightning.fetcher import Fetcher
from seedbank._trainers.lightning.stand_in import StandIn
from seedbank._trainers.overriding import bypassed, overridden, wrapped
from seedbank._trainers.plan import Plan
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules

KEY = "seedbank"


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
    def run(self) -> Run | None:
        return self._job.service.run if self._job else None

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, loop, error = self._trainer, self._loop, None
        self._place_callback()
        with (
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
            wrapped(trainer, save_checkpoint=self._save_checkpoint),
            wrapped(trainer.strategy, save_checkpoint=self._callback.check_saved),
            wrapped(trainer.precision_plugin, clip_grad_by_norm=self._clip_by_norm),
            self._hooks,
        ):
            try:
                yield
            except BaseException as raised:
                error = raised
                raise
            finally:
                if self._job:
                    self._callback.saved = self._state(all_ranks_save=False)
                    self._job.close(error)

    def save(self) -> dict[str, Any] | None:
        if not self._job:
            return None
        if is_regular := progress.is_between_batches(self._trainer):
            self._job.leave()
        return self._state(all_ranks_save=is_regular)

    def _save_checkpoint(
        self, stock: Callable[..., None], *arguments: Any, **keywords: Any
    ) -> None:
        # Any of the user's callbacks may save, and they come before ours.
        if self._batches:
            self._batches.end()
        stock(*arguments, **keywords)

    def _state(self, *, all_ranks_save: bool) -> dict[str, Any]:
        state = self.job.save(self._trainer.global_step, all_ranks_save=all_ranks_save)
        if not self._plan:
            return state | {"is_epoch_cut": False}
        ended = progress.batches_into_step(self._loop.epoch_loop, self._plan.accumulation)
        return state | {
            "is_epoch_cut": progress.is_epoch_cut(self._loop),
            "batches_into_step": ended,
        }

    @property
    def _plan(self) -> Plan | None:
        return self._job.plan if self._job else None

    def _setup_data(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        with overridden(trainer, limit_train_batches=trainer.limit_train_batches):
            stock()
        if isinstance(trainer.train_dataloader, StandIn):
            trainer.train_dataloader.is_open = True

    def _take_over(self, stock: Callable[[], Any]) -> Any:
        trainer, loader, limit = self._trainer, stock(), self._trainer.limit_train_batches
        job = self._job or self._make_job()
        plan = job.lay_out(
            loader,
            trainer.accumulate_grad_batches,
            why_not_ours=self._why_not_ours(),
            limit=limit,
            is_sharded=bool(fsdp_modules(trainer.lightning_module)),
        )
        if not plan:
            return loader
        self._check(plan, loader)
        if isinstance(limit, float) and plan.reader.count_slots() is not None:
            # We have taken the fraction, of all the ranks' slots. `_setup_data` puts it back.
            trainer.limit_train_batches = 1.0
        return StandIn(plan, loader)

    def _check(self, plan: Plan, loader: Any) -> None:
        trainer, ranks = self._trainer, plan.layout.members
        would_shuffle = ranks > 1 and trainer._accelerator_connector.use_distributed_sampler
        if would_shuffle and loaders.is_unshuffled(loader):
            raise InvalidArgumentError(
                "the training loader does not ask to be shuffled, yet Lightning shuffles it on "
                "several devices and not on one, so say which is meant: give the loader "
                "shuffle=True, or keep its order with Trainer(use_distributed_sampler=False)"
            )
        if plan.passes > 1 and not trainer.lightning_module.automatic_optimization:
            raise InvalidArgumentError(
                f"with manual optimization a rank has one slot in a step, and this global batch "
                f"gives each of the {ranks} ranks {plan.passes}"
            )
        if trainer.strategy.handles_gradient_accumulation and plan.passes != plan.accumulation:
            raise InvalidArgumentError(
                f"under {type(trainer.strategy).__name__}, this global batch on {ranks} ranks "
                f"needs accumulate_grad_batches={plan.passes}, not {plan.accumulation}"
            )

    def _load_progress(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        stock(*arguments, **keywords)
        if isinstance(saved := self._callback.saved, dict) and saved.get("is_epoch_cut"):
            progress.reopen_epoch(self._loop)

    def _reset_epochs(self, stock: Callable[[], None]) -> None:
        if self._loop.is_resuming and self._plan:
            progress.recount_epochs(self._pl, self._loop)
        stock()

    def _reset_batches(self, stock: Callable[[], None]) -> None:
        loop, module = self._loop.epoch_loop, self._trainer.lightning_module
        if loop.restarting and self._plan and module.automatic_optimization:
            progress.recount_batches(loop, self._plan.accumulation)
            ended = (self._callback.saved or {}).get("batches_into_step", 0)
            self.batches.ended_before_resume = min(ended, self._plan.accumulation - 1)
        stock()

    def _start(self, stock: Callable[[], None]) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._place_callback()
        stock()
        settings = {it: getattr(trainer, it) for it in ("precision", "gradient_clip_val")}
        self.job.start(strategy.model, strategy.root_device, self._why_not_summed(), settings)

    def _run_epoch(self, stock: Callable[[Any], None], fetcher: Any) -> None:
        self._place_callback()
        stock(self.batches.fetcher() if self._plan else fetcher)

    def _seek(self, stock: Callable[[Any], None], fetcher: Any) -> None:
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
        trainer, saved = self._trainer, self._callback.saved
        self._job = job = Job(
            self._options,
            str(trainer.log_dir or trainer.default_root_dir),
            (trainer.global_rank, trainer.world_size),
            seed=given_seed(),
            round=self.round,
            is_fresh=not trainer.ckpt_path and trainer.global_step == 0,
            saved=saved if trainer.ckpt_path else None,
        )
        self.round = job.seed.round
        self._batches = Batches(self._pl, trainer, job, self._callback)
        self._hooks.enter_context(self._batches.hooked())
        if trainer.ckpt_path and saved is None:
            job.say_checkpoint_is_stock()
        return job

    def _why_not_ours(self) -> str | None:
        pl, trainer = self._pl, self._trainer
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        if replicas != trainer.world_size:
            return "tensor parallelism gives several ranks the same batch"
        if isinstance(trainer.strategy, pl.strategies.XLAStrategy):
            return "XLA has its own loader and its own sum"
        if any(
            isinstance(it, pl.callbacks.GradientAccumulationScheduler) for it in trainer.callbacks
        ):
            return "a GradientAccumulationScheduler changes the global batch"
        if trainer.overfit_batches:
            return "overfit_batches replaces the sampler"
        signatures = importlib.import_module(f"{pl.__name__}.utilities.signature_utils")
        step = trainer.lightning_module.training_step
        if signatures.is_param_in_hook_signature(step, "dataloader_iter", explicit=True):
            return "training_step fetches its own batches"
        return None

    def _why_not_summed(self) -> str | None:
        trainer, strategy = self._trainer, self._trainer.strategy
        plain = self._pl.strategies.SingleDeviceStrategy, self._pl.strategies.DDPStrategy
        is_known = isinstance(strategy, plain) or fsdp_modules(trainer.lightning_module)
        if not is_known or strategy.handles_gradient_accumulation:
            return f"{type(strategy).__name__} adds the gradients itself"
        if not trainer.lightning_module.automatic_optimization:
            return "with manual optimization, the module decides when gradients are added"
        if any(isinstance(it, torch.optim.LBFGS) for it in trainer.optimizers):
            return "LBFGS steers by the loss of one rank's slot"
        return None

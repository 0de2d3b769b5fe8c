"""Taking over the training loader, each time that Lightning asks for one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._trainers.feed import Offer
from seedbank._trainers.job import Job
from seedbank._trainers.lightning import limits
from seedbank._trainers.lightning.restoring import Restoring
from seedbank._trainers.lightning.stand_in import StandIn
from seedbank._trainers.overriding import overridden, wrapped
from seedbank.torch._shards import fsdp_modules


class Loading:
    """Gives the user's loader to the job, and a stand-in to Lightning."""

    def __init__(self, pl: Any, trainer: Any, job: Callable[[], Job], restoring: Restoring) -> None:
        self._pl, self._trainer, self._job, self._restoring = pl, trainer, job, restoring
        self._loop = trainer.fit_loop
        self._has_started = False

    @property
    def has_started(self) -> bool:
        return self._has_started

    def note_start(self) -> None:
        self._has_started = True

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with (
            wrapped(self._loop._data_source, dataloader=self._take_over),
            wrapped(self._loop, setup_data=self._setup_data),
        ):
            yield

    def _setup_data(self, stock: Callable[[], None]) -> None:
        trainer = self._trainer
        with (
            overridden(trainer, limit_train_batches=trainer.limit_train_batches),
            self._in_saved_epoch(),
        ):
            stock()
        if isinstance(trainer.train_dataloader, StandIn):
            trainer.train_dataloader.is_open = True
        self._restoring.check()

    def _in_saved_epoch(self) -> contextlib.AbstractContextManager[None]:
        """A loader may depend on the epoch in which it is made, and that sets the next reload too."""
        loop, loaded_in = self._loop, self._restoring.loop.get("loaded_in_epoch")
        if not self._restoring.is_restored or self._has_started or not isinstance(loaded_in, int):
            return contextlib.nullcontext()
        if loop._last_train_dl_reload_epoch != loaded_in:
            loop._combined_loader = None
        return overridden(loop.epoch_progress.current, processed=loaded_in, completed=loaded_in)

    def _as_one_rank(self, make: Callable[[], Any]) -> Any:
        with wrapped(
            self._trainer.strategy.cluster_environment,
            world_size=lambda _: 1,
            global_rank=lambda _: 0,
        ):
            return make()

    def _take_over(self, stock: Callable[[], Any]) -> Any:
        trainer, loader, limit = self._trainer, stock(), self._trainer.limit_train_batches
        job = self._job()
        loaded_in = self._restoring.loop.get("loaded_in_epoch")
        offer = Offer(
            loader=loader,
            accumulation=trainer.accumulate_grad_batches,
            as_one_rank=lambda: self._as_one_rank(stock),
            why_not_ours=limits.why_not_ours(self._pl, trainer),
            limit=limit,
            is_sharded=bool(fsdp_modules(trainer.lightning_module)),
            is_as_saved=not self._has_started and loaded_in in (None, trainer.current_epoch),
        )
        if not (plan := job.lay_out(offer)):
            return loader
        limits.check(trainer, plan, loader)
        if isinstance(limit, float) and plan.reader.count_slots() is not None:
            # We have taken the fraction, of all the ranks' slots. `_setup_data` puts it back.
            trainer.limit_train_batches = 1.0
        return StandIn(plan, loader)

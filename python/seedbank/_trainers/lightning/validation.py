"""Validating as one rank would, where a callback or a scheduler goes by the result."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from seedbank._trainers import evaluation
from seedbank._trainers.evaluation import EvaluationLoader, Round
from seedbank._trainers.job import Job
from seedbank._trainers.lightning.logs import Logs
from seedbank._trainers.overriding import overridden, wrapped
from seedbank._trainers.state import classes
from seedbank.torch._data.step import Pass
from seedbank.torch._watch import explanations


def monitored(pl: Any, trainer: Any) -> dict[str, str]:
    """Says of each metric that steers the fit what it decides."""
    kinds = pl.callbacks.ModelCheckpoint, pl.callbacks.EarlyStopping
    watchers = (it for it in trainer.callbacks if isinstance(it, kinds))
    plateaus = (it for it in trainer.lr_scheduler_configs if it.reduce_on_plateau)
    found = {it.monitor: explanations.THE_BEST_MODEL for it in watchers}
    found |= {it.monitor: explanations.THE_SCHEDULE for it in plateaus}
    return {name: what for name, what in found.items() if name}


class Validation:
    """Deals the batches to the ranks if it can, and tells the job which metrics depend on them."""

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer = pl, trainer
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._logs = Logs(pl, trainer, self._loop._results, "validation_step")
        self._job: Job | None = None
        self._known: set[str] = set()
        """It names the metrics that had a value when training began."""
        self._plain: list[Any] = []
        self._dealt: list[_Dealt] = []
        self._is_under_way = False
        self._call_behind: Callable[[Any], str | None] = lambda _: None
        self._calls: dict[str, str] = {}
        """It has the call to all ranks that a logged value comes from, by the value's name."""

    @property
    def is_under_way(self) -> bool:
        """It stays True if an exception has ended the validation."""
        return self._is_under_way

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with (
            wrapped(self._loop._data_source, dataloader=self._note_loaders),
            wrapped(self._loop, run=self._run),
            self._logs.hooked() if self._trainer.world_size > 1 else contextlib.nullcontext(),
        ):
            yield

    def begin(self, job: Job) -> None:
        self._job, self._known = job, {*self._trainer._logger_connector._callback_metrics}

    def end(self) -> None:
        if self._job and self._is_under_way:
            self._is_under_way = False
            self._job.unpin_state()

    def note_dependence(self) -> None:
        """Looks at how the monitored metrics have been logged so far."""
        if not (self._job and self._job.sum):
            return
        logged = [
            *self._loop._results.values(),
            *self._trainer.fit_loop.epoch_loop._results.values(),
        ]
        for name, what in monitored(self._pl, self._trainer).items():
            names = name, re.sub(r"(_epoch|_step)?(/dataloader_idx_\d+)?$", "", name, count=1)
            reasons = (self._why_dependent(it) for it in logged if it.meta.name in names)
            if reason := next(filter(None, reasons), None):
                self._job.note_rank_dependence(
                    f"{name} decides {what}, and depends on the ranks because {reason}",
                    begins_now=name not in self._known,
                )

    def _note_loaders(self, stock: Callable[[], Any]) -> Any:
        loaders = stock()
        self._plain, self._dealt = [*loaders] if type(loaders) in (list, tuple) else [loaders], []
        return loaders

    def _run(self, stock: Callable[[], Any]) -> Any:
        trainer, loop, job = self._trainer, self._loop, self._job
        # Lightning insists on the same options as in an earlier validation, and ours may differ.
        for key in [key for key, it in loop._results.items() if it.is_tensor]:
            del loop._results[key]
        if job and not trainer.sanity_checking:
            self._is_under_way = True
            if self._may_be_saved():
                loop._module_mode.capture(trainer.lightning_module)
                job.pin_state()
        results = self._validate(stock)
        self.end()
        return results

    def _may_be_saved(self) -> bool:
        """Whether a signal or an exception can lead to a checkpoint from within a validation."""
        trainer, kind = self._trainer, self._pl.callbacks.OnExceptionCheckpoint
        requeues = getattr(
            trainer._accelerator_connector.cluster_environment, "auto_requeue", False
        )
        return requeues or any(
            isinstance(it, kind) or getattr(it, "save_on_exception", False)
            for it in trainer.callbacks
        )

    def _validate(self, stock: Callable[[], Any]) -> Any:
        trainer, loop, job = self._trainer, self._loop, self._job
        if not (job and job.sum and monitored(self._pl, trainer)) or trainer.sanity_checking:
            return stock()
        loop.setup_data()
        if not self._why_not_dealt():
            self._dealt = self._dealt or [_Dealt(it, job, n) for n, it in enumerate(self._plain)]
        with contextlib.ExitStack() as stack:
            if self._dealt:
                for it in self._dealt:
                    it.plan(trainer.global_step, trainer.limit_val_batches)
                combined = type(loop._combined_loader)(self._dealt, "sequential")
                # That is what `trainer.val_dataloaders` shows the user's hooks.
                vars(combined)["_iterables"] = loop._combined_loader.iterables
                lengths = [*map(len, self._dealt)]
                stack.enter_context(
                    overridden(loop, _combined_loader=combined, _max_batches=lengths)
                )
                stack.enter_context(wrapped(loop, _evaluation_step=self._evaluate))
                stack.enter_context(wrapped(trainer.strategy, validation_step=self._step))
            results = stock()
        self.note_dependence()
        return results

    def _evaluate(
        self, stock: Callable[..., None], batch: Any, index: int, loader: int, *more: Any
    ) -> None:
        job = self._job
        assert job
        round = self._dealt[loader].rounds[index]
        current = Pass(round.number_for(job.member), is_spare=job.member >= round.working)
        with (
            job.evaluating(
                self._trainer.global_step, loader, current.slot, is_spare=current.is_spare
            ) as self._call_behind,
            self._logs.holding(current),
        ):
            stock(batch, index, loader, *more)

    def _step(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        assert self._job and self._job.sum
        output = stock(*arguments, **keywords)
        if self._job.members > 1:
            calls = ((name, self._call_behind(it)) for name, it in self._logs.held)
            self._calls |= {name: call for name, call in calls if call}
            self._logs.release(self._job.sum.ranks)
        return output

    def _why_not_dealt(self) -> str | None:
        trainer = self._trainer
        if not trainer._accelerator_connector.use_distributed_sampler:
            return "use_distributed_sampler=False leaves it to you to split the validation data"
        for loader in self._plain:
            if reason := evaluation.why_not_dealt(loader):
                return reason
            if evaluation.is_stream(loader):
                return "each rank reads the validation stream by itself"
        module = type(trainer.lightning_module)
        for kind in module, *map(type, trainer.callbacks):
            hooks = "on_validation_epoch_end", *["on_validation_end"] * (kind is module)
            if hook := next((it for it in hooks if classes.overrides(kind, it)), None):
                return f"{kind.__name__}.{hook} may combine whichever batches a rank has had"
        return None

    def _why_dependent(self, metric: Any) -> str | None:
        hook = metric.meta.fx.partition(".")[0]
        if "validation" in hook and (reason := self._why_not_dealt()):
            return reason
        if hook not in ("training_step", "validation_step"):
            return f"it is logged in {hook}, and not in validation_step or training_step"
        if call := self._calls.get(metric.meta.name):
            return f"it comes from {call}, a call to all ranks"
        if metric.is_tensor or (hook == "validation_step" and _only_counts(metric.value)):
            return None
        return f"each rank adds up its own {type(metric.value).__name__}"


class _Dealt:
    """Stands for one of the user's loaders during a validation, and has one batch for each round."""

    def __init__(self, loader: Any, job: Job, number: int) -> None:
        self.rounds: list[Round] = []
        self._loader = loader
        self._seed = job.seed
        self._step = 0
        self._batches = EvaluationLoader(
            loader, (job.member, job.members), f"{evaluation.NAME}-{number}"
        )

    def plan(self, step: int, limit: float) -> None:
        """Lists the rounds. An int `limit` is a number of batches, and a float is a fraction."""
        most = limit if isinstance(limit, int) else math.floor(len(self._loader) * limit)
        self._step, self.rounds = step, self._batches.plan(self._seed.value, step, most)

    def __len__(self) -> int:
        return len(self.rounds)

    def __iter__(self) -> Iterator[Any]:
        return (it.batch for it in self._batches.load(self._seed.value, self._step, self.rounds))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _only_counts(metric: Any) -> bool:
    """Whether a torchmetric's states are whole numbers, which add up alike in any order."""
    states = [it for part in metric.modules() for it in getattr(part, "metric_state", {}).values()]
    return all(torch.is_tensor(it) and not it.is_floating_point() for it in states)

"""Where a trainer enters seedbank, through our class or under `seedbank exec`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from seedbank._run import Run
from seedbank._trainers import exec
from seedbank._trainers.dry_run import DryRun, ending_process
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.lightning import saving
from seedbank._trainers.lightning.callback import Hooks
from seedbank._trainers.lightning.fit import Fit, given_seed
from seedbank._trainers.lightning.format import Files
from seedbank._trainers.lightning.signals import skip_saves_on_exception
from seedbank._trainers.options import Options
from seedbank._trainers.overriding import wrapped
from seedbank.errors import InexactError, SeedbankError

_rounds: weakref.WeakKeyDictionary[Any, dict[int | None, int]] = weakref.WeakKeyDictionary()
"""It has, by module and seed, how often that has been fitted. A second fit usually has a new trainer."""

_VERSION_FIELDS = {"_version", "_id", "_run_id"}
"""Lightning's loggers keep None in one of these, until they make up a version."""


class Fits:
    """Stays with a trainer through all its fits, and goes with it to the processes that it spawns."""

    def __init__(self, pl: Any, trainer: Any, callback: Hooks, options: Options) -> None:
        self._package: str = pl.__name__
        self._trainer, self._callback = trainer, callback
        self._given = self._options = options
        self._round = 0
        self._has_fitted_here = self._takes_last = False
        # Unlike `wrapped`, this lasts through a pickle.
        vars(trainer).update(_fit_impl=self.fit_here, save_checkpoint=self.save_checkpoint)

    @property
    def run(self) -> Run | None:
        return self._callback.fit.run if self._callback.fit else None

    @contextlib.contextmanager
    def fitting(self, model: Any, more: Sequence[Any], keywords: dict[str, Any]) -> Iterator[None]:
        """Goes around a call of the stock `fit` with those arguments."""
        trainer, module, seed = self._trainer, getattr(model, "_orig_mod", model), given_seed()
        rounds = (
            _rounds.setdefault(module, {}) if isinstance(module, self._pl.LightningModule) else {}
        )
        if trainer.global_step == 0:
            self._round = rounds.get(seed, 0)
        self._has_fitted_here = False
        try:
            with ending_process(DryRun.current()):
                exec.note_start()
                self._options = exec.with_flags(self._given)
                with self._ready_to_resume(named=keywords.get("ckpt_path") or any(more[3:4])):
                    yield
        finally:
            # The Tuner takes its steps back, and those of spawned processes are not counted here.
            if trainer.global_step or not self._has_fitted_here:
                rounds[seed] = self._round + 1

    def fit_here(self, *arguments: Any, **keywords: Any) -> None:
        """Goes in place of `_fit_impl`, which runs inside the processes that the strategy launches."""
        trainer, callback, self._has_fitted_here = self._trainer, self._callback, True
        callback.fit = fit = Fit(self._pl, trainer, self._options, self._round, callback)
        stock = functools.partial(type(trainer)._fit_impl, trainer)
        call = inspect.signature(stock).bind(*arguments, **keywords)
        if self._takes_last and not call.arguments.get("ckpt_path"):
            call.arguments["ckpt_path"] = "last"
        try:
            with fit.hooked():
                stock(*call.args, **call.kwargs)
        except SeedbankError as error:
            if isinstance(error, InexactError) or not fit.has_started:
                skip_saves_on_exception(self._pl, trainer)
            raise
        finally:
            callback.fit, self._round = None, fit.round

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """Saves as the stock method does. The checkpoint gets its name only when it is whole."""
        pl, trainer, fit = self._pl, self._trainer, self._callback.fit
        checkpoints = fit.checkpoints if fit else Checkpoints(Files(pl, trainer, {}))
        with wrapped(
            trainer.strategy, save_checkpoint=saving.Saving(pl, trainer, checkpoints).save
        ):
            type(trainer).save_checkpoint(trainer, *arguments, **keywords)

    @property
    def _pl(self) -> Any:
        return importlib.import_module(self._package)

    @contextlib.contextmanager
    def _ready_to_resume(self, named: object) -> Iterator[None]:
        """Gives the checkpoints a folder in which a restart finds them, if the command resumes."""
        trainer = self._trainer
        savers = [it for it in trainer.checkpoint_callbacks if hasattr(it, "dirpath")]
        is_named = named or trainer._checkpoint_connector._user_managed
        self._takes_last = (
            bool(savers) and exec.resumes() and not (is_named or saving.is_tuning(trainer))
        )
        for saver in savers if exec.resumes() else ():
            saver.dirpath = saver.dirpath or self._fixed_folder()
        with exec.resuming_in(it.dirpath for it in savers if self._takes_last):
            yield

    def _fixed_folder(self) -> str:
        """Returns where Lightning would save, without a version that is new at each start."""
        trainer, logger = self._trainer, self._trainer.logger
        parts = [getattr(logger, "save_dir", None) or trainer.default_root_dir]
        if logger:
            parts.append(logger.name)
            if _VERSION_FIELDS.isdisjoint(vars(logger).get("_seedbank_once_none", ())):
                version = logger.version
                parts.append(version if isinstance(version, str) else f"version_{version}")
        folder = os.path.join(*map(str, parts), "checkpoints")
        return os.path.realpath(folder) if saving.is_local(folder) else folder


def fit_under_exec(
    pl: Any,
    callback: type[Hooks],
    trainer: Any,
    stock: Any,
    model: Any,
    *more: Any,
    **keywords: Any,
) -> None:
    """Goes in place of the stock class's own `fit`."""
    if "_seedbank_fits" not in (own := vars(trainer)):
        own["_seedbank_fits"] = Fits(pl, trainer, callback(), Options())
    with own["_seedbank_fits"].fitting(model, more, keywords):
        stock(model, *more, **keywords)

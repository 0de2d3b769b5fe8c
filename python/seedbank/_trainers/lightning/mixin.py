"""Our `Trainer`, apart from which of Lightning's two packages it is for."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar

from seedbank._run import Run
from seedbank._trainers.dry_run import DryRun, ending_process
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.lightning.callback import Hooks
from seedbank._trainers.lightning.fit import Fit, given_seed
from seedbank._trainers.lightning.format import Files
from seedbank._trainers.lightning.saving import Saving
from seedbank._trainers.lightning.signals import skip_saves_on_exception
from seedbank._trainers.options import Options
from seedbank._trainers.overriding import wrapped
from seedbank.errors import InexactError, SeedbankError

_rounds: weakref.WeakKeyDictionary[Any, dict[int | None, int]] = weakref.WeakKeyDictionary()
"""It has, by module and seed, how often that has been fitted. A second fit usually has a new trainer."""


class Mixin:
    _pl: ClassVar[Any]
    _Callback: ClassVar[type[Hooks]]
    global_step: int

    def __init__(
        self,
        *,
        global_batch_size: int | None = None,
        fixed_sum: bool = True,
        reseed: Any = (),
        watch_every: int = 1,
        exact: bool | None = None,
        split: Any = None,
        **keywords: Any,
    ) -> None:
        super().__init__(**keywords)
        self._seedbank_options = Options(
            global_batch_size, fixed_sum, reseed, watch_every, exact, split
        )
        self._seedbank_callback = self._Callback()
        self._seedbank_round = 0
        self._seedbank_fitted_here = False

    @property
    def seedbank_run(self) -> Run | None:
        """It is the job's run during `fit`, from `on_train_start` on."""
        fit = self._seedbank_callback.fit
        return fit.run if fit else None

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        """Runs the full optimization routine, as the stock method does."""
        module, seed = getattr(model, "_orig_mod", model), given_seed()
        rounds = (
            _rounds.setdefault(module, {}) if isinstance(module, self._pl.LightningModule) else {}
        )
        if self.global_step == 0:
            self._seedbank_round = rounds.get(seed, 0)
        self._seedbank_fitted_here = False
        try:
            with ending_process(DryRun.current()):
                super().fit(model, *arguments, **keywords)  # type: ignore[misc]
        finally:
            # The Tuner takes its steps back, and those of spawned processes are not counted here.
            if self.global_step or not self._seedbank_fitted_here:
                rounds[seed] = self._seedbank_round + 1

    def save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        """Saves as the stock method does. The checkpoint gets its name only when it is whole."""
        trainer: Any = self
        fit = self._seedbank_callback.fit
        checkpoints = fit.checkpoints if fit else Checkpoints(Files(self._pl, self, {}))
        with wrapped(trainer.strategy, save_checkpoint=Saving(self._pl, self, checkpoints).save):
            super().save_checkpoint(*arguments, **keywords)  # type: ignore[misc]

    def _fit_impl(self, *arguments: Any, **keywords: Any) -> None:
        # Unlike `fit`, this runs inside the processes that the strategy launches.
        callback, self._seedbank_fitted_here = self._seedbank_callback, True
        callback.fit = fit = Fit(
            self._pl, self, self._seedbank_options, self._seedbank_round, callback
        )
        try:
            with fit.hooked():
                super()._fit_impl(*arguments, **keywords)  # type: ignore[misc]
        except SeedbankError as error:
            if isinstance(error, InexactError) or not fit.has_started:
                skip_saves_on_exception(self._pl, self)
            raise
        finally:
            callback.fit, self._seedbank_round = None, fit.round

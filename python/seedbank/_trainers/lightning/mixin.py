"""Our `Trainer`, apart from which of Lightning's two packages it is for."""

from __future__ import annotations

from typing import Any, ClassVar

from seedbank._run import Run
from seedbank._trainers.lightning.callback import Hooks
from seedbank._trainers.lightning.entry import Fits
from seedbank._trainers.options import Options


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
        options = Options(global_batch_size, fixed_sum, reseed, watch_every, exact, split)
        self._seedbank_fits = Fits(self._pl, self, self._Callback(), options)

    @property
    def seedbank_run(self) -> Run | None:
        """It is the job's run during `fit`, from `on_train_start` on."""
        return self._seedbank_fits.run

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        """Runs the full optimization routine, as the stock method does."""
        # LightningCLI finds its options by reading this call.
        with self._seedbank_fits.fitting(model, arguments, keywords):
            super().fit(model, *arguments, **keywords)  # type: ignore[misc]

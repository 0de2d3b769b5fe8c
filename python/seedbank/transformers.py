"""Hugging Face's `Trainer`, with the same weights after any crash and on any number of ranks."""

from __future__ import annotations

from typing import Any

from seedbank._run import Run
from seedbank._trainers.huggingface import entry
from seedbank._trainers.huggingface.dry_run import redirect
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.options import Options
from seedbank._trainers.overriding import require_mixin_first

__all__ = ["Trainer", "TrainerMixin"]

_UNDER_EXEC = {
    "__init__": entry.construct,
    "train": entry.train,
    "_precompute_ref_logps": entry.precompute,
}


class TrainerMixin:
    """Goes before a subclass of the stock class: `class Mine(TrainerMixin, SFTTrainer)`.

    A step has as many slots as ranks times accumulation steps, unless `global_batch_size` gives its
    samples. `fixed_sum=False` leaves the gradient sum to DDP. `reseed` and `split` are as for
    `Streams.loader`. `watch_every` thins the steps that are recorded for `seedbank diff`, and 0 records none.
    With `exact=False`, what cannot be exact gets a warning in place of an `InexactError`.
    """

    seedbank_run: Run | None = None
    """It is the job's run during `train`, from `on_train_begin` on."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        require_mixin_first(cls, TrainerMixin, transformers.Trainer)

    def __init__(
        self,
        *arguments: Any,
        global_batch_size: int | None = None,
        fixed_sum: bool = True,
        reseed: Any = (),
        watch_every: int = 1,
        exact: bool | None = None,
        split: Any = None,
        **keywords: Any,
    ) -> None:
        self._seedbank_options = Options(
            global_batch_size, fixed_sum, reseed, watch_every, exact, split
        )
        redirect([*arguments, *keywords.values()])
        super().__init__(*arguments, **keywords)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        """Trains as the stock method does. `True` resumes from the job's last intact checkpoint, if any."""
        stock = super().train  # type: ignore[misc]
        return entry.train(self, stock, resume_from_checkpoint, trial, *more, **keywords)

    def _precompute_ref_logps(self, *arguments: Any, **keywords: Any) -> Any:
        stock = super()._precompute_ref_logps  # type: ignore[misc]
        return entry.precompute(self, stock, *arguments, **keywords)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """Takes the place of `transformers.Trainer`. The seed is `args.seed`; `TrainerMixin` has the rest."""

"""Hugging Face's `Trainer`, with the same weights after any crash and on any number of ranks."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from seedbank._run import Run
from seedbank._trainers.huggingface import checkpoints
from seedbank._trainers.huggingface.library import transformers
from seedbank._trainers.huggingface.training import Training
from seedbank._trainers.job import Options
from seedbank._trainers.overriding import require_mixin_first

__all__ = ["Trainer", "TrainerMixin"]


class TrainerMixin:
    """Goes before a subclass of the stock class: `class Mine(TrainerMixin, SFTTrainer)`.

    A step has as many slots as ranks times accumulation steps, unless `global_batch_size` gives its
    samples. `fixed_sum=False` leaves the gradient sum to DDP. `reseed` is as for `Streams.loader`.
    `watch_every` thins the steps that are recorded for `seedbank diff`, and 0 records none.
    """

    seedbank_run: Run | None = None
    """During `train`, from `on_train_begin` on, unless there is no server."""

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
        **keywords: Any,
    ) -> None:
        self._seedbank_options = Options(global_batch_size, fixed_sum, reseed, watch_every)
        self._seedbank_rounds: dict[int, int] = {}
        super().__init__(*arguments, **keywords)

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        """As the stock method. `True` resumes from the last checkpoint that was saved whole."""
        trainer: Any = self
        if resume_from_checkpoint is True:
            resume_from_checkpoint = checkpoints.last_whole(Path(trainer.args.output_dir))
        # With `model_init` the stock class seeds anew, and trains another model.
        rounds = {} if trainer.model_init else self._seedbank_rounds
        options, checkpoint = self._seedbank_options, resume_from_checkpoint or None
        with Training(trainer, options, rounds, checkpoint, trial).hooked():
            stock = super().train  # type: ignore[misc]
            return stock(resume_from_checkpoint, trial, *more, **keywords)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """In place of `transformers.Trainer`. The seed is `args.seed`; `TrainerMixin` has the rest."""

"""Keeping a dry run away from the job's own folder, checkpoints and loggers."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seedbank._trainers.dry_run import EPOCH_END, EVALUATION, DryRun
from seedbank._trainers.lightning.format import Files
from seedbank._trainers.overriding import overridden, wrapped


class DryFit:
    def __init__(self, pl: Any, trainer: Any, dry_run: DryRun) -> None:
        self._pl = pl
        self._trainer = trainer
        self._dry_run = dry_run
        self._is_saving = False
        self._reached: set[str] = set()

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer, folder = self._trainer, self._dry_run.folder
        # A module may call its logger, so it gets one that takes any call.
        silent = importlib.import_module(f"{self._pl.__name__}.loggers.logger").DummyLogger
        logger = type("Silent", (silent,), {"save_dir": folder, "log_dir": folder})()
        with (
            overridden(
                trainer, _loggers=[logger][: len(trainer.loggers)], _default_root_dir=folder
            ),
            wrapped(trainer, save_checkpoint=self._save_checkpoint),
            wrapped(trainer._checkpoint_connector, _select_ckpt_path=self._select),
            wrapped(trainer._callback_connector, _attach_model_callbacks=self._drop_savers),
        ):
            yield

    def note_reached(self, what: str) -> None:
        self._reached.add(what)

    def after_step(self, step: int) -> None:
        trainer, dry_run = self._trainer, self._dry_run
        most = trainer.estimated_stepping_batches
        if dry_run.saves_after(step, most if most > 0 else math.inf):
            with overridden(self, _is_saving=True):
                trainer.save_checkpoint(file := str(Path(dry_run.folder, "middle.ckpt")))
            if trainer.is_global_zero:
                dry_run.report(checkpoint=file)
        unreached = {EPOCH_END, *[EVALUATION] * trainer.enable_validation} - self._reached
        dry_run.stop_if_over(step, unreached, is_rank_zero=trainer.is_global_zero)

    def _save_checkpoint(
        self, stock: Callable[..., None], *arguments: Any, **keywords: Any
    ) -> None:
        if self._is_saving:
            stock(*arguments, **keywords)

    def _drop_savers(self, stock: Callable[[], None]) -> None:
        stock()
        saver = self._pl.callbacks.Checkpoint
        self._trainer.callbacks = [
            it for it in self._trainer.callbacks if not isinstance(it, saver)
        ]

    def _select(self, stock: Callable[..., Any], *_: Any, **__: Any) -> str | None:
        trainer, dry_run = self._trainer, self._dry_run
        if not dry_run.replayed:
            return dry_run.checkpoint
        named = (getattr(it, "dirpath", None) for it in trainer.checkpoint_callbacks)
        files = {*Path(dry_run.replayed).rglob("*.ckpt")}
        files |= {file for it in named if it for file in Path(it).glob("*.ckpt")}
        return dry_run.nearest(Files(self._pl, trainer, {}), files)

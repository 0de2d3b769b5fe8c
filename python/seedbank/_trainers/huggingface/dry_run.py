"""Keeping a dry run away from the job's own folder and loggers."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from seedbank._trainers.dry_run import DryRun
from seedbank._trainers.huggingface import format
from seedbank._trainers.huggingface.library import transformers


def redirect(candidates: Iterable[Any]) -> None:
    """In a dry run, points any `TrainingArguments` at the scratch folder and turns reporting off.

    Call it before the stock constructor, which makes the folder, the loggers and the Hub's
    repository.
    """
    if dry_run := DryRun.current():
        for args in candidates:
            if isinstance(args, transformers.TrainingArguments):
                args.output_dir, args.report_to, args.push_to_hub = dry_run.folder, [], False


def prepare(trainer: Any, dry_run: DryRun) -> str | None:
    """Redirects the trainer, removes its integrations, and returns any checkpoint to resume."""
    redirect([trainer.args])
    for callback in list(trainer.callback_handler.callbacks):
        if any(
            it.__module__.startswith("transformers.integrations") for it in type(callback).__mro__
        ):
            trainer.remove_callback(callback)
    if not dry_run.replayed:
        return dry_run.checkpoint
    folders = format.Folders()
    named = (it for it in Path(dry_run.replayed).iterdir() if folders.is_named(it.name))
    return dry_run.nearest(folders, (it for it in named if not folders.is_unfinished(it)))

"""Where a trainer enters seedbank, through our class or under `seedbank exec`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from seedbank._trainers import exec
from seedbank._trainers.dry_run import DryRun, ending_early, ending_process
from seedbank._trainers.huggingface import reference
from seedbank._trainers.huggingface.dry_run import prepare, redirect
from seedbank._trainers.huggingface.training import training
from seedbank._trainers.options import Options


def construct(trainer: Any, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
    """Goes in place of the stock constructor, in a dry run."""
    redirect([*arguments, *keywords.values()])
    stock(*arguments, **keywords)


def precompute(trainer: Any, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Goes in place of TRL's `_precompute_ref_logps`, which its constructor calls."""
    exactness = _options_of(trainer).exactness()
    return reference.precompute(trainer, exactness, stock, *arguments, **keywords)


def train(
    trainer: Any,
    stock: Callable[..., Any],
    resume_from_checkpoint: Any = None,
    trial: Any = None,
    *more: Any,
    **keywords: Any,
) -> Any:
    """Goes in place of the stock `train`."""
    own, dry_run, checkpoint = vars(trainer), DryRun.current(), resume_from_checkpoint
    # With `model_init` the stock class seeds anew, and trains another model.
    rounds = {} if trainer.model_init else own.setdefault("_seedbank_rounds", {})
    with ending_process(dry_run), ending_early(dry_run), contextlib.ExitStack() as stack:
        exec.note_start()
        options = _options_of(trainer)
        if dry_run:
            checkpoint = prepare(trainer, dry_run)
        elif not checkpoint and exec.resumes():
            checkpoint = True
            stack.enter_context(exec.resuming_in([trainer._get_output_dir(trial)]))
        with training(trainer, options, rounds, checkpoint, trial) as found:
            return stock(found, trial, *more, **keywords)


def _options_of(trainer: Any) -> Options:
    return exec.with_flags(vars(trainer).get("_seedbank_options", Options()))

"""Finding the checkpoint that a `train` resumes, and checking it as the stock class loads it."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._trainers.dry_run import DryRun
from seedbank._trainers.folder import best
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.huggingface import adapters, format, saving
from seedbank._trainers.optimizers import keeping_dtypes
from seedbank._trainers.overriding import overridden, wrapped
from seedbank._trainers.resume import Resume
from seedbank.errors import CheckpointError, NotFoundError

_MODELS = format.Folders(checks_model_only=True)


class Restoring:
    """Makes the `Resume`, if there is a checkpoint. Every rank makes one."""

    def __init__(
        self, trainer: Any, exactness: Exactness, checkpoints: Checkpoints, asked: Any
    ) -> None:
        """`asked` is the user's `resume_from_checkpoint`."""
        self._trainer = trainer
        self._has_loaded = False
        self.checkpoint, branch, is_checked = world.decided(lambda: _chosen(asked, checkpoints))
        self.resume: Resume | None = None
        if not self.checkpoint:
            return
        args = trainer.args
        checkpoints.note_resumed(self.checkpoint)
        membership = args.process_index, args.world_size
        self.resume = resume = Resume(format.read(self.checkpoint), exactness, membership, branch)
        # The search has looked only at rank 0's copy.
        checks = args.should_save and not (is_checked and args.process_index == 0)
        damaged = format.damaged_files(self.checkpoint, resume.saved) if checks else []
        resume.check_digests(sorted({it for names in world.gather(damaged) for it in names}))

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with wrapped(
            self._trainer,
            _load_from_checkpoint=self._load_model,
            _load_rng_state=self._load_rng_state,
            _load_optimizer_and_scheduler=self._load_optimizer_and_scheduler,
            _load_callback_state=self._load_callback_state,
            _issue_warnings_after_load=self._issue_warnings_after_load,
            _load_best_model=self._load_best_model,
        ):
            yield

    def _load_model(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        trainer = self._trainer
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with adapters.loading_as_trained(model):
            stock(*arguments, **keywords)

    def _load_optimizer_and_scheduler(self, stock: Callable[[Any], None], checkpoint: Any) -> None:
        saved, self._has_loaded = self.resume.saved if self.resume else None, True
        args = self._trainer.args
        # Some releases would load to `cpu:0` on several ranks, which torch refuses.
        device = torch.device("cpu") if args.device.type == "cpu" else args.device
        with (
            overridden(args, _setup_devices=device),
            keeping_dtypes([self._trainer.optimizer], self._trainer.model, saved),
        ):
            stock(checkpoint)

    def _load_callback_state(self, stock: Callable[[], None]) -> None:
        """The stock class calls it once it has the trainer's state back."""
        saving.restore_callbacks(self._trainer)
        stock()
        if self.resume and self.checkpoint and not DryRun.current():
            self._find_best(self.resume, Path(self.checkpoint))

    def _find_best(self, resume: Resume, checkpoint: Path) -> None:
        trainer = self._trainer
        if not (saved := format.state_in(checkpoint).get("best_model_checkpoint")):
            return
        found = best.relocated(saved, [checkpoint.parent, trainer.args.output_dir])
        problem = None
        if trainer.args.load_best_model_at_end:
            problem = world.decided(lambda: best.why_unusable(found, _MODELS))
        if problem:
            resume.refute(problem)
        trainer.state.best_model_checkpoint = (
            found if Path(found).is_dir() and not problem else None
        )

    def _load_best_model(self, stock: Callable[[], None]) -> None:
        found = self._trainer.state.best_model_checkpoint
        if problem := world.decided(lambda: best.why_unusable(found, _MODELS)):
            raise CheckpointError(problem)
        stock()

    def _issue_warnings_after_load(self, stock: Callable[[Any], None], result: Any) -> None:
        """A checkpoint with no fingerprints can still show that its weights had other names."""
        saved = self.resume.saved if self.resume else None
        has_none = saved and not (saved.fingerprints and saved.fingerprints.state)
        if self.resume and has_none and result.unexpected_keys and not self._has_loaded:
            self.resume.refute(
                f"the checkpoint has {len(result.unexpected_keys)} weights under names that the model "
                f"lacks, such as {result.unexpected_keys[0]}, so they are not loaded; load it with "
                "from_pretrained, and save it into the same folder with save_original_format=False"
            )
        stock(result)

    def _load_rng_state(self, stock: Callable[..., Any], checkpoint: Any) -> None:
        """In a checkpoint without digests, a rank's file may be torn. Our draws do not depend on it."""
        torn = pickle.UnpicklingError, EOFError, OSError, RuntimeError
        with contextlib.suppress(*torn if self.resume and self.resume.saved else ()):
            stock(checkpoint)


def _chosen(asked: Any, checkpoints: Checkpoints) -> tuple[str | None, str | None, bool]:
    """Returns the checkpoint, the branch that a search has found, and whether it has checked the files."""
    if isinstance(asked, str) and not Path(asked).exists():
        # A command line gives these as text.
        asked = {"true": True, "false": False, "none": None}.get(asked.strip().lower(), asked)
    if asked is True:
        found = checkpoints.last_intact()
        return str(found) if found else None, checkpoints.branch, True
    if not asked:
        return None, None, False
    if not Path(asked).is_dir():
        raise NotFoundError(
            f"there is no checkpoint {asked}; give the folder of one, or True for the job's last"
        )
    format.state_in(asked)
    return str(asked), None, False

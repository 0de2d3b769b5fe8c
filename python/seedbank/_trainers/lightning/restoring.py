"""Following Lightning as it loads a checkpoint, which may be before or after the job is made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._trainers.lightning import progress
from seedbank._trainers.lightning.checkpoints import KEY, digests_of, peek
from seedbank._trainers.lightning.unfinished import Unfinished
from seedbank._trainers.optimizers import keeping_dtypes
from seedbank._trainers.overriding import wrapped
from seedbank._trainers.resume import Resume
from seedbank._trainers.saved import Saved


class Restoring:
    """Reads our part of the checkpoint that a fit resumes, and checks Lightning's part."""

    def __init__(
        self, trainer: Any, exactness: Exactness, callback: Any, unfinished: Unfinished
    ) -> None:
        self.exactness = exactness
        self.checkpoint: str | None = None
        self.resume: Resume | None = None
        """It is made with the job."""
        self.is_restored = False
        """Whether the loops have their counters back."""
        self._trainer, self._callback, self._unfinished = trainer, callback, unfinished
        self._options: dict[str, Any] = {}
        self._saved: Saved | None = None
        self._digests: dict[str, str] | None = None
        """They are those of what was loaded, until they have been checked."""

    @property
    def loop(self) -> dict[str, Any]:
        """It is what the fit that saved the checkpoint has noted of its loops."""
        return self._saved.loop if self._saved else {}

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        trainer = self._trainer
        with (
            wrapped(trainer, _run=self._run),
            wrapped(trainer.strategy, load_checkpoint=self._load_checkpoint),
            wrapped(trainer.fit_loop, load_state_dict=self._load_progress),
            wrapped(trainer._checkpoint_connector, restore_optimizers=self._restore_optimizers),
        ):
            yield

    def make_resume(self) -> Resume | None:
        """Looks into a checkpoint that is not yet loaded, as under FSDP2. Every rank calls it."""
        trainer, checkpoint = self._trainer, self.checkpoint
        if not checkpoint:
            return None
        stored = self._callback.saved
        if not trainer.ckpt_path:
            stored = world.decided(lambda: peek(trainer, checkpoint, **self._options).get(KEY))
        self.resume = Resume(stored, self.exactness, (trainer.global_rank, trainer.world_size))
        self._saved = self.resume.saved
        return self.resume

    def check(self) -> None:
        """Checks the loaded entries, as soon as there is a job too. Every rank calls it."""
        if not (self.resume and self.is_restored and self._digests is not None):
            return
        found, self._digests = self._digests, None
        saved = (self.resume.saved and self.resume.saved.digests) or {}
        damaged = [f"entry {name!r}" for name, it in saved.items() if found.get(name) != it]
        self.resume.check_digests(world.broadcast(damaged))
        if not self.resume.is_branch and self.resume.saved:
            self._unfinished.stay_stopped()

    def _run(
        self, stock: Callable[..., Any], model: Any, ckpt_path: Any = None, **options: Any
    ) -> Any:
        self.checkpoint, self._options = str(ckpt_path) if ckpt_path else None, options
        return stock(model, ckpt_path=ckpt_path, **options)

    def _load_checkpoint(self, stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Takes the digests before a migration or a hook can change an entry."""
        checkpoint = stock(*arguments, **keywords)
        if not self.is_restored:
            self._digests = digests_of(checkpoint)
        return checkpoint

    def _load_progress(self, stock: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """The Tuner calls it too, when it takes its steps back."""
        stock(*arguments, **keywords)
        stored, is_first = self._callback.saved, not self.is_restored
        self._saved, self.is_restored = None if stored is None else Saved.of(stored), True
        if self.loop.get("is_epoch_cut"):
            progress.reopen_epoch(self._trainer.fit_loop)
        if self.checkpoint and is_first:
            self._unfinished.take_up(self.loop)

    def _restore_optimizers(self, stock: Callable[[], None]) -> None:
        with keeping_dtypes(self._trainer.optimizers, self._trainer.lightning_module, self._saved):
            stock()

"""Following Lightning as it loads a checkpoint, which may be before or after the job is made."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seedbank._base import world
from seedbank._base.exactness import Exactness
from seedbank._trainers.folder.best import relocated, why_unusable
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.lightning import progress, saving
from seedbank._trainers.lightning.format import KEY, Files, digests_of, peek
from seedbank._trainers.lightning.unfinished import Unfinished
from seedbank._trainers.optimizers import keeping_dtypes
from seedbank._trainers.overriding import wrapped
from seedbank._trainers.resume import Resume
from seedbank._trainers.saved import Saved

_LAST = "last"


class Restoring:
    """Reads our part of the checkpoint that a fit resumes, and checks Lightning's part."""

    def __init__(
        self, pl: Any, trainer: Any, exactness: Exactness, callback: Any, unfinished: Unfinished
    ) -> None:
        self.exactness = exactness
        self.checkpoint: str | None = None
        """It is known once the job has its folders."""
        self.resume: Resume | None = None
        """It is made with the job."""
        self.is_restored = False
        """Whether the loops have their counters back."""
        self._trainer, self._callback, self._unfinished = trainer, callback, unfinished
        self._pl = pl
        self._options: dict[str, Any] = {}
        self._format = Files(pl, trainer, self._options)
        self.checkpoints = Checkpoints(self._format)
        self._asked: Any = None
        self._branch: str | None = None
        self._has_folders = False
        self._best: list[str] = []
        self._until_end = contextlib.ExitStack()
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
            wrapped(
                trainer._checkpoint_connector,
                _parse_ckpt_path=self._parse_path,
                _restore_modules_and_callbacks=self._restore,
                restore_callbacks=self._restore_callbacks,
                restore_optimizers=self._restore_optimizers,
            ),
            self._until_end,
        ):
            yield

    def make_resume(self) -> Resume | None:
        """Looks into a checkpoint that is not yet loaded, as under FSDP2. Every rank calls it."""
        self._take_folders()
        trainer, checkpoint = self._trainer, self.checkpoint
        if not checkpoint:
            return None
        stored = self._callback.saved
        if not trainer.ckpt_path:
            stored = world.decided(lambda: peek(trainer, checkpoint, **self._options).get(KEY))
        self.resume = Resume(
            stored, self.exactness, (trainer.global_rank, trainer.world_size), self._branch
        )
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
        if problem := world.decided(self._why_best_unusable):
            self.resume.refute(problem)
        if not self.resume.is_branch and self.resume.saved:
            self._unfinished.stay_stopped()

    def _parse_path(self, stock: Callable[..., Any], stage: Any, asked: Any, **more: Any) -> Any:
        """Leaves the search for the last checkpoint until the ranks have met and the folders are known."""
        savers = [
            it for it in self._trainer.callbacks if isinstance(it, self._pl.callbacks.Checkpoint)
        ]
        places = [getattr(it, "dirpath", None) or self._trainer.default_root_dir for it in savers]
        is_ours = asked == _LAST and places and all(map(saving.is_local, places))
        return _LAST if is_ours else stock(stage, asked, **more)

    def _run(
        self, stock: Callable[..., Any], model: Any, ckpt_path: Any = None, **options: Any
    ) -> Any:
        self._asked = ckpt_path
        self._options.update(options)
        return stock(model, ckpt_path=ckpt_path, **options)

    def _take_folders(self) -> None:
        """Claims the folders in which the callbacks save, and finds the checkpoint. Every rank calls it."""
        if self._has_folders:
            return
        self._has_folders, checkpoints, enter = (
            True,
            self.checkpoints,
            self._until_end.enter_context,
        )
        folders = filter(saving.is_local, saving.folders_of(self._pl, self._trainer))
        world.decided(lambda: enter(checkpoints.holding(folders, claims=True)))
        enter(saving.Saving(self._pl, self._trainer, checkpoints).linking_and_removing())
        found = self._asked
        if found == _LAST:
            found, self._branch = world.decided(
                lambda: (checkpoints.last_intact(), checkpoints.branch)
            )
        self.checkpoint = str(found) if found else None
        if found and saving.is_local(found):
            checkpoints.note_resumed(found)

    def _restore(
        self, stock: Callable[..., None], _: Any = None, *more: Any, **keywords: Any
    ) -> None:
        self._take_folders()
        precision = self._trainer.precision_plugin
        if self.checkpoint and isinstance(precision, self._pl.plugins.DoublePrecision):
            # Lightning would load into float32, and widen the model only then.
            precision.convert_module(self._trainer.lightning_module)
        stock(self.checkpoint, *more, **keywords)

    def _restore_callbacks(self, stock: Callable[[], None]) -> None:
        """A `ModelCheckpoint` whose folder has moved would forget its best checkpoints."""
        states = self._trainer._checkpoint_connector._loaded_checkpoint.get("callbacks") or {}
        for saver in self._trainer.checkpoint_callbacks if saving.is_local(self.checkpoint) else ():
            state = states.get(saver.state_key)
            is_stock = isinstance(saver, self._pl.callbacks.ModelCheckpoint) and saving.is_local(
                saver.dirpath
            )
            if state and is_stock and "best_k_models" in state:
                states[saver.state_key] = state = _moved(
                    state, Path(str(self.checkpoint)).parent, saver.dirpath
                )
                self._best += (
                    [state["best_model_path"]] if saver.monitor and state["best_model_path"] else []
                )
        stock()

    def _why_best_unusable(self) -> str | None:
        """One that is gone may have given way to a later one, which the job will come to again."""
        best = (it for it in self._best if Path(it) != Path(str(self.checkpoint)))
        due = (
            it
            for it in best
            if Path(it).exists() or not self.checkpoints.has_later(self._trainer.global_step)
        )
        return next(filter(None, (why_unusable(it, self._format) for it in due)), None)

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
        if self.loop.get("is_validating"):
            progress.reopen_validation(self._trainer.fit_loop.epoch_loop)
        if self.checkpoint and is_first:
            self._unfinished.take_up(self.loop)

    def _restore_optimizers(self, stock: Callable[[], None]) -> None:
        with keeping_dtypes(self._trainer.optimizers, self._trainer.lightning_module, self._saved):
            stock()


def _moved(state: dict[str, Any], beside: Path, own: str) -> dict[str, Any]:
    """Returns the state of a `ModelCheckpoint` with its paths as they are now."""
    if state.get("dirpath") == own:
        return state

    def found(path: str) -> str:
        return path and relocated(path, [beside.resolve(), own])

    last = Path(own, Path(state["last_model_path"]).name)
    return state | {
        "dirpath": own,
        "best_model_path": found(state["best_model_path"]),
        "kth_best_model_path": found(state["kth_best_model_path"]),
        "best_k_models": {found(path): it for path, it in state["best_k_models"].items()},
        "last_model_path": str(last)
        if state["last_model_path"] and last.parent == beside.resolve()
        else "",
    }

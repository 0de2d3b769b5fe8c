"""Making Lightning's saves, links and deletions go through the job's `Checkpoints`."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seedbank._trainers.folder import files
from seedbank._trainers.folder.checkpoints import Checkpoints
from seedbank._trainers.overriding import wrapped


def is_local(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


def is_tuning(trainer: Any) -> bool:
    return any(getattr(it, "_early_exit", False) for it in trainer.callbacks)


def folders_of(pl: Any, trainer: Any) -> list[Any]:
    """Lists where the trainer's callbacks save. The Tuner's fit saves nothing, and is no new job."""
    if is_tuning(trainer):
        return []
    savers = (it for it in trainer.callbacks if isinstance(it, pl.callbacks.Checkpoint))
    return [it.dirpath for it in savers if getattr(it, "dirpath", None)]


class Saving:
    """Lightning writes to TMPDIR and then moves, which across file systems is a copy in place."""

    def __init__(self, pl: Any, trainer: Any, checkpoints: Checkpoints) -> None:
        self._pl, self._trainer, self._checkpoints = pl, trainer, checkpoints

    def save(
        self, stock: Callable[..., None], checkpoint: Any, path: Any, *more: Any, **keywords: Any
    ) -> None:
        if not self._is_ours(path):
            return stock(checkpoint, path, *more, **keywords)
        draft = files.draft_for(Path(path))
        try:
            stock(checkpoint, str(draft), *more, **keywords)
        except BaseException:
            if self._trainer.is_global_zero:
                files.remove(draft)
            raise
        if self._trainer.is_global_zero:
            self._checkpoints.make_way(path)
            files.put(draft, Path(path))

    @contextlib.contextmanager
    def linking_and_removing(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped(trainer.strategy, remove_checkpoint=self._remove))
            for saver in trainer.callbacks:
                if isinstance(saver, self._pl.callbacks.ModelCheckpoint):
                    stack.enter_context(wrapped(saver, _link_checkpoint=self._link))
            yield

    def _remove(self, stock: Callable[[Any], None], path: Any) -> None:
        if not self._is_ours(path):
            stock(path)
        elif self._trainer.is_global_zero:
            self._checkpoints.remove(path)

    def _link(self, stock: Callable[..., None], trainer: Any, target: str, link: str) -> None:
        if not self._is_ours(link) or os.path.abspath(target) == os.path.abspath(link):
            return stock(trainer, target, link)
        if trainer.is_global_zero:
            files.remove(draft := files.draft_for(Path(link)))
            try:
                draft.symlink_to(os.path.relpath(target, draft.parent))
            except OSError:
                # Some file systems have no links.
                shutil.copy(target, draft)
            self._checkpoints.make_way(link)
            files.put(draft, Path(link))
        trainer.strategy.barrier()

    def _is_ours(self, path: Any) -> bool:
        """Another plugin may write later or elsewhere, and DeepSpeed writes on every node."""
        strategy, plugins = self._trainer.strategy, self._pl.plugins
        is_plain = type(strategy.checkpoint_io) is plugins.TorchCheckpointIO
        return (
            is_plain
            and is_local(path)
            and not isinstance(strategy, self._pl.strategies.DeepSpeedStrategy)
        )

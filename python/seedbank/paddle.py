"""What makes `paddle.Model.fit` exact. Importing it imports Paddle."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import paddle

from seedbank._base import checked
from seedbank._local import libraries
from seedbank._streams import Streams
from seedbank._trainers.paddle.fit import Fit, Options, running_fit

__all__ = ["ExactFit"]


class ExactFit(paddle.callbacks.Callback):  # type: ignore[misc]
    """Gives `fit` the same weights after a crash and on any number of ranks, or stops it.

    Every rank gives it to `fit`, which then resumes from the last checkpoint in `folder`. It saves
    after each epoch and every `save_every` steps, and keeps the last `keep`, or with None all.
    `streams` has the seed. If it is a run, that run's generators go into the checkpoints.

    A step has `global_batch_size` samples. Without that, it has one batch for each rank of the first
    start. `reseed` has the data's private generators that seedbank cannot find.
    """

    def __init__(
        self,
        streams: Streams,
        folder: str | os.PathLike[str],
        *,
        global_batch_size: int | None = None,
        save_every: int | None = None,
        keep: int | None = 3,
        reseed: Any = (),
    ) -> None:
        super().__init__()
        if not isinstance(streams, Streams):
            raise TypeError(
                f"expected seedbank.Streams(seed) or a run, not {type(streams).__name__}"
            )
        counts = {"global batch size": global_batch_size, "save interval": save_every}
        counts |= {"number to keep": keep}
        size, every, kept = (
            None if it is None else checked.integer(name, it, least=1, bits=32)
            for name, it in counts.items()
        )
        reseeded = libraries.to_reseed(reseed)
        self._options = Options(streams, Path(folder).resolve(), size, every, kept, reseeded)

    def on_train_begin(self, logs: Any = None) -> None:
        Fit(self.model, self._options, self, running_fit())

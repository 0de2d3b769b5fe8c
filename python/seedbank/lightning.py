"""Lightning's `Trainer`, with the same weights after any crash and on any number of ranks."""

from __future__ import annotations

import functools
from typing import Any

from seedbank._trainers import versions
from seedbank._trainers.lightning.callback import Hooks
from seedbank._trainers.lightning.entry import fit_under_exec
from seedbank._trainers.lightning.mixin import Mixin
from seedbank._trainers.overriding import require_mixin_first

__all__ = ["Trainer", "TrainerMixin"]

_pl: Any = versions.imported("lightning").pytorch


class _Hooks(Hooks, _pl.Callback):  # type: ignore[misc]
    pass


_UNDER_EXEC = {"fit": functools.partial(fit_under_exec, _pl, _Hooks)}


class TrainerMixin(Mixin):
    """Goes before a subclass of the stock class: `class Mine(TrainerMixin, TheirTrainer)`.

    A step has as many slots as ranks times `accumulate_grad_batches`, unless `global_batch_size`
    gives its samples. `fixed_sum=False` leaves the gradient sum to DDP. `reseed` and `split`
    are as for `Streams.loader`. `watch_every` thins the steps that are recorded for `seedbank diff`, and 0
    records none. With `exact=False`, what cannot be exact gets a warning in place of an
    `InexactError`.
    """

    _pl, _Callback = _pl, _Hooks

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        require_mixin_first(cls, TrainerMixin, _pl.Trainer)


class Trainer(TrainerMixin, _pl.Trainer):  # type: ignore[misc]
    """In place of `lightning.Trainer`. The seed is `seed_everything`'s."""

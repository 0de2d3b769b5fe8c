"""The fixed sum, for a plain loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from seedbank._base.log import tell
from seedbank._base.packages import refuse_paddle
from seedbank._base.warning import warn
from seedbank.errors import InvalidArgumentError
from seedbank.torch import _kernels
from seedbank.torch._data.step import Pass, Step
from seedbank.torch._step import accelerated
from seedbank.torch._step.stepper import Stepper
from seedbank.torch._step.updates import Updates
from seedbank.torch._sum.fixed_sum import FixedSum
from seedbank.torch._sum.models import caveat_of

_NO_PASS = Pass(0, is_spare=True, is_first=True, is_last=True)


class GradientSum:
    """Computes a step as DDP would with one rank for each slot, whichever ranks there are.

    It takes the place of `DistributedDataParallel`, and like it starts by copying the first rank's
    parameters to the others. A model that is wrapped in one works too, and so does one that
    `fully_shard` has sharded. `group` is the process group of the ranks that share the slots, and
    `scaler` the loop's `GradScaler`, if it has one.
    """

    def __init__(self, model: Any, *, group: Any = None, scaler: Any = None) -> None:
        refuse_paddle(model, "GradientSum")
        self._model = model
        self._sum = FixedSum(model, group)
        self._rank_dependence: list[str] = []
        self._stepper = Stepper(model, self._sum, note_rank_dependence=self._rank_dependence.append)
        self._updates = Updates(model)
        if scaler is not None:
            # It makes its scale on first use, which a rank with no slot would never get to.
            scaler.scale(torch.zeros((), device=next(model.parameters()).device))
        self._has_looked = False

    def over(self, step: Step) -> Iterator[Any]:
        """Yields this rank's batches, each inside its slot's scope, for a forward and backward pass.

        When the loop ends, each parameter's `grad` has been replaced by the sum over all slots, on
        every rank. So divide a mean loss by `step.slots`, and clip afterwards.
        """
        self._check(step)
        self._updates.follow(step)
        for current in step.passes:
            batch = current.batch if current.is_spare else step.batches[current.slot]
            with (
                self._stepper.run_pass(step, current, batch, step.recorder),
                _kernels.naming_refusals_in(self._model, step.exactness),
            ):
                yield batch
        if not step.passes:
            with self._stepper.open_pass(step, _NO_PASS), self._stepper.summing(step, _NO_PASS):
                pass
        while self._rank_dependence:
            reason = self._rank_dependence.pop(0)
            if step.recorder:
                step.recorder.note_rank_dependence(reason)
            elif self._sum.ranks.own == 0:
                tell(f"{reason}, so the weights depend on the number of ranks")
        if all(it.grad is None for it in self._model.parameters()):
            warn(
                "no slot of a step had a gradient; call backward inside the loop over "
                "GradientSum.over, and do not make a list of it"
            )
        self._stepper.end_passes(step, step.recorder)

    def clip_grad_norm_(self, max_norm: float) -> Any:
        """Clips all the parameters as torch's function does, but alike to the bit on any sharding."""
        return self._stepper.clip(self._model.parameters(), max_norm)

    def _check(self, step: Step) -> None:
        layout = self._sum.layout
        if not self._has_looked and (caveat := caveat_of(self._model)):
            step.exactness.breach(caveat, is_rank_zero=layout.member == 0)
        self._has_looked = True
        if list(step.batches) != list(layout.share(step.slots)):
            raise InvalidArgumentError(
                f"rank {layout.member} of {layout.members} was given slots {list(step.batches)} of "
                f"{step.slots}; make the loader and the sum after init_process_group, for the same "
                "ranks, and give the loader sharded=True if the model is under FSDP, and only then"
            )
        if self._sum.is_sharded and len(step.passes) < layout.passes(step.slots):
            raise InvalidArgumentError("under FSDP, give the loader sharded=True")
        accelerated.check()

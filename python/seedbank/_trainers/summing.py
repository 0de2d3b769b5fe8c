"""Whether a job's gradients are added in our fixed order, and what is lost if not."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from seedbank._trainers.options import Options, Trained
from seedbank._trainers.plan import Plan
from seedbank.errors import InvalidArgumentError
from seedbank.torch._data.layout import Layout
from seedbank.torch._records.state import outside_parameters
from seedbank.torch._shards import fsdp_modules, is_sharded
from seedbank.torch._sum import models
from seedbank.torch._sum.fixed_sum import FixedSum


def sum_for(
    trained: Trained,
    outside: Iterable[Any],
    plan: Plan | None,
    options: Options,
    breach: Callable[[str], None],
) -> FixedSum | None:
    """Returns the job's sum, if it can have one. `outside` has its modules beside the model."""
    fixed, model = None, trained.model
    parameters = [*outside_parameters(model, trained.optimizers).values()]
    if plan and options.fixed_sum:
        reason = models.why_not_summable(model) or _why_misdealt(plan.layout, trained)
        if parameters and fsdp_modules(model):
            reason = (
                reason or "the optimizer has a parameter that the sharded model lacks; put it in"
            )
        # One slot leaves nothing to add.
        reason = reason or (trained.why_not_summed if plan.layout.slots > 1 else None)
        if reason:
            breach(
                "the samples and the draws are the same on any number of ranks, but the weights "
                f"only to rounding, since {reason}"
            )
        elif not trained.why_not_summed:
            # Without a global batch, the user has asked for these passes on these ranks.
            compares_passes = options.global_batch_size is not None
            fixed = FixedSum(_together(model, outside, parameters), compares_passes=compares_passes)
            for parameter in parameters if plan.layout.members > 1 else ():
                fixed.ranks.copy_first(parameter)
            if fixed.is_sharded and trained.device.type == "cpu":
                _unfuse(trained.optimizers)
    caveat = models.caveat_of(model)
    if not fixed:
        if plan:
            _require_even_slots(plan.layout)
        is_alone = plan and plan.layout.slots == 1
        caveat = caveat or (None if is_alone else models.running_statistics_caveat(model))
    if caveat:
        breach(caveat)
    return fixed


def _together(model: Any, outside: Iterable[Any], parameters: list[Any]) -> Any:
    """Returns one module with all that a pass may change, as a teacher's BatchNorm does its buffers."""
    moving = [
        module
        for module in outside
        if not is_sharded(module) and any(it.training and it._buffers for it in module.modules())
    ]
    if fsdp_modules(model) or not (moving or parameters):
        return model
    together = torch.nn.ModuleDict({"model": model, "outside": torch.nn.ModuleList(moving)})
    # `ParameterList` would wrap a plain tensor anew, and the optimizer would not see its gradient.
    together._parameters.update(
        (f"optimizer's parameter {n}", it) for n, it in enumerate(parameters)
    )
    return together


def _unfuse(optimizers: Iterable[Any]) -> None:
    """On a CPU a fused update rounds the last elements of a shard otherwise than the rest."""
    for group in (group for it in optimizers for group in it.param_groups if group.get("fused")):
        group["fused"] = False


def _why_misdealt(layout: Layout, trained: Trained) -> str | None:
    if layout.is_dealt_round == bool(fsdp_modules(trained.model)) or layout.members == 1:
        return None
    return "the model is not sharded as the trainer's settings had said; shard it before the loader is made"


def _require_even_slots(layout: Layout) -> None:
    if layout.slots % layout.members:
        raise InvalidArgumentError(
            f"{layout.members} ranks cannot share {layout.slots} slots evenly, as they must where "
            "seedbank does not add the gradients; change the ranks or the global batch"
        )

"""Finding the models whose step cannot be made the same on any number of ranks."""

from __future__ import annotations

from typing import Any

import torch

from seedbank.torch._shards import fsdp_modules, is_sharded
from seedbank.torch._sum import ddp
from seedbank.torch._sum.sharded import why_not_shard_summable

_ATOMIC = {
    "LigerExperts.forward": 'turn that one off with liger_kernel_config={"swiglu": False}',
    "LigerGroupNorm.forward": "use torch's GroupNorm",
}


def why_not_summable(model: Any) -> str | None:
    """Returns why the model's gradients cannot be added in a fixed order, or None if they can."""
    if fsdp_modules(model):
        return why_not_shard_summable(model)
    if is_sharded(model):
        return (
            "the model is sharded, and its library adds the gradients itself; shard it with FSDP2"
        )
    if any(isinstance(it, torch.nn.DataParallel) for it in model.modules()):
        return "nn.DataParallel splits each slot among however many GPUs there are; use DDP"
    if any(it.static_graph for it in ddp.wrappers_in(model)):
        return "DDP with static_graph=True insists on adding the gradients itself; leave that out"
    return None


def caveat_of(model: Any) -> str | None:
    """Describes a module that keeps the job from being exact under any sum, if there is one."""
    for name, module in model.named_modules():
        # Liger gives its method to the model's own module.
        if remedy := _ATOMIC.get(getattr(module.forward, "__qualname__", "")):
            return (
                f"{name} has a kernel of Liger's that adds its gradients atomically, in an order "
                f"that changes from run to run; {remedy}"
            )
        if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
            return (
                f"{name} is a SyncBatchNorm, which normalizes over whichever slots run side by "
                "side, so the weights depend on the number of ranks; use a plain BatchNorm"
            )
    return None


def running_statistics_caveat(model: Any) -> str | None:
    """Describes a module whose running statistics depend on the number of ranks, if there is one.

    It applies where seedbank does not add the gradients, and so does not manage the buffers.
    """
    for name, module in model.named_modules():
        if getattr(module, "track_running_stats", False) and module.training:
            return (
                f"{name} is a {type(module).__name__}, whose running statistics depend on the "
                "number of ranks where seedbank does not add the gradients; use GroupNorm"
            )
    return None

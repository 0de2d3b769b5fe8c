"""Finding the models whose step cannot be made the same on any number of ranks."""

from __future__ import annotations

from typing import Any

import torch

from seedbank.torch._shards import fsdp_modules, is_sharded
from seedbank.torch._sum import ddp
from seedbank.torch._sum.sharded import why_not_shard_summable


def why_not_summable(model: Any) -> str | None:
    """Returns why the model's gradients cannot be added in a fixed order, or None if they can."""
    if fsdp_modules(model):
        return why_not_shard_summable(model)
    if is_sharded(model):
        return "the model is sharded, and its library adds the gradients itself"
    if any(isinstance(it, torch.nn.DataParallel) for it in model.modules()):
        return "nn.DataParallel splits each slot among however many GPUs there are"
    if any(it.static_graph for it in ddp.wrappers_in(model)):
        return "DDP with static_graph=True insists on adding the gradients itself"
    return None


def sync_batch_norm_caveat(model: Any) -> str | None:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.SyncBatchNorm) and module.training:
            return (
                f"{name} is a SyncBatchNorm, which normalizes over whichever slots run side by "
                "side, so the weights depend on the number of ranks; a plain BatchNorm's do not"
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
                "number of ranks where seedbank does not add the gradients"
            )
    return None

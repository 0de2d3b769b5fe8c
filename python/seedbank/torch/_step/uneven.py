"""Letting a pass gather a value for each sample, although one of the step's batches is short.

The stock trainers fill that batch with repeated samples, and train on them. Ours stays short, and a
call whose tensors differ in size from rank to rank would abort or hang.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import _pytree as pytree

from seedbank.errors import InvalidArgumentError
from seedbank.torch import _hosts
from seedbank.torch._step.calls import GATHERS, OF_ONE_SIZE, Call


def fit(call: Call) -> Any:
    """Gives a rank as many rows of each other rank as it has itself, by repeating or dropping some.

    It is a `Handler`. All ranks raise `InvalidArgumentError` for any other call whose sizes differ.
    """
    count, is_gather = call.group.size(), call.method in GATHERS
    if count != dist.get_world_size() or not (is_gather or call.method in OF_ONE_SIZE):
        return None
    outputs, inputs = (
        [*filter(torch.is_tensor, pytree.tree_leaves(it))]
        for it in (call.arguments[0], call.arguments[1:2])
    )
    own = inputs[0] if is_gather else outputs[0]
    # A caller who lists tensors of several sizes has seen to this already.
    has_several = call.method in ("allgather", "alltoall") and any(
        it.numel() != own.numel() for it in outputs + inputs
    )
    shapes = _hosts.of().gather_objects(None if has_several else tuple(own.shape))
    if None in shapes or len({*map(math.prod, shapes)}) == 1:
        return None
    if not (is_gather and all(it and it[0] and it[1:] == shapes[0][1:] for it in shapes)):
        raise InvalidArgumentError(
            f"the batches of this step differ in size, as at the end of an epoch, and {call.name} "
            f"needs one size on all ranks, not {shapes}; have the loader drop its last batch"
        )
    with torch.no_grad():
        filled = own[torch.arange(max(it[0] for it in shapes), device=own.device) % len(own)]
        everyone = [torch.empty_like(filled) for _ in shapes]
        work = dist.all_gather(everyone, filled, call.group, async_op=True)
        work.wait()
        parts = outputs if call.method == "allgather" else outputs[0].view(count, -1)
        for part, theirs in zip(parts, everyone):
            part.copy_(theirs[: len(own)].view_as(part))
    return work

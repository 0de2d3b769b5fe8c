"""Clipping by a norm that does not depend on how the gradients are sharded.

Each square becomes a whole number of units, and whole numbers add up alike in any order. A unit is
at most 2^-40 of the largest square.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from seedbank.torch._shards import local

_BITS = 21
"""Of the largest element, so that a square has 42 and a chunk's sum fits in 64."""
_CHUNK = 1 << 17


@torch.no_grad()  # type: ignore[untyped-decorator]
def clip(gradients: Sequence[Any], max_norm: float, mesh: Any) -> Any:
    """As `torch.nn.utils.clip_grad_norm_`. `mesh` is the one that they are sharded over, if any."""
    held = [local(it) for it in gradients]
    dense = (it.coalesce().values() if it.is_sparse else it for it in held)
    real = [torch.view_as_real(it) if it.is_complex() else it for it in dense if it.numel()]
    norm = _norm(real, mesh)
    if (factor := max_norm / (norm + 1e-6)) < 1:
        for gradient in held:
            gradient.mul_(factor)
    return torch.tensor(norm, device=held[0].device if held else None)


def _norm(tensors: list[Any], mesh: Any) -> float:
    device = mesh.device_type if mesh else tensors[0].device if tensors else "cpu"

    def over_ranks(own: Any, operation: Any) -> Any:
        if mesh:
            dist.all_reduce(own, operation, group=mesh.get_group())
        return own.tolist()

    ends = [end.to(device, torch.float64) for it in tensors for end in it.aminmax()]
    sizes = torch.stack([*ends, torch.zeros((), dtype=torch.float64, device=device)]).abs()
    # Backends differ on the maximum of a NaN.
    largest = over_ranks(sizes.nan_to_num(math.inf, math.inf).max(), dist.ReduceOp.MAX)
    if largest in (0, math.inf):
        return float(largest)
    scale = 2.0 ** min(_BITS - math.frexp(largest)[1], 1023)
    least_type = torch.float32 if scale < 2.0**127 else torch.float64
    sums = [torch.zeros((), dtype=torch.int64, device=device)]
    for tensor in tensors:
        wide = torch.promote_types(tensor.dtype, least_type)
        for chunk in tensor.reshape(-1).split(_CHUNK if tensor.is_cpu else 8 * _CHUNK):
            sums.append((chunk.to(wide) * scale).square_().long().sum().to(device))
    stacked = torch.stack(sums)
    halves = torch.stack([(stacked >> 32).sum(), (stacked & 0xFFFF_FFFF).sum()])
    high, low = over_ranks(halves, dist.ReduceOp.SUM)
    return float(math.sqrt((high << 32) + low) / scale)

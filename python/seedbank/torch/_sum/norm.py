"""Clipping by a norm that does not depend on how the gradients are sharded.

Each square becomes a whole number of units, and whole numbers add up alike in any order. A unit is
at most 2^-40 of the largest square. Every number stays on the device, so nothing waits for that.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from seedbank.torch import _devices
from seedbank.torch._shards import local
from seedbank.torch._sum.bits import by_kind

_BITS = 21
"""The bits kept of the largest element, so that a square has 42 and a row's sum fits in 64."""
_ROW = 1 << 17
_DEVICE_ROWS = 64
"""The rows that a device takes at a time. The host takes one, which fits its cache."""


@torch.no_grad()  # type: ignore[untyped-decorator]
def clip(gradients: Sequence[Any], max_norm: float, mesh: Any) -> Any:
    """Clips the gradients as `torch.nn.utils.clip_grad_norm_` does, and returns their norm.

    `mesh` is the one that they are sharded over, if any. All of its ranks must then call this.
    """
    held = [local(it) for it in gradients]
    dense = (it.coalesce().values() if it.is_sparse else it for it in held)
    real = [torch.view_as_real(it) if it.is_complex() else it for it in dense if it.numel()]
    norm = _norm(real, mesh)
    factor = (torch.full_like(norm, max_norm) / (norm + 1e-6)).clamp_(max=1)
    for (device, dtype), alike in by_kind(held).items():
        torch._foreach_mul_(alike, factor.to(device, _wide(dtype.to_real())))
    return norm.to(held[0].device if held else None, torch.get_default_dtype())


def _norm(tensors: list[Any], mesh: Any) -> Any:
    device = mesh.device_type if mesh else tensors[0].device if tensors else "cpu"
    kinds, zero = by_kind(tensors), torch.zeros(1, dtype=torch.float64, device=device)

    def over_ranks(own: Any, operation: Any) -> Any:
        if mesh:
            dist.all_reduce(own, operation, group=mesh.get_group())
        return own

    sizes = torch.cat([zero, *(_sizes(it).to(zero) for it in kinds.values())])
    # Backends differ on the maximum of a NaN.
    largest = over_ranks(sizes.nan_to_num(math.inf, math.inf).max(), dist.ReduceOp.MAX)
    exponent = (_BITS - largest.frexp().exponent.long()).clamp(-1022, 1023)
    # A scale may be too large for a float32, and its halves are not.
    halves = [_two_to_the(it) for it in (exponent // 2, exponent - exponent // 2)]
    sums = [zero.long()]
    for (there, dtype), alike in kinds.items():
        first, second = (it.to(there, _wide(dtype)) for it in halves)
        for rows in _in_rows(alike):
            units = (rows.to(first.dtype) * first).mul_(second).square_()
            sums.append(units.long().sum(dim=1).to(device))
    joined = torch.cat(sums)
    parts = torch.stack([joined >> 32, joined & 0xFFFF_FFFF]).sum(dim=1)
    high, low = over_ranks(parts, dist.ReduceOp.SUM).double()
    norm = (high * 2.0**32 + low).sqrt() / _two_to_the(exponent)
    return norm.where(largest.isfinite(), largest)


def _sizes(alike: list[Any]) -> Any:
    """Returns magnitudes, of which the largest is that of the tensors' largest element."""
    if _devices.is_on_host(alike[0]):
        return torch.stack([end for it in alike for end in it.aminmax()]).abs()
    return torch.stack(torch._foreach_norm(alike, math.inf))


def _in_rows(alike: list[Any]) -> Iterator[Any]:
    """Yields the tensors' elements in rows. On a device, zeros pad the end of a row."""
    if _devices.is_on_host(alike[0]):
        yield from (row[None] for it in alike for row in it.reshape(-1).split(_ROW))
        return
    capacity, zeros = _ROW * _DEVICE_ROWS, alike[0].new_zeros(_ROW)
    pieces: list[Any] = []
    filled = 0
    for piece in (piece for it in alike for piece in it.reshape(-1).split(capacity)):
        if filled + len(piece) > capacity:
            yield torch.cat([*pieces, zeros[: -filled % _ROW]]).view(-1, _ROW)
            pieces, filled = [], 0
        pieces.append(piece)
        filled += len(piece)
    yield torch.cat([*pieces, zeros[: -filled % _ROW]]).view(-1, _ROW)


def _two_to_the(exponent: Any) -> Any:
    """Returns the power of two exactly, which `pow` does not promise."""
    return ((exponent + 1023) << 52).view(torch.float64)


def _wide(dtype: Any) -> Any:
    return torch.promote_types(dtype, torch.float32)

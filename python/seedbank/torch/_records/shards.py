"""The checksum of a tensor that is spread over the ranks.

It is a sum over the whole tensor's words. So each rank adds up those that it holds, each at its own
place, and the ranks add their results.
"""

from __future__ import annotations

import collections
import math
from typing import Any

import torch
import torch.distributed as dist

from seedbank.torch._records import words
from seedbank.torch._shards import boxes


class Shards:
    """Every rank gives it the same tensors in the same order, and then calls `combine`."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[Any, tuple[int, ...]], list[Any]] = collections.defaultdict(list)

    def block_sums(self, tensor: Any) -> list[Any]:
        """They hold only this rank's terms until `combine`."""
        if not all(it.is_replicate() or _is_by_rows(it) for it in tensor.placements):
            return words.block_sums(tensor.detach().full_tensor())
        mesh, size = tensor.device_mesh, tensor.element_size()
        blocks = max(-(-tensor.numel() * size // words.BLOCK_BYTES), 1)
        sums = torch.zeros(blocks, dtype=torch.int64, device=mesh.device_type)
        for start, rows in boxes(tensor):
            offset = sum(start[:1]) * math.prod(tensor.shape[1:]) * size
            for block, term in words.terms(rows.detach(), offset):
                sums[block] += term
        across = tuple(at for at, it in enumerate(tensor.placements) if not it.is_replicate())
        self._waiting[mesh, across].append(sums)
        return list(sums)

    def combine(self) -> None:
        for (mesh, across), parts in self._waiting.items():
            joined = torch.cat(parts)
            for dimension in across:
                dist.all_reduce(joined, group=mesh.get_group(dimension))
            torch._foreach_copy_(parts, joined.split([len(it) for it in parts]))
        self._waiting.clear()


def _is_by_rows(placement: Any) -> bool:
    return bool(placement.is_shard(0)) and not hasattr(placement, "split_factor")

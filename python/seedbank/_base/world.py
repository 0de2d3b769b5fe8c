"""torch.distributed's default process group, where there is one. This never imports torch."""

import sys
from typing import Any, TypeVar

T = TypeVar("T")


def membership() -> tuple[int, int] | None:
    """This process's rank, and the number of ranks."""
    dist = _distributed()
    return dist and (dist.get_rank(), dist.get_world_size())


def gather(value: T) -> list[T]:
    """Every rank's value. All of them must call it."""
    values = [value] * (membership() or (0, 1))[1]
    if len(values) > 1:
        _distributed().all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Rank 0's value. All of them must call it."""
    values = [value]
    if (membership() or (0, 1))[1] > 1:
        _distributed().broadcast_object_list(values, src=0)
    return values[0]


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None

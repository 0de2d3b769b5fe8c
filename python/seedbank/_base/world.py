"""torch.distributed's default process group, where there is one. This never imports torch."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from seedbank.errors import SeedbankError

T = TypeVar("T")


def membership() -> tuple[int, int] | None:
    """Returns this process's rank and the number of ranks, or None without a process group."""
    dist = _distributed()
    return dist and (dist.get_rank(), dist.get_world_size())


def gather(value: T) -> list[T]:
    """Returns every rank's value, in rank order. Every rank must call it."""
    values = [value] * (membership() or (0, 1))[1]
    if len(values) > 1:
        ready().all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Returns rank 0's value. Every rank must call it."""
    values = [value]
    if (membership() or (0, 1))[1] > 1:
        ready().broadcast_object_list(values, src=0)
    return values[0]


def decided(decide: Callable[[], T]) -> T:
    """Calls `decide` on rank 0, and returns or raises on every rank what it did. All must call it."""
    outcome: Any = None
    if (membership() or (0, 1))[0] == 0:
        try:
            outcome = decide()
        except SeedbankError as error:
            outcome = error
    if isinstance(outcome := broadcast(outcome), SeedbankError):
        raise outcome
    return cast(T, outcome)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Has `torch.distributed` tell this thread that it is the only rank. Collectives are unchanged."""
    dist, thread = sys.modules["torch.distributed"], threading.get_ident()

    def answering(answer: int, stock: Callable[..., int]) -> Callable[..., int]:
        return lambda *given, **more: (
            answer if threading.get_ident() == thread else stock(*given, **more)
        )

    with contextlib.ExitStack() as stack:
        for name, answer in ("get_rank", 0), ("get_world_size", 1):
            stack.callback(setattr, dist, name, stock := getattr(dist, name))
            setattr(dist, name, answering(answer, stock))
        yield


def ready() -> Any:
    """Returns `torch.distributed`, ready to send objects.

    NCCL sends them through the current GPU, which is the first one on all ranks until it is set.
    """
    dist, cuda = _distributed(), sys.modules["torch"].cuda
    if dist.get_backend() == "nccl" and not cuda.is_initialized():
        local_rank = os.environ.get("LOCAL_RANK") or dist.get_rank()
        bound = getattr(dist.group.WORLD, "bound_device_id", None)
        cuda.set_device(bound or int(local_rank) % cuda.device_count())
    return dist


def _distributed() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None

"""The ranks of Paddle's process group, or a process that is alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle.distributed as dist

from seedbank.errors import SeedbankError

T = TypeVar("T")


class Ranks:
    """Every rank calls each method, in the same order."""

    def __init__(self) -> None:
        self.own: int = dist.get_rank()
        self.count: int = dist.get_world_size()

    def gather(self, value: T) -> list[T]:
        if self.count == 1:
            return [value]
        values: list[T] = []
        dist.all_gather_object(values, value)
        return values

    def agree(self, value: object) -> bool:
        return all(it == value for it in self.gather(value))

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value."""
        values = [value]
        if self.count > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def decided(self, decide: Callable[[], T]) -> T:
        """Calls `decide` on rank 0, and returns or raises on every rank what it did."""
        outcome: Any = None
        try:
            outcome = decide() if self.own == 0 else None
        except (SeedbankError, OSError) as error:
            outcome = error
        if isinstance(outcome := self.broadcast(outcome), SeedbankError | OSError):
            raise outcome
        return cast(T, outcome)

    def send(self, tensor: Any, source: int) -> Any:
        """Overwrites the tensor with that rank's, and returns it."""
        if self.count > 1:
            dist.broadcast(tensor, source)
        return tensor

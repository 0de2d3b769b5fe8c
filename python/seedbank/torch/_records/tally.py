"""The sums of many tensors, which a device computes together and hands over in one copy.

The sums of a `DTensor` are those of the whole tensor. Each rank adds up the words that it holds,
each at its own place, and the ranks add their results.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, SupportsInt

import numpy as np
import torch
import torch.distributed as dist

from seedbank.torch import _devices
from seedbank.torch._records import words
from seedbank.torch._records.words import Stretch
from seedbank.torch._shards import boxes, local


class Tally:
    """Collects the sums of many tensors, so that each device hands them over in one copy.

    Call `compute` before a tensor that it was given can change, and `send_for` at the end. If it
    `sees_whole`, every rank must give it the same `DTensor`s in the same order.
    """

    def __init__(self, *, sees_whole: bool = False) -> None:
        self.sees_whole = sees_whole
        self._columns: dict[tuple[Any, ...], _Column] = {}

    def sums_of(self, tensor: Any) -> list[SupportsInt]:
        """Returns a sum for each block of the tensor. On the host, they are plain numbers."""
        if tensor.layout != torch.strided:
            return self._sums_of_copy(tensor.detach().to_dense())
        blocks = words.count_blocks(tensor)
        if _devices.is_on_host(tensor):
            return [*words.sums_on_cpu([Stretch(tensor, 0, 0)], blocks)]
        return self._column(tensor).add([(tensor, 0)], blocks)

    def sums_of_whole(self, tensor: Any) -> list[SupportsInt]:
        """Returns a sum for each block of a whole `DTensor`. All ranks of its mesh call it."""
        if not all(it.is_replicate() or _is_by_rows(it) for it in tensor.placements):
            return self._sums_of_copy(tensor.detach().full_tensor())
        row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
        pieces = [(rows, sum(start[:1]) * row_bytes) for start, rows in boxes(tensor)]
        across = tuple(at for at, it in enumerate(tensor.placements) if not it.is_replicate())
        column = self._column(local(tensor), tensor.device_mesh, across)
        return column.add(pieces, words.count_blocks(tensor))

    def number(self, tensor: Any) -> Callable[[], float]:
        """Captures the value of a tensor of one element, and returns a function that gives it."""
        if _devices.is_on_host(tensor):
            return functools.partial(float, tensor.item())
        real, whole = ("float64", "int64") if tensor.itemsize == 8 else ("float32", "int32")
        bits = tensor.detach().to(getattr(torch, real)).view(getattr(torch, whole))
        sent = self._column(tensor).add_number(bits)
        return lambda: float(np.array(int(sent), whole).view(real))

    def compute(self) -> None:
        """Computes the pending sums, or queues that on a device. The tensors may then change."""
        for column in self._columns.values():
            column.compute()

    def send_for(self) -> None:
        """Starts the copy to the host, which `int` of a sum waits for. Add nothing after this."""
        for column in self._columns.values():
            column.send_for()

    def has_arrived(self) -> bool:
        """Returns whether the copy has finished, so that reading a sum will not wait."""
        return all(it.has_arrived() for it in self._columns.values())

    def _sums_of_copy(self, copy: Any) -> list[SupportsInt]:
        """Sums a temporary copy at once, since keeping many copies would fill the device."""
        sums = self.sums_of(copy)
        self.compute()
        return sums

    def _column(self, like: Any, mesh: Any = None, across: tuple[int, ...] = ()) -> _Column:
        key = like.device, _devices.is_on_host(like), mesh, across
        if key not in self._columns:
            self._columns[key] = _Column(*key)
        return self._columns[key]


class _Column:
    """Holds the numbers that one device computes, and that the same ranks add."""

    def __init__(self, device: Any, is_host: bool, mesh: Any, across: tuple[int, ...]) -> None:
        self._device, self._is_host = device, is_host
        self._mesh, self._across = mesh, across
        self._stretches: list[Stretch] = []
        self._computed: list[Any] = []
        self._count = self._count_computed = 0
        self._copy: Any = None
        self._arrival: Any = None

    def add(self, pieces: list[tuple[Any, int]], blocks: int) -> list[SupportsInt]:
        first, self._count = self._count, self._count + blocks
        self._stretches += [Stretch(*it, first - self._count_computed) for it in pieces]
        return [Sum(self, it) for it in range(first, self._count)]

    def add_number(self, scalar: Any) -> SupportsInt:
        self.compute()
        self._computed.append(scalar.reshape(1).to(torch.int64, copy=True))
        self._count = self._count_computed = self._count + 1
        return Sum(self, self._count - 1)

    def compute(self) -> None:
        stretches, self._stretches = self._stretches, []
        count, self._count_computed = self._count - self._count_computed, self._count
        with torch._C.DisableTorchFunctionSubclass():
            if count and self._is_host:
                sums = words.sums_on_cpu(stretches, count)
                self._computed.append(torch.tensor(sums, device="cpu"))
            elif count:
                self._computed.append(words.sums_on_device(stretches, count, self._device))

    def send_for(self) -> None:
        self.compute()
        # The parts stay, since the stream that made one might use its memory again too soon.
        joined = torch.cat(self._computed)
        if self._across:
            joined = joined.to(self._mesh.device_type)
        for dimension in self._across:
            dist.all_reduce(joined, group=self._mesh.get_group(dimension))
        self._copy, self._arrival = _devices.copy_to_host(joined), _devices.mark(joined.device)

    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    @functools.cached_property
    def values(self) -> list[int]:
        if not self.has_arrived():
            self._arrival.synchronize()
        return list(self._copy.numpy().tolist())


@dataclasses.dataclass(frozen=True)
class Sum:
    """Stands for a sum that may still be on its device. `int` waits for it."""

    column: _Column
    place: int

    def __int__(self) -> int:
        return self.column.values[self.place]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the plain number, which is what a loader's worker sends."""
        return int, (int(self),)


def _is_by_rows(placement: Any) -> bool:
    return bool(placement.is_shard(0)) and not hasattr(placement, "split_factor")

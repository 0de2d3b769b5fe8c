"""The sums of some slots' gradients, which wait in the host's memory when a device is short of room.

A rank holds one for each level of the tree. Only the latest is needed at the next pass's end, so
with the others on the host a device holds one copy of the gradient more than under the stock class.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from seedbank.torch import _devices
from seedbank.torch._sum.tree import Tree

_GROWTH = 1.5
"""How much more than any pass so far a later one may need, as with longer rows."""
_USABLE = 0.9
"""Of a device's memory, since an allocator cannot fill all of it."""


class PartialSum:
    def __init__(self, tensors: dict[Any, Any]) -> None:
        self.tensors = tensors
        self._homes: dict[Any, Any] = {}
        """The devices of those that are on the host for now."""

    def add(self, later: PartialSum) -> PartialSum:
        """Uses up both. A tensor that one lacks counts as zero. `later` has none on the host."""
        own, other = self.tensors, later.tensors
        if both := [it for it in other if it in own and it not in self._homes]:
            torch._foreach_add_([own[it] for it in both], [other[it] for it in both])
        for key, device in self._homes.items():
            # One at a time, so that the device never has a whole further copy.
            fetched = own[key].to(device, copy=True, non_blocking=True)
            own[key] = other[key].add_(fetched) if key in other else fetched
        self.tensors, self._homes, later.tensors = other | own, {}, {}
        return self

    def park(self, device: Any) -> int:
        """Moves what it has on that device to the host, and says how many bytes those are."""
        held = [k for k, it in self.tensors.items() if it.device == device and k not in self._homes]
        for key in held:
            self.tensors[key], self._homes[key] = _devices.copy_to_host(self.tensors[key]), device
        return sum(self.tensors[it].nbytes for it in held)


def new_tree() -> Tree[PartialSum]:
    return Tree(PartialSum.add)


class Room:
    """Learns what a pass needs, and makes room for it. It leaves torch's statistics as they are."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._needs: collections.Counter[Any] = collections.Counter()
        """By device, the most that a pass has taken beyond what it started with."""

    def make(self, trees: Iterable[Tree[PartialSum]]) -> None:
        # The oldest of each tree go first, since they are the last to be needed.
        waiting = [it for tree in trees for it in enumerate(tree.subtrees[:-1])]
        waiting.sort(key=lambda it: it[0])
        for device, usage in self._usage().items() if waiting else ():
            lacking = (
                usage.now + _GROWTH * self._needs[device] - _USABLE * _devices.capacity(device)
            )
            for _, (_, partial_sum) in waiting:
                if lacking > 0:
                    lacking -= partial_sum.park(device)

    @contextlib.contextmanager
    def watching_pass(self) -> Iterator[None]:
        before = self._usage()
        yield
        for device, (_, peak) in self._usage().items():
            start = before.get(device, _devices.Usage(0, 0))
            # A peak that is older than the pass is only a bound, which will do until there is better.
            if peak > start.peak or device not in self._needs:
                self._needs[device] = max(self._needs[device], peak - start.now)

    def _usage(self) -> dict[Any, _devices.Usage]:
        devices = {it.device for it in self._model.parameters()}
        return {it: usage for it in devices if (usage := _devices.usage(it))}

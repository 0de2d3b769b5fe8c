"""The sums of some slots' gradients, which wait in the host's memory when a device is short of room.

A rank holds one for each level of the tree. Only the latest is needed at the next pass's end, so
with the others on the host a device holds one copy of the gradient more than under the stock class.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from seedbank.torch import _devices
from seedbank.torch._sum.tree import Tree

_GROWTH = 4 / 3
"""How much more than any step so far a pass may need, as with longer rows."""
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
    """Judges by torch's statistics, which it leaves as they are, what the next pass may need."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._devices: set[Any] = set()
        self._resting: dict[Any, int] = {}
        """What each device held when the step began."""

    def begin_step(self) -> None:
        self._devices |= {it.device for it in self._model.parameters()}
        self._resting = {it: usage.now for it in self._devices if (usage := _devices.usage(it))}

    def make(self, trees: Iterable[Tree[PartialSum]], *, keeps_latest: bool) -> None:
        # The oldest of each tree go first, since they are the last to be needed.
        held = (it for tree in trees for it in enumerate(tree.subtrees[: -keeps_latest or None]))
        waiting = [it for _, (_, it) in sorted(held, key=lambda it: it[0])]
        # Where parameters are offloaded, their gradients are added elsewhere.
        self._devices |= {it.device for each in waiting for it in each.tensors.values()}
        for device in self._devices if waiting else ():
            if usage := _devices.usage(device):
                needed = usage.now + _GROWTH * (usage.peak - self._resting.get(device, 0))
                lacking = needed - _USABLE * _devices.capacity(device)
                for partial_sum in waiting:
                    lacking -= partial_sum.park(device) if lacking > 0 else 0

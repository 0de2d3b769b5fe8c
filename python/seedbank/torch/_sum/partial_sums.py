"""Sums of some slots' gradients, which wait in the host's memory when a device is short of room.

A rank holds one for each level of the tree. Only the latest is needed at the next pass's end, so
with the others on the host a device holds one copy of the gradient more than under the stock class.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from seedbank._base.tree import Tree
from seedbank.torch import _devices

_GROWTH = 4 / 3
"""A pass may need this many times the memory of any step so far, as with longer rows."""
_USABLE = 0.9
"""The fraction of a device's memory to count on, since an allocator cannot fill all of it."""


class PartialSum:
    """Holds the sum of some slots' gradients, with a tensor for each key, such as a parameter."""

    def __init__(self, tensors: dict[Any, Any]) -> None:
        self.tensors = tensors
        self._homes: dict[Any, Any] = {}
        """Maps the key of each tensor that is parked on the host to its own device."""

    def add(self, later: PartialSum) -> PartialSum:
        """Adds `later` into this sum and empties it. A tensor that one lacks counts as zero.

        `later` must have no tensor parked on the host.
        """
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
        """Moves its tensors on that device to the host, and returns how many bytes they take."""
        held = [k for k, it in self.tensors.items() if it.device == device and k not in self._homes]
        for key in held:
            self.tensors[key], self._homes[key] = _devices.copy_to_host(self.tensors[key]), device
        return sum(self.tensors[it].nbytes for it in held)


def new_tree() -> Tree[PartialSum]:
    return Tree(PartialSum.add)


class Room:
    """Makes room on the devices for the next pass, by parking partial sums on the host.

    It judges what a pass may need by torch's memory statistics, which it leaves as they are.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._devices: set[Any] = set()
        self._resting: dict[Any, int] = {}
        """Holds the bytes that each device had allocated when the step began."""

    def begin_step(self) -> None:
        self._devices |= {it.device for it in self._model.parameters()}
        self._resting = {it: usage.now for it in self._devices if (usage := _devices.usage(it))}

    def make(self, trees: Iterable[Tree[PartialSum]], *, keeps_latest: bool) -> None:
        """Parks partial sums until a pass fits. With `keeps_latest`, each tree's newest stays."""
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

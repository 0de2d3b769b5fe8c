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
"""A pass may need this many times the memory of any so far, as with longer rows."""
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
    """Makes room on the devices for the next pass, by parking partial sums on the host."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._gauges: dict[Any, _Gauge] = {}

    def begin_step(self, *, has_more_passes: bool) -> None:
        if has_more_passes:
            self._watch(it.device for it in self._model.parameters())
        for gauge in self._gauges.values():
            gauge.begin_pass(is_first=True)

    def make(self, trees: Iterable[Tree[PartialSum]], *, keeps_latest: bool) -> None:
        """Parks partial sums until a pass fits. With `keeps_latest`, each tree's newest stays."""
        # The oldest of each tree go first, since they are the last to be needed.
        held = (it for tree in trees for it in enumerate(tree.subtrees[: -keeps_latest or None]))
        waiting = [it for _, (_, it) in sorted(held, key=lambda it: it[0])]
        # Where parameters are offloaded, their gradients are added elsewhere.
        self._watch(it.device for each in waiting for it in each.tensors.values())
        for device, gauge in self._gauges.items():
            gauge.end_pass()
            lacking = gauge.lacking() if waiting else 0
            for partial_sum in waiting:
                lacking -= partial_sum.park(device) if lacking > 0 else 0
            gauge.begin_pass(is_first=False)

    def _watch(self, devices: Iterable[Any]) -> None:
        new = set(devices) - set(self._gauges)
        self._gauges |= {it: _Gauge(it) for it in new if _devices.usage(it)}


class _Gauge:
    """Finds how much memory a pass needs on one device.

    torch keeps one peak for the process, which may be that of loading or of an evaluation, and which
    users log. It is reset before each pass only once it has made the device seem short of room.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._start = self._usage()
        self._resting = 0
        self._largest = 0
        """It is the most that a pass is known to have added."""
        self._resets = False

    def begin_pass(self, *, is_first: bool) -> None:
        if self._resets:
            _devices.reset_peak(self._device)
        self._start = self._usage()
        self._resting = self._start.now if is_first else self._resting

    def end_pass(self) -> None:
        if (peak := self._usage().peak) > self._start.peak:
            self._largest = max(self._largest, peak - self._start.now)

    def lacking(self) -> float:
        """Returns the bytes by which the next pass may not fit."""
        now, peak = self._usage()
        needed = self._largest if self._resets else peak - self._resting
        lacking = now + _GROWTH * needed - _USABLE * _devices.capacity(self._device)
        self._resets |= lacking > 0
        return lacking

    def _usage(self) -> _devices.Usage:
        return _devices.usage(self._device) or _devices.Usage(0, 0)

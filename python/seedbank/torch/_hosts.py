"""A channel between the ranks' hosts, for the few numbers that steer a step.

Through the devices, they would come only once those had worked off all that is queued.
"""

from __future__ import annotations

import datetime
import pickle
import secrets
import weakref
from typing import Any

import torch
import torch.distributed as dist

from seedbank._base import world
from seedbank._base.log import tell
from seedbank.torch import _devices

_MOST_RANKS = 128
"""Larger groups go through the devices, since Gloo connects every pair of ranks."""
_TO_CONNECT = datetime.timedelta(seconds=20)

_of_group: weakref.WeakKeyDictionary[Any, Hosts] = weakref.WeakKeyDictionary()


def of(group: Any = None, device: Any = None) -> Hosts:
    """Returns the channel of a group, or of all ranks. Every rank must call it.

    `device` is where the group's messages must be, if not on the current one.
    """
    group = group or dist.group.WORLD
    if group not in _of_group:
        if not device:
            served = [
                it.partition(":")[0] for it in world.ready().get_backend_config(group).split(",")
            ]
            device = "cpu" if "cpu" in served else served[0]
        _of_group[group] = Hosts(group, device)
    return _of_group[group]


class Hosts:
    """Exchanges small values over Gloo, or through the devices where the hosts cannot connect.

    Every rank must make each call.
    """

    def __init__(self, group: Any, device: Any) -> None:
        # A group that the user destroys must close its connections then.
        self._weak_group, self._device = weakref.ref(group), device
        self._gloo: Any = None
        is_host = _devices.is_on_host(torch.empty(0, device=device))
        if not is_host and self._group.size() <= _MOST_RANKS and dist.is_gloo_available():
            self._connect()

    def largest(self, numbers: list[int]) -> list[int]:
        """Returns the maximum of each number over the ranks."""
        found = torch.tensor(numbers, device="cpu")
        if self._gloo:
            options = dist.AllreduceOptions()
            options.reduceOp = dist.ReduceOp.MAX
            self._gloo.allreduce([found], options).wait()
        else:
            dist.all_reduce(there := found.to(self._device), dist.ReduceOp.MAX, self._group)
            found = there.cpu()
        return list(found.numpy().tolist())

    def gather(self, message: bytes, lengths: list[int]) -> list[bytes]:
        """Returns every rank's message. Every rank must give the same `lengths`."""
        own = torch.frombuffer(bytearray(message.ljust(max(*lengths, 1))), dtype=torch.uint8)
        rows = own.new_empty(len(lengths), len(own))
        if self._gloo:
            self._gloo.allgather([list(rows)], [own]).wait()
        else:
            there = torch.empty_like(rows, device=self._device)
            dist.all_gather_into_tensor(there.view(-1), own.to(self._device), self._group)
            rows = there.cpu()
        return [row[:length].tobytes() for row, length in zip(rows.numpy(), lengths)]

    def gather_objects(self, value: Any) -> list[Any]:
        """Returns every rank's value. Any tensor in it must be on the host."""
        message, own = pickle.dumps(value), self._group.rank()
        lengths = self.largest([len(message) * (it == own) for it in range(self._group.size())])
        return [*map(pickle.loads, self.gather(message, lengths))]

    @property
    def _group(self) -> Any:
        return self._weak_group()

    def _connect(self) -> None:
        group, failure = self._group, None
        # A restarted job may find the keys of its last life in the store.
        (name,) = self.largest([secrets.randbits(63)])
        try:
            store = dist.PrefixStore(f"seedbank/{name}", group.get_group_store())
            gloo = dist.ProcessGroupGloo(store, group.rank(), group.size(), _TO_CONNECT)
            # A rank may keep the others waiting for as long as the user has allowed.
            backend = group._get_backend(torch.device(self._device))
            gloo._set_default_timeout(backend.options._timeout)
        except (AttributeError, RuntimeError) as error:
            gloo, failure = None, str(error).splitlines()[0]
        if self.largest([int(gloo is None)]) == [0]:
            self._gloo = gloo
        elif failure:
            tell(
                "a step will wait for its device a few times, since the ranks cannot connect with "
                f"Gloo; GLOO_SOCKET_IFNAME names the interface to use. The cause: {failure}"
            )

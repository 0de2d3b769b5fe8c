"""The ranks that share a step's slots."""

from __future__ import annotations

import functools
import io
import pickle
from typing import Any

import torch
import torch.distributed as dist

from seedbank._base import world
from seedbank.torch import _hosts
from seedbank.torch._records.words import as_bytes
from seedbank.torch._sum import bits


class Ranks:
    """Sends values among the ranks of a group. Every rank must make each call.

    torch's own functions for objects would wait for the device, and would use the current one.
    """

    def __init__(self, model: Any, group: Any, device: Any) -> None:
        """`device` is where the group's messages must be, if not with the model's parameters."""
        self.group = group
        has_group = world.membership() is not None
        self.own: int = dist.get_rank(group) if has_group else 0
        self.count: int = dist.get_world_size(group) if has_group else 1
        self._model = model
        self._device = device

    @property
    def device(self) -> Any:
        return self._device or next(self._model.parameters()).device

    def copy_first(self, tensor: Any) -> None:
        """Overwrites the tensor with rank 0's."""
        first = 0 if self.group is None else dist.get_global_rank(self.group, 0)
        dense = tensor.detach().contiguous()
        dist.broadcast(as_bytes(dense), first, group=self.group)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)

    def largest(self, numbers: list[int]) -> list[int]:
        """Returns the maximum of each number over the ranks."""
        return self._channel.largest(numbers) if self.count > 1 else numbers

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value. Its tensors go in one message that need not leave the device."""
        is_sent = self.own == 0 and value is not None
        description, parts = self._packed(value) if is_sent else (b"", [])
        described, size = self.largest([len(description), sum(map(len, parts))])
        if not described:
            return None
        description = self._channel.gather(description, [described] + [0] * (self.count - 1))[0]
        message = torch.cat(parts) if parts else self._empty(size)
        if size:
            self.copy_first(message)
        return value if is_sent else _Unpacker(description, message).unpack()

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value. The tensors travel as in `broadcast`."""
        description, parts = self._packed(value)
        own = [len(description) * (it == self.own) for it in range(self.count)]
        *lengths, size = self.largest([*own, sum(map(len, parts))])
        descriptions = self._channel.gather(description, lengths)
        messages = self._empty(self.count, size)
        if size:
            padded = torch.cat([*parts, self._empty(size - sum(map(len, parts)))])
            dist.all_gather_into_tensor(messages.view(-1), padded, self.group)
        return [_Unpacker(*it).unpack() for it in zip(descriptions, messages)]

    @functools.cached_property
    def _channel(self) -> _hosts.Hosts:
        return _hosts.of(self.group, self.device)

    def _empty(self, *shape: int) -> Any:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def _packed(self, value: Any) -> tuple[bytes, list[Any]]:
        """Returns a pickle of the value without its tensors, and the bytes of each tensor."""
        packer = _Packer(description := io.BytesIO())
        packer.dump(value)
        return description.getvalue(), [it.to(self.device) for it in packer.parts]


class _Packer(pickle.Pickler):
    """Pickles a value, and collects the bytes of its dense tensors separately."""

    def __init__(self, description: io.BytesIO) -> None:
        super().__init__(description)
        self.parts: list[Any] = []

    def persistent_id(self, part: Any) -> Any:
        if not bits.is_dense(part):
            return None
        self.parts.append(as_bytes(part))
        return list(part.shape), part.dtype, part.is_cpu


class _Unpacker(pickle.Unpickler):
    """Rebuilds a value from `_Packer`'s pickle and the message that holds its tensors."""

    def __init__(self, description: bytes, message: Any) -> None:
        super().__init__(io.BytesIO(description))
        self._message = message
        self._targets: list[Any] = []

    def unpack(self) -> Any:
        value, lengths = self.load(), [len(it) for it in self._targets]
        if lengths:
            torch._foreach_copy_(self._targets, self._message[: sum(lengths)].split(lengths))
        return value

    def persistent_load(self, described: Any) -> Any:
        shape, dtype, is_on_cpu = described
        tensor = torch.empty(
            shape, dtype=dtype, device="cpu" if is_on_cpu else self._message.device
        )
        self._targets.append(as_bytes(tensor))
        return tensor

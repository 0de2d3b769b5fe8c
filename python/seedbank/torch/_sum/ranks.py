"""The ranks that share a step's slots."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch
import torch.distributed as dist

from seedbank._base import world
from seedbank.torch._records.words import as_bytes
from seedbank.torch._sum.bits import is_dense


class Ranks:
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
        """Overwrites it with rank 0's."""
        first = 0 if self.group is None else dist.get_global_rank(self.group, 0)
        dense = tensor.detach().contiguous()
        dist.broadcast(as_bytes(dense), first, group=self.group)
        if not tensor.is_contiguous():
            tensor.detach().copy_(dense)

    def largest(self, numbers: list[int]) -> list[int]:
        """Of each, over the ranks."""
        found = torch.tensor(numbers, device=self.device)
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        return list(found.tolist())

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, with its tensors in one message that need not leave the device.

        torch's own function would also go by the current CUDA device, which may not be set.
        """
        parts = _packed(value) if self.own == 0 and value is not None else []
        lengths = [len(parts[0]), sum(map(len, parts))] if parts else [0, 0]
        self.copy_first(header := torch.tensor(lengths, device=self.device))
        described, total = header.tolist()
        if not total:
            return None
        if self.own == 0:
            self.copy_first(torch.cat([it.to(self.device) for it in parts]))
            return value
        self.copy_first(message := torch.empty(total, dtype=torch.uint8, device=self.device))
        return _Unpacker(message, described).load()


def _packed(value: Any) -> list[Any]:
    """A description, and then the bytes of each tensor."""
    tensors = []

    class Packer(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if not is_dense(part):
                return None
            tensors.append(as_bytes(part))
            return list(part.shape), part.dtype, part.is_cpu

    Packer(description := io.BytesIO()).dump(value)
    return [torch.frombuffer(description.getbuffer(), dtype=torch.uint8), *tensors]


class _Unpacker(pickle.Unpickler):
    def __init__(self, message: Any, described: int) -> None:
        super().__init__(io.BytesIO(message[:described].cpu().numpy().tobytes()))
        self._rest = message[described:]

    def persistent_load(self, described: Any) -> Any:
        shape, dtype, is_on_cpu = described
        tensor = torch.empty(shape, dtype=dtype, device="cpu" if is_on_cpu else self._rest.device)
        as_bytes(tensor).copy_(self._rest[: tensor.nbytes])
        self._rest = self._rest[tensor.nbytes :]
        return tensor

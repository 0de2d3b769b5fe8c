"""The same tree under FSDP2, where no rank holds a whole gradient.

The slots are dealt round the ranks, so that each pass has consecutive ones. An all-to-all takes the
place of each reduce-scatter, and a rank adds the pieces of its own shard along the tree. FSDP gets
the total in the last pass, and zeros before that.
"""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from seedbank._base.tree import Tree
from seedbank.errors import InvalidArgumentError
from seedbank.torch._shards import fsdp_modules, is_dtensor
from seedbank.torch._sum.partial_sums import PartialSum, new_tree


def why_not_shard_summable(model: Any) -> str | None:
    """Returns why an FSDP2 model's gradients cannot be added in a fixed order, or None."""
    if not hasattr(fsdp_modules(model)[0], "set_custom_reduce_scatter"):
        return "this torch's FSDP has no set_custom_reduce_scatter; upgrade torch"
    trained = [(name, it) for name, it in _sharded_parameters(model) if it.requires_grad]
    for name, parameter in trained:
        if not is_dtensor(parameter):
            return f"FSDP shards the model, but not {name}; call fully_shard on the whole model too"
        if parameter.device_mesh.ndim > 1 or parameter.device_mesh != trained[0][1].device_mesh:
            return f"{name} is replicated or split in other ways beside FSDP's sharding; shard all of the model on one mesh of one dimension"
    return None


class ShardedSum:
    """Replaces FSDP2's reduction, so that each rank adds its shard's gradients along the tree."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = fsdp_modules(model)
        self.mesh = next(it.device_mesh for _, it in _sharded_parameters(model) if is_dtensor(it))
        self._trees: dict[tuple[int, int], Tree[PartialSum]] = {}
        """Has a tree for each module and each call of it in a pass, as FSDP reduces after each."""
        self._calls: collections.Counter[int] = collections.Counter()
        self._pass: tuple[range, int] | None = None
        """Holds the slots of the running pass over all ranks, and how many the step has."""
        self._first_use: object = None
        for number, module in enumerate(self._modules):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            add = functools.partial(self._add, number)
            if self.mesh.size() > 1:
                module.set_custom_reduce_scatter(_AllToAll(add))
            else:
                # One rank makes no reduce-scatter.
                module.set_all_reduce_hook(lambda output, add=add: add(output[None], output))

    def reshard(self) -> None:
        _reshard(self._modules)

    def trees(self) -> list[Tree[PartialSum]]:
        return list(self._trees.values())

    @contextlib.contextmanager
    def passing(self, number: int, slots: int) -> Iterator[None]:
        """Wraps this rank's pass of that number, in a step of so many slots.

        It raises `InvalidArgumentError` if the step's passes use different parts of the model.
        """
        ranks = self.mesh.size()
        self._pass = range(slots)[number * ranks :][:ranks], slots
        self._calls.clear()
        if number == 0:
            self._trees.clear()
        for module in self._modules:
            module.set_requires_gradient_sync(True, recurse=False)
        try:
            yield
        finally:
            self._pass = None
        self.reshard()
        use = [it.grad is None for it in self._model.parameters()], dict(self._calls)
        if number == 0:
            self._first_use = use
        elif use != self._first_use:
            raise _uneven_use()

    def _add(self, module: int, pieces: Any, output: Any) -> None:
        """Adds `pieces`, which has a row from each rank. The row of a spare pass is dropped."""
        if self._pass is None:
            output.copy_(pieces.mean(dim=0))
            return
        (slots, count), key = self._pass, (module, self._calls[module])
        self._calls[module] += 1
        tree = self._trees.setdefault(key, new_tree())
        if slots.start and [it.tensors[key].shape for _, it in tree.subtrees[:1]] != [output.shape]:
            raise _uneven_use()
        for slot, piece in zip(slots, pieces.to(torch.promote_types(pieces.dtype, torch.float32))):
            tree.push(range(slot, slot + 1), PartialSum({key: piece}))
        if slots.stop == count:
            output.copy_(self._trees.pop(key).total().tensors[key])
        else:
            # A row would keep all the ranks' rows in memory.
            for _, held in tree.subtrees:
                if held.tensors[key]._base is not None:
                    held.tensors[key] = held.tensors[key].clone()
            output.zero_()


class _AllToAll:
    """Stands in for FSDP's `ReduceScatter`, and hands every rank's piece to `add`."""

    def __init__(self, add: Any) -> None:
        self._add = add

    def allocate(self, size: Sequence[int], *, dtype: Any, device: Any) -> Any:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Any, input_tensor: Any, group: Any, **_: Any) -> None:
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(
            received.view(torch.uint8), input_tensor.view(torch.uint8), group=group
        )
        self._add(received.view(group.size(), -1), output_tensor)


def _reshard(modules: list[Any]) -> None:
    """Makes the modules show their sharded parameters.

    After an evaluation, a module may show its whole parameters, which have no gradients.
    """
    for module in modules:
        module.reshard()


def _sharded_parameters(model: Any) -> list[tuple[str, Any]]:
    _reshard(fsdp_modules(model))
    return list(model.named_parameters())


def _uneven_use() -> InvalidArgumentError:
    return InvalidArgumentError(
        "the slots of a step used different parts of the model, which FSDP cannot add up; call "
        "set_reduce_scatter_unused_params(True) on the model, and run each module in every slot"
    )

"""Whether a model is sharded, and which part of a `DTensor` a rank holds."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from seedbank.errors import ScopeError


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    """Returns this rank's shard of a `DTensor`, and any other tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def boxes(tensor: Any) -> Iterator[tuple[Sequence[int], Any]]:
    """Yields the start and a view of each rectangular box of the tensor that this rank holds.

    It raises `ScopeError` if it cannot tell which elements those are.
    """
    if not is_dtensor(tensor):
        yield [0] * tensor.dim(), tensor
        return
    from torch.distributed.tensor import _utils

    if any(it.is_partial() for it in tensor.placements):
        raise ScopeError("a DTensor with a Partial placement holds terms of a sum, and no elements")
    held, layout = local(tensor), (tensor.shape, tensor.device_mesh, tensor.placements)
    if not held.numel():
        return
    if hasattr(_utils, "compute_local_shape_and_chunks"):
        shape, starts, places, sizes = _utils.compute_local_shape_and_chunks(*layout)
    elif any(hasattr(it, "split_factor") for it in tensor.placements):
        raise ScopeError("this torch cannot say which elements a strided shard holds; upgrade it")
    else:
        shape, start = _utils.compute_local_shape_and_global_offset(*layout)
        starts, places, sizes = [start], [[0] * len(shape)], [shape]
    if tuple(shape) != held.shape:
        raise ScopeError(
            f"a DTensor of shape {tuple(tensor.shape)} has a shard of {tuple(held.shape)}, where "
            f"its placements give {tuple(shape)}; give from_local the shape and the stride"
        )
    for start, place, size in zip(starts, places, sizes):
        yield start, held[tuple(slice(at, at + count) for at, count in zip(place, size))]


def fsdp_modules(model: Any) -> list[Any]:
    return [it for it in model.modules() if hasattr(it, "set_requires_gradient_sync")]


def is_sharded(model: Any) -> bool:
    is_spread = fsdp_modules(model) or any(map(is_dtensor, model.parameters()))
    return bool(is_spread) or is_split_opaquely(model)


def is_split_opaquely(model: Any) -> bool:
    """Returns whether the model's library hides which part of a parameter a rank holds."""
    kinds = {kind.__name__ for it in model.modules() for kind in type(it).__mro__}
    return bool(kinds & {"FullyShardedDataParallel", "DeepSpeedEngine"})

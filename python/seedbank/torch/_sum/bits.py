"""A tensor as its bits."""

import sys
from typing import Any

import torch

from seedbank.torch._records.checksum import is_readable
from seedbank.torch._records.words import as_bytes


def is_dense(tensor: Any) -> bool:
    """Whether it is a tensor whose bytes are all there is to it."""
    return torch.is_tensor(tensor) and is_readable(tensor) and tensor.layout == torch.strided


def are_equal(first: Any, second: Any) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    both = [as_bytes(first), as_bytes(second)]
    # Wide words are the quickest to compare.
    if not any(len(it) % 8 or it.storage_offset() % 8 for it in both):
        both = [it.view(torch.int64) for it in both]
    return bool(torch.equal(*both))


def write(tensor: Any, value: Any) -> None:
    """Into the same tensor, which others may hold."""
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        tensor.data = value.to(tensor.device, copy=True)
    # A constant may be a view that cannot be written to.
    elif not are_equal(tensor, value := value.to(tensor.device)):
        tensor.data.copy_(value)


def is_lent(gradient: Any) -> bool:
    """Whether the next pass may write to its memory, as the replay of a CUDA graph does."""
    if gradient.is_sparse:
        return False
    # These are the graphs of `mode="reduce-overhead"`, which hold their outputs only weakly.
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees and trees.get_manager(gradient.device.index or 0, create_if_none_exists=False):
        return True
    # The gradient itself is one holder, and the storage's Python object another.
    return bool(torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) > 2)

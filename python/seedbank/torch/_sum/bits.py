"""Tensors as their bits, many at a time."""

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from seedbank.torch import _devices
from seedbank.torch._records.checksum import checksums_of, is_readable
from seedbank.torch._records.words import as_bytes

_Pair = tuple[Any, Any]


def is_dense(tensor: Any) -> bool:
    """Returns whether it is a tensor whose bytes are all there is to it."""
    return torch.is_tensor(tensor) and is_readable(tensor) and tensor.layout == torch.strided


def is_laid_out_like(tensor: Any, other: Any) -> bool:
    """Returns whether both tensors have no gaps, and store their elements in the same order."""
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(
        tensor.is_contiguous(memory_format=it) and other.is_contiguous(memory_format=it)
        for it in formats
    )


def by_kind(tensors: Iterable[Any]) -> dict[tuple[Any, Any], list[Any]]:
    """Groups tensors by device and dtype, since torch handles one such group in one launch."""
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    return kinds


def differ(pairs: Sequence[_Pair]) -> list[bool]:
    """Returns, for each pair, whether the tensors differ in any bit. So a NaN equals itself.

    Tensors on a device are compared by their checksums, which takes one wait for all of them.
    """
    there = [it for pair in pairs if not _devices.is_on_host(pair[0]) for it in pair]
    checksums = map(int, checksums_of(there))
    return [
        not _are_equal(*it) if _devices.is_on_host(it[0]) else next(checksums) != next(checksums)
        for it in pairs
    ]


def copies_of(tensors: Iterable[Any]) -> dict[Any, Any]:
    """Returns a dict from each tensor to a detached copy of it."""
    copies = {it: torch.empty_like(it, requires_grad=False) for it in tensors}
    _copy([(copy, it.detach()) for it, copy in copies.items()])
    return copies


def write(pairs: Iterable[_Pair]) -> None:
    """Copies the second tensor of each pair into the first, in place since others may hold it."""
    due = []
    for tensor, value in pairs:
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            tensor.data = value.to(tensor.device, copy=True)
            continue
        # A constant may be a view, or a mapped file, that cannot be written to.
        is_doubtful = _devices.is_on_host(tensor) or 0 in tensor.stride() or tensor.is_inference()
        if not (is_doubtful and _are_equal(tensor, value.to(tensor.device))):
            due.append((tensor.data, value))
    _copy(due)


def _copy(pairs: Sequence[_Pair]) -> None:
    sources = dict(pairs)
    for (_, dtype), targets in by_kind(sources).items():
        if dtype.itemsize > 1 and not dtype.is_complex:
            torch._foreach_copy_(targets, [sources[it] for it in targets])
            continue
        # On a GPU, that function lacks some of these types.
        for target in targets:
            target.copy_(sources[target])


def _are_equal(first: Any, second: Any) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    both = [as_bytes(first), as_bytes(second)]
    # Wide words are the quickest to compare.
    if not any(len(it) % 8 or it.storage_offset() % 8 for it in both):
        both = [it.view(torch.int64) for it in both]
    return bool(torch.equal(*both))


def is_lent(gradient: Any) -> bool:
    """Returns whether the next pass may write to the gradient's memory, as a CUDA graph does."""
    if gradient.is_sparse:
        return False
    # These are the graphs of `mode="reduce-overhead"`, which hold their outputs only weakly.
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees and trees.get_manager(gradient.device.index or 0, create_if_none_exists=False):
        return True
    # The gradient itself is one holder, and the storage's Python object another.
    return bool(torch._C._storage_Use_Count(gradient.untyped_storage()._cdata) > 2)

"""The exact sum that a tensor's checksum is made of.

A tensor's 32-bit words are laid out in rows, and added modulo 2^64 with a random odd key for each
column and each row. Integer sums are exact in any order, so every device gives the same result.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from seedbank import _native
from seedbank._base.log import tell
from seedbank.errors import SeedbankError
from seedbank.torch import _devices

_SIDE = 2048
"""The number of words in a row, and of rows in a block."""
_ROW_BYTES = 4 * _SIDE
_BLOCK_BYTES = _ROW_BYTES * _SIDE
_KEYS = hashlib.shake_128(b"seedbank checksum 1").digest(12 * _SIDE)
_COLUMN_KEYS = np.frombuffer(_KEYS[: 4 * _SIDE], np.uint32) | np.uint32(1)
_ROW_KEYS = np.frombuffer(_KEYS[4 * _SIDE :], np.int64) | np.int64(1)


class Stretch(NamedTuple):
    """Holds consecutive bytes of a tensor, which may be all of them."""

    data: Any
    offset: int
    """How many bytes of the tensor come before them."""
    first_sum: int
    """The index, among all the sums, of the sum of the tensor's first block."""


def as_bytes(tensor: Any) -> Any:
    """Returns a tensor's bytes in index order. They share its memory if that is laid out so."""
    plain = _in_order(tensor.detach())
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


def count_blocks(tensor: Any) -> int:
    return max(-(-int(tensor.numel() * tensor.element_size()) // _BLOCK_BYTES), 1)


def sums_on_cpu(stretches: Sequence[Stretch], count: int) -> list[int]:
    """Returns the `count` block sums that the stretches add up to, as signed 64-bit numbers."""
    sums = [0] * count
    for place, words, first_row in _terms(stretches):
        # `Tensor.numpy` would forbid resizing the storage for good, which offloading relies on.
        term = _native.weighted_sum(np.from_dlpack(words), _COLUMN_KEYS, _ROW_KEYS[first_row:])
        sums[place] = (sums[place] + term + 2**63) % 2**64 - 2**63
    return sums


def sums_on_device(stretches: Sequence[Stretch], count: int, device: Any) -> Any:
    """Returns the block sums as a tensor that stays on the device. Nothing waits for it."""
    sums = torch.zeros(count, dtype=torch.int64, device=device)
    direct: list[Stretch] = []
    others: list[Stretch] = []
    for stretch in stretches:
        is_direct = _has_kernel(device) and _has_memory(stretch.data)
        (direct if is_direct else others).append(stretch)
    if direct:
        _add_with_kernel(direct, sums)
    if others:
        _add_with_torch(others, sums)
    return sums


def is_wrapper(tensor: Any) -> bool:
    """Returns whether any operation on the tensor runs its library's code, as with a `DTensor`."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _has_memory(tensor: Any) -> bool:
    """Returns whether its memory can be read. A shard may be a wrapper, and offloading frees it."""
    return not is_wrapper(tensor) and tensor.untyped_storage().nbytes() >= tensor.nbytes


def _add_with_kernel(stretches: Sequence[Stretch], sums: Any) -> None:
    memory = [it.data_ptr() for it in (sums, *_keys_on(sums.device))]
    queue = _devices.cuda_queue(sums.device)
    assert queue
    table, copies, copied = [], [], 0
    for number, (data, offset, first_sum) in enumerate(stretches, 1):
        if (plain := _in_order(data)) is not data:
            copies.append(plain)
            copied += plain.nbytes
        table.append((plain.data_ptr(), plain.nbytes, offset, first_sum))
        # A copy must last until its launch is queued, and many would fill the device.
        if copied >= _BLOCK_BYTES or number == len(stretches):
            _native.add_block_sums(table, memory, queue)
            table, copies, copied = [], [], 0


def _add_with_torch(stretches: Sequence[Stretch], sums: Any) -> None:
    """Adds without our kernel, which takes several operations and 32 MiB of memory for a block."""
    column_keys, row_keys = _keys_on(sums.device)
    wide_keys = column_keys.long() & 0xFFFF_FFFF
    for place, words, first_row in _terms(stretches):
        if short := -len(words) % _SIDE:
            words = torch.cat([words, words.new_zeros(short)])
        rows = (words.view(-1, _SIDE) * wide_keys).sum(dim=1)
        sums[place].add_((rows * row_keys[first_row : first_row + len(rows)]).sum())


@functools.cache
def _has_kernel(device: Any) -> bool:
    """Returns whether our kernel runs on the device and gives the CPU's answer.

    It is tried on whole rows, and on ragged ones across a block's end.
    """
    if not _devices.cuda_queue(device):
        return False
    data = torch.frombuffer(bytearray(_KEYS * 4), dtype=torch.uint8)
    offsets = 0, _BLOCK_BYTES - 3 * _ROW_BYTES - 5
    here, there = ([Stretch(it, at, 0) for at in offsets] for it in (data, data.to(device)))
    try:
        _add_with_kernel(there, sums := torch.zeros(2, dtype=torch.int64, device=device))
        problem = None if sums.tolist() == sums_on_cpu(here, 2) else "it gave a wrong answer"
    except SeedbankError as error:
        problem = str(error)
    if problem:
        tell(f"records on {device} use torch's slower operations, and not our kernel: {problem}")
    return not problem


def _terms(stretches: Sequence[Stretch]) -> Iterator[tuple[int, Any, int]]:
    """Yields the index of a block's sum, some of its words, and the row at which those begin."""
    for tensor, offset, first_sum in stretches:
        data = as_bytes(tensor)
        while len(data):
            block, within = divmod(offset, _BLOCK_BYTES)
            row, indent = divmod(within, _ROW_BYTES)
            length = _ROW_BYTES - indent if indent else _BLOCK_BYTES - within
            part = torch.cat([data.new_zeros(indent), data[:length]]) if indent else data[:length]
            yield first_sum + block, _as_words(part), row
            data, offset = data[length:], offset + length


def _in_order(tensor: Any) -> Any:
    if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _as_words(data: Any) -> Any:
    """Returns bytes as 32-bit words, padded with zeros."""
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    return data.view(torch.int32)


@functools.cache
def _keys_on(device: Any) -> list[Any]:
    return [torch.from_numpy(it).to(device) for it in (_COLUMN_KEYS.view(np.int32), _ROW_KEYS)]

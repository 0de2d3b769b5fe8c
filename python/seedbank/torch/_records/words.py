"""The exact sum that a tensor's checksum is made of.

A tensor's 32-bit words are laid out in rows, and added modulo 2^64 with a random odd key for each
column and each row. Integer sums are exact in any order, so every device gives the same result.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from seedbank import _native

_SIDE = 2048
"""Words in a row, and rows in a block. A GPU needs 32 MiB of spare memory for a block."""
_ROW_BYTES = 4 * _SIDE
BLOCK_BYTES = _ROW_BYTES * _SIDE
_KEYS = hashlib.shake_128(b"seedbank checksum 1").digest(12 * _SIDE)
_COLUMN_KEYS = np.frombuffer(_KEYS[: 4 * _SIDE], np.uint32) | np.uint32(1)
_ROW_KEYS = np.frombuffer(_KEYS[4 * _SIDE :], np.int64) | np.int64(1)


def as_bytes(tensor: Any) -> Any:
    """In the order of its indices. They are its own memory where that is laid out so."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8)


def block_sums(tensor: Any) -> list[Any]:
    """Numbers for a tensor on the CPU, and otherwise tensors that stay on its device."""
    dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return [_sum(it, 0) for it in _as_words(as_bytes(dense)).split(_SIDE * _SIDE)]


def terms(piece: Any, offset: int) -> Iterator[tuple[int, Any]]:
    """What a piece that lies `offset` bytes into a tensor adds to each block's sum."""
    data = as_bytes(piece)
    while len(data):
        block, within = divmod(offset, BLOCK_BYTES)
        row, indent = divmod(within, _ROW_BYTES)
        length = _ROW_BYTES - indent if indent else BLOCK_BYTES - within
        stretch = torch.cat([data.new_zeros(indent), data[:length]]) if indent else data[:length]
        yield block, _sum(_as_words(stretch), row)
        data, offset = data[length:], offset + length


def sum_on_cpu(words: Any, first_row: int = 0) -> int:
    # `Tensor.numpy` would forbid resizing the storage for good, which offloading relies on.
    return _native.weighted_sum(np.from_dlpack(words), _COLUMN_KEYS, _ROW_KEYS[first_row:])


def sum_on_device(words: Any, first_row: int = 0) -> Any:
    column_keys, row_keys = _keys_on(words.device)
    if short := -len(words) % _SIDE:
        words = torch.cat([words, words.new_zeros(short)])
    rows = (words.view(-1, _SIDE) * column_keys).sum(dim=1)
    return (rows * row_keys[first_row : first_row + len(rows)]).sum()


def _sum(words: Any, first_row: int) -> Any:
    return (sum_on_cpu if words.is_cpu else sum_on_device)(words, first_row)


def _as_words(data: Any) -> Any:
    """Padded with zeros."""
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    return data.view(torch.int32)


@functools.cache
def _keys_on(device: Any) -> list[Any]:
    return [torch.from_numpy(it.astype(np.int64)).to(device) for it in (_COLUMN_KEYS, _ROW_KEYS)]

"""Fingerprints that are computed on each tensor's own device, and read only when they are sent.

A tensor's 32-bit words are laid out in rows, and added modulo 2^64 with a random odd key for each
column and each row. Integer sums are exact in any order, so every device gives the same result.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from seedbank import _native

_SIDE = 2048
"""Words in a row, and rows in a block. A GPU needs 32 MiB of spare memory for a block."""
_KEYS = hashlib.shake_128(b"seedbank checksum 1").digest(12 * _SIDE)
_COLUMN_KEYS = np.frombuffer(_KEYS[: 4 * _SIDE], np.uint32) | np.uint32(1)
_ROW_KEYS = np.frombuffer(_KEYS[4 * _SIDE :], np.int64) | np.int64(1)

_PLAIN = {bool, int, float, complex, str, type(None)}
_DEEPEST = 8


class Checksum:
    """Of tensors, arrays, images and plain values, in any nesting. `str` waits for the devices."""

    def __init__(self, value: Any) -> None:
        self._parts: list[Any] = []
        self._later: Checksum | None = None
        self.add(value)

    def __str__(self) -> str:
        parts = [int(it) if isinstance(it, torch.Tensor) else it for it in self._parts]
        first = _native.digest(repr(parts).encode())
        later = str(self._later or first)
        return first if later == first else f"{first} then {later}"

    def amend(self, value: Any) -> None:
        """It counts only if it is not the first value again."""
        self._later = Checksum(value)

    def add(self, value: Any) -> None:
        for leaf in leaves(value):
            if isinstance(leaf, torch.Tensor):
                self._parts += _parts_of(leaf)
            elif isinstance(leaf, np.ndarray | np.generic):
                contents = repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes()
                self._parts += leaf.dtype.str, leaf.shape, _native.digest(contents)
            else:
                self._parts.append(
                    _native.digest(leaf if type(leaf) is bytes else repr(leaf).encode())
                )


def leaves(value: Any, depth: int = 0) -> list[Any]:
    """Of any other object it takes only the tensors and arrays, since it might lead anywhere."""
    kind = type(value)
    if kind in _PLAIN or kind is bytes or isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return [value]
    if depth == _DEEPEST:
        return []
    if isinstance(value, Mapping):
        value = [it for pair in value.items() for it in pair]
    elif isinstance(value, set | frozenset):
        value = sorted(repr(it) for it in value if type(it) in _PLAIN)
    elif kind.__module__.startswith("PIL.") and hasattr(value, "tobytes"):
        value = [value.mode, value.size, value.tobytes()]
    elif dataclasses.is_dataclass(kind):
        value = [getattr(value, it.name, None) for it in dataclasses.fields(kind)]
    elif not isinstance(value, list | tuple):
        held = getattr(value, "__dict__", {}).values()
        value = [it for it in held if isinstance(it, torch.Tensor | np.ndarray)]
    if {*map(type, value)} <= _PLAIN:
        return [list(value)]
    return [leaf for item in value for leaf in leaves(item, depth + 1)]


def is_readable(tensor: Any) -> bool:
    """Anything done to a wrapper, such as a `DTensor`, runs its library's code."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_unusual = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not (is_wrapper or is_unusual or torch.nn.parameter.is_lazy(tensor))


def _parts_of(tensor: Any) -> list[Any]:
    if not is_readable(tensor):
        return [str(tensor.dtype)]
    with torch._C.DisableTorchFunctionSubclass():
        blocks = _words_of(tensor.detach()).split(_SIDE * _SIDE)
        sums = [(_sum_on_cpu if tensor.is_cpu else sum_on_device)(it) for it in blocks]
        return [str(tensor.dtype), tuple(tensor.shape), *sums]


def _words_of(tensor: Any) -> Any:
    """In the order of the indices, however it is laid out, and padded with zeros."""
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    flat = tensor.resolve_conj().resolve_neg().contiguous()
    data = flat.as_strided([flat.numel()], [1]).view(torch.uint8)
    if len(data) % 4 or data.storage_offset() % 4 or data.data_ptr() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % 4)])
    return data.view(torch.int32)


def _sum_on_cpu(words: Any) -> int:
    # `Tensor.numpy` would forbid resizing the storage for good, which offloading relies on.
    return _native.weighted_sum(np.from_dlpack(words), _COLUMN_KEYS, _ROW_KEYS)


def sum_on_device(words: Any) -> Any:
    column_keys, row_keys = _keys_on(words.device)
    if short := -len(words) % _SIDE:
        words = torch.cat([words, words.new_zeros(short)])
    rows = (words.view(-1, _SIDE) * column_keys).sum(dim=1)
    return (rows * row_keys[: len(rows)]).sum()


@functools.cache
def _keys_on(device: Any) -> list[Any]:
    return [torch.from_numpy(it.astype(np.int64)).to(device) for it in (_COLUMN_KEYS, _ROW_KEYS)]

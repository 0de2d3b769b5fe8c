"""Fingerprints that are computed on each tensor's own device, and read only when they are sent."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from seedbank import _native
from seedbank.torch._records.tally import Sum, Tally
from seedbank.torch._records.words import is_wrapper
from seedbank.torch._shards import is_dtensor

_PLAIN = {bool, int, float, complex, str, type(None)}
_DEEPEST = 8


class Checksum:
    """Covers tensors, arrays, images and plain values, in any nesting. `int` waits for the devices.

    With a `tally`, its tensors are read together with that one's others.
    """

    def __init__(self, value: Any, tally: Tally | None = None) -> None:
        self._parts: list[Any] = []
        self._later: Checksum | None = None
        self.add(value, tally)

    def __int__(self) -> int:
        parts = [int(it) if isinstance(it, Sum) else it for it in self._parts]
        return _native.hash(repr(parts).encode())

    def __str__(self) -> str:
        return f"{int(self):016x}"

    def amend(self, value: Any, tally: Tally) -> None:
        self._later = Checksum(value, tally)

    def amended(self) -> int | None:
        return None if self._later is None else int(self._later)

    def add(self, value: Any, tally: Tally | None = None) -> None:
        if not tally:
            self.add(value, tally := Tally())
            tally.send_for()
            return
        for leaf in leaves(value):
            if isinstance(leaf, torch.Tensor):
                self._parts += _parts_of(leaf, tally)
            elif isinstance(leaf, np.ndarray | np.generic):
                contents = repr(leaf.tolist()).encode() if leaf.dtype.hasobject else leaf.tobytes()
                self._parts += leaf.dtype.str, leaf.shape, _native.digest(contents)
            else:
                self._parts.append(
                    _native.digest(leaf if type(leaf) is bytes else repr(leaf).encode())
                )


def leaves(value: Any, depth: int = 0) -> list[Any]:
    """Flattens a value. Of an unknown object, which might lead anywhere, it takes only the arrays."""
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
    """Whether a tensor's own memory holds its values."""
    is_unusual = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not (is_wrapper(tensor) or is_unusual or torch.nn.parameter.is_lazy(tensor))


def checksums_of(values: Iterable[Any], *, sees_whole: bool = False) -> list[Checksum]:
    """Returns a checksum for each value, with one launch and one copy for them all."""
    tally = Tally(sees_whole=sees_whole)
    checksums = [Checksum(it, tally) for it in values]
    tally.send_for()
    return checksums


def _parts_of(tensor: Any, tally: Tally) -> list[Any]:
    if tally.sees_whole and is_dtensor(tensor):
        return [str(tensor.dtype), tuple(tensor.shape), *tally.sums_of_whole(tensor)]
    if not is_readable(tensor):
        inner = (it for held in _held_by(tensor) for it in _parts_of(held, tally))
        return [str(tensor.dtype), *inner]
    with torch._C.DisableTorchFunctionSubclass():
        return [str(tensor.dtype), tuple(tensor.shape), *tally.sums_of(tensor)]


def _held_by(tensor: Any) -> list[Any]:
    """Returns the plain tensors that make up a quantized, nested or wrapped one."""
    if tensor.is_quantized:
        if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            scaling = torch.tensor([tensor.q_scale(), tensor.q_zero_point()], dtype=torch.float64)
            return [tensor.int_repr(), scaling]
        return [
            tensor.int_repr(),
            tensor.q_per_channel_scales(),
            tensor.q_per_channel_zero_points(),
        ]
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    # What torch.distributed wraps is one rank's share, or has not arrived yet.
    is_distributed = type(tensor).__module__.startswith("torch.distributed")
    if hasattr(tensor, "__tensor_flatten__") and not is_distributed:
        return [getattr(tensor, it) for it in tensor.__tensor_flatten__()[0]]
    return []

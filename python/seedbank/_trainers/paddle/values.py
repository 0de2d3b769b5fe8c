"""The values that a job's objects hold, as plain data: JSON, with NumPy's arrays among it."""

from __future__ import annotations

import collections
from typing import Any

import numpy as np
import paddle

from seedbank._base.packages import library_of
from seedbank._local import libraries
from seedbank._local.libraries import Local

_SCALARS = type(None), bool, int, float, str
_SEQUENCES: dict[str, Any] = {it.__name__: it for it in (list, tuple, set, collections.deque)}
_DEEPEST = 8


def as_generator(value: Any) -> Local | None:
    """Returns our handle on it, if it is a generator whose state can be saved."""
    if type(value) in _SCALARS or not (library := library_of(value)):
        return None
    local: Local | None = libraries.of(library).adapt(value)
    return local if local and local.can_be_saved else None


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether `encode` takes it. A container that holds a parameter is no value, but a way to one."""
    if type(value) in _SCALARS:
        return True
    if isinstance(value, paddle.Tensor):
        # A recurrent layer has a tensor without memory, for cuDNN.
        is_dense = value.is_dense() and not value.is_dist() and value._is_initialized()
        return bool(is_dense and not (depth and is_parameter(value)))
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    # An outermost dict is refilled, and so may be of any class.
    if isinstance(value, dict) and (depth == 0 or type(value) is dict):
        inner = [*value, *value.values()]
    elif type(value) in _SEQUENCES.values():
        inner = value
    else:
        return depth == 0 and as_generator(value) is not None
    return depth < _DEEPEST and all(is_plain(it, depth + 1) for it in inner)


def is_parameter(value: Any) -> bool:
    return isinstance(value, paddle.base.framework.EagerParamBase)


def encode(value: Any) -> Any:
    """Returns a copy of a plain value on the host."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, paddle.Tensor):
        # An optimizer keeps some of its numbers on the CPU, and computes otherwise with them there.
        is_apart = value.place.is_cpu_place() and paddle.device.get_device() != "cpu"
        return ["tensor on the CPU" if is_apart else "tensor", np.array(value.numpy())]
    if isinstance(value, np.ndarray | np.generic):
        return ["array" if isinstance(value, np.ndarray) else "number", np.array(value)]
    if isinstance(value, dict):
        return ["dict", [[encode(key), encode(it)] for key, it in value.items()]]
    if local := as_generator(value):
        return ["generator", np.frombuffer(local.encode(local.get()), np.uint8)]
    items = sorted(value, key=repr) if isinstance(value, set) else value
    return [type(value).__name__, [encode(it) for it in items]]


def decode(encoded: Any, present: Any = None) -> Any:
    """Returns the value. If it can, it puts that into `present`, which others may hold too."""
    if not isinstance(encoded, list):
        return encoded
    kind, contents = encoded
    if kind.startswith("tensor"):
        place = None if kind == "tensor" else paddle.CPUPlace()
        return refill(present, paddle.to_tensor(contents, place=place))
    if kind in ("array", "number"):
        return refill(present, np.array(contents)) if kind == "array" else contents[()]
    if kind == "generator":
        if not (local := as_generator(present)):
            raise ValueError("there is no generator to take the state")
        local.set(local.decode(contents.tobytes()))
        return present
    made: Any = [decode(it) for it in contents] if kind != "dict" else None
    if kind == "dict":
        made = {decode(key): decode(it) for key, it in contents}
    elif kind in ("tuple", "set") or not isinstance(present, _SEQUENCES[kind]):
        made = _SEQUENCES[kind](made)
    if kind == "tuple" or not isinstance(present, _SEQUENCES.get(kind, dict)):
        return made
    present.clear()
    (present.update if kind in ("dict", "set") else present.extend)(made)
    return present


def refill(present: Any, new: Any) -> Any:
    """Copies a tensor or an array into `present` if that is like it, and returns the one to use."""
    kind: Any = paddle.Tensor if isinstance(new, paddle.Tensor) else np.ndarray
    if not (isinstance(present, kind) and (present.shape, present.dtype) == (new.shape, new.dtype)):
        if is_parameter(present):
            raise ValueError(
                f"it was {new.dtype} {new.shape}, and is {present.dtype} {present.shape}"
            )
        return new
    if kind is np.ndarray:
        if not present.flags.writeable:
            return new
        present[...] = new
    else:
        with paddle.no_grad():
            present.copy_(new, True)
    return present

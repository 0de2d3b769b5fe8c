"""Fingerprints, which are short texts that are equal only for equal values."""

import hashlib
import io
import math
import pickle
from collections.abc import Mapping
from typing import Any

from seedbank._base import checked
from seedbank._base.packages import library_of

_LONGEST_LITERAL = 64


def fingerprint(value: Any) -> str:
    """Returns the fingerprint that records store for a value, or raises `TypeError`.

    The dtypes are written separately, so that a diff can compare it with a record that has none.
    """
    contents, dtypes = _contents(value), ",".join(_dtypes(value))
    if not dtypes:
        return contents
    return f"{contents} dtype={dtypes if dtypes.isalnum() else _digest(dtypes.encode())}"


def _contents(value: Any) -> str:
    """Describes a value. A single number is kept, so that a diff shows how far apart runs are."""
    if _is_array(value):
        if math.prod(value.shape) != 1:
            return f"{tuple(value.shape)} {_digest(_array_bytes(value))}"
        value = value.item()
    if value is None or isinstance(value, int | float | complex | str):
        literal = repr(value)
        return literal if len(literal) <= _LONGEST_LITERAL else _digest(literal.encode())
    if isinstance(value, bytes | bytearray):
        return _digest(value)
    if isinstance(value, Mapping):
        return _digest(repr(sorted(map(_contents, value.items()))).encode())
    if isinstance(value, list | tuple):
        return _digest(repr([_contents(item) for item in value]).encode())
    raise TypeError(
        "expected numbers, strings, bytes, arrays or tensors, or lists or dicts of them, not "
        f"{type(value).__name__}"
    )


def _dtypes(value: Any) -> list[str]:
    if _is_array(value):
        return [checked.dtype(value.dtype)]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=_contents)]
    return [it for item in value for it in _dtypes(item)] if isinstance(value, list | tuple) else []


def _is_array(value: Any) -> bool:
    return library_of(value) in ("torch", "paddle", "numpy") and hasattr(value, "shape")


def fingerprint_of_object(value: Any) -> str | None:
    """Returns a fingerprint of any object, such as a batch, or None if it cannot be pickled."""
    pickler = _ByContents(file := io.BytesIO())
    # Without its memo, a pickle does not depend on which equal objects are one object.
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception:  # noqa: BLE001, since an object's own __reduce__ may raise anything
        return None
    return _digest(file.getvalue())


class _ByContents(pickle.Pickler):
    """Pickles tensors and sets by their contents, so that every process gets the same bytes."""

    def persistent_id(self, value: Any) -> str | None:
        # A tensor's pickle holds its address, and a set's order changes from process to process.
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        is_tensor = hasattr(type(value), "grad") and library_of(value) == "torch"
        return fingerprint(value) if is_tensor else None


def _array_bytes(array: Any) -> bytes:
    if library_of(array) == "torch":
        import torch

        # As bytes, since NumPy has no bfloat16. As a copy, since `numpy` forbids resizing for good.
        array = array.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8)
    array = array if library_of(array) == "numpy" else array.numpy()
    if array.dtype.hasobject:
        raise TypeError("an array of objects holds addresses, which differ from run to run")
    return bytes(array.tobytes())


def _digest(data: bytes | bytearray) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()[:16]}"

"""Arrays of what a GPU draws from a Philox position."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from seedbank import _native
from seedbank._base import checked
from seedbank.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray


def fill_from(
    values: str,
    shape: Any,
    start: tuple[int, int, int],
    dtype: Any,
    gpu_model: tuple[int, int] | None,
    on: str,
    out: NDArray[Any] | None,
    reserved: int | None,
) -> NDArray[Any]:
    """Checks the arguments of `sample.fill` or `Reservation.fill`, and fills the array.

    `start` is the seed, the subsequence and the offset. `reserved` is the most offsets to use.
    """
    seed, subsequence, offset = start
    if gpu_model and subsequence:
        raise InvalidArgumentError("a torch tensor takes every subsequence, so give none")
    subsequence = checked.integer("subsequence", subsequence)
    start = (checked.seed(seed), subsequence, checked.integer("offset", offset))
    usual = "uint32" if values == "u32" else "float32"
    kind, shape = (values, checked.dtype(dtype or usual)), checked.shape(shape)
    if out is None:
        return _native.fill(kind, start, shape, gpu_model, (on, None), reserved).reshape(shape)
    _native.fill(kind, start, shape, gpu_model, (on, _flat(out, shape, kind[1])), reserved)
    return out


def _flat(out: Any, shape: list[int], dtype: str) -> NDArray[Any]:
    import numpy as np

    if not isinstance(out, np.ndarray):
        raise InvalidArgumentError(f"out must be a NumPy array, not a {type(out).__name__}")
    if (out.shape, out.dtype) != (tuple(shape), dtype):
        raise InvalidArgumentError(
            f"out is {out.dtype} of shape {out.shape}, and the fill is {dtype} of {tuple(shape)}"
        )
    if not (out.flags.c_contiguous and out.flags.aligned and out.flags.writeable):
        raise InvalidArgumentError("out must be contiguous in C's order, aligned and writeable")
    return np.asarray(out).reshape(-1)

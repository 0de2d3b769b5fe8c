"""NumPy arrays with the values that Paddle, NumPy, AKG and cuRAND draw. No server is needed.

A shape is an integer, a list of integers, a list of scalar tensors or one shape tensor.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from seedbank import _native
from seedbank._base import checked
from seedbank._local.fill import fill_from
from seedbank.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["fill", "launch_increment", "randint", "random_gaussian", "random_state"]

_Function = Literal["normal", "logistic", "laplace", "uniform", "tomaxint"]


def randint(
    low: int = 0,
    high: int | None = None,
    shape: Any = (1,),
    dtype: Any = "int64",
    *,
    seed: int,
    engine: Literal["mt19937_64", "minstd"] = "mt19937_64",
) -> NDArray[Any]:
    """Draws as Paddle's randint does with an operator's seed.

    To draw from a hosted generator, use `Generator.randint`.
    """
    if seed == 0:
        raise InvalidArgumentError(
            "to Paddle an operator seed of 0 is no seed: use run.default_generator('cpu').randint "
            "for mt19937_64, or a random seed for minstd"
        )
    bounds, shape = checked.bounds(low, high), checked.shape(shape)
    drawn = _native.randint(bounds, shape, checked.dtype(dtype), checked.seed(seed), engine)
    return drawn.reshape(shape)


def random_state(
    function: _Function, miu: float, sigma: float, shape: Any, *, seed: int
) -> NDArray[Any]:
    """Returns what one call of `function` on `np.random.RandomState(seed)` would."""
    shape, seed = checked.shape(shape), checked.integer("NumPy seed", seed, bits=32)
    return _native.random_state(function, miu, sigma, shape, seed).reshape(shape)


def random_gaussian(
    shape: Any,
    miu: float = 0,
    sigma: float = 8,
    epsilon: float | Literal["auto"] = 0,
    *,
    seed: int,
    repeat_chunks: bool = False,
    function: _Function | Literal["mixed"] = "normal",
    dtype: Any = None,
    pool: str | os.PathLike[str] | None = None,
) -> NDArray[Any]:
    """Draws as AKG's random_gaussian does, and with `repeat_chunks` gives the very same bits.

    It reads no environment variables.
    """
    shape, seed = checked.shape(shape), checked.integer("NumPy seed", seed, bits=32)
    options = {
        "miu": miu,
        "sigma": sigma,
        "epsilon": None if epsilon == "auto" else epsilon,
        "function": function,
        "repeat_chunks": repeat_chunks,
        "dtype": None if dtype is None else checked.dtype(dtype),
        "pool": pool,
    }
    return _native.gaussian(shape, seed, options).reshape(shape)


def fill(
    values: Literal["u32", "uniform", "normal"],
    shape: Any,
    *,
    seed: int,
    offset: int,
    subsequence: int = 0,
    dtype: Any = None,
    gpu_model: tuple[int, int] | None = None,
    on: str = "cpu",
    out: NDArray[Any] | None = None,
) -> NDArray[Any]:
    """Returns what one GPU thread draws after `curand_init(seed, subsequence, offset)`.

    `gpu_model` gives a GPU's multiprocessors and the threads that each holds. With it, the result
    is instead the tensor that torch fills on such a GPU. `on` is "cpu" or "cuda:N". The values go
    into `out` if it is given, which saves the time that new memory takes.
    """
    return fill_from(values, shape, (seed, subsequence, offset), dtype, gpu_model, on, out, None)


def launch_increment(shape: Any, gpu_model: tuple[int, int], dtype: Any = "float32") -> int:
    """Returns how many offsets to reserve for `torch.rand` of such a tensor on such a GPU."""
    return _native.launch_increment(checked.shape(shape), checked.dtype(dtype), gpu_model)

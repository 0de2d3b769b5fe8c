"""A range of Philox offsets, and ways to use it.

Users' pickles name this module, so it cannot move.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from seedbank import _native
from seedbank._base import checked
from seedbank._local import libraries
from seedbank._local.fill import fill_from
from seedbank._state import GeneratorState
from seedbank.errors import InvalidArgumentError, NotFoundError, ScopeError, _overdrawn

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Reservation:
    """Holds the offsets from `offset` up to `offset + count`, in every subsequence of `seed`."""

    seed: int
    offset: int
    count: int

    def seeds(self, bits: int = 31) -> list[int]:
        """Returns a seed from 1 to 2^bits - 1 for each offset, for programs that take only a seed.

        No other offset of this generator gives any of them for the same `bits`. It raises
        `LimitError` if the range lies past the last such seed.
        """
        bits = checked.integer("number of bits", bits, least=1, bits=32)
        return _native.seeds(self.seed, bits, self.offset, self.count)

    @contextlib.contextmanager
    def apply(self, generator: Any = None) -> Iterator[None]:
        """Makes a torch CUDA or Paddle GPU generator draw from this range within the block.

        By default that is the current GPU's default generator. On leaving, its old state is put
        back, and `OverdrawnError` is raised if it has gone past the range.
        """
        local = _only_gpu_generator() if generator is None else libraries.adapt(generator)
        if local.library not in libraries.GPU_LIBRARIES:
            raise InvalidArgumentError(f"a {local.library} CPU generator has no Philox offset")
        before = local.get()
        start = GeneratorState(self.seed, self.offset, device=GeneratorState.of(before).device)
        local.set(start.to_torch() if local.library == "torch.cuda" else start.to_paddle())
        try:
            yield
            end = GeneratorState.of(local.get())
        finally:
            local.set(before)
        if end.seed != self.seed or end.offset < self.offset:
            raise ScopeError("the generator was reseeded or rewound while it had a reservation")
        if end.offset - self.offset > self.count:
            raise _overdrawn(end.offset - self.offset, self.count)

    def fill(
        self,
        values: Literal["u32", "uniform", "normal"],
        shape: Any,
        *,
        subsequence: int = 0,
        dtype: Any = None,
        gpu_model: tuple[int, int] | None = None,
        on: str = "cpu",
        out: NDArray[Any] | None = None,
    ) -> NDArray[Any]:
        """Runs `sample.fill` on this range. It raises `OverdrawnError` if that needs more."""
        start = (self.seed, subsequence, self.offset)
        return fill_from(values, shape, start, dtype, gpu_model, on, out, self.count)


def _only_gpu_generator() -> libraries.Local:
    found = [it for it in libraries.defaults() if it.library in libraries.GPU_LIBRARIES]
    if not found:
        raise NotFoundError("neither torch nor Paddle is imported and has a GPU")
    if len(found) > 1:
        raise InvalidArgumentError("both torch and Paddle have a GPU; say which generator is meant")
    return found[0]

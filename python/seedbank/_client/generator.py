"""Hosted generators."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from seedbank import _native
from seedbank._base import checked
from seedbank._client.connection import Connection
from seedbank._client.lease import Lease
from seedbank._reservation import Reservation
from seedbank._state import GeneratorState

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class GeneratorId:
    """Identifies a hosted generator by name or by device and node, and optionally one state."""

    name: str | None = None
    device: str | None = None
    node: str = ""
    state_index: int | None = None


@dataclasses.dataclass(frozen=True)
class GeneratorInfo:
    """Describes a generator and its current state. It has either a name, or a device and a node."""

    name: str | None
    device: str | None
    node: str | None
    seed: int
    offset: int
    state_index: int
    state_count: int
    key_count: int


class Generator:
    """Gives access to a hosted generator, with Paddle's methods. It holds no state itself."""

    def __init__(self, connection: Connection, id: GeneratorId) -> None:
        self._connection = connection
        self._id = id

    def __repr__(self) -> str:
        what = self._id.name or f"{self._id.device}@{self._id.node}".removesuffix("@")
        return f"<seedbank.Generator {what!r} of run {self._connection.name!r}>"

    def reserve(
        self,
        count: int,
        *,
        alignment: int = 1,
        key: str | None = None,
        existing_only: bool = False,
        seed_bits: int | None = None,
    ) -> Reservation:
        """Takes the next `count` offsets: the 32-bit words that each GPU thread will use.

        torch needs an `alignment` of 4. Asking again under a `key` returns the same range, and
        with `existing_only` an unknown key is an error. With `seed_bits`, a range that would have
        no `seeds` of that many bits is refused, and nothing is taken.
        """
        request = _request(count, alignment, key, existing_only, seed_bits)
        return Reservation(*self._server.reserve(self._id, request))

    def lease(self) -> Lease:
        """Borrows the state from the server, so that this process can reserve from memory."""
        return Lease(self._connection, self._id)

    def reserve_keys(
        self, counts: Mapping[str, int], *, alignment: int = 1, seed_bits: int | None = None
    ) -> dict[str, Reservation]:
        """Lays out keyed reservations in the order given: all of them, or none."""
        requests = [
            _request(count, alignment, key, False, seed_bits) for key, count in counts.items()
        ]
        ranges = self._server.reserve_batch(self._id, requests)
        return {key: Reservation(*it) for key, it in zip(counts, ranges)}

    def retire_keys(self, prefix: str) -> int:
        """Frees the keys under a prefix, and counts them. Asking for one later is an error."""
        return self._server.retire_keys(self._id, prefix)

    def manual_seed(self, seed: int) -> Generator:
        """Sets the seed, zeroes the offset, reseeds the CPU engine and forgets the keys."""
        self._server.manual_seed(self._id, checked.seed(seed))
        return self

    def seed(self) -> int:
        """Picks a random seed and reseeds the CPU engine. The offset and the keys stay."""
        return self._server.seed(self._id)

    def initial_seed(self) -> int:
        """Returns the current seed."""
        return self.info().seed

    def random(self) -> int:
        """Draws 64 raw bits from the CPU engine."""
        return self._server.random(self._id)

    def randint(
        self, low: int = 0, high: int | None = None, shape: Any = (1,), dtype: Any = "int64"
    ) -> NDArray[Any]:
        """Draws from the CPU engine as `paddle.randint` does."""
        bounds, shape = checked.bounds(low, high), checked.shape(shape)
        drawn = self._server.randint(self._id, bounds, shape, checked.dtype(dtype))
        return drawn.reshape(shape)

    def get_state(self) -> GeneratorState:
        """Copies out the state."""
        return GeneratorState(**self._server.get_state(self._id))

    def set_state(self, state: Any) -> None:
        """Replaces the state with anything that `GeneratorState.of` takes, and forgets the keys."""
        self._server.set_state(self._id, GeneratorState.of(state))

    def register_state_index(self, state: Any = None) -> int:
        """Adds `state`, or a copy of the current state, and switches to it."""
        state = None if state is None else GeneratorState.of(state)
        return self._server.register_state_index(self._id, state)

    def get_state_index(self) -> int:
        """Returns the index of the current state."""
        return self.info().state_index

    def set_state_index(self, index: int) -> None:
        """Switches to another state, for every caller."""
        self._server.set_state_index(self._id, checked.integer("state index", index, bits=32))

    def at_state_index(self, index: int) -> Generator:
        """Returns a handle that acts on one state, without switching to it."""
        index = checked.integer("state index", index, bits=32)
        return Generator(self._connection, dataclasses.replace(self._id, state_index=index))

    def info(self) -> GeneratorInfo:
        """Summarizes the generator."""
        return GeneratorInfo(**self._connection.server.info(self._id))

    def delete(self) -> None:
        """Removes the generator with all its states and keys."""
        self._server.delete_generator(self._id)

    @property
    def _server(self) -> _native.Run:
        return self._connection.generators


def _request(
    count: int, alignment: int, key: str | None, existing_only: bool, seed_bits: int | None
) -> tuple[int, int, str | None, bool, int | None]:
    alignment = checked.integer("alignment", alignment, bits=32)
    if seed_bits is not None:
        seed_bits = checked.integer("number of bits", seed_bits, least=1, bits=32)
    return checked.integer("count", count, least=1), alignment, key, existing_only, seed_bits

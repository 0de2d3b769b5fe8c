"""Permutations that are computed, not stored."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

from seedbank import _native
from seedbank._base import checked

_CHUNK = 4096


class Order(Sequence[int]):
    """Holds each of `range(length)` once, in a random order. `Streams.order` returns one.

    Any position is read in constant time. A slice is a list, and `numpy.asarray` takes the whole.
    """

    def __init__(self, root_seed: int, length: int, path: tuple[str | int, ...]) -> None:
        self._length = checked.integer("length", length)
        self._native = _native.Order(root_seed, self._length, path)
        self._key = root_seed, self._length, path

    def __repr__(self) -> str:
        return f"<seedbank.Order of {self._length} for {self._key[2]}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Order, self._key

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, position: int) -> int: ...
    @overload
    def __getitem__(self, position: slice) -> list[int]: ...
    def __getitem__(self, position: int | slice) -> int | list[int]:
        if isinstance(position, slice):
            span = range(self._length)[position]
            if span.step == 1:
                return self._read(span.start, len(span)).tolist()
            return list(map(self._native.get, span))
        number = operator.index(position)
        if not -self._length <= number < self._length:
            raise IndexError(f"an order of {self._length} has no position {number}")
        return self._native.get(number % self._length)

    def __iter__(self) -> Iterator[int]:
        chunks = (self._read(start, _CHUNK) for start in range(0, self._length, _CHUNK))
        return itertools.chain.from_iterable(chunks)

    def __contains__(self, value: object) -> bool:
        return (value.__index__() if hasattr(value, "__index__") else value) in range(self._length)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy as np

        return np.asarray(np.frombuffer(self._native.read(0, self._length), np.int64), dtype)

    def _read(self, start: int, count: int) -> memoryview:
        return memoryview(self._native.read(start, count)).cast("q")

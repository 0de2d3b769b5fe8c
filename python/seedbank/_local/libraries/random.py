"""The generators of Python's `random` module."""

import json
import random
import struct
import sys
from typing import Any

from seedbank._local.libraries.local import Local, memory_at
from seedbank._native import Derived

_WORDS = struct.Struct("<625I")
_TWIST_FIRST = struct.pack("<I", 624)


class Random(Local):
    """Adapts a `random.Random` through `getstate` and `setstate`."""

    library = "random"

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def get(self) -> Any:
        return self._generator.getstate()

    def set(self, state: Any) -> None:
        self._generator.setstate(state)

    def derive(self, derived: Derived) -> Any:
        return 3, _WORDS.unpack(derived.mt19937() + _TWIST_FIRST), None

    def encode(self, state: Any) -> bytes:
        return json.dumps(state).encode()

    def decode(self, data: bytes) -> Any:
        version, words, cached_gauss = json.loads(data)
        return version, tuple(words), cached_gauss


class GlobalRandom(Random):
    """Adapts the module's own generator by way of its memory, as `getstate` makes 625 integers.

    This writes into CPython's own object through ctypes, and is used only if `_default` has found
    there what `getstate` reports. A state is the bytes of its position and its words, and the
    cached gauss.
    """

    def __init__(self, generator: Any, memory: memoryview) -> None:
        super().__init__(generator)
        self._memory = memory

    def get(self) -> Any:
        return bytes(self._memory), self._generator.gauss_next

    def set(self, state: Any) -> None:
        self._memory[:], self._generator.gauss_next = state

    def derive(self, derived: Derived) -> Any:
        return _TWIST_FIRST + derived.mt19937(), None

    start = derive

    def swap(self, state: Any) -> Any:
        before = bytes(self._memory), self._generator.gauss_next
        self._memory[:], self._generator.gauss_next = state
        return before

    def encode(self, state: Any) -> bytes:
        position, *words = _WORDS.unpack(state[0])
        return super().encode((3, [*words, position], state[1]))

    def decode(self, data: bytes) -> Any:
        checked = random.Random()
        checked.setstate(super().decode(data))
        return _engine_bytes(checked), checked.getstate()[2]

    def finish(self, start: Any) -> bytes | None:
        engine, cached_gauss = self.get()
        return None if engine == start[0] else engine + bytes([cached_gauss is None])


def _engine_bytes(generator: random.Random) -> bytes:
    *words, position = generator.getstate()[1]
    return _WORDS.pack(position, *words)


def _default() -> Local:
    # The module's functions are the methods of one hidden instance.
    generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
    fields_fit = object.__basicsize__ + _WORDS.size <= type(generator).__basicsize__
    if sys.implementation.name == "cpython" and fields_fit:
        memory = memory_at(id(generator) + object.__basicsize__, _WORDS.size)
        if memory == _engine_bytes(generator):
            return GlobalRandom(generator, memory)
    return Random(generator)


_DEFAULT = _default()


def defaults(start_cuda: bool) -> list[Local]:
    return [_DEFAULT]


def adapt(generator: Any) -> Local | None:
    has_state = isinstance(generator, random.Random) and type(generator) is not random.SystemRandom
    return Random(generator) if has_state else None


def environment() -> dict[str, str]:
    return {}

import json
import random
import struct
from typing import Any

from .._native import Derived
from .local import Local

_WORDS = struct.Struct("<625I")
_TWIST_FIRST = struct.pack("<I", 624)


class Random(Local):
    library = "random"

    def __init__(self, generator: random.Random) -> None:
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

    def finish(self, start: Any) -> bytes | None:
        # The next draw says as much as `getstate` would, which makes 625 integers.
        def next_draw() -> bytes:
            cached_gauss = getattr(self._generator, "gauss_next", None)
            return f"{self._generator.getrandbits(64)} {cached_gauss}".encode()

        end = next_draw()
        self.set(start)
        return None if end == next_draw() else end


# The module's functions are the methods of one hidden instance.
_DEFAULT = Random(random.getstate.__self__)  # type: ignore[attr-defined]


def defaults(start_cuda: bool) -> list[Local]:
    return [_DEFAULT]


def adapt(generator: Any) -> Local | None:
    has_state = isinstance(generator, random.Random) and type(generator) is not random.SystemRandom
    return Random(generator) if has_state else None


def environment() -> dict[str, str]:
    return {}

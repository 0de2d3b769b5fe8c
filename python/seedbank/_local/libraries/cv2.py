"""OpenCV's generator, which each thread has one of.

Python can seed it, with 31 bits, and draw from it. So a state is a seed and a count of draws since
then, and the present one is found by drawing and stepping back.
"""

import json
from typing import Any

import cv2
import numpy as np

from seedbank._base.warning import warn
from seedbank._local.libraries.local import Local
from seedbank._native import Derived, opencv_origin

_MOST_DRAWS = 1 << 18
_MULTIPLIER = 4164903690
_WORD = 1 << 32


class OpenCv(Local):
    """Adapts this thread's OpenCV generator. A state is a seed and a count of draws."""

    library = "cv2"
    is_incidental = True
    _has_warned = False

    def get(self) -> Any:
        state = self.swap((0, 0))
        self.set(state)
        return state

    def swap(self, state: Any) -> Any:
        engine = _read_engine()
        before = opencv_origin(engine, _MOST_DRAWS)
        self.set(state)
        if before is None and not self._has_warned:
            self._has_warned = True
            warn(
                f"OpenCV's generator has made over {_MOST_DRAWS} draws since it was seeded, and "
                "cannot be put back there, so it goes on from a seed made of its state; make such "
                "draws inside a scope that has no other within it"
            )
        return before or (engine % (2**31 - 1) + 1, 0)

    def set(self, state: Any) -> None:
        seed, draws = state
        cv2.setRNGSeed(seed)
        if draws:
            cv2.randu(np.empty(draws), 0, 1)

    def derive(self, derived: Derived) -> Any:
        return derived.seed % (2**31 - 1) + 1, 0

    def encode(self, state: Any) -> bytes:
        return json.dumps(state).encode()

    def decode(self, data: bytes) -> Any:
        seed, draws = json.loads(data)
        if not (0 <= seed < 2**31 and 0 <= draws <= _MOST_DRAWS):
            raise ValueError(f"OpenCV has no state of seed {seed} and {draws} draws")
        return seed, draws

    def finish(self, start: Any) -> bytes | None:
        # This moves the engine, which the scope is about to replace.
        engine = _read_engine()
        return None if engine == start[0] else engine.to_bytes(8, "little")


def _read_engine() -> int:
    """Works out the engine's state from two draws, which move it on.

    A step multiplies the low word and adds the high one, and a double shows the result's low word.
    """
    first, second = (int(it * _WORD) ^ 1 << 31 for it in cv2.randu(np.empty(2), 0, 1).flat)
    after_first = (second - first * _MULTIPLIER) % _WORD << 32 | first
    low, high = divmod(after_first, _MULTIPLIER)
    return (high << 32 | low) % 2**64


_DEFAULT = OpenCv()


def defaults(start_cuda: bool) -> list[Local]:
    return [_DEFAULT]


def has_drawn() -> bool:
    return bool(_DEFAULT.get() != (0, 0))


def adapt(generator: Any) -> Local | None:
    return None


def environment() -> dict[str, str]:
    return {}

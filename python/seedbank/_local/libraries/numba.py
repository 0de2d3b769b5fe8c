"""The two generators that numba's compiled code uses for `np.random` and `random`, in each thread.

They are read and written in their memory through ctypes, since numba's own functions drop the
cached normal. The layout is checked against those functions first.
"""

import functools
import importlib
import struct
from collections.abc import Callable
from typing import Any

from seedbank._base.warning import warn
from seedbank._local.libraries.local import Local, memory_at
from seedbank._native import Derived

_helperlib = importlib.import_module("numba._helperlib")

_STATE = struct.Struct("<i624Iid")
"""Lays out the position, the words, whether there is a cached normal, and that normal."""
_TWIST_FIRST = struct.pack("<i", 624)
_NO_NORMAL = struct.pack("<id", 0, 0)

_memory = functools.lru_cache(maxsize=64)(functools.partial(memory_at, length=_STATE.size))


class Numba(Local):
    """Adapts one of numba's two generators. A state is a copy of its memory."""

    is_incidental = True

    def __init__(self, library: str, address: Callable[[], int]) -> None:
        self.library = library
        self._address = address

    def has_expected_layout(self) -> bool:
        position, words = _helperlib.rnd_get_state(self._address())
        return _STATE.unpack(self.get())[:-2] == (position, *words)

    def get(self) -> Any:
        return bytes(_memory(self._address()))

    def set(self, state: Any) -> None:
        _memory(self._address())[:] = state

    def derive(self, derived: Derived) -> Any:
        return _TWIST_FIRST + derived.mt19937() + _NO_NORMAL

    def encode(self, state: Any) -> bytes:
        return bytes(state)

    def decode(self, data: bytes) -> Any:
        if len(data) != _STATE.size or not 0 <= _STATE.unpack(data)[0] <= 624:
            raise ValueError("that is no state of numba's")
        return data


_DEFAULTS: list[Local] = []
for _it in (
    Numba("numba.numpy", _helperlib.rnd_get_np_state_ptr),
    Numba("numba.random", _helperlib.rnd_get_py_state_ptr),
):
    if _it.has_expected_layout():
        _DEFAULTS.append(_it)
    else:
        warn(f"scopes do not cover {_it.library} in this version of numba; upgrade seedbank")


def defaults(start_cuda: bool) -> list[Local]:
    return _DEFAULTS


def has_drawn() -> bool:
    return any(not it.get().startswith(_TWIST_FIRST) for it in _DEFAULTS)


def adapt(generator: Any) -> Local | None:
    return None


def environment() -> dict[str, str]:
    return {}

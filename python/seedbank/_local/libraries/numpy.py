"""NumPy's generators: the one behind `np.random`'s functions, and those that users make."""

import functools
import json
import struct
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from seedbank._local.libraries.local import Local, memory_at
from seedbank._native import Derived

_ENGINE = struct.Struct("<624Ii")
_TWIST_FIRST = struct.pack("<i", 624)


class Numpy(Local):
    """Adapts a bit generator, or a `RandomState`, which also caches a normal. States are dicts."""

    library = "numpy"

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        self._is_legacy = not isinstance(holder, np.random.BitGenerator)
        self.variant = ".RandomState" * self._is_legacy + "." + self.get()["bit_generator"]

    def get(self) -> Any:
        return self._holder.get_state(legacy=False) if self._is_legacy else self._holder.state

    def set(self, state: Any) -> None:
        if self._is_legacy:
            self._holder.set_state(state)
        else:
            self._holder.state = state

    def derive(self, derived: Derived) -> Any:
        name, words = self.get()["bit_generator"], np.frombuffer(derived.mt19937(), "<u4")
        if name == "MT19937":
            return {"bit_generator": name, "state": {"key": words, "pos": 624}}
        return getattr(np.random, name)(words).state

    def encode(self, state: Any) -> bytes:
        return json.dumps(state, default=lambda array: array.tolist()).encode()

    def decode(self, data: bytes) -> Any:
        return json.loads(data)


class GlobalTwister(Local):
    """Adapts `np.random`'s own MT19937 by way of its memory, since `get_state` takes 40 µs.

    This writes into NumPy's own struct through ctypes, and is used only if `has_expected_layout`. A
    state is the engine's bytes and the cached normal.
    """

    library = "numpy"

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._memory = memory_at(engine.ctypes.state_address, _ENGINE.size)

    def has_expected_layout(self) -> bool:
        state = self._engine.state["state"]
        return bytes(self._memory) == _ENGINE.pack(*state["key"], state["pos"])

    def get(self) -> Any:
        self.set(state := self._take())
        return state

    def swap(self, state: Any) -> Any:
        before = self._take()
        self.set(state)
        return before

    def _take(self) -> Any:
        # Only a draw shows the cached normal: if there is one, the engine stays where it is.
        before, normal = bytes(self._memory), np.random.standard_normal()
        return before, (normal if bytes(self._memory) == before else None)

    def set(self, state: Any) -> None:
        engine, cached_normal = state
        # This drops the cached normal.
        set_bit_generator(self._engine)
        self._memory[:] = engine
        if cached_normal is not None:
            np.random.set_state(self._as_dict(state))

    def derive(self, derived: Derived) -> Any:
        return derived.mt19937() + _TWIST_FIRST, None

    start = derive

    def encode(self, state: Any) -> bytes:
        return json.dumps(self._as_dict(state)).encode()

    def decode(self, data: bytes) -> Any:
        # NumPy checks all but the position, which it would follow out of its array.
        checked = np.random.RandomState()
        checked.set_state(json.loads(data))
        _, key, position, has_gauss, gauss = checked.get_state()
        if not 0 <= int(position) <= 624:
            raise ValueError(f"an MT19937's position is 0 to 624, not {position}")
        return _ENGINE.pack(*key, position), (gauss if has_gauss else None)

    def finish(self, start: Any) -> bytes | None:
        engine = bytes(self._memory)
        return None if engine == start[0] else engine + bytes([self.get()[1] is None])

    def _as_dict(self, state: Any) -> dict[str, Any]:
        engine, cached_normal = state
        *key, position = _ENGINE.unpack(engine)
        return {
            "bit_generator": "MT19937",
            "state": {"key": key, "pos": position},
            "has_gauss": int(cached_normal is not None),
            "gauss": cached_normal or 0.0,
        }


@functools.lru_cache(maxsize=1)
def _default(engine: Any) -> Local:
    if type(engine) is np.random.MT19937 and (quick := GlobalTwister(engine)).has_expected_layout():
        return quick
    return Numpy(np.random)


def defaults(start_cuda: bool) -> list[Local]:
    return [_default(get_bit_generator())]


def adapt(generator: Any) -> Local | None:
    holder = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
    is_generator = isinstance(holder, np.random.BitGenerator | np.random.RandomState)
    return Numpy(holder) if is_generator else None


def environment() -> dict[str, str]:
    return {"numpy": np.__version__}

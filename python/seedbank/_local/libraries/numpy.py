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
_CAN_REPLACE_SEQUENCE = not np.__version__.startswith("1.")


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


class Children(Local):
    """Adapts a `SeedSequence`. A state has its entropy, spawn key, pool size and count of children."""

    # The command line takes whatever is stored under "numpy" for an engine's state.
    library = "spawn"
    variant = ".SeedSequence"
    only_spawns = True

    def __init__(self, sequence: Any) -> None:
        self._sequence = sequence

    def get(self) -> Any:
        it = self._sequence
        return _plain([it.entropy, it.spawn_key, it.pool_size, it.n_children_spawned])

    def set(self, state: Any) -> None:
        if state != self.get():
            # Its fields are read-only, and others may hold this very object.
            np.random.SeedSequence.__init__(self._sequence, **_arguments(state))

    def derive(self, derived: Derived) -> Any:
        return [[*struct.unpack_from("<8I", derived.mt19937())], [], 4, 0]

    def encode(self, state: Any) -> bytes:
        return json.dumps(state, separators=(",", ":")).encode()

    def decode(self, data: bytes) -> Any:
        return Children(np.random.SeedSequence(**_arguments(json.loads(data)))).get()


class Spawning(Local):
    """Adapts a bit generator together with the `SeedSequence` that its children come from.

    A state has the engine's, the sequence's, and the sequence itself unless it was decoded.
    """

    library = "numpy"

    def __init__(self, engine: Any) -> None:
        self._holder = engine
        self._engine = Numpy(engine)
        self.variant = self._engine.variant

    def parts(self) -> tuple[Local, ...]:
        children = Children(self._holder.seed_seq)
        children.variant, children.is_incidental = ".children", True
        return self._engine, children

    def get(self) -> Any:
        sequence = self._holder.seed_seq
        return self._engine.get(), Children(sequence).get(), sequence

    def set(self, state: Any) -> None:
        engine, children, sequence = state
        if sequence is not None and _CAN_REPLACE_SEQUENCE:
            # Whoever else holds the present sequence must not see a scope's.
            np.random.BitGenerator.__setstate__(self._holder, (engine, sequence))  # type: ignore[attr-defined]
        else:
            self._engine.set(engine)
        if children is not None:
            Children(self._holder.seed_seq).set(children)

    def derive(self, derived: Derived) -> Any:
        children = Children(None).derive(derived)
        return self._engine.derive(derived), children, np.random.SeedSequence(children[0])

    def encode(self, state: Any) -> bytes:
        return self._engine.encode(state[0] | {"children": state[1]})

    def position(self) -> bytes:
        # Without children it is the engine's alone, as in the bookmarks of release 0.2.0.
        count = self._holder.seed_seq.n_children_spawned
        return self._engine.position() + (b" %d" % count if count else b"")

    def decode(self, data: bytes) -> Any:
        engine = dict(self._engine.decode(data))
        # Up to release 0.2.0 a state had only the engine's.
        children = engine.pop("children", None)
        return engine, children, None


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
    if isinstance(holder, np.random.SeedSequence):
        return Children(holder)
    if not isinstance(holder, np.random.BitGenerator | np.random.RandomState):
        return None
    can_spawn = isinstance(getattr(holder, "seed_seq", None), np.random.SeedSequence)
    return Spawning(holder) if can_spawn else Numpy(holder)


def environment() -> dict[str, str]:
    return {"numpy": np.__version__}


def _arguments(state: Any) -> dict[str, Any]:
    return dict(
        zip(("entropy", "spawn_key", "pool_size", "n_children_spawned"), state, strict=True)
    )


def _plain(value: Any) -> Any:
    """Entropy may be any nesting of sequences and arrays of integers, or of their digits."""
    if isinstance(value, str):
        return value
    return int(value) if isinstance(value, int | np.integer) else [_plain(it) for it in value]

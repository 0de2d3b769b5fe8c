"""The generators behind `cupy.random`'s functions, one for each GPU.

cuRAND does not give up their states. So a scope sets the whole table of them aside, and a
checkpoint cannot hold them.
"""

from typing import Any

import cupy
from cupy.random import _generator

from seedbank._local.libraries.local import Local
from seedbank._native import Derived


class _Seeded(dict[int, Any]):
    """Makes a GPU's generator when it is first asked for, so that a scope itself needs no GPU."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def get(self, gpu: int, default: Any = None) -> Any:
        if gpu not in self:
            # By order of use, since a GPU's index differs from rank to rank.
            self[gpu] = cupy.random.RandomState((self._seed + (len(self) << 48)) % 2**64)
        return self[gpu]


class Cupy(Local):
    """Swaps CuPy's whole table of generators, which serves as the state."""

    library = "cupy"
    can_be_saved = False

    def get(self) -> Any:
        return _generator._random_states

    def set(self, state: Any) -> None:
        _generator._random_states = state

    def derive(self, derived: Derived) -> Any:
        return _Seeded(derived.seed)

    def finish(self, start: Any) -> bytes | None:
        return b"drew" if start else None


_DEFAULT = Cupy()


def defaults(start_cuda: bool) -> list[Local]:
    return [_DEFAULT]


def has_drawn() -> bool:
    return bool(_DEFAULT.get())


def adapt(generator: Any) -> Local | None:
    return None


def environment() -> dict[str, str]:
    return {}
